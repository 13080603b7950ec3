"""Rows of float32 to the bytes of GGUF's types. The layouts are in llama.cpp's `ggml/src/ggml-common.h`.

Values are handled as `[values of a group, groups]`, so that every sum and every scale runs along whole vectors.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Bytes, Floats

# Twice the most by which bfloat16 moves a value, since a checkpoint's scales may have been rounded before its products.
_GRID_ERROR = 2.0**-7
_PROBED_BLOCKS = 64


def encode(values: Floats, kind: str) -> Bytes:
    """`[rows, bytes of a row]`. The values are finite and, unless `kind` is F32 or BF16, within float16's range."""
    return ENCODERS[kind](np.ascontiguousarray(values, np.float32)).reshape(len(values), -1)


def on_grid(values: Floats) -> bool:
    """Whether each block of 32 is a scale times integers in -8..7, as after quantisation-aware training."""
    x = _groups(values, 32)
    return all(not np.isnan(_grid_scales(blocks)).any() for blocks in (x[:, :_PROBED_BLOCKS], x))


def _bf16(values: Floats) -> Bytes:
    bits = values.view(np.uint32)
    return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2").view(np.uint8)  # to the nearest, ties to even


def _q8_0(values: Floats) -> Bytes:
    x = _groups(values, 32)
    scale = _half(np.abs(x).max(axis=0) / 127)
    return _blocks(scale, _levels(x, scale, -127, 127).astype(np.int8))


def _q4_0(values: Floats) -> Bytes:
    x = _groups(values, 32)
    scale = np.full(x.shape[1], np.nan, np.float32)
    probe = x[:, :: max(x.shape[1] // _PROBED_BLOCKS, 1)]
    if (np.abs(_grid_scales(probe)) > 0).any():
        scale = _grid_scales(x)
    off = np.isnan(scale)
    scale[off] = _symmetric_scales(x if off.all() else x[:, off], 8)
    q = (_levels(x, _half(scale), -8, 7) + 8).astype(np.uint8)
    return _blocks(_half(scale), q[:16] | q[16:] << 4)


def _q5_0(values: Floats) -> Bytes:
    x = _groups(values, 32)
    scale = _half(_symmetric_scales(x, 16))
    q = (_levels(x, scale, -16, 15) + 16).astype(np.uint8)
    high = np.bitwise_or.reduce((q >> 4).reshape(4, 8, -1) << np.arange(8, dtype=np.uint8)[:, None], axis=1)
    return _blocks(scale, high, q[:16] & 15 | q[16:] << 4)


def _q6_k(values: Floats) -> Bytes:
    x = _groups(values, 16)
    scales = _symmetric_scales(x, 32).reshape(-1, 16).T
    outer = _half(_extremes(scales) / np.float32(-128))
    inner = _levels(scales, outer, -128, 127)
    q = (_levels(x, (inner * outer).T.ravel(), -32, 31) + 32).astype(np.uint8)
    q = q.reshape(16, -1, 16).transpose(2, 0, 1).reshape(2, 4, 32, -1)  # half, quarter of it, value, block
    low = q[:, :2] & 15 | q[:, 2:] << 4
    high = np.bitwise_or.reduce(q >> 4 << np.arange(0, 8, 2, dtype=np.uint8)[:, None, None], axis=1)
    return _blocks(low.reshape(128, -1), high.reshape(64, -1), inner.astype(np.int8), outer)


def _q4_k(values: Floats) -> Bytes:
    x = _groups(values, 32)
    fitted = [part.reshape(-1, 8).T for part in _scales_and_offsets(x)]
    outer = [_half(part.max(axis=0) / 63) for part in fitted]
    inner = [_levels(part, unit, 0, 63) for part, unit in zip(fitted, outer, strict=True)]
    scale, offset = ((levels * unit).T.ravel() for levels, unit in zip(inner, outer, strict=True))
    q = _levels(x + offset, scale, 0, 15).astype(np.uint8)
    q = q.reshape(32, -1, 8).transpose(2, 0, 1).reshape(4, 2, 32, -1)  # pair of groups, group, value, block
    # Sixteen numbers of six bits in twelve bytes: those of the last four groups fill the others' spare bits.
    scales, offsets = (levels.astype(np.uint8) for levels in inner)
    packed = [part[:4] | part[4:] >> 4 << 6 for part in (scales, offsets)] + [scales[4:] & 15 | offsets[4:] << 4]
    return _blocks(*outer, *packed, (q[:, 0] | q[:, 1] << 4).reshape(128, -1))


ENCODERS: dict[str, Callable[[Floats], Bytes]] = {
    "F32": lambda values: values.view(np.uint8),
    "F16": lambda values: values.astype("<f2").view(np.uint8),
    "BF16": _bf16,
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q6_K": _q6_k,
}


def _grid_scales(x: Floats) -> Floats:
    """Each block's own scale, or NaN if it has none. Its largest value may be any of 1 to 8 steps."""
    scales, extremes = np.full(x.shape[1], np.nan, np.float32), _extremes(x)
    left = np.arange(x.shape[1])
    for steps in range(8, 0, -1):
        levels = _levels(x, extremes[left] / np.float32(-steps), -8, 7)
        fit = _ratio(_sums(x, levels), _sums(levels, levels))
        error = x - levels * fit
        found = _sums(error, error) <= _GRID_ERROR**2 * _sums(x, x)
        scales[left[found]] = fit[found]
        if found.any():
            left, x = left[~found], x[:, ~found]
    return scales


def _symmetric_scales(x: Floats, most: int) -> Floats:
    """For levels in `[-most, most)`: of a few roundings, the one whose best scale leaves the least weighted error."""
    extremes, weights = _extremes(x), _importance(x)
    weighted = weights * x
    best, gain = extremes / np.float32(-most), np.zeros_like(extremes)
    for reach in _reaches(most):
        levels = _levels(x, extremes / np.float32(-reach), -most, most - 1)
        overlap = _sums(weighted, levels)
        fit = _ratio(overlap, _sums(weights, np.square(levels, out=levels)))
        best = np.where(fit * overlap > gain, fit, best)
        gain = np.maximum(gain, fit * overlap)
    return best


def _scales_and_offsets(x: Floats) -> tuple[Floats, Floats]:
    """As `_symmetric_scales`, for `scale * level - offset`, with levels in 0..15 and no negative offset."""
    lowest, weights = np.minimum(x.min(axis=0), 0), _importance(x)
    raised, span = x - lowest, x.max(axis=0) - lowest
    total, total_x = weights.sum(axis=0), _sums(weights, x)
    best, best_low, gain = span / 15, lowest, np.zeros_like(span)
    for reach in _reaches(15):
        levels = _levels(raised, span / reach, 0, 15)
        weighted = weights * levels
        total_l, total_ll, total_lx = weighted.sum(axis=0), _sums(weighted, levels), _sums(weighted, x)
        spread = total * total_ll - total_l * total_l
        low = np.minimum(_ratio(total_ll * total_x - total_l * total_lx, spread), 0)
        fit = _ratio(total_lx - low * total_l, total_ll)
        explained = fit * total_lx + low * (2 * total_x - low * total - fit * total_l)
        better = (explained > gain) & (fit > 0)
        best, best_low = np.where(better, fit, best), np.where(better, low, best_low)
        gain = np.where(better, explained, gain)
    return best, -best_low


def _reaches(most: int) -> Iterable[float]:
    """The levels at which to try putting a group's largest value."""
    return [most + step / 4 for step in range(-4, 5)]


def _importance(x: Floats) -> Floats:
    """An error in a large weight harms a model more than one in a small weight."""
    weights: Floats = np.abs(x) + np.sqrt(_sums(x, x) / len(x))
    return weights


def _groups(values: Floats, size: int) -> Floats:
    return np.ascontiguousarray(values.reshape(-1, size).T)


def _extremes(x: Floats) -> Floats:
    """Each group's value of the greatest magnitude, with its sign."""
    high, low = x.max(axis=0), x.min(axis=0)
    extremes: Floats = np.where(high > -low, high, low)
    return extremes


def _levels(x: Floats, scale: Floats | NDArray[np.float16], low: int, high: int) -> Floats:
    levels: Floats = x * _ratio(np.float32(1), scale.astype(np.float32, copy=False))
    np.clip(np.rint(levels, out=levels), low, high, out=levels)
    return levels


def _sums(a: Floats, b: Floats) -> Floats:
    sums: Floats = np.einsum("ij,ij->j", a, b)
    return sums


def _ratio(above: Floats | np.float32, below: Floats) -> Floats:
    """Zero where there is next to nothing to divide by."""
    ratio = np.zeros_like(below)
    np.divide(above, below, out=ratio, where=np.abs(below) > 1e-30)
    return ratio


def _half(scale: Floats) -> NDArray[np.float16]:
    return scale.astype("<f2")


def _blocks(*fields: NDArray[np.float16 | np.int8 | np.uint8]) -> Bytes:
    """`[blocks, bytes]` from fields of `[items, blocks]` or `[blocks]`."""
    return np.concatenate([np.atleast_2d(field).T.copy().view(np.uint8) for field in fields], axis=1)

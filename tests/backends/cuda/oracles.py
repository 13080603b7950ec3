"""What the kernels should compute, in float64, with a bound that follows from the rounding which they intend."""

from typing import NamedTuple

import numpy as np
import torch

from tests.backends.native.oracles import ACTIVATIONS, rounded_to_bytes

ULP = 2.0**-23  # of float32. Tensor cores truncate their sums, and so lose a whole one.


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray


def exactly(x: np.ndarray) -> Bounded:
    return Bounded(x.astype(np.float64), np.zeros(x.shape))


def assert_within(found: np.ndarray, expected: Bounded, note: object = "") -> None:
    assert found.shape == expected.value.shape
    if wrong := np.argwhere(~(np.abs(found - expected.value) <= expected.error)).tolist():
        at = tuple(wrong[0])
        first = f"at {at} is {found[at]}, not {expected.value[at]} within {expected.error[at]}"
        raise AssertionError(f"{note}: {len(wrong)} of {found.shape} values are wrong. The first {first}.")


def to_bfloat16(x: Bounded) -> Bounded:
    """Exact, except for values so close to a tie that they may fall either way."""
    low, high = (torch.tensor(x.value + sign * x.error).float().bfloat16().double().numpy() for sign in (-1, 1))
    return Bounded((low + high) / 2, (high - low) / 2)


def sum_error(terms: int) -> float:
    """Of a sum of products in float32, as a share of the sum of their sizes."""
    return ULP * (8 + terms**0.5)


def product(x: Bounded, w: np.ndarray, way: str) -> Bounded:
    """The ways are "float32", which rounds nothing, and three that round `x` to bfloat16.

    "floats" rounds no more, "tensor cores" rounds the weights too, and "integers" goes on to round each 32 values of
    `x` to 16-bit integers under one scale.
    """
    weights = exactly(w)
    if way != "float32":
        x = to_bfloat16(x)
    if way == "tensor cores":
        # A quantised weight is unpacked in float32, as a difference of terms up to twice as large as its row's largest.
        weights = to_bfloat16(weights._replace(error=2 * ULP * np.abs(w).max(1, keepdims=True)))
    if way == "integers":
        peaks = (np.abs(x.value) + x.error).reshape(len(x.value), -1, 32).max(-1)
        x = x._replace(error=x.error + peaks.repeat(32, 1) / 65534)
    sizes = np.abs(x.value)
    error = (x.error + sum_error(w.shape[1]) * sizes) @ np.abs(weights.value).T + (sizes + x.error) @ weights.error.T
    return Bounded(x.value @ weights.value.T, error)


def gated(gate: Bounded, up: Bounded, activation: str) -> Bounded:
    """Neither activation has a slope above 1.13."""
    active, error = ACTIVATIONS[activation](gate.value), 1.13 * gate.error + 4 * ULP * np.abs(gate.value)
    return Bounded(active * up.value, np.abs(active) * up.error + error * (np.abs(up.value) + up.error))


def as_read(kv_type: str, x: np.ndarray) -> np.ndarray:
    """Keys or values as attention multiplies them. In 8 bits, a level and its scale are multiplied in float16."""
    if kv_type != "q8":
        return x.astype(np.float16 if kv_type == "f16" else np.float32).astype(np.float64)
    stored = np.pad(rounded_to_bytes(x), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)])
    blocks = stored.reshape(*x.shape[:-1], -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    levels = np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0))
    values = (levels * scales.astype(np.float16)).astype(np.float16)
    return values.reshape(stored.shape)[..., : x.shape[-1]].astype(np.float64)


def clear_of_ties(x: np.ndarray) -> np.ndarray:
    """Nearly `x`, but such that a GPU's approximate division cannot change how it is rounded to 8 bits."""
    peaks = np.abs(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)]))
    peaks = peaks.reshape(*x.shape[:-1], -1, 32).max(-1).repeat(32, -1)[..., : x.shape[-1]]
    # Scales that float16 holds exactly.
    x = np.float32(x / peaks * 127 * np.float16(peaks / 127))
    return np.float32(0.9 * x + 0.1 * rounded_to_bytes(x))


def attention(q, k, v, low, high, *, dim: int, kv_type: str, scale: float, cap: float) -> Bounded:
    """Row `i` of `q` over rows `[low[i], high[i])`. Unless the pages are float32, queries and weights are float16."""
    q, k, v = (x.reshape(len(x), -1, dim) for x in (q, k, v))
    q = as_read("f32" if kv_type == "f32" else "f16", q).swapaxes(0, 1)
    k, v = (as_read(kv_type, x).repeat(len(q) // x.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
    keys = np.arange(k.shape[1])
    seen = (keys >= low[:, None]) & (keys < high[:, None])
    scores = q @ k.swapaxes(1, 2) * scale
    drift = (sum_error(dim) * scale * np.abs(q) @ np.abs(k).swapaxes(1, 2) + 4 * ULP * cap).max(-1, keepdims=True)
    scores = np.where(seen, cap * np.tanh(scores / cap) if cap else scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    total = weights.sum(-1, keepdims=True)
    errors = weights * (2 * drift + sum_error(len(keys)))
    if kv_type != "f32":
        errors += 2.0**-11 * weights + 2.0**-25 * seen
    return Bounded(*((x / total).swapaxes(0, 1).reshape(len(low), -1) for x in (weights @ v, errors @ np.abs(v))))

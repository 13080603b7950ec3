"""An adapter's factors as the kernels want them (csrc/layout.h)."""

import math
from collections.abc import Mapping

import numpy as np

from gemlet.backends.base import Floats
from gemlet.backends.native import _core
from gemlet.backends.native.weights import Weights
from gemlet.model.adapter import LowRank

_RANK_TILE, _STRIP, _PAD = 4, 16, 32


def pack_adapter(matrices: Mapping[str, LowRank], weights: Weights, *, half: bool) -> _core.Adapter:
    """With `half` the factors are kept in float16, so that decoding has half as much of them to read."""
    adapter = _core.Adapter()
    for name, change in matrices.items():
        (a, a_scale), (b, b_scale) = _levelled(change.a, _RANK_TILE, _PAD), _levelled(change.b, _PAD, _RANK_TILE)
        rank = len(a)
        tiles = a.reshape(rank // _RANK_TILE, _RANK_TILE, -1, _PAD).swapaxes(1, 2)
        factors = np.concatenate([tiles, b.reshape(-1, _STRIP, rank).mT], axis=None, dtype="f2" if half else "f4")
        adapter.add(weights.matrix(name), half, rank, change.scale * a_scale * b_scale, factors.view(np.uint8))
    return adapter


def _levelled(factor: Floats, *multiples: int) -> tuple[Floats, float]:
    """Padded with zeros to `multiples`, and divided by the power of two that puts it well inside float16's range."""
    exponent = math.frexp(float(np.abs(factor).max()))[1] - 10
    padding = [(0, -size % multiple) for size, multiple in zip(factor.shape, multiples, strict=True)]
    return np.pad(np.ldexp(factor, -exponent), padding), 2.0**exponent

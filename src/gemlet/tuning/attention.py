"""Causal attention over a pack. Keys and values stay in the graph, so gradients reach a layer whose keys are shared."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemlet.backends.torch.attention import attend
from gemlet.model.spec import ModelSpec
from gemlet.tuning.packs import Indices, Pack

# Long examples ask in runs of this many queries, each over only the keys that it can see.
_RUN = 512
# Runs with up to this many keys are padded to one size, since a call costs more than their padding.
_SHORT = 128


class _Run(NamedTuple):
    queries: Indices  # rows
    keys: Indices  # rows
    ranges: Indices  # [2, queries], into `keys`


class _Group(NamedTuple):
    """Runs of about one size, padded."""

    queries: Tensor  # [runs, queries]
    keys: Tensor  # [runs, keys]
    ranges: Tensor  # [2, runs, queries]


class PackedAttention:
    def __init__(self, spec: ModelSpec, pack: Pack, dtype: torch.dtype) -> None:
        self._spec, self._pack, self._dtype = spec, pack, dtype
        self._written: dict[int, tuple[Tensor, Tensor]] = {}
        self._layouts: dict[tuple[int, int, int | None], tuple[list[_Group], Tensor]] = {}

    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        # A checkpointed layer writes again on the way back. Keeping that copy would keep all its activations.
        self._written.setdefault(layer, (k.to(self._dtype), v.to(self._dtype)))

    def attend(self, q: Tensor, layer: int, scale: float, cap: float) -> Tensor:
        k, v = self._written[layer]
        key = len(q), len(k), self._spec.layers[layer].window
        if key not in self._layouts:
            self._layouts[key] = _layout(list(self._runs(*key)), q.device)
        groups, places = self._layouts[key]
        parts = [
            attend(_gather(q, group.queries), _gather(k, group.keys), _gather(v, group.keys), group.ranges, scale, cap)
            for group in groups
        ]
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, places)

    def _runs(self, queries: int, keys: int, window: int | None) -> Iterator[_Run]:
        """Only the first `queries` rows ask, and only the first `keys` have keys: no query sees a later one."""
        for strand in self._pack.strands:
            asking = strand.own_from + np.flatnonzero(strand.rows[strand.own_from :] < queries)
            for first in range(0, len(asking), _RUN):
                high = asking[first : first + _RUN] + 1
                low = np.maximum(high - (window or high), 0)
                seen = np.minimum(strand.rows[low[0] : high[-1]], keys - 1)
                yield _Run(strand.rows[high - 1], seen, np.stack([low, high]) - low[0])


def _layout(runs: list[_Run], device: torch.device) -> tuple[list[_Group], Tensor]:
    """The groups, and where each row's result lies once theirs are laid end to end."""
    alike: dict[tuple[int, int], list[_Run]] = {}
    for run in runs:
        sizes = (((len(run.queries) - 1) // _SHORT).bit_length(), ((len(run.keys) - 1) // _SHORT).bit_length())
        alike.setdefault(sizes, []).append(run)
    groups, places, done = [], np.zeros(sum(len(run.queries) for run in runs), np.int64), 0
    for members in alike.values():
        queries, keys, ranges = (_padded(field, device) for field in zip(*members, strict=True))
        groups.append(_Group(queries, keys, ranges.transpose(0, 1)))
        for run in members:
            places[run.queries] = done + np.arange(len(run.queries))
            done += queries.shape[1]
    return groups, torch.tensor(places, device=device)


def _padded(arrays: Sequence[Indices], device: torch.device) -> Tensor:
    """Each repeats its last entry, so that a padding query has keys to see."""
    places = np.arange(max(array.shape[-1] for array in arrays))
    return torch.tensor(np.stack([array.take(places, -1, mode="clip") for array in arrays]), device=device)


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    return torch.unflatten(x.index_select(0, rows.flatten()), 0, rows.shape)

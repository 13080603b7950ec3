"""Examples as the rows of one pass, without padding, and causal attention over those rows.

Examples with a common prefix share its rows, and a row goes through only the layers in which some target can see it.
Both are exact: the gradients of a shared row simply add up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gemlet.backends.base import Batch, Floats
from gemlet.backends.torch.attention import attend
from gemlet.datasets.rows import Example
from gemlet.engine.model_runner import reaches
from gemlet.model.spec import ModelSpec

Indices = NDArray[np.int64]

# The queries of a long example are split into runs of this many, each over only the keys that it can see.
_RUN = 512
# Runs with up to this many keys are padded to one size, since a call costs more than their padding.
_SHORT = 128


@dataclass(frozen=True)
class ExampleRows:
    """The rows that hold one example's tokens: its path through the trie of shared prefixes."""

    rows: Indices  # [length], by position
    own_from: int  # the rows before this position belong to an earlier example


@dataclass(frozen=True)
class Pack:
    batch: Batch  # only its tokens, positions and survivors mean anything
    paths: Sequence[ExampleRows]
    target_rows: Indices  # [targets], in the examples' order; a shared row may be there twice
    weights: Floats  # [targets]


def pack(examples: Sequence[Example], spec: ModelSpec) -> Pack:
    paths = _share_prefixes(examples)
    count, layers = sum(len(path.rows) - path.own_from for path in paths), len(spec.layers)
    tokens, positions, depths = np.zeros((3, count), np.int32)
    reach = np.array(reaches(spec))
    for example, path in zip(examples, paths, strict=True):
        places, wanted = np.arange(len(example.tokens)), np.flatnonzero(example.weights)
        to_next_target = wanted[np.searchsorted(wanted, places)] - places
        tokens[path.rows], positions[path.rows] = example.tokens, places
        depths[path.rows] = np.maximum(depths[path.rows], np.searchsorted(-reach, -to_next_target, side="right"))

    order = np.argsort(-depths, kind="stable")
    moved = np.argsort(order)
    paths = [ExampleRows(moved[path.rows], path.own_from) for path in paths]
    survivors = [int((depths > layer).sum()) for layer in range(layers)]
    unused = np.zeros(0, np.int32)
    return Pack(
        Batch(tokens[order], positions[order], unused, unused, (), survivors),
        paths,
        np.concatenate([path.rows[example.weights > 0] for example, path in zip(examples, paths, strict=True)]),
        np.concatenate([example.weights[example.weights > 0] for example in examples]),
    )


def _share_prefixes(examples: Sequence[Example]) -> list[ExampleRows]:
    following: dict[tuple[int, int], int] = {}  # (row, next token) -> row
    paths = []
    for example in examples:
        known, row, rows = len(following), -1, []
        for token in example.tokens.tolist():
            rows.append(row := following.setdefault((row, token), len(following)))
        paths.append(ExampleRows(np.array(rows), len(rows) - (len(following) - known)))
    return paths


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
    """Keys and values stay in the graph, so gradients reach a layer whose keys are shared."""

    def __init__(self, spec: ModelSpec, pack: Pack, dtype: torch.dtype) -> None:
        self._spec, self._pack, self._dtype = spec, pack, dtype
        self._written: dict[int, tuple[Tensor, Tensor]] = {}
        self._layouts: dict[tuple[int, int, int | None], tuple[list[_Group], Tensor]] = {}

    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        # A checkpointed layer writes again in the backward pass. Keeping that copy would keep all its activations.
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
        """Only the first `queries` rows have a query and only the first `keys` have a key. No query needs another."""
        for path in self._pack.paths:
            positions = path.own_from + np.flatnonzero(path.rows[path.own_from :] < queries)
            for first in range(0, len(positions), _RUN):
                high = positions[first : first + _RUN] + 1
                low = np.maximum(high - (window or high), 0)
                seen = np.minimum(path.rows[low[0] : high[-1]], keys - 1)
                yield _Run(path.rows[high - 1], seen, np.stack([low, high]) - low[0])


def _layout(runs: list[_Run], device: torch.device) -> tuple[list[_Group], Tensor]:
    """The groups, and the index of each row's result in the groups' concatenated outputs."""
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

"""Attention over pages, for one step. Indices are worked out once on the host and serve all layers of a kind."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gemlet.backends.base import PAGE_TOKENS, Batch, PageRun, kind_of
from gemlet.backends.torch.attention import attend
from gemlet.backends.torch.pages import LayerStore
from gemlet.model.spec import ModelSpec

Indices = NDArray[np.int64]

# Sequences share a call until their keys, which are copied out of the pages for it, number this many.
MAX_GATHERED = 1 << 15


class _Group(NamedTuple):
    """Sequences of like size, padded by repeating their last query and their last key."""

    rows: Tensor  # [sequences, queries]
    places: Tensor  # [sequences, keys]
    ranges: Tensor | None  # [2, sequences, queries], counted from each sequence's first key here


class _Plan(NamedTuple):
    groups: list[_Group]
    order: Tensor  # [rows]: where each row's result lies among the groups' results


class _Span(NamedTuple):
    """One sequence's rows, and the positions [low, high) that any of them sees."""

    owner: int
    rows: Indices
    low: int
    high: int


class PagedAttention:
    def __init__(self, spec: ModelSpec, stores: Mapping[int, LayerStore], batch: Batch) -> None:
        self._spec, self._stores, self._batch = spec, stores, batch
        self._written: dict[tuple[int, torch.device], Tensor] = {}
        self._plans: dict[tuple[int, int, torch.device], _Plan] = {}

    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        store, kind = self._store(layer)
        if (kind, store.device) not in self._written:
            batch = self._batch
            places = np.empty(len(batch.owners), np.int64)
            for owner in np.unique(batch.owners).tolist():
                own = batch.owners == owner
                places[own] = _places(batch.tables[owner][kind], batch.positions[own].astype(np.int64))
            self._written[kind, store.device] = torch.tensor(places, device=store.device)
        store.write(self._written[kind, store.device][: len(k)], k.to(store.device), v.to(store.device))

    def attend(self, q: Tensor, layer: int, scale: float, cap: float) -> Tensor:
        """Runs where the keys are: a layer that shares those of another device sends its few queries there."""
        store, kind = self._store(layer)
        if (key := (kind, len(q), store.device)) not in self._plans:
            self._plans[key] = self._plan(*key)
        groups, order = self._plans[key]
        q = q.to(store.device)
        results = [attend(q[rows], *store.read(places), ranges, scale, cap) for rows, places, ranges in groups]
        return torch.cat([result.flatten(0, 1) for result in results]).index_select(0, order)

    def _store(self, layer: int) -> tuple[LayerStore, int]:
        own = self._spec.layers[layer]
        return self._stores[own.kv_source], kind_of(own)

    def _plan(self, kind: int, count: int, device: torch.device) -> _Plan:
        batch, groups = self._batch, []
        order, done = np.empty(count, np.int64), 0
        for spans in self._alike(kind, count):
            queries, keys = max(len(span.rows) for span in spans), max(span.high - span.low for span in spans)
            rows, places = np.empty((len(spans), queries), np.int64), np.empty((len(spans), keys), np.int64)
            for index, (owner, own, low, high) in enumerate(spans):
                rows[index] = own[np.minimum(np.arange(queries), len(own) - 1)]
                places[index] = _places(batch.tables[owner][kind], np.minimum(low + np.arange(keys), high - 1))
                order[own] = done + np.arange(len(own))
                done += queries
            ranges = batch.key_ranges[kind][:, rows] - np.array([[span.low] for span in spans], np.int32)
            # Without a mask, as when one sequence decodes, torch can use its fastest kernel.
            masked = ranges[0].any() or (ranges[1] < keys).any()
            limits = torch.tensor(ranges, device=device) if masked else None
            groups.append(_Group(torch.tensor(rows, device=device), torch.tensor(places, device=device), limits))
        return _Plan(groups, torch.tensor(order, device=device))

    def _alike(self, kind: int, count: int) -> list[list[_Span]]:
        """Group the sequences so that padding less than doubles their queries and their keys."""
        owners, (low, high) = self._batch.owners[:count], self._batch.key_ranges[kind]
        by_size: dict[tuple[int, int], list[_Span]] = defaultdict(list)
        for owner in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == owner)
            span = _Span(owner, rows, int(low[rows].min()), int(high[rows].max()))
            by_size[len(rows).bit_length(), (span.high - span.low).bit_length()].append(span)
        groups = []
        for (_, key_bits), spans in by_size.items():
            most = max(1, MAX_GATHERED >> key_bits)
            groups += [spans[first : first + most] for first in range(0, len(spans), most)]
        return groups


def _places(run: PageRun, positions: Indices) -> Indices:
    pages, offsets = np.divmod(positions, PAGE_TOKENS)
    first, last = int(pages.min()) - run.first, int(pages.max()) - run.first
    if first < 0 or last >= len(run.pages):
        raise ValueError("A step has keys without a page.")
    slots = np.array([page.slot for page in run.pages[first : last + 1]], np.int64)
    places: Indices = slots[pages - (run.first + first)] * PAGE_TOKENS + offsets
    return places

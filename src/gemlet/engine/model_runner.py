"""Laying out a step over any number of sequences. Each row goes only as deep into the model as something needs it."""

from collections import abc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gemlet.backends.base import GLOBAL, LOCAL, Backend, Batch, Floats, Ints
from gemlet.engine.sequence import Sequence
from gemlet.model.spec import ModelSpec

_UNBOUNDED = 1 << 40


def reaches(spec: ModelSpec) -> list[int]:
    """For each layer, how far before a wanted row that layer's output is still needed. Never increases."""
    layers, reach = spec.layers, [0] * len(spec.layers)
    for index in range(len(layers) - 1, 0, -1):
        # The output of the layer before makes this layer's keys, which every reader of them looks back on.
        readers = [reach[i] + (x.window or _UNBOUNDED) - 1 for i, x in enumerate(layers) if x.kv_source == index]
        reach[index - 1] = min(max([reach[index], *readers]), _UNBOUNDED)
    return reach


class Slice(NamedTuple):
    """The rows of `sequence` from its `computed` up to `end`."""

    sequence: Sequence
    end: int
    wanted: int = 0  # the last so many give hidden states
    anchor: int = 0  # no row before this position will ever be wanted


class ModelRunner:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._layers = len(backend.spec.layers)
        self._reach = np.array([*reaches(backend.spec), 0])

    def end_of(self, sequence: Sequence, rows: int) -> int:
        """Where a slice of about `rows` rows may end."""
        end = min(sequence.length, sequence.computed + rows)
        image = sequence.whole_image_at(end)
        return image.end if image else end

    def encode_images(self, sequence: Sequence, end: int, report: Callable[[int, int], None]) -> None:
        for placed in sequence.images:
            if placed.end <= sequence.computed:
                placed.rows = None
            elif placed.start < end and placed.rows is None:
                placed.rows = placed.image.encode(report)

    def batch(self, slices: abc.Sequence[Slice]) -> Batch:
        """Its wanted rows come first, in order."""
        spans = [np.arange(part.sequence.computed, part.end, dtype=np.int32) for part in slices]
        depths = np.concatenate([self._depths(part, span) for part, span in zip(slices, spans, strict=True)])
        order = np.argsort(-depths, kind="stable")
        positions = np.concatenate(spans)
        ranges = np.zeros((2, 2, len(positions)), np.int32)
        ranges[:, 1] = positions + 1
        if window := self._backend.spec.window:
            ranges[LOCAL, 0] = np.maximum(positions - (window - 1), 0)
        supplied_rows, supplied = self._supplied(slices, ranges)
        changes = [part.sequence.adapter and part.sequence.adapter.changes for part in slices]
        tokens = np.concatenate([part.sequence.tokens[part.sequence.computed : part.end] for part in slices])
        return Batch(
            tokens=np.maximum(tokens, 0).astype(np.int32)[order],
            positions=positions[order],
            owners=np.repeat(np.arange(len(slices), dtype=np.int32), [len(span) for span in spans])[order],
            key_ranges=np.ascontiguousarray(ranges[:, :, order]),
            tables=[part.sequence.reserve(part.end) for part in slices],
            survivors=(len(depths) - np.bincount(depths, minlength=self._layers).cumsum())[: self._layers].tolist(),
            supplied_rows=None if supplied_rows is None else supplied_rows[order],
            supplied=supplied,
            changes=changes if any(changes) else (),
        )

    def forward(self, slices: abc.Sequence[Slice]) -> Floats:
        return self._backend.forward(self.batch(slices))

    def read(self, sequence: Sequence, wanted_from: int, rows: int) -> Iterator[Floats]:
        """Compute the rest of one sequence, giving each step's hidden states from `wanted_from` on."""
        while sequence.computed < sequence.length:
            end = self.end_of(sequence, rows)
            self.encode_images(sequence, end, lambda done, total: None)
            part = Slice(sequence, end, max(0, end - max(wanted_from, sequence.computed)), wanted_from - sequence.slack)
            hidden = self.forward([part])
            sequence.computed = end
            yield hidden

    def _depths(self, part: Slice, positions: Ints) -> Ints:
        """How many layers' outputs each row needs."""
        depths = np.full(len(positions), self._layers, np.int32)
        if unwanted := len(positions) - part.wanted:
            distances = np.maximum(part.anchor - positions[:unwanted], 1)
            depths[:unwanted] = np.searchsorted(-self._reach, -distances, side="right")
            missed = self._reach[depths[:unwanted]]  # how far the first layer that a row skips would have carried it
            spoiled = np.where(missed > 0, positions[:unwanted] + missed + 1, 0)
            part.sequence.complete_from = max(part.sequence.complete_from, int(spoiled.max()))
        return depths

    def _supplied(self, slices: abc.Sequence[Slice], ranges: Ints) -> tuple[Ints | None, Floats | None]:
        """The embeddings that images and adapters supply. Also lets an image's tokens see ahead, in `ranges`."""
        if not any(part.sequence.images or part.sequence.adapter for part in slices):
            return None, None
        kinds = {"causal": [], "local": [LOCAL], "all": [GLOBAL, LOCAL]}[self._backend.spec.image_attention]
        sources = np.full(ranges.shape[-1], -1, np.int32)
        supplied: list[Floats] = []
        offset = 0
        for sequence, end, _, _ in slices:
            for placed in sequence.images:
                low, high = max(placed.start, sequence.computed), min(placed.end, end)
                if low < high:
                    assert placed.rows is not None
                    rows = slice(offset + low - sequence.computed, offset + high - sequence.computed)
                    sources[rows] = sum(map(len, supplied)) + np.arange(high - low)
                    supplied.append(placed.rows[low - placed.start : high - placed.start])
                    ranges[kinds, 1, rows] = placed.end
            if sequence.adapter:
                places, embeddings = sequence.adapter.embeddings(sequence.tokens[sequence.computed : end])
                sources[offset + places] = sum(map(len, supplied)) + np.arange(len(places))
                supplied.append(embeddings)
            offset += end - sequence.computed
        return (sources, np.concatenate(supplied, dtype=np.float32)) if supplied else (None, None)

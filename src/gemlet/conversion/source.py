"""A model's weights with what tuning changed merged in, a few rows at a time."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gemlet.backends.base import Bytes, Floats
from gemlet.backends.native import _core
from gemlet.backends.native.weights import dequantise
from gemlet.formats import Checkpoint
from gemlet.formats.tensors import FLOAT_TYPES, StoredTensor
from gemlet.model.adapter import Adapter


class Source:
    """Rows run along a weight's last axis. A range of them lies within one expert and covers whole heads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        adapter: Adapter | None = None,
        weights: Mapping[str, Floats] | None = None,
        factors: Mapping[str, float] | None = None,
    ) -> None:
        self.spec, self.tensors = checkpoint.spec, checkpoint.tensors
        self._adapter, self._weights, self._factors = adapter or Adapter({}), weights or {}, factors or {}
        for name, values in self._weights.items():
            if name not in self.tensors or values.shape != self.tensors[name].shape:
                raise ValueError(f"the model has no weight {name} of shape {values.shape}")

    def changed(self, weight: str) -> bool:
        """Whether the weight as a whole differs from the stored one. Replaced rows do not count."""
        return weight in self._weights or weight in self._adapter.matrices or weight in self._factors

    def replaced_rows(self, weight: str, rows: range) -> list[int]:
        return [token for token in self._adapter.rows if token in rows] if weight == "embedding" else []

    def stored(self, weight: str, rows: range) -> Bytes:
        """`[rows, bytes]` as the source holds them, in the model's order."""
        part = self._part(weight, rows)
        data = np.frombuffer(part.file.read(part.offset, part.nbytes), np.uint8).reshape(len(rows), -1)
        return data if (order := part.row_order()) is None else data[order]

    def values(self, weight: str, rows: range, shift: float = 0.0) -> Floats:
        """`[rows, values]` with every change merged in, and `shift` taken off."""
        if weight in self._weights:
            whole = self._weights[weight]
            values = whole.reshape(-1, whole.shape[-1])[rows.start : rows.stop].astype(np.float32)
        elif (part := self._part(weight, rows)).type not in FLOAT_TYPES:
            values = dequantise(part, _core.Executor("portable", 1))
        else:
            if not self.changed(weight):  # adding 1 and taking it off again would round a small value
                part, shift = replace(part, shift=part.shift - shift), 0.0
            values = part.floats()[part.row_order() or slice(None)]
        if change := self._adapter.matrices.get(weight):
            values += (change.b[rows.start : rows.stop] * np.float32(change.scale)) @ change.a
        for token in self.replaced_rows(weight, rows):
            values[token - rows.start] = self._adapter.rows[token]
        if weight in self._factors:
            values *= np.float32(self._factors[weight])
        return values - np.float32(shift) if shift else values

    def _part(self, weight: str, rows: range) -> StoredTensor:
        tensor = self.tensors[weight]
        expert, first = divmod(rows.start, tensor.shape[1]) if tensor.expert_stride else (0, rows.start)
        return replace(
            tensor,
            offset=tensor.offset + expert * tensor.expert_stride + first * tensor.row_bytes,
            shape=(len(rows), tensor.shape[-1]),
            interleaved_heads=tensor.interleaved_heads * len(rows) // math.prod(tensor.shape[:-1]),
            expert_stride=0,
        )

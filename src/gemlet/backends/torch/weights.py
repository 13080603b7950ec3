"""Stored tensors as torch tensors, each read when it is first used and then kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gemlet.backends.base import Ints
from gemlet.backends.native.weights import dequantise, dequantise_rows
from gemlet.backends.torch.block_formats import FLOAT_DTYPES
from gemlet.formats.tensors import FLOAT_TYPES, StoredTensor
from gemlet.model.spec import layer_of

# A matrix passes through the host's memory this many values at a time.
CHUNK_VALUES = 1 << 24

# Small matrices whose rounding would change which experts run, or scale a whole residual stream.
_ALWAYS_FLOAT32 = (".router", ".altup_router", ".altup_predict", ".altup_correct")

# Tables that are only ever read by row, from the file.
ON_DISK = ("per_layer_embedding",)


def dtype_of(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if len(shape) == 1 or name.endswith(_ALWAYS_FLOAT32) else dtype


class Weights:
    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        dtype: torch.dtype,
        home: torch.device,
        layer_devices: Sequence[torch.device] = (),
    ) -> None:
        """`home` holds all that `layer_devices` does not place."""
        self._tensors, self.dtype, self.home, self._layer_devices = tensors, dtype, home, layer_devices
        self.matrices: dict[str, Tensor] = {}
        self.experts: dict[tuple[str, int], Tensor] = {}
        self._vectors: dict[tuple[str, torch.device], Tensor] = {}

    def vector(self, name: str, device: torch.device) -> Tensor:
        """Vectors are small, so they go to the values that they apply to."""
        if (name, device) not in self._vectors:
            self._vectors[name, device] = torch.tensor(self._tensors[name].floats().ravel(), device=device)
        return self._vectors[name, device]

    def matrix(self, name: str) -> Tensor:
        if name not in self.matrices:
            self.matrices[name] = self._load(name, self._tensors[name])
        return self.matrices[name]

    def expert(self, name: str, index: int) -> Tensor:
        if (name, index) not in self.experts:
            self.experts[name, index] = self._load(name, self._tensors[name].expert(index))
        return self.experts[name, index]

    def rows(self, name: str, tokens: Ints) -> Tensor:
        """Float32, in the host's memory. A token that has no row reads row 0."""
        table = self._tensors[name]
        distinct, places = np.unique(np.where(tokens < table.shape[0], tokens, 0), return_inverse=True)
        return torch.from_numpy(dequantise_rows(table, distinct.tolist())[places])

    def _load(self, name: str, stored: StoredTensor) -> Tensor:
        layer = layer_of(name) if self._layer_devices else None
        device = self.home if layer is None else self._layer_devices[layer]
        rows, columns = stored.shape
        matrix = torch.empty((rows, columns), dtype=dtype_of(name, stored.shape, self.dtype), device=device)
        step = max(1, CHUNK_VALUES // columns)
        for first in range(0, rows, step):
            part = stored.from_row(first, (min(step, rows - first), columns))
            matrix[first : first + step].copy_(_values(replace(part, interleaved_heads=0)))
        if order := stored.row_order():
            return matrix.index_select(0, torch.tensor(order, device=device))
        return matrix


def _values(stored: StoredTensor) -> Tensor:
    if stored.type not in FLOAT_TYPES:
        return torch.from_numpy(dequantise(stored))
    raw = bytearray(stored.file.read(stored.offset, stored.nbytes))
    return torch.frombuffer(raw, dtype=FLOAT_DTYPES[stored.type]).view(stored.shape)

"""Matrices that stay in their file's type while a model trains, and are unpacked whenever they are used."""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from gemlet.backends.base import Ints
from gemlet.backends.native import _core
from gemlet.backends.native.targets import choose_kernels
from gemlet.backends.native.weights import dequantise, dequantise_rows
from gemlet.backends.torch.block_formats import UNPACKED_TYPES, unpack
from gemlet.formats.tensors import FLOAT_TYPES, StoredTensor

_CHUNK_BYTES = 1 << 24  # pass through the host's memory at a time
# The native threads spin for 2 ms after their work, in the way of PyTorch's, so fewer values get just one thread.
_WORTH_THREADS = 1 << 22


class Packed:
    """The file's bytes go to `device` when `rows` first needs them there. The native decoder reads the file itself."""

    def __init__(self, stored: StoredTensor, device: torch.device) -> None:
        self.shape, self._stored, self._device = stored.shape, stored, device
        self._order = stored.row_order()
        self._held = stored.type in (FLOAT_TYPES if device.type == "cpu" else UNPACKED_TYPES)

    def rows(self, first: int, count: int, dtype: torch.dtype) -> Tensor:
        """It may be a view of the held bytes, so it is not for writing to."""
        stored = self._stored
        if not 0 <= first < first + count <= self.shape[0]:
            raise IndexError(f"{count} rows from {first} are not a run of {self.shape[0]}")
        if self._held:
            values = unpack(self._bytes[first : first + count], stored.type)
        elif self._order:
            values = _decoded(stored)[first : first + count]
        else:
            values = _decoded(stored.from_row(first, (count, self.shape[1])))
        return (values.float() + stored.shift if stored.shift else values).to(self._device, dtype)

    def take(self, ids: Ints) -> Tensor:
        """Float32. Read from the file, so a table that is only looked up in is never held."""
        distinct, places = np.unique(ids, return_inverse=True)
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < self.shape[0]:
            raise IndexError(f"not all of the rows {distinct[0]} to {distinct[-1]} are among {self.shape[0]}")
        rows = [self._order[row] for row in distinct] if self._order else distinct.tolist()
        values = dequantise_rows(replace(self._stored, shift=0.0, interleaved_heads=0), rows) + self._stored.shift
        return torch.from_numpy(values[places]).to(self._device)

    @cached_property
    def _bytes(self) -> Tensor:
        """[rows, bytes in a row], in the model's order."""
        stored = self._stored
        data = torch.empty(stored.nbytes, dtype=torch.uint8, device=self._device)
        for at in range(0, stored.nbytes, _CHUNK_BYTES):
            part = bytearray(stored.file.read(stored.offset + at, min(_CHUNK_BYTES, stored.nbytes - at)))
            data[at : at + len(part)].copy_(torch.frombuffer(part, dtype=torch.uint8))
        data = data.view(self.shape[0], stored.row_bytes)
        return data.index_select(0, torch.tensor(self._order, device=self._device)) if self._order else data


def _decoded(stored: StoredTensor) -> Tensor:
    threads = torch.get_num_threads() if stored.shape[0] * stored.shape[1] > _WORTH_THREADS else 1
    return torch.from_numpy(dequantise(stored, _executor(threads)))


@cache
def _executor(threads: int) -> _core.Executor:
    return _core.Executor(choose_kernels(), threads)

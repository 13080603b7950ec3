"""Stored tensors as the executor wants them."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from gemlet.backends.base import Floats
from gemlet.backends.native import _core
from gemlet.errors import CheckpointError
from gemlet.formats.tensors import BLOCKS, FLOAT_TYPES, StoredTensor
from gemlet.system import usable_cores


@contextmanager
def reading_weights() -> Iterator[None]:
    try:
        yield
    except _core.ReadError as error:
        raise CheckpointError(f"The model's weights could not be read: {error}.") from None


def _as_matrix(tensor: StoredTensor) -> _core.Matrix:
    """Valid while `tensor`, which holds the file open, is alive."""
    *leading, rows, columns = tensor.shape
    return _core.Matrix(
        tensor.file.descriptor,
        tensor.offset,
        tensor.type,
        rows,
        columns,
        math.prod(leading),
        tensor.expert_stride or rows * tensor.row_bytes,
        tensor.row_order() or [],
    )


def dequantise(tensor: StoredTensor, executor: _core.Executor | None = None) -> Floats:
    """The values of a matrix of any type."""
    values = np.empty(tensor.shape, np.float32)
    with reading_weights():
        (executor or _core.Executor("portable", usable_cores())).decode(_as_matrix(tensor), values)
    return values


def dequantise_rows(tensor: StoredTensor, rows: Sequence[int]) -> Floats:
    """Some rows of a matrix of any type. No others are read."""
    executor, block = _core.Executor("portable", 1), BLOCKS[tensor.type][0]
    values = np.empty((len(rows), tensor.shape[1] // block, block), np.float32)
    with reading_weights():
        for row, out in zip(rows, values, strict=True):
            # As a matrix of its blocks, since the executor would pad a single row to a whole strip.
            blocks = tensor.from_row(row, out.shape)
            if tensor.type in FLOAT_TYPES:
                out[:] = blocks.floats()
            else:
                executor.decode(_as_matrix(blocks), out)
    return values.reshape(len(rows), tensor.shape[1])


class Weights:
    """One matrix per name, however many programs use it."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        executor: _core.Executor,
        roundable: Container[str] = (),
        quantisable: Container[str] = (),
    ) -> None:
        """16-bit floats named in `roundable` are loaded as 16-bit integers, on CPUs that multiply those faster.

        Floats named in `quantisable` are loaded as Q8_0, if their rows are whole blocks.
        """
        self._tensors, self.executor, self._roundable, self._quantisable = tensors, executor, roundable, quantisable
        self.matrices: dict[str, _core.Matrix] = {}

    def vector(self, name: str) -> Floats:
        return self._tensors[name].floats().ravel()

    def matrix(self, name: str, *, load: bool = True) -> _core.Matrix:
        """Without `load`, only the parts that a step uses are ever read."""
        if name not in self.matrices:
            tensor = self._tensors[name]
            self.matrices[name] = _as_matrix(tensor)
            if name in self._quantisable and tensor.type in FLOAT_TYPES and tensor.shape[-1] % BLOCKS["Q8_0"][0] == 0:
                self.matrices[name].round_to_q8()
            elif name in self._roundable and tensor.type in ("F16", "BF16"):
                self.executor.prefer_int16(self.matrices[name])
        if load:
            with reading_weights():
                self.executor.load(self.matrices[name])
        return self.matrices[name]

"""Tensors as they lie in a file. Nothing is read until a back end asks."""

import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import CheckpointError
from gemlet.system import read_at

# Type -> (values in a block, bytes in a block), for the types that the kernels read.
BLOCKS = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q8_0": (32, 34),
    "IQ4_NL": (32, 18),
    "Q2_K": (256, 84),
    "Q3_K": (256, 110),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "IQ4_XS": (256, 136),
}
FLOAT_TYPES = ("F32", "F16", "BF16")
# What llama.cpp's quantiser uses when a row is not a whole number of 256-value blocks.
NARROW_TYPES = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}

# A tensor to be written: its name, type and shape, and a function that gives its bytes in row-major order.
Entry = tuple[str, str, Sequence[int], Callable[[], Iterable[bytes]]]


def byte_count(kind: str, shape: Sequence[int]) -> int:
    values, size = BLOCKS[kind]
    return math.prod(shape) // values * size


class OpenFile:
    """Held open while any tensor refers to it, so weights read later come from the file that was checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size

    def read(self, offset: int, count: int) -> bytes:
        data = read_at(self.descriptor, offset, count)
        if len(data) != count:
            raise CheckpointError(f"{self.path} is truncated: it ends before byte {offset + count:,}.")
        return data


class _InMemory(NamedTuple):
    data: bytes

    def read(self, offset: int, count: int) -> bytes:
        return self.data[offset : offset + count]


def in_memory(data: bytes) -> OpenFile:
    """Bytes in memory, for code that only reads from a file."""
    return cast(OpenFile, _InMemory(data))


@dataclass(frozen=True)
class StoredTensor:
    file: OpenFile
    offset: int
    type: str  # a key of BLOCKS
    shape: tuple[int, ...]  # row-major; the last axis is a whole number of blocks
    shift: float = 0.0  # to add to every value: 1 for a norm stored as w that multiplies by 1 + w
    interleaved_heads: int = 0  # if not 0, rows form this many heads that keep RoPE pairs side by side
    expert_stride: int = 0  # bytes from one expert to the next, if other data lies between them

    @property
    def row_bytes(self) -> int:
        return byte_count(self.type, self.shape[-1:])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def from_row(self, first: int, shape: tuple[int, ...]) -> "StoredTensor":
        """The values that start at the stored row `first`, as a tensor of `shape`."""
        return replace(self, offset=self.offset + first * self.row_bytes, shape=shape)

    def expert(self, index: int) -> "StoredTensor":
        """One matrix of a stack."""
        offset = self.offset + index * (self.expert_stride or self.nbytes // self.shape[0])
        return replace(self, offset=offset, shape=self.shape[1:], expert_stride=0)

    def row_order(self) -> list[int] | None:
        """For each row that the model wants, the stored row; None if they are the same."""
        if not self.interleaved_heads:
            return None
        order: list[int] = np.arange(self.shape[0]).reshape(self.interleaved_heads, -1, 2).mT.ravel().tolist()
        return order

    def floats(self) -> NDArray[np.float32]:
        """The values of a small tensor of a float type, such as a norm."""
        raw = self.file.read(self.offset, self.nbytes)
        if self.type == "BF16":
            values = (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(raw, {"F32": "<f4", "F16": "<f2"}[self.type]).astype(np.float32)
        # A damaged file's NaN is reported once, when it reaches the logits.
        with np.errstate(invalid="ignore"):
            return values.reshape(self.shape) + np.float32(self.shift)

"""A sketch of the head as the kernels want it (csrc/layout.h), and searching with one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Bytes, Floats, Ints
from gemlet.backends.native import _core
from gemlet.backends.native.backend import NativeBackend

LEAD = 32  # columns kept at 8 bits
TILE_ROWS = 64
_STRIP = 16

# Bytes, and their offset in the sketch.
Part = tuple[int, Bytes]


class SketchRows(NamedTuple):
    """A row's score for the query x is `bias + lead_scale * lead @ x[:LEAD] + step * (codes - 3.5) @ x[LEAD:]`."""

    bias: Floats  # [rows]
    lead_scale: NDArray[np.float16]  # [rows]
    lead: NDArray[np.int8]  # [rows, LEAD], never -128
    step: NDArray[np.float16]  # [rows]
    codes: Bytes  # [rows, width - LEAD], below 8


class SketchLayout:
    """The mean hidden state, the projection that makes a query, the tiles, and the records."""

    def __init__(self, rows: int, width: int) -> None:
        self._tile_bytes = TILE_ROWS * ((width - LEAD) // 8 + LEAD + 8)
        self._record_bytes = 4 + (width - LEAD) // 4
        tiles = -(-rows // TILE_ROWS)
        self._tiles_at = 4 * width + 2 * width * width
        self._records_at = self._tiles_at + tiles * self._tile_bytes
        self.bytes = self._records_at + tiles * TILE_ROWS * self._record_bytes

    @staticmethod
    def suits(width: int) -> bool:
        return width % 32 == 0 and LEAD < width <= 8192  # beyond which the scan's 16-bit sums could overflow

    def pack_basis(self, mean: Floats, projection: NDArray[np.float16]) -> Part:
        """The query for a hidden state is `projection @ (hidden - mean)`."""
        return 0, _joined(1, mean, projection.reshape(-1, _STRIP, len(mean)).mT)

    def pack_rows(self, first: int, rows: SketchRows) -> Iterator[Part]:
        """`first` is a multiple of TILE_ROWS."""
        tiles = -(-len(rows.bias) // TILE_ROWS)
        count = tiles * TILE_ROWS
        padded: Iterator[Any] = (np.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in rows)
        bias, lead_scale, lead, step, codes = padded

        signs = np.packbits(codes >= 4, axis=1, bitorder="little")
        planes = signs.reshape(tiles, 4, 16, -1).transpose(0, 3, 2, 1)
        quads = lead.reshape(tiles, TILE_ROWS, -1, 4).transpose(0, 2, 1, 3)
        tiles_at = self._tiles_at + first // TILE_ROWS * self._tile_bytes
        yield tiles_at, _joined(tiles, planes, quads, bias, lead_scale, step)

        quarters = (codes & 3).reshape(count, 4, -1)
        levels = quarters[:, 0] + quarters[:, 1] * 4 + quarters[:, 2] * 16 + quarters[:, 3] * 64
        yield self._records_at + first * self._record_bytes, _joined(count, step.astype(np.float32), levels)


def _joined(count: int, *fields: NDArray[Any]) -> Bytes:
    """`count` structures, each with its share of every field."""
    return np.hstack([np.ascontiguousarray(field).reshape(count, -1).view(np.uint8) for field in fields]).ravel()


class SketchedHead:
    """Works on the back end's threads and with its own copy of the head."""

    def __init__(self, backend: NativeBackend, benefit: float) -> None:
        self._weights = backend.weights  # which holds the model's file open
        cap, head = backend.spec.logit_cap, self._weights.matrix(backend.spec.head)
        self._core = _core.Shortlist(head, cap, 1 / cap if cap else 0.0, benefit)

    def read(self, descriptor: int, offset: int) -> int:
        """Load the sketch and return its checksum. Raises `OSError` if the file is too short."""
        return self._core.read(self._weights.executor, descriptor, offset)

    def search(
        self, hidden: Floats, wanted: Sequence[tuple[int, int, Ints, NDArray[np.bool_] | None]]
    ) -> list[tuple[Ints, Floats]]:
        """`wanted` has for each row the fields of `Search` in csrc/shortlist.h: scanned, refined, also, allowed."""
        return self._core.search(self._weights.executor, hidden, wanted)

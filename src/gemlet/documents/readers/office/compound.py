"""The container of DOC, XLS and PPT files, and the records in which they store drawings."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

import olefile

SHAPE = 0xF004
_PROPERTIES = (0xF00B, 0xF122)
PICTURE_PROPERTY, FILL_PICTURE_PROPERTY, WORD_ART_PROPERTY = 0x0104, 0x0186, 0x00C0


class Compound:
    """A stream that is absent reads as an empty one. None is packed, so none is larger than the file."""

    def __init__(self, data: bytes) -> None:
        self._file, self._size = olefile.OleFileIO(io.BytesIO(data)), len(data)

    def __contains__(self, name: str) -> bool:
        return bool(self._file.exists(name))

    def read(self, name: str) -> bytes:
        if name not in self:
            return b""
        size = self._file.get_size(name)
        # The library goes round a circle of sectors for as long as a stream claims, and lets one that is cut pass.
        if max(size, self._file.root.size) > self._size or len(data := self._file.openstream(name).read()) < size:
            raise ValueError(f"the stream {name} is cut short")
        return bytes(data)


class Record(NamedTuple):
    kind: int
    instance: int
    body: memoryview
    is_container: bool

    def children(self, kind: int | None = None) -> Iterator["Record"]:
        return (record for record in records(self.body) if kind in (None, record.kind))

    def find(self, kind: int) -> Iterator["Record"]:
        """The outermost records of a kind, at any depth."""
        for record in records(self.body):
            if record.kind == kind:
                yield record
            elif record.is_container:
                yield from record.find(kind)

    def properties(self) -> dict[int, int]:
        """Of a shape."""
        tables = (record for record in self.children() if record.kind in _PROPERTIES)
        pairs = (pair for table in tables for pair in struct.iter_unpack("<HI", table.body[: 6 * table.instance]))
        return {key & 0x3FFF: held for key, held in pairs}


def records(data: memoryview) -> Iterator[Record]:
    at = 0
    while at + 8 <= len(data):
        head, kind, size = struct.unpack_from("<HHI", data, at)
        yield Record(kind, head >> 4, data[at + 8 : at + 8 + size], head & 15 == 15)
        at += 8 + size


def number(data: bytes | memoryview, at: int = 0, size: int = 2, signed: bool = False) -> int:
    return int.from_bytes(data[at : at + size], "little", signed=signed)


def wide_text(data: bytes | memoryview) -> str:
    """With one character for each two bytes, as these formats count, so a pair of surrogates stays two."""
    return "".join(map(chr, struct.unpack_from(f"<{len(data) // 2}H", data)))

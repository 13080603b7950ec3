"""A document as the index holds it. Each part is decoded only when it is needed, which for most files is never."""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gemlet.documents.document import Box, Document, Passage
from gemlet.documents.retrieval.outline import Clause, outline, title


class DamagedError(Exception):
    """What the index holds is not what was written there."""


class Entry(NamedTuple):
    text_bytes: int
    lengths: bytes  # a little-endian uint32 for each passage: its number of terms
    # The rest are JSON, or empty if there is nothing to say.
    notes: bytes  # [[a warning without the file's name, whether it names something unread], ...]
    heading: bytes  # the title
    outline: bytes  # {key: [[kind, first, start, last, end], ...]}
    passages: bytes  # [[text, page, location, repeated, boxes], ...]

    @classmethod
    def of(cls, document: Document, lengths: Sequence[int]) -> "Entry":
        passages = document.passages
        clauses: dict[str, list[object]] = {}
        for key, *place in outline(passages):
            clauses.setdefault(key, []).append(place)
        return cls(
            text_bytes(passages),
            np.array(lengths, "<u4").tobytes(),
            _encode([[note.removeprefix(document.file), note in document.unread] for note in document.warnings]),
            _encode(title(passages)),
            _encode(clauses),
            _encode([[each.text, each.page, each.location, each.repeated, each.boxes] for each in passages]),
        )

    def checksum(self) -> int:
        return zlib.crc32(b"%d %b %b %b %b %b" % self)

    def warnings(self, name: str) -> tuple[list[str], list[str]]:
        """All of them, and those that name something unread."""
        if not self.notes:
            return [], []
        with _decoding():
            notes = [(name + note, unread) for note, unread in json.loads(self.notes)]
        return [note for note, _ in notes], [note for note, unread in notes if unread]

    def title(self) -> str:
        if not self.heading:
            return ""
        with _decoding():
            return str(json.loads(self.heading))

    def clauses(self, key: str) -> list[Clause]:
        if not self.outline or b'"%b":' % key.encode() not in self.outline:
            return []
        with _decoding():
            places = dict(json.loads(self.outline)).get(key, [])
            clauses = [Clause(key, str(kind), *map(int, place)) for kind, *place in places]
            if not all(0 <= clause.first <= clause.last < len(self.lengths) // 4 for clause in clauses):
                raise ValueError
        return clauses

    def document(self, name: str, path: str) -> Document:
        with _decoding():
            passages = [_passage(fields) for fields in json.loads(self.passages or b"[]")]
            if 4 * len(passages) != len(self.lengths):
                raise ValueError
        return Document(name, passages, *self.warnings(name), path=path)


def text_bytes(passages: Sequence[Passage]) -> int:
    return sum(len(passage.text.encode(errors="surrogatepass")) for passage in passages)


def _encode(value: object) -> bytes:
    if not value:
        return b""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="surrogatepass")  # as `json.loads` reads it


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise DamagedError from None


def _passage(fields: object) -> Passage:
    match fields:
        case [str(text), int() | None as page, str(location), int(repeated), list(boxes)] if repeated >= 0:
            return Passage(text, page, location, repeated, tuple(map(_box, boxes)))
    raise ValueError


def _box(fields: list[float]) -> Box:
    page, left, top, right, bottom, start, end = fields
    return Box(int(page), float(left), float(top), float(right), float(bottom), int(start), int(end))

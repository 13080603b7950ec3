"""The search index: an entry for each document, in a file of its own.

An entry is replaced in one step and carries a checksum, so two processes need no lock and a crash leaves nothing
half written. It is a line of JSON (`Header`); as JSON the passages, the warnings, and the numbers of the warnings that
name something unread; each passage's number of terms (uint32); the postings (`bm25.POSTING`); and the CRC-32 of all
that. Numbers are little-endian.
"""

import hashlib
import json
import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemlet.documents.document import Box, Document, Passage
from gemlet.documents.loader import label, load, read_bytes
from gemlet.documents.parse_pool import Run
from gemlet.documents.readers import ocr
from gemlet.documents.retrieval.bm25 import POSTING, Postings
from gemlet.storage import atomic_writer, cache_mode, home

VERSION = 2
_SETTLED_NS = 3 * 10**9  # a file this new could change again without its times changing
_ABANDONED_S = 3600


class Header(NamedTuple):
    version: int
    path: str  # absolute, with links resolved
    name: str  # as the user gave it, which begins each warning
    stamp: list[int] | None  # if it still matches, the file need not be opened
    digest: str
    ocr: bool
    encoding: str | None  # as the user gave it; None if it was guessed
    text_bytes: int
    passages: int


class Entry(NamedTuple):
    document: Document
    postings: Postings


def folder() -> Path:
    return home() / "index"


def entry_for(path: Path, run: Run, password: str | None, encoding: str | None) -> Entry:
    """From the index, which is brought up to date first. A file that needs its password is never stored."""
    real, status = os.path.realpath(path), path.stat()
    place = folder() / hashlib.sha256(os.fsencode(real) + os.fsencode(path.suffix)).hexdigest()[:32]
    stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    name = label(path)
    header, entry = _load(place, name, encoding) or (None, None)
    if header and entry and header.stamp == stamp:
        return entry
    data = load(path)
    digest = hashlib.sha256(data).hexdigest()
    if not (header and entry and header.digest == digest):
        with suppress(OSError):
            place.unlink()
        document, postings = run(_parse, data, name, password, encoding)
        entry = Entry(replace(document, path=real), postings)
        if document.private:
            return entry
    elif not settled:
        return entry
    if path.is_file() and cache_mode(True) is True:  # not a pipe
        try:
            with atomic_writer(place, durable=False) as file:
                file.write(encode(entry, real, stamp if settled else None, digest, encoding))
        except OSError as error:
            warnings.warn(f"The index in {folder()} was not updated: {error.strerror}.", stacklevel=3)
    return entry


def sweep(gone: Callable[[str], bool]) -> None:
    """Deletes the entries of files that are `gone`, those of another version, and what a killed process left."""
    for place, header in _headers():
        with suppress(OSError):
            if place.suffix == ".tmp":
                stale = time.time() - place.stat().st_mtime > _ABANDONED_S
            else:
                stale = header is None or gone(header.path)
            if stale:
                place.unlink()


def files() -> list[str]:
    return [header.path for _, header in _headers() if header]


def encode(entry: Entry, path: str, stamp: list[int] | None, digest: str, encoding: str | None) -> bytes:
    document, postings = entry
    passages = [[each.text, each.page, each.location, each.repeated, each.boxes] for each in document.passages]
    unread = [number for number, warning in enumerate(document.warnings) if warning in document.unread]
    content = json.dumps([passages, document.warnings, unread], ensure_ascii=False, separators=(",", ":"))
    text = content.encode(errors="surrogatepass")  # as `json.loads` reads it
    header = Header(VERSION, path, document.file, stamp, digest, ocr.installed(), encoding, len(text), len(passages))
    data = b"".join([json.dumps(header._asdict()).encode(), b"\n", text, *(part.tobytes() for part in postings)])
    return data + zlib.crc32(data).to_bytes(4, "little")


def decode(data: bytes, name: str) -> tuple[Header, Entry] | None:
    """None for an entry that is damaged or of another version."""
    line, _, body = data[:-4].partition(b"\n")
    if zlib.crc32(data[:-4]).to_bytes(4, "little") != data[-4:] or (header := _header(line)) is None:
        return None
    try:
        stored, notes, unread = json.loads(body[: header.text_bytes])
        passages = [_passage(fields) for fields in stored]
        notes = [name + str.removeprefix(note, header.name) for note in notes]
        document = Document(name, passages, notes, [notes[number] for number in unread], path=header.path)
        lengths = np.frombuffer(body, "<u4", len(passages), header.text_bytes).copy()
        rows = np.frombuffer(body, POSTING, offset=header.text_bytes + lengths.nbytes)
        counted = (rows["count"] <= lengths[rows["passage"]]).all() and rows["count"].all()
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError):
        return None
    valid = counted and len(passages) == header.passages
    return (header, Entry(document, Postings(lengths, rows))) if valid else None


def _passage(fields: object) -> Passage:
    match fields:
        case [str(text), int() | None as page, str(location), int(repeated), list(boxes)] if repeated >= 0:
            return Passage(text, page, location, repeated, tuple(map(_box, boxes)))
    raise ValueError


def _box(fields: list[float]) -> Box:
    page, left, top, right, bottom, start, end = fields
    return Box(int(page), float(left), float(top), float(right), float(bottom), int(start), int(end))


def _parse(data: bytes, name: str, password: str | None, encoding: str | None) -> Entry:
    document = read_bytes(data, name, password, encoding)
    return Entry(document, Postings.of(passage.text for passage in document.passages))


def _load(place: Path, name: str, encoding: str | None) -> tuple[Header, Entry] | None:
    with suppress(OSError):
        stored = decode(place.read_bytes(), name)
        if stored and stored[0].encoding != encoding:
            return None
        # Pages that were left unread get another chance once OCR is installed.
        if stored and (stored[0].ocr or not stored[1].document.warnings or not ocr.installed()):
            return stored
    return None


def _header(line: bytes) -> Header | None:
    with suppress(ValueError, TypeError, RecursionError):
        match header := Header(**json.loads(line)):
            case Header(path=str(), text_bytes=int(size)) if header.version == VERSION and 0 <= size < 1 << 48:
                return header
    return None


def _headers() -> Iterator[tuple[Path, Header | None]]:
    for place in list(folder().glob("*")):
        with suppress(OSError), place.open("rb") as file:
            yield place, _header(file.readline())

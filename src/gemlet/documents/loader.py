"""Reads one file. Stored indexes hold readers' output: changing that needs a new `index.VERSION`."""

import os
from pathlib import Path, PurePath

from gemlet.documents.document import Document, on_disk
from gemlet.documents.formats import SUFFIXES, Source, passages_of
from gemlet.documents.readers import MOST_BYTES, PRIVATE, Unread, UnreadableError
from gemlet.errors import GemletError
from gemlet.fork_guard import unforked
from gemlet.plaintext import codec_name

__all__ = ["SUFFIXES", "label", "load", "read", "read_bytes"]


def read(path: str | os.PathLike[str], password: str | None = None, encoding: str | None = None) -> Document:
    """The text of one file. Raises `GemletError` if the file cannot be read.

    `password` opens an encrypted PDF. `encoding` is that of a text file, which is otherwise guessed.
    """
    return on_disk(read_bytes(load(Path(path)), os.fspath(path), password, encoding), path)


@unforked()
def read_bytes(data: bytes, name: str, password: str | None = None, encoding: str | None = None) -> Document:
    """Like `read`, for a file's contents. `name` gives the suffix and labels the result; the disk is not touched."""
    encoding = None if encoding is None else codec_name(encoding)
    name = label(name)
    notes: list[str] = []
    try:
        passages = passages_of(Source(data, PurePath(name).suffix.lower(), notes, password, encoding))
    except UnreadableError as error:
        raise type(error)(f"{name} {error}.") from None
    if private := PRIVATE in notes:
        notes.remove(PRIVATE)
    if not passages and not notes:
        notes.append("it holds no text")
    unread = [f"{name}: {note}." for note in notes if isinstance(note, Unread)]
    return Document(name, passages, [f"{name}: {note}." for note in notes], unread, private)


def label(name: str | os.PathLike[str]) -> str:
    """Names that are not UTF-8 must be printable, and still tell their files apart."""
    return os.fspath(name).encode(errors="backslashreplace").decode()


def load(path: Path) -> bytes:
    """At most one byte more than `read_bytes` accepts."""
    try:
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise GemletError(f"Cannot read {path}: {error.strerror}.") from None

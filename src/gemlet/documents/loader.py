"""From the paths that a user names to documents.

Stored indexes hold the readers' output, so changing that needs a new `database.VERSION`.
"""

import os
import warnings
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path, PurePath
from typing import NamedTuple

from gemlet.documents.document import Document, on_disk
from gemlet.documents.formats import IMAGE_SUFFIXES, SUFFIXES, Source, passages_of
from gemlet.documents.readers import MOST_BYTES, PRIVATE, Unread, UnreadableError, ocr
from gemlet.errors import GemletError, join_some, needs_extra
from gemlet.fork_guard import unforked
from gemlet.plaintext import codec_name

PathName = str | os.PathLike[str]

_SUFFIXES = frozenset(SUFFIXES)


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


class File(NamedTuple):
    """Strings, since making a `Path` costs more than finding its file in the index."""

    name: str  # as the user gave it, or below the folder that they gave
    path: str  # absolute, with links resolved
    suffix: str  # of the name, in lower case


def find_files(paths: PathName | Iterable[PathName]) -> list[Path]:
    """Each file once, in the order given; a folder stands for the documents below it, sorted by name."""
    return [Path(file.name) for file in list_files(paths)]


def list_files(paths: PathName | Iterable[PathName]) -> list[File]:
    """The same files as `find_files`. Within a folder, only links and subfolders cost a system call."""
    found: dict[str, File] = {}
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given)
        if not os.fspath(given) or not path.exists():
            raise GemletError(f"There is no file or folder at {os.fspath(given)!r}.")
        files = _documents_in(path) if path.is_dir() else [File(str(path), os.path.realpath(path), path.suffix.lower())]
        for file in files:
            found.setdefault(file.path, file)
    if not found:
        raise GemletError("No file or folder was named.")
    return list(found.values())


def _documents_in(folder: Path) -> list[File]:
    documents: list[File] = []
    others: list[str] = []
    _walk(folder, Path(os.path.realpath(folder)), documents, others)
    if (pictures := sum(file.suffix in IMAGE_SUFFIXES for file in documents)) and not ocr.installed():
        documents = [file for file in documents if file.suffix not in IMAGE_SUFFIXES]
        cause = needs_extra("reading their text", "ocr")
        if not documents:
            raise GemletError(f"{folder} holds no documents but pictures, and {cause}")
        warnings.warn(f"Passed over the pictures in {folder} ({pictures:,}), since {cause}", stacklevel=4)
    if not documents:
        raise GemletError(f"{folder} holds no documents ({', '.join(SUFFIXES)}).")
    if others:
        warnings.warn(f"Passed over in {folder}, as not documents: {join_some(others, 3)}.", stacklevel=4)
    return documents


def _walk(folder: Path, real: Path, documents: list[File], others: list[str]) -> None:
    """Leaves out hidden names and Office's lock files. A link to a folder is among the `others`, and not followed."""
    given, resolved = (str(one / "x").removesuffix("x") for one in (folder, real))  # "." gives no prefix at all
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=attrgetter("name"))
    for entry in entries:
        name = entry.name
        if name.startswith((".", "~$")):
            continue
        _, dot, ending = name.rpartition(".")
        suffix = dot + ending.lower()
        if entry.is_dir(follow_symlinks=False) and os.access(entry, os.R_OK | os.X_OK):
            _walk(folder / name, real / name, documents, others)
        elif suffix not in _SUFFIXES:
            others.append(name)
        elif entry.is_file(follow_symlinks=False):
            documents.append(File(given + name, resolved + name, suffix))
        elif Path(entry).is_file():
            documents.append(File(given + name, os.path.realpath(entry), suffix))
        else:
            others.append(name)

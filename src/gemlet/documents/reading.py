"""Chooses the reader for a file. Stored indexes hold readers' output: changing that needs a new `index.VERSION`."""

import os
from pathlib import Path, PurePath

from gemlet.documents.document import Document, Passage
from gemlet.documents.readers import MOST_BYTES, PRIVATE, Unread, UnreadableError, html, plain
from gemlet.errors import GemletError
from gemlet.forking import unforked
from gemlet.plaintext import decode

SUFFIXES = (".pdf", ".docx", ".xlsx", ".xlsm", ".html", ".htm", ".xhtml", ".md", ".markdown", ".csv", ".tsv", ".txt")
_BINARY = {".pdf": "a PDF", ".docx": "a DOCX", ".xlsx": "an XLSX", ".xlsm": "an XLSX"}


def read(path: str | os.PathLike[str], password: str | None = None) -> Document:
    """The text of one file. `password` opens an encrypted PDF. Raises `GemletError` if the file cannot be read."""
    return read_bytes(load(Path(path)), os.fspath(path), password)


@unforked()
def read_bytes(data: bytes, name: str, password: str | None = None) -> Document:
    """Like `read`, for a file's contents. `name` gives the suffix and labels the result; the disk is not touched."""
    name = label(name)
    notes: list[str] = []
    try:
        passages = _passages(data, PurePath(name).suffix.lower(), password, notes)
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


def _passages(data: bytes, suffix: str, password: str | None, notes: list[str]) -> list[Passage]:
    if not data:
        raise UnreadableError("is empty")
    if len(data) > MOST_BYTES:
        raise UnreadableError(f"is larger than the limit of {MOST_BYTES >> 20} MiB")
    if data.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in data[:1024]):
        from gemlet.documents.readers.pdf import reading as pdf

        _note_mislabel("a PDF", suffix, notes)
        return pdf.read(data, password, notes)
    if data.startswith(b"PK\x03\x04"):
        from gemlet.documents.readers import archive, docx, xlsx

        with archive.opened(data) as package:
            if main := docx.main_part(package):
                _note_mislabel("a DOCX", suffix, notes)
                return docx.read(package, main, notes)
            if "xl/workbook.xml" in package.namelist():
                _note_mislabel("an XLSX", suffix, notes)
                return xlsx.read(data, package, notes)
        raise UnreadableError("is a ZIP archive, but neither a DOCX nor an XLSX file")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise UnreadableError("is an encrypted or old-format Office file; save it as DOCX or XLSX with no password")
    if suffix in _BINARY:
        raise UnreadableError(f"is not {_BINARY[suffix]} file, despite its name")
    if data.startswith(b"{\\rtf"):
        raise UnreadableError("is an RTF file; save it as DOCX")
    opens_as_html = data[:256].lstrip().lower().startswith((b"<!doctype html", b"<html"))
    is_html = opens_as_html or suffix in (".html", ".htm", ".xhtml")
    if (text := decode(data, notes, html.declared_encoding(data) if is_html else None)) is None:
        raise UnreadableError("is not a PDF, DOCX or XLSX file, nor text in an encoding that gemlet knows")
    if is_html:
        return html.read(text)
    if suffix in (".csv", ".tsv"):
        return plain.read_table(text, notes)
    return plain.read_markdown(text) if suffix in (".md", ".markdown") else plain.read_text(text)


def _note_mislabel(kind: str, suffix: str, notes: list[str]) -> None:
    if suffix in SUFFIXES and _BINARY.get(suffix) != kind:
        notes.append(f"it is {kind} file despite its name, and was read as one")

"""The formats that gemlet reads: how each is recognised, and which reader takes it.

Readers are imported when their format is met, since some load large libraries.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.readers import MOST_BYTES, UnreadableError, plain
from gemlet.plaintext import EncodingError, decode


@dataclass
class Source:
    """A file to read, with the notes that its reader adds to."""

    data: bytes
    suffix: str  # in lower case, with its dot
    notes: list[str]
    password: str | None = None
    encoding: str | None = None
    depth: int = 0  # how many messages it is attached inside

    @cached_property
    def members(self) -> frozenset[str]:
        """The names in a ZIP archive. Other files have none."""
        if not self.data.startswith(b"PK\x03\x04"):
            return frozenset()
        from gemlet.documents.readers import archive

        with archive.opened(self.data) as package:
            return frozenset(package.namelist())

    def text(self) -> str:
        try:
            text = decode(self.data, self.notes, self.encoding)
        except EncodingError as error:
            raise UnreadableError(str(error)) from None
        if text is None:
            raise UnreadableError(f"is not a {_NAMES} file, nor text in an encoding that gemlet knows")
        return text


class Format(NamedTuple):
    name: str  # with its article
    suffixes: tuple[str, ...]
    read: Callable[[Source], list[Passage]]
    recognises: Callable[[Source], object] | None = None  # by its contents; text is known by its suffix instead


def _is_pdf(source: Source) -> bool:
    return source.data.startswith(b"%PDF-") or (source.suffix == ".pdf" and b"%PDF-" in source.data[:1024])


def _pdf(source: Source) -> list[Passage]:
    from gemlet.documents.readers.pdf import reading

    return reading.read(source.data, source.password, source.notes)


def _is_docx(source: Source) -> bool:
    if not source.members:
        return False
    from gemlet.documents.readers import archive, docx

    with archive.opened(source.data) as package:
        return bool(docx.main_part(package))


def _docx(source: Source) -> list[Passage]:
    from gemlet.documents.readers import archive, docx

    with archive.opened(source.data) as package:
        return docx.read(package, docx.main_part(package) or "", source.notes)


def _xlsx(source: Source) -> list[Passage]:
    from gemlet.documents.readers import archive, xlsx

    with archive.opened(source.data) as package:
        return xlsx.read(source.data, package, source.notes)


def _html(source: Source) -> list[Passage]:
    from gemlet.documents.readers import html

    return html.read(source.text())


# The first to recognise a file takes it.
FORMATS = (
    Format("a PDF", (".pdf",), _pdf, _is_pdf),
    Format("a DOCX", (".docx",), _docx, _is_docx),
    Format("an XLSX", (".xlsx", ".xlsm"), _xlsx, lambda source: "xl/workbook.xml" in source.members),
    Format("an HTML", (".html", ".htm", ".xhtml"), _html),
    Format("a Markdown", (".md", ".markdown"), lambda source: plain.read_markdown(source.text())),
    Format("a CSV", (".csv", ".tsv"), lambda source: plain.read_table(source.text(), source.notes)),
    Format("a text", (".txt",), lambda source: plain.read_text(source.text())),
)
# How the files begin that no format above has recognised, and that must not be taken for text.
_REFUSED = {
    b"PK\x03\x04": "is a ZIP archive, but not a document that gemlet reads",
    b"\xd0\xcf\x11\xe0": "is an encrypted or old-format Office file; save it as DOCX or XLSX with no password",
    b"{\\rtf": "is an RTF file; save it as DOCX",
}
_BY_SUFFIX = {suffix: one for one in FORMATS for suffix in one.suffixes}
_NAMES = " or".join(", ".join(one.name.partition(" ")[2] for one in FORMATS if one.recognises).rsplit(",", 1))
SUFFIXES = tuple(_BY_SUFFIX)


def passages_of(source: Source) -> list[Passage]:
    if not source.data:
        raise UnreadableError("is empty")
    if len(source.data) > MOST_BYTES:
        raise UnreadableError(f"is larger than the limit of {MOST_BYTES >> 20} MiB")
    return _format_of(source).read(source)


def _format_of(source: Source) -> Format:
    named = _BY_SUFFIX.get(source.suffix)
    for one in FORMATS:
        if one.recognises and one.recognises(source):
            if named and source.suffix not in one.suffixes:
                source.notes.append(f"it is {one.name} file despite its name, and was read as one")
            return one
    for start, cause in _REFUSED.items():
        if source.data.startswith(start):
            raise UnreadableError(cause)
    opening = source.data[:512].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n").lower()
    # Many programs export a web page under the name of an old Office file. Under any other, it is a failed download.
    if named and named.recognises and not (source.suffix in (".doc", ".xls") and opening.startswith(b"<")):
        raise UnreadableError(f"is not {named.name} file, despite its name")
    if opening.startswith((b"<!doctype html", b"<html")) or (named and named.recognises):
        return _BY_SUFFIX[".html"]
    return named or _BY_SUFFIX[".txt"]

"""The formats that gemlet reads: how each is recognised, and which reader takes it.

Readers are imported when their format is met, since some load large libraries.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.readers import MOST_BYTES, UnreadableError, plain
from gemlet.plaintext import EncodingError, decode

if TYPE_CHECKING:
    from gemlet.documents.readers.office.reader import OfficeFile


@dataclass
class Source:
    """A file to read, with the notes that its reader adds to."""

    data: bytes
    suffix: str  # in lower case, with its dot
    notes: list[str]
    password: str | None = None
    encoding: str | None = None

    @cached_property
    def office(self) -> "OfficeFile | None":
        """The file opened, if it is a ZIP archive, a compound file or RTF."""
        if not self.data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")):
            return None
        from gemlet.documents.readers.office.reader import OfficeFile

        return OfficeFile(self.data)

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
    from gemlet.documents.readers.pdf import reader

    return reader.read(source.data, source.password, source.notes)


def _is_image(source: Source) -> bool:
    return bool(_IMAGE.match(source.data))


def _image(source: Source) -> list[Passage]:
    from gemlet.documents.readers import image

    return image.read(source.data, source.notes)


def _office(name: str, *suffixes: str) -> Format:
    return Format(
        name,
        suffixes,
        lambda source: source.office.read(source.notes) if source.office else [],
        lambda source: source.office and source.office.suffix == suffixes[0],
    )


def _html(source: Source) -> list[Passage]:
    from gemlet.documents.readers import html

    return html.read(source.text(), source.notes)


def _markdown(source: Source) -> list[Passage]:
    from gemlet.documents.readers import markdown

    return markdown.read(source.text(), source.notes)


def _mail(source: Source) -> list[Passage]:
    from gemlet.documents.readers import mail

    def read_file(data: bytes, name: str, notes: list[str]) -> list[Passage]:
        return passages_of(Source(data, PurePath(name).suffix.lower(), notes, source.password))

    return mail.read(source.data, source.encoding, source.notes, read_file)


IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")
_IMAGE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
# The first to recognise a file takes it.
FORMATS = (
    Format("a PDF", (".pdf",), _pdf, _is_pdf),
    _office("a DOCX", ".docx", ".docm", ".dotx"),
    _office("an XLSX", ".xlsx", ".xlsm", ".xltx"),
    _office("a PPTX", ".pptx", ".pptm", ".ppsx"),
    _office("a DOC", ".doc"),
    _office("an XLS", ".xls"),
    _office("a PPT", ".ppt", ".pps"),
    _office("an RTF", ".rtf"),
    _office("an ODT", ".odt"),
    _office("an ODS", ".ods"),
    _office("an ODP", ".odp"),
    _office("an EPUB", ".epub"),
    Format("an image", IMAGE_SUFFIXES, _image, _is_image),
    Format("an HTML", (".html", ".htm", ".xhtml"), _html),
    Format("a Markdown", (".md", ".markdown"), _markdown),
    Format("an EML", (".eml",), _mail),
    Format("a CSV", (".csv", ".tsv"), lambda source: plain.read_table(source.text(), source.notes)),
    Format("a text", (".txt",), lambda source: plain.read_text(source.text())),
)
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
    opening = source.data[:512].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n").lower()
    if source.suffix in (".doc", ".xls") and b"<?mso-application" in opening:
        raise UnreadableError("is in an XML format of Office 2003; save it as DOCX or XLSX")
    if source.suffix == ".xls" and b"\t" in opening and not opening.startswith(b"<"):
        return _BY_SUFFIX[".tsv"]  # as many programs export a table
    # Many programs export a web page under the name of an old Office file. Under any other, it is a failed download.
    if named and named.recognises and not (source.suffix in (".doc", ".xls") and opening.startswith(b"<")):
        raise UnreadableError(f"is not {named.name} file, despite its name")
    if opening.startswith((b"<!doctype html", b"<html")) or (named and named.recognises):
        return _BY_SUFFIX[".html"]
    return named or _BY_SUFFIX[".txt"]

"""Tells the formats of this package apart by their content, and turns any failure of a parser into one sentence."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from gemlet.documents.document import Passage
from gemlet.documents.readers import Unread, UnreadableError
from gemlet.documents.readers.office import doc, docx, epub, odf, ppt, pptx, rtf, xls, xlsx
from gemlet.documents.readers.office.archive import Package
from gemlet.documents.readers.office.compound import Compound
from gemlet.documents.readers.office.content import ENCRYPTED
from gemlet.documents.readers.symbols import UNKNOWN

_Reader = Callable[[list[str]], list[Passage]]  # takes the notes

_MAIN_PARTS = {
    ".docx": (docx.read, r"word/document\d*\.xml"),
    ".xlsx": (xlsx.read, r"xl/workbook\d*\.xml"),
    ".pptx": (pptx.read, r"ppt/presentation\d*\.xml"),
}
_OPEN_DOCUMENTS = {b"text": ".odt", b"spreadsheet": ".ods", b"presentation": ".odp"}
_STREAMS = {
    "WordDocument": (".doc", doc.read),
    "Workbook": (".xls", xls.read),
    "Book": (".xls", xls.read),
    "PowerPoint Document": (".ppt", ppt.read),
}


class OfficeFile:
    """An RTF file, a ZIP archive or a compound file. `suffix` is the usual one of its format."""

    def __init__(self, data: bytes) -> None:
        with _parser_errors():
            if data.startswith(b"PK"):
                self.suffix, self._reader = _zipped(Package(data))
            elif data.startswith(b"\xd0"):
                self.suffix, self._reader = _compound(data)
            else:
                self.suffix, self._reader = ".rtf", partial(rtf.read, data)

    def read(self, notes: list[str]) -> list[Passage]:
        with _parser_errors():
            passages = self._reader(notes)
        unknown = sum(passage.text.count(UNKNOWN, passage.repeated) for passage in passages)
        if unknown and self.suffix != ".epub":  # an EPUB's pages have their own note
            notes.append(Unread(f"{unknown} of its signs could not be read, and each appears as {UNKNOWN}"))
        return passages


@contextmanager
def _parser_errors() -> Iterator[None]:
    try:
        yield
    except (UnreadableError, MemoryError, ImportError):
        raise
    except Exception as error:  # ZIP, XML and binary parsers have no exception in common
        raise UnreadableError("is a damaged or incomplete document") from error


def _zipped(package: Package) -> tuple[str, _Reader]:
    for suffix, (reader, pattern) in _MAIN_PARTS.items():
        if main := next((name for name in package.names if re.fullmatch(pattern, name)), None):
            return suffix, partial(reader, package, main)
    if "META-INF/container.xml" in package:
        return ".epub", partial(epub.read, package)
    kind = re.match(rb"application/vnd\.oasis\.opendocument\.(text|spreadsheet|presentation)", package.read("mimetype"))
    if kind:
        return _OPEN_DOCUMENTS[kind[1]], partial(odf.read, package)
    if "xl/workbook.bin" in package:
        raise UnreadableError("is an XLSB file; save it as XLSX")
    raise UnreadableError("is a ZIP archive, but not a document that gemlet reads")


def _compound(data: bytes) -> tuple[str, _Reader]:
    try:
        file = Compound(data)
    except (OSError, ValueError):  # encrypted files of the newer formats have this container too
        raise UnreadableError("is an old-format or encrypted Office file that is damaged or incomplete") from None
    if "EncryptedPackage" in file:
        raise UnreadableError(ENCRYPTED)
    for stream, (suffix, reader) in _STREAMS.items():
        if stream in file:
            return suffix, partial(reader, file)
    raise UnreadableError("is an Office file of a kind that gemlet does not read, such as an Outlook message")

"""PDF, through PDFium."""

import re
import threading
import zlib
from contextlib import suppress
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from gemlet.documents.document import Passage
from gemlet.documents.readers import MOST_EXPANDED, PRIVATE, LockedError, UnreadableError
from gemlet.documents.readers.pdf.areas import Area
from gemlet.documents.readers.pdf.assembly import passages_of
from gemlet.documents.readers.pdf.page import DAMAGED, Page, read_pictures, take_page
from gemlet.documents.readers.pdf.pictures import Known

_LOCK = threading.Lock()  # PDFium may be used by one thread at a time, whatever the document


def read(data: bytes, password: str | None, notes: list[str]) -> list[Passage]:
    _refuse_expansion(data)
    with _LOCK:
        document = _open(data, password, notes)
        count = len(document)
    try:
        known: Known = {}
        return passages_of((_read_page(document, number, known) for number in range(1, count + 1)), notes)
    finally:
        with _LOCK:
            document.close()


def _read_page(document: Any, number: int, known: Known) -> Page:
    try:
        with _LOCK:
            page = take_page(document, number, known)
    except pdfium.PdfiumError:
        return Page(number, Area(0, 0, 1, 1), notes=[DAMAGED])
    read_pictures(page)
    return page


def _open(data: bytes, password: str | None, notes: list[str]) -> Any:
    # A file that only restricts printing or copying opens with no password, and refuses one meant for another file.
    for attempt in dict.fromkeys((None, password)):
        try:
            document = pdfium.PdfDocument(data, password=attempt)
        except UnicodeEncodeError:
            raise LockedError("cannot be opened with a password that is not UTF-8") from None
        except pdfium.PdfiumError as error:
            if error.err_code == raw.FPDF_ERR_SECURITY:
                raise UnreadableError("is encrypted in a way that gemlet cannot open") from None
            if error.err_code != raw.FPDF_ERR_PASSWORD:
                raise UnreadableError("is a damaged or incomplete PDF") from None
        else:
            if attempt is not None:
                notes.append(PRIVATE)
            return document
    raise LockedError("does not open with that password" if password else "is encrypted; give its --password")


def _refuse_expansion(data: bytes) -> None:
    """PDFium inflates a stream whole, up to a gigabyte. Pictures are left out: reading text does not unpack them."""
    view = memoryview(data)
    for start in re.finditer(rb"stream(?<!endstream)\r?\n", data):
        if b"/Image" in data[max(0, start.start() - 400) : start.start()].rpartition(b" obj")[2]:
            continue
        end = data.find(b"endstream", start.end())
        if end < 0:
            return
        stream: bytes | memoryview = view[start.end() : end]
        with suppress(zlib.error):
            for _ in range(4):  # filters can be stacked
                stream = zlib.decompressobj().decompress(stream, MOST_EXPANDED + 1)
                if len(stream) > MOST_EXPANDED:
                    raise UnreadableError(f"expands to more than the limit of {MOST_EXPANDED >> 20} MiB")

"""Opens a PDF with PDFium, and makes passages of its pages."""

import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from gemlet.documents.document import Passage
from gemlet.documents.readers import MOST_EXPANDED, PRIVATE, LockedError, UnreadableError
from gemlet.documents.readers.clauses import Clauses
from gemlet.documents.readers.lines import Line
from gemlet.documents.readers.passages import cut
from gemlet.documents.readers.pdf.geometry import Area, Piece
from gemlet.documents.readers.pdf.page import DAMAGED, Page, read_pictures, take_page
from gemlet.documents.readers.pdf.page_breaks import Body, body_of
from gemlet.documents.readers.pdf.pictures import PictureCache
from gemlet.documents.readers.pdf.running_heads import PageMargins, strip_margins

_LOCK = threading.Lock()  # PDFium may be used by one thread at a time, whatever the document


def read(data: bytes, password: str | None, notes: list[str]) -> list[Passage]:
    _refuse_expansion(data)
    with _LOCK:
        document = _open(data, password, notes)
        count = len(document)
    try:
        known: PictureCache = {}
        return passages_of((_read_page(document, number, known) for number in range(1, count + 1)), notes)
    finally:
        with _LOCK:
            document.close()


def _read_page(document: Any, number: int, known: PictureCache) -> Page:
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


def passages_of(pages: Iterable[Page], notes: list[str]) -> list[Passage]:
    """Holds only a few pages at a time. Each note goes into `notes` once, with all the pages that it is about."""
    pages_by_note: dict[str, list[int]] = defaultdict(list)
    writer = _Writer()
    waiting: tuple[PageMargins, Body] | None = None  # the next page may end its last sentence
    for current in strip_margins(pages):
        for note in dict.fromkeys(current.page.notes):
            pages_by_note[note].append(current.page.number)
        body = body_of(current.page, waiting[1] if waiting else None)
        if waiting:
            writer.add(*waiting)
        waiting = current, body
    if waiting:
        writer.add(*waiting)
    notes += [type(note)(note.format(_name_pages(numbers))) for note, numbers in pages_by_note.items()]
    return writer.passages


class _Writer:
    def __init__(self) -> None:
        self.passages: list[Passage] = []
        self._clause = ""
        self._watermarks: set[frozenset[str]] = set()

    def add(self, margins: PageMargins, body: Body) -> None:
        page, (header, footer) = margins.page, margins.kept
        turn = page.texts[0].turn if page.texts else 0
        lines = [entry.line._replace(number=at) for at, entry in enumerate(body.entries) if entry.line.text]
        clauses = Clauses(((line.number, line.text) for line in lines if not line.separator), self._clause)
        self._clause = clauses.last

        def locate(first: int, last: int) -> str:
            return ", ".join(filter(None, (f"page {page.number}", clauses.between(first, last))))

        self._add_apart(page, header, turn, "header")
        self.passages += cut(lines, locate, page.number)
        self._add_apart(page, footer, turn, "footer")
        if (watermarks := frozenset(piece.text for piece in page.watermarks)) not in self._watermarks:
            self._watermarks.add(watermarks)
            self._add_apart(page, page.watermarks, 0, "watermark or slanted text")

    def _add_apart(self, page: Page, pieces: list[Piece], turn: int, name: str) -> None:
        if lines := [Line(0, piece.text, boxes=(page.box(piece, turn, 0, len(piece.text)),)) for piece in pieces]:
            self.passages += cut(lines, lambda first, last: f"page {page.number}, {name}", page.number)


def _name_pages(pages: list[int]) -> str:
    runs = [[page for _, page in run] for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"pages {named}" if len(pages) > 1 else f"page {named}"

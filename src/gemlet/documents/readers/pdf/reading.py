"""PDF, through PDFium."""

import math
import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import groupby, starmap
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from gemlet.documents.document import Passage
from gemlet.documents.folding import RADICALS
from gemlet.documents.readers import MOST_EXPANDED, PRIVATE, LockedError, UnreadableError, ocr
from gemlet.documents.readers.passages import Line, cut, row_text
from gemlet.documents.readers.pdf import drawing
from gemlet.documents.readers.pdf.layout import arrange
from gemlet.documents.readers.pdf.pieces import Grid, Piece, Rule, TextLine, join, level
from gemlet.errors import needs_extra

_LOCK = threading.Lock()  # PDFium may be used by one thread at a time, whatever the document
# Fonts often map a glyph to the radical or ligature that looks the same. PDFium gives 2 for a hyphen at a line's end.
_REPAIRS = RADICALS | {2: "-", 0xFB00: "ff", 0xFB01: "fi", 0xFB02: "fl", 0xFB03: "ffi", 0xFB04: "ffl"}
_WORD = re.compile(r"[^\s\x02]+\x02?|\x02")
_LAST_DIGIT = re.compile(r"(?<=\d)\d(?=\D*$)")  # of several, so it may be a footnote's mark
_NONSENSE = re.compile("[\x00\x01\x03-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_DIRECTIONS = [(1, 0), (0, -1), (-1, 0), (0, 1)]  # of text, by clockwise quarter turns
_SCAN_PIXELS = 2000  # along a page's longer side
_STAMP = 200  # characters: a scan may carry this much real text, such as a page number or a header


def read(data: bytes, password: str | None, notes: list[str]) -> list[Passage]:
    _refuse_expansion(data)
    passages: list[Passage] = []
    troubles: dict[str, list[int]] = defaultdict(list)
    with _LOCK:
        document = _open(data, password, notes)
        count = len(document)
    try:
        for number in range(1, count + 1):
            try:
                with _LOCK, closing(_page(document, number - 1)) as page:
                    lines, trouble, picture = _read_page(page)
            except pdfium.PdfiumError:
                lines, trouble, picture = [], "damage prevents reading {}", None
            if picture is not None:
                seen = _texts(arrange(ocr.recognise(picture)))
                if sum(map(len, seen)) > sum(map(len, lines)):
                    lines, trouble = seen, "OCR read {}, and may have made mistakes"
                else:
                    trouble = "" if lines else "there is no usable text on {}, even with OCR"
            if trouble:
                troubles[trouble].append(number)
            passages += cut(starmap(Line, enumerate(lines)), partial(_locate, number), number)
    finally:
        with _LOCK:
            document.close()
    notes += [trouble.format(_name_pages(pages)) for trouble, pages in troubles.items()]
    return passages


def _texts(blocks: list[TextLine | Grid]) -> list[str]:
    rows = ([block.text] if isinstance(block, TextLine) else map(row_text, block.table.rows) for block in blocks)
    return [text for texts in rows for text in texts]


def _locate(page: int, first: int, last: int) -> str:
    return f"page {page}"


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


def _page(document: Any, index: int) -> Any:
    """With what was typed into its form fields and text boxes, which a PDF keeps apart from the page's own text."""
    page = document[index]
    for number in range(raw.FPDFPage_GetAnnotCount(page.raw)):
        annotation = raw.FPDFPage_GetAnnot(page.raw, number)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT):
            raw.FPDFPage_Flatten(page.raw, raw.FLAT_NORMALDISPLAY)
            page.close()
            return document[index]
    return page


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


def _read_page(page: Any) -> tuple[list[str], str, Any]:
    """The lines; what to say about the page, if anything; and its picture, if OCR should be tried."""
    with closing(page.get_textpage()) as layer:
        text = "".join(_characters(layer.raw))
        size = len("".join(text.split()))
        garbled = _nonsense(layer.raw, text) > 0.3 * size
        lines = [] if garbled else _lines(layer.raw, text, drawing.drawn_rules(page))
    if lines and (size > _STAMP or not _is_scan(page)):
        return lines, "", None
    if not raw.FPDFPage_CountObjects(page.raw) and not raw.FPDFPage_GetAnnotCount(page.raw):
        return [], "there is nothing on {}", None
    if not ocr.installed():
        return (
            lines,
            "there is little or no usable text on {}; " + needs_extra("reading scans", "ocr").rstrip("."),
            None,
        )
    with closing(page.render(scale=_SCAN_PIXELS / max(*page.get_size(), 1))) as bitmap:
        return lines, "", bitmap.to_numpy()[..., :3].copy()


def _characters(layer: Any) -> Iterator[str]:
    """One by one, since the positions in PDFium's whole text do not always match those of its boxes."""
    codes = map(partial(raw.FPDFText_GetUnicode, layer), range(raw.FPDFText_CountChars(layer)))
    return (chr(code) if code < 0x110000 else "\ufffd" for code in codes)


def _nonsense(layer: Any, text: str) -> int:
    """About how many characters mean nothing. A font with no Unicode map gives glyph numbers that look like letters."""
    sample = range(0, len(text), 7)
    unmapped = sum(raw.FPDFText_HasUnicodeMapError(layer, at) == 1 for at in sample if not text[at].isspace())
    return max(len(_NONSENSE.findall(text)), unmapped * sample.step)


def _lines(layer: Any, text: str, rules: list[Rule]) -> list[str]:
    """Text in each direction is turned upright and arranged by itself, the commonest direction first."""
    turned: dict[int, list[Piece]] = defaultdict(list)
    box = raw.FS_RECTF()

    def place(at: int, turn: int) -> Piece:
        raw.FPDFText_GetLooseCharBox(layer, at, box)
        dx, dy = _DIRECTIONS[turn]
        x0, x1 = box.left * dx + box.top * dy, box.right * dx + box.bottom * dy
        y0, y1 = box.left * dy - box.top * dx, box.right * dy - box.bottom * dx
        if not math.isfinite(x0 + x1 + y0 + y1):
            x0 = x1 = y0 = y1 = 0.0
        return Piece(text[at], min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1), at)

    for word in _WORD.finditer(text):
        start, end = word.span()
        turn = round(raw.FPDFText_GetCharAngle(layer, start) / (math.pi / 2)) % 4
        first, last = place(start, turn), place(end - 1, turn)
        # PDFium may put no space between two cells, so a word whose ends lie oddly is looked at letter by letter.
        width = (end - start) * max(first.right - first.left, last.right - last.left)
        digit = _LAST_DIGIT.search(text, start, end)
        raised = digit and first.bottom - place(digit.start(), turn).bottom > 0.2 * first.height
        if 0 <= last.right - first.right < width + 0.5 * first.height and level(first, last) and not raised:
            first.text, first.right = word[0], last.right
            turned[turn].append(first)
        else:
            turned[turn] += join((place(at, turn) for at in range(start, end)), "")
    turns = sorted(turned, key=lambda turn: -len(turned[turn]))
    lines = [line for turn in turns for line in _texts(arrange(turned[turn], drawing.turned(rules, turn)))]
    # Characters beyond the first plane arrive as two halves.
    joined = (line.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for line in lines)
    return [line.translate(_REPAIRS) for line in joined]


def _is_scan(page: Any) -> bool:
    """Whether pictures cover much of the page."""
    bounds = [picture.get_bounds() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return bool(covered > 0.4 * math.prod(page.get_size()))


def _name_pages(pages: list[int]) -> str:
    runs = [[page for _, page in run] for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"page{'s' * (len(pages) > 1)} {named}"

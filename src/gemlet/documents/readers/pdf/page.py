"""Takes one page from PDFium: its words as they are shown, its rules, and the pictures that are left to OCR."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gemlet.documents.document import Box
from gemlet.documents.readers import Unread, ocr
from gemlet.documents.readers.pdf.annotations import Annotations, annotated_page
from gemlet.documents.readers.pdf.geometry import Area, Finder, Piece, Placed, Rule, around, middle, turned
from gemlet.documents.readers.pdf.hidden import remove_copies, remove_unseen
from gemlet.documents.readers.pdf.objects import Contents, contents_of
from gemlet.documents.readers.pdf.paths import drawn_rules, has_chart, slanted_strokes, with_check_boxes
from gemlet.documents.readers.pdf.pictures import Picture, PictureCache, groups_of, picture_of, pictures_of
from gemlet.documents.readers.pdf.typography import spell
from gemlet.documents.readers.pdf.watermarks import take_watermarks
from gemlet.documents.readers.pdf.words import TextLayer
from gemlet.errors import needs_extra

# Notes, with a place for the pages that they are about.
BLANK = "there is nothing on {}"
BY_OCR = "OCR read {}, and may have made mistakes"
DAMAGED = Unread("damage prevents reading {}")
NO_TEXT = Unread("there is no usable text on {}, even with OCR")
_NEEDS_OCR = Unread("there is little or no usable text on {}; " + needs_extra("reading scans", "ocr").rstrip("."))
_PICTURES = Unread("pictures on {} were not read; " + needs_extra("reading their text", "ocr").rstrip("."))
_CHARTS = Unread("charts or pictures on {} were not read, apart from any text in them")
_UNKNOWN = Unread("some characters on {} were not read, as their font does not say what they are")


@dataclass
class Words:
    """Text in one direction, turned upright, to be arranged by itself."""

    turn: int
    pieces: list[Piece]


@dataclass
class Page:
    number: int
    area: Area
    turn: int = 0  # of text that is upright as the page is shown
    texts: list[Words] = field(default_factory=list)  # the main one first
    rules: list[Rule] = field(default_factory=list)
    watermarks: list[Piece] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def box(self, item: Placed, turn: int, start: int, end: int) -> Box:
        """Of something in the coordinates of text at that `turn`."""
        area, page = item, self._shown
        if turn != self.turn:
            (area,) = turned([around([item])], (self.turn - turn) % 4)
        width, height = page.right - page.left or 1, page.bottom - page.top or 1
        left, right = _share((area.left - page.left) / width), _share((area.right - page.left) / width)
        top, bottom = _share((area.top - page.top) / height), _share((area.bottom - page.top) / height)
        return Box(self.number, left, top, right, bottom, start, end)

    @cached_property
    def _shown(self) -> Area:
        return turned([self.area], self.turn)[0]


def _share(value: float) -> float:
    return 0.0 if value < 0 else 1.0 if value > 1 else (value * 1e4 + 0.5) // 1 / 1e4


def take_page(document: Any, number: int, known: PictureCache) -> Page:
    """All that needs PDFium. `read_pictures` does the rest."""
    source, annotations = annotated_page(document, number - 1)
    with closing(source):
        contents = contents_of(source)
        rules = drawn_rules(source) if contents.paths else []
        page = Page(number, contents.area, -source.get_rotation() // 90 % 4, rules=rules)
        groups = groups_of(contents)
        transcribed = set(remove_unseen(contents, list(map(around, groups))))
        remove_copies(contents)
        page.watermarks = take_watermarks(contents)
        # PDFium sorts the runs of a line from left to right as the page is shown.
        turns = Counter(run.turn for run in contents.runs)
        source.set_rotation(-max(turns, key=turns.__getitem__, default=page.turn) % 4 * 90)
        with closing(source.get_textpage()) as text:
            layer = TextLayer(text.raw, contents.runs)
            page.texts = _texts(page, contents, layer, annotations)
        if page.texts:
            unread = [group for group in groups if around(group) not in transcribed]
            page.pictures = pictures_of(contents, unread, layer.garbled, known)
        elif contents.images or layer.garbled or sum(path.segments for path in contents.paths) > 20:
            page.pictures = [picture_of(contents, contents.area)]
        elif not page.watermarks:
            page.notes.append(BLANK)
        if layer.has_unknown or (layer.garbled and page.texts and not ocr.installed()):
            page.notes.append(_UNKNOWN)
        if has_chart(contents, [piece for text in page.texts if not text.turn for piece in text.pieces]):
            page.notes.append(_CHARTS)
    return page


def read_pictures(page: Page) -> None:
    """Adds what OCR finds to the page's text, and names what is left."""
    for picture in page.pictures:
        if not ocr.installed():
            page.notes.append(_NEEDS_OCR if picture.is_scan else _PICTURES)
            continue
        picture.read(page.turn)
        if picture.pieces:
            page.notes.append(BY_OCR)
            _add(page, picture)
        if picture.shows_more:
            page.notes.append(_CHARTS if page.texts else NO_TEXT)


def _add(page: Page, picture: Picture) -> None:
    """Text that was typed across a scan's own is kept apart from it."""
    typed = next((text for text in page.texts if text.turn == picture.turn), Words(0, []))
    finder, pieces, crossed = Finder(typed.pieces), [], False
    for piece in picture.pieces:
        over = sorted(finder.within(piece), key=lambda word: word.left)
        if "".join(piece.text.split()) not in "".join(word.text for word in over):
            pieces.append(replace(piece))
            crossed = crossed or bool(over)
    if typed.pieces and not crossed:
        typed.pieces = _among(typed.pieces, pieces)
    elif pieces:
        page.texts.append(Words(picture.turn, pieces))
    page.texts.sort(key=_length, reverse=True)


def _among(words: list[Piece], others: list[Piece]) -> list[Piece]:
    """As if `others` were stored before the first word that lies below their start."""
    at = next((at for at, word in enumerate(words) if others and word.top > middle(others[0])), len(words))
    merged = [*words[:at], *others, *words[at:]]
    for order, word in enumerate(merged):
        word.order = order
    return merged


def _length(text: Words) -> int:
    return sum(len(piece.text) for piece in text.pieces)


def _texts(page: Page, contents: Contents, layer: TextLayer, annotations: Annotations) -> list[Words]:
    texts = []
    for turn, words in layer.words().items():
        lines = [*turned(page.rules, turn), *slanted_strokes(contents, turn)]
        pieces = spell(layer, words, turn, lines, turned(annotations.struck_out, turn))
        # The boxes of a form's fields are among its values.
        texts.append(Words(turn, pieces if turn or annotations.values else with_check_boxes(contents, pieces)))
    if len(texts) > 1:
        texts.sort(key=_length, reverse=True)
    if annotations.values:
        texts = texts or [Words(page.turn, [])]
        for order, (value, area) in enumerate(annotations.values, len(layer.text)):
            (area,) = turned([area], texts[0].turn)
            height = min(area.bottom - area.top, 12)
            right = min(area.right, area.left + height * max(0.5 * len(value), 1.5))
            top, bottom = middle(area) - height / 2, middle(area) + height / 2
            texts[0].pieces.append(Piece(value, area.left, top, right, bottom, order))
    return texts

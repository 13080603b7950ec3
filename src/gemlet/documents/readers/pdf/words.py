"""The words of a page, from PDFium's characters, each turned upright."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_double, c_int, c_ushort, c_void_p, cast
from functools import partial
from itertools import repeat
from operator import neg
from typing import Any

from pypdfium2 import raw

from gemlet.documents.folding import RADICALS
from gemlet.documents.readers.pdf.areas import Area, centre, middle
from gemlet.documents.readers.pdf.glyphs import family, shown, with_usual_signs
from gemlet.documents.readers.pdf.objects import Run
from gemlet.documents.readers.pdf.pieces import Piece
from gemlet.documents.readers.symbols import UNKNOWN

# Fonts often map a glyph to the radical or ligature that looks the same. PDFium gives 2 for a hyphen at a line's end,
# and a soft hyphen that is drawn is a hyphen or a minus.
_REPAIRS = RADICALS | {2: "-", 0xAD: "-", 0xFB00: "ff", 0xFB01: "fi", 0xFB02: "fl", 0xFB03: "ffi", 0xFB04: "ffl"}
_WORD = re.compile(r"[^\s\x02]+\x02?|\x02")
_INNER_DIGIT = re.compile(r"(?<=.)\d(?=\D+$)")  # the last one, which may be a power or a footnote's mark
_NONSENSE = re.compile("[\x00\x01\x03-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_CONTROLS = re.compile("[\x00\x01\x03-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ufffe\uffff]")
_HALVES = re.compile("[\ud800-\udfff]")

# Takes plain addresses, so that it can fill an array.
_LOOSE_BOX = cast(raw.FPDFText_GetLooseCharBox, CFUNCTYPE(c_int, c_void_p, c_int, c_void_p))

Sides = tuple[float, float, float, float]


def characters(layer: Any) -> str:
    """With each at the index by which PDFium knows it."""
    count = max(raw.FPDFText_CountChars(layer), 0)
    units = (c_ushort * (count + 1))()
    if count and raw.FPDFText_GetText(layer, 0, count, units) == count + 1:
        text = bytes(units)[:-2].decode("utf-16-le", "surrogatepass")
        if len(text) == count and not _HALVES.search(text):
            return re.sub("\ufffe", lambda found: chr(raw.FPDFText_GetUnicode(layer, found.start())), text)
    # The whole text lacks control characters, and so its places are not those of the boxes.
    codes = map(partial(raw.FPDFText_GetUnicode, layer), range(count))
    return "".join(chr(code) if code < 0x110000 else "\ufffd" for code in codes)


def repaired(text: str) -> str:
    if _HALVES.search(text):  # of characters beyond the first plane
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.translate(_REPAIRS)


def _turned(box: Sides, turn: int) -> Sides:
    for _ in range(turn):
        box = box[1], -box[2], box[3], -box[0]
    return box


class Layer:
    """A page's characters. Those that cannot be seen or have no known meaning are spaces in `text`."""

    def __init__(self, layer: Any, runs: list[Run]) -> None:
        self._layer, self._address = layer, cast(layer, c_void_p).value
        self._runs = {bytes(run.handle): run for run in runs}
        self.text = characters(layer)
        self.garbled: list[Run] = []
        self._read_symbols({run for run in runs if run.covered or family(run.font)})
        self.text = with_usual_signs(self.text)
        self._drop_garbled()
        self.text = _CONTROLS.sub(UNKNOWN, self.text)

    def words(self) -> dict[int, list[list[Piece]]]:
        """By quarter turn. A word is one piece, or if its ends lie oddly a piece for each glyph."""
        turns = {run.turn for run in self._runs.values()}
        matches = list(_WORD.finditer(self.text))
        starts = [match.start() for match in matches]
        if len(turns) > 1:
            directions = [run.turn if (run := self.run(start)) else 0 for start in starts]
        else:
            directions = [min(turns, default=0)] * len(starts)
        firsts, lasts = self._boxes(starts, directions), self._boxes([match.end() - 1 for match in matches], directions)
        found: dict[int, list[list[Piece]]] = defaultdict(list)
        seen = set()
        for match, start, turn, first, last in zip(matches, starts, directions, firsts, lasts, strict=True):
            word, (left, top, right, bottom), (last_left, last_top, last_right, last_bottom) = match[0], first, last
            if (copy := (word, left // 1, top // 1)) in seen:
                continue
            seen.add(copy)
            # PDFium may put no space between two cells.
            height, width = bottom - top, len(word) * max(right - left, last_right - last_left)
            plain = 0 <= last_right - right <= width + 0.5 * height
            plain = plain and abs(last_top - top) + abs(last_bottom - bottom) <= 0.2 * height
            if plain and not word.isalpha() and (digit := _INNER_DIGIT.search(word)):
                inner = self.glyph(start + digit.start(), turn)
                plain = inner.height > 0.9 * height and bottom - inner.bottom < 0.2 * height
            piece = Piece(word, left, top, last_right, bottom, start)
            found[turn].append([piece] if plain else self.glyphs([piece], turn))
        return found

    def glyph(self, at: int, turn: int) -> Piece:
        return Piece(self.text[at], *self._boxes([at], [turn])[0], at)

    def glyphs(self, word: list[Piece], turn: int) -> list[Piece]:
        if len(word) > 1:
            return word
        places = range(word[0].order, word[0].order + len(word[0].text))
        boxes = self._boxes(places, [turn] * len(places))
        return [Piece(self.text[at], *box, at) for at, box in zip(places, boxes, strict=True)]

    def _boxes(self, places: Sequence[int], turns: list[int]) -> list[Sides]:
        """Of so many characters at once, which takes a third of the time of a loop in Python."""
        sides = array("f", bytes(16 * len(places)))
        start = sides.buffer_info()[0]
        sum(map(_LOOSE_BOX, repeat(self._address), places, range(start, start + 16 * len(places), 16)))
        if not math.isfinite(sum(sides)):
            sides = array("f", (side if math.isfinite(side) else 0 for side in sides))
        boxes = list(zip(sides[0::4], map(neg, sides[1::4]), sides[2::4], map(neg, sides[3::4]), strict=True))
        return list(map(_turned, boxes, turns)) if any(turns) else boxes

    def run(self, at: int) -> Run | None:
        return self._runs.get(bytes(raw.FPDFText_GetTextObject(self._layer, at)))

    def baseline(self, at: int, turn: int) -> float:
        raw.FPDFText_GetCharOrigin(self._layer, at, x := c_double(), y := c_double())
        return (-y.value, -x.value, y.value, x.value)[turn]

    def loose(self, words: list[list[Piece]]) -> list[bool]:
        """Whether the glyphs of each word are placed one by one."""
        lone = {run for run in self._runs.values() if max(run.right - run.left, run.bottom - run.top) < 1.1 * run.size}
        if len(lone) < 3:
            return [len(word) == 1 == len(word[0].text) for word in words]
        return [len(word[0].text) == 1 or self.run(word[0].order) in lone for word in words]

    def is_guessed(self, at: int) -> bool:
        """Whether PDFium made up this space or line end, from the width of a gap."""
        return bool(raw.FPDFText_IsGenerated(self._layer, at) == 1)

    def _read_symbols(self, special: set[Run]) -> None:
        if not special:
            return
        letters = list(self.text)
        for at, letter in enumerate(letters):
            if not letter.isspace() and (run := self.run(at)) and run in special:
                letters[at] = " " if self._is_under(at, run.covered) else shown(run.font, letter)
        self.text = "".join(letters)

    def _is_under(self, at: int, covers: tuple[Area, ...]) -> bool:
        glyph = self.glyph(at, 0)
        return any(area.left < centre(glyph) < area.right and area.top < middle(glyph) < area.bottom for area in covers)

    def _is_unmapped(self, at: int) -> bool:
        return not self.text[at].isspace() and raw.FPDFText_HasUnicodeMapError(self._layer, at) == 1

    def _drop_garbled(self) -> None:
        """A font with no Unicode map gives glyph numbers, which look like letters. Its runs are left to OCR."""
        text = self.text
        sample = map(raw.FPDFText_HasUnicodeMapError, repeat(self._layer), range(0, len(text), 11))
        if len(_NONSENSE.findall(text)) < 3 and 1 not in sample:
            return
        owners = {at: run for at in range(len(text)) if not text[at].isspace() and (run := self.run(at))}
        every, bad, kinds = Counter[str](), Counter[str](), defaultdict(set)
        for at, run in owners.items():
            every[run.font] += 1
            if _NONSENSE.match(text, at) or (self._is_unmapped(at) and not family(run.font)):
                bad[run.font] += 1
                kinds[run.font].add(text[at])
        # One or two kinds of glyph are bullets or icons.
        fonts = {font for font in bad if bad[font] > 0.3 * every[font] and len(kinds[font]) > 2}
        self.garbled = [run for run in self._runs.values() if run.font in fonts]
        self.text = "".join(" " if at in owners and owners[at].font in fonts else text[at] for at in range(len(text)))

    @property
    def has_unknown(self) -> bool:
        """Whether a glyph with no known meaning is left in a word or a number, which it may change."""
        text = self.text
        return any(text[found.end() : found.end() + 1].isalnum() for found in _NONSENSE.finditer(text))

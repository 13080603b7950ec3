"""The words of a page, from PDFium's characters, each turned upright."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from ctypes import PYFUNCTYPE, addressof, c_double, c_int, c_ushort, c_void_p, cast
from functools import lru_cache, partial
from itertools import compress, repeat
from operator import neg
from typing import Any

from pypdfium2 import raw

from gemlet.documents.readers.pdf.geometry import Area, Piece, centre, middle
from gemlet.documents.readers.pdf.objects import Run
from gemlet.documents.readers.symbols import UNKNOWN, as_drawn, join_surrogates
from gemlet.documents.retrieval.terms import RADICALS

# Fonts often map a glyph to the radical or ligature that looks the same. PDFium gives 2 for a hyphen at a line's end,
# and a soft hyphen that is drawn is a hyphen or a minus.
_REPAIRS = RADICALS | {2: "-", 0xAD: "-", 0xFB00: "ff", 0xFB01: "fi", 0xFB02: "fl", 0xFB03: "ffi", 0xFB04: "ffl"}
_WORD = re.compile(r"[^\s\x02]+\x02?|\x02")
_INNER_DIGIT = re.compile(r"(?<=.)\d(?=\D+$)")  # the last one, which may be a power or a footnote's mark
_NONSENSE = re.compile("[\x00\x01\x03-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_CONTROLS = re.compile("[\x00\x01\x03-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\ufffe\uffff]")
_HALVES = re.compile("[\ud800-\udfff]")

# With plain addresses these cost half as much, and can be mapped over thousands of characters.
_LOOSE_BOX = cast(raw.FPDFText_GetLooseCharBox, PYFUNCTYPE(c_int, c_void_p, c_int, c_void_p))
_OBJECT = cast(raw.FPDFText_GetTextObject, PYFUNCTYPE(c_void_p, c_void_p, c_int))
_UNMAPPED = cast(raw.FPDFText_HasUnicodeMapError, PYFUNCTYPE(c_int, c_void_p, c_int))

Sides = tuple[float, float, float, float]

_FAMILY = re.compile(r"(?i)wingdings ?[23]?|webdings|zapfdingbats|symbol(?=mt|\W|$)")
_NAMED_IN_SYMBOL = "×÷µ¬®©·"  # it has these, at other codes
# Printer drivers rename fonts, and LibreOffice replaces them. Then only the code is left, with what stands around it.
_USUAL = {
    "Symbol": re.compile(r"[\uf02d\uf0b0\uf0b1\uf0b3\uf0b4\uf0b7]|\uf06d(?=[A-Za-z]{1,3}\b)|\uf0a3(?= ?[-−]?\d)"),
    "Wingdings": re.compile(r"[\uf0a7\uf0a8\uf0d8\uf0fb-\uf0fe]"),
    "Wingdings 2": re.compile(r"[\uf052\uf0a3]"),
}


def characters(layer: Any) -> str:
    """A page's text, with each character at the index by which PDFium knows it."""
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
    return (join_surrogates(text) if _HALVES.search(text) else text).translate(_REPAIRS)


def _turned(box: Sides, turn: int) -> Sides:
    for _ in range(turn):
        box = box[1], -box[2], box[3], -box[0]
    return box


class TextLayer:
    """A page's characters. Those that cannot be seen or have no known meaning are spaces in `text`."""

    def __init__(self, layer: Any, runs: list[Run]) -> None:
        self._layer, self._address = layer, cast(layer, c_void_p).value
        self._runs = {addressof(run.handle.contents): run for run in runs}
        self.text = characters(layer)
        self.garbled: list[Run] = []
        self._read_symbols({run for run in runs if run.covered or _symbol_font(run.font)})
        self.text = _with_usual_signs(self.text)
        self._drop_garbled()
        self.text = _CONTROLS.sub(UNKNOWN, self.text)

    def words(self) -> dict[int, list[list[Piece]]]:
        """By quarter turn. A word is one piece, or if its ends lie oddly a piece for each glyph."""
        turns = {run.turn for run in self._runs.values()}
        texts, starts = _WORD.findall(self.text), list(map(re.Match.start, _WORD.finditer(self.text)))
        if len(turns) > 1:
            directions = [run.turn if run else 0 for run in self.runs(starts)]
        else:
            directions = [min(turns, default=0)] * len(starts)
        ends = [start + len(word) - 1 for start, word in zip(starts, texts, strict=True)]
        firsts, lasts = self._boxes(starts, directions), self._boxes(ends, directions)
        found: dict[int, list[list[Piece]]] = defaultdict(list)
        seen = set()  # holds hashes, which unlike tuples give the garbage collector no work
        for word, start, turn, first, last in zip(texts, starts, directions, firsts, lasts, strict=True):
            left, top, right, bottom = first
            last_left, last_top, last_right, last_bottom = last
            if (copy := hash((word, left // 1, top // 1))) in seen:
                continue
            seen.add(copy)
            piece, slack = Piece(word, left, top, last_right, bottom, start), 0.2 * (bottom - top)
            # PDFium may put no space between two cells.
            widest = right - left if right - left > last_right - last_left else last_right - last_left
            if widest < 2.2 * slack and word.isalpha():  # both its ends are narrow letters
                widest = 2.2 * slack
            plain = 0 <= last_right - right <= len(word) * widest + 2.5 * slack
            plain = plain and (last_top == top or abs(last_top - top) + abs(last_bottom - bottom) <= slack)
            if plain and not word.isalpha() and (digit := _INNER_DIGIT.search(word)):
                at = start + digit.start()
                if self.run(at) is not self.run(start):
                    inner = self.glyph(at, turn)
                    plain = inner.height > 0.9 * piece.height and bottom - inner.bottom < slack
            found[turn].append([piece] if plain else self.glyphs([piece], turn))
        return found

    def glyph(self, at: int, turn: int) -> Piece:
        return Piece(self.text[at], *next(self._boxes([at], [turn])), at)

    def glyphs(self, word: list[Piece], turn: int) -> list[Piece]:
        if len(word) > 1:
            return word
        places = range(word[0].order, word[0].order + len(word[0].text))
        boxes = self._boxes(places, [turn] * len(places))
        return [Piece(self.text[at], *box, at) for at, box in zip(places, boxes, strict=True)]

    def _boxes(self, places: Sequence[int], turns: list[int]) -> Iterator[Sides]:
        """The boxes of many characters at once, which takes a third of the time of a loop in Python."""
        sides = array("f", bytes(16 * len(places)))
        start = sides.buffer_info()[0]
        sum(map(_LOOSE_BOX, repeat(self._address), places, range(start, start + 16 * len(places), 16)))
        if not math.isfinite(sum(sides)):
            sides = array("f", (side if math.isfinite(side) else 0 for side in sides))
        boxes = zip(sides[0::4], map(neg, sides[1::4]), sides[2::4], map(neg, sides[3::4]), strict=True)
        return map(_turned, boxes, turns) if any(turns) else boxes

    def run(self, at: int) -> Run | None:
        return self._runs.get(_OBJECT(self._address, at))

    def runs(self, places: Iterable[int]) -> Iterator[Run | None]:
        return map(self._runs.get, map(_OBJECT, repeat(self._address), places))

    def baseline(self, at: int, turn: int) -> float:
        raw.FPDFText_GetCharOrigin(self._layer, at, x := c_double(), y := c_double())
        return (-y.value, -x.value, y.value, x.value)[turn]

    def loose(self, words: list[list[Piece]]) -> list[bool]:
        """Whether the glyphs of each word are placed one by one."""
        lone = {run for run in self._runs.values() if run.right - run.left < 1.1 * run.size > run.bottom - run.top}
        if len(lone) < 3:
            return [len(word) == 1 == len(word[0].text) for word in words]
        runs = self.runs([word[0].order for word in words])
        return [run in lone or len(word[0].text) == 1 for word, run in zip(words, runs, strict=True)]

    def is_guessed(self, at: int) -> bool:
        """Whether PDFium made up this space or line end, from the width of a gap."""
        return bool(raw.FPDFText_IsGenerated(self._layer, at) == 1)

    def _read_symbols(self, special: set[Run]) -> None:
        if not special:
            return
        letters = list(self.text)
        for at in compress(range(len(letters)), map(special.__contains__, self.runs(range(len(letters))))):
            if not letters[at].isspace() and (run := self.run(at)):
                letters[at] = " " if run.covered and self._is_under(at, run.covered) else _shown(run.font, letters[at])
        self.text = "".join(letters)

    def _is_under(self, at: int, covers: tuple[Area, ...]) -> bool:
        glyph = self.glyph(at, 0)
        return any(area.left < centre(glyph) < area.right and area.top < middle(glyph) < area.bottom for area in covers)

    def _drop_garbled(self) -> None:
        """A font with no Unicode map gives glyph numbers, which look like letters. Its runs are left to OCR."""
        text = self.text
        sample = map(_UNMAPPED, repeat(self._address), range(0, len(text), 11))
        if len(_NONSENSE.findall(text)) < 3 and 1 not in sample:
            return
        owners = list(self.runs(range(len(text))))
        unmapped = compress(range(len(text)), map(_UNMAPPED, repeat(self._address), range(len(text))))
        doubtful = {
            at for at in unmapped if not text[at].isspace() and (run := owners[at]) and not _symbol_font(run.font)
        }
        bad: dict[str, list[str]] = defaultdict(list)
        for at in doubtful.union(found.start() for found in _NONSENSE.finditer(text)):
            if run := owners[at]:
                bad[run.font].append(text[at])
        # One or two kinds of glyph are bullets or icons.
        if not (fonts := {font for font, letters in bad.items() if len(set(letters)) > 2}):
            return
        every = Counter(run.font for run, letter in zip(owners, text, strict=True) if run and not letter.isspace())
        self.garbled = [
            run for run in self._runs.values() if run.font in fonts and len(bad[run.font]) > 0.3 * every[run.font]
        ]
        garbled = set(self.garbled)
        self.text = "".join(" " if run in garbled else letter for run, letter in zip(owners, text, strict=True))

    @property
    def has_unknown(self) -> bool:
        """Whether a glyph with no known meaning is left, other than the bullet of a list."""
        places = (found.start() for found in _NONSENSE.finditer(self.text))
        return any(self.text[at - 1 : at] not in "\n" or self.text[at + 1 : at + 2].isalnum() for at in places)


@lru_cache(maxsize=256)
def _symbol_font(font: str) -> str:
    """The name of the symbol font that `font` is, or "" for an ordinary font."""
    return found[0].lower() if (found := _FAMILY.match(font)) else ""


def _shown(font: str, letter: str) -> str:
    """What a glyph looks like. PDFium gives its character if the file names it, and otherwise its code."""
    name = _symbol_font(font)
    if name == "symbol" and letter in _NAMED_IN_SYMBOL:
        return letter
    # With no encoding in the file, PDFium reads code A8, the empty box, by the standard one.
    return as_drawn("\xa8" if name == "wingdings" and letter == "¤" else letter, name) if name else letter


def _with_usual_signs(text: str) -> str:
    if text.isascii():
        return text
    for font, codes in _USUAL.items():
        text = codes.sub(partial(_drawn, font), text)
    return as_drawn(text, "")


def _drawn(font: str, found: re.Match[str]) -> str:
    return as_drawn(found[0], font)

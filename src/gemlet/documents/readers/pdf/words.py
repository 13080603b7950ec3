"""The words of a page, from PDFium's characters, each turned upright."""

import math
import re
from collections import Counter, defaultdict
from ctypes import c_double, c_ushort
from functools import partial
from typing import Any

from pypdfium2 import raw

from gemlet.documents.folding import RADICALS
from gemlet.documents.readers.pdf.areas import Area, centre, middle
from gemlet.documents.readers.pdf.glyphs import family, shown, with_usual_signs
from gemlet.documents.readers.pdf.objects import Run
from gemlet.documents.readers.pdf.pieces import Piece, is_above, level

# Fonts often map a glyph to the radical or ligature that looks the same. PDFium gives 2 for a hyphen at a line's end,
# and a soft hyphen that is drawn is a hyphen or a minus.
_REPAIRS = RADICALS | {2: "-", 0xAD: "-", 0xFB00: "ff", 0xFB01: "fi", 0xFB02: "fl", 0xFB03: "ffi", 0xFB04: "ffl"}
_WORD = re.compile(r"[^\s\x02]+\x02?|\x02")
_LAST_DIGIT = re.compile(r"(?<=\S)\d(?=\D*$)")  # it may be a power or a footnote's mark
_NONSENSE = re.compile("[\x00\x01\x03-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_HALVES = re.compile("[\ud800-\udfff]")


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


class Layer:
    """A page's characters. Those that cannot be seen or have no known meaning are spaces in `text`."""

    def __init__(self, layer: Any, runs: list[Run]) -> None:
        self._layer, self._box = layer, raw.FS_RECTF()
        self._runs = {bytes(run.handle): run for run in runs}
        self.text = characters(layer)
        self.garbled: list[Run] = []
        self._read_symbols({run for run in runs if run.covered or family(run.font)})
        self.text = with_usual_signs(self.text)
        self._drop_garbled()

    def words(self) -> dict[int, list[list[Piece]]]:
        """By quarter turn. A word is one piece, or if its ends lie oddly a piece for each glyph."""
        turns = {run.turn for run in self._runs.values()}
        turn, text = min(turns, default=0), self.text
        found: dict[int, list[list[Piece]]] = defaultdict(list)
        seen = set()
        for word in _WORD.finditer(text):
            start, end = word.span()
            if len(turns) > 1 and (run := self.run(start)):
                turn = run.turn
            first = self.glyph(start, turn)
            last = self.glyph(end - 1, turn) if end > start + 1 else first
            if (copy := (word[0], round(first.left), round(first.top), turn)) in seen:
                continue
            seen.add(copy)
            # PDFium may put no space between two cells.
            width, height = (end - start) * max(first.right - first.left, last.right - last.left), first.height
            plain = (
                0 <= last.right - first.right < width + 0.5 * height
                and level(first, last)
                and not is_above(first, last)
            )
            if plain and (digit := _LAST_DIGIT.search(text, start, end)):
                glyph = last if digit.end() == end else self.glyph(digit.start(), turn)
                plain = glyph.height > 0.9 * height and first.bottom - glyph.bottom < 0.2 * height
            if plain:
                first.text, first.right = word[0], last.right
            found[turn].append([first] if plain else [self.glyph(at, turn) for at in range(start, end)])
        return found

    def glyph(self, at: int, turn: int) -> Piece:
        box = self._box
        raw.FPDFText_GetLooseCharBox(self._layer, at, box)
        left, top, right, bottom = box.left, -box.top, box.right, -box.bottom
        if not math.isfinite(left + top + right + bottom):
            left = top = right = bottom = 0.0
        for _ in range(turn):
            left, top, right, bottom = top, -right, bottom, -left
        return Piece(self.text[at], left, top, right, bottom, at)

    def glyphs(self, word: list[Piece], turn: int) -> list[Piece]:
        start = word[0].order
        return word if len(word) > 1 else [self.glyph(at, turn) for at in range(start, start + len(word[0].text))]

    def run(self, at: int) -> Run | None:
        return self._runs.get(bytes(raw.FPDFText_GetTextObject(self._layer, at)))

    def baseline(self, at: int, turn: int) -> float:
        raw.FPDFText_GetCharOrigin(self._layer, at, x := c_double(), y := c_double())
        return (-y.value, -x.value, y.value, x.value)[turn]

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
        if len(_NONSENSE.findall(text)) < 3 and not any(map(self._is_unmapped, range(0, len(text), 7))):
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

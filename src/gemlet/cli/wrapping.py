"""Styled text in rows of a terminal's width, broken between words or between Chinese and Japanese characters."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

# A style is the parameters of an SGR sequence, each with a semicolon before it, so styles add up as strings.
BOLD, DIM, ITALIC, UNDERLINE, RED, CYAN = ";1", ";2", ";3", ";4", ";31", ";36"

_NEVER_FIRST = "，。、；：！？）》〉」』】〕”’…·ー々％,.;:!?)]}%"
_NEVER_LAST = "（《〈「『【〔“‘([{"


class Glyph(NamedTuple):
    character: str
    style: str


Row = list[Glyph]


def styled(text: str, style: str = "") -> Row:
    return [Glyph(character, style) for character in text.replace("\t", "    ")]


def paint(row: Iterable[Glyph]) -> str:
    """The text with its escape sequences. It leaves no style switched on."""
    parts = []
    for style, run in groupby(row, lambda glyph: glyph.style):
        text = "".join(glyph.character for glyph in run)
        parts.append(f"\x1b[0{style}m{text}\x1b[0m" if style else text)
    return "".join(parts)


@lru_cache(maxsize=4096)
def _columns(character: str) -> int:
    if character == "\ufe0f":  # it makes the symbol before it an emoji, which is wide
        return 1
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def width_of(row: Iterable[Glyph]) -> int:
    return sum(_columns(glyph.character) for glyph in row)


def wrap(glyphs: Iterable[Glyph], width: int, *, split_words: bool = True) -> list[Row]:
    """At least one row. More text would change only the last, which can be wrapped again together with it.

    Spaces at the end of a row may go past `width`, and so may a word that is longer than that without `split_words`.
    """
    rows: list[Row] = []
    row: Row = []
    used = last_break = 0
    for glyph in glyphs:
        if glyph.character == " ":
            if used > width and row[-1].character == " ":
                continue
        else:
            if row and _may_break(row[-1].character, glyph.character):
                last_break = len(row)
            # A heap of combining marks has no width, but must not make a row grow without end.
            while row and (used + _columns(glyph.character) > width or len(row) > 4 * width):
                if not last_break and not split_words:
                    break
                cut = last_break or len(row)
                rows.append(row[:cut])
                row, last_break = row[cut:], 0
                used = width_of(row)
        row.append(glyph)
        used += _columns(glyph.character)
    return [*rows, row]


def trimmed(row: Row) -> Row:
    end = len(row)
    while end and row[end - 1].character == " ":
        end -= 1
    return row[:end]


def _may_break(before: str, after: str) -> bool:
    if before == " ":
        return True
    if after in _NEVER_FIRST or before in _NEVER_LAST or unicodedata.category(after)[0] in "MC" or before == "\u200d":
        return False
    return _stands_alone(before) or _stands_alone(after)


def _stands_alone(character: str) -> bool:
    """Korean is wide too, but has spaces between its words."""
    return _columns(character) == 2 and not "\uac00" <= character <= "\ud7a3"

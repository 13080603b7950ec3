"""The tables in which a DOC file keeps its formatting, styles, fonts and lists. Names in quotes are from [MS-DOC]."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from gemlet.documents.readers.office.compound import number, wide_text

Settings = dict[int, bytes]  # by the code of each "Sprm"

ROW_CELLS, CELL_JOINED = 0xD608, 0xD62B
_ELSEWHERE = 0x6646
_SIZES = (1, 1, 2, 4, 2, 2, 0, 3)  # by the top three bits of a code; 0 if the size is written out
_NUMERALS = {1: "upperRoman", 2: "lowerRoman", 3: "upperLetter", 4: "lowerLetter", 22: "decimalZero", 23: "bullet"}
_NUMERALS |= {18: "decimalEnclosedCircle", 28: "decimalEnclosedCircle", 30: "ideographTraditional", 255: "none"}
_NUMERALS |= dict.fromkeys([11, 33, 35, 37, 39], "chineseCounting")


class Style(NamedTuple):
    built_in: int  # its "sti"
    base: int
    paragraph: Settings
    characters: Settings


def settings_in(data: bytes, extra: bytes = b"") -> Settings:
    """`extra` is the stream that holds the settings which are too long for their page."""
    settings: Settings = {}
    at = 0
    while at + 2 < len(data):
        code = number(data, at)
        at += 2
        if not (size := _SIZES[code >> 13]):
            size, at = (max(number(data, at) - 1, 0), at + 2) if code == ROW_CELLS else (data[at], at + 1)
        held, at = data[at : at + size], at + size
        if code == _ELSEWHERE:
            start = number(held, 0, 4)
            return settings | settings_in(extra[start + 2 : start + 2 + number(extra, start)])
        settings[code] = settings.get(code, b"") + held if code == CELL_JOINED else held
    return settings


class Stretches:
    """The settings of each stretch of the text's bytes, from a table of pages ("PlcBteChpx" or "PlcBtePapx")."""

    def __init__(self, table: bytes, stream: bytes, of_paragraphs: bool) -> None:
        count = max(len(table) - 4, 0) // 8
        found = []
        for index in set(struct.unpack_from(f"<{count}I", table, 4 * count + 4)) if count else ():
            page = stream[512 * index : 512 * index + 512]
            edges = struct.unpack_from(f"<{page[511] + 1}I", page)
            for at, end in enumerate(edges[1:]):
                start = 2 * page[4 * len(edges) + at * (13 if of_paragraphs else 1)]
                size = page[start] if start else 0
                if of_paragraphs and start:
                    size, start = (2 * size - 1, start) if size else (2 * page[start + 1], start + 1)
                found.append((end, page[start + 1 : start + 1 + size]))
        found.sort()
        self._ends = [end for end, _ in found] + [1 << 32]
        self._held = [held for _, held in found] + [b""]

    def at(self, place: int) -> tuple[bytes, int]:
        """The settings, and where they end."""
        index = bisect_right(self._ends, place)
        return self._held[index], self._ends[index]


def styles(table: bytes) -> dict[int, Style]:
    """From the "STSH"."""
    found = {}
    at, head = 2 + number(table), number(table, 4)
    for index in range(number(table, 2)):
        style = table[at + 2 : at + 2 + number(table, at)]
        at += 2 + len(style)
        kind, groups = number(style, 2) & 15, []
        start = head + 4 + 2 * number(style, head)  # past the name
        for _ in range(2):
            size = number(style, start)
            groups.append(style[start + 2 : start + 2 + size])
            start += 2 + size + size % 2
        if kind in (1, 2):  # of paragraphs, or of characters
            paragraph, characters = (groups[0][2:], groups[1]) if kind == 1 else (b"", groups[0])
            base = number(style, 2) >> 4
            found[index] = Style(number(style) & 0xFFF, base, settings_in(paragraph), settings_in(characters))
    return found


def fonts(table: bytes) -> Iterator[str]:
    at = 4
    while at < len(table):
        yield wide_text(table[at + 40 : at + 1 + table[at]]).partition("\0")[0]
        at += 1 + table[at]


def lists(shapes: bytes, uses: bytes) -> Element:
    """The "PlfLst", with the levels that follow it, and the "PlfLfo", in the form that a DOCX file gives them."""
    root = Element("numbering")
    at = 2 + 28 * number(shapes)
    for start in range(2, at, 28):
        shape = SubElement(root, "abstractNum", abstractNumId=str(number(shapes, start, 4)))
        for level in range(1 if shapes[start + 26] & 1 else 9):
            at = _level(shape, level, shapes, at)
    at = 4 + 16 * number(uses, 0, 4)
    for index, start in enumerate(range(4, at, 16), 1):
        use = SubElement(root, "num", numId=str(index))
        SubElement(use, "abstractNumId", val=str(number(uses, start, 4)))
        at += 4
        for _ in range(uses[start + 12]):
            first, flags = struct.unpack_from("<iI", uses, at)
            override = SubElement(use, "lvlOverride", ilvl=str(flags & 15))
            at += 8
            if flags & 0x20:
                first = number(uses, at, 4)
                at = _level(override, flags & 15, uses, at)
            if flags & 0x10:
                SubElement(override, "startOverride", val=str(first))
    return root


def _level(parent: Element, index: int, data: bytes, at: int) -> int:
    level = SubElement(parent, "lvl", ilvl=str(index))
    SubElement(level, "start", val=str(number(data, at, 4)))
    SubElement(level, "numFmt", val=_NUMERALS.get(data[at + 4], "decimal"))
    if data[at + 5] & 4:
        SubElement(level, "isLgl")
    at += 28 + data[at + 24] + data[at + 25]
    end = at + 2 + 2 * number(data, at)
    pattern = wide_text(data[at + 2 : end]).translate({place: f"%{place + 1}" for place in range(9)})
    SubElement(level, "lvlText", val=pattern)
    return end

"""DOC, from Word 97 on: the text as Word shows it, then its notes, headers, comments and text boxes.

Names in quotes are from [MS-DOC].
"""

import re
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.office.compound import (
    PICTURE_PROPERTY,
    SHAPE,
    WORD_ART_PROPERTY,
    Compound,
    number,
    records,
    wide_text,
)
from gemlet.documents.readers.office.content import (
    ENCRYPTED,
    NOTE,
    OBJECT,
    BlockBuilder,
    Omissions,
    RowFormat,
    Run,
    moved_height,
    passages_at,
    text_of,
    without_repeats,
)
from gemlet.documents.readers.office.equations import from_field
from gemlet.documents.readers.office.numbering import Numbering, note_mark
from gemlet.documents.readers.passages import under_headings
from gemlet.documents.readers.symbols import as_drawn
from gemlet.documents.readers.tables import Block

# The parts of the text, in the order in which the file holds them.
_STORIES = ("", "footnotes", "header or footer", "macros", "comments", "endnotes", "text boxes", "header's text boxes")
# The codes of settings, for characters and then for paragraphs.
_DELETED, _STRUCK, _DOUBLY_STRUCK, _HIDDEN, _HEIGHT = 0x0800, 0x0837, 0x2A53, 0x083C, 0x2A48
_SIGN, _FONT, _STYLE, _DATA_AT, _MOVED = 0x6A09, 0x4A4F, 0x4A30, 0x6A03, 0x4845
_IN_TABLE, _ENDS_ROW, _DEPTH, _ENDS_INNER_CELL, _ENDS_INNER_ROW = 0x2416, 0x2417, 0x6649, 0x244B, 0x244C
_LIST, _LEVEL, _OUTLINE, _HEADER_ROW = 0x460B, 0x260A, 0x2640, 0x3404
# A file that was saved quickly may change a piece of its text by one setting, under a shorter code.
_SHORT_CODES = {0x41: _DELETED, 0x57: _STRUCK, 0x73: _DOUBLY_STRUCK, 0x5C: _HIDDEN, 0x68: _HEIGHT, 0x0C: _LEVEL}
_SHORT_CODES |= {0x18: _IN_TABLE, 0x19: _ENDS_ROW}
_HEADING_STYLES = (*range(1, 10), 62)
_MARKS = {"\t": "\t", "\x0b": "\n", "\x0e": "\n", "\x1e": "-"}
_TOKEN = re.compile(r"[^\x00-\x1f]+|.", re.DOTALL)

Settings = dict[int, bytes]  # by the code of each "Sprm"

_ROW_CELLS, _CELL_JOINED = 0xD608, 0xD62B
_ELSEWHERE = 0x6646
_SIZES = (1, 1, 2, 4, 2, 2, 0, 3)  # by the top three bits of a code; 0 if the size is written out
_NUMERALS = {1: "upperRoman", 2: "lowerRoman", 3: "upperLetter", 4: "lowerLetter", 22: "decimalZero", 23: "bullet"}
_NUMERALS |= {18: "decimalEnclosedCircle", 28: "decimalEnclosedCircle", 30: "ideographTraditional", 255: "none"}
_NUMERALS |= dict.fromkeys([11, 33, 35, 37, 39], "chineseCounting")


class _Style(NamedTuple):
    built_in: int  # its "sti"
    base: int
    paragraph: Settings
    characters: Settings


class _Piece(NamedTuple):
    start: int  # in characters of the whole text
    place: int  # in bytes of the stream
    width: int  # bytes to a character
    changes: bytes


class _Look(NamedTuple):
    struck: bool
    hidden: bool
    height: int
    font: str
    sign: str
    data_at: int | None


class _Field:
    def __init__(self, outer: "_Field | None") -> None:
        self.instruction: list[str] = []
        self.has_result: bool = False
        self.is_shown: bool = not outer or (outer.is_shown and outer.has_result)
        self.form = ""  # what it shows if it is a check box or a list of choices


def read(file: Compound, notes: list[str]) -> list[Passage]:
    stream = file.read("WordDocument")
    if number(stream, 2) < 0xC0:
        raise UnreadableError("is from Word 95 or earlier; save it as DOCX")
    if number(stream, 10) & 0x100:
        raise UnreadableError(ENCRYPTED)
    document = _Document(stream, file.read("1Table" if number(stream, 10) & 0x200 else "0Table"), file.read("Data"))
    edges = list(accumulate(struct.unpack_from("<8I", stream, 76), initial=0))
    if edges[-1] > len(stream):
        raise ValueError("more characters than bytes")
    passages = []
    for name, (start, end) in zip(_STORIES, pairwise(edges), strict=True):
        document.omissions.place = name
        blocks = document.story(start, end)
        blocks = without_repeats(blocks) if name.startswith("header") else blocks
        passages += passages_at(name, blocks) if name else under_headings(blocks, "paragraph")
    notes += document.omissions.notes()
    return passages


class _Document:
    def __init__(self, stream: bytes, tables: bytes, data: bytes) -> None:
        def table(index: int, to_end: bool = False) -> bytes:
            start, size = struct.unpack_from("<II", stream, 154 + 8 * index)
            return tables[start : None if to_end and size else start + size]

        self._stream, self._data, self.omissions = stream, data, Omissions()
        self._pieces = _pieces(table(33))
        self._characters = _SettingRuns(table(12), stream, of_paragraphs=False)
        self._paragraphs = _SettingRuns(table(13), stream, of_paragraphs=True)
        self._styles, self._fonts = _read_styles(table(1)), dict(enumerate(_read_fonts(table(15))))
        self._numbering = Numbering(_read_lists(table(73, to_end=True), table(74)))
        endnotes = table(46)  # the place of each mark in the text, one more place, and two bytes for each
        self._endnotes = set(struct.unpack_from(f"<{len(endnotes) // 6}I", endnotes))
        self._notes: Counter[tuple[str, str]] = Counter()  # by story and kind
        self._style, self._look = cache(self._find_style), cache(self._find_look)
        # After the drawings' common part, each story's own drawing follows one byte that names the story.
        drawings = memoryview(table(50))
        while part := next(records(drawings), None):
            for shape in part.find(SHAPE):
                if shape.properties().get(PICTURE_PROPERTY):
                    self.omissions.add_picture()
                elif shape.properties().get(WORD_ART_PROPERTY):
                    self.omissions.add("WordArt text")
            drawings = drawings[8 + len(part.body) + 1 :]

    def story(self, start: int, end: int) -> list[Block]:
        builder = BlockBuilder()
        tokens: list[tuple[str, bytes]] = []
        fields: list[_Field] = []
        for token, look, place, changes in self._tokens(start, end):
            if token not in ("\r", "\x07", "\x0c"):
                tokens.append((token, look))
                continue
            held = self._paragraphs.at(place)[0]
            style = number(held)
            settings = self._style(style).paragraph | _settings_in(held[2:], self._data) | _settings_in(changes)
            depth = number(settings.get(_DEPTH, b""), 0, 4) or _is_on(settings, _IN_TABLE)
            if _is_on(settings, _ENDS_ROW) or _is_on(settings, _ENDS_INNER_ROW):
                builder.end_row(depth, _row(settings))
            elif tokens or token != "\x0c":
                text = text_of(self._runs(tokens, style, fields)).strip()
                mark = self._look(style, look)
                if not mark.hidden and not _is_on(_settings_in(look), _DELETED):
                    use, level = number(settings.get(_LIST, b"")), number(settings.get(_LEVEL, b""))
                    label = self._numbering.next(str(use), level)
                    text = f"{label} {text}" if text or label != "•" else ""
                is_heading = self._style(style).built_in in _HEADING_STYLES or settings.get(_OUTLINE, b"\t") < b"\t"
                builder.add(depth, text, is_heading)
                if token == "\x07" or _is_on(settings, _ENDS_INNER_CELL):
                    builder.end_cell(depth)
            tokens = []
            # A field that is never closed must not hide the rest of the text.
            fields = [field for field in fields[-8:] if field.is_shown and field.has_result]
        builder.add(0, text_of(self._runs(tokens, 0, fields)))
        return builder.finished()

    def _tokens(self, start: int, end: int) -> Iterator[tuple[str, bytes, int, bytes]]:
        """Each run of text or control character, with its settings, its place, and the changes to its piece."""
        while start < end:
            index = bisect_right(self._pieces, start, key=lambda piece: piece.start) - 1
            piece = self._pieces[index]
            place = piece.place + (start - piece.start) * piece.width
            look, until = self._characters.at(place)
            count = min(max((until - place) // piece.width, 1), end - start, self._pieces[index + 1].start - start)
            held = self._stream[place : place + count * piece.width]
            if not held or len(held) < count * piece.width:
                raise ValueError("the text lies outside the file")
            for token in _TOKEN.finditer(wide_text(held) if piece.width == 2 else held.decode("cp1252", "replace")):
                text = token[0] + self._note_mark(start + token.start()) if token[0] == "\x02" else token[0]
                yield text, look + piece.changes, place + token.start() * piece.width, piece.changes
            start += count

    def _note_mark(self, at: int) -> str:
        story = self.omissions.place
        kind = "endnote" if story == "endnotes" or at in self._endnotes else "footnote"
        self._notes[story, kind] += 1
        return note_mark(kind, self._notes[story, kind])

    def _runs(self, tokens: list[tuple[str, bytes]], style: int, fields: list[_Field]) -> Iterator[Run]:
        for token, held in tokens:
            look = self._look(style, held)
            text = _MARKS.get(token, "") if token < " " else as_drawn(token, look.font)
            if look.sign and token >= " ":
                text = look.sign * len(token)
            if token[0] == "\x02":
                text, look = token[1:], look._replace(height=NOTE)
            elif token == "\x13":
                fields.append(_Field(fields[-1] if fields else None))
            elif token == "\x14" and fields:
                fields[-1].has_result = True
            elif token == "\x15" and fields:
                field = fields.pop()
                text = field.form or ("" if field.has_result else from_field("".join(field.instruction)))
            elif token == "\x01" and look.data_at is not None and not look.hidden:
                text = self._inserted(look.data_at, fields[-1] if fields else None)
            if fields and not fields[-1].has_result:
                fields[-1].instruction.append(token if token >= " " else "")
            elif not look.hidden and not (fields and (fields[-1].form or not fields[-1].is_shown)):
                yield Run(text, look.struck, look.height)

    def _inserted(self, at: int, field: _Field | None) -> str:
        """Takes a picture, an object, or the data of a field, and returns what stands for it in the text."""
        kind = "".join(field.instruction[:4]).strip().partition(" ")[0].upper() if field else ""
        if field and not field.has_result:
            if kind in ("FORMCHECKBOX", "FORMDROPDOWN"):
                field.form = _form(self._data[at + 68 : at + min(number(self._data, at, 4), 1 << 14)])
        elif kind in ("EMBED", "LINK", "CONTROL"):
            self.omissions.add("embedded object")
            return OBJECT
        elif kind != "SHAPE":  # which stands for a drawing that is counted with the others
            width, height, across, down = (number(self._data, at + offset) for offset in (28, 30, 32, 34))
            self.omissions.add_picture(width * across / 20_000, height * down / 20_000)
        return ""

    def _find_style(self, index: int) -> _Style:
        """With all that it takes from the styles that it builds on."""
        chain: list[_Style] = []
        while (style := self._styles.get(index)) and len(chain) < 16:
            chain.append(style)
            index = style.base
        paragraph: Settings = {}
        characters: Settings = {}
        for style in reversed(chain):
            paragraph, characters = paragraph | style.paragraph, _applied(characters, style.characters)
        return _Style(chain[0].built_in if chain else 0, 0, paragraph, characters)

    def _find_look(self, style: int, held: bytes) -> _Look:
        own, settings = _settings_in(held), self._style(style).characters
        if _STYLE in own:
            settings = _applied(settings, self._style(number(own[_STYLE])).characters)
        settings = _applied(settings, own)
        sign = settings.get(_SIGN)
        return _Look(
            any(_is_on(settings, code) for code in (_DELETED, _STRUCK, _DOUBLY_STRUCK)),
            _is_on(settings, _HIDDEN),
            {b"\1": 1, b"\2": -1}.get(settings.get(_HEIGHT, b""))
            or moved_height(number(settings.get(_MOVED, b""), signed=True)),
            self._fonts.get(number(settings[_FONT]), "") if _FONT in settings else "",
            as_drawn(chr(number(sign, 2)), self._fonts.get(number(sign), "")) if sign else "",
            number(settings[_DATA_AT], 0, 4) if _DATA_AT in settings else None,
        )


def _is_on(settings: Settings, code: int) -> bool:
    return settings.get(code) == b"\1"


def _applied(settings: Settings, changes: Settings) -> Settings:
    """A switch may be set to "as before" or "the opposite"."""
    result = settings | changes
    for code in (_DELETED, _STRUCK, _DOUBLY_STRUCK, _HIDDEN):
        if changes.get(code) in (b"\x80", b"\x81"):
            result[code] = bytes([_is_on(settings, code) != (changes[code] == b"\x81")])
    return result


def _pieces(table: bytes) -> list[_Piece]:
    """From the "Clx". The last only marks the end."""
    at, long_changes = 0, []
    while table[at] == 1:
        long_changes.append(table[at + 3 : at + 3 + number(table, at + 1)])
        at += 3 + len(long_changes[-1])
    count = (number(table, at + 1, 4) - 4) // 12
    *starts, end = struct.unpack_from(f"<{count + 1}I", table, at + 5)
    pieces = []
    for index, start in enumerate(starts):
        place, change = struct.unpack_from("<IH", table, at + 5 + 4 * (count + 1) + 8 * index + 2)
        short = _SHORT_CODES.get(change >> 1 & 0x7F)
        changes = long_changes[change >> 1] if change & 1 else struct.pack("<HB", short, change >> 8) if short else b""
        is_narrow = place & 1 << 30
        pieces.append(_Piece(start, (place - is_narrow) // 2 if is_narrow else place, 1 if is_narrow else 2, changes))
    return [*pieces, _Piece(end, 0, 1, b"")]


def _row(settings: Settings) -> RowFormat:
    row = RowFormat(is_header=_is_on(settings, _HEADER_ROW))
    if cells := settings.get(_ROW_CELLS):
        count = cells[0]
        row.edges = list(struct.unpack_from(f"<{count + 1}h", cells, 1))
        flags = [number(cells, 3 + 2 * count + 20 * index) for index in range(count)]
        joins = settings.get(_CELL_JOINED, b"")
        downward = {index: bits >> 5 & 3 for index, bits in enumerate(flags)}
        downward |= dict(zip(joins[::2], joins[1::2], strict=False))
        row.joined_left = {index for index, bits in enumerate(flags) if bits & 2}
        row.joined_above = {index for index, join in downward.items() if join == 1}
    return row


def _form(data: bytes) -> str:
    """What a check box or a list of choices shows, from its "FFData"."""
    bits = number(data, 4)
    at = 10 + 4 + 2 * number(data, 10)  # past its name
    chosen = number(data, at) if bits >> 2 & 31 == 25 else bits >> 2 & 31
    if bits & 3 == 1:
        return "☒" if chosen else "☐"
    at += 2
    for _ in range(5):  # its format, two kinds of help and two macros
        at += 4 + 2 * number(data, at)
    at += 6
    for _ in range(min(chosen, 25)):
        at += 2 + 2 * number(data, at)
    return wide_text(data[at + 2 : at + 2 + 2 * number(data, at)])


def _settings_in(data: bytes, extra: bytes = b"") -> Settings:
    """`extra` is the stream that holds the settings which are too long for their page."""
    settings: Settings = {}
    at = 0
    while at + 2 < len(data):
        code = number(data, at)
        at += 2
        if not (size := _SIZES[code >> 13]):
            size, at = (max(number(data, at) - 1, 0), at + 2) if code == _ROW_CELLS else (data[at], at + 1)
        held, at = data[at : at + size], at + size
        if code == _ELSEWHERE:
            start = number(held, 0, 4)
            return settings | _settings_in(extra[start + 2 : start + 2 + number(extra, start)])
        settings[code] = settings.get(code, b"") + held if code == _CELL_JOINED else held
    return settings


class _SettingRuns:
    """The settings of each run of the text's bytes, from a table of pages ("PlcBteChpx" or "PlcBtePapx")."""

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


def _read_styles(table: bytes) -> dict[int, _Style]:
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
            found[index] = _Style(number(style) & 0xFFF, base, _settings_in(paragraph), _settings_in(characters))
    return found


def _read_fonts(table: bytes) -> Iterator[str]:
    at = 4
    while at < len(table):
        yield wide_text(table[at + 40 : at + 1 + table[at]]).partition("\0")[0]
        at += 1 + table[at]


def _read_lists(shapes: bytes, uses: bytes) -> Element:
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

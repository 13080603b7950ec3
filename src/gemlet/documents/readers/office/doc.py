"""DOC, from Word 97 on: the text as Word shows it, then its notes, headers, comments and text boxes."""

import re
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.office import doc_tables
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
    Block,
    Omissions,
    Run,
    moved_height,
    passages_at,
    text_of,
    without_repeats,
)
from gemlet.documents.readers.office.doc_tables import CELL_JOINED, ROW_CELLS, Settings, Stretches, settings_in
from gemlet.documents.readers.office.equations import from_field
from gemlet.documents.readers.office.flow import Flow, Row
from gemlet.documents.readers.office.numbering import Numbering, note_mark
from gemlet.documents.readers.passages import under_headings
from gemlet.documents.readers.symbols import as_drawn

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
        self._characters, self._paragraphs = Stretches(table(12), stream, False), Stretches(table(13), stream, True)
        self._styles, self._fonts = doc_tables.styles(table(1)), dict(enumerate(doc_tables.fonts(table(15))))
        self._numbering = Numbering(doc_tables.lists(table(73, to_end=True), table(74)))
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
        flow = Flow()
        tokens: list[tuple[str, bytes]] = []
        fields: list[_Field] = []
        for token, look, place, changes in self._tokens(start, end):
            if token not in ("\r", "\x07", "\x0c"):
                tokens.append((token, look))
                continue
            held = self._paragraphs.at(place)[0]
            style = number(held)
            settings = self._style(style).paragraph | settings_in(held[2:], self._data) | settings_in(changes)
            depth = number(settings.get(_DEPTH, b""), 0, 4) or _is_on(settings, _IN_TABLE)
            if _is_on(settings, _ENDS_ROW) or _is_on(settings, _ENDS_INNER_ROW):
                flow.end_row(depth, _row(settings))
            elif tokens or token != "\x0c":
                text = text_of(self._runs(tokens, style, fields)).strip()
                mark = self._look(style, look)
                if not mark.hidden and not _is_on(settings_in(look), _DELETED):
                    use, level = number(settings.get(_LIST, b"")), number(settings.get(_LEVEL, b""))
                    label = self._numbering.next(str(use), level)
                    text = f"{label} {text}" if text or label != "•" else ""
                is_heading = self._style(style).built_in in _HEADING_STYLES or settings.get(_OUTLINE, b"\t") < b"\t"
                flow.add(depth, text, is_heading)
                if token == "\x07" or _is_on(settings, _ENDS_INNER_CELL):
                    flow.end_cell(depth)
            tokens = []
            fields = [
                field for field in fields[-8:] if field.is_shown and field.has_result
            ]  # a broken field must not hide the rest
        flow.add(0, text_of(self._runs(tokens, 0, fields)))
        return flow.finished()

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

    def _find_style(self, index: int) -> doc_tables.Style:
        """With all that it takes from the styles that it builds on."""
        chain: list[doc_tables.Style] = []
        while (style := self._styles.get(index)) and len(chain) < 16:
            chain.append(style)
            index = style.base
        paragraph: Settings = {}
        characters: Settings = {}
        for style in reversed(chain):
            paragraph, characters = paragraph | style.paragraph, _applied(characters, style.characters)
        return doc_tables.Style(chain[0].built_in if chain else 0, 0, paragraph, characters)

    def _find_look(self, style: int, held: bytes) -> _Look:
        own, settings = settings_in(held), self._style(style).characters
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


def _row(settings: Settings) -> Row:
    row = Row(is_header=_is_on(settings, _HEADER_ROW))
    if cells := settings.get(ROW_CELLS):
        count = cells[0]
        row.edges = list(struct.unpack_from(f"<{count + 1}h", cells, 1))
        flags = [number(cells, 3 + 2 * count + 20 * index) for index in range(count)]
        joins = settings.get(CELL_JOINED, b"")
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

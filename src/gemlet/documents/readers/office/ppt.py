"""PPT, from PowerPoint 97 on: each slide as a page, with its notes and comments. Quoted names are from [MS-PPT]."""

import struct
from bisect import bisect_left
from collections.abc import Iterator

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.office.compound import (
    FILL_PICTURE_PROPERTY,
    PICTURE_PROPERTY,
    SHAPE,
    WORD_ART_PROPERTY,
    Compound,
    Record,
    number,
    records,
    wide_text,
)
from gemlet.documents.readers.office.content import (
    ENCRYPTED,
    Omissions,
    Run,
    StoredCell,
    grid,
    in_columns,
    passages_at,
    slide_passages,
    text_of,
    without_repeats,
)
from gemlet.documents.readers.symbols import in_fonts, join_surrogates
from gemlet.documents.readers.tables import Block, Table

# Kinds of record.
_EDIT, _LIST, _ENTRY, _FONT, _SLIDE, _SHOW, _OBJECT = 0x0FF5, 0x0FF0, 0x03F3, 0x0FB7, 0x03EF, 0x03F9, 0x0BC1
_TEXT_START, _WIDE_TEXT, _NARROW_TEXT, _TEXT_STYLES, _TEXT_ELSEWHERE = 0x0F9F, 0x0FA0, 0x0FA8, 0x0FA1, 0x0F9E
_DRAWING, _GROUP, _TEXT_BOX, _ANCHOR, _TAGS, _COMMENT, _STRING = 0xF002, 0xF003, 0xF00D, 0xF00F, 0x138B, 0x2EE0, 0x0FBA
_MARGINS, _MARGINS_SHOWN, _PLACEHOLDER = 0x0FD9, 0x0FDA, 0x0BC3
_TABLE_PROPERTY = 0x039F
_ENCRYPTED = 0xF3D1C4DF
# The bits of a mask, in the order of the fields that they announce, with the size of each; 0 is a list of tab stops.
_PARAGRAPH_FIELDS = {0xF: 2, 0x80: 2, 0x10: 2, 0x40: 2, 0x20: 4, 0x800: 2, 0x1000: 2, 0x2000: 2, 0x4000: 2, 0x100: 2}
_PARAGRAPH_FIELDS |= {0x400: 2, 0x8000: 2, 0x100000: 0, 0x10000: 2, 0xE0000: 2, 0x200000: 2}
_TYPEFACE, _SIGN_TYPEFACE, _HEIGHT = 0x10000, 0x800000, 0x80000
_CHARACTER_FIELDS = {0xFFFF: 2, _TYPEFACE: 2, 0x200000: 2, 0x400000: 2, _SIGN_TYPEFACE: 2, 0x20000: 2, 0x40000: 4}
_CHARACTER_FIELDS[_HEIGHT] = 2


def read(file: Compound, notes: list[str]) -> list[Passage]:
    stream, user = memoryview(file.read("PowerPoint Document")), file.read("Current User")
    if number(user, 12, 4) == _ENCRYPTED or "EncryptedSummary" in file:
        raise UnreadableError(ENCRYPTED)
    if "Header" in file and "PersistentStorage Directory" in file:
        raise UnreadableError("is from PowerPoint 95 or earlier; save it as PPTX")
    show = _Presentation(stream, number(user, 16, 4))
    spoken = {number(entry.body, 12, 4): (entry, texts) for entry, texts in show.pages(2)}
    passages = []
    for count, (entry, texts) in enumerate(show.pages(0), 1):
        show.omissions.place = f"slide {count}"
        slide = show.take(entry)
        body, said = show.blocks(slide, texts), []
        body += [block for block in show.footers(slide) if block not in body]
        if page := spoken.pop(number(next(slide.children(_SLIDE)).body, 16, 4), None):
            said = show.blocks(show.take(page[0]), page[1])
        hidden = any(number(settings.body, 10) & 4 for settings in slide.children(_SHOW))
        strings = (
            text for tags in slide.find(_TAGS) for note in tags.children(_COMMENT) for text in note.children(_STRING)
        )
        comments: list[Block] = [(str(text.body, "utf-16-le", "replace"), "") for text in strings if text.instance == 1]
        passages += slide_passages(count, hidden, body, said, comments)
    notes += show.omissions.notes()
    return passages + passages_at("slide master", without_repeats(show.master_text()))


class _Presentation:
    def __init__(self, stream: memoryview, edit_at: int) -> None:
        """Each save adds to the file, so only the places that the latest edits give are current."""
        self._stream, self.omissions = stream, Omissions()
        self._places: dict[int, int] = {}
        root = number(stream, edit_at + 8 + 16, 4)
        seen = set()
        while edit_at and edit_at not in seen:
            seen.add(edit_at)
            if (edit := self._at(edit_at)).kind != _EDIT:
                raise ValueError("the list of edits is broken")
            edit_at, directory_at = struct.unpack_from("<II", edit.body, 8)
            entries = (entry for (entry,) in struct.iter_unpack("<I", self._at(directory_at).body))
            for head in entries if directory_at not in seen else ():
                for name in range(head & 0xFFFFF, (head & 0xFFFFF) + (head >> 20)):
                    self._places.setdefault(name, next(entries))
            seen.add(directory_at)
        self._document = self._at(self._places[root])
        self._fonts = {
            font.instance: wide_text(font.body[:64]).partition("\0")[0] for font in self._document.find(_FONT)
        }
        self._margins = next((one for one in self._document.children(_MARGINS) if one.instance == 3), None)
        self._room = len(stream)

    def take(self, entry: Record) -> Record:
        page = self._at(self._places[number(entry.body, 0, 4)])
        self._room -= len(page.body)
        if self._room < 0:
            raise ValueError("slides share their records")
        return page

    def pages(self, instance: int) -> list[tuple[Record, list[list[Record]]]]:
        """Slides or pages of notes, each with the records of its placeholders' texts."""
        pages: list[tuple[Record, list[list[Record]]]] = []
        for listing in self._document.children(_LIST):
            for record in listing.children() if listing.instance == instance else ():
                if record.kind == _ENTRY:
                    pages.append((record, []))
                elif record.kind == _TEXT_START:
                    pages[-1][1].append([])
                elif pages and pages[-1][1]:
                    pages[-1][1][-1].append(record)
        return pages

    def blocks(self, page: Record, texts: list[list[Record]]) -> list[Block]:
        placeholders = dict(enumerate(texts))
        blocks = [block for drawing in page.find(_DRAWING) for block in self._group(drawing, placeholders)]
        return blocks + [(line, "") for text in placeholders.values() for line in self._lines(text)]

    def footers(self, slide: Record) -> list[Block]:
        """The slide's own, or else that of all slides."""
        margins = next(slide.children(_MARGINS), self._margins)
        if not margins or not any(number(shown.body, 2) & 0x20 for shown in margins.children(_MARGINS_SHOWN)):
            return []
        texts = (text.body[:510] for text in margins.children(_STRING) if text.instance == 2)  # the longest allowed
        return [(str(text, "utf-16-le", "replace"), "") for text in texts]

    def master_text(self) -> Iterator[Block]:
        """The text that masters add to slides. Their placeholders hold only prompts."""
        for entry, _ in self.pages(1):
            for shape in self.take(entry).find(SHAPE):
                for box in shape.children(_TEXT_BOX) if not next(shape.find(_PLACEHOLDER), None) else ():
                    yield from ((line, "") for line in self._lines(list(box.children())))

    def _at(self, place: int) -> Record:
        return next(records(self._stream[place:]))

    def _group(self, group: Record, placeholders: dict[int, list[Record]]) -> Iterator[Block]:
        first = next(group.children(SHAPE), None)
        if group.kind == _GROUP and first and first.properties().get(_TABLE_PROPERTY, 0) & 1:
            yield self._table(group)
            return
        for child in group.children():
            if child.kind == _GROUP:
                yield from self._group(child, placeholders)
            elif child.kind == SHAPE:
                yield from ((line, "") for line in self._shape(child, placeholders))

    def _shape(self, shape: Record, placeholders: dict[int, list[Record]]) -> list[str]:
        if next(shape.find(_OBJECT), None):
            self.omissions.add("embedded object")
        elif any(map(shape.properties().get, (PICTURE_PROPERTY, FILL_PICTURE_PROPERTY))):
            self.omissions.add_picture()
        elif shape.properties().get(WORD_ART_PROPERTY):
            self.omissions.add("WordArt text")
        text = [record for box in shape.children(_TEXT_BOX) for record in box.children()]
        if text and text[0].kind == _TEXT_ELSEWHERE:
            text = placeholders.pop(number(text[0].body, 0, 4), [])
        return self._lines(text)

    def _table(self, group: Record) -> Table:
        """Its cells are shapes that lie in a grid, and its borders are shapes with no width or no height."""
        cells = [
            (struct.unpack("<4i", anchor.body), " ".join(self._shape(shape, {})))
            for shape in list(group.children(SHAPE))[1:]
            for anchor in shape.children(_ANCHOR)
        ]
        cells = sorted((box, text) for box, text in cells if box[2] > box[0] and box[3] > box[1])
        tops = sorted({box[1] for box, _ in cells})
        rows: list[list[StoredCell]] = [[] for _ in tops]
        for (left, top, right, bottom), text in cells:
            first = bisect_left(tops, top)
            for index in range(first, min(max(bisect_left(tops, bottom - 2), first + 1), first + 75)):  # its most rows
                rows[index].append(StoredCell(text, (), left, right, index > first))
        return grid(in_columns(rows, slack=8))

    def _lines(self, parts: list[Record]) -> list[str]:
        bodies = {record.kind: record.body for record in parts}
        text = wide_text(bodies.get(_WIDE_TEXT, b"")) or str(bodies.get(_NARROW_TEXT, b""), "latin-1")
        runs, start = [], 0
        for count, look in _looks(bodies.get(_TEXT_STYLES, b""), len(text)):
            part, start = text[start : start + count].replace("\r", "\n").replace("\v", "\n"), start + count
            font, signs = (self._fonts.get(look.get(key, -1), "") for key in (_TYPEFACE, _SIGN_TYPEFACE))
            height = look.get(_HEIGHT, 0)  # the format cannot strike text
            runs.append(Run(in_fonts(part, font, signs), height=(height > 0) - (height < 0)))
        shown = join_surrogates(text_of(runs))
        # A lone star stands for the slide's number or the date.
        return [line for line in map(str.strip, shown.split("\n")) if line not in ("", "*")]


def _looks(styles: bytes | memoryview, length: int) -> Iterator[tuple[int, dict[int, int]]]:
    """From a "StyleTextPropAtom": the length of each run of characters, and its fields."""
    at = 0
    for fields, head in ((_PARAGRAPH_FIELDS, 10), (_CHARACTER_FIELDS, 8)):
        covered = 0
        while covered <= length and at + head <= len(styles):
            count, mask = number(styles, at, 4), number(styles, at + head - 4, 4)
            at, covered, look = at + head, covered + count, {}
            for bits, size in fields.items():
                if mask & bits:
                    look[bits] = number(styles, at, signed=True)
                    at += size or 2 + 4 * number(styles, at)
            if fields is _CHARACTER_FIELDS:
                yield count, look
    yield length, {}

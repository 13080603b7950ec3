"""DOCX: the text as Word shows it, then its notes, comments, headers and footers."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gemlet.documents.document import Passage
from gemlet.documents.readers import Unread
from gemlet.documents.readers.office.archive import Events, Package, at_path, events_in, is_on, value, whole, within
from gemlet.documents.readers.office.content import (
    NOTE,
    OBJECT,
    SCRIPT_HEIGHTS,
    USUAL_WIDTH,
    Omissions,
    Run,
    StoredCell,
    cell_content,
    grid,
    in_columns,
    is_frame,
    moved_height,
    passages_at,
    text_of,
    without_repeats,
)
from gemlet.documents.readers.office.drawings import Drawings
from gemlet.documents.readers.office.equations import from_field, from_office
from gemlet.documents.readers.office.numbering import Numbering, note_mark
from gemlet.documents.readers.passages import under_headings
from gemlet.documents.readers.symbols import as_drawn, is_symbolic
from gemlet.documents.readers.tables import Block, Table

_MARKS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# The old place of moved text, settings, phonetic guides, and a second copy for older programs.
_UNSEEN = {"moveFrom", "pPr", "rPr", "sdtPr", "rt", "Fallback"}
_SWITCHES = ("strike", "dstrike", "vanish")
_EXTRAS = ("footnotes", "endnotes", "comments", "header", "footer")


def read(package: Package, main: str, notes: list[str]) -> list[Passage]:
    omissions = Omissions()
    styles, numbering = _Styles(package.xml("word/styles.xml")), Numbering(package.xml("word/numbering.xml"))
    marks = _NoteMarks(package.xml("word/settings.xml"))

    def blocks(part: str, place: str) -> list[Block]:
        omissions.place = place
        reader, events = _Part(package, part, styles, numbering, marks, omissions, notes), package.events(part)
        if place not in ("footnotes", "endnotes"):
            return reader.blocks(events)
        found: list[Block] = []
        for note in within(events, ("footnote", "endnote")):
            marks.current = marks.given.get((note.tag, note.get("id", "")), "")
            found += reader.blocks(events)
        return found

    passages = under_headings(blocks(main, ""), "paragraph")
    for extra in _EXTRAS:
        parts = sorted(
            name for name in package.names if name.removesuffix(".xml").rstrip("0123456789") == f"word/{extra}"
        )
        found = [block for part in parts for block in blocks(part, extra)]
        passages += passages_at(extra, without_repeats(found) if extra in ("header", "footer") else found)
    notes += omissions.notes()
    return passages


class _NoteMarks:
    """Word numbers notes in the order in which the text refers to them."""

    def __init__(self, settings: Element) -> None:
        self._settings = settings
        self._counts = {kind: int(value(settings, f"{kind}Pr/numStart") or 1) - 1 for kind in ("footnote", "endnote")}
        self.given: dict[tuple[str, str], str] = {}  # by a note's kind and id
        self.current = ""  # of the note that is being read

    def next(self, reference: Element) -> str:
        kind = reference.tag.removesuffix("Reference")
        if reference.get("customMarkFollows") in ("1", "true", "on"):
            return ""
        self._counts[kind] += 1
        mark = note_mark(kind, self._counts[kind], value(self._settings, f"{kind}Pr/numFmt"))
        self.given[kind, reference.get("id", "")] = mark
        return mark


class _Style(NamedTuple):
    """With all that it takes from the styles that it builds on."""

    look: dict[str, str]
    settings: dict[str, str]
    name: str = ""


def _look(settings: Element | None) -> dict[str, str]:
    look = {}
    for setting in () if settings is None else settings:
        if setting.tag in _SWITCHES:
            look[setting.tag] = "on" if is_on(setting) else ""
        elif setting.tag == "vertAlign":
            look[setting.tag] = setting.get("val", "")
        elif setting.tag == "position":
            length = setting.get("val", "")
            with suppress(ValueError):
                height = moved_height(float(length.removesuffix("pt")) * (2 if length.endswith("pt") else 1))
                look[setting.tag] = ("", "superscript", "subscript")[height]
        elif setting.tag == "rFonts":
            look |= {key: "" for key in ("ascii", "hAnsi") if setting.get(f"{key}Theme")}
            look |= {key: font for key, font in setting.items() if key not in look}
    return look


def _settings(holder: Element) -> dict[str, str]:
    paths = {"list": "pPr/numPr/numId", "level": "pPr/numPr/ilvl", "outline": "pPr/outlineLvl"}
    return {key: text for key, path in paths.items() if (text := value(holder, path))}


class _Styles:
    def __init__(self, styles: Element) -> None:
        self._written = {style.get("styleId", ""): style for style in styles.findall("style")}
        self._known: dict[str, _Style] = {}
        self._usual = _look(styles.find("docDefaults/rPrDefault/rPr"))
        default = styles.find("style[@type='paragraph'][@default='1']")
        self.default = "" if default is None else default.get("styleId", "")

    def get(self, name: str) -> _Style:
        if name not in self._known:
            self._known[name] = _Style({}, {})  # which also ends a circle of styles
            if (style := self._written.get(name)) is not None:
                base = self.get(value(style, "basedOn"))
                look, settings = base.look | _look(style.find("rPr")), base.settings | _settings(style)
                self._known[name] = _Style(look, settings, value(style, "name").lower())
        return self._known[name]

    def look(self, paragraph: _Style, settings: Element | None) -> dict[str, str]:
        own = self.get(value(settings, "rStyle")).look
        # A switch that both styles turn on is off, as italics within italics are upright.
        twice = {key: "" for key in ("strike", "vanish") if own.get(key) and paragraph.look.get(key)}
        return self._usual | paragraph.look | own | twice | _look(settings)


class _Field:
    def __init__(self, start: Element, is_shown: bool) -> None:
        self.instruction: list[str] = []
        self.is_shown = is_shown  # False for a field inside another's instruction
        self.has_result = False
        self._form = start.find("ffData")

    def text(self) -> str:
        """What it shows besides a stored result."""
        if self._form is not None and (box := self._form.find("checkBox")) is not None:
            state = box.find("checked")
            return "☒" if is_on(box.find("default") if state is None else state) else "☐"
        if self.has_result:
            return ""
        if self._form is not None and (choices := self._form.findall("ddList/listEntry")):
            chosen = int(value(self._form, "ddList/result") or value(self._form, "ddList/default") or 0)
            return choices[min(chosen, len(choices) - 1)].get("val", "")
        return from_field("".join(self.instruction))


class _Part:
    def __init__(
        self,
        package: Package,
        name: str,
        styles: _Styles,
        numbering: Numbering,
        marks: _NoteMarks,
        omissions: Omissions,
        notes: list[str],
    ) -> None:
        self._marks = marks
        self._styles, self._numbering, self._omissions, self._notes = styles, numbering, omissions, notes
        self._drawings = Drawings(package, name, omissions, lambda box: self.blocks(events_in(box)))
        self._captions: set[str] = set()
        self._row_deleted = False

    def blocks(self, events: Events) -> list[Block]:
        """Up to the end of the element that `events` are in."""
        blocks: list[Block] = []
        for element in within(events, ("p", "tbl", "altChunk"), _UNSEEN):
            if element.tag == "tbl":
                blocks += self._table(events)
            elif whole(events, element).tag == "p":
                blocks += self._paragraph(element)
            elif not any("inserted" in note for note in self._notes):
                advice = "open it in a word processor and save it"
                self._notes.append(Unread(f"another file is inserted in it, and was not read; {advice}"))
        if self._captions:
            self._give_captions(blocks)
        return blocks

    def _give_captions(self, blocks: list[Block]) -> None:
        """A caption above a table is its own; failing that, one below it which no other table has."""
        free = {at: one[0] for at, one in enumerate(blocks) if isinstance(one, tuple) and one[0] in self._captions}
        for step in (-1, 1):
            for at, block in enumerate(blocks):
                if isinstance(block, Table) and not block.caption:
                    block.caption = free.pop(at + step, "")

    def _table(self, events: Events) -> list[Block]:
        rows: list[list[StoredCell]] = []
        content: list[Block] = []  # of the latest cell
        header_rows, outer_deleted = 0, self._row_deleted
        edges = [0]

        def edge(column: int) -> int:
            return edges[column] if column < len(edges) else edges[-1] + USUAL_WIDTH * (column + 1 - len(edges))

        for child in within(events, ("tblGrid", "tr"), _UNSEEN):
            if child.tag == "tblGrid":
                widths = (column.get("w", "") for column in whole(events, child).findall("gridCol"))
                edges[1:] = accumulate(int(w) if w.isdecimal() and w != "0" else USUAL_WIDTH for w in widths)
                continue
            places: list[StoredCell] = []
            column, is_hidden = 0, False
            for element in within(events, ("trPr", "tc"), _UNSEEN):
                if element.tag == "trPr":
                    column = int(value(whole(events, element), "gridBefore") or 0)
                    header_rows += header_rows == len(rows) and is_on(element.find("tblHeader"))
                    self._row_deleted = outer_deleted or element.find("del") is not None
                    is_hidden = is_on(element.find("hidden"))
                    continue
                text, tables = cell_content(content := self.blocks(events))
                left, column = column, column + int(value(element, "tcPr/gridSpan") or 1)
                if places and _continues(element, "hMerge") and not text and not tables:
                    places[-1] = places[-1]._replace(right=edge(column))
                else:
                    places.append(StoredCell(text, tables, edge(left), edge(column), _continues(element, "vMerge")))
            self._row_deleted = outer_deleted
            if not is_hidden or any(place.text for place in places):
                rows.append(places)
        return content if is_frame(rows) else [grid(in_columns(rows), header_rows)]

    def _paragraph(self, paragraph: Element) -> list[Block]:
        style = self._styles.get(value(paragraph, "pPr/pStyle") or self._styles.default)
        drawings: list[Element] = []
        text = text_of(self._runs(paragraph, style, self._row_deleted, [], drawings)).strip()
        settings, label = style.settings, ""
        if paragraph.find("pPr") is not None:
            settings = settings | _settings(paragraph)
        if "list" in settings:
            mark = at_path(paragraph, "pPr/rPr")
            deleted = mark is not None and any(change.tag in ("del", "moveFrom") for change in mark)
            if not deleted and not self._styles.look(style, mark).get("vanish"):
                label = self._numbering.next(settings["list"], int(settings.get("level", 0)))
        blocks: list[Block] = []
        if text := f"{label} {text}".strip() if text or label != "•" else "":
            is_heading = style.name.startswith(("heading", "title")) or settings.get("outline", "9") != "9"
            blocks.append((text, text if is_heading else ""))
            if is_heading and self._omissions.place not in _EXTRAS:
                self._omissions.place = f"under {' '.join(text[:60].split())}"
            if style.name == "caption":
                self._captions.add(text)
        return blocks + [block for drawing in drawings for block in self._drawings.blocks(drawing)]

    def _runs(
        self, parent: Element, style: _Style, deleted: bool, fields: list[_Field], drawings: list[Element]
    ) -> Iterator[Run]:
        """Through wrappers such as links and insertions. `fields` are those that are open."""
        for child in parent:
            if child.tag == "r":
                yield from self._run(child, style, deleted, fields, drawings)
            elif child.tag in ("oMath", "oMathPara"):
                yield Run(from_office(child, lambda run: text_of(self._run(run, style, False, [], drawings))), deleted)
            elif child.tag == "fldSimple" and not len(child):
                yield Run(from_field(child.get("instr", "")), deleted)
            elif child.tag not in _UNSEEN:
                yield from self._runs(child, style, deleted or child.tag == "del", fields, drawings)

    def _run(
        self, run: Element, style: _Style, deleted: bool, fields: list[_Field], drawings: list[Element]
    ) -> Iterator[Run]:
        # In an equation, the settings of its own come first.
        look = self._styles.look(style, next(reversed(run.findall("rPr")), None))
        struck = deleted or bool(look.get("strike") or look.get("dstrike")) or run.find("del") is not None
        height = SCRIPT_HEIGHTS.get(look.get("vertAlign", "")) or SCRIPT_HEIGHTS.get(look.get("position", ""), 0)
        for part in run:
            text, tag = _MARKS.get(part.tag, ""), part.tag
            if tag in ("t", "delText"):
                text = _in_fonts(part.text or "", look)
            elif tag == "sym":
                text = as_drawn(chr(int(part.get("char", "FFFD"), 16)), part.get("font", ""))
            elif tag == "fldChar" and part.get("fldCharType") == "begin":
                fields.append(_Field(part, _shows(fields)))
            elif tag == "fldChar" and fields and part.get("fldCharType") == "separate":
                fields[-1].has_result = True
            elif tag == "fldChar" and fields:
                text = fields.pop().text()
            elif tag in ("instrText", "delInstrText") and fields:
                fields[-1].instruction.append(part.text or "")
            elif tag in ("footnoteReference", "endnoteReference"):
                text = self._marks.next(part)
            elif tag in ("footnoteRef", "endnoteRef"):
                text = self._marks.current
            elif tag == "ruby":
                yield from self._runs(part, style, deleted, fields, drawings)
            elif tag in ("ins", "del"):  # inside a run of an equation
                yield from self._run(part, style, deleted or tag == "del", fields, drawings)
            elif tag in ("drawing", "pict", "object", "AlternateContent") and not deleted and not look.get("vanish"):
                emoji = "".join(chr(int(sign.get("char", "FFFD"), 16)) for sign in part.findall("Choice/symEx"))
                text = emoji if part.find("OLEObject") is None else OBJECT
                drawings.append(part)
            if text and not look.get("vanish") and _shows(fields):
                yield Run(text, struck, NOTE if tag.startswith(("footnote", "endnote")) else height)


def _shows(fields: list[_Field]) -> bool:
    return not fields or (fields[-1].is_shown and fields[-1].has_result)


def _continues(cell: Element, merge: str) -> bool:
    found = at_path(cell, f"tcPr/{merge}")
    return found is not None and found.get("val") != "restart"


def _in_fonts(text: str, look: dict[str, str]) -> str:
    """A run has one font for ASCII and others for the rest."""
    plain, other = look.get("ascii", ""), look.get("hAnsi", "")
    if text.isascii():
        return as_drawn(text, plain)
    signs = next(filter(is_symbolic, (other, plain, look.get("eastAsia", ""), look.get("cs", ""))), "")
    if not signs:
        return as_drawn(text, "")
    return "".join(as_drawn(sign, plain if sign.isascii() else signs if sign > "\uf000" else other) for sign in text)

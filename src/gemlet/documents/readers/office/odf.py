"""OpenDocument text, spreadsheets and presentations. A cell stores its text as shown, so no format is applied here."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.office.archive import Events, Package, events_in, resolve, whole, within
from gemlet.documents.readers.office.content import (
    ENCRYPTED,
    NOTE,
    Omissions,
    Run,
    cell_content,
    passages_at,
    slide_passages,
    text_of,
    without_repeats,
)
from gemlet.documents.readers.office.drawings import chart_blocks
from gemlet.documents.readers.office.equations import from_mathml
from gemlet.documents.readers.office.numbering import LONGEST_LABEL, bullet, spell
from gemlet.documents.readers.office.sheets import CellBudget, Sheet, cell_name
from gemlet.documents.readers.passages import under_headings
from gemlet.documents.readers.symbols import as_drawn
from gemlet.documents.readers.tables import Block, Cell, Table, table_of

_NUMERALS = {"": "none", "a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_NUMERALS |= {"一": "chineseCounting", "①": "decimalEnclosedCircle", "甲": "ideographTraditional", "0": "decimalZero"}
_OUTLINE = "\0"  # a name for the numbering of headings, which no list can have

_SHAPES = {"frame", "custom-shape", "g", "rect", "ellipse", "circle", "polygon", "path", "line", "connector", "caption"}
_BLOCKS = {"p", "h", "list", "table", "section", "annotation", "tracked-changes", "forms", "notes", "control", *_SHAPES}
_CELLS = ("table-cell", "covered-table-cell")
_VALUES = ("value", "date-value", "string-value")  # the attributes in which a cell may hold its value
_UNSEEN = {"title", "desc", "ruby-text", "number", "script", "page-number", "hidden-paragraph", "note-citation"}
_MARKS = {"s": " ", "tab": "\t", "line-break": "\n"}
_POINTS = {"cm": 28.35, "mm": 2.835, "in": 72, "pt": 1}
_AMBIGUOUS_DATE = re.compile(r"(?<!\d)\d\d?[-./]\d\d?[-./]\d\d(?:\d\d)?(?!\d)")


class Look(NamedTuple):
    struck: bool = False
    hidden: bool = False
    height: int = 0
    font: str = ""
    is_title: bool = False


class Styles:
    def __init__(self, common: Element) -> None:
        self._written: dict[tuple[str, str], Element] = {}  # by family and name
        self._known: dict[tuple[str, str], dict[str, str]] = {}
        self._fonts: dict[str, str] = {}
        self._levels: dict[str, dict[int, Element]] = {}  # of each style of list
        self._counts: dict[str, dict[int, int]] = {}  # of the latest list in each style
        self._lists: dict[str, dict[int, int]] = {}  # the same by id, for lists that go on from another
        for group in common:
            self.add(group)

    def add(self, group: Element) -> None:
        self._known.clear()
        for style in list(group):
            name = style.get("name", "")
            if style.tag == "style":
                self._written[style.get("family", ""), name] = style
            elif style.tag == "font-face":
                self._fonts[name] = style.get("font-family", name)
            elif style.tag in ("list-style", "outline-style"):
                levels = {int(level.get("level", 1)): level for level in style}
                self._levels[_OUTLINE if style.tag == "outline-style" else name] = levels

    def look(self, family: str, name: str, outer: Look) -> Look:
        if not (own := self._settings(family, name)):
            return outer
        struck, hidden, height, font, is_title = outer
        if line := own.get("text-line-through-style") or own.get("text-line-through-type"):
            struck = line != "none"
        if position := own.get("text-position", "").partition(" ")[0].rstrip("%"):
            amount = {"super": 1, "sub": -1}.get(position) or float(position)
            height = (amount > 0) - (amount < 0)
        hidden = own["display"] == "none" if "display" in own else hidden
        font = self._fonts.get(own.get("font-name", ""), own.get("font-name") or own.get("font-family") or font)
        return Look(struck, hidden, height, font, is_title or "Title" in own)

    def is_hidden(self, name: str) -> bool:
        """Of a sheet or a slide."""
        sheet, slide = self._settings("table", name), self._settings("drawing-page", name)
        return sheet.get("display") == "false" or slide.get("visibility") == "hidden"

    def start_list(self, items: Element, style: str) -> None:
        if (earlier := self._lists.get(items.get("continue-list", ""))) is not None:
            self._counts[style] = earlier
        elif items.get("continue-numbering") != "true":
            self._counts[style] = {}
        self._lists[items.get("id", "\0")] = self._counts.setdefault(style, {})

    def outline(self, heading: Element) -> str:
        is_unnumbered = self._settings("paragraph", heading.get("style-name", "")).get("list-style-name") == ""
        if heading.tag != "h" or heading.get("is-list-header") == "true" or is_unnumbered:
            return ""
        start = heading.get("start-value") if heading.get("restart-numbering") == "true" else None
        return self.label(_OUTLINE, int(heading.get("outline-level", 1)), start)

    def label(self, style: str, level: int, start: str | None) -> str:
        """Of the next item of a list."""
        levels, counts = self._levels.get(style, {}), self._counts.setdefault(style, {})
        if (own := levels.get(level)) is None or level > 10:
            return ""
        goes_on = level in counts and not start
        counts[level] = counts[level] + 1 if goes_on else int(start or own.get("start-value", "1"))
        for deeper in [other for other in counts if other > level]:
            del counts[deeper]
        if own.tag.endswith(("bullet", "image")):
            fonts = (self._fonts.get(part.get("font-name", ""), part.get("font-family", "")) for part in own)
            return bullet(own.get("bullet-char", ""), "".join(fonts))
        numbers = []
        for at in range(max(level - int(own.get("display-levels", 1)), 0) + 1, level + 1):
            shown = levels.get(at, own)
            count = counts.setdefault(at, int(shown.get("start-value", 1)))
            numbers.append(spell(count, _NUMERALS.get(shown.get("num-format", "")[:1], "decimal")))
        before, after = (own.get(side, "")[:LONGEST_LABEL] for side in ("num-prefix", "num-suffix"))
        return before + ".".join(filter(None, numbers)) + after

    def _settings(self, family: str, name: str) -> dict[str, str]:
        """With all that a style takes from those that it builds on."""
        if (family, name) not in self._known:
            self._known[family, name] = {}  # which also ends a circle of styles
            if (style := self._written.get((family, name))) is not None:
                settings = self._settings(family, style.get("parent-style-name", "")) | style.attrib
                settings |= {key: text for group in style for key, text in group.items()}
                self._known[family, name] = settings | ({name: ""} if name == "Title" else {})
        return self._known[family, name]


def read(package: Package, notes: list[str]) -> list[Passage]:
    if package.xml("META-INF/manifest.xml").find("*/encryption-data") is not None:
        raise UnreadableError(ENCRYPTED)
    common, events = package.xml("styles.xml"), package.events("content.xml")
    reader = _Reader(package, Styles(common))
    # Each file has automatic styles of its own, under the same names.
    margins = {}
    for part in ("header", "footer"):
        if b"opendocument.text" in package.read("mimetype"):
            areas = (area for area in common.findall("master-styles/*/*") if area.tag.startswith(part))
            margins[part] = without_repeats(block for area in areas for block in reader.of(area))
    passages: list[Passage] = []
    for element in within(events, ("font-face-decls", "automatic-styles", "text", "spreadsheet", "presentation")):
        if element.tag == "text":
            passages += under_headings(reader.blocks(events), "paragraph")
            for name, blocks in (reader.extras | margins).items():
                passages += passages_at(name, blocks)
        elif element.tag == "spreadsheet":
            for table in within(events, ("table",), ("tracked-changes", "dde-links")):
                passages += reader.sheet(table, events).passages()
        elif element.tag == "presentation":
            passages += _presentation(reader, events, common)
        else:
            reader.styles.add(whole(events, element))
    notes += reader.omissions.notes()
    return passages


def _presentation(reader: "_Reader", events: Events, common: Element) -> list[Passage]:
    passages: list[Passage] = []
    master_text: list[Block] = []
    used, number = set(), 0
    for element in within(events, ("page", "footer-decl")):
        if element.tag == "page":
            used.add(element.get("master-page-name"))
            passages += reader.slide(number := number + 1, element, events)
        else:
            master_text.append((whole(events, element).text or "", ""))
    # A master's frames that have a class hold only prompts, and its pictures are the design.
    masters = (master for master in common.findall("master-styles/master-page") if master.get("name") in used)
    for shape in (shape for master in masters for shape in master):
        if shape.tag in _SHAPES and not shape.get("class"):
            master_text += reader.of(shape)
    return passages + passages_at("slide master", without_repeats(master_text))


def _count(element: Element, what: str) -> int:
    return max(int(element.get(f"number-{what}", 1)), 1)


class _Reader:
    def __init__(self, package: Package, styles: Styles) -> None:
        self._package, self.styles, self._budget = package, styles, CellBudget()
        self.omissions = Omissions()
        self.extras: dict[str, list[Block]] = {}  # notes and comments, by their location
        self._deleted: dict[str, str] = {}  # by the id of a tracked change
        self._controls: dict[str, str] = {}

    def of(self, parent: Element, look: Look = Look()) -> list[Block]:  # noqa: B008 (it cannot be changed)
        return self.blocks(events_in(parent), look)

    def blocks(self, events: Events, look: Look = Look()) -> list[Block]:  # noqa: B008
        """Up to the end of the element that `events` are in."""
        blocks: list[Block] = []
        for element in within(events, _BLOCKS, _UNSEEN):
            if element.tag == "table":
                blocks.append(self._table(events))
            elif element.tag == "section" and element.get("display") != "none" and element.get("is-hidden") != "true":
                blocks += self.blocks(events)
            else:
                blocks += self._block(whole(events, element), look)
        return blocks

    def sheet(self, table: Element, events: Events) -> Sheet:
        sheet = Sheet(table.get("name", ""), self._budget, self.styles.is_hidden(table.get("style-name", "")))
        self.omissions.place = f"sheet {sheet.name}"
        if table.get("name", "").startswith("'file:"):  # a copy of the cells that formulas take from another file
            whole(events, table)
            return sheet
        row = 0
        columns: list[str] = []  # the style of each
        for element in within(events, ("table-row", "table-column", "shapes", "forms")):
            hidden = whole(events, element).get("visibility", "visible") != "visible"
            if element.tag == "table-column":
                count = min(_count(element, "columns-repeated"), max(16384 - len(columns), 0))
                if hidden:
                    sheet.hidden_columns.append((len(columns), len(columns) + count - 1))
                self._budget.take(count // 64, 0)
                columns += [element.get("default-cell-style-name", "")] * count
            elif element.tag == "table-row":
                count = _count(element, "rows-repeated")
                texts = list(self._cells(sheet, row, element, columns))
                for number in range(row, row + count) if texts else ():
                    for column, text in texts:
                        sheet.put(number, column, text)
                    if hidden:
                        sheet.hidden_rows.add(number)
                row += count
            else:
                sheet.drawings += self.of(element) if element.tag == "shapes" else self._block(element, Look())
        return sheet

    def slide(self, number: int, page: Element, events: Events) -> list[Passage]:
        self.omissions.place = f"slide {number}"
        hidden = self.styles.is_hidden(page.get("style-name", ""))
        body = self.blocks(events)
        return slide_passages(number, hidden, body, self.extras.pop("notes", []), self.extras.pop("comments", []))

    def _cells(self, sheet: Sheet, row: int, cells: Element, styles: list[str]) -> Iterator[tuple[int, str]]:
        column = 0
        for cell in cells:
            count = _count(cell, "columns-repeated")
            style = cell.get("style-name") or (styles[column] if column < len(styles) else "")
            look = self.styles.look("table-cell", style, Look())
            lines: list[Block] = []
            for child in cell:
                blocks = self._block(child, look if child.tag == "p" else Look())
                (lines if child.tag == "p" else sheet.drawings).extend(blocks)
            if comments := self.extras.pop("comments", None):
                sheet.comments.append((cell_name(row, column), cell_content(comments)[0]))
            text = cell_content(lines)[0]
            if cell.find("p") is None or not text.strip("#"):  # some programs store only the value
                text = next((cell.attrib[key] for key in _VALUES if key in cell.attrib), text)
                self.omissions.uncalculated += "formula" in cell.attrib and not text and cell.find("p") is None
            if "date-value" in cell.attrib:
                text = _AMBIGUOUS_DATE.sub(cell.attrib["date-value"][:10].replace("\\", ""), text, 1)
            if text and cell.tag == "table-cell":
                self._budget.take(count - 1, 0)
                yield from ((at, text) for at in range(column, column + count))
                rows, columns = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
                if rows > 1 or columns > 1:
                    sheet.merges.append((row, column, row + rows - 1, column + columns - 1))
            column += count

    def _block(self, element: Element, look: Look) -> list[Block]:
        match element.tag:
            case "p" | "h":
                return self._paragraph(element, look, self.styles.outline(element) if element.tag == "h" else "")
            case "list":
                return list(self._list(element, look, "", 1))
            case "annotation" | "notes":
                self.extras.setdefault("notes" if element.tag == "notes" else "comments", []).extend(self.of(element))
            case "tracked-changes":
                for change in element.findall("changed-region[deletion]"):
                    lines = change.findall("deletion/*")
                    blocks = [block for line in lines if line.tag != "change-info" for block in self._block(line, look)]
                    self._deleted[change.get("id", "")] = cell_content(blocks)[0]
            case "forms":
                for box in (box for box in element.iter() if box.tag in ("checkbox", "radio")):
                    ticked = box.get("current-state") == "checked" or box.get("current-selected") == "true"
                    self._controls[box.get("id", "")] = f"{'☒' if ticked else '☐'} {box.get('label', '')}".strip()
            case "control" if element.get("control") in self._controls:
                return [(self._controls.pop(element.attrib["control"]), "")]
            case "control":
                self.omissions.add("form control")
            case tag if tag in _SHAPES:
                if element.get("class") != "page-number" and element.get("placeholder") != "true":
                    return self._shape(element)
        return []

    def _shape(self, shape: Element) -> list[Block]:
        """A frame holds one thing, and then pictures of it for programs that cannot show it."""
        first = shape[0].tag if shape.tag == "frame" and len(shape) else ""
        if first == "object":
            folder = shape[0].get("href")
            inner = self._package.xml(resolve("", f"{folder}/content.xml")) if folder else shape[0]
            if (math := next(inner.iter("math"), None)) is not None:
                return [(from_mathml(math), "")]
            if (chart := inner.find("body/chart/chart")) is not None and chart.find("table") is not None:
                return self._chart(chart)
        if first in ("object", "object-ole"):
            self.omissions.add("embedded object")
        elif first == "image":
            sizes = (shape.get(side, "") for side in ("width", "height"))
            self.omissions.add_picture(*(float(s[:-2]) * _POINTS[s[-2:]] if s[-2:] in _POINTS else 0 for s in sizes))
        return self.of(shape, self.styles.look("graphic", shape.get("style-name", ""), Look()))

    def _chart(self, chart: Element) -> list[Block]:
        title, axes = (
            [cell_content(self.of(title))[0] for title in chart.findall(path)]
            for path in ("title", "plot-area/axis/title")
        )
        rows = [[cell.findtext("p", "").replace("NaN", "") for cell in row] for row in chart.iter("table-row")]
        return chart_blocks(" ".join(title), axes, [rows])

    def _list(self, items: Element, look: Look, style: str, level: int) -> Iterator[Block]:
        style = items.get("style-name", style)
        if level == 1:
            self.styles.start_list(items, style)
        for item in items:
            is_first = item.tag == "list-item"
            for child in item:
                if child.tag == "list":
                    yield from self._list(child, look, style, level + 1)
                elif child.tag in ("p", "h") and is_first:
                    label = self.styles.label(style, level, item.get("start-value"))
                    yield from self._paragraph(child, look, label or self.styles.outline(child))
                else:
                    yield from self._block(child, look)
                is_first = False

    def _table(self, events: Events) -> Table:
        rows: list[list[Cell]] = []
        header_rows = self._rows(events, rows)
        return table_of(rows, header_rows or None)

    def _rows(self, events: Events, rows: list[list[Cell]]) -> int:
        """Adds to `rows`, and returns how many head the table."""
        header_rows = 0
        for row in within(events, ("table-row", "table-header-rows")):
            if row.tag == "table-header-rows":
                is_first = not rows
                self._rows(events, rows)
                header_rows = len(rows) if is_first else header_rows
                continue
            cells: list[Cell] = []
            for cell in within(events, ("table-cell",), _CELLS):
                text, tables = cell_content(self.blocks(events))
                count = _count(cell, "columns-repeated")
                self._budget.take(count, count * len(text))
                cells.append(Cell(text, _count(cell, "rows-spanned"), _count(cell, "columns-spanned"), tables))
                cells += [cells[-1]._replace(tables=())] * (count - 1)
            more = _count(row, "rows-repeated") - 1
            self._budget.take(more * (len(cells) + 1), more * sum(len(cell.text) for cell in cells))
            rows.append(cells)
            if more:
                rows += [[cell._replace(tables=()) for cell in cells]] * more
        return header_rows

    def _paragraph(self, paragraph: Element, look: Look, label: str) -> list[Block]:
        if any(field.get("is-hidden") == "true" for field in paragraph.findall("hidden-paragraph")):
            return []
        after: list[Block] = []
        look = self.styles.look("paragraph", paragraph.get("style-name", ""), look)
        text = text_of(self._runs(paragraph, look, after)).strip()
        if not text:
            return after
        text = f"{label} {text}".lstrip()
        return [(text, text if paragraph.tag == "h" or look.is_title else ""), *after]

    def _runs(self, parent: Element, look: Look, after: list[Block]) -> Iterator[Run]:
        """What is anchored in the paragraph, and is not part of its line, goes to `after`."""

        def run(text: str | None) -> Run:
            text = "" if look.hidden or not text else as_drawn(re.sub(r"[ \t\r\n]+", " ", text), look.font)
            return Run(text, look.struck, look.height)

        yield run(parent.text)
        for child in parent:
            tag = child.tag
            if tag in _MARKS:
                yield Run("" if look.hidden else _MARKS[tag], look.struck)
            elif tag == "change":
                yield Run(self._deleted.pop(child.get("change-id", ""), ""), struck=True)
            elif tag == "note":
                mark, note = f"^{child.findtext('note-citation', '')}".removesuffix("^"), self.of(child)
                if note and not isinstance(note[0], Table):
                    note[0] = f"{mark} {note[0][0]}".lstrip(), ""
                self.extras.setdefault(f"{child.get('note-class', 'footnote')}s", []).extend(note)
                yield Run("" if look.hidden else mark, look.struck, NOTE)
            elif tag == "fieldmark":
                yield Run(_form_field(child))
            elif tag in _BLOCKS:
                blocks = [] if look.hidden else self._block(child, Look())
                is_inline = tag == "control" or (child.find("object") is not None and len(blocks) == 1)
                if is_inline:  # a check box or an equation
                    yield Run(cell_content(blocks)[0], look.struck)
                else:
                    after += blocks
            elif tag not in _UNSEEN and child.get("is-hidden") != "true":
                yield from self._runs(child, self.styles.look("text", child.get("style-name", ""), look), after)
            yield run(child.tail)


def _form_field(mark: Element) -> str:
    """One that came from Word."""
    settings = [(setting.get("name"), setting.get("value", "")) for setting in mark]
    if mark.get("type", "").endswith("FORMCHECKBOX"):
        return "☒" if ("Checkbox_Checked", "true") in settings else "☐"
    choices = [text for name, text in settings if name == "Dropdown_ListEntry"]
    chosen = int(dict(settings).get("Dropdown_Selected", 0))
    return choices[chosen] if 0 <= chosen < len(choices) else ""

"""XLSX: every sheet, with each value as Excel shows it."""

import re
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from xml.etree.ElementTree import Element

from gemlet.documents.document import Passage
from gemlet.documents.readers.office.archive import TRUE, Package, is_on, linked, value, whole, within
from gemlet.documents.readers.office.content import SCRIPT_HEIGHTS, Omissions, text_of
from gemlet.documents.readers.office.drawings import Drawings
from gemlet.documents.readers.office.number_formats import BUILT_IN, shown_number, shown_text
from gemlet.documents.readers.office.sheets import CellBudget, Font, Sheet

_ESCAPE = re.compile(r"_x([\da-fA-F]{4})_")
_UNREAD = {"oleObject": "embedded object", "package": "embedded object", "ctrlProp": "form control"}
_UNREAD["control"] = "form control"

_Text = str | list[tuple[str, Font | None]]  # plain, or in runs; one with no font has its cell's


class _Style(NamedTuple):
    code: str = "General"
    font: Font = Font()


def read(package: Package, main: str, notes: list[str]) -> list[Passage]:
    book = _Book(package, main)
    passages = [passage for entry in book.entries for passage in book.sheet(entry).passages()]
    notes += book.omissions.notes()
    return passages


class _Book:
    def __init__(self, package: Package, main: str) -> None:
        self._package, self._links, self._budget = package, package.links(main), CellBudget()
        self.omissions = Omissions()
        root = package.xml(main)
        self.entries = root.findall("sheets/sheet")
        self._from_1904 = any(settings.get("date1904") in TRUE for settings in root.findall("workbookPr"))
        self._styles = [style for part in linked(self._links, "styles") for style in _styles(package.xml(part))]
        self._strings: list[_Text] = []
        for part in linked(self._links, "sharedStrings"):
            events = package.events(part)
            self._strings += (_text(whole(events, item)) for item in within(events, ("si",)))

    def sheet(self, entry: Element) -> Sheet:
        sheet = Sheet(entry.get("name", ""), self._budget, entry.get("state", "visible") != "visible")
        self.omissions.place = f"sheet {sheet.name}"
        if not entry.get("r:id"):  # a module of macros
            return sheet
        part = self._links[entry.attrib["r:id"]].part
        if part not in self._package:
            self.omissions.add("missing sheet")
        events, row = self._package.events(part), -1
        for element in within(events, ("row", "mergeCell", "col", "headerFooter"), ("extLst", "AlternateContent")):
            hidden = whole(events, element).get("hidden") in TRUE
            if element.tag == "row":
                row, column = int(element.get("r", row + 2)) - 1, -1
                if hidden:
                    sheet.hidden_rows.add(row)
                for cell in element.findall("c"):
                    column = _position(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                    if len(cell):
                        sheet.put(row, column, self._shown(cell))
            elif element.tag == "mergeCell":
                first, _, last = element.attrib["ref"].partition(":")
                sheet.merges.append((*_position(first), *_position(last or first)))
            elif element.tag == "headerFooter":
                sheet.margins += (part.text or "" for part in element)
            elif hidden:
                sheet.hidden_columns.append((int(element.attrib["min"]) - 1, int(element.attrib["max"]) - 1))
        for kind, other in self._package.links(part).values():
            if kind == "drawing":
                sheet.drawings += Drawings(self._package, other, self.omissions).blocks(self._package.xml(other))
            elif kind == "comments":
                for comment in self._package.xml(other).iter("comment"):
                    text = " ".join(_in_font(_text(body), Font()) for body in comment.findall("text"))
                    sheet.comments.append((comment.get("ref", ""), text))
            elif kind in _UNREAD:
                self.omissions.add(_UNREAD[kind])
        return sheet

    def _shown(self, cell: Element) -> str:
        kind, held, number = cell.get("t", "n"), cell.findtext("v", ""), int(cell.get("s", 0))
        code, font = self._styles[number] if number < len(self._styles) else _Style()
        if (inline := cell.find("is")) is not None:
            return shown_text(_in_font(_text(inline), font), code)
        if not held.strip():
            self.omissions.uncalculated += cell.find("f") is not None and (kind != "str" or cell.find("v") is None)
            return ""
        if kind in ("s", "str"):
            return shown_text(_in_font(self._strings[int(held)] if kind == "s" else _unescaped(held), font), code)
        if kind == "e" and cell.get("vm"):  # how older programs see a picture in a cell
            self.omissions.add_picture()
            return ""
        if kind == "b":
            held = "TRUE" if held in TRUE else "FALSE"
        elif kind == "d" and held[4:5] == "-":
            days = (datetime.fromisoformat(held).replace(tzinfo=None) - datetime(1899, 12, 30)) / timedelta(1)
            held = held if code == "General" else shown_number(days, code)
        elif kind == "n":
            held = shown_number(float(held), code, self._from_1904)
        return _in_font(held, font)


def _styles(styles: Element) -> list[_Style]:
    codes = BUILT_IN | {
        int(code.attrib["numFmtId"]): code.get("formatCode", "") for code in styles.findall("numFmts/*")
    }
    # Some programs wrap a font in a choice of two.
    fonts = dict(enumerate(_font(next(font.iter("font"), font)) for font in styles.findall("fonts/*")))
    forms = (next(form.iter("xf"), form) for form in styles.findall("cellXfs/*"))
    return [
        _Style(codes.get(int(form.get("numFmtId", 0)), "General"), fonts.get(int(form.get("fontId", 0)), Font()))
        for form in forms
    ]


def _font(font: Element) -> Font:
    height = SCRIPT_HEIGHTS.get(value(font, "vertAlign"), 0)
    return Font(value(font, "name") or value(font, "rFont"), is_on(font.find("strike")), height)


def _text(item: Element) -> _Text:
    plain = _unescaped(item.findtext("t", ""))
    runs = [
        (_unescaped(run.findtext("t", "")), next(map(_font, run.findall("rPr")), None)) for run in item.findall("r")
    ]
    return [(plain, None), *runs] if runs else plain


def _in_font(text: _Text, font: Font) -> str:
    if isinstance(text, str):
        return font.show(text)
    return text_of((own or font).run(part) for part, own in text)


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def _position(name: str) -> tuple[int, int]:
    letters = name.rstrip("0123456789")
    return int(name[len(letters) :] or 1) - 1, _column(letters)


@lru_cache(maxsize=1024)
def _column(letters: str) -> int:
    if not re.fullmatch("[A-Za-z]{1,3}", letters := letters.strip("$")):
        raise ValueError(f"{letters!r} is not a column")
    return sum((ord(letter) - 64) * 26**place for place, letter in enumerate(reversed(letters.upper()))) - 1

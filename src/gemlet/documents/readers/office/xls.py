"""XLS: every sheet, with each value as Excel shows it."""

import io
import struct
from collections.abc import Iterator
from itertools import islice, pairwise, takewhile
from typing import Any

import xlrd

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.office.compound import Compound, number
from gemlet.documents.readers.office.content import ENCRYPTED, Omissions, text_of
from gemlet.documents.readers.office.number_formats import BUILT_IN, shown_number, shown_text
from gemlet.documents.readers.office.sheets import CellBudget, Font, Sheet, cell_name
from gemlet.documents.readers.tables import Block

_PASSWORD, _OBJECT, _TEXT, _MORE, _SHEET = 0x002F, 0x005D, 0x01B6, 0x003C, 0x0085  # kinds of record
_START, _END, _HEADER, _FOOTER = 0x0809, 0x000A, 0x0014, 0x0015
_OBJECTS = {5: "chart", 8: "picture", 11: "form control", 12: "form control"}
_COMMENT = 25  # a kind of object


def read(file: Compound, notes: list[str]) -> list[Passage]:
    stream = file.read("Workbook") or file.read("Book")
    if any(kind == _PASSWORD for kind, _ in islice(_records(stream, 0), 4)):
        raise UnreadableError(ENCRYPTED)
    book = xlrd.open_workbook(
        file_contents=stream, logfile=io.StringIO(), formatting_info=True, on_demand=True, ragged_rows=True
    )
    heights = {1: 1, 2: -1}
    fonts = [Font(font.name, bool(font.struck_out), heights.get(font.escapement, 0)) for font in book.font_list]
    styles = []
    for form in book.xf_list:
        code = book.format_map[form.format_key].format_str or BUILT_IN.get(form.format_key, "General")
        styles.append((code, fonts[form.font_index] if form.font_index < len(fonts) else Font()))
    passages, budget, omissions = [], CellBudget(), Omissions()
    starts = [body for kind, body in _records(stream, 0) if kind == _SHEET]
    if len({number(start, 0, 4) for start in starts}) < len(starts):
        raise ValueError("sheets share their records")
    for start in starts:
        if start[5] == 2:  # a sheet that is one chart
            omissions.add("chart")
    places = [number(start, 0, 4) for start in starts if start[5] == 0]
    for index in range(book.nsheets):
        stored = book.sheet_by_index(index)
        sheet = Sheet(stored.name, budget, bool(stored.visibility))
        for row in range(stored.nrows):
            for column, cell in enumerate(stored.row(row)):
                if cell.value != "":
                    code, font = styles[cell.xf_index]
                    changes = [(at, fonts[own]) for at, own in stored.rich_text_runlist_map.get((row, column), ())]
                    sheet.put(row, column, _shown(cell, code, [(0, font), *changes], bool(book.datemode)))
        sheet.merges = [(top, left, bottom - 1, right - 1) for top, bottom, left, right in stored.merged_cells]
        sheet.hidden_rows = {row for row, about in stored.rowinfo_map.items() if about.hidden}
        sheet.hidden_columns = [(column, column) for column, about in stored.colinfo_map.items() if about.hidden]
        sheet.comments = [(cell_name(*cell), note.text) for cell, note in sorted(stored.cell_note_map.items())]
        omissions.place = f"sheet {sheet.name}"
        sheet.drawings += _floating(_records(stream, places[index]), omissions) if places else ()
        sheet.margins += _margins(_records(stream, places[index])) if places and book.biff_version >= 80 else ()
        passages += sheet.passages()
        book.unload_sheet(index)
    notes += omissions.notes()
    return passages


def _shown(cell: Any, code: str, fonts: list[tuple[int, Font]], from_1904: bool) -> str:
    """Each of `fonts` comes with the character from which it holds."""
    font = fonts[0][1]
    if cell.ctype == xlrd.XL_CELL_TEXT:
        if len(fonts) == 1:
            return shown_text(font.show(cell.value), code)
        parts = pairwise([*fonts, (len(cell.value), font)])
        return shown_text(text_of(own.run(cell.value[start:end]) for (start, own), (end, _) in parts), code)
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return font.show("TRUE" if cell.value else "FALSE")
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return str(xlrd.error_text_from_code.get(cell.value, "#N/A"))
    return font.show(shown_number(cell.value, code, from_1904))


def _records(stream: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    """Of the part that starts at `at`: the workbook's own, or a sheet with the charts in it."""
    depth = 0
    while at + 4 <= len(stream):
        kind, size = struct.unpack_from("<HH", stream, at)
        yield kind, stream[at + 4 : at + 4 + size]
        at += 4 + size
        if not (depth := depth + {_START: 1, _END: -1}.get(kind, 0)):
            return


def _margins(records: Iterator[tuple[int, bytes]]) -> Iterator[str]:
    for kind, body in takewhile(lambda record: record[0] != _END, records):
        if kind in (_HEADER, _FOOTER) and len(body) > 3:
            yield body[3:].decode("utf-16-le" if body[2] & 1 else "latin-1", "replace")


def _floating(records: Iterator[tuple[int, bytes]], omissions: Omissions) -> Iterator[Block]:
    """What lies over a sheet, which the library passes over. The text of shapes is read, and the rest is counted."""
    shape = 0
    for kind, body in records:
        if kind == _OBJECT and (shape := number(body, 4)) in _OBJECTS:
            omissions.add(_OBJECTS[shape])
        elif kind == _TEXT and shape != _COMMENT:
            text = b""
            while len(text) < 2 * number(body, 10) and (more := next(records, (0, b"")))[0] == _MORE:
                is_wide, part = more[1][0] & 1, more[1][1:]
                text += part if is_wide else part.decode("latin-1").encode("utf-16-le")
            yield text.decode("utf-16-le", "replace"), ""

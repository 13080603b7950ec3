"""XLSX: every sheet, a row to a line."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from typing import Any
from zipfile import ZipFile

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.passages import Line, cut, row_text, span

_MOST_CELLS = 10_000_000  # with the empty ones between, which take no room in the file
_UNCALCULATED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_TEXT_RESULT = re.compile(rb't="str"><f[^<]*</f>(?:<v ?/>|<v></v>)</c>')  # calculated, and empty


def read(data: bytes, package: ZipFile, notes: list[str]) -> list[Passage]:
    from openpyxl import load_workbook

    warnings.filterwarnings("ignore", module="openpyxl")  # about features that it would lose on saving
    passages = []
    with closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)) as book:
        for sheet in book.worksheets:

            def locate(first: int, last: int, title: str = sheet.title) -> str:
                return f"sheet {title}, {span('row', first, last)}"

            passages += cut(_lines(sheet), locate)
    sheets = (package.read(name) for name in package.namelist() if name.startswith("xl/worksheets/"))
    if missing := sum(len(_UNCALCULATED.findall(xml)) - len(_TEXT_RESULT.findall(xml)) for xml in sheets):
        notes.append(f"no result is stored for {missing} of its formulas; open it in a spreadsheet and save it")
    return passages


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # the size that a sheet declares is often wrong
    cells = 0
    for number, row in enumerate(sheet.rows, 1):
        if (cells := cells + max(len(row), 1)) > _MOST_CELLS:
            raise UnreadableError(f"has a sheet that spans more than the limit of {_MOST_CELLS:,} cells")
        if row and (text := row_text(map(_shown, row))):
            yield number, text


def _shown(cell: Any) -> str:
    held = cell.value
    if isinstance(held, bool):
        return str(held).upper()
    if isinstance(held, int | float):
        # Spreadsheets keep 15 digits; the rest is the noise of binary fractions.
        percent = "%" in re.sub(r'"[^"]*"|[\\_].', "", cell.number_format or "")
        return f"{held * 100:.15g}%" if percent else str(held) if isinstance(held, int) else f"{held:.15g}"
    if isinstance(held, datetime) and held.time() == time():
        return held.date().isoformat()
    return "" if held is None else str(held)

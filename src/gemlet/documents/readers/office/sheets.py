"""The cells of a spreadsheet of any format, as passages whose locations are ranges of cells."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.readers import MOST_EXPANDED, UnreadableError
from gemlet.documents.readers.lines import struck
from gemlet.documents.readers.office.content import Run, passages_at
from gemlet.documents.readers.passages import cut
from gemlet.documents.readers.symbols import as_drawn
from gemlet.documents.readers.tables import Block, Table, table_lines

_MOST_CELLS = 10_000_000  # with the empty ones between, which take no room in the file


class Font(NamedTuple):
    name: str = ""
    struck: bool = False
    height: int = 0

    def run(self, text: str) -> Run:
        return Run(as_drawn(text, self.name), self.struck, self.height)

    def show(self, text: str) -> str:
        """A whole cell's text."""
        text = as_drawn(text, self.name)
        return struck(text) if self.struck else text


class CellBudget:
    """Limits a workbook's cells and their text, since a small file can use one long text in any number of cells."""

    def __init__(self) -> None:
        self._cells, self._characters = _MOST_CELLS, MOST_EXPANDED

    def take(self, cells: int, characters: int) -> None:
        self._cells -= cells
        self._characters -= characters
        if self._cells < 0:
            raise UnreadableError(f"has sheets that span more than the limit of {_MOST_CELLS:,} cells")
        if self._characters < 0:
            raise UnreadableError(f"has more than the limit of {MOST_EXPANDED >> 20} MiB of text in its cells")


class Sheet:
    """Rows and columns count from 0, and ranges include both their ends."""

    def __init__(self, name: str, budget: CellBudget, hidden: bool = False) -> None:
        self.name, self._budget, self._hidden = name, budget, hidden
        self._rows: dict[int, list[str]] = {}
        self.merges: list[tuple[int, int, int, int]] = []  # top, left, bottom, right
        self.hidden_rows: set[int] = set()
        self.hidden_columns: list[tuple[int, int]] = []
        self.comments: list[tuple[str, str]] = []  # a cell's name, and the text
        self.drawings: list[Block] = []
        self.margins: list[str] = []  # the headers and footers of its printed pages, with Excel's codes

    def put(self, row: int, column: int, text: str) -> None:
        if text and not text.isspace():
            cells = self._rows.setdefault(row, [])
            added = max(column + 1 - len(cells), 0)
            self._budget.take(added, len(text))
            cells += [""] * added
            cells[column] = text

    def passages(self) -> list[Passage]:
        name, hidden = f"sheet {self.name}", " (hidden sheet)" if self._hidden else ""
        comments = [(f"{cell}: {text}", "") for cell, text in self.comments]
        printed = [(text, "") for text in dict.fromkeys(_printed(self.margins))]
        return [
            *self._cells(name, hidden),
            *passages_at(f"{name}, comments{hidden}", comments),
            *passages_at(f"{name}, drawings{hidden}", self.drawings),
            *passages_at(f"{name}, header and footer{hidden}", printed),
        ]

    def _cells(self, name: str, hidden: str) -> list[Passage]:
        filled = sorted(self._rows)
        spans = self._merge(filled)
        starts = [next((at for at, text in enumerate(self._rows[row]) if text), None) for row in filled]
        margin = min((start for start in starts if start is not None), default=0)
        table, numbers = Table([]), []
        for index, row in enumerate(filled):
            if index and row > filled[index - 1] + 1:  # empty rows may part one table from the next
                table.rows.append([])
                numbers.append(index)
            if row in spans:
                table.spans[len(table.rows)] = [(left - margin, right - margin) for left, right in sorted(spans[row])]
            table.rows.append(self._rows[row][margin:])
            numbers.append(index)
        lowest_hidden = min((low for low, high in self.hidden_columns if high >= margin), default=None)

        def locate(first: int, last: int) -> str:
            rows = filled[first : last + 1]
            left = min((start for start in starts[first : last + 1] if start is not None), default=margin)
            right = max(len(self._rows[row]) for row in rows) - 1
            cells = ":".join(dict.fromkeys([cell_name(rows[0], left), cell_name(rows[-1], right)]))
            partly = not self.hidden_rows.isdisjoint(rows) or (lowest_hidden is not None and lowest_hidden <= right)
            return f"{name}, {cells}{hidden or (' (partly hidden)' if partly else '')}"

        return cut((line for line in table_lines(table, numbers) if line.text), locate)

    def _merge(self, filled: list[int]) -> dict[int, list[tuple[int, int]]]:
        """A merged value repeats in each row that holds anything. Returns the columns that are merged in each row."""
        spans: dict[int, list[tuple[int, int]]] = {}
        widest = max(map(len, self._rows.values()), default=0)
        for top, left, bottom, right in self.merges:
            origin = self._rows.get(top, [])
            if left >= len(origin) or not origin[left]:
                continue
            right = min(right, widest - 1)
            for row in _between(filled, top, bottom):
                self._budget.take(right - left + 1, 0)
                self.put(row, left, origin[left])
                self._rows[row][left + 1 : right + 1] = [""] * (right - left)  # they may keep values that are not shown
                if right > left:
                    spans.setdefault(row, []).append((left, right))
        return spans


def cell_name(row: int, column: int) -> str:
    letters = ""
    while column >= 0:
        letters = chr(ord("A") + column % 26) + letters
        column = column // 26 - 1
    return f"{letters}{row + 1}"


def _printed(margins: list[str]) -> Iterator[str]:
    """The left, centre and right parts that were typed. What Excel fills in, such as a date, is left out."""
    for margin in margins:
        for part in re.split("&[LCR]", margin.replace("&&", "\0")):
            part = re.sub(r'&(?:"[^"]*"|K[\dA-Fa-f+-]{6}|\d+|[A-MOQ-Z])', "", part)
            if part := re.sub(r"(?i:page |第 ?)?&P(?: ?页)?(?: ?(?:of|/|，?共) ?&N(?: ?页)?)?|&N", "", part).strip():
                yield part.replace("\0", "&")


def _between(rows: list[int], first: int, last: int) -> Iterator[int]:
    return (rows[index] for index in range(bisect_left(rows, first), bisect_right(rows, last)))

"""A table of any format as a grid, in which every value stands under its heading."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemlet.documents.readers.passages import Line, row_text


class Cell(NamedTuple):
    text: str
    rows: int = 1  # that it spans
    columns: int = 1


@dataclass
class Table:
    rows: list[list[str]]
    header_rows: int | None = None  # None if the file does not say, and they are to be guessed
    caption: str = ""  # to repeat with the header; the reader gives it as a line of its own too


def table_of(rows: Iterable[Iterable[Cell]], header_rows: int | None = None, caption: str = "") -> Table:
    """As in HTML, a row lists only the cells that start in it.

    A cell that spans rows repeats in each. One that spans columns repeats in a header, and elsewhere stands in the
    first of them alone, since a figure that was repeated would be counted twice.
    """
    grid: list[list[str]] = []
    above: dict[int, tuple[str, int]] = {}  # column -> a text that spans rows, and the row after its last
    for number, cells in enumerate(rows):
        row = {column: text for column, (text, end) in above.items() if number < end}
        column = 0
        for cell in cells:
            while column in row:
                column += 1
            for offset in range(cell.columns):
                row[column + offset] = cell.text if not offset or number < (header_rows or 0) else ""
                above[column + offset] = row[column + offset], number + cell.rows
        grid.append([row.get(column, "") for column in range(max(row, default=-1) + 1)])
    return Table(grid, header_rows, caption)


def table_lines(table: Table, numbers: Sequence[int]) -> Iterator[Line]:
    """A line for each row, empty ones too. `numbers` are those of the rows."""
    texts = list(map(row_text, table.rows))
    count = 1 if table.header_rows is None else table.header_rows
    lead = "\n".join(filter(None, [table.caption, *texts[:count]]))
    for index, (number, text) in enumerate(zip(numbers, texts, strict=True)):
        yield Line(number, text, lead if index >= count else "")

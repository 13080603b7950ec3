"""A table of any format as a grid, in which every value stands under its heading."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.headers import HEADER_ROWS, Head, guess_heads
from gemlet.documents.readers.lines import Line, clipped, row_text

MOST_SPAN = 1000  # columns, as in browsers
MOST_REPEATED = 20_000_000  # characters that spans add to a table, with one for each place that they fill
_REPEATED_BYTES = 1000  # of a cell, in the places after its first
_CAPTION_BYTES = 400
_NUMBERED_CAPTION = re.compile(
    r"\W{0,4}(?i:tab(?:le|elle|leau|la)?\.?|exhibit|schedule|附?表|표)\s?[\d一二三四五六七八九十A-Z]"
)


class Cell(NamedTuple):
    text: str
    rows: int = 1  # that it spans
    columns: int = 1
    tables: tuple["Table", ...] = ()  # inside it


@dataclass
class Table:
    rows: list[list[str]]
    header_rows: int | None = None  # None if the file does not say, and they are to be guessed
    caption: str = ""  # to repeat with the header; the reader gives it as a line of its own too
    # The first and last column of each cell that spans several, by row. A guessed header needs them.
    spans: dict[int, list[tuple[int, int]]] = field(default_factory=dict, compare=False)
    nested: list["Table"] = field(default_factory=list)  # to follow it, each under its caption


Block = tuple[str, str] | Table  # a paragraph, with the heading that it is or "", or a table


def table_of(rows: Iterable[Iterable[Cell]], header_rows: int | None = None, caption: str = "") -> Table:
    """As in HTML, a row lists only the cells that start in it.

    A cell that spans rows repeats in each. One that spans columns repeats in a header, and elsewhere stands in the
    first of them alone, since a figure that was repeated would be counted twice. A table inside a cell leaves a mark
    there, which is also its caption.
    """
    table = Table([], header_rows, caption)
    above: dict[int, tuple[str, int, int]] = {}  # first column -> a text that spans rows, its width, the row after it
    added = 0
    for number, cells in enumerate(rows):
        above = {column: held for column, held in above.items() if number < held[2]}
        placed = {column: (text, width) for column, (text, width, _) in above.items()}
        covered = {column: width for column, (_, width) in placed.items()}
        added += sum(len(text) + width for text, width in placed.values())
        column = 0
        for cell in cells:
            while column in covered:
                column += covered[column]
            # In a faulty table, a cell may run into one from above. It stops there, and hides nothing.
            wanted = min(max(cell.columns, 1), MOST_SPAN)
            width = next((step for step in range(1, wanted) if column + step in covered), wanted)
            text = cell.text
            for inner in cell.tables:
                mark = f"[nested table {len(table.nested) + 1}]"
                label = clipped(" ".join(placed[0][0].split()), 80) if 0 in placed else ""
                inner.caption = " ".join(filter(None, (mark, label, inner.caption)))
                table.nested.append(inner)
                text = f"{text} {mark}".lstrip()
            placed[column] = text, width
            if cell.rows > 1:
                above[column] = clipped(text, _REPEATED_BYTES), width, number + cell.rows
            column += width
            added += width - 1
            _check(added)
        _check(added)
        row = [""] * max((column + width for column, (_, width) in placed.items()), default=0)
        for column, (text, width) in placed.items():
            row[column] = text
            if width > 1:
                table.spans.setdefault(number, []).append((column, column + width - 1))
        table.rows.append(row)
    for number in range(min(header_rows or 0, len(table.rows), HEADER_ROWS)):
        table.rows[number] = _spread(table, number)
    return table


def table_lines(table: Table, numbers: Sequence[int], before: str = "") -> Iterator[Line]:
    """A line for each row, empty ones too. `numbers` are those of the rows.

    `before` is the line above the table, which stands in for a missing caption if it looks like one.
    """
    caption = clipped(table.caption, _CAPTION_BYTES) or as_caption(before)
    if table.header_rows is None or table.header_rows > HEADER_ROWS:  # some programs mark every row as a header
        heads = guess_heads(table.rows, table.spans)
    else:
        heads = [Head([], list(range(min(table.header_rows, len(table.rows)))), 0, table.header_rows)]
    headings = {index: row_text(_spread(table, index)) for head in heads for index in head.rows}
    leads = {0: caption}  # from each of these rows on
    for head in heads:
        titles = [clipped(row_text(table.rows[index]), _CAPTION_BYTES) for index in head.titles]
        leads[head.start] = ""
        leads[head.body] = "\n".join(filter(None, [caption, *titles, *(headings[index] for index in head.rows)]))
    lead = ""
    for index, (number, row) in enumerate(zip(numbers, table.rows, strict=True)):
        lead = leads.get(index, lead)
        yield Line(number, headings.get(index) or row_text(row), lead, separator="\t")


def with_nested(table: Table, before: str = "") -> Iterator[Line]:
    """The lines of a table, and then of each table inside it, under its caption. Their numbers mean nothing."""
    waiting = [table]
    while waiting:
        inner = waiting.pop()
        if inner is not table:
            yield Line(0, inner.caption)
        yield from table_lines(inner, range(len(inner.rows)), before)
        waiting += reversed(inner.nested)


def _spread(table: Table, index: int) -> list[str]:
    """A row of a header, with each heading above all of its columns. A title across the whole table stays single."""
    row = list(table.rows[index])
    spans = table.spans.get(index, [])
    if spans != [(0, len(row) - 1)]:
        added = 0
        for first, last in spans:
            heading = clipped(row[first], _REPEATED_BYTES)
            row += [""] * (last + 1 - len(row))
            row[first + 1 : last + 1] = [heading] * (last - first)
            _check(added := added + len(heading) * (last - first))
    return row


def as_caption(line: str) -> str:
    """The line above a table if it looks like its caption, and otherwise ""."""
    line = line.strip()
    is_label = len(line) <= 120 and not line.endswith((".", "。", "!", "?", "|"))
    if "\n" in line or "\t" in line or not (is_label or _NUMBERED_CAPTION.match(line)):
        return ""
    return clipped(line, _CAPTION_BYTES)


def _check(added: int) -> None:
    if added > MOST_REPEATED:
        raise UnreadableError(f"has a table whose merged cells would add over {MOST_REPEATED:,} characters")

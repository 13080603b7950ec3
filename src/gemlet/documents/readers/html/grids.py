"""Makes a table of an HTML table's cells, or plain lines if it only lays out the page."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from gemlet.documents.readers.headers import HEADER_ROWS, is_figure
from gemlet.documents.readers.html.flow import Flow, Item
from gemlet.documents.readers.lines import row_text
from gemlet.documents.readers.tables import Cell, Table, table_of

_FRAME_ROWS = 5  # a page's frame has few rows: a banner, the text and a footer
_PROSE_CHARACTERS = 1000


class Box(NamedTuple):
    """A cell, with what was rendered inside it."""

    flow: Flow
    rows: int
    columns: int
    is_heading: bool


def table_items(rows: list[list[Box]], head_rows: int, caption: str) -> list[Item]:
    """`head_rows` are those of the `thead`."""
    items: list[Item] = [(caption, "")] if caption else []
    if not (head_rows or caption or any(box.is_heading for row in rows for box in row)) and _is_layout(rows):
        for row in rows:
            if len(row) > 1 and all(len(box.flow.items) < 2 and not box.flow.tables() for box in row):
                if line := row_text(box.flow.text() for box in row):
                    items.append((line, ""))
            else:
                items += (item for box in row for item in box.flow.items)
        return items
    for start, end in pairwise([0, *_new_headers(rows, head_rows), len(rows)]):
        part = rows[start:end]
        cells = ([Cell(box.flow.text(), box.rows, box.columns, box.flow.tables()) for box in row] for row in part)
        items.append(table_of(cells, head_rows if head_rows and not start else _header_rows(part), caption))
    return items


def _new_headers(rows: list[list[Box]], head_rows: int) -> Iterator[int]:
    """The rows of `th` among the data, which head what follows them. A row of totals may be of `th` too."""
    spanned_until, after_data = 0, False
    for index, row in enumerate(rows[:-1]):
        is_header = index < head_rows or all(box.is_heading or not box.flow.items for box in row)
        if is_header and after_data and index >= spanned_until:
            texts = [box.flow.text() for box in row if box.flow.items]
            if len(texts) > 1 and not any(map(is_figure, texts)):
                yield index
        after_data = not is_header
        spanned_until = max([spanned_until, *(index + box.rows for box in row)])


def _is_layout(rows: list[list[Box]]) -> bool:
    if all(len(row) < 2 for row in rows) and all(box.rows == 1 for row in rows for box in row):
        return True
    full_rows = sum(sum(bool(box.flow.items) for box in row) > 1 for row in rows)
    for flow in (box.flow for row in rows for box in row):
        has_heading = any(not isinstance(item, Table) and item[1] for item in flow.items)
        is_prose = len(flow.items) > 2 and len(flow.text()) > _PROSE_CHARACTERS
        if full_rows <= _FRAME_ROWS and (is_prose or (has_heading and len(flow.items) > 1)):
            return True
        if full_rows < 2 and (has_heading or flow.tables()):
            return True
    return False


def _header_rows(rows: list[list[Box]]) -> int | None:
    """The rows of `th` at the top. None if they are to be guessed."""
    count = 0
    for row in rows[: HEADER_ROWS + 1]:
        if not row or not all(box.is_heading or not box.flow.items for box in row) or not row[-1].is_heading:
            break
        if len(row) == 1 and any(len(above) > 1 for above in rows[:count]) and row[0].columns > 1:
            break  # the label of the first group of rows
        count += 1
    if any(len(row) > 1 for row in rows[:count]):
        return count
    # Labels beside their values, perhaps under a title, have no header.
    pairs = [row for row in rows[count:] if len(row) > 1]
    return count if pairs and all(len(row) == 2 and row[0].is_heading for row in pairs) else None

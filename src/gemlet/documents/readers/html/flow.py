"""Gathers runs of text into lines, and cells into a table, or into plain lines if the table only lays out the page."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from gemlet.documents.readers.headers import HEADER_ROWS, is_figure
from gemlet.documents.readers.lines import joined_runs, row_text
from gemlet.documents.readers.tables import Block, Cell, Table, table_of

_SPACES = re.compile(r"\s+")

_FRAME_ROWS = 5  # a page's frame has few rows: a banner, the text and a footer
_PROSE_CHARACTERS = 1000


class Flow:
    def __init__(self) -> None:
        self.items: list[Block] = []
        self.marker = ""  # a list's number, which waits for its item's first text
        self.headings = 0  # that are open
        self.is_raised = False  # the last run, so that a superscript in several pieces is marked once
        self._runs: list[tuple[str, bool]] = []
        self._preformatted = False

    @property
    def last(self) -> str:
        """The character that the next would follow."""
        return self._runs[-1][0][-1] if self._runs else ""

    def add(self, text: str, *, struck: bool = False, preformatted: bool = False) -> None:
        if not preformatted:
            text = _SPACES.sub(" ", text)
            text = text.lstrip() if self.last in " \n" else text
        if text:
            self._preformatted |= preformatted
            self.is_raised = False
            self._runs.append((text, struck))

    def end_line(self) -> None:
        if not self._runs:
            return
        text = joined_runs(self._runs).rstrip()
        if text := text.lstrip("\n") if self._preformatted else text.lstrip():
            text, self.marker = self.marker + text, ""
            self.items.append((text, text if self.headings else ""))
        self._runs, self._preformatted = [], False

    def text(self) -> str:
        """All its lines as one, without its tables."""
        self.end_line()
        return " ".join(item[0] for item in self.items if not isinstance(item, Table))

    def tables(self) -> tuple[Table, ...]:
        return tuple(item for item in self.items if isinstance(item, Table))


class RenderedCell(NamedTuple):
    """A cell, with what was rendered inside it."""

    flow: Flow
    rows: int
    columns: int
    is_heading: bool


def table_items(rows: list[list[RenderedCell]], head_rows: int, caption: str) -> list[Block]:
    """`head_rows` are those of the `thead`."""
    items: list[Block] = [(caption, "")] if caption else []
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


def _new_headers(rows: list[list[RenderedCell]], head_rows: int) -> Iterator[int]:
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


def _is_layout(rows: list[list[RenderedCell]]) -> bool:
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


def _header_rows(rows: list[list[RenderedCell]]) -> int | None:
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

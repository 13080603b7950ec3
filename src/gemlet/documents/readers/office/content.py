"""What the readers of this package build on: runs of text, blocks, grids, and a count of what was not read."""

from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.readers import Unread
from gemlet.documents.readers.lines import Line, joined_runs, raised
from gemlet.documents.readers.passages import cut
from gemlet.documents.readers.symbols import join_surrogates
from gemlet.documents.readers.tables import Block, Cell, Table, table_of, with_nested

ENCRYPTED = "is encrypted; save it with no password"
OBJECT = "[embedded object]"  # which may be an equation, so its place in a sentence is shown
_ICON = 54  # points; a picture that is smaller both ways is taken to hold no text
_RULE = 5  # points; a thinner picture holds no text either
_SLACK = 120  # twentieths of a point by which the edges of one column may differ
_PLACES = 10  # that a note names; it counts the rest
SCRIPT_HEIGHTS = {"superscript": 1, "subscript": -1}
NOTE = 2  # the height of a note's mark, which is written with its ^

_DEEPEST = 32  # tables that are nested further count as being at this depth
USUAL_WIDTH = 1440  # twentieths of a point, for a cell whose width is not given


class Run(NamedTuple):
    text: str
    struck: bool = False
    height: int = 0  # 1 for a superscript, -1 for a subscript, or `NOTE`


class StoredCell(NamedTuple):
    """A cell as word processors store it: one that spans rows has a place in each."""

    text: str
    tables: tuple[Table, ...]
    left: int
    right: int
    continues: bool = False  # the cell above it


class Omissions:
    """Counts what a file shows and its passages lack."""

    def __init__(self) -> None:
        self.place = ""  # where the reader is now, such as "slide 3"
        self.uncalculated = 0  # formulas with no stored result
        self._counts: dict[str, Counter[str]] = {}

    def add(self, noun: str) -> None:
        self._counts.setdefault(noun, Counter())[self.place] += 1

    def add_picture(self, width: float = 0, height: float = 0) -> None:
        """Sizes are in points, and 0 if they are not known."""
        if not width or not height or (max(width, height) >= _ICON and min(width, height) >= _RULE):
            self.add("picture")

    def notes(self) -> list[Unread]:
        notes = []
        if self.uncalculated:
            advice = "open it in a spreadsheet and save it"
            notes.append(Unread(f"no result is stored for {self.uncalculated} of its formulas; {advice}"))
        for noun, counts in self._counts.items():
            places = list(filter(None, counts))
            if len(places) > _PLACES:
                places[_PLACES:] = [f"{len(places) - _PLACES} more"]
            what = f"1 {noun} was" if counts.total() == 1 else f"{counts.total()} {noun}s were"
            notes.append(Unread(f"{what} not read" + (f" ({'; '.join(places)})" if places else "")))
        return notes


def moved_height(half_points: float) -> int:
    """A `Run.height` for text that is moved off its line. Converters move text a little to line it up."""
    return (half_points >= 5) - (half_points <= -4)


def text_of(runs: Iterable[Run]) -> str:
    groups = groupby((run for run in runs if run.text), lambda run: run[1:])
    joined = [Run("".join(run.text for run in group), *look) for look, group in groups]
    parts: list[tuple[str, bool]] = []
    for at, (text, struck, height) in enumerate(joined):
        before = parts[-1][0] if parts else ""
        follows_mark = at and joined[at - 1].height == NOTE and (text[0].isdecimal() or (at == 1 and text[0].strip()))
        if follows_mark or (height == 1 and before[-1:].isdecimal() and _is_fraction(joined[at : at + 3])):
            text = f" {text}"
        elif height == 1:
            text = raised(before, text)
        elif height < 0 and before[-1:].isdecimal() and text[0].isdecimal():
            text = f"_{text}"
        parts.append((text, bool(struck)))
    return joined_runs(parts)


def _is_fraction(runs: list[Run]) -> bool:
    """A raised figure, a stroke and a lowered figure."""
    return [run.height for run in runs] == [1, 0, -1] and runs[1].text in "/⁄" and runs[0].text.isdecimal()


def cell_content(blocks: list[Block]) -> tuple[str, tuple[Table, ...]]:
    text = " ".join(block[0] for block in blocks if not isinstance(block, Table))
    return text, tuple(block for block in blocks if isinstance(block, Table))


def is_frame(rows: Sequence[Sized]) -> bool:
    """A table of one cell only draws a box round its paragraphs, which may be the whole document."""
    return len(rows) == 1 and len(rows[0]) == 1


def in_columns(rows: list[list[StoredCell]], slack: int = _SLACK) -> list[list[StoredCell]]:
    """Turns the edges of cells from lengths into numbers of columns. Edges that nearly line up are one."""
    starts: dict[int, int] = {}  # an edge -> the nearest start of a cell that ends there and holds anything
    edges = set()
    for place in (place for row in rows for place in row):
        edges |= {place.left, place.right}
        if (place.text or place.tables) and place.left < place.right:
            starts[place.right] = max(starts.get(place.right, place.left), place.left)
    columns: dict[int, int] = {}
    first, column = min(edges, default=0), 0
    for edge in sorted(edges):
        if edge - first > slack or starts.get(edge, first - 1) >= first:
            first, column = edge, column + 1
        columns[edge] = column
    # Rows with as many cells as each other, from the same margin, are in step however their edges were dragged.
    in_step = len({(len(row), columns[row[0].left], columns[row[-1].right]) for row in rows if row}) == 1
    in_step = in_step and all(_overlap(upper, lower) for upper, lower in pairwise(rows))
    for row in rows:
        for at, (text, tables, left, right, continues) in enumerate(row):
            left, right = (at, at + 1) if in_step else (columns[left], columns[right])
            row[at] = StoredCell(text, tables, left, right, continues)
    return rows


def _overlap(upper: list[StoredCell], lower: list[StoredCell]) -> bool:
    """Whether each cell shares most of its width with the one below it."""
    return all(
        3 * (min(a.right, b.right) - max(a.left, b.left)) > 2 * (max(a.right, b.right) - min(a.left, b.left))
        for a, b in zip(upper, lower, strict=False)
    )


def grid(rows: list[list[StoredCell]], header_rows: int = 0) -> Table:
    """`header_rows` is 0 if the file marks none."""
    table: list[list[Cell]] = []
    above: dict[int, tuple[list[Cell], int]] = {}  # a column -> the row and index of the cell that ends there so far
    for row in rows:
        cells: list[Cell] = []
        here, column = {}, 0
        for place in row:
            if place.left > column:
                cells.append(Cell("", 1, place.left - column))
                column = place.left
            if place.continues and place.left == column and column in above:
                origin, index = here[column] = above[column]
                origin[index] = origin[index]._replace(rows=origin[index].rows + 1)
                column += origin[index].columns
            elif place.right > column or place.text or place.tables:
                here[column] = cells, len(cells)
                cells.append(Cell(place.text, 1, max(place.right - column, 1), place.tables))
                column += cells[-1].columns
        table.append(cells)
        above = here
    return table_of(table, header_rows or None)


def passages_at(location: str, blocks: Iterable[Block], page: int | None = None) -> list[Passage]:
    """For a part that is small enough to need only one location, such as a slide or a footer."""
    lines: list[Line] = []
    for block in blocks:
        if isinstance(block, Table):
            before = lines[-1].text if lines and not lines[-1].separator else ""
            lines += [line for line in with_nested(block, before) if line.text]
        else:
            lines.append(Line(0, block[0]))
    return cut(lines, lambda first, last: location, page)


def without_repeats(blocks: Iterable[Block]) -> list[Block]:
    """Sections often have the same header."""
    return list({repr(block): block for block in blocks}.values())


def slide_passages(
    number: int, hidden: bool, body: list[Block], notes: list[Block], comments: list[Block]
) -> list[Passage]:
    slide = f"slide {number} (hidden)" if hidden else f"slide {number}"
    parts = {slide: body, f"{slide}, notes": notes, f"{slide}, comments": comments}
    return [passage for location, blocks in parts.items() for passage in passages_at(location, blocks, number)]


@dataclass
class RowFormat:
    """What the end of a row says about it. Cells count from 0."""

    edges: list[int] = field(default_factory=lambda: [0])  # in twentieths of a point
    joined_left: set[int] = field(default_factory=set)
    joined_above: set[int] = field(default_factory=set)
    is_header: bool = False


@dataclass
class _OpenTable:
    rows: list[list[StoredCell]] = field(default_factory=list)
    cells: list[list[Block]] = field(default_factory=lambda: [[]])  # of this row; the last is still being filled
    header_rows: int = 0
    first: list[Block] = field(default_factory=list)  # the content of the latest row's first cell


class BlockBuilder:
    """Builds blocks for DOC and RTF, which store no tables, only marks where cells and rows end.

    Each paragraph has a depth: 0 outside tables, 1 in a table, and so on.
    """

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._open: list[_OpenTable] = []

    def add(self, depth: int, text: str, is_heading: bool = False) -> None:
        self._reach(depth)
        if text := join_surrogates(text).strip():
            self._target().append((text, text if is_heading else ""))

    def end_cell(self, depth: int) -> None:
        self._reach(max(depth, 1))
        self._open[-1].cells.append([])

    def end_row(self, depth: int, row: RowFormat) -> None:
        self._reach(max(depth, 1))
        table, right = self._open[-1], row.edges[0]
        places: list[StoredCell] = []
        for index, blocks in enumerate(table.cells if table.cells[-1] else table.cells[:-1]):
            left, right = right, row.edges[index + 1] if index + 1 < len(row.edges) else right + USUAL_WIDTH
            if places and index in row.joined_left and not blocks:
                places[-1] = places[-1]._replace(right=right)
            else:
                places.append(StoredCell(*cell_content(blocks), left, right, index in row.joined_above))
        table.header_rows += row.is_header and table.header_rows == len(table.rows)
        table.rows.append(places)
        table.first, table.cells = table.cells[0], [[]]

    def finished(self) -> list[Block]:
        self._reach(0)
        return self._blocks

    def _target(self) -> list[Block]:
        return self._open[-1].cells[-1] if self._open else self._blocks

    def _reach(self, depth: int) -> None:
        depth = min(max(depth, 0), _DEEPEST)
        while len(self._open) > depth:
            table = self._open.pop()
            if is_frame(table.rows):
                self._target().extend(table.first)
            elif table.rows:
                self._target().append(grid(in_columns(table.rows), table.header_rows))
            self._target().extend(block for cell in table.cells for block in cell)  # of a row that never ended
        self._open += [_OpenTable() for _ in range(depth - len(self._open))]

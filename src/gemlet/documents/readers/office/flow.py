"""DOC and RTF store no tables, only paragraphs with a depth, and marks where cells and rows end."""

from dataclasses import dataclass, field

from gemlet.documents.readers.office.content import Block, Place, cell_content, grid, in_columns, is_frame

_DEEPEST = 32  # tables that are nested further count as being at this depth
_USUAL_WIDTH = 1440  # of a cell whose row does not describe it


@dataclass
class Row:
    """What the end of a row says about it. Cells count from 0."""

    edges: list[int] = field(default_factory=lambda: [0])  # in twentieths of a point
    joined_left: set[int] = field(default_factory=set)
    joined_above: set[int] = field(default_factory=set)
    is_header: bool = False


@dataclass
class _OpenTable:
    rows: list[list[Place]] = field(default_factory=list)
    cells: list[list[Block]] = field(default_factory=lambda: [[]])  # of this row; the last is still being filled
    header_rows: int = 0
    first: list[Block] = field(default_factory=list)  # the content of the latest row's first cell


class Flow:
    """A depth is 0 outside tables, 1 in a table, and so on."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._open: list[_OpenTable] = []

    def add(self, depth: int, text: str, is_heading: bool = False) -> None:
        self._reach(depth)
        # Both formats count in UTF-16, so the halves of a character may have come in different runs.
        if text := text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").strip():
            self._target().append((text, text if is_heading else ""))

    def end_cell(self, depth: int) -> None:
        self._reach(max(depth, 1))
        self._open[-1].cells.append([])

    def end_row(self, depth: int, row: Row) -> None:
        self._reach(max(depth, 1))
        table, right = self._open[-1], row.edges[0]
        places: list[Place] = []
        for index, blocks in enumerate(table.cells if table.cells[-1] else table.cells[:-1]):
            left, right = right, row.edges[index + 1] if index + 1 < len(row.edges) else right + _USUAL_WIDTH
            if places and index in row.joined_left and not blocks:
                places[-1] = places[-1]._replace(right=right)
            else:
                places.append(Place(*cell_content(blocks), left, right, index in row.joined_above))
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

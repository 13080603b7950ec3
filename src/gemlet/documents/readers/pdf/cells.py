"""Puts a table's row on one line when its cells wrap.

Programs store a table cell by cell, so a wrapped cell is a run of pieces one under another, and the next cell starts
to its right. Where the order of storage does not show that, lines are left as they lie.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from math import inf

from gemlet.documents.folding import UNSPACED
from gemlet.documents.readers.pdf.pieces import Piece, Row

Cell = list[Piece]  # its lines

_NO_SPACE = re.compile(rf"[-\x02{UNSPACED}，。、；：）]\n(?=[{UNSPACED}（])|\w[-\x02]\n")


def unwrap(lines: list[Row]) -> list[Row]:
    """`lines` are in reading order, which is kept: a row is joined only if no other text lies among its lines."""
    line_of = {piece.order: number for number, line in enumerate(lines) for piece in line}
    rows = list(_stored_rows(sorted((piece for line in lines for piece in line), key=lambda piece: piece.order)))
    joined = list(lines)
    for before, row, after in zip([[], *rows], rows, [*rows[1:], []], strict=False):
        # One row alone could as well be columns of prose, or a table that is stored column by column.
        if not (len(before) > 1 or len(after) > 1) or not _is_wrapped(row):
            continue
        numbers = [line_of[piece.order] for cell in row for piece in cell]
        first, end = min(numbers), max(numbers) + 1
        if sum(map(len, lines[first:end])) == len(numbers):
            joined[first:end] = [list(map(_joined, row)), *[[]] * (end - first - 1)]
    return [line for line in joined if line]


def _stored_rows(pieces: list[Piece]) -> Iterator[list[Cell]]:
    row: list[Cell] = []
    for piece in pieces:
        last = row[-1][-1] if row else None
        if last and _is_under(last, piece) and (len(row) == 1 or piece.left > _right(row[-2])):
            row[-1].append(piece)
        elif last and piece.left > last.right and piece.top < last.bottom:
            row.append([piece])
        else:
            yield from _without_lead(row)
            row = [[piece]]
    yield from _without_lead(row)


def _without_lead(row: list[Cell]) -> Iterator[list[Cell]]:
    """A heading or a paragraph right above the first cell is not part of it."""
    if len(row) < 2:
        yield row
        return
    first, others = row[0], [piece for cell in row[1:] for piece in cell]
    # A cell that is centred on its neighbours reaches as far above them as below.
    top = min(piece.top for piece in others) - max(0, first[-1].bottom - max(piece.bottom for piece in others))
    edge, start = min(piece.left for piece in others), len(first) - 1
    while start and (above := first[start - 1]).right < edge:
        if above.top + above.height / 2 < top and not first[start].text[0].islower():
            break
        start -= 1
    if start:
        yield [first[:start]]
    yield [first[start:], *row[1:]]


def _is_under(above: Piece, below: Piece) -> bool:
    near = -0.5 * below.height < below.top - above.bottom < 0.8 * below.height
    return near and below.left < above.right and above.left < below.right


def _is_wrapped(row: list[Cell]) -> bool:
    if len(row) < 2 or any(_right(left) >= min(piece.left for piece in right) for left, right in pairwise(row)):
        return False
    # Figures one under another belong to different rows, and so do columns of equal length with no word carried over.
    if any(sum(not any(map(str.isalpha, piece.text)) for piece in cell) > 1 for cell in row):
        return False
    return len(set(map(len, row))) > 1 or any(piece.text[0].islower() for cell in row for piece in cell[1:])


def _right(cell: Cell) -> float:
    return max(piece.right for piece in cell)


def _joined(cell: Cell) -> Piece:
    text = _NO_SPACE.sub(lambda found: found[0][:-1], "\n".join(piece.text for piece in cell))
    # With no width, so that a tab follows it however narrow the gap.
    return replace(cell[0], text=text.replace("\n", " "), right=-inf)

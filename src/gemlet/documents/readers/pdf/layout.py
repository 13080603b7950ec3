"""Reading order for the words of a page: rows from top to bottom, but columns of prose one after another.

A PDF says only where words lie. A table's cells must be read across, whatever order they are stored in, and prose
in columns must not be. The two are told apart by the length of their lines and the order in which they are stored.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby, pairwise

from gemlet.documents.readers.pdf.cells import unwrap
from gemlet.documents.readers.pdf.pieces import CELL_GAP, Grid, Piece, Row, Rule, TextLine, join, level


def arrange(words: Iterable[Piece], rules: Sequence[Rule] = ()) -> list[TextLine | Grid]:
    """In reading order."""
    return [TextLine(_line(row), row) for row in unwrap(_untangle(_rows(join(words, " "))))]


def _rows(pieces: Iterable[Piece]) -> list[Row]:
    rows: list[Row] = []
    anchor = None  # a short piece replaces a very tall one, which would draw two lines together
    for piece in sorted(pieces, key=lambda piece: piece.top + piece.bottom):
        if anchor and level(anchor, piece):
            rows[-1].append(piece)
            anchor = piece if piece.height < 0.5 * anchor.height else anchor
        else:
            rows.append([anchor := piece])
    return [sorted(row, key=lambda piece: piece.left) for row in rows]


def _line(row: Row) -> str:
    parts = [row[0].text]
    for before, piece in pairwise(row):
        parts += "\t" if piece.left - before.right > CELL_GAP * piece.height else " ", piece.text
    return "".join(parts)


def _is_prose(piece: Piece) -> bool:
    return piece.right - piece.left > 7 * piece.height and sum(map(str.isalpha, piece.text)) > 0.5 * len(piece.text)


def _untangle(rows: list[Row]) -> list[Row]:
    """Finds a gutter and the rows along it, and reads its two sides apart if they are columns."""
    starts = Counter(round(piece.left) for row in rows for piece in row if _is_prose(piece))
    for gutter in sorted(start - 1.5 for start, count in starts.most_common(6) if count > 1):
        bands = [(crossed, list(band)) for crossed, band in groupby(rows, partial(_crosses, gutter))]
        sides = [None if crossed else _columns(band, gutter) for crossed, band in bands]
        if any(sides):
            blocks = [block for (_, band), side in zip(bands, sides, strict=True) for block in side or [band]]
            return [row for block in blocks for row in _untangle(block)]
    return rows


def _crosses(gutter: float, row: Row) -> bool:
    return any(piece.left < gutter < piece.right for piece in row)


def _columns(band: list[Row], gutter: float) -> list[list[Row]] | None:
    stored = sorted((piece for row in band for piece in row), key=lambda piece: piece.order)
    sides = [_rows(piece for piece in stored if (piece.left > gutter) == right) for right in (False, True)]
    for side in sides:
        pieces = [piece for row in side for piece in row]
        if len(side) < 3 or sum(map(_is_prose, pieces)) < 0.6 * len(pieces):
            return None
    runs = [list(run) for _, run in groupby(stored, lambda piece: piece.left > gutter)]
    if len(runs) <= 2 or len(runs) > 1.5 * min(map(len, sides)):
        # Stored side by side, or line by line across the page: either may still be a table with long cells.
        paired = sum(len({piece.left > gutter for piece in row}) == 2 for row in band) == len(band)
        return sides if all(map(_runs_on, sides)) or (len(runs) <= 2 and not paired) else None
    return [_rows(run) for run in runs]  # whole paragraphs or wrapped cells, in their author's order


def _runs_on(side: list[Row]) -> bool:
    """Whether lines tend to continue the one above: in lower case or, in a script with no case, after a full line."""
    edge = max(row[0].right for row in side)
    carried = 0
    for (above, *_), (below, *_) in pairwise(side):
        first = below.text[0]
        full = edge - above.right < 1.5 * above.height and not above.text.endswith(("。", "；"))
        carried += first.islower() or (first.isalpha() and not first.isupper() and full)
    return carried >= 0.4 * (len(side) - 1)

"""Text with its place on a page."""

from collections.abc import Iterable
from dataclasses import dataclass
from string import digits
from typing import NamedTuple

from gemlet.documents.readers.marks import raised
from gemlet.documents.readers.tables import Table

CELL_GAP = 0.8  # in line heights: a wider gap is more than a space


@dataclass(slots=True)
class Piece:
    """Upright text on one line. `top` is less than `bottom`."""

    text: str
    left: float
    top: float
    right: float
    bottom: float
    order: int  # in which it is stored

    @property
    def height(self) -> float:
        return self.bottom - self.top


Row = list[Piece]


class Rule(NamedTuple):
    """A drawn line or the edge of a drawn box, across or down, in the coordinates of the pieces."""

    left: float
    top: float
    right: float
    bottom: float
    faint: bool = False  # white, or only the edge of a shaded area: it can part cells, but strikes nothing out


class TextLine(NamedTuple):
    text: str
    pieces: list[Piece]  # that it was made of


class Grid(NamedTuple):
    """A table on one page."""

    table: Table
    pieces: list[list[Piece]]  # of each row
    columns: list[tuple[float, float]]  # the left and right of each


def level(one: Piece, other: Piece) -> bool:
    return min(one.bottom, other.bottom) - max(one.top, other.top) > 0.5 * min(one.height, other.height)


def join(words: Iterable[Piece], space: str) -> list[Piece]:
    """Merges each piece into the one stored before it, if it lies right after it."""
    phrases: list[Piece] = []
    for word in words:
        last = phrases[-1] if phrases else None
        if last and -word.height < word.left - last.right < CELL_GAP * word.height and level(last, word):
            last.text += ("^" if is_raised(last, word) else space) + word.text
            last.right = max(last.right, word.right)
        else:
            phrases.append(word)
    return phrases


def is_raised(last: Piece, word: Piece) -> bool:
    """Whether `word` is an exponent or a footnote's mark that would pass for more digits of a number."""
    # Only the first raised digit is marked.
    return (
        is_above(last, word)
        and raised(last.text, word.text) != word.text
        and not last.text.rstrip(digits).endswith("^")
    )


def is_above(last: Piece, word: Piece) -> bool:
    """Whether `word` is set small and high on the line of `last`."""
    return word.height < 0.88 * last.height and 0.2 * last.height < last.bottom - word.bottom < 0.9 * last.height

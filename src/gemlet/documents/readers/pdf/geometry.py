"""Text and rectangles with their places on a page. Until they are turned, x is the page's and y is minus the page's."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from string import digits
from typing import Generic, NamedTuple, Protocol, TypeVar

from gemlet.documents.readers.lines import raised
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
    order: int  # its position in the order in which the page stores its text

    @property
    def height(self) -> float:
        return self.bottom - self.top


class Rule(NamedTuple):
    """A drawn line or the edge of a drawn box, across or down, in the coordinates of the pieces."""

    left: float
    top: float
    right: float
    bottom: float
    faint: bool = False  # white, or only the edge of a shaded area: it can part cells, but strikes nothing out


Area = Rule  # any rectangle


class TextLine(NamedTuple):
    text: str
    pieces: list[Piece]  # the words that it was made of


class Grid(NamedTuple):
    """A table on one page."""

    table: Table
    pieces: list[list[Piece]]  # of each row
    columns: list[tuple[float, float]]  # the left and right of each


def level(one: Piece, other: Piece) -> bool:
    return min(one.bottom, other.bottom) - max(one.top, other.top) > 0.5 * min(one.height, other.height)


def split_cells(words: Iterable[Piece]) -> list[list[Piece]]:
    """Splits the words of a line, given from left to right, at gaps that are wider than a space."""
    cells: list[list[Piece]] = []
    for word in words:
        if not cells or word.left - cells[-1][-1].right > CELL_GAP * word.height:
            cells.append([])
        cells[-1].append(word)
    return cells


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


class Placed(Protocol):
    @property
    def left(self) -> float: ...
    @property
    def top(self) -> float: ...
    @property
    def right(self) -> float: ...
    @property
    def bottom(self) -> float: ...


Item = TypeVar("Item", bound=Placed)


def around(items: Iterable[Placed]) -> Area:
    left = top = inf
    right = bottom = -inf
    for item in items:  # twice as fast as `min` and `max`, and every word passes through here
        left = item.left if item.left < left else left
        top = item.top if item.top < top else top
        right = item.right if item.right > right else right
        bottom = item.bottom if item.bottom > bottom else bottom
    return Area(left, top, right, bottom)


def shared(one: Placed, other: Placed) -> Area | None:
    left, right = max(one.left, other.left), min(one.right, other.right)
    top, bottom = max(one.top, other.top), min(one.bottom, other.bottom)
    return Area(left, top, right, bottom) if left <= right and top <= bottom else None


def grown(item: Placed, across: float, down: float) -> Area:
    return Area(item.left - across, item.top - down, item.right + across, item.bottom + down)


def turned(rules: Iterable[Rule], turns: int) -> list[Rule]:
    """For text that runs so many quarter turns clockwise from upright."""
    for _ in range(turns):
        rules = [Rule(rule.top, -rule.right, rule.bottom, -rule.left, rule.faint) for rule in rules]
    return list(rules)


def extent(item: Placed) -> float:
    return (item.right - item.left) * (item.bottom - item.top)


def middle(item: Placed) -> float:
    return (item.top + item.bottom) / 2


def centre(item: Placed) -> float:
    return (item.left + item.right) / 2


def clusters(items: Iterable[Item], across: float, down: float) -> list[list[Item]]:
    """Parts the items into bands at gaps wider than `down`, and each band at gaps wider than `across`."""
    bands = _parted(items, attrgetter("top", "bottom"), down)
    return [group for band in bands for group in _parted(band, attrgetter("left", "right"), across)]


def _parted(items: Iterable[Item], span: Callable[[Item], tuple[float, float]], gap: float) -> list[list[Item]]:
    groups: list[list[Item]] = []
    edge = -inf
    for item in sorted(items, key=span):
        start, end = span(item)
        if start > edge + gap:
            groups.append([])
        groups[-1].append(item)
        edge = max(edge, end)
    return groups


class Finder(Generic[Item]):
    """Finds the items in an area without looking at those on other lines."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items = sorted(items, key=middle)
        self._middles = list(map(middle, self._items))

    def within(self, area: Placed) -> Iterator[Item]:
        """Those whose middle is level with the area, and which reach into it."""
        level = self._items[bisect_left(self._middles, area.top) : bisect_right(self._middles, area.bottom)]
        return (item for item in level if item.left < area.right and area.left < item.right)

"""Rectangles on a page. As in `drawing`, x is the page's and y is minus the page's, until they are turned."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from math import inf
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from gemlet.documents.readers.pdf.pieces import Rule

Area = Rule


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

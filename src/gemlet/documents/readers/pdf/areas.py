"""Rectangles on a page. As in `drawing`, x is the page's and y is minus the page's, until they are turned."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from gemlet.documents.readers.pdf.pieces import Rule

Area = Rule
_SIDES = attrgetter("left", "top", "right", "bottom")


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
    lefts, tops, rights, bottoms = zip(*map(_SIDES, items), strict=True)
    return Area(min(lefts), min(tops), max(rights), max(bottoms))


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
    bands: list[list[Item]] = []
    edge = float("-inf")
    for item in sorted(items, key=lambda item: item.top):
        if item.top > edge + down:
            bands.append([])
        bands[-1].append(item)
        edge = max(edge, item.bottom)
    groups: list[list[Item]] = []
    for band in bands:
        edge = float("-inf")
        for item in sorted(band, key=lambda item: item.left):
            if item.left > edge + across:
                groups.append([])
            groups[-1].append(item)
            edge = max(edge, item.right)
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

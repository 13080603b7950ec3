"""The prefix store: resume points in memory, and for long prompts on disk too."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Protocol
from weakref import WeakSet

import numpy as np

from gemlet.engine.disk import DiskStore
from gemlet.engine.pages import Page
from gemlet.engine.points import Match, Point, Search

_MOST_POINTS = 1024  # every search looks at each

OFF_DISK = "off disk:"  # points in a scope that starts so are never written


class Backlog(Protocol):
    """Points that a running sequence holds until it has time to write them."""

    def write_now(self) -> bool:
        """Write them and let go of them. Returns whether there were any."""


class PrefixStore:
    def __init__(self, budget: int, disk: DiskStore | None = None) -> None:
        self._budget, self._disk = budget, disk
        self._points: dict[Point, None] = {}  # the least recently used first
        self._holders: Counter[Page] = Counter()  # points share pages, and each counts once
        self.backlogs: WeakSet[Backlog] = WeakSet()
        self.bytes = 0

    def shrink(self, budget: int) -> None:
        """Takes effect when the next point is added."""
        self._budget = min(self._budget, budget)

    def give_way(self) -> bool:
        """Let go of some pages, for a running sequence that needs their memory. False if none are left."""
        if self._points:
            self._remove(next(iter(self._points)))
            return True
        return any(backlog.write_now() for backlog in list(self.backlogs))

    def match(self, search: Search, best: Match) -> Match:
        """Whatever improves on `best`."""
        given = best.point
        for point in reversed(self._points):
            best = best.consider(point, search)
        if self._disk:
            best = self._disk.match(search, best)
        if best.point and best.point is not given:
            self.add(best.point)
        return best

    def add(self, point: Point) -> None:
        pages = list(chain(*point.pages))
        if point.keys.nbytes + sum(page.size for page in pages) > self._budget:
            return
        self._remove_same(point)
        self._points[point] = None
        self._holders.update(pages)
        self.bytes += point.keys.nbytes + sum(page.size for page in pages if self._holders[page] == 1)
        while self.bytes > self._budget or len(self._points) > _MOST_POINTS:
            self._remove(next(iter(self._points)))

    def persist(self, points: Iterable[Point]) -> None:
        if self._disk:
            for point in points:
                if not point.scope.startswith(OFF_DISK):
                    self._disk.save(point)

    def forget(self, points: Iterable[Point]) -> None:
        for point in points:
            self._remove_same(point)
            if self._disk:
                self._disk.forget(point)

    def _remove_same(self, point: Point) -> None:
        for other in [other for other in self._points if _same_prefix(point, other)]:
            self._remove(other)

    def _remove(self, point: Point) -> None:
        del self._points[point]
        self.bytes -= point.keys.nbytes
        for page in chain(*point.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self.bytes -= page.size


def _same_prefix(a: Point, b: Point) -> bool:
    return len(a.keys) == len(b.keys) and a.scope == b.scope and np.array_equal(a.keys, b.keys)

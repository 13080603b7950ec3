"""The prefix store: snapshots in memory, and for long prompts on disk too."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Protocol
from weakref import WeakSet

import numpy as np

from gemlet.engine.cache.disk import DiskStore
from gemlet.engine.cache.pages import Page
from gemlet.engine.cache.snapshots import Match, Prefix, Snapshot

_MOST_SNAPSHOTS = 1024  # every search looks at each


class Backlog(Protocol):
    """Snapshots that a running sequence holds until it has time to write them."""

    def write_now(self) -> bool:
        """Write them and let go of them. Returns whether there were any."""


class PrefixStore:
    def __init__(self, budget: int, disk: DiskStore | None = None) -> None:
        self._budget, self._disk = budget, disk
        self._snapshots: dict[Snapshot, None] = {}  # the least recently used first
        self._holders: Counter[Page] = Counter()  # snapshots share pages, and each counts once
        self.backlogs: WeakSet[Backlog] = WeakSet()
        self.bytes = 0

    @property
    def page_bytes(self) -> int:
        """Safe to read from any thread, since the pages are copied in one step."""
        return sum(page.size for page in list(self._holders))

    def shrink(self, budget: int) -> None:
        """Takes effect when the next snapshot is added."""
        self._budget = min(self._budget, budget)

    def give_way(self) -> bool:
        """Let go of some pages, for a running sequence that needs their memory. False if none are left."""
        if self._snapshots:
            self._remove(next(iter(self._snapshots)))
            return True
        return any(backlog.write_now() for backlog in list(self.backlogs))

    def match(self, prefix: Prefix, best: Match) -> Match:
        """Whatever improves on `best`."""
        given = best.snapshot
        for snapshot in reversed(self._snapshots):
            best = best.consider(snapshot, prefix)
        if self._disk and prefix.scope.on_disk:
            best = self._disk.match(prefix, best)
        if best.snapshot and best.snapshot is not given:
            self.add(best.snapshot)
        return best

    def longest(self, prefix: Prefix) -> int:
        """The length that `match` would find, unless a stored page turns out to be damaged."""
        best = Match()
        for snapshot in self._snapshots:
            best = best.consider(snapshot, prefix)
        return self._disk.longest(prefix, best) if self._disk and prefix.scope.on_disk else best.length

    def add(self, snapshot: Snapshot) -> None:
        pages = list(chain(*snapshot.pages))
        if snapshot.tokens.nbytes + sum(page.size for page in pages) > self._budget:
            return
        self._remove_same(snapshot)
        self._snapshots[snapshot] = None
        self._holders.update(pages)
        self.bytes += snapshot.tokens.nbytes + sum(page.size for page in pages if self._holders[page] == 1)
        while self.bytes > self._budget or len(self._snapshots) > _MOST_SNAPSHOTS:
            self._remove(next(iter(self._snapshots)))

    def persist(self, snapshots: Iterable[Snapshot]) -> None:
        if self._disk:
            for snapshot in snapshots:
                if snapshot.scope.on_disk:
                    self._disk.save(snapshot)

    def forget(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            self._remove_same(snapshot)
            if self._disk and snapshot.scope.on_disk:
                self._disk.forget(snapshot)

    def _remove_same(self, snapshot: Snapshot) -> None:
        for other in [other for other in self._snapshots if _same_prefix(snapshot, other)]:
            self._remove(other)

    def _remove(self, snapshot: Snapshot) -> None:
        del self._snapshots[snapshot]
        self.bytes -= snapshot.tokens.nbytes
        for page in chain(*snapshot.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self.bytes -= page.size


def _same_prefix(a: Snapshot, b: Snapshot) -> bool:
    return len(a.tokens) == len(b.tokens) and a.scope == b.scope and np.array_equal(a.tokens, b.tokens)

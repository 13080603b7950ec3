"""KV pages. Python counts the references: a page lives while a sequence or a snapshot holds it."""

from collections.abc import Callable, Sequence
from weakref import WeakMethod

from gemlet.backends import base
from gemlet.backends.base import PAGE_TOKENS, Backend, Bytes, OutOfMemoryError, PageRoom


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def held_pages(window: int | None, length: int, slack: int, step_rows: int) -> tuple[int, int]:
    """By kind, the most pages that one sequence holds on its way to `length`."""
    # It keeps `slack` positions to rewind, writes a step before the window moves, and need not start at a page's edge.
    return pages_for(length), min(pages_for(length), pages_for((window or 0) + slack + step_rows) + 1)


class Page:
    __slots__ = ("__weakref__", "_live", "data", "digest", "kind", "size")

    def __init__(self, kind: int, data: base.Page, size: int, live: list[set[int]]) -> None:
        self.kind, self.data, self.size = kind, data, size
        self.digest: str | None = None  # its name on disk, noted only once nothing will write to it again
        self._live = live[kind]
        self._live.add(id(self))

    def __del__(self) -> None:
        self._live.discard(id(self))


class Pages:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        # Sets and not counters, since a page can die on any thread.
        self._live: list[set[int]] = [set(), set()]
        self._rooms: Sequence[PageRoom] = ()
        self._give_way: Callable[[], Callable[[], bool] | None] = lambda: None

    def limit(self, rooms: Sequence[PageRoom], give_way: Callable[[], bool]) -> None:
        """While a new page would exceed one of `rooms`, call the method `give_way`, until that has nothing to give."""
        self._rooms, self._give_way = rooms, WeakMethod(give_way)  # a cycle would keep a dropped model on its card

    @property
    def live_bytes(self) -> list[int]:
        """By kind."""
        return [len(live) * size for live, size in zip(self._live, self.backend.page_bytes, strict=True)]

    def new(self, kind: int) -> Page:
        return self._hold(kind, lambda: self.backend.new_page(kind))

    def copy(self, page: Page) -> Page:
        return self._hold(page.kind, lambda: self.backend.copy_page(page.kind, page.data))

    def load(self, kind: int, data: Bytes) -> Page:
        return self._hold(kind, lambda: self.backend.import_page(kind, data))

    def _hold(self, kind: int, make: Callable[[], base.Page]) -> Page:
        while not self._has_room(kind) and self._gave_way():
            pass
        while True:
            try:
                return Page(kind, make(), self.backend.page_bytes[kind], self._live)
            except OutOfMemoryError:  # others may have taken memory since the rooms were measured
                if not self._gave_way():
                    raise

    def _has_room(self, kind: int) -> bool:
        counts = [len(live) + (each == kind) for each, live in enumerate(self._live)]
        return all(room.cost(counts) <= room.free for room in self._rooms)

    def _gave_way(self) -> bool:
        return bool((give_way := self._give_way()) and give_way())

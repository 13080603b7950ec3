"""KV pages. Python counts the references: a page lives while a sequence or a resume point holds it."""

from gemlet.backends import base
from gemlet.backends.base import Backend, Bytes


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

    @property
    def live_bytes(self) -> list[int]:
        """By kind."""
        return [len(live) * size for live, size in zip(self._live, self.backend.page_bytes, strict=True)]

    def new(self, kind: int) -> Page:
        return self._hold(kind, self.backend.new_page(kind))

    def copy(self, page: Page) -> Page:
        return self._hold(page.kind, self.backend.copy_page(page.kind, page.data))

    def load(self, kind: int, data: Bytes) -> Page:
        return self._hold(kind, self.backend.import_page(kind, data))

    def _hold(self, kind: int, data: base.Page) -> Page:
        return Page(kind, data, self.backend.page_bytes[kind], self._live)

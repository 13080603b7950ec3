"""One sequence's tokens and the pages that hold their keys and values."""

import hashlib
from collections import abc
from dataclasses import dataclass

import numpy as np

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, Floats, PageRun
from gemlet.engine.adapter import LoadedAdapter
from gemlet.engine.cache.pages import Page, Pages
from gemlet.engine.cache.snapshots import Keys, Search, Snapshot
from gemlet.engine.request import ImageSpan, Item


@dataclass
class PlacedImage:
    start: int
    view: ImageSpan
    rows: Floats | None = None  # encoded when a step first needs them

    @property
    def end(self) -> int:
        return self.start + self.view.count


def lay_out(items: abc.Sequence[Item]) -> tuple[Keys, list[PlacedImage]]:
    keys: list[int] = []
    images = []
    for item in items:
        if isinstance(item, ImageSpan):
            images.append(PlacedImage(len(keys), item))
            first = -1 - (int.from_bytes(hashlib.sha256(item.key).digest()[:8]) >> 2)
            keys += range(first, first - item.count, -1)
        else:
            keys.append(item)
    return np.array(keys, np.int64), images


class Sequence:
    def __init__(self, pages: Pages, slack: int = PAGE_TOKENS, adapter: LoadedAdapter | None = None) -> None:
        self.adapter = adapter
        self._pages = pages
        self._spec = pages.backend.spec
        self._buffer: Keys = np.empty(0, np.int64)
        self._tables: list[list[Page]] = [[], []]
        self._local_first = 0
        self.slack = slack  # how far it can always be rewound: local pages are kept this much longer
        self.length = 0
        self.images: list[PlacedImage] = []
        self.done = 0  # positions whose keys and values are in the pages
        # Rows far from any wanted one skip the last local layers, which leaves holes in their pages. No row
        # from this position on is affected by a hole.
        self.sound_from = 0

    @property
    def keys(self) -> Keys:
        return self._buffer[: self.length]

    def replace(self, keys: Keys, images: abc.Sequence[PlacedImage] = ()) -> None:
        """The caller resumes afterwards, unless the first `done` keys are the same."""
        self._buffer, self.length, self.images = keys.copy(), len(keys), list(images)

    def append(self, tokens: abc.Sequence[int]) -> None:
        end = self.length + len(tokens)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end)
        self._buffer[self.length : end] = tokens
        self.length = end

    def truncate(self, length: int) -> None:
        """For rejected drafts: at most `slack` positions back, and never past a snapshot taken from this sequence."""
        self.length, self.done = length, min(self.done, length)

    def whole_image_at(self, position: int) -> PlacedImage | None:
        """The image that a cut before `position` would split, if its tokens must be computed together."""
        if self._spec.image_attention == "causal":
            return None
        return next((view for view in self.images if view.start < position < view.end), None)

    def search(self, scope: str = "") -> Search:
        """All but the last position, whose row gives the next token."""
        limit = max(0, self.length - 1)
        view = self.whole_image_at(limit)
        return Search(self.keys[: view.start if view else limit], self._spec.window, scope)

    def snapshot(self, scope: str = "") -> Snapshot:
        end = -(-self.done // PAGE_TOKENS)
        pages = tuple(self._tables[GLOBAL][:end]), tuple(self._tables[LOCAL][: end - self._local_first])
        return Snapshot(self._buffer[: self.done].copy(), scope, self._local_first, self.sound_from, pages)

    def resume(self, snapshot: Snapshot | None, length: int) -> None:
        """Take the first `length` positions from `snapshot`, or with none, start again."""
        if snapshot is None:
            self._tables, self._local_first, self.done, self.sound_from = [[], []], 0, 0, 0
            return
        end = -(-length // PAGE_TOKENS)
        tables = [list(snapshot.pages[GLOBAL][:end]), list(snapshot.pages[LOCAL][: end - snapshot.local_first])]
        for table in tables:
            if table and length % PAGE_TOKENS:
                table[-1] = self._pages.copy(table[-1])
        self._tables, self._local_first, self.done, self.sound_from = (
            tables,
            snapshot.local_first,
            length,
            snapshot.sound_from,
        )

    def most_bytes(self, length: int, step_rows: int) -> int:
        """Of the pages that `reserve` holds at once on the way to `length`."""
        whole, sizes = -(-length // PAGE_TOKENS), self._pages.backend.page_bytes
        local = -(-((self._spec.window or 0) + self.slack + step_rows) // PAGE_TOKENS) + 1
        return whole * sizes[GLOBAL] + min(whole, local) * sizes[LOCAL]

    def reserve(self, end: int) -> list[PageRun]:
        """The page tables for computing up to `end`. Local pages behind the window are let go first."""
        if window := self._spec.window:
            behind = (self.done - self.slack - window + 1) // PAGE_TOKENS - self._local_first
            if behind > 0:
                self._tables[LOCAL], self._local_first = self._tables[LOCAL][behind:], self._local_first + behind
        firsts = (0, self._local_first)
        for kind, table in enumerate(self._tables):
            while self._pages.backend.page_bytes[kind] and (firsts[kind] + len(table)) * PAGE_TOKENS < end:
                table.append(self._pages.new(kind))
        return [
            PageRun(first, [page.data for page in table]) for first, table in zip(firsts, self._tables, strict=True)
        ]

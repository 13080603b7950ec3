"""One sequence's tokens and the pages that hold their keys and values."""

import dataclasses
import hashlib
from collections import abc

import numpy as np

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, Floats, PageRun
from gemlet.engine.adapter import LoadedAdapter
from gemlet.engine.cache.pages import Page, Pages, held_pages, pages_for
from gemlet.engine.cache.snapshots import SHARED, Prefix, Scope, Snapshot, Tokens
from gemlet.engine.request import ImageSpan, Item


@dataclasses.dataclass
class PlacedImage:
    start: int
    image: ImageSpan
    rows: Floats | None = None  # encoded when a step first needs them

    @property
    def end(self) -> int:
        return self.start + self.image.count


def lay_out(items: abc.Sequence[Item]) -> tuple[Tokens, list[PlacedImage]]:
    tokens: list[int] = []
    images = []
    for item in items:
        if isinstance(item, ImageSpan):
            images.append(PlacedImage(len(tokens), item))
            first = -1 - (int.from_bytes(hashlib.sha256(item.key).digest()[:8]) >> 2)
            tokens += range(first, first - item.count, -1)
        else:
            tokens.append(item)
    return np.array(tokens, np.int64), images


class Sequence:
    def __init__(
        self, pages: Pages, slack: int = PAGE_TOKENS, adapter: LoadedAdapter | None = None, scope: Scope = SHARED
    ) -> None:
        self.adapter = adapter
        self.scope = dataclasses.replace(scope, adapter=adapter.fingerprint) if adapter else scope
        self._pages = pages
        self._spec = pages.backend.spec
        self._buffer: Tokens = np.empty(0, np.int64)
        self._tables: list[list[Page]] = [[], []]
        self._local_first = 0
        self.slack = slack  # how far it can always be rewound: local pages are kept this much longer
        self.length = 0
        self.images: list[PlacedImage] = []
        self.computed = 0  # positions whose keys and values are in the pages
        # Rows far from any wanted one skip the last local layers, which leaves gaps in their pages. The cache is
        # complete for the rows from this position on.
        self.complete_from = 0

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self.length]

    def replace(self, tokens: Tokens, images: abc.Sequence[PlacedImage] = ()) -> None:
        """The caller resumes afterwards, unless the first `computed` tokens are the same."""
        self._buffer, self.length, self.images = tokens.copy(), len(tokens), list(images)

    def append(self, tokens: abc.Sequence[int]) -> None:
        end = self.length + len(tokens)
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * end)
        self._buffer[self.length : end] = tokens
        self.length = end

    def truncate(self, length: int) -> None:
        """For rejected drafts: at most `slack` positions back, and never past a snapshot taken from this sequence."""
        self.length, self.computed = length, min(self.computed, length)

    def whole_image_at(self, position: int) -> PlacedImage | None:
        """The image that a cut before `position` would split, if its tokens must be computed together."""
        if self._spec.image_attention == "causal":
            return None
        return next((image for image in self.images if image.start < position < image.end), None)

    def prefix(self) -> Prefix:
        """All but the last position, whose row gives the next token."""
        limit = max(0, self.length - 1)
        image = self.whole_image_at(limit)
        return Prefix(self.tokens[: image.start if image else limit], self._spec.window, self.scope)

    def snapshot(self) -> Snapshot:
        end = pages_for(self.computed)
        pages = tuple(self._tables[GLOBAL][:end]), tuple(self._tables[LOCAL][: end - self._local_first])
        return Snapshot(self._buffer[: self.computed].copy(), self.scope, self._local_first, self.complete_from, pages)

    def resume(self, snapshot: Snapshot | None, length: int) -> None:
        """Take the first `length` positions from `snapshot`, or with none, start again."""
        if snapshot is None:
            self._tables, self._local_first, self.computed, self.complete_from = [[], []], 0, 0, 0
            return
        end = pages_for(length)
        tables = [list(snapshot.pages[GLOBAL][:end]), list(snapshot.pages[LOCAL][: end - snapshot.local_first])]
        for table in tables:
            if table and length % PAGE_TOKENS:
                table[-1] = self._pages.copy(table[-1])
        self._tables, self._local_first = tables, snapshot.local_first
        self.computed, self.complete_from = length, snapshot.complete_from

    def most_bytes(self, length: int, step_rows: int) -> int:
        """Of the pages that `reserve` holds at once on the way to `length`."""
        counts = held_pages(self._spec.window, length, self.slack, step_rows)
        return sum(count * size for count, size in zip(counts, self._pages.backend.page_bytes, strict=True))

    def reserve(self, end: int) -> list[PageRun]:
        """The page tables for computing up to `end`. Local pages behind the window are let go first."""
        if window := self._spec.window:
            behind = (self.computed - self.slack - window + 1) // PAGE_TOKENS - self._local_first
            if behind > 0:
                self._tables[LOCAL], self._local_first = self._tables[LOCAL][behind:], self._local_first + behind
        firsts = (0, self._local_first)
        for kind, table in enumerate(self._tables):
            while self._pages.backend.page_bytes[kind] and (firsts[kind] + len(table)) * PAGE_TOKENS < end:
                table.append(self._pages.new(kind))
        return [
            PageRun(first, [page.data for page in table]) for first, table in zip(firsts, self._tables, strict=True)
        ]

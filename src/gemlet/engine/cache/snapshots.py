"""Snapshots: what a later sequence needs to go on from the middle of an earlier one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import PAGE_TOKENS
from gemlet.engine.cache.pages import Page

# One for each position: the token's id, or a negative hash where an image stands.
Keys = NDArray[np.int64]


def common_length(a: Keys, b: Keys) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


class Search(NamedTuple):
    keys: Keys  # the positions of a prompt that need not be computed: all before its first wanted row
    window: int | None
    scope: str


@dataclass(frozen=True, eq=False)
class Extent:
    """What a snapshot covers."""

    keys: Keys
    scope: str
    local_first: int  # the number of the first local page that it holds
    sound_from: int  # see `Sequence.sound_from`

    def shared(self, search: Search) -> int:
        return common_length(self.keys, search.keys) if self.scope == search.scope else 0

    def resumes(self, search: Search, shared: int) -> bool:
        """Whether a sequence can go on after `shared` positions: the local window before them must still exist."""
        oldest = max(0, shared - search.window + 1) if search.window else 0
        return oldest >= self.local_first * PAGE_TOKENS and len(search.keys) >= self.sound_from


@dataclass(frozen=True, eq=False)
class Snapshot(Extent):
    """The last page of each kind may be shared with a running sequence, which writes only past the snapshot."""

    pages: tuple[tuple[Page, ...], ...]  # by kind
    source: str | None = None  # the file that it was read from
    files: tuple[str, ...] = ()  # see `Request.files`; it is deleted from the disk when one of them is gone


class Match(NamedTuple):
    snapshot: Snapshot | None = None
    length: int = 0  # positions that `snapshot` supplies
    shared: int = 0  # the longest prefix in common with any snapshot, whether or not it can be resumed

    def consider(self, snapshot: Snapshot, search: Search) -> "Match":
        shared = snapshot.shared(search)
        if shared > self.length and snapshot.resumes(search, shared):
            return Match(snapshot, shared, max(shared, self.shared))
        return self._replace(shared=shared) if shared > self.shared else self

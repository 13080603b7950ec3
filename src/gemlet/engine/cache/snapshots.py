"""Snapshots: what a later sequence needs to go on from the middle of an earlier one."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import PAGE_TOKENS
from gemlet.engine.cache.pages import Page

# One for each position: the token's id, or a negative hash where an image stands.
Tokens = NDArray[np.int64]


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class Scope:
    """Requests share prefixes only within a scope."""

    tenant: str = ""
    adapter: str = ""  # its fingerprint, since an adapter changes keys and values
    on_disk: bool = True  # otherwise its snapshots are never written, nor share pages with any that are
    # The documents whose text is in the prompt. A stored snapshot is deleted when one of them is gone.
    files: tuple[str, ...] = field(default=(), compare=False)


SHARED = Scope()


class Prefix(NamedTuple):
    """What a prompt asks of the store."""

    tokens: Tokens  # the positions of a prompt that need not be computed: all before its first wanted row
    window: int | None
    scope: Scope


@dataclass(frozen=True, eq=False)
class Extent:
    """What a snapshot covers."""

    tokens: Tokens
    scope: Scope
    local_first: int  # the number of the first local page that it holds
    complete_from: int  # see `Sequence.complete_from`

    def shared(self, prefix: Prefix) -> int:
        return common_length(self.tokens, prefix.tokens) if self.scope == prefix.scope else 0

    def resumes(self, prefix: Prefix, shared: int) -> bool:
        """Whether a sequence can go on after `shared` positions: the local window before them must still exist."""
        oldest = max(0, shared - prefix.window + 1) if prefix.window else 0
        return oldest >= self.local_first * PAGE_TOKENS and len(prefix.tokens) >= self.complete_from


@dataclass(frozen=True, eq=False)
class Snapshot(Extent):
    """The last page of each kind may be shared with a running sequence, which writes only past the snapshot."""

    pages: tuple[tuple[Page, ...], ...]  # by kind
    source: str | None = None  # the file that it was read from


class Match(NamedTuple):
    snapshot: Snapshot | None = None
    length: int = 0  # positions that `snapshot` supplies
    shared: int = 0  # the longest prefix in common with any snapshot, whether or not it can be resumed

    def consider(self, snapshot: Snapshot, prefix: Prefix) -> "Match":
        shared = snapshot.shared(prefix)
        if shared > self.length and snapshot.resumes(prefix, shared):
            return Match(snapshot, shared, max(shared, self.shared))
        return self._replace(shared=shared) if shared > self.shared else self

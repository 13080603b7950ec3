"""Where one sequence leaves snapshots."""

from collections import abc
from dataclasses import replace

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS
from gemlet.engine.cache.pages import pages_for
from gemlet.engine.cache.prefix_store import PrefixStore
from gemlet.engine.cache.snapshots import Match, Snapshot
from gemlet.engine.sequence import Sequence

# A snapshot can be resumed anywhere in its last so many positions, which is room for an ordinary question.
REWIND = 256

# Steps of up to so many rows, as on a CPU, are small. Eight of them make an interval.
SMALL_STEP = 256

INTERVAL = 2048
MOST_INTERVALS = 8  # each pins a local window, so a long read thins them out as it goes

LEAST_ON_DISK = 512  # shorter prompts are quick to read again

_MOST_BOUNDARIES = 3
_LEAST_REUSE = 8  # fewer positions are not worth copying a page for


def interval_for(step_rows: int) -> int:
    """The tokens between the snapshots of a long read. A back end with larger steps reads that much faster."""
    return INTERVAL * -(-step_rows // SMALL_STEP)


def pinned_pages(length: int, held: int, step_rows: int) -> int:
    """The most local pages that the snapshots of one long read keep alive, beyond the `held` of the sequence itself."""
    interval = interval_for(step_rows)
    passed = (length - 1) // interval
    snapshots = min(passed, MOST_INTERVALS)
    if passed > 2 * MOST_INTERVALS:  # once they are thinned out, the latest is an extra one
        snapshots += 1
    since = pages_for(length) - pages_for(snapshots * interval)
    return min(pages_for(length), snapshots * held + min(held, since)) - held


class SnapshotPolicy:
    def __init__(self, store: PrefixStore | None, sequence: Sequence, step_rows: int = SMALL_STEP) -> None:
        self._step_rows = step_rows
        self._store, self._sequence = store, sequence
        self._marks: list[int] = []  # positions, besides the prompt's end, where other prompts will probably branch off
        self._intervals: list[Snapshot] = []
        self._interval = self._spacing = interval_for(step_rows)
        self._prompt_length = 0
        self._unsaved: list[Snapshot] = []
        self._touched: list[Snapshot] = []

    def seek(self, own: Snapshot, boundaries: abc.Sequence[int], prompt_length: int) -> int:
        """Bring the sequence, which has new tokens since `own` was taken, as far as it can get without computing.

        Returns how many positions the store added.
        """
        sequence, prefix = self._sequence, self._sequence.prefix()
        self._prompt_length = prompt_length
        match = kept = Match().consider(own, prefix)
        if self._store:
            match = self._store.match(prefix, kept)
            if match.length < kept.length + _LEAST_REUSE:
                match = kept._replace(shared=match.shared)
            marks = {*boundaries[:1], *boundaries[1 - _MOST_BOUNDARIES :], match.shared}
            # Near the start there is little to save, and near the end the prompt's own snapshot reaches.
            self._marks = sorted(
                mark for mark in marks if match.length + REWIND // 4 < mark < sequence.length - REWIND // 2
            )
        if match.snapshot is not own or match.length < sequence.computed:
            sequence.resume(match.snapshot, match.length)
        if match.snapshot and match.snapshot is not own:
            self._touched.append(_noted(match.snapshot))
        return match.length - kept.length

    def next_mark(self) -> int:
        return next((mark for mark in self._marks if mark > self._sequence.computed), self._sequence.length)

    def passed(self, start: int, prompt_length: int | None) -> None:
        """After a step that read the prompt from `start`."""
        done = self._sequence.computed
        if not self._store:
            return
        if done == prompt_length or any(start < mark <= done for mark in self._marks):
            # Written when the reply ends, so that the disk does not delay its first token.
            self._unsaved.append(self._take(self._store))
            self._touched.append(_noted(self._unsaved[-1]))
            self._store.backlogs.add(self)
        elif start // self._interval < done // self._interval:
            self._pass_interval(self._store)

    def finish(self) -> None:
        if self._store:
            if self._sequence.computed and not (
                self._unsaved and len(self._unsaved[-1].tokens) == self._sequence.computed
            ):
                self._unsaved.append(self._take(self._store))
            self.write_now()

    @property
    def unsaved_bytes(self) -> int:
        """Of the local pages that snapshots keep until they are written, even once the store has evicted them."""
        return sum(page.size for snapshot in self._unsaved for page in snapshot.pages[LOCAL])

    def write_now(self) -> bool:
        snapshots, self._unsaved = self._unsaved, []
        if self._store and self._prompt_length >= LEAST_ON_DISK:
            self._store.persist(snapshots)
        return bool(snapshots)

    def disown(self) -> None:
        """The sequence computed NaN, and any snapshot that it used or left may hold the cause."""
        if self._store:
            self._store.forget([*self._touched, *self._intervals])

    def _take(self, store: PrefixStore) -> Snapshot:
        snapshot = self._sequence.snapshot()
        if self._step_rows > SMALL_STEP:
            snapshot = _trimmed(snapshot, self._sequence.prefix().window)
        store.add(snapshot)
        return snapshot

    def _pass_interval(self, store: PrefixStore) -> None:
        """The latest is always kept and written at once, since it is where a killed process goes on from."""
        latest = self._take(store)
        store.persist([*self._unsaved, latest])
        self._unsaved = []
        while len(latest.tokens) // self._spacing > MOST_INTERVALS:
            self._spacing *= 2
        kept = [snapshot for snapshot in self._intervals if len(snapshot.tokens) % self._spacing < self._interval]
        store.forget(snapshot for snapshot in self._intervals if snapshot not in kept)
        self._intervals = [*kept, _noted(latest)]


def _trimmed(snapshot: Snapshot, window: int | None) -> Snapshot:
    """With the local pages that a small step would have left. Those of a large step are several windows' worth."""
    first = (len(snapshot.tokens) - SMALL_STEP - REWIND - window + 1) // PAGE_TOKENS if window else 0
    if first <= snapshot.local_first:
        return snapshot
    local = snapshot.pages[LOCAL][first - snapshot.local_first :]
    return replace(snapshot, local_first=first, pages=(snapshot.pages[GLOBAL], local))


def _noted(snapshot: Snapshot) -> Snapshot:
    """Enough to forget a snapshot by. Holding its pages would keep them in memory after the store has evicted it."""
    return replace(snapshot, pages=())

"""One request on its way through the engine: reading its prompt, which may still be arriving, and then its reply."""

import time
from collections import abc
from typing import NamedTuple

from gemlet.backends.base import PAGE_TOKENS, Candidates
from gemlet.engine.cache.pages import Pages
from gemlet.engine.cache.prefix_store import PrefixStore
from gemlet.engine.cache.snapshots import Tokens
from gemlet.engine.drafts import NewDrafter
from gemlet.engine.model_runner import ModelRunner, Slice
from gemlet.engine.reply import ReplyState
from gemlet.engine.request import FinishReason, Request, Stats
from gemlet.engine.sequence import PlacedImage, Sequence
from gemlet.engine.snapshot_policy import REWIND, SnapshotPolicy
from gemlet.errors import NumericalError


class PromptUpdate(NamedTuple):
    """A `Prompt`, laid out."""

    tokens: Tokens
    images: list[PlacedImage]
    boundaries: abc.Sequence[int]
    complete: bool


class Job:
    """Other threads may set `update` and `cancelled`, and read. All else happens inside the engine's steps."""

    def __init__(
        self, request: Request, context: int, pages: Pages, store: PrefixStore | None, new_drafter: NewDrafter | None
    ) -> None:
        self.update: PromptUpdate | None = None  # the latest form of the prompt
        self.cancelled = False
        self.admitted = False  # whether it may hold pages
        self.finish_reason: FinishReason | None = None
        self.error: BaseException | None = None
        self.stats = Stats(submitted_at=time.perf_counter())
        self.sequence = Sequence(pages, REWIND if store else PAGE_TOKENS, request.adapter, request.scope)
        self.reply: ReplyState | None = None  # once the prompt is complete
        self._request, self._context, self._new_drafter = request, context, new_drafter
        self._snapshots = SnapshotPolicy(store, self.sequence, pages.backend.step_rows)
        self._taken: PromptUpdate | None = None
        self._preempted = False  # until it has looked in the store for what it lost

    @property
    def replying(self) -> bool:
        return bool(self.reply and self.reply.started)

    @property
    def runnable(self) -> bool:
        if self._preempted and (update := self.update) and not update.complete:
            return False  # or it would take its pages back only to leave them idle
        unread = self.sequence.computed < self.sequence.length - 1
        return self.update is not self._taken or self.reply is not None or unread

    @property
    def length(self) -> int:
        """Of its whole prompt and the reply so far."""
        return max(self.sequence.length, self.stats.submitted_tokens)

    def page_bytes(self, ahead: int, step_rows: int) -> int:
        """The most that it holds until its reply is `ahead` tokens longer, or has ended."""
        length = min(self.length + ahead, self._context)
        if self._request.max_tokens is not None:
            length = min(length, self.stats.submitted_tokens + self._request.max_tokens)
        images = self.update.images if self.update else []
        overrun = max((placed.image.count for placed in images), default=0)  # a step does not end inside an image
        return self.sequence.most_bytes(length, step_rows + overrun)

    @property
    def unsaved_bytes(self) -> int:
        """The most that it holds besides, until `save_snapshots`."""
        return self._snapshots.unsaved_bytes

    def save_snapshots(self) -> None:
        self._snapshots.write_now()

    def preempt(self) -> None:
        """Leave what was computed to the store and let go of the pages. Its tokens are later read like a prompt."""
        self.stats.preemptions += 1
        self.admitted, self._preempted = False, True
        if self.reply:
            self.reply.pause()
        try:
            self._snapshots.finish()
        finally:
            self.sequence.resume(None, 0)

    def plan(self, runner: ModelRunner, rows: int, most_drafts: int) -> Slice | None:
        """Its part of the next step: about `rows` of its prompt, or its newest token and drafts."""
        if self.reply and self.reply.started:
            return self.reply.plan_next(most_drafts)
        if self._preempted:
            self._take_back()
        self._take_update()
        sequence, mark = self.sequence, self._snapshots.next_mark()
        # The last row of an unfinished prompt waits, as it may turn out to be the wanted one.
        available = mark if self.reply else min(mark, len(sequence.prefix().tokens))
        if available <= sequence.computed:
            return None
        end = runner.end_of(sequence, min(rows, available - sequence.computed))
        runner.encode_images(sequence, end, lambda done, total: self._report("image", done, total))
        if self.reply and end == sequence.length:
            self.reply.plan_first()
        return Slice(sequence, end, int(end == sequence.length), mark - 1 - sequence.slack)

    def advance(self, part: Slice, rows: abc.Sequence[Candidates]) -> FinishReason | None:
        """Take in a step's results: the candidates of every wanted row of `part`."""
        start, self.sequence.computed = self.sequence.computed, part.end
        if not self.replying:
            total = self.stats.prompt_tokens if self.reply else None
            self._snapshots.passed(start, total)
            self._report("prompt", part.end, total)
        return self.reply.advance(rows) if self.reply and rows else None

    def finish(self, reason: FinishReason, error: BaseException | None = None, *, consistent: bool = True) -> None:
        """Leave what was computed to the store and let go of the pages and of all that belongs to the model."""
        try:
            self._request.on_end()
            if isinstance(error, NumericalError):
                self._snapshots.disown()
            elif consistent:
                self._snapshots.finish()
        finally:
            self.sequence.resume(None, 0)
            self.sequence.images, self.sequence.adapter = [], None
            self._snapshots = SnapshotPolicy(None, self.sequence)
            self._request = Request()
            self.update = self._taken = self.reply = self._new_drafter = None
            self.error, self.finish_reason = error or self.error, reason

    def _take_back(self) -> None:
        """Go on from whatever the store still has. That was this job's own work, so it does not count as cached."""
        if taken := self._taken:
            self._snapshots.seek(self.sequence.snapshot(), taken.boundaries, len(taken.tokens))
            if not self.stats.first_token_at:
                self.stats.cached_tokens = min(self.stats.cached_tokens, self.sequence.computed)
        self._preempted = False

    def _take_update(self) -> None:
        if (update := self.update) is self._taken or update is None:
            return
        tokens, images, boundaries, complete = update
        sequence, stats = self.sequence, self.stats
        stats.started_at = stats.started_at or time.perf_counter()
        own = sequence.snapshot()
        sequence.replace(tokens, images)
        try:
            stats.cached_tokens += self._snapshots.seek(own, boundaries, len(tokens))
        except BaseException:
            sequence.resume(None, 0)  # its pages may no longer fit its tokens
            raise
        stats.prompt_tokens, stats.cached_tokens = len(tokens), min(stats.cached_tokens, sequence.computed)
        if complete:
            self.reply = ReplyState(self._request, sequence, stats, self._context, self._new_drafter)
        self._taken = update
        self._report("prompt", sequence.computed, len(tokens) if complete else None)

    def _report(self, stage: str, done: int, total: int | None) -> None:
        if self._request.on_progress and not self.stats.first_token_at:  # reading a reply again is no progress
            self._request.on_progress(stage, done, total)

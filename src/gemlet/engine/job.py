"""One request on its way through the engine."""

import time
from collections import abc
from typing import Literal, NamedTuple

from gemlet.backends.base import PAGE_TOKENS, Choice, Floats
from gemlet.engine.batch import Slice, Stepper
from gemlet.engine.cache.pages import Pages
from gemlet.engine.cache.prefix_store import PrefixStore
from gemlet.engine.cache.snapshots import Keys
from gemlet.engine.drafts import MOST_DRAFTED, Drafter
from gemlet.engine.request import Request, Token
from gemlet.engine.sampler import Logits, Mask, Sampler, Want, check_finite
from gemlet.engine.sequence import PlacedImage, Sequence
from gemlet.engine.snapshot_policy import REWIND, SnapshotPolicy
from gemlet.errors import NumericalError

FinishReason = Literal["stop", "length", "cancelled"]

_MOST_FORCED = 128  # in one step, which other replies are waiting for


class PromptUpdate(NamedTuple):
    """A `Prompt`, laid out."""

    keys: Keys
    images: list[PlacedImage]
    boundaries: abc.Sequence[int]
    complete: bool


class Job:
    """Other threads may set `arrival` and `cancelled`, and read. All else happens inside the engine's steps."""

    def __init__(
        self, request: Request, context: int, pages: Pages, store: PrefixStore | None, drafter: Drafter | None
    ) -> None:
        self.arrival: PromptUpdate | None = None  # the latest form of the prompt
        self.cancelled = False
        self.finish_reason: FinishReason | None = None
        self.met_stop_token = False
        self.error: BaseException | None = None
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self.submitted_at = time.perf_counter()
        self.started_at = self.first_token_at = self.last_token_at = 0.0
        self._drafts: list[int] = []
        self._guessed = False  # whether the drafts are the drafter's
        self._masks: list[Mask | None] = [None]  # for each wanted row
        self._request, self._context, self._drafter = request, context, drafter
        self._sequence = Sequence(pages, REWIND if store else PAGE_TOKENS, request.adapter)
        self._snapshots = SnapshotPolicy(
            store, self._sequence, request.prefix_scope, pages.backend.step_rows, request.files
        )
        self._taken: PromptUpdate | None = None
        self._sampler: Sampler | None = None  # once the prompt is complete
        self._hidden: Floats | None = None  # that the newest token was sampled from
        self._thinking, self._thought_tokens = bool(request.thought and request.thought.open), 0

    @property
    def replying(self) -> bool:
        return self._hidden is not None

    @property
    def runnable(self) -> bool:
        return (
            self.arrival is not self._taken
            or self._sampler is not None
            or self._sequence.done < self._sequence.length - 1
        )

    @property
    def prompt_length(self) -> int:
        """Of the prompt's latest form. Unlike `prompt_tokens`, it is known before a step has come to the job."""
        return len(arrival.keys) if (arrival := self.arrival) else self.prompt_tokens

    def page_bytes(self, step_rows: int) -> int:
        """The most that it holds for its whole prompt and the reply so far."""
        return self._sequence.most_bytes(max(self._sequence.length, self.prompt_length), step_rows)

    def plan_reading(self, stepper: Stepper, rows: int) -> Slice | None:
        self._take_arrival()
        sequence, mark = self._sequence, self._snapshots.next_mark()
        # The last row of an unfinished prompt waits, as it may turn out to be the wanted one.
        available = mark if self._sampler else min(mark, len(sequence.search().keys))
        if available <= sequence.done:
            return None
        end = stepper.end_of(sequence, min(rows, available - sequence.done))
        stepper.encode_images(sequence, end, lambda done, total: self._report("image", done, total))
        if end == sequence.length and self._request.constraint:
            self._masks = self._request.constraint.masks([])
        return Slice(sequence, end, int(end == sequence.length), mark - 1 - sequence.slack)

    def plan_reply(self, most_drafts: int) -> Slice:
        sequence = self._sequence
        sequence.truncate(self.prompt_tokens + self.completion_tokens)  # drafts of a step that was interrupted
        most_drafts, constraint = min(most_drafts, self._room() - 1), self._request.constraint
        drafts = []
        if constraint and self._request.sampling.logprobs is not None:
            # Forced tokens need logits for their scores, so they go through a step as drafts that cannot fail.
            drafts = constraint.forced()[: min(MOST_DRAFTED, self._room() - 1)]
        # After forced tokens, `_hidden` is not what the last token came from.
        self._guessed = not drafts and most_drafts > 0 and sequence.done == sequence.length - 1
        if self._drafter and self._guessed:
            assert self._hidden is not None
            drafts = self._drafter.propose(sequence, self._hidden, most_drafts)
        self._masks = constraint.masks(drafts) if constraint else [None] * (1 + len(drafts))
        self._drafts = drafts[: len(self._masks) - 1]
        sequence.append(self._drafts)
        return Slice(sequence, sequence.length, 1 + len(self._drafts))

    def next_token(self, most_drafts: int) -> int | None:
        """The one row of its next step, if `plan_reply` will make no more of it than that."""
        sequence = self._sequence
        if self.finish_reason or not self.replying or self._request.constraint or sequence.done != sequence.length - 1:
            return None
        return (
            None
            if self._drafter and most_drafts > 0 and self._drafter.would_propose(sequence)
            else int(sequence.keys[-1])
        )

    def wants(self) -> list[Want | None]:
        """One for each wanted row."""
        assert self._sampler
        want = self._sampler.want(self._drafts)
        return [want and Want(want.top_k, want.also, mask) for mask in self._masks]

    def choices(self) -> list[Choice | None]:
        """One for each wanted row. A row counts only if the drafts before it are accepted."""
        assert self._sampler
        return [self._sampler.choice(self._drafts[:row], mask) for row, mask in enumerate(self._masks)]

    def advance(self, part: Slice, hidden: Floats, logits: abc.Sequence[Logits]) -> FinishReason | None:
        """Take in a step's results: a row of each for every wanted row of `part`."""
        sequence, start = self._sequence, self._sequence.done
        check_finite(hidden)
        sequence.done = part.end
        if not self.replying:
            total = self.prompt_tokens if self._sampler else None
            self._snapshots.passed(start, total)
            self._report("prompt", sequence.done, total)
        if not part.wanted:
            return None
        assert self._sampler
        for accepted, row in enumerate(logits):
            token = self._within_budget(self._sampler.choose(row, self._masks[accepted]))
            reason = self._emit(token, row)
            if reason or self._drafts[accepted : accepted + 1] != [token]:
                break
        if self._drafter and self._drafts and self._guessed:
            self._drafter.learn(len(self._drafts), accepted)
        sequence.truncate(sequence.length - len(self._drafts) + accepted)
        sequence.append([token])
        self._hidden = hidden[accepted]
        return reason or self._emit_forced()

    def finish(self, reason: FinishReason, error: BaseException | None = None, *, consistent: bool = True) -> None:
        """Leave what was computed to the store and let go of the pages."""
        try:
            if isinstance(error, NumericalError):
                self._snapshots.disown()
            elif consistent:
                self._snapshots.finish()
        finally:
            self._sequence.resume(None, 0)
            self._sequence.images = []
            self._snapshots = SnapshotPolicy(None, self._sequence, "")
            self.arrival = self._taken = None
            self.error, self.finish_reason = error or self.error, reason

    def _take_arrival(self) -> None:
        if (arrival := self.arrival) is self._taken or arrival is None:
            return
        keys, images, boundaries, complete = arrival
        sequence = self._sequence
        self.started_at = self.started_at or time.perf_counter()
        own = sequence.snapshot(self._request.prefix_scope)
        sequence.replace(keys, images)
        try:
            self.cached_tokens += self._snapshots.seek(own, boundaries)
        except BaseException:
            sequence.resume(None, 0)  # its pages may no longer fit its keys
            raise
        self.prompt_tokens, self.cached_tokens = len(keys), min(self.cached_tokens, sequence.done)
        if complete:
            self._sampler = Sampler(self._request.sampling, keys)
        self._taken = arrival
        self._report("prompt", sequence.done, len(keys) if complete else None)

    def _report(self, stage: str, done: int, total: int | None) -> None:
        if self._request.on_progress:
            self._request.on_progress(stage, done, total)

    def _room(self) -> int:
        """Tokens that the reply may still take. A prompt that fills the context still gets one."""
        room, most = max(1, self._context - self.prompt_tokens), self._request.max_tokens
        return (room if most is None else min(room, most)) - self.completion_tokens

    def _emit_forced(self) -> FinishReason | None:
        """Forced tokens need no logits. The next step reads them along with the token before them."""
        constraint, reason = self._request.constraint, None
        assert self._sampler
        if constraint and self._request.sampling.logprobs is None:
            for _ in range(_MOST_FORCED):
                # One at a time, as masks give them, so that drafts cannot change how forced text is divided.
                if reason or not (forced := constraint.forced()):
                    break
                self._sampler.skip()
                self._sequence.append(forced[:1])
                reason = self._emit(forced[0], None)
        return reason

    def _emit(self, token: int, logits: Logits | None) -> FinishReason | None:
        request, sampler = self._request, self._sampler
        assert sampler
        self.last_token_at = time.perf_counter()
        self.first_token_at = self.first_token_at or self.last_token_at
        if not self._room():
            return "length"
        if token in request.stop_ids:
            self.met_stop_token = True
            return "stop"
        sampler.note(token)
        self.completion_tokens += 1
        if request.on_token(Token(token, logits and sampler.scores(logits, token))):
            return "stop"
        if constraint := request.constraint:
            constraint.take(token)
            if constraint.complete or constraint.looping:
                return "stop" if constraint.complete else "length"
        return None if self._room() else "length"

    def _within_budget(self, token: int) -> int:
        if thought := self._request.thought:
            if self._thinking and self._thought_tokens >= thought.budget:
                token = thought.closing
            self._thought_tokens += self._thinking
            self._thinking = token == thought.opening or (self._thinking and token != thought.closing)
        return token

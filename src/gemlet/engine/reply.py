"""The state of one reply, from the moment when its prompt is complete: sampling, drafts, constraints and limits."""

import time
from collections import abc

from gemlet.backends.base import Candidates, Choice, Mask
from gemlet.engine.draft_costs import MOST_DRAFTED
from gemlet.engine.drafts import NewDrafter
from gemlet.engine.model_runner import Slice
from gemlet.engine.request import FinishReason, Request, Stats, Token
from gemlet.engine.sampler import Sampler, scores_of
from gemlet.engine.sequence import Sequence

_MOST_FORCED = 128  # in one step, which other replies are waiting for


class ReplyState:
    def __init__(
        self, request: Request, sequence: Sequence, stats: Stats, context: int, new_drafter: NewDrafter | None
    ) -> None:
        self._request, self._sequence, self._stats = request, sequence, stats
        self._sampler = Sampler(
            request.sampling, sequence.tokens, request.adapter.head_rows if request.adapter else None
        )
        self._drafter = new_drafter(self._sampler) if new_drafter else None
        self._most_tokens = max(1, context - sequence.length)  # a prompt that fills the context still gets one
        if request.max_tokens is not None:
            self._most_tokens = min(self._most_tokens, request.max_tokens)
        self._thinking, self._thought_tokens = bool(request.thought and request.thought.open), 0
        self._drafts: list[int] = []
        self._guessed = False  # whether the drafts are the drafter's
        self._last: Candidates | None = None  # that the newest sampled token came from
        self.choices: list[Choice] = []  # for each wanted row of the planned step

    @property
    def started(self) -> bool:
        return self._last is not None

    def pause(self) -> None:
        """Its sequence is about to lose its pages. It goes on from `plan_first`, as if all so far were a prompt."""
        self._drop_drafts()
        self._last, self._guessed = None, False

    def plan_first(self) -> None:
        """For the step that ends the prompt."""
        self._ask([])

    def plan_next(self, most_drafts: int) -> Slice:
        sequence, constraint = self._sequence, self._request.constraint
        self._drop_drafts()
        most_drafts, drafts = min(most_drafts, self._room() - 1), []
        if constraint and self._request.sampling.logprobs is not None:
            # Forced tokens need logits for their scores, so they go through a step as drafts that cannot fail.
            drafts = constraint.forced()[: min(MOST_DRAFTED, self._room() - 1)]
        # After forced tokens, `_last` is not what the last token came from.
        self._guessed = not drafts and most_drafts > 0 and sequence.computed == sequence.length - 1
        if self._drafter and self._guessed:
            assert self._last and self._last.hidden
            self._ask(self._drafter.propose(sequence, self._last.hidden, most_drafts))
            self._drafter.send(len(self._drafts))
        else:
            self._ask(drafts)
        sequence.append(self._drafts)
        return Slice(sequence, sequence.length, len(self.choices))

    def next_token(self, most_drafts: int) -> int | None:
        """The one row of its next step, if `plan_next` will make no more of it than that."""
        sequence = self._sequence
        if not self.started or self._request.constraint or sequence.computed != sequence.length - 1:
            return None
        if self._drafter and most_drafts > 0 and self._drafter.would_propose(sequence, most_drafts):
            return None
        return int(sequence.tokens[-1])

    def advance(self, rows: abc.Sequence[Candidates]) -> FinishReason | None:
        """Sample from each wanted row for as long as the tokens are those that were drafted."""
        for accepted, found in enumerate(rows):
            token = self._within_budget(self._sampler.choose(found, self.choices[accepted]))
            reason = self._emit(token, found)
            if reason or self._drafts[accepted : accepted + 1] != [token]:
                break
        if self._drafter and self._guessed:
            self._drafter.learn([*self._drafts[:accepted], token])
            self._stats.drafted_tokens += len(self._drafts)
            self._stats.accepted_tokens += accepted
        self._sequence.truncate(self._sequence.length - len(self._drafts) + accepted)
        self._sequence.append([token])
        self._last = found
        return reason or self._emit_forced()

    def _drop_drafts(self) -> None:
        """Those of an interrupted step."""
        self._sequence.truncate(self._stats.prompt_tokens + self._stats.completion_tokens)

    def _ask(self, drafts: list[int]) -> None:
        """A constraint cuts the drafts off before the first that it forbids."""
        constraint = self._request.constraint
        masks: list[Mask | None] = constraint.masks(drafts) if constraint else [None] * (1 + len(drafts))
        self._drafts = drafts[: len(masks) - 1]
        self.choices = [self._sampler.choice(drafts[:row], mask) for row, mask in enumerate(masks)]

    def _room(self) -> int:
        return self._most_tokens - self._stats.completion_tokens

    def _emit_forced(self) -> FinishReason | None:
        """Forced tokens need no logits. The next step reads them along with the token before them."""
        constraint, reason = self._request.constraint, None
        if constraint and self._request.sampling.logprobs is None:
            for _ in range(_MOST_FORCED):
                # One at a time, as masks give them, so that drafts cannot change how forced text is divided.
                if reason or not (forced := constraint.forced()):
                    break
                self._sampler.skip()
                self._sequence.append(forced[:1])
                reason = self._emit(forced[0], None)
        return reason

    def _emit(self, token: int, found: Candidates | None) -> FinishReason | None:
        request, stats = self._request, self._stats
        stats.last_token_at = time.perf_counter()
        stats.first_token_at = stats.first_token_at or stats.last_token_at
        if not self._room():
            return "length"
        if token in request.stop_ids:
            stats.met_stop_token = True
            return "stop"
        self._sampler.note(token)
        stats.completion_tokens += 1
        alternatives = request.sampling.logprobs
        scores = scores_of(found.logits, token, alternatives) if found and alternatives is not None else None
        if request.on_token(Token(token, scores)):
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
            if self._thinking:
                self._thought_tokens += 1
            self._thinking = token == thought.opening or (self._thinking and token != thought.closing)
        return token

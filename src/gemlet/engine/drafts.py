"""Guessing the next few tokens, so that one step can check them all.

A guess counts only if it is the very token that the sampler then draws, so drafts change the speed and nothing else.
A reply drafts as far as the time that it expects to save exceeds the cost, in the units of `draft_costs`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from gemlet.backends.assistant import Assistant
from gemlet.backends.base import Backend, Candidates, Choice, Floats, Hidden
from gemlet.backends.candidates import best_of
from gemlet.engine.cache.pages import Pages
from gemlet.engine.cache.snapshots import SHARED, Match, Prefix, Tokens
from gemlet.engine.draft_costs import MOST_DRAFTED, Clock, DraftBudget
from gemlet.engine.model_runner import ModelRunner, Slice
from gemlet.engine.sampler import Sampler
from gemlet.engine.sequence import Sequence

_CANDIDATES = 8  # of a draft model, from which its confidence is judged
_CONFIDENCE_LEVELS = 8

_LONGEST_MATCH = 16
_MOST_MATCHES = 2048  # the latest that are followed further back, which bounds the search in a text that repeats itself

_TRIAL_PERIOD = 32  # steps without drafts, after which one is tried although it is not expected to pay
_TRIAL_RESERVE = 0.5  # of the credit, which trials leave for drafts that are expected to pay
_READING_SHARE = 0.6  # of the credit, which a draft model may spend on catching up

_FIRST_TOKENS = 4  # a model that skips part of a prompt still reads these, since attention relies on them
_LEAST_READ = 32

# Takes a draft model's candidates for the next position, and gives the token to go on with.
Pick = Callable[[Candidates], int]


class Proposer(Protocol):
    def catch_up(self, sequence: Sequence, most: int) -> int | None:
        """Get ready to guess by reading at most `most` tokens. Returns how many it read, or None if it cannot guess."""

    def guesses(self, sequence: Sequence, hidden: Hidden, pick: Pick) -> Iterator[int]:
        """Tokens to follow the sequence, whose last token was sampled from `hidden`. Each is made when asked for."""


class Rate:
    """How often a kind of guess has been right of late."""

    def __init__(self, assumed: float, memory: int) -> None:
        self.value, self._weight, self._memory = assumed, 4, memory

    def add(self, right: bool) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (right - self.value) / self._weight


class Acceptance:
    """Copies by the length of their match, and a draft model's guesses by its confidence."""

    def __init__(self) -> None:
        self.copies = [Rate(length**1.5 / (length**1.5 + 6), 32) for length in range(_LONGEST_MATCH + 1)]
        self.guesses = [Rate((level + 0.5) / _CONFIDENCE_LEVELS, 64) for level in range(_CONFIDENCE_LEVELS)]


class DraftHistory:
    """What an engine has learnt about drafts, which outlives its replies."""

    def __init__(self, clock: Clock) -> None:
        self.budget = DraftBudget(clock)
        self.acceptance: defaultdict[bool, Acceptance] = defaultdict(Acceptance)  # by whether a reply is sampled
        self.idle_steps = 0  # since the last drafts


class _Guess(NamedTuple):
    token: int
    rate: Rate


class _Plan(NamedTuple):
    copied: int = 0  # drafts to take from the copy, unless the model makes some
    ask_model: bool = False
    trial: bool = False


class Drafter:
    """One reply's drafts."""

    def __init__(self, history: DraftHistory, model: Proposer | None, sampler: Sampler) -> None:
        self._history, self._budget, self._model, self._sampler = history, history.budget, model, sampler
        self._acceptance = history.acceptance[sampler.draws]
        self._model_rate = Rate(0.65, 24)  # on this text, whatever its confidence
        self._pace = 1.0  # what a token has cost of late, drafts included, and so what one more is worth
        self._searched = -1  # the length of the sequence that `_copies` are for
        self._copies: list[_Guess] = []
        self._guesses: list[_Guess] = []  # the model's
        self._cost, self._trial = 0.0, False  # of the drafts in hand
        self._mean_cost = self._mean_tokens = 1.0
        self._budget.open_reply()

    def would_propose(self, sequence: Sequence, most: int) -> bool:
        plan = self._plan(sequence, min(most, self._budget.costs.most_drafts))
        return plan.ask_model or plan.copied > 0

    def propose(self, sequence: Sequence, hidden: Hidden, most: int) -> list[int]:
        budget = self._budget
        plan = self._plan(sequence, most := min(most, budget.costs.most_drafts))
        self._guesses, self._trial = [], plan.trial
        chosen = self._copies[: plan.copied]
        if plan.ask_model and self._ask_model(sequence, hidden, 1 if plan.trial else most):
            chosen = self._guesses[: 1 if plan.trial else self._best_run(_chances(self._guesses))[1]]
        self._cost = len(self._guesses) * budget.costs.work["guess"].value + self._row_cost(0, len(chosen))
        return [guess.token for guess in chosen]

    def send(self, count: int) -> None:
        """So many of the proposed drafts are in the step."""
        self._budget.drafts += count

    def learn(self, said: list[int]) -> None:
        """`said` are the tokens that the step gave. They also judge the guesses that were not worth a row."""
        for guess, right in _judged(self._copies, said):
            guess.rate.add(right)
        for guess, right in _judged(self._guesses, said):
            guess.rate.add(right)
            self._model_rate.add(right)
        accepted = len(said) - 1
        self._budget.earn(accepted)
        if not self._cost:
            self._history.idle_steps += 1
        elif not self._trial or accepted <= self._cost:  # a trial that paid is followed by another
            self._history.idle_steps = 0
        self._mean_cost += (1 + self._cost - self._mean_cost) / 16
        self._mean_tokens += (len(said) - self._mean_tokens) / 16
        self._pace = min(1.0, self._mean_cost / self._mean_tokens)
        self._copies, self._guesses = [], []

    def _plan(self, sequence: Sequence, most: int) -> _Plan:
        budget = self._budget
        if budget.credit <= 0 or not most:
            return _Plan()
        if self._searched != sequence.length:
            start = budget.clock.now()
            self._copies, self._searched = self._copy(sequence.tokens), sequence.length
            budget.spend(start, "search")
        copy_gain, copied = self._best_run(_chances(self._copies[:most]))
        if self._model and self._further_gain(1.0, 0, most) > copy_gain:
            return _Plan(copied, ask_model=True)
        if copied or self._history.idle_steps < _TRIAL_PERIOD:
            return _Plan(copied)
        # Without trials, nothing would correct a cost that was measured at a bad moment, or notice an easier text.
        spare = budget.credit - _TRIAL_RESERVE - self._row_cost(0, 1)
        if self._copies and self._copies[0].rate.value > 0.5:
            return _Plan(int(spare > 0), trial=True)
        return _Plan(ask_model=self._model is not None and spare > budget.costs.work["guess"].value, trial=True)

    def _ask_model(self, sequence: Sequence, hidden: Hidden, most: int) -> bool:
        """Fill `_guesses` for as long as another is expected to pay."""
        assert self._model
        budget, guesses = self._budget, self._guesses
        start = budget.clock.now()
        read = self._model.catch_up(sequence, int(_READING_SHARE * budget.credit / budget.costs.work["read"].value))
        if read is None:
            budget.spend(start, "search")
            return False
        if read:
            budget.spend(start, "read", read)
            start = budget.clock.now()
        confidence, chance = 1.0, 1.0

        def pick(found: Candidates) -> int:
            nonlocal confidence
            token, confidence = self._sampler.predict(found, [guess.token for guess in guesses])
            return token

        for token in self._model.guesses(sequence, hidden, pick):
            rate = self._acceptance.guesses[min(int(confidence * _CONFIDENCE_LEVELS), _CONFIDENCE_LEVELS - 1)]
            guesses.append(_Guess(token, rate))
            chance *= rate.value
            done = self._further_gain(chance, len(guesses), most) <= 0
            budget.spend(start, "guess")
            if done:
                break
            start = budget.clock.now()
        return bool(guesses)

    def _further_gain(self, chance: float, made: int, most: int) -> float:
        """Of more guesses from the model, after `made` that are all right with this `chance`."""
        chances = [self._model_rate.value] * (most - made)
        return self._best_run(chances, self._budget.costs.work["guess"].value, chance, made)[0]

    def _best_run(self, chances: list[float], each: float = 0, chance: float = 1, made: int = 0) -> tuple[float, int]:
        """The greatest expected gain from the first so many drafts, which cost `each` and a row, and their number."""
        best, gain = (0.0, 0), 0.0
        for count, own in enumerate(chances, 1):
            chance *= own
            gain += chance * self._pace - each
            best = max(best, (gain - self._row_cost(made, count), count))
        return best

    def _row_cost(self, made: int, count: int) -> float:
        rows, first = self._budget.costs.rows, self._budget.drafts + made
        return rows[first + count] - rows[first]

    def _copy(self, tokens: Tokens) -> list[_Guess]:
        """What followed the longest, and then the latest, earlier occurrence of the last few tokens."""
        ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        if not len(ends):
            return []
        while matched < _LONGEST_MATCH:
            longer = ends[ends >= matched]
            longer = longer[tokens[longer - matched] == tokens[-1 - matched]]
            if not len(longer):
                break
            ends, matched = longer[-_MOST_MATCHES:], matched + 1
        # A match that runs into the present is a cycle. Each draft that is right makes the match one longer.
        following: list[int] = tokens[ends[-1] + 1 :][:MOST_DRAFTED].tolist()
        copies = []
        for index in range(MOST_DRAFTED):
            if (token := following[index % len(following)]) < 0:
                break
            copies.append(_Guess(token, self._acceptance.copies[min(matched + index, _LONGEST_MATCH)]))
        return copies


NewDrafter = Callable[[Sampler], Drafter]


def _chances(guesses: list[_Guess]) -> list[float]:
    return [guess.rate.value for guess in guesses]


def _judged(guesses: list[_Guess], said: list[int]) -> Iterator[tuple[_Guess, bool]]:
    """Up to the first wrong one."""
    for guess, token in zip(guesses, said, strict=False):
        yield guess, guess.token == token
        if guess.token != token:
            return


class SmallerModel:
    """Drafts with a model that has the same vocabulary. It follows one sequence at a time.

    Of a prompt that is too long for the budget or for its own context, it reads only the first tokens and the end.
    """

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self._backend, self._vocab_size = backend, vocab_size
        self._runner = ModelRunner(backend)
        self._sequence = self._followed = Sequence(Pages(backend))
        self._skipped = 0  # tokens of the followed sequence

    def catch_up(self, sequence: Sequence, most: int) -> int | None:
        # Taking turns would read each prompt again at every step. A sequence that has ended holds no positions.
        if sequence.images or (sequence is not self._followed and self._followed.computed):
            return None
        if sequence.scope != self._followed.scope:  # or its speed would tell one tenant of another's prompt
            self._sequence, self._skipped = Sequence(Pages(self._backend)), 0
        if (skipped := self._to_skip(sequence.tokens, most)) is None:
            return None
        tokens, own = _without(sequence.tokens, skipped), self._sequence
        if tokens.max() >= self._backend.spec.vocab_size:
            return None
        # Until the sequence is in order again, an interruption leaves an empty one behind.
        self._sequence = Sequence(Pages(self._backend))
        kept = self._reusable(own, tokens)
        own.replace(tokens)
        if kept:
            own.computed = kept  # nothing else holds its pages, so it may write over them
        else:
            own.resume(None, 0)
        self._sequence, self._followed, self._skipped = own, sequence, skipped
        if own.length - kept <= MOST_DRAFTED + 1:  # so few go with the first guess
            return 0
        while own.computed < own.length - 1:
            self._step(min(own.length - 1, own.computed + self._backend.step_rows))
        return own.computed - kept

    def guesses(self, sequence: Sequence, hidden: Hidden, pick: Pick) -> Iterator[int]:
        own = self._sequence
        while (token := pick(self._step(own.length)[0])) < self._vocab_size:
            yield token
            own.append([token])

    def _to_skip(self, tokens: Tokens, most: int) -> int | None:
        """How many tokens to leave out, so that at most `most` are left to read."""
        whole, room = len(tokens), self._backend.spec.context - MOST_DRAFTED
        longest = whole if whole <= room else room // 2
        seen = _without(tokens, self._skipped)
        kept = self._reusable(self._sequence, seen)
        goes_on = not self._skipped or kept > _LEAST_READ // 2
        if goes_on and len(seen) <= room and len(seen) - kept <= max(most, MOST_DRAFTED + 1):
            # It starts again with more of the prompt once that takes only a small part of what it has gained.
            more = min(longest, 4 * len(seen))
            if self._skipped and more >= min(whole, 2 * len(seen)) and 3 * more <= most:
                return whole - more
            return self._skipped
        length = min(longest, most)
        return whole - length if length >= min(whole, _LEAST_READ) else None

    def _reusable(self, own: Sequence, tokens: Tokens) -> int:
        """How many of the positions that `own` has computed serve for `tokens` too."""
        return Match().consider(own.snapshot(), Prefix(tokens[:-1], self._backend.spec.window, SHARED)).length

    def _step(self, end: int) -> list[Candidates]:
        own = self._sequence
        part = Slice(own, end, int(end == own.length), own.length - 1 - own.slack)
        found = self._backend.step(self._runner.batch([part]), [Choice(_CANDIDATES)] if part.wanted else [])
        own.computed = end
        return found


def _without(tokens: Tokens, skipped: int) -> Tokens:
    return np.concatenate([tokens[:_FIRST_TOKENS], tokens[_FIRST_TOKENS + skipped :]])


class AssistantModel:
    """Drafts with a Gemma 4 assistant, which reads the target's own pages."""

    def __init__(self, assistant: Assistant) -> None:
        self._assistant = assistant

    def catch_up(self, sequence: Sequence, most: int) -> int:
        return 0

    def guesses(self, sequence: Sequence, hidden: Hidden, pick: Pick) -> Iterator[int]:
        def pick_from(logits: Floats) -> int:
            scored = np.flatnonzero(logits != -np.inf).astype(np.int32)
            return pick(best_of(Candidates(scored, logits[scored]), _CANDIDATES))

        tables, last = sequence.reserve(sequence.computed), int(sequence.tokens[-1])
        for token, _ in self._assistant.drafts(tables, sequence.computed, last, hidden(), pick_from):
            yield token

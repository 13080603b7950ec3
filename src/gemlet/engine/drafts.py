"""Guessing the next few tokens, so that one step can check them all.

A guess counts only if it is the very token that the sampler then draws, so drafts change the speed and nothing else.
"""

from typing import Protocol

import numpy as np

from gemlet.backends.assistant import Assistant
from gemlet.backends.base import Backend, Choice, Hidden
from gemlet.engine.cache.pages import Pages
from gemlet.engine.cache.snapshots import Match, Tokens
from gemlet.engine.model_runner import ModelRunner, Slice
from gemlet.engine.sequence import Sequence

MOST_DRAFTED = 7  # with the newest token that makes 8 rows, the most that the kernels multiply straight from storage

_LONGEST_MATCH = 24


class Proposer(Protocol):
    def propose(self, sequence: Sequence, hidden: Hidden, count: int) -> list[int]:
        """At most `count` tokens to follow the sequence, whose last token was sampled from `hidden`."""


class Drafter:
    """One reply's guesses, and how well they have gone."""

    def __init__(self, model: Proposer | None) -> None:
        self._model = model
        self._least_match = 4  # tokens that must repeat before their continuation is copied
        self._model_count = 3
        self._model_pause = self._next_pause = 0  # steps
        self._copied = False

    def propose(self, sequence: Sequence, hidden: Hidden, most: int) -> list[int]:
        drafts = self._copy(sequence.tokens, most)
        self._copied = bool(drafts)
        if drafts or not self._model:
            return drafts
        if self._model_pause:
            self._model_pause -= 1
            return []
        return self._model.propose(sequence, hidden, min(most, self._model_count))

    def would_propose(self, sequence: Sequence) -> bool:
        return bool(self._model and not self._model_pause) or bool(self._copy(sequence.tokens, 1))

    def learn(self, proposed: int, accepted: int) -> None:
        if self._copied:
            change = -1 if accepted == proposed else 0 if 2 * accepted >= proposed else 2
            self._least_match = min(max(self._least_match + change, 3), 16)
        elif accepted:
            self._model_count = proposed + 1 if accepted == proposed else accepted + 1
            self._next_pause = 0
        else:
            self._model_count = max(1, proposed - 1)
            self._model_pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, 32)

    def _copy(self, tokens: Tokens, most: int) -> list[int]:
        """What followed the longest, and then the latest, earlier occurrence of the last few tokens."""
        ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        while len(ends) and matched < _LONGEST_MATCH:
            longer = ends[ends >= matched]
            longer = longer[tokens[longer - matched] == tokens[-1 - matched]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched < self._least_match:
            return []
        # The longer the match, the likelier it is to go on. One that runs into the present is a cycle.
        count = min(most, 1 + 2 * (matched - self._least_match))
        following: list[int] = np.resize(tokens[ends[-1] + 1 :][:count], count).tolist()
        return following[: next((index for index, token in enumerate(following) if token < 0), count)]


class SmallerModel:
    """Drafts greedily with a model that has the same vocabulary. It follows one sequence at a time."""

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        self._backend, self._vocab_size = backend, vocab_size
        self._runner = ModelRunner(backend)
        self._sequence = self._followed = Sequence(Pages(backend))

    def propose(self, sequence: Sequence, hidden: Hidden, count: int) -> list[int]:
        spec, own = self._backend.spec, self._sequence
        if sequence.images or sequence.length + count > spec.context or sequence.tokens.max() >= spec.vocab_size:
            return []
        # Taking turns would read each prompt again at every step. A sequence that has ended holds no positions.
        if sequence is not self._followed and self._followed.computed:
            return []
        self._followed = sequence
        # Until the sequence is in order again, an interruption leaves an empty one behind.
        self._sequence = Sequence(Pages(self._backend))
        snapshot = own.snapshot()
        own.replace(sequence.tokens)
        match = Match().consider(snapshot, own.prefix())
        if match.snapshot:
            own.computed = match.length  # nothing else holds its pages, so it may write over them
        else:
            own.resume(None, 0)
        for _ in range(count):
            token = self._best_after(own)
            if token >= self._vocab_size:
                break
            own.append([token])
        self._sequence = own
        drafts: list[int] = own.tokens[sequence.length :].tolist()
        return drafts

    def _best_after(self, sequence: Sequence) -> int:
        while True:
            end = self._runner.end_of(sequence, self._backend.step_rows)
            part = Slice(sequence, end, int(end == sequence.length), sequence.length - 1 - sequence.slack)
            found = self._backend.step(self._runner.batch([part]), [Choice(1)] if part.wanted else [])
            sequence.computed = end
            if found and found[0].ids is not None:
                return int(found[0].ids[0])


class AssistantModel:
    """Drafts with a Gemma 4 assistant, which reads the target's own pages."""

    def __init__(self, assistant: Assistant) -> None:
        self._assistant = assistant

    def propose(self, sequence: Sequence, hidden: Hidden, count: int) -> list[int]:
        return self._assistant.propose(
            sequence.reserve(sequence.computed), sequence.computed, int(sequence.tokens[-1]), hidden(), count
        )

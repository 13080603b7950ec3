"""Guessing the next few tokens, so that one step can check them all.

A guess counts only if it is the very token that the sampler then draws, so drafts change the speed and nothing else.
"""

from collections import abc
from typing import Protocol

import numpy as np

from gemlet.backends.base import Backend, Floats, PageRun
from gemlet.engine.batch import Stepper
from gemlet.engine.cache.pages import Pages
from gemlet.engine.cache.snapshots import Keys, Match
from gemlet.engine.head import Shortlist, logits_for
from gemlet.engine.sampler import Want, best_of
from gemlet.engine.sequence import Sequence

MOST_DRAFTED = 7  # with the newest token that makes 8 rows, the most that the kernels multiply straight from storage

_LONGEST_MATCH = 24


class Proposer(Protocol):
    def propose(self, sequence: Sequence, hidden: Floats, count: int) -> list[int]:
        """At most `count` tokens to follow the sequence, whose last token was sampled from `hidden`."""


class Drafter:
    """One reply's guesses, and how well they have gone."""

    def __init__(self, model: Proposer | None) -> None:
        self._model = model
        self._least_match = 4  # tokens that must repeat before their continuation is copied
        self._model_count = 3
        self._model_pause = self._next_pause = 0  # steps
        self._copied = False

    def propose(self, sequence: Sequence, hidden: Floats, most: int) -> list[int]:
        drafts = self._copy(sequence.keys, most)
        self._copied = bool(drafts)
        if drafts or not self._model:
            return drafts
        if self._model_pause:
            self._model_pause -= 1
            return []
        return self._model.propose(sequence, hidden, min(most, self._model_count))

    def would_propose(self, sequence: Sequence) -> bool:
        return bool(self._model and not self._model_pause) or bool(self._copy(sequence.keys, 1))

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

    def _copy(self, keys: Keys, most: int) -> list[int]:
        """What followed the longest, and then the latest, earlier occurrence of the last few tokens."""
        ends, matched = np.flatnonzero(keys[:-1] == keys[-1]), 1
        while len(ends) and matched < _LONGEST_MATCH:
            longer = ends[ends >= matched]
            longer = longer[keys[longer - matched] == keys[-1 - matched]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched < self._least_match:
            return []
        # The longer the match, the likelier it is to go on. One that runs into the present is a cycle.
        count = min(most, 1 + 2 * (matched - self._least_match))
        following: list[int] = np.resize(keys[ends[-1] + 1 :][:count], count).tolist()
        return following[: next((index for index, key in enumerate(following) if key < 0), count)]


class SmallerModel:
    """Drafts greedily with a model that has the same vocabulary. It follows one sequence at a time."""

    def __init__(self, backend: Backend, shortlist: Shortlist | None, vocab_size: int) -> None:
        self._backend, self._shortlist, self._vocab_size = backend, shortlist, vocab_size
        self._stepper = Stepper(backend)
        self._sequence = self._followed = Sequence(Pages(backend))

    def propose(self, sequence: Sequence, hidden: Floats, count: int) -> list[int]:
        spec, own = self._backend.spec, self._sequence
        if sequence.images or sequence.length + count > spec.context or sequence.keys.max() >= spec.vocab_size:
            return []
        # Taking turns would read each prompt again at every step. A sequence that has ended holds no positions.
        if sequence is not self._followed and self._followed.done:
            return []
        self._followed = sequence
        # Until the sequence is in order again, an interruption leaves an empty one behind.
        self._sequence = Sequence(Pages(self._backend))
        snapshot = own.snapshot()
        own.replace(sequence.keys)
        match = Match().consider(snapshot, own.search())
        if match.snapshot:
            own.done = match.length  # nothing else holds its pages, so it may write over them
        else:
            own.resume(None, 0)
        for _ in range(count):
            *_, state = self._stepper.read(own, own.length - 1, self._backend.step_rows)
            (logits,) = logits_for(self._backend, self._shortlist, state, [Want(1, np.empty(0, np.int32))], [None])
            token = int(best_of(logits, 1)[0][0])
            if token >= self._vocab_size:
                break
            own.append([token])
        self._sequence = own
        drafts: list[int] = own.keys[sequence.length :].tolist()
        return drafts


class Assistant(Protocol):
    def propose(
        self, tables: abc.Sequence[PageRun], length: int, token: int, hidden: Floats, count: int
    ) -> list[int]: ...


class AssistantModel:
    """Drafts with a Gemma 4 assistant, which reads the target's own pages."""

    def __init__(self, assistant: Assistant) -> None:
        self._assistant = assistant

    def propose(self, sequence: Sequence, hidden: Floats, count: int) -> list[int]:
        return self._assistant.propose(
            sequence.reserve(sequence.done), sequence.done, int(sequence.keys[-1]), hidden, count
        )

"""Guessing the next few tokens, so that one step can check them all.

A guess counts only if it is the very token that the sampler then draws, so drafts change the speed and nothing else.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from gemlet.backends.base import Backend, Floats, PageRun
from gemlet.engine.head import Shortlist, logits_for
from gemlet.engine.pages import Pages
from gemlet.engine.points import Keys, Match
from gemlet.engine.sampling import Want, best_of
from gemlet.engine.stepping import Stepper
from gemlet.engine.tape import Tape

MOST_DRAFTED = 7  # with the newest token that makes 8 rows, the most that the kernels multiply straight from storage

_LONGEST_MATCH = 24


class Proposer(Protocol):
    def propose(self, tape: Tape, hidden: Floats, count: int) -> list[int]:
        """At most `count` tokens to follow the tape, whose last token was sampled from `hidden`."""


class Drafter:
    """One reply's guesses, and how well they have gone."""

    def __init__(self, model: Proposer | None) -> None:
        self._model = model
        self._least_match = 4  # tokens that must repeat before their continuation is copied
        self._model_count = 3
        self._model_pause = self._next_pause = 0  # steps
        self._copied = False

    def propose(self, tape: Tape, hidden: Floats, most: int) -> list[int]:
        drafts = self._copy(tape.keys, most)
        self._copied = bool(drafts)
        if drafts or not self._model:
            return drafts
        if self._model_pause:
            self._model_pause -= 1
            return []
        return self._model.propose(tape, hidden, min(most, self._model_count))

    def would_propose(self, tape: Tape) -> bool:
        return bool(self._model and not self._model_pause) or bool(self._copy(tape.keys, 1))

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
        self._tape = self._followed = Tape(Pages(backend))

    def propose(self, tape: Tape, hidden: Floats, count: int) -> list[int]:
        spec, own = self._backend.spec, self._tape
        if tape.views or tape.length + count > spec.context or tape.keys.max() >= spec.vocab_size:
            return []
        # Taking turns would read each prompt again at every step. A tape that has ended holds no positions.
        if tape is not self._followed and self._followed.done:
            return []
        self._followed = tape
        # Until the tape is in order again, an interruption leaves an empty one behind.
        self._tape = Tape(Pages(self._backend))
        point = own.point()
        own.replace(tape.keys)
        match = Match().consider(point, own.search())
        if match.point:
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
        self._tape = own
        drafts: list[int] = own.keys[tape.length :].tolist()
        return drafts


class Assistant(Protocol):
    def propose(self, tables: Sequence[PageRun], length: int, token: int, hidden: Floats, count: int) -> list[int]: ...


class AssistantModel:
    """Drafts with a Gemma 4 assistant, which reads the target's own pages."""

    def __init__(self, assistant: Assistant) -> None:
        self._assistant = assistant

    def propose(self, tape: Tape, hidden: Floats, count: int) -> list[int]:
        return self._assistant.propose(tape.reserve(tape.done), tape.done, int(tape.keys[-1]), hidden, count)

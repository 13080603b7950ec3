"""Starting a decode step before the engine has laid it out, so that the card does not wait for Python.

The engine's next step gets the results only if it is the very step that was started. Otherwise nothing is lost but
time: what was written is the position after each sequence's last, which that sequence writes again before it reads it.
"""

from collections.abc import Sequence
from weakref import ref

import numpy as np

from gemlet.backends.base import LOCAL, PAGE_TOKENS, Batch, Choice, Ints
from gemlet.backends.cuda.program import Program
from gemlet.backends.cuda.steps import Results, Step


class Ahead:
    """A run of steps that differ only in their tokens and positions, which ends where a sequence needs a new page."""

    def __init__(
        self, step: Step, program: Program, batch: Batch, choices: Sequence[Choice | None], window: int | None
    ) -> None:
        self._step, self._window, self._constant = step, window, _constant_part(program, batch, choices)
        self._positions, self._ranges = batch.positions.copy(), batch.key_ranges.copy()
        self._left = PAGE_TOKENS - 1 - int((batch.positions % PAGE_TOKENS).max())
        self._started: Ints | None = None  # its tokens

    def start(self, tokens: Sequence[int]) -> None:
        follows = self._started is None and len(tokens) == len(self._positions) and self._step.is_latest
        if not (follows and self._left and self._constant and self._step.shape.decoding and self._step.is_graph):
            return
        left, self._left = self._left, 0  # in case of Ctrl-C
        self._positions += 1
        self._ranges[:, 1] += 1
        if self._window:
            np.maximum(self._positions - (self._window - 1), 0, out=self._ranges[LOCAL, 0])
        given = np.array(tokens, np.int32)
        self._step.restart(given, self._positions, self._ranges)
        self._started, self._left = given, left - 1

    def results_for(self, program: Program, batch: Batch, choices: Sequence[Choice | None]) -> Results | None:
        started, self._started = self._started, None
        if started is None or not self._step.is_latest or self._constant != _constant_part(program, batch, choices):
            return None
        pairs = (started, batch.tokens), (self._positions, batch.positions), (self._ranges, batch.key_ranges)
        return self._step.wait() if all(np.array_equal(*pair) for pair in pairs) else None


def _constant_part(program: Program, batch: Batch, choices: Sequence[Choice | None]) -> tuple[object, ...]:
    """Empty if the step has something that changes with every token. A sequence is known by its last pages."""
    plain = [each.top_k for each in choices if each and each.allowed is None and each.penalties is None]
    if len(plain) != len(batch.tokens) or batch.supplied is not None:
        return ()
    pages = [ref(run.pages[-1]) for table in batch.tables for run in table if run.pages]
    return ref(program), plain, pages, batch.owners.tolist(), batch.survivors[-1]

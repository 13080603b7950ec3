"""A card's memory for the steps of one model, which never run at once."""

import numpy as np
from torch import Tensor

from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.plans import Span

_DESCRIPTION_BYTES = 1 << 20  # at first
_STAGED_BYTES = 2 << 20  # larger results come back through ordinary memory


class Workspace:
    def __init__(self, card: Card, size: int = 0) -> None:
        self.card = card
        self.generation = 0  # growing changes it, and voids every graph
        self.claims = 0
        self.buffers = card.allocate(size)
        self.results = card.staging(_STAGED_BYTES)
        self._busy = False
        self._make_description(_DESCRIPTION_BYTES)

    def claim(self) -> None:
        """Before a step writes here. One that was run ahead, or interrupted, may still be copying from the host."""
        self.settle()
        self.claims += 1
        self._busy = True

    def settle(self) -> None:
        if self._busy:
            self.card.synchronize()
            self._busy = False

    def reserve(self, size: int, words: int) -> None:
        if size > len(self.buffers):
            self.generation += 1
            self.buffers = self.card.allocate(0)
            self.card.release_unused()
            self.buffers = self.card.allocate(size)
        if words > len(self.words):
            self.generation += 1
            self._make_description(8 * words)

    def view(self, span: Span) -> Tensor:
        return self.buffers[span.offset : span.offset + span.size]

    def _make_description(self, size: int) -> None:
        self.description, self.staged = self.card.allocate(size), self.card.staging(size)
        self.words = self.staged.numpy().view(np.int32)

"""Logits for the wanted rows of a step: from the shortlist where that suffices, else from the whole head."""

from collections.abc import Sequence
from typing import Protocol

from gemlet.backends.base import Backend, Floats, Ints
from gemlet.engine.sampling import Logits, Want

# Rescoring scattered rows reads far more than their own bytes, so past this many the whole head is no slower.
_MOST_PENALISED = 4096


class Shortlist(Protocol):
    @property
    def max_top_k(self) -> int: ...

    def candidates(self, hidden: Floats, wants: Sequence[Want]) -> Sequence[tuple[Ints, Floats]]:
        """For each row, token ids and their exact logits."""


def logits_for(
    backend: Backend, shortlist: Shortlist | None, hidden: Floats, wants: Sequence[Want | None]
) -> list[Logits]:
    most = shortlist.max_top_k if shortlist else 0
    short = {row: want for row, want in enumerate(wants) if want and want.top_k <= most}
    short = {row: want for row, want in short.items() if len(want.also) <= _MOST_PENALISED}
    found: dict[int, Logits] = {}
    if shortlist and short:
        candidates = shortlist.candidates(hidden[list(short)], list(short.values()))
        found = {row: Logits(values, ids) for row, (ids, values) in zip(short, candidates, strict=True)}
    if whole := [row for row in range(len(wants)) if row not in short]:
        found.update(zip(whole, map(Logits, backend.logits(hidden[whole])), strict=True))
    return [found[row] for row in range(len(wants))]

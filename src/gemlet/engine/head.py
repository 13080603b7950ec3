"""Logits for the wanted rows of a step: from the shortlist where that suffices, else from the whole head."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from gemlet.backends.base import Backend, Floats, Ints
from gemlet.engine.adapting import Adaptation
from gemlet.engine.sampling import Logits, Want

# Rescoring scattered rows reads far more than their own bytes, so past this many the whole head is no slower.
_MOST_PENALISED = 4096


class Shortlist(Protocol):
    @property
    def max_top_k(self) -> int: ...

    def candidates(self, hidden: Floats, wants: Sequence[Want]) -> Sequence[tuple[Ints, Floats]]:
        """For each row, token ids and their exact logits."""


def logits_for(
    backend: Backend,
    shortlist: Shortlist | None,
    hidden: Floats,
    wants: Sequence[Want | None],
    adapters: Sequence[Adaptation | None],
) -> list[Logits]:
    most = shortlist.max_top_k if shortlist else 0
    short = {row: _with_rows(want, adapters[row]) for row, want in enumerate(wants) if want and want.top_k <= most}
    short = {row: want for row, want in short.items() if len(want.also) <= _MOST_PENALISED}
    found: dict[int, Logits] = {}
    if shortlist and short:
        candidates = shortlist.candidates(hidden[list(short)], list(short.values()))
        for row, (ids, values) in zip(short, candidates, strict=True):
            if adapter := adapters[row]:
                adapter.correct(hidden[row], values, ids)
            found[row] = Logits(values, ids)
    if whole := [row for row in range(len(wants)) if row not in short]:
        logits = whole_head(backend, hidden[whole], [adapters[row] for row in whole])
        found.update(zip(whole, map(Logits, logits), strict=True))
    return [found[row] for row in range(len(wants))]


def whole_head(backend: Backend, hidden: Floats, adapters: Sequence[Adaptation | None]) -> Floats:
    logits = backend.logits(hidden)
    for row, adapter in enumerate(adapters):
        if adapter:
            adapter.correct(hidden[row], logits[row])
    return logits


def _with_rows(want: Want, adapter: Adaptation | None) -> Want:
    """The shortlist knows only the old values of the rows that an adapter replaces, so those are always listed."""
    return want._replace(also=np.union1d(want.also, adapter.head_ids)) if adapter and len(adapter.head_ids) else want

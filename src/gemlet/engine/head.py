"""Logits for the wanted rows of a step: a few candidates where they suffice, else the whole head."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from gemlet.backends.base import Backend, Batch, Choice, Chooser, Floats, Ints
from gemlet.engine.adapter import LoadedAdapter
from gemlet.engine.sampler import Logits, Want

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
    adapters: Sequence[LoadedAdapter | None],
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
    return _completed(backend, found, hidden, adapters)


def step_to_candidates(
    backend: Chooser, batch: Batch, choices: Sequence[Choice | None], adapters: Sequence[LoadedAdapter | None]
) -> tuple[Floats, list[Logits]]:
    """The hidden states and the logits of a step, on a back end that ranks tokens itself."""

    def suits(choice: Choice | None, adapter: LoadedAdapter | None) -> bool:
        # The back end's head does not have the rows that an adapter replaces.
        return bool(choice and choice.top_k <= backend.most_top_k and not (adapter and len(adapter.head_ids)))

    asked = [choice if suits(choice, adapter) else None for choice, adapter in zip(choices, adapters, strict=True)]
    hidden, candidates = backend.choose(batch, asked if len(asked) <= backend.most_chosen_rows else ())
    found = {row: Logits(each.logits, each.ids, ranked=True) for row, each in enumerate(candidates) if each}
    return hidden, _completed(backend, found, hidden, adapters)


def _completed(
    backend: Backend, found: dict[int, Logits], hidden: Floats, adapters: Sequence[LoadedAdapter | None]
) -> list[Logits]:
    if whole := [row for row in range(len(adapters)) if row not in found]:
        logits = whole_head(backend, hidden[whole], [adapters[row] for row in whole])
        found.update(zip(whole, map(Logits, logits), strict=True))
    return [found[row] for row in range(len(adapters))]


def whole_head(backend: Backend, hidden: Floats, adapters: Sequence[LoadedAdapter | None]) -> Floats:
    logits = backend.logits(hidden)
    for row, adapter in enumerate(adapters):
        if adapter:
            adapter.correct(hidden[row], logits[row])
    return logits


def _with_rows(want: Want, adapter: LoadedAdapter | None) -> Want:
    """The shortlist knows only the old values of the rows that an adapter replaces, so those are always listed."""
    return want._replace(also=np.union1d(want.also, adapter.head_ids)) if adapter and len(adapter.head_ids) else want

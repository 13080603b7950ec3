"""From logits on the host to ranked candidates. A back end uses this for whatever it does not rank on its device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from gemlet.backends.base import Candidates, Choice, Floats, Ints, Penalties

_NO_IDS = np.empty(0, np.int32)


def always_listed(choice: Choice) -> Ints:
    """The tokens that may be among the best although the head scores them low. A partial list must hold them."""
    ids = choice.penalties.ids if choice.penalties else _NO_IDS
    return np.union1d(ids, choice.head_rows.ids) if choice.head_rows else ids


def rank_rows(
    hidden: Floats,
    choices: Sequence[Choice],
    whole_head: Callable[[Floats], Floats],
    listed: Mapping[int, Candidates],
    ranked: Mapping[int, Candidates],
) -> list[Candidates]:
    """The result of a step. Rows that are neither `ranked` already nor `listed` in part go through `whole_head`."""
    unranked = dict(listed)
    if rest := [row for row in range(len(choices)) if row not in listed and row not in ranked]:
        unranked.update(zip(rest, (Candidates(None, logits) for logits in whole_head(hidden[rest])), strict=True))
    results = []
    for row, choice in enumerate(choices):
        state = partial(hidden.__getitem__, row)
        if not np.isfinite(state()).all():  # a soft cap would hide an infinity
            results.append(not_finite())
        elif row in ranked:
            results.append(ranked[row]._replace(hidden=state))
        else:
            results.append(rank(unranked[row]._replace(hidden=state), choice))
    return results


def rank(found: Candidates, choice: Choice) -> Candidates:
    """`found` are the head's own logits: of the whole vocabulary, or of allowed tokens among which are the best."""
    if choice.head_rows:
        assert found.hidden
        choice.head_rows.correct(found.hidden(), found.logits, found.ids)
    return best_of(constrained(found, choice), choice.top_k) if choice.top_k else found


def constrained(found: Candidates, choice: Choice) -> Candidates:
    """The allowed tokens, with their logits after penalties."""
    ids, logits, hidden = found
    if choice.allowed is not None and ids is None:
        ids = np.flatnonzero(choice.allowed).astype(np.int32)
        logits = logits[ids]
    return Candidates(ids, _penalised(ids, logits, choice.penalties) if choice.penalties else logits, hidden)


def best_of(found: Candidates, count: int) -> Candidates:
    """The `count` greatest, in order. The lower id wins a tie, so a shortlist and the whole head agree."""
    ids, logits, hidden = found
    if len(logits) % 64 == 0 and len(logits) >= 256 * count:
        # The best values lie in the columns with the best maxima, so one vectorised pass rules out most of them.
        peaks = logits.reshape(64, -1).max(axis=0)
        if not np.isfinite(peaks).all():
            return not_finite()
        floor = np.partition(peaks, -count)[-count]
        places = (np.flatnonzero(peaks >= floor) + len(peaks) * np.arange(64)[:, None]).ravel()
        places = places[logits[places] >= floor]
    elif np.isfinite(logits).all():
        count = min(count, len(logits))
        places = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    else:
        return not_finite()
    ids, logits = places.astype(np.int32) if ids is None else ids[places], logits[places]
    order = np.lexsort((ids, -logits))[:count]
    return Candidates(ids[order], logits[order], hidden)


def not_finite() -> Candidates:
    """Not an exception, since it is no concern of a step's other rows."""
    return Candidates(np.zeros(1, np.int32), np.full(1, np.nan, np.float32))


def _penalised(ids: Ints | None, logits: Floats, penalties: Penalties) -> Floats:
    places, present = penalties.ids.astype(np.intp), np.arange(len(penalties.ids))
    if ids is not None:
        _, places, present = np.intersect1d(ids, penalties.ids, assume_unique=True, return_indices=True)
    values, factors, logits = logits[places], penalties.factors[present], logits.copy()
    values = np.where(values > 0, values / factors, values * factors)
    logits[places] = values - penalties.penalties[present] + penalties.biases[present]
    return logits

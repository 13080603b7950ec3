"""Comparing a shortlist with the whole head."""

from collections.abc import Callable, Iterator

import numpy as np

from gemlet.backends.base import Backend, Floats
from gemlet.backends.native.shortlist import Search, Shortlist
from gemlet.shortlist.store import Accuracy

LEAST_SAME_TOP = 0.9998
MOST_LOST = 1e-4

_TOP = 64
_ROWS = 32  # at a time, since a row of logits is 1 MiB


def passes(accuracy: Accuracy) -> bool:
    return accuracy.same_top >= LEAST_SAME_TOP * accuracy.positions and accuracy.lost < MOST_LOST


def measure(
    shortlist: Shortlist, backend: Backend, hidden: Floats, advance: Callable[[float], None] = lambda share: None
) -> Accuracy:
    """`advance` hears of each further share of the work."""
    same_top, lost = 0, 0.0
    for start in range(0, len(hidden), _ROWS):
        rows = hidden[start : start + _ROWS]
        for same, share in _compare(shortlist, backend, rows):
            same_top, lost = same_top + same, lost + share
        advance(len(rows) / len(hidden))
    return Accuracy(len(hidden), same_top, lost / len(hidden))


def _compare(shortlist: Shortlist, backend: Backend, hidden: Floats) -> Iterator[tuple[bool, float]]:
    """Greedy decoding has a shorter list than sampling, so each is judged on its own."""
    greedy, sampled = (
        shortlist.candidates(hidden, [Search(top_k, np.empty(0, np.int32))] * len(hidden)) for top_k in (1, _TOP)
    )
    for logits, (ids, scores), (listed, _) in zip(backend.logits(hidden), greedy, sampled, strict=True):
        if not (len(ids) and np.isfinite(logits).all()):
            yield False, 1.0
            continue
        # Any 64 tokens bound the 64th best from below, which spares sorting the whole vocabulary.
        near = np.flatnonzero(logits >= np.sort(logits[listed])[-_TOP:][0])
        top = near[np.argsort(-logits[near], kind="stable")[:_TOP]]
        weights = np.exp(logits[top].astype(np.float64) - logits[top[0]])
        yield bool(ids[scores.argmax()] == top[0]), float(weights[~np.isin(top, listed)].sum() / weights.sum())

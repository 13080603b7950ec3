"""BM25 over passages. Statistics come from the passages searched, so nothing else in the index moves a score."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.documents.retrieval.terms import terms

POSTING = np.dtype([("term", "<u8"), ("passage", "<u4"), ("count", "<u4")])
_K1, _B = 1.2, 0.75


class Postings(NamedTuple):
    lengths: NDArray[np.uint32]  # terms in each passage
    rows: NDArray[np.void]  # of POSTING

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Postings":
        lengths, rows = [], [np.empty(0, POSTING)]
        for number, text in enumerate(texts):
            counts = Counter(terms(text))
            lengths.append(counts.total())
            rows.append(np.array([(key(term), number, count) for term, count in counts.items()], POSTING))
        return cls(np.array(lengths, "<u4"), np.concatenate(rows))

    def matching(self, wanted: Iterable[str]) -> "Postings":
        keys = np.array([key(term) for term in wanted], np.uint64)
        return Postings(self.lengths, self.rows[np.isin(self.rows["term"], keys)])


def scores(matching: Postings) -> NDArray[np.float64]:
    """Of every passage, given the rows of a query's terms. The order of the rows does not change a bit."""
    lengths, rows = matching
    if not len(rows):
        return np.zeros(len(lengths))
    rows = rows[np.argsort(rows["term"], kind="stable")]
    _, holders = np.unique(rows["term"], return_counts=True)
    rarity = np.repeat(_rarity(holders, len(lengths)), holders)
    damping = _K1 * (1 - _B + _B * lengths[rows["passage"]] / (lengths.mean() or 1))
    weights = rarity * (_K1 + 1) * rows["count"] / (rows["count"] + damping)
    return np.bincount(rows["passage"], weights, len(lengths)).astype(np.float64, copy=False)


def full_score(matching: Postings, wanted: int) -> float:
    """What a passage of average length would score if it had each of the query's `wanted` terms once."""
    _, holders = np.unique(matching.rows["term"], return_counts=True)
    return float(_rarity(np.pad(holders, (0, wanted - len(holders))), len(matching.lengths)).sum())


def highest(values: NDArray[np.float64], limit: int) -> list[int]:
    """The positions of the highest values. Ties keep their order."""
    return [int(at) for at in np.argsort(-values, kind="stable")[:limit]]


class Ranking:
    """Searches texts in memory, touching no disk."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._postings = Postings.of(texts)

    def best(self, query: str, limit: int) -> list[tuple[int, float]]:
        """The positions and scores of the best texts. One that shares no term with `query` is left out."""
        found = scores(self._postings.matching(set(terms(query))))
        return [(at, float(found[at])) for at in highest(found, limit) if found[at] > 0]


@lru_cache(maxsize=1 << 16)
def key(term: str) -> int:
    return int.from_bytes(hashlib.blake2b(term.encode(), digest_size=8).digest(), "little")


def _rarity(holders: NDArray[np.intp], passages: int) -> NDArray[np.float64]:
    rarity: NDArray[np.float64] = np.log1p((passages - holders + 0.5) / (holders + 0.5))
    return rarity

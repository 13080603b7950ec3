"""BM25 over passages. Statistics come from the passages searched, so nothing else in the index moves a score."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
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
            rows.append(np.array([(_key(term), number, count) for term, count in counts.items()], POSTING))
        return cls(np.array(lengths, "<u4"), np.concatenate(rows))

    def matching(self, query: str) -> "Postings":
        keys = np.array([_key(term) for term in set(terms(query))], np.uint64)
        return Postings(self.lengths, self.rows[np.isin(self.rows["term"], keys)])


def rank(groups: Sequence[Postings], limit: int) -> list[tuple[int, int, float]]:
    """The best (group, passage, score), given each group's `matching` postings. Ties keep their order."""
    if not any(len(group.rows) for group in groups):
        return []
    starts = np.cumsum([0, *(len(group.lengths) for group in groups)])
    lengths = np.concatenate([group.lengths for group in groups])
    rows = np.concatenate([group.rows for group in groups])
    passages = rows["passage"] + np.repeat(starts[:-1], [len(group.rows) for group in groups])
    _, term, holders = np.unique(rows["term"], return_inverse=True, return_counts=True)
    rarity = np.log1p((len(lengths) - holders + 0.5) / (holders + 0.5))
    damping = _K1 * (1 - _B + _B * lengths[passages] / lengths.mean())
    scores = np.bincount(passages, rarity[term] * (_K1 + 1) * rows["count"] / (rows["count"] + damping))
    best = [at for at in np.argsort(-scores, kind="stable")[:limit] if scores[at] > 0]
    owners = np.searchsorted(starts, best, side="right") - 1
    return [(int(owner), int(at - starts[owner]), float(scores[at])) for owner, at in zip(owners, best, strict=True)]


class Ranking:
    """Searches texts in memory, touching no disk."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._postings = Postings.of(texts)

    def best(self, query: str, limit: int) -> list[tuple[int, float]]:
        """The positions and scores of the best texts. One that shares no term with `query` is left out."""
        return [(number, score) for _, number, score in rank([self._postings.matching(query)], limit)]


@lru_cache(maxsize=1 << 16)
def _key(term: str) -> int:
    return int.from_bytes(hashlib.blake2b(term.encode(), digest_size=8).digest(), "little")

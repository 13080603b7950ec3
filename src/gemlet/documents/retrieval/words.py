"""The postings of a query's terms in a corpus: from the index, and from memory for the documents that it lacks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gemlet.documents.retrieval.bm25 import POSTING, Postings, key
from gemlet.documents.retrieval.index import Index
from gemlet.documents.retrieval.members import Member


class Words:
    """Passages are numbered through the whole corpus, and `starts` has the number of each member's first."""

    def __init__(self, members: Sequence[Member], starts: NDArray[np.int64], index: Index | None) -> None:
        self._members, self._starts, self._index = members, starts, index
        self._lengths = np.frombuffer(b"".join([member.lengths() for member in members]), "<u4")
        self._ids = np.array([-1 if member.id is None else member.id for member in members], np.int64)
        self._in_memory: tuple[list[int], NDArray[np.void]] = [], np.empty(0, POSTING)

    def matching(self, terms: Sequence[str]) -> Postings:
        stored, rows = self._from_index(terms) or (np.zeros(len(self._ids), bool), [])
        others = Postings(self._lengths, self._from_memory(np.flatnonzero(~stored).tolist())).matching(terms)
        return Postings(self._lengths, np.concatenate([*rows, others.rows]))

    def _from_index(self, terms: Sequence[str]) -> tuple[NDArray[np.bool_], list[NDArray[np.void]]] | None:
        """Which members the index still has, and their rows."""
        if not self._index or not (self._ids >= 0).any() or not (found := self._index.occurrences(terms)):
            return None
        files, occurrences = found
        stored = np.isin(self._ids, files)
        owners = np.flatnonzero(stored)
        owners = owners[np.argsort(self._ids[owners])]
        if not len(owners):
            return None
        firsts, sizes = self._ids[owners], np.diff(self._starts)[owners]
        groups = []
        for term, each in zip(terms, occurrences, strict=True):
            ids, counts = np.unique(each, return_counts=True)
            owner = np.searchsorted(firsts, ids, side="right") - 1
            number = ids - firsts[owner]
            ours = (owner >= 0) & (number < sizes[owner])
            rows = np.empty(np.count_nonzero(ours), POSTING)
            rows["term"], rows["count"] = key(term), counts[ours]
            rows["passage"] = (self._starts[owners[owner]] + number)[ours]
            if (rows["count"] > self._lengths[rows["passage"]]).any():
                self._index.discard()
                return None
            groups.append(rows)
        return stored, groups

    def _from_memory(self, wanted: list[int]) -> NDArray[np.void]:
        held, rows = self._in_memory
        if held != wanted:
            groups = [self._members[at].derived.postings.rows for at in wanted]
            rows = np.concatenate([np.empty(0, POSTING), *groups])
            rows["passage"] += np.repeat(self._starts[wanted], [len(group) for group in groups]).astype("<u4")
            self._in_memory = wanted, rows
        return rows

"""A vector for each sentence of a corpus, computed once and kept in the index or with the document.

Vectors are kept in runs of a few passages, so that an interruption inside a large file loses only the run at hand.
They have 8 bits a number. That is a quarter of the reading, and makes a dot product exact in whatever order it is
summed, so that equal sentences tie wherever they lie.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gemlet.documents.retrieval import statements
from gemlet.documents.retrieval.entry import DamagedError
from gemlet.documents.retrieval.index import Index
from gemlet.documents.retrieval.members import Member

if TYPE_CHECKING:
    from gemlet.api.embedder import Embedder

RUN = 4  # passages
BATCH = 64  # sentences, at least, that are embedded and stored together

Run = tuple[int, int]  # a member, and the number in it of the first passage


class Vectors:
    """Passages are numbered through the whole corpus, and `starts` has the number of each member's first."""

    def __init__(
        self,
        members: Sequence[Member],
        starts: NDArray[np.int64],
        index: Index | None,
        embedder: "Embedder",
        on_progress: Callable[[int, int], object],
    ) -> None:
        self._members, self._index, self._embedder, self._total = members, index, embedder, int(starts[-1])
        # For each sentence: its passage within the run, and the vector as `codes` times `scale`.
        self._record = np.dtype([("passage", "<u4"), ("scale", "<f4"), ("codes", "i1", (embedder.dimensions,))])
        identity = f"{statements.VERSION} {RUN} {embedder.dimensions} {embedder.fingerprint}".encode()
        self._key = int.from_bytes(hashlib.sha256(identity).digest()[:8], "little", signed=True)

        runs = [(at, first) for at, member in enumerate(members) for first in range(0, member.size, RUN)]
        found = self._kept(runs)
        if missing := [run for run in runs if run not in found]:
            self._compute(missing, found, on_progress)
        data = [found[run] for run in runs]
        counts, spare = np.divmod(np.array([len(each) for each in data], np.int64), self._record.itemsize)
        if spare.any():
            raise DamagedError
        self._records = np.frombuffer(b"".join(data), self._record)
        owners, firsts = np.array(runs, np.int64).reshape(-1, 2).T
        self._passages = np.repeat(starts[owners] + firsts, counts) + self._records["passage"]
        if (self._passages >= np.repeat(starts[owners + 1], counts)).any():
            raise DamagedError

    def cosines(self, query: str) -> NDArray[np.float64]:
        """Of each passage's best sentence, or -inf if it has none."""
        [asked] = self._quantise(self._embedder.embed([query], kind="query"))
        products = np.einsum("ij,j->i", self._records["codes"], asked["codes"].astype(np.int32), dtype=np.int32)
        cosines = products.astype(np.float64) * self._records["scale"] * float(asked["scale"])
        best = np.full(self._total, -np.inf)
        np.fmax.at(best, self._passages, cosines)
        return best

    def _kept(self, runs: Sequence[Run]) -> dict[Run, bytes]:
        found, ids = {}, {}
        for run in runs:
            member = self._members[run[0]]
            if member.id is not None:
                ids[member.id + run[1]] = run
            if (data := member.vectors.get((self._key, run[1]))) is not None:
                found[run] = data
        if self._index and ids:
            found.update((ids[first], data) for first, data in self._index.vectors(self._key, list(ids)).items())
        return found

    def _compute(self, runs: list[Run], found: dict[Run, bytes], on_progress: Callable[[int, int], object]) -> None:
        done = self._total - sum(map(self._size, runs))
        on_progress(done, self._total)
        for batch in self._batches(runs):
            found.update(self._kept(list(batch)))  # another thread or process may be at the same work
            self._embed({run: texts for run, texts in batch.items() if run not in found}, found)
            done += sum(map(self._size, batch))
            on_progress(done, self._total)

    def _size(self, run: Run) -> int:
        return min(RUN, self._members[run[0]].size - run[1])

    def _batches(self, runs: list[Run]) -> Iterator[dict[Run, list[tuple[int, str]]]]:
        """Each run's sentences, with their passages' numbers within it."""
        batch, count = {}, 0
        for at, first in runs:
            passages = self._members[at].passages()[first : first + RUN]
            texts = [(number, text) for number, each in enumerate(passages) for text in statements.statements(each)]
            batch[at, first] = texts
            count += len(texts)
            if count >= BATCH:
                yield batch
                batch, count = {}, 0
        if batch:
            yield batch

    def _embed(self, batch: dict[Run, list[tuple[int, str]]], found: dict[Run, bytes]) -> None:
        sentences = [sentence for texts in batch.values() for sentence in texts]
        records = np.empty(0, self._record)
        if sentences:
            records = self._quantise(self._embedder.embed([text for _, text in sentences], kind="document"))
            records["passage"] = [number for number, _ in sentences]
        stored, start = [], 0
        for (at, first), texts in batch.items():
            member, data = self._members[at], records[start : start + len(texts)].tobytes()
            found[at, first] = member.vectors[self._key, first] = data
            if member.id is not None:
                stored.append((member.id, member.id + first, data))
            start += len(texts)
        if self._index:
            self._index.add_vectors(self._key, stored)

    def _quantise(self, vectors: NDArray[np.float32]) -> NDArray[np.void]:
        """The scale gives the codes a length of 1."""
        records = np.zeros(len(vectors), self._record)
        largest = np.abs(vectors).max(axis=1, keepdims=True)
        codes = np.rint(vectors * (127 / np.maximum(largest, 1e-30))).astype(np.int64)
        records["codes"], records["scale"] = codes, 1 / np.sqrt(np.maximum((codes * codes).sum(axis=1), 1))
        return records

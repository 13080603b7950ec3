"""The documents that someone asked about, and the one retriever that finds passages in them."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemlet.documents.document import Document, Passage
from gemlet.documents.loader import File, PathName, list_files
from gemlet.documents.retrieval import bm25, fusion
from gemlet.documents.retrieval.entry import DamagedError
from gemlet.documents.retrieval.index import Index
from gemlet.documents.retrieval.members import FileSummary, Loaded, Member, OnUnreadable, Opener, Serving
from gemlet.documents.retrieval.outline import Clause
from gemlet.documents.retrieval.references import cited, cited_at, with_references
from gemlet.documents.retrieval.terms import terms
from gemlet.documents.retrieval.vectors import Vectors
from gemlet.documents.retrieval.words import Words
from gemlet.documents.stored import forget_deleted
from gemlet.errors import GemletError
from gemlet.plaintext import codec_name
from gemlet.storage import cache_mode

if TYPE_CHECKING:
    from gemlet.api.embedder import Embedder

__all__ = ["Corpus", "EmbedderChoice", "FileSummary", "Match", "OnProgress", "Source", "check_limit"]

Source = str | os.PathLike[str] | Document
EmbedderChoice: TypeAlias = "str | os.PathLike[str] | Embedder | Callable[[], Embedder | None] | None"
OnProgress = Callable[[str, int, int], object]

_CANDIDATES = 50  # at least: among documents with the clause that a query names, their ranks decide
_WAIT_SECONDS = 0.2


class Match(NamedTuple):
    document: int  # its position in the corpus
    number: int  # of the passage in that document, from 0
    passage: Passage
    score: float  # compares only within one search


class Corpus:
    """Documents in memory come first, and then the files as they were when it was made. Threads may share one.

    `embedder` is resolved when it is first needed, and may be a function that gives one. `on_unreadable` gets a file
    and its error, which is otherwise raised, and may return a document to take the file's place.
    """

    def __init__(
        self,
        sources: Source | Iterable[Source],
        *,
        embedder: EmbedderChoice = None,
        threads: int | None = None,
        password: str | None = None,
        encoding: str | None = None,
        on_disk: bool = True,
        on_unreadable: OnUnreadable | None = None,
        serving: Serving | None = None,
    ) -> None:
        listed = [sources] if isinstance(sources, str | os.PathLike | Document) else list(sources)
        encoding = None if encoding is None else codec_name(encoding)
        self._index: Index | None = None
        self._members: list[Member] = [Loaded(source) for source in listed if isinstance(source, Document)]
        if paths := [source for source in listed if not isinstance(source, Document)]:
            self._index = Index() if cache_mode(on_disk) is True else None
            self._members += _open(paths, Opener(self._index, password, encoding, serving), on_unreadable)
        with self._decoding():
            self.summaries = [member.summary() for member in self._members]
        self._starts = np.cumsum([0, *(member.size for member in self._members)], dtype=np.int64)

        self._choice, self._threads = embedder, threads
        self._embedder: Embedder | None = None
        self._chosen = False
        self._words: Words | None = None
        self._vectors: Vectors | None = None
        self._embedded = 0  # passages, as last reported
        self._choosing, self._embedding = threading.Lock(), threading.Lock()

    @property
    def embedder(self) -> "Embedder | None":
        """None if words alone are searched."""
        with self._choosing:
            if not self._chosen:
                self._embedder, self._chosen = _resolve(self._choice, self._threads), True
            return self._embedder

    def document(self, position: int) -> Document:
        with self._decoding():
            return self._members[position].document

    def names(self) -> list[tuple[str, str]]:
        """Each document's file and title."""
        with self._decoding():
            return _Shelf(self._members).names()

    def clauses(self, key: str) -> list[tuple[int, Clause]]:
        """Those with this number, each with its document."""
        with self._decoding():
            return _Shelf(self._members).clauses(key)

    def embed(self, on_progress: OnProgress | None = None) -> None:
        """Computes the vectors that a search would. An exception from `on_progress` ends it, and loses nothing."""
        if self._vectors or not self._starts[-1] or (embedder := self.embedder) is None:
            return

        def report(done: int, total: int) -> None:
            self._embedded = done
            if on_progress:
                on_progress("embedding", done, total)

        while not self._embedding.acquire(timeout=_WAIT_SECONDS):
            if on_progress:  # a thread that waits for another can be stopped too
                on_progress("embedding", self._embedded, int(self._starts[-1]))
        try:
            with self._decoding():
                self._vectors = self._vectors or Vectors(self._members, self._starts, self._index, embedder, report)
        finally:
            self._embedding.release()

    def cited(self, query: str, limit: int) -> list[tuple[int, int]]:
        """The document and number of each passage of the clauses that `query` cites."""
        with self._decoding():
            return cited(query, _Shelf(self._members), limit)

    def cited_at(self, query: str, document: int, number: int) -> int | None:
        """Where in a passage a clause that `query` cites starts."""
        with self._decoding():
            return cited_at(query, _Shelf(self._members), document, number)

    def search(
        self, query: str, limit: int, on_progress: OnProgress | None = None, *, meaning: bool = True
    ) -> list[Match]:
        """The best passages first. With words alone, one that shares no term with `query` is left out."""
        check_limit(limit)
        if not query.strip():
            return []
        if meaning:
            self.embed(on_progress)
        vectors = self._vectors if meaning else None
        with self._decoding():
            scores = self._scores(query, vectors)
            best = [at for at in bm25.highest(scores, max(limit, _CANDIDATES)) if vectors or scores[at] > 0]
            owners = np.searchsorted(self._starts, best, side="right") - 1
            ranked = [
                (int(owner), int(at - self._starts[owner]), float(scores[at]))
                for owner, at in zip(owners, best, strict=True)
            ]
            return [
                Match(owner, number, self._members[owner].passages()[number], score)
                for owner, number, score in with_references(query, ranked, _Shelf(self._members), limit)
            ]

    def _scores(self, query: str, vectors: Vectors | None) -> NDArray[np.float64]:
        self._words = self._words or Words(self._members, self._starts, self._index)
        wanted = sorted(set(terms(query)))
        matching = self._words.matching(wanted)
        scores = bm25.scores(matching)
        if not vectors:
            return scores
        shares = scores / bm25.full_score(matching, len(wanted)) if wanted else scores
        return fusion.join(shares, vectors.cosines(query.encode(errors="replace").decode()))

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Checksums catch damage sooner and without an error. This is for nonsense that has the right checksum."""
        try:
            yield
        except DamagedError:
            if self._index:
                self._index.discard()
            raise GemletError("The search index was damaged and has been deleted; please try again.") from None


class _Shelf:
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members

    def names(self) -> list[tuple[str, str]]:
        return [(member.file, member.title()) for member in self._members]

    def clauses(self, key: str, document: int | None = None) -> list[tuple[int, Clause]]:
        positions = range(len(self._members)) if document is None else [document]
        return [(at, clause) for at in positions for clause in self._members[at].clauses(key)]

    def text(self, document: int, number: int) -> str:
        return self._members[document].passages()[number].text


def check_limit(limit: object) -> None:
    if not isinstance(limit, int) or limit < 1:
        raise GemletError(f"limit must be a whole number of at least 1, not {limit!r}.")


def _open(paths: list[PathName], opener: Opener, on_unreadable: OnUnreadable | None) -> list[Member]:
    files: list[File] = []
    try:
        files = list_files(paths)
        return opener.open(files, on_unreadable)
    finally:  # last, so that it also wipes what changed files used to say
        forget_deleted({file.path for file in files})


def _resolve(choice: EmbedderChoice, threads: int | None) -> "Embedder | None":
    if choice is not None and not isinstance(choice, str | os.PathLike):
        if callable(choice):
            return choice()
        if not hasattr(choice, "embed"):
            raise GemletError(f'embedder must be a name, an Embedder or "none", not {choice!r:.40}.')
        return choice
    if (os.environ.get("GEMLET_EMBEDDER") if choice is None else choice) == "none":
        return None  # words alone need not wait for the engine's import
    from gemlet.api.embedder import choose_embedder

    return choose_embedder(choice, threads)

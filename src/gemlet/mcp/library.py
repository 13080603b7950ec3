"""Searching, reading and asking, over files that may change between calls. Several threads may call at once."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from gemlet.documents.document import Document
from gemlet.documents.loader import label
from gemlet.documents.qa.reader import Reader
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.documents.retrieval.members import Serving
from gemlet.documents.retrieval.retriever import check_query
from gemlet.errors import GemletError
from gemlet.mcp.scope import Scope

MOST_READ = 12_000  # characters in one call, to leave even Chinese room under the 25,000 tokens that Claude Code takes

_FIELD_NAMES = 40  # characters that an item costs beside its own
_KEPT = 4  # sets of files that stay open
_SETTLED_NS = 3 * 10**9  # a file this new could change again without its times changing

# Told what is being done, and how much of how much is done. It raises an exception to cancel the call.
Report = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Excerpt:
    file: str
    page: int | None
    location: str
    text: str
    start: int | None = None  # for `read`


@dataclass(frozen=True)
class Found:
    passages: list[Excerpt]
    warnings: list[str]


@dataclass(frozen=True)
class Part:
    page: int | None
    location: str
    text: str


@dataclass(frozen=True)
class Page:
    """Passages of a file, or the files of a folder."""

    path: str
    passages: list[Part]
    files: list[str]
    total: int
    next_start: int | None
    warnings: list[str]


@dataclass(frozen=True)
class Quote:
    file: str
    page: int | None
    location: str
    quote: str


@dataclass(frozen=True)
class Answered:
    found: bool
    answer: str
    citations: list[Quote]
    working: str
    nearest: list[Excerpt]
    coverage: str
    support: float
    model: str
    warnings: list[str]


class _Opened:
    """Some files as they were at one moment."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.corpus: Corpus | None = None
        self.asking: tuple[Reader, list[str]] | None = None


class Library:
    """`open_corpus` is `Corpus` with the user's options.

    `open_reader` also gives the warnings that go with every answer. Only `ask` calls it, on one thread at a time.
    """

    def __init__(
        self,
        scope: Scope,
        open_corpus: Callable[..., Corpus],
        open_reader: Callable[[Corpus], tuple[Reader, list[str]]],
    ) -> None:
        self.scope, self._open_corpus, self._open_reader = scope, open_corpus, open_reader
        self._slot = lru_cache(_KEPT)(lambda stamps: _Opened())
        self._loading = threading.Lock()

    def search(self, query: str, path: str, limit: int, report: Report) -> Found:
        check_query(query)
        corpus, _ = self._open(self.scope.files(path), report)
        found = [
            Excerpt(corpus.summaries[document].file, passage.page, passage.location, passage.text, number)
            for document, number, passage, _ in corpus.search(query, limit, report)
        ]
        return Found(found, _warnings(corpus))

    def read(self, path: str, start: int, page: int | None, report: Report) -> Page:
        files = self.scope.files(path)
        if not path or files != [self.scope.resolve(path)]:
            names = [label(file) for file in files]
            end = _end_of_page([len(name) for name in names], start)
            return Page(path, [], names[start:end], len(names), end if end < len(names) else None, [])
        corpus, _ = self._open(files, report)
        document = corpus.document(0)
        passages = document.passages
        if document.unread and not passages:
            raise GemletError(" ".join(document.unread))
        if page is not None:
            start = max(start, _start_of(document, page))
        end = _end_of_page([len(passage.text) + len(passage.location) for passage in passages], start)
        parts = [Part(passage.page, passage.location, passage.text) for passage in passages[start:end]]
        return Page(document.file, parts, [], len(passages), end if end < len(passages) else None, _warnings(corpus))

    def ask(self, question: str, path: str, report: Report) -> Answered:
        if not question.strip():
            raise GemletError("The question is empty.")
        corpus, opened = self._open(self.scope.files(path), report)
        if not any(summary.passages for summary in corpus.summaries):
            raise GemletError(" ".join(["The documents hold no text to read.", *_warnings(corpus)[:3]]))
        report("model", 0, None)
        with self._loading:
            reader, standing = opened.asking = opened.asking or self._open_reader(corpus)
        with closing(reader.ask_stream(question, on_progress=report)) as stream:
            for item in stream:
                if isinstance(item, str):
                    report("answer", 0, None)
        assert not isinstance(item, str)
        notes = standing + _warnings(corpus)
        if item.cut:
            notes.insert(0, "The answer was cut at its token limit.")
        if item.check and item.found:
            notes.insert(0, f"Left out of the answer, since no quote supports it: {'; '.join(item.check)}")
        coverage = replace(item.coverage, unread=["what the warnings name."]) if item.coverage.unread else item.coverage
        return Answered(
            found=item.found,
            answer=item.answer,
            citations=[Quote(one.file, one.page, one.location, one.quote) for one in item.citations],
            working=item.working,
            nearest=[Excerpt(hit.file, hit.page, hit.location, hit.text) for hit in item.nearest],
            coverage=str(coverage),
            support=round(item.support, 2),
            model=item.model,
            warnings=notes,
        )

    def _open(self, files: list[str], report: Report) -> tuple[Corpus, _Opened]:
        if not files:
            raise GemletError("There are no documents.")
        report("parsing", 0, None)
        serving = Serving(str, partial(report, "parsing"))
        opened = self._slot(tuple((file, _stamp(file)) for file in files))
        with opened.lock:
            opened.corpus = opened.corpus or self._open_corpus(files, on_unreadable=_unreadable, serving=serving)
        return opened.corpus, opened


def _stamp(file: str) -> object:
    """Equal to an earlier one only if the file is surely unchanged."""
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116 (a Path would treble the cost)
        if time.time_ns() - status.st_ctime_ns > _SETTLED_NS:
            return status.st_size, status.st_ctime_ns, status.st_ino
    return object()


def _unreadable(file: Path, error: Exception) -> Document:
    name, reason = label(file), str(error)
    note = reason if reason.startswith(name) else f"{name}: {reason}"
    return Document(name, [], [note], [note])


def _warnings(corpus: Corpus) -> list[str]:
    return [warning for summary in corpus.summaries for warning in summary.warnings]


def _start_of(document: Document, page: int) -> int:
    """Of that page, or of the next that has text."""
    pages = [passage.page or 0 for passage in document.passages]
    if not any(pages):
        raise GemletError(f"{document.file} has no page numbers; use `start`.")
    if page > max(pages):
        raise GemletError(f"The last page with text in {document.file} is {max(pages)}.")
    return next(number for number, own in enumerate(pages) if own >= page)


def _end_of_page(sizes: list[int], start: int) -> int:
    """Where to stop, after one item at least."""
    if start and start >= len(sizes):
        raise GemletError(f"`start` must be below {len(sizes):,}, the total.")
    end, size = start, 0
    while end < len(sizes) and (end == start or size + sizes[end] <= MOST_READ):
        size += sizes[end] + _FIELD_NAMES
        end += 1
    return end

"""The passages of some documents, and which of them go into a prompt."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

from gemlet.api import Model
from gemlet.api.options import whole_number
from gemlet.documents.document import Box, Document, Passage
from gemlet.documents.loader import find_files
from gemlet.documents.parse_pool import each_file, read_file
from gemlet.documents.qa.results import Coverage, Method
from gemlet.documents.readers.lines import STRUCK, moved
from gemlet.documents.retrieval.bm25 import Ranking
from gemlet.documents.stored import forget_deleted
from gemlet.errors import GemletError

Source = str | os.PathLike[str] | Document
T = TypeVar("T")

BUDGET = 8192
LEAST_BUDGET = 64
MOST_HITS = 12  # a search's passages are read anew for each question
_RESERVE = 1536  # of the context: for instructions, a question, its answer and the quotes
_LABEL_TOKENS = 8  # allowed for a page's label and the blank lines around a passage


class Excerpt(NamedTuple):
    """A passage, or a piece of one that is over the budget, with its size in a prompt."""

    file: str
    page: int | None
    location: str
    text: str
    tokens: int  # without a repeated header
    cost: int  # the tokens that it adds to a prompt when it follows the excerpt before it, labels included
    number: int  # in reading order
    repeated: int = 0  # see `Passage`
    redundant: int = 0  # repeated characters that can be left out when it follows the excerpt before it
    extra: int = 0  # the tokens of those characters, which it costs in any other position
    boxes: tuple[Box, ...] = ()
    path: str = ""  # see `Document`


def title_of(file: str) -> str:
    return f"Document: {PurePath(file).name.encode(errors='replace').decode()}"


def open_sources(sources: Source | Iterable[Source], password: str | None, encoding: str | None) -> list[Document]:
    listed = [sources] if isinstance(sources, str | os.PathLike | Document) else list(sources)
    documents = [source for source in listed if isinstance(source, Document)]
    if paths := [source for source in listed if not isinstance(source, Document)]:
        forget_deleted()
        documents += read_all(find_files(paths), password, encoding)
    return documents


def read_all(files: Sequence[Path], password: str | None, encoding: str | None) -> Iterator[Document]:
    with each_file(files, partial(read_file, password=password, encoding=encoding)) as documents:
        for document in documents:
            if isinstance(document, Exception):
                raise document
            yield document


def pack(items: Iterable[T], size: Callable[[T], int], room: int, least: int = 1) -> list[list[T]]:
    """Consecutive groups that fit `room`, unless that would leave one with fewer than `least` items."""
    groups: list[list[T]] = []
    used = 0
    for item in items:
        if not groups or (used + size(item) > room and len(groups[-1]) >= least):
            groups.append([])
            used = 0
        groups[-1].append(item)
        used += size(item)
    return groups


class Sources:
    def __init__(self, model: Model, documents: Sequence[Document], budget: int, whole: bool) -> None:
        whole_number("budget", budget, LEAST_BUDGET)
        # Even the questions and the choice of passages can reveal a private document, so none of it goes to disk.
        self._model = model.scoped(on_disk=not any(document.private for document in documents))
        self._unread = [note for document in documents for note in document.unread]
        self.budget = min(budget, max(model.context - _RESERVE, model.context // 2))
        self.excerpts: list[Excerpt] = []
        for document in documents:
            self._add(document)
        if not self.excerpts:
            named = f"{documents[0].file} holds" if len(documents) == 1 else "The documents hold"
            raise GemletError(f"{named} no text to read.")
        self._parts = [self.excerpts]
        if sum(excerpt.cost for excerpt in self.excerpts) > self.budget:
            room = self.budget - max(excerpt.extra for excerpt in self.excerpts)  # a part may start inside a table
            self._parts = pack(self.excerpts, lambda excerpt: excerpt.cost, room)
        self.method: Method = "whole" if len(self._parts) == 1 else "parts" if whole else "search"

    @property
    def fixed_parts(self) -> list[list[Excerpt]]:
        """What every question reads."""
        return [] if self.method == "search" else self._parts

    def parts_for(self, question: str) -> list[list[Excerpt]]:
        if self.method != "search":
            return self._parts
        best = [self.excerpts[index] for index, _ in self._ranking.best(question, MOST_HITS)]
        fitting = pack(best, lambda hit: hit.cost + hit.extra, self.budget)[:1]
        return [sorted(hits, key=lambda hit: hit.number) for hits in fitting]

    def model_for(self, excerpts: Iterable[Excerpt]) -> Model:
        """The model to use for a prompt made from these excerpts, so that its stored prefix goes with their files."""
        return self._model.scoped(files=sorted({excerpt.path for excerpt in excerpts if excerpt.path}))

    def coverage(self, seen: Iterable[Excerpt]) -> Coverage:
        unique = {excerpt.number: excerpt for excerpt in seen}.values()
        tokens, total = (sum(excerpt.tokens for excerpt in group) for group in (unique, self.excerpts))
        return Coverage(self.method, len(unique), len(self.excerpts), tokens, total, list(self._unread))

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking([excerpt.text for excerpt in self.excerpts])

    def _add(self, document: Document) -> None:
        labels, before = self._count(title_of(str(document.file))) + _LABEL_TOKENS, ""
        for passage in document.passages:
            for piece, tokens, header in self._pieces(passage):
                redundant = piece.redundant_after(before)
                extra = header if redundant else 0
                place = str(document.file), piece.page, piece.location
                sizes = tokens, tokens + labels + header - extra, len(self.excerpts), piece.repeated, redundant, extra
                self.excerpts.append(Excerpt(*place, piece.text, *sizes, piece.boxes, document.path))
                labels, before = _LABEL_TOKENS, piece.text

    def _pieces(self, passage: Passage) -> Iterator[tuple[Passage, int, int]]:
        """A passage is halved until it fits the budget. Each piece comes with its own tokens and its repeated ones."""
        header, own = passage.text[: passage.repeated], passage.text[passage.repeated :]
        if not own.strip():
            return
        tokens, repeated = self._count(own), self._count(header)
        # A row stays whole and under its header, even if the two together are over a very small budget.
        size = tokens + repeated if "\n" in own.strip() else tokens
        if size + _LABEL_TOKENS > self.budget and (halves := _halves(passage)):
            for half in halves:
                yield from self._pieces(half)
        else:
            yield passage, tokens, repeated

    def _count(self, text: str) -> int:
        return len(self._model.tokenize(text)) if text else 0


def _halves(passage: Passage) -> list[Passage]:
    """Empty if it is too short. The second half keeps its table's header, its column, and the marks of struck text."""
    text, start = passage.text, passage.repeated
    first = len(text) - len(text[start:].lstrip("\t ~"))  # a half that held no more than these would not be shorter
    if (middle := (first + len(text.rstrip("~"))) // 2) <= first:
        return []
    quarter = (first + middle) // 2
    cut = next((at + 1 for mark in "\n。\t " if (at := text.rfind(mark, quarter, middle)) >= 0), middle)
    if "\t" in text and text[cut - 1] != "\n" and (at := text.find("\n", first, len(text.rstrip()))) >= 0:
        cut = max(at, text.rfind("\n", first, middle)) + 1
    mark = ""
    for found in STRUCK.finditer(text, start):
        if found.start() < cut < found.end():
            if found.start() > first:
                cut = found.start()
            elif found.end() < len(text.rstrip()):
                cut = found.end()
            else:
                mark = "~~"
    line = max(start, text.rfind("\n", 0, cut) + 1)
    header = _header_above(passage, line)
    opening = header + "\t" * text.count("\t", line, cut) + mark
    place = passage.page, passage.location
    before, after = moved(passage.boxes, 0, cut, 0), moved(passage.boxes, cut, len(text), len(opening))
    return [
        Passage((text[:cut].rstrip(" ") if mark else text[:cut]) + mark, *place, start, tuple(before)),
        Passage(opening + (text[cut:].lstrip(" ") if mark else text[cut:]), *place, len(header), tuple(after)),
    ]


def _header_above(passage: Passage, line: int) -> str:
    """For the line that starts at `line`: what the passage repeats, or the first row of a table that begins in it."""
    above = passage.text[passage.repeated : line]
    if passage.repeated and "\n\n" not in above:
        return passage.text[: passage.repeated]
    if not _is_row(passage.text[line:].partition("\n")[0]):
        return ""
    rows = list(takewhile(_is_row, reversed(above.split("\n")[:-1])))
    return f"{rows[-1]}\n" if rows else ""


def _is_row(line: str) -> bool:
    return "\t" in line or line.startswith("|")

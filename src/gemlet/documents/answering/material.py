"""The passages of some documents, and which of them go into a prompt."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from gemlet.api.options import whole_number
from gemlet.documents.answering.results import Coverage, Method
from gemlet.documents.document import Document
from gemlet.documents.files import find_files
from gemlet.documents.ranking import Ranking
from gemlet.documents.reading import read
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.api import Model

Source = str | os.PathLike[str] | Document
T = TypeVar("T")

BUDGET = 8192
LEAST_BUDGET = 64
MOST_HITS = 12  # a search's passages are read anew for each question
_RESERVE = 1536  # of the context: for instructions, a question, its answer and the quotes
_LABEL_TOKENS = 8  # allowed for a page's label and the blank lines around a passage


class Excerpt(NamedTuple):
    file: str
    page: int | None
    location: str
    text: str
    tokens: int
    cost: int  # with the labels that a prompt puts before it
    number: int  # in reading order


def title_of(file: str) -> str:
    return f"Document: {PurePath(file).name.encode(errors='replace').decode()}"


def open_sources(sources: Source | Iterable[Source], password: str | None) -> list[Document]:
    listed = [sources] if isinstance(sources, str | os.PathLike | Document) else list(sources)
    documents = [source for source in listed if isinstance(source, Document)]
    if paths := [source for source in listed if not isinstance(source, Document)]:
        documents += [read(path, password=password) for path in find_files(paths)]
    return documents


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


class Material:
    def __init__(self, model: Model, documents: Sequence[Document], budget: int, whole: bool) -> None:
        whole_number("budget", budget, LEAST_BUDGET)
        self._model = model
        self.budget = min(budget, max(model.context - _RESERVE, model.context // 2))
        self.excerpts: list[Excerpt] = []
        for document in documents:
            title = len(model.tokenize(title_of(str(document.file))))
            for passage in document.passages:
                for text, tokens in self._pieces(passage.text):
                    place = str(document.file), passage.page, passage.location
                    self.excerpts.append(
                        Excerpt(*place, text, tokens, tokens + title + _LABEL_TOKENS, len(self.excerpts))
                    )
                    title = 0
        if not self.excerpts:
            named = f"{documents[0].file} holds" if len(documents) == 1 else "The documents hold"
            raise GemletError(f"{named} no text to read.")
        self._parts = pack(self.excerpts, lambda excerpt: excerpt.cost, self.budget)
        self.method: Method = "whole" if len(self._parts) == 1 else "parts" if whole else "search"

    @property
    def fixed_parts(self) -> list[list[Excerpt]]:
        """What every question reads."""
        return [] if self.method == "search" else self._parts

    def parts_for(self, question: str) -> list[list[Excerpt]]:
        if self.method != "search":
            return self._parts
        best = [self.excerpts[index] for index, _ in self._ranking.best(question, MOST_HITS)]
        return [sorted(hits, key=lambda hit: hit.number) for hits in pack(best, lambda hit: hit.cost, self.budget)[:1]]

    def coverage(self, seen: Iterable[Excerpt]) -> Coverage:
        unique = set(seen)
        tokens, total = (sum(excerpt.tokens for excerpt in group) for group in (unique, self.excerpts))
        return Coverage(self.method, len(unique), len(self.excerpts), tokens, total)

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking([excerpt.text for excerpt in self.excerpts])

    def _pieces(self, text: str) -> Iterator[tuple[str, int]]:
        """A passage is halved until it fits the budget."""
        if not text.strip():
            return
        tokens, middle = len(self._model.tokenize(text)), len(text) // 2
        if tokens + _LABEL_TOKENS <= self.budget or not middle:
            yield text, tokens
            return
        cut = next((at + 1 for mark in "\n。 " if (at := text.rfind(mark, middle // 2, middle)) >= 0), middle)
        yield from self._pieces(text[:cut])
        yield from self._pieces(text[cut:])

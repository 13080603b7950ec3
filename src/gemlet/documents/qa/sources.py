"""Which passages of a corpus go into a prompt."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

from gemlet.api import Model
from gemlet.api.options import whole_number
from gemlet.documents.document import Hit
from gemlet.documents.qa.excerpts import Excerpt, excerpts_of
from gemlet.documents.qa.results import Coverage, Method
from gemlet.documents.retrieval.bm25 import Ranking
from gemlet.documents.retrieval.corpus import Corpus, OnProgress
from gemlet.documents.retrieval.outline import title
from gemlet.documents.retrieval.terms import terms
from gemlet.errors import GemletError

T = TypeVar("T")

BUDGET = 8192
LEAST_BUDGET = 64
MOST_HITS = 12  # a search's passages are read anew for each question
_RESERVE = 1536  # of the context: for instructions, a question and its answer
_SAMPLES = 32  # documents, from which the tokens of a large corpus are estimated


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
    """A passage is tokenized when it is first needed, which in a large corpus is seldom.

    A `budget` that the user gives bounds every prompt. Without one, only the context bounds a prompt of everything.
    """

    def __init__(self, model: Model, corpus: Corpus, budget: int | None, whole: bool) -> None:
        whole_number("budget", budget, LEAST_BUDGET)
        self.corpus, summaries = corpus, corpus.summaries
        # Even the questions and the choice of passages can reveal a private document, so none of it goes to disk.
        self.model = model.scoped(on_disk=not any(summary.private for summary in summaries))
        self._unread = [note for summary in summaries for note in summary.unread]
        room = max(model.context - _RESERVE, model.context // 2)
        self.budget, self.room = min(budget or BUDGET, room), min(budget or room, room)
        self._by_passage: dict[tuple[int, int], list[Excerpt]] = {}
        self._estimate = None if whole else self._estimated_tokens(3 * self.room // 2)
        self.method: Method = "search"
        if self._estimate:
            return
        if not self.excerpts:
            named = f"{summaries[0].file} holds" if len(summaries) == 1 else "The documents hold"
            raise GemletError(f"{named} no text to read.")
        if whole or cost_of(self.excerpts) <= self.budget:
            self.method = self.method_for_all

    @cached_property
    def excerpts(self) -> list[Excerpt]:
        sizes = enumerate(summary.passages for summary in self.corpus.summaries)
        return [excerpt for at, size in sizes for number in range(size) for excerpt in self.of(at, number)]

    @cached_property
    def parts(self) -> list[list[Excerpt]]:
        """Everything, in as few prompts as it takes."""
        self._estimate = None
        if cost_of(self.excerpts) <= self.room:
            return [self.excerpts]
        room = self.room - max(excerpt.extra for excerpt in self.excerpts)  # a part may start inside a table
        return pack(self.excerpts, lambda excerpt: excerpt.cost, room)

    @property
    def method_for_all(self) -> Method:
        return "whole" if len(self.parts) == 1 else "parts"

    @property
    def fits(self) -> bool:
        """Whether one prompt could hold everything."""
        return not self._estimate and len(self.parts) == 1

    def all_if_few(self, most: int) -> list[Excerpt]:
        return self.excerpts if not self._estimate and len(self.excerpts) <= most else []

    def best(self, query: str, on_progress: OnProgress | None = None, *, meaning: bool = True) -> list[Excerpt]:
        """Of a passage that had to be cut up, the pieces with the query's words come first."""
        best = []
        for document, number, _, score in self.corpus.search(query, MOST_HITS, on_progress, meaning=meaning):
            pieces = self.of(document, number)
            if len(pieces) > 1:
                ranked = [at for at, _ in Ranking(piece.text for piece in pieces).best(query, len(pieces))]
                pieces = [pieces[at] for at in dict.fromkeys([*ranked, *range(len(pieces))])]
            best += [piece._replace(score=score) for piece in pieces]
        return best

    def cited(self, query: str) -> list[Excerpt]:
        return [piece for place in self.corpus.cited(query, MOST_HITS) for piece in self.of(*place)]

    def name_terms(self, excerpts: Iterable[Excerpt]) -> set[str]:
        """Of the files and titles of their documents."""
        documents = map(self.corpus.document, {excerpt.number[0] for excerpt in excerpts})
        return {term for one in documents for term in terms(f"{one.file}\n{title(one.passages)}")}

    def model_for(self, excerpts: Iterable[Excerpt]) -> Model:
        """The model to use for a prompt made from these excerpts, so that its stored prefix goes with their files."""
        return self.model.scoped(files=sorted({excerpt.path for excerpt in excerpts if excerpt.path}))

    def coverage(self, seen: Iterable[Excerpt], method: Method | None = None) -> Coverage:
        unique = {excerpt.number: excerpt for excerpt in seen}.values()
        if self._estimate:
            read = len({excerpt.number[:2] for excerpt in unique})
            passages, total = sum(summary.passages for summary in self.corpus.summaries), self._estimate
        else:
            read, passages, total = len(unique), len(self.excerpts), sum(excerpt.tokens for excerpt in self.excerpts)
        tokens = sum(excerpt.tokens for excerpt in unique)
        return Coverage(method or self.method, read, passages, tokens, total, list(self._unread), bool(self._estimate))

    def of(self, document: int, number: int) -> list[Excerpt]:
        if (document, number) not in self._by_passage:
            found = excerpts_of(self.corpus.document(document), document, number, self._count, self.budget)
            self._by_passage[document, number] = list(found)
        return self._by_passage[document, number]

    def _estimated_tokens(self, least: int) -> int | None:
        """For many documents that are plainly over `least` tokens together. Others are worth counting."""
        summaries = self.corpus.summaries
        holding = [at for at, summary in enumerate(summaries) if summary.passages]
        size = sum(summary.text_bytes for summary in summaries)
        if len(holding) < 2 or size <= least:
            return None
        sampled = holding[:: -(-len(holding) // _SAMPLES)]
        texts = [self.corpus.document(at).passages[summaries[at].passages // 2].text for at in sampled]
        estimate = size * sum(map(self._count, texts)) // max(1, sum(len(text.encode()) for text in texts))
        return estimate if estimate > least else None

    def _count(self, text: str) -> int:
        return len(self.model.tokenize(text)) if text else 0


def hits_of(excerpts: Iterable[Excerpt]) -> list[Hit]:
    return [Hit(one.file, one.page, one.location, one.text, one.score) for one in excerpts]


def cost_of(excerpts: Iterable[Excerpt]) -> int:
    return sum(excerpt.cost for excerpt in excerpts)


def fitting(best: Iterable[Excerpt], room: int) -> list[Excerpt]:
    """As many of the first as fit, and at least one, in reading order."""
    unique = {excerpt.number: excerpt for excerpt in best}.values()
    groups = pack(unique, lambda hit: hit.cost + hit.extra, room)
    return sorted(groups[0], key=lambda hit: hit.number) if groups else []

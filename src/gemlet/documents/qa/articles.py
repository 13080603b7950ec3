"""A document's numbered clauses as texts, and finding those that a sentence could be taken from."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gemlet.documents.document import Document
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.questions import language_of, subject_terms
from gemlet.documents.qa.quotes import citation_of, in_clause
from gemlet.documents.qa.results import Citation
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval import bm25
from gemlet.documents.retrieval.labels import CHAPTER, written
from gemlet.documents.retrieval.outline import Clause, outline
from gemlet.documents.sentences import bounds

_QUOTED_WHOLE = 1200  # bytes of UTF-8


class Article(NamedTuple):
    document: int
    clause: Clause
    text: str  # without what is struck out

    @property
    def name(self) -> str:
        return written(self.clause.key, self.clause.kind, chinese=language_of(self.text) == "zh")

    def overlaps(self, other: "Article") -> bool:
        one, two = self.clause, other.clause
        apart = (one.last, one.end) <= (two.first, two.start) or (two.last, two.end) <= (one.first, one.start)
        return self.document == other.document and not apart


class Articles:
    """Of the document at `position` in a corpus."""

    def __init__(self, document: Document, position: int) -> None:
        self._document, self._position = document, position

    def of(self, clause: Clause) -> Article:
        passages = self._document.passages
        text = "\n".join(passages[number].text[start:end] for number, start, end in self._spans(clause))
        return Article(self._position, clause, STRUCK.sub(" ", text))

    @cached_property
    def all(self) -> list[Article]:
        """In reading order, each before its subclauses."""
        return [self.of(clause) for clause in outline(self._document.passages) if clause.kind != CHAPTER]

    @cached_property
    def innermost(self) -> list[int]:
        """The positions in `all` of those without subclauses."""
        following = [*self.all[1:], None]
        return [at for at, one in enumerate(self.all) if not ((after := following[at]) and one.overlaps(after))]

    def within(self, article: Article) -> list[Article]:
        """Itself, and its subclauses."""
        clause, found = article.clause, [article]
        for one in self.all[bisect_left(self.all, clause.first, key=lambda one: one.clause.first) :]:
            if one.clause.first > clause.last:
                break
            found += [one] if one.clause.key.startswith(f"{clause.key}.") and one.overlaps(article) else []
        return found

    def has(self, word: str) -> bool:
        return any(word in passage.text for passage in self._document.passages)

    def beside(self, article: Article) -> list[Article]:
        """The innermost clauses just before and after it."""
        place = article.clause.first, article.clause.start
        at = bisect_left(self.innermost, place, key=lambda at: (self.all[at].clause.first, self.all[at].clause.start))
        return [
            one for near in self.innermost[max(at - 1, 0) : at + 2] if not (one := self.all[near]).overlaps(article)
        ]

    def in_passage(self, number: int) -> list[Article]:
        return [one for at in self.innermost if (one := self.all[at]).clause.first <= number <= one.clause.last]

    def by_words(self, claim: str, most: int) -> tuple[dict[Clause, float], list[Article]]:
        """Each clause's share of the claim's words, counting rare ones more; and the innermost that have the most."""
        wanted = subject_terms(claim)
        matching = self._postings.matching(wanted)
        shares = bm25.scores(matching) / (bm25.full_score(matching, len(wanted)) or 1)
        best = [self.innermost[at] for at in bm25.highest(shares[self.innermost], most)]
        found = {self.all[at].clause: float(shares[at]) for at in np.flatnonzero(shares)}
        return found, [self.all[at] for at in best if shares[at]]

    def cite(self, article: Article, claim: str) -> Citation:
        """All of a short one, and of a long one the sentence that has most of the claim's words."""
        passages, wanted, spans = self._document.passages, subject_terms(claim), list(self._spans(article.clause))

        def overlap(span: tuple[int, int, int]) -> int:
            return len(wanted & subject_terms(passages[span[0]].text[span[1] : span[2]]))

        number, start, end = max(spans, key=overlap)
        passage = passages[number]
        if len(passage.text[start:end].encode(errors="replace")) > _QUOTED_WHOLE:
            sentences = [(number, start + low, start + high) for low, high in bounds(passage.text[start:end])]
            _, start, end = max(sentences, key=overlap)
        start = end - len(passage.text[start:end].lstrip())
        place = str(self._document.file), passage.page, passage.location
        excerpt = Excerpt(*place, passage.text, 0, 0, (self._position, number, 0), boxes=passage.boxes)
        return in_clause(citation_of(excerpt, start, end), article.name)

    @cached_property
    def _postings(self) -> bm25.Postings:
        return bm25.Postings.of(one.text for one in self.all)

    def _spans(self, clause: Clause) -> Iterator[tuple[int, int, int]]:
        for number in range(clause.first, clause.last + 1):
            passage = self._document.passages[number]
            start = clause.start if number == clause.first else passage.repeated
            yield number, start, clause.end if number == clause.last else len(passage.text)

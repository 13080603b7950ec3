"""Finding the sentences that answer a question, before any answer is written."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from itertools import chain, zip_longest
from typing import NamedTuple

from gemlet.documents.qa.calibration import Calibration, calibrate
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.questions import Language, language_of, subject_terms
from gemlet.documents.qa.results import Citation
from gemlet.documents.qa.signals import Signals, shared
from gemlet.documents.qa.sources import Sources
from gemlet.documents.qa.statements import Statement, statements_of
from gemlet.documents.retrieval.references import references_in

LEAST_SUPPORT = 0.5
LEAST_UNCOPIED = 0.6  # for a yes, a no or a translation, which cannot also be held against the source's words
_NEAR_BEST = 0.25
_JUDGED = 3  # sentences in each round, which the model reads one by one
_PASSAGES = 4  # that they are chosen from
_EMBEDDED = 48  # of those passages' sentences
_JUDGED_BLINDLY = 24  # when neither words nor vectors can choose
_OF_ANY_CLAUSE = subject_terms(
    "quote show all text provide provision state mean require cover contain read content contract agreement "
    "law code act md txt pdf docx "
    "规定，内容，原文，全文，具体，合同，协议，约定，说，讲，写，意思"
)


class Evidence(NamedTuple):
    statement: Statement
    support: float


class Inquiry:
    """One question, and what has been found out about it. `earlier` is the topic of a conversation so far."""

    def __init__(
        self,
        sources: Sources,
        question: str,
        earlier: str,
        on_progress: OnProgress | None,
        signals: Signals | None = None,
    ) -> None:
        self._shared_signals = signals
        self.question, self.on_progress = question, on_progress
        self._sources, self._earlier, self._topic = sources, earlier, subject_terms(earlier)
        self._statements = cache(statements_of)
        self._search = cache(partial(sources.best, on_progress=on_progress))
        self._judged: dict[Statement, float] = {}
        self._calibrations: dict[Language, Calibration] = {}
        # "Why?" has no subject but the one that it follows.
        self._asked = earlier if earlier and not subject_terms(question) else question
        self._cited = sources.cited(question)
        if self._cited:
            self._asked = " ".join(references_in(question)[1].split())
        self.wanted = subject_terms(self._asked)
        # "What does Section 3 say?" names its own evidence.
        self.asks_for_clause = bool(self._cited) and not self.wanted - _OF_ANY_CLAUSE - sources.name_terms(self._cited)

    @cached_property
    def signals(self) -> Signals:
        return self._shared_signals or Signals(self._sources.model, self._sources.corpus.embedder)

    def hits(self, *, meaning: bool = True) -> list[Excerpt]:
        """Those of the question alone, and with what it follows, in turn."""
        queries = [self.question, *([f"{self._earlier}\n{self.question}"] if self._earlier else [])]
        found = (self._search(query, meaning=meaning) for query in queries)
        return list({hit.number: hit for hit in chain.from_iterable(zip_longest(*found)) if hit}.values())

    @cached_property
    def likely(self) -> list[Excerpt]:
        """Where to look first. A text that is read whole is embedded only if its words do not lead to evidence."""
        if few := self._sources.all_if_few(_PASSAGES):
            return few
        return self.hits(meaning=self._sources.method == "search")[:_PASSAGES]

    @cached_property
    def evidence(self) -> list[Evidence]:
        """The best first. Empty if the documents do not hold the answer."""
        if self.asks_for_clause:
            first = self._cited[0]
            start = self._sources.corpus.cited_at(self.question, *first.number[:2]) or 0
            own = (one for one in self._in(self._cited) if one.excerpt.number != first.number or one.end > start)
            self._judged = dict.fromkeys(list(own) or self._in(self._cited), 1.0)
        else:
            found = self._judge(self._in(self._cited or self.likely), by_meaning=False)
            if not found or self._has_other_language():
                self._look_further()
        return [found for found in self.judged() if self.bears(found.statement)]

    def candidates(self) -> list[Statement]:
        """The sentences that are worth embedding."""
        passages = self._cited or self._sources.all_if_few(_PASSAGES) or self.hits()[:_PASSAGES]
        return sorted(self._in(passages), key=self._promise, reverse=True)[:_EMBEDDED]

    def admit(self, statement: Statement, support: float) -> None:
        """For an inquiry without evidence, when something else has shown this sentence to be some."""
        self._judged[statement] = round(support, 3)
        self.evidence = [Evidence(statement, self._judged[statement])]

    def bears(self, statement: Statement) -> bool:
        """Whether it is evidence, and is not far weaker than the best."""
        return self.support(statement) >= max(LEAST_SUPPORT, self.best_support() - _NEAR_BEST)

    def best_support(self) -> float:
        """Of the sentences that have been judged so far."""
        return max(self._judged.values(), default=0.0)

    def judged(self) -> list[Evidence]:
        """Among those that pass, a conversation's topic goes before a higher score."""
        topic = self._topic - self.wanted

        def rank(found: Evidence) -> tuple[bool, float]:
            return found.support >= LEAST_SUPPORT, found.support + shared(topic, found.statement.terms)

        return sorted(map(Evidence._make, self._judged.items()), key=rank, reverse=True)

    def support(self, statement: Statement) -> float:
        if statement not in self._judged:
            if (written := language_of(statement.text)) not in self._calibrations:
                pair = language_of(self._asked), written
                self._calibrations[written] = calibrate(self.signals, *pair, self.on_progress)
            report = self.on_progress or (lambda *_: None)
            report("evidence", len(self._judged), len(self._judged) + 1)
            explained = self.signals.explained(self._asked, statement.text)
            (cosine,) = self.signals.cosines(self._asked, [statement.text])
            words = shared(self.wanted, statement.terms)
            reworded = not words and not any(self.wanted & one.terms for one in self.of(statement.excerpt))
            self._judged[statement] = round(self._calibrations[written].support(explained, cosine, words, reworded), 3)
            report("evidence", len(self._judged), len(self._judged))
        return self._judged[statement]

    def quoted(self, citation: Citation, excerpts: Iterable[Excerpt]) -> list[Statement]:
        """The sentences in a quote from one of the `excerpts`."""
        statements = self._in(excerpt for excerpt in excerpts if excerpt.text == citation.passage)
        return [one for one in statements if one.quote in citation.quote or citation.quote in one.quote]

    def makes_likely(self, claim: str, evidence: Sequence[Evidence]) -> bool:
        """For a claim that is not in the documents' words, such as a translation."""
        text = " ".join(found.statement.text for found in evidence[:_JUDGED])
        return self.signals.explains_answer(self.question, text, claim)

    def nearest(self) -> list[Excerpt]:
        excerpts = chain((found.statement.excerpt for found in self.judged()), self.likely)
        return list({excerpt.number: excerpt for excerpt in excerpts}.values())[:_JUDGED]

    def _has_other_language(self) -> bool:
        """Words cannot lead to a better sentence there."""
        excerpts = self.likely if self._sources.method == "search" else self._sources.excerpts
        return any(language_of(excerpt.text) != language_of(self._asked) for excerpt in excerpts)

    def _look_further(self) -> None:
        if self.signals.embedder:
            self._judge(self.candidates(), by_meaning=True)
            return
        # Without vectors, only the model can find a paraphrase or a translation, and only in a short text.
        for statement in self._in(self._cited or self._sources.all_if_few(_JUDGED_BLINDLY))[:_JUDGED_BLINDLY]:
            if language_of(statement.text) != language_of(self._asked) or not self.wanted & statement.terms:
                self.support(statement)

    def _judge(self, statements: Sequence[Statement], *, by_meaning: bool) -> bool:
        """Has the model score the most promising ones. True if any is evidence."""
        if by_meaning:
            scores = self.signals.cosines(f"{self._earlier}\n{self._asked}".strip(), [one.text for one in statements])
        else:
            scores = list(map(self._promise, statements))
        promise = dict(zip(statements, scores, strict=True))
        best = sorted((one for one in promise if by_meaning or promise[one]), key=promise.__getitem__, reverse=True)
        return max(map(self.support, best[:_JUDGED]), default=0) >= LEAST_SUPPORT

    def _promise(self, statement: Statement) -> float:
        return shared(self.wanted, statement.terms) + shared(self._topic, statement.terms) / 2

    def _in(self, excerpts: Iterable[Excerpt]) -> list[Statement]:
        return [statement for excerpt in excerpts for statement in self.of(excerpt)]

    def of(self, excerpt: Excerpt) -> list[Statement]:
        """The same objects each time, whichever search found the excerpt."""
        return self._statements(excerpt._replace(score=0.0))

"""Going through every clause of some documents, for all the checks at once."""

import math
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby, islice

import numpy as np

from gemlet.api import Embedder, Model
from gemlet.documents.qa.checklists import Check
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.judge import Judge
from gemlet.documents.qa.likeness import Likeness
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.provisions import Provision, provisions_of
from gemlet.documents.qa.questions import language_of
from gemlet.documents.qa.results import Finding, Scan
from gemlet.documents.qa.sources import Sources

LEAST_SCORE = 0.5
_WORTH_ASKING = -2.5  # the log-odds by likeness alone, above which the model is asked about a further check
_JUDGED = 0.7  # what the model's log-odds count for, since they repeat part of what the likeness has said


class Scanner:
    """One thread may scan any number of documents with it."""

    def __init__(
        self, model: Model, embedder: Embedder | None, checks: Sequence[Check], on_progress: OnProgress | None = None
    ) -> None:
        self.checks, self._report = checks, on_progress or (lambda *_: None)
        self._progress = 0, 1
        self._judge = Judge(model, on_progress)
        self._likeness = Likeness(checks, embedder, lambda: self._report("scan", *self._progress))

    def run(self, sources: Sources, excerpts: Sequence[Excerpt] | None = None) -> Generator[Finding | Scan, None, None]:
        """Findings in reading order, and then the `Scan`. Without `excerpts`, everything is read."""
        chosen, findings = sources.excerpts if excerpts is None else excerpts, []
        for found in self.findings(provisions_in(sources, chosen)):
            findings += found
            yield from found
        met = {finding.check for finding in findings}
        coverage = sources.coverage(chosen, "whole" if excerpts is None else "search")
        yield Scan(findings, [check.name for check in self.checks if check.name not in met], coverage, sources.model.name)

    def findings(self, provisions: Sequence[Provision], first: int = 0) -> Iterator[list[Finding]]:
        """Those of each provision in turn, from the `first` on."""
        for done, provision in islice(enumerate(provisions), first, None):
            self._progress = done, len(provisions)
            self._report("scan", *self._progress)
            yield self._in(provision)
        self._report("scan", len(provisions), len(provisions))

    def _in(self, provision: Provision) -> list[Finding]:
        language = language_of(provision.text)
        by_sentence = self._likeness.log_odds([sentence.text for sentence in provision.sentences], language)
        odds = by_sentence.max(axis=0)
        if self._judge.knows(language):
            # The model reads every clause, since it may see what the embedder misses. That is most of the cost, so the
            # checks that are far from a clause are all that is left out.
            asked = np.flatnonzero(odds >= min(_WORTH_ASKING, odds.max()))
            descriptions = [self.checks[at].description for at in asked]
            odds[asked] += _JUDGED * np.array(self._judge.log_odds(provision.text, descriptions, language))
        scores = [round(0.5 + 0.5 * math.tanh(one / 2), 3) for one in odds]
        return [
            Finding(check.name, score, provision.cite(int(sentence)))
            for check, score, sentence in zip(self.checks, scores, by_sentence.argmax(axis=0), strict=True)
            if score >= LEAST_SCORE
        ]


def provisions_in(sources: Sources, excerpts: Sequence[Excerpt]) -> list[Provision]:
    by_document = groupby(excerpts, lambda excerpt: excerpt.number[0])
    return [one for at, own in by_document for one in provisions_of(sources.corpus.document(at).passages, list(own))]

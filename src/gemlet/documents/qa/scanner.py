"""Going through every clause of some documents, for all the checks at once."""

import math
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby

import numpy as np

from gemlet.api import Embedder, Model
from gemlet.documents.qa.checklists import Check, with_examples
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.judge import Judge
from gemlet.documents.qa.likeness import Likeness
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.provisions import Provision, provisions_of
from gemlet.documents.qa.questions import language_of
from gemlet.documents.qa.results import Finding, Scan
from gemlet.documents.qa.sources import Sources

LEAST_SCORE = 0.5
_WORTH_ASKING = -2.0  # the log-odds by likeness alone, above which the model is asked about a further check
_BENEFIT = 0.5  # of the doubt, since a missed clause costs a reviewer more than a needless one
_JUDGED = 0.7  # what the model's log-odds count for, since they repeat part of what the likeness has said


class Scanner:
    """One thread may scan any number of documents with it."""

    def __init__(
        self, model: Model, embedder: Embedder | None, checks: Sequence[Check], on_progress: OnProgress | None = None
    ) -> None:
        self.checks, self._report = list(map(with_examples, checks)), on_progress or (lambda *_: None)
        self._progress = 0, 1
        self._judge = Judge(model, on_progress)
        self._likeness = Likeness(self.checks, embedder, lambda: self._report("scan", *self._progress))

    def run(self, sources: Sources, excerpts: Sequence[Excerpt] | None = None) -> Generator[Finding | Scan, None, None]:
        """Findings in reading order, and then the `Scan`. Without `excerpts`, everything is read."""
        findings = []
        for finding in self.findings(provisions_in(sources, sources.excerpts if excerpts is None else excerpts)):
            findings.append(finding)
            yield finding
        yield self.result(sources, findings, excerpts)

    def findings(self, provisions: Sequence[Provision], chosen: range | None = None) -> Iterator[Finding]:
        for at in range(len(provisions)) if chosen is None else chosen:
            self._progress = at, len(provisions)
            self._report("scan", *self._progress)
            yield from self._in(provisions[at])
            self._report("scan", at + 1, len(provisions))

    def result(self, sources: Sources, findings: list[Finding], excerpts: Sequence[Excerpt] | None) -> Scan:
        met = {finding.check for finding in findings}
        coverage = (
            sources.coverage(sources.excerpts, "whole") if excerpts is None else sources.coverage(excerpts, "search")
        )
        return Scan(
            findings, [check.name for check in self.checks if check.name not in met], coverage, sources.model.name
        )

    def _in(self, provision: Provision) -> list[Finding]:
        language = language_of(provision.text)
        odds = self._likeness.log_odds([one.text for one in provision.sentences], language).max(axis=0) + _BENEFIT
        if self._judge.knows(language):
            # The model reads every clause, since it may see what the embedder misses. That is most of the cost, so the
            # checks that are far from a clause are all that is left out.
            asked = np.flatnonzero(odds >= min(_WORTH_ASKING, odds.max()))
            descriptions = [self.checks[at].description for at in asked.tolist()]
            odds[asked] += _JUDGED * np.array(self._judge.log_odds(provision.text, descriptions, language))
        scores = [round(0.5 + 0.5 * math.tanh(one / 2), 3) for one in odds]
        met = ((check, score) for check, score in zip(self.checks, scores, strict=True) if score >= LEAST_SCORE)
        return [Finding(check.name, score, provision.citation) for check, score in met]


def provisions_in(sources: Sources, excerpts: Sequence[Excerpt]) -> list[Provision]:
    by_document = groupby(excerpts, lambda excerpt: excerpt.number[0])
    return [one for at, own in by_document for one in provisions_of(sources.corpus.document(at).passages, list(own))]

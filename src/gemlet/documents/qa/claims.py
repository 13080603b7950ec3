"""Holding each sentence of an answer against what was read, and finding the quotes that support it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemlet.documents.qa.evidence import LEAST_UNCOPIED, Evidence, Inquiry
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.figures import facts_in, figures_in
from gemlet.documents.qa.questions import clauses_of, is_open, language_of, subject_terms
from gemlet.documents.qa.quotes import citation_of
from gemlet.documents.qa.results import Cell, Citation
from gemlet.documents.qa.rows import YEAR, place_of
from gemlet.documents.qa.signals import shared
from gemlet.documents.qa.sources import Sources
from gemlet.documents.qa.statements import Statement

_COPIED = 0.5  # the share of a claim's own words that one sentence must have to count as its source
_PARAPHRASED, _LONG_CLAIM = 0.2, 6  # the share that an open answer, or a claim of so many terms, must keep
_SEARCHED = 12  # passages; in more than these, a claim's source is looked for by its words
_FRAMING = subject_terms("true false answer according provided given mentioned stated 答案，不，会，能")
_REFUSAL = re.compile(
    r"""\bno\s(?:specific\s)?(?:information|mention)\b | \b(?:cannot|can't|unable\sto)\s(?:be\s)?(?:answer|determin)
      | (?:not|n't)\s(?:explicitly\s)?(?:say|mention|specif|state|provide|contain|include|given)
      | (?:没有|未|无法)(?:明确)?(?:提[到及供]|说明|找到|回答|确定|相关)""",
    re.VERBOSE | re.IGNORECASE,
)


class Verdict(NamedTuple):
    citations: list[Citation]
    faults: list[str]  # the figures that no quote has, or else the claim itself; empty if it may be shown
    says_something: bool = True  # unlike "The terms are as follows:"
    refuses: bool = False  # it says, in the model's own words, that the documents do not tell


class Checker:
    """`evidence` is empty for a summary, whose claims may come from anywhere and be in any words."""

    def __init__(
        self, sources: Sources, inquiry: Inquiry, evidence: Sequence[Evidence], read: Sequence[Excerpt]
    ) -> None:
        self._sources, self._inquiry, self._evidence, self._read = sources, inquiry, evidence, read
        self._asked = subject_terms(inquiry.question)

    def check(self, claim: str, *, first: bool) -> Verdict:
        """The `first` claim answers the question, so its source must bear on that. Later ones may add exceptions."""
        said, figures = subject_terms(claim), figures_in(claim)
        new, pool = said - self._asked - _FRAMING, self._pool(claim)
        held = {one: {text for text in figures if figures[text] & facts_of(one)} for one in pool}
        known = {found.statement: found.support for found in self._evidence}

        def fit(one: Statement) -> tuple[float, bool, float]:
            own = shared(new, one.own_terms) + shared(set(figures), held[one])
            return own + shared(said, one.terms) / 4 + 0.3 * (one in known), one in known, known.get(one, 0)

        best = max(pool, key=fit)
        stated = {text for text in held[best] if not figures[text] & facts_in(self._inquiry.question)}
        copied = shared(new, best.own_terms) >= _COPIED or bool(
            stated and (best in known or said & self._asked & best.terms or new & best.terms)
        )
        if not copied and _REFUSAL.search(claim):
            return Verdict([], [claim], refuses=True)
        quoted = [best] if copied else [found.statement for found in self._evidence[:1]]
        missing = []
        for text, readings in figures.items():
            if any(text in held.get(one, ()) or self._is_setting(text, readings, one) for one in quoted):
                continue
            words = said - subject_terms(text)
            holders = [one for one in pool if text in held[one] and (one in known or words & one.terms or not words)]
            quoted += [max(holders, key=fit)] if holders else []
            missing += [] if holders else [text]
        if missing := missing or _of_other_years(claim, self._inquiry.question, quoted):
            return Verdict([], missing)
        opens_list = claim.endswith((":", "："))
        if self._evidence:
            if first and not copied and self._evidence[0].support < LEAST_UNCOPIED:
                return Verdict([], [claim])
            if not copied and new and not self._follows(claim, new):
                return Verdict([], [claim])
            if first and not (new or figures or opens_list) and is_open(self._inquiry.question):
                return Verdict([], [claim])  # it only repeats the question
            sources = quoted if copied else quoted[1:]
            if first and sources and not any(map(self.bears, sources)):
                return Verdict([], [claim])
        citations = [cite(one, figures.values()) for one in quoted] if copied or figures or first else []
        return Verdict(citations, [], says_something=copied or not opens_list)

    def bears(self, statement: Statement) -> bool:
        """Whether it is evidence, or the sentence after one, in which an answer often goes on."""
        if self._inquiry.bears(statement):
            return True
        siblings = self._inquiry.of(statement.excerpt)
        before = siblings[: siblings.index(statement)][-1:]
        return not statement.row and any(found.statement in before for found in self._evidence)

    def _follows(self, claim: str, new: set[str]) -> bool:
        """For a claim in the model's own words. A paraphrase of any length keeps some of its source's."""
        sources = [found.statement for found in self._evidence]
        language, question = language_of(claim), self._inquiry.question
        translated = language == language_of(question) and any(language_of(one.text) != language for one in sources)
        kept = shared(new, set().union(*(one.terms for one in sources)))
        if not translated and kept < _PARAPHRASED and (len(new) >= _LONG_CLAIM or is_open(question)):
            return False
        return self._inquiry.makes_likely(claim, self._evidence)

    def _is_setting(self, text: str, readings: set[object], quoted: Statement) -> bool:
        """A clause's number, or a figure that the question gave, may stand anywhere in the quote's passage."""
        is_clause = all(isinstance(reading, str) for reading in readings)
        if not is_clause and not readings & facts_in(self._inquiry.question):
            return False
        return bool(readings & facts_in(f"{quoted.excerpt.location}\n{quoted.excerpt.text}"))

    def _pool(self, claim: str) -> list[Statement]:
        excerpts = self._read
        if len(excerpts) > _SEARCHED:
            numbers = {excerpt.number for excerpt in excerpts}
            excerpts = [one for one in self._sources.best(claim, meaning=False) if one.number in numbers] or excerpts[
                :1
            ]
        own = (one for excerpt in excerpts for one in self._inquiry.of(excerpt))
        return list(dict.fromkeys([*(found.statement for found in self._evidence), *own]))


def _of_other_years(claim: str, question: str, quoted: Sequence[Statement]) -> list[str]:
    """The figures that are quoted only from the column of another year than they are said to be for."""
    wrong = []
    for clause in clauses_of(claim):
        if not (years := YEAR.findall(clause) or YEAR.findall(claim) or YEAR.findall(question)):
            continue
        for text, readings in figures_in(YEAR.sub(" ", clause)).items():
            headings = [cell.heading for one in quoted for cell in cite(one, [readings]).cells]
            if headings and all(YEAR.search(one) and not {*years} & {*YEAR.findall(one)} for one in headings):
                wrong.append(text)
    # "Up from 8,000" may name an earlier year's figure, beside the one that was asked for.
    return wrong if len(wrong) == len(figures_in(YEAR.sub(" ", claim))) or len({*YEAR.findall(claim)}) > 1 else []


def facts_of(statement: Statement) -> set[object]:
    if not (row := statement.row):
        return facts_in(statement.quote)
    cells = (facts_in(cell, row.multiple(at)) for at, cell in enumerate(row.cells))
    return facts_in("\n".join([*row.headings, row.section])).union(*cells)


def cite(statement: Statement, figures: Iterable[set[object]] = (), columns: Iterable[int] = ()) -> Citation:
    """A row's citation names the cells in `columns`, and those that hold any of the `figures`."""
    excerpt, row, wanted = statement.excerpt, statement.row, set().union(*figures)
    citation = citation_of(excerpt, statement.start, statement.end)
    if not row:
        return citation
    holding = (at for at, cell in enumerate(row.cells) if wanted & facts_in(cell, row.multiple(at)))
    cells = [
        Cell(row.cells[at], row.headings[at], place_of(row, at, excerpt.text, excerpt.repeated, excerpt.location))
        for at in sorted({*columns, *holding})
    ]
    return replace(citation, cells=cells)


def merged(citations: Iterable[Citation]) -> list[Citation]:
    """Each quote once, with all its cells."""
    found: dict[Citation, list[Cell]] = {}
    for citation in citations:
        found.setdefault(replace(citation, cells=[]), []).extend(citation.cells)
    return [replace(citation, cells=list(dict.fromkeys(cells))) for citation, cells in found.items()]

"""Answering "list all" and "how many clauses" by a scan, since a model that is asked for a list stops early."""

from collections.abc import Generator

from gemlet.documents.qa.checklists import one_check
from gemlet.documents.qa.claims import merged
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.questions import asks_for_risks, asks_how_many, counts_clauses, language_of, listed_topic
from gemlet.documents.qa.results import Answer, Finding, Scan
from gemlet.documents.qa.scanner import Scanner
from gemlet.documents.qa.sources import Sources, hits_of
from gemlet.documents.retrieval.statements import tidy

MOST_SCANNED = 65_536  # tokens; of more, a question scans only what a search finds

PARTIAL = {"en": "(This list may be partial.)", "zh": "（此列表可能不完整。）"}
_COUNT = {"en": "Clauses found: {}.", "zh": "共找到{}处。"}
_UNCOUNTED = {
    "en": "One clause may hold several, so no number is given.",
    "zh": "一个条款可能包含多项，因此未给出总数。",
}


def list_all(sources: Sources, inquiry: Inquiry) -> Generator[str, None, Answer | None]:
    """Yields a line for each clause. None, with nothing yielded, for another kind of question or if none is found."""
    question, risks = inquiry.question, asks_for_risks(inquiry.question)
    if not risks and (listed_topic(question) is None or sources.cited(question) or _is_about_a_table(inquiry)):
        return None
    partial = sources.coverage([]).total_tokens > MOST_SCANNED
    excerpts = sorted(inquiry.hits(), key=lambda hit: hit.number) if partial else None
    scanner = Scanner(sources.model, sources.corpus.embedder, one_check(question), inquiry.on_progress)
    text, language = "", language_of(question)
    for item in scanner.run(sources, excerpts):
        if isinstance(item, Finding):
            line = f"- {f'{item.check}: ' if risks else ''}{tidy(item.citation.quote)}"
            yield (piece := f"\n{line}" if text else line)
            text += piece
    assert isinstance(item, Scan)
    if not item.findings:
        return None
    citations = merged(finding.citation for finding in item.findings)
    notes = []
    if asks_how_many(question):
        notes.append(_COUNT[language].format(len(citations)) if counts_clauses(question) else _UNCOUNTED[language])
    if partial:
        notes.append(PARTIAL[language])
    if notes:
        yield (piece := f"\n\n{' '.join(notes)}")
        text += piece
    return Answer(
        answer=text,
        citations=citations,
        found=True,
        check=[],
        cut=False,
        coverage=item.coverage,
        passages=hits_of(sources.excerpts if excerpts is None else excerpts),
        support=max(finding.score for finding in item.findings),
        model=item.model,
        partial=partial,
    )


def _is_about_a_table(inquiry: Inquiry) -> bool:
    """Rows differ by their values, which likeness cannot tell apart."""
    statements = [one for excerpt in inquiry.likely[:1] for one in inquiry.of(excerpt)]
    return 2 * sum(bool(one.row) for one in statements) > len(statements)

"""A page for a reviewer: each item beside its source, the least supported first. It loads and runs nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment

from gemlet.documents.qa.records import WELL_SUPPORTED, as_text
from gemlet.documents.qa.results import Citation, Field, Record, Reference, Scan

_AROUND = 300  # characters of a passage on each side of a quote


class _Source(NamedTuple):
    place: str
    before: str
    quote: str
    after: str


class _Item(NamedTuple):
    support: float
    heading: str
    state: str  # "good", "doubtful" or "wrong"
    status: str
    lines: Sequence[str]
    sources: Sequence[_Source] = ()


def scan_report(scans: Mapping[str, Scan], failures: Sequence[str] = ()) -> str:
    """`scans` are by file, and `failures` say which files gave none."""
    items, summary = [], list(failures)
    for file, scan in scans.items():
        summary.append(f"{file}: {scan.coverage}".removeprefix(": "))
        if scan.unmet:
            items.append(
                _Item(0.0, file or "Checks", "doubtful", "Nothing met these checks:", [" · ".join(scan.unmet)])
            )
        for one in scan.findings:
            items.append(
                _Item(one.score, one.check, _state(one.score), f"Score {one.score:.2f}", [], [_source(one.citation)])
            )
    return _page("Findings", summary, items)


def verification_report(references: Sequence[Reference], notes: Sequence[str] = ()) -> str:
    items = []
    for one in references:
        sources = [_source(one.citation)] if one.citation else []
        sources += [_source(one.fitting, "Fits better: ")] if one.fitting else []
        state = _state(one.support) if one.verdict == "found" else "wrong"
        status = f"{one.verdict.capitalize()}. {one.reason or f'Support {one.support:.2f}'}"
        items.append(_Item(one.support, one.cited, state, status, [one.sentence], sources))
    return _page("Citations", [verdict_counts(references), *notes], items)


def verdict_counts(references: Sequence[Reference]) -> str:
    counts = Counter(one.verdict for one in references)
    return f"Found: {counts['found']}. Mismatched: {counts['mismatch']}. Missing: {counts['missing']}."


def records_report(records: Sequence[Record], failures: Sequence[str] = ()) -> str:
    summary = [*failures, *(f"{one.file}: {one.coverage}" for one in records)]
    items = [item for one in records for name, field in one.fields.items() for item in _items(one.file, name, field)]
    return _page("Extracted fields", summary, items)


def _items(file: str, name: str, field: Field) -> Iterator[_Item]:
    own = {doubt for item in field.items for doubt in item.doubts}
    for one in field.items or [field]:
        doubts = (
            [*one.doubts, *(doubt for doubt in field.doubts if doubt not in own and one is field.items[0])]
            if field.items
            else field.doubts
        )
        sources = [_source(one.citation)] if one.citation else []
        sources += [_source(rival.citation, "Conflicting: ") for rival in one.conflicts if rival.citation]
        if one.value is None:
            yield _Item(
                0.0 if doubts else 1.0, name, "doubtful" if doubts else "good", "No value was found.", [file, *doubts]
            )
        else:
            state = "doubtful" if doubts else _state(one.support)
            yield _Item(
                one.support, f"{name}: {as_text(one.value)}", state, f"Support {one.support:.2f}", doubts, sources
            )


def _state(support: float) -> str:
    return "good" if support >= WELL_SUPPORTED else "doubtful"


def _source(citation: Citation, label: str = "") -> _Source:
    before, quote, after = citation.passage.partition(citation.quote)
    before = before if len(before) <= _AROUND else f"…{before[-_AROUND:]}"
    after = after if len(after) <= _AROUND else f"{after[:_AROUND]}…"
    return _Source(label + citation.place, before, quote, after)


def _page(title: str, summary: Sequence[str], items: Sequence[_Item]) -> str:
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    ordered = sorted(items, key=lambda item: (item.state == "good", item.support))
    return template.render(title=title, summary=summary, items=ordered)

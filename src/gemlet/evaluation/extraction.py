"""`extract`: the whole of extraction, scored field by field against a corrected sheet."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gemlet.api import Model
from gemlet.documents.qa.extraction import extract
from gemlet.documents.qa.fields import Schema
from gemlet.documents.qa.figures import figures_in
from gemlet.documents.qa.records import as_text
from gemlet.documents.review.corrections import TrueRecord
from gemlet.evaluation.metrics import score, tokens
from gemlet.evaluation.qa import summary_of
from gemlet.evaluation.trial import Outcome, Report


@dataclass(frozen=True)
class Extraction:
    schema: Schema
    records: Sequence[TrueRecord]
    embedder: str | None = None
    whole: bool = False

    def run(self, model: Model, report: Report) -> Outcome:
        marked, longest, began = [], 0, time.perf_counter()
        for done, truth in enumerate(self.records):
            report(done, len(self.records))
            source = truth.files if len(truth.files) > 1 else truth.files[0]
            record = extract(model, self.schema, source, embedder=self.embedder, whole=self.whole)
            longest = max(longest, record.coverage.total_tokens)
            for name, expected in truth.values.items():
                field = record.fields[name]
                exact, f1 = compare(field.value, expected)
                texts = {"prediction": _shown(field.value), "references": [_shown(expected)]}
                scores = {"exact_match": exact, "f1": f1, "doubtful": bool(field.doubts)}
                marked.append(
                    {
                        "place": truth.place,
                        "field": name,
                        **texts,
                        **scores,
                        "finish_reason": "length" if field.cut else "stop",
                    }
                )
        report(len(self.records), len(self.records))
        names = dict.fromkeys(row["field"] for row in marked)
        fields = {name: summary_of([row for row in marked if row["field"] == name]) for name in names}
        seconds = (time.perf_counter() - began) / len(marked)
        return Outcome(
            summary_of(marked) | {"fields": fields}, {"longest_document": longest}, model.is_chat, None, seconds, marked
        )


def compare(value: Any, expected: Any) -> tuple[bool, float]:
    """Exact match and F1. A list's items may come in any order, and its F1 counts items."""
    if isinstance(value, list) and isinstance(expected, list):
        common = (Counter(map(_plain, value)) & Counter(map(_plain, expected))).total()
        return common == len(value) == len(expected), 2 * common / (len(value) + len(expected))
    ours, theirs = (figures_in(one).get(one) if isinstance(one, str) else None for one in (value, expected))
    if ours and theirs:  # a date such as 11/12/2024 has two readings
        return bool(ours & theirs), float(bool(ours & theirs))
    if _plain(value) == _plain(expected):
        return True, 1.0
    return (
        score(value, [expected], strict=False) if isinstance(value, str) and isinstance(expected, str) else (False, 0.0)
    )


def _plain(value: Any) -> object:
    """Equal for spellings that mean the same. A spreadsheet respells the dates that are typed into it."""
    if isinstance(value, dict):
        return frozenset((key, _plain(inner)) for key, inner in value.items() if inner is not None)
    if isinstance(value, list):
        return frozenset(Counter(map(_plain, value)).items())
    if not isinstance(value, str):
        return value
    return frozenset(figures[value]) if value in (figures := figures_in(value)) else tuple(tokens(value))


def _shown(value: Any) -> str:
    return "" if value is None else as_text(value)

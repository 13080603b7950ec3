"""A corrected sheet as examples: the prompts that extracting or scanning gives a model, with the right replies."""

import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gemlet.datasets import Columns, Row, read_rows
from gemlet.documents.loader import read
from gemlet.documents.qa.excerpts import Excerpt, excerpts_of
from gemlet.documents.qa.fields import FieldSpec, field_specs
from gemlet.documents.qa.figures import facts_in, figures_in
from gemlet.documents.qa.items import MOST_IN_CLAUSE
from gemlet.documents.qa.prompts import NOT_FOUND, format_excerpts, json_request, opening_turn, yes_or_no_prompt
from gemlet.documents.qa.questions import subject_terms
from gemlet.documents.qa.signals import shared
from gemlet.documents.qa.sources import fitting
from gemlet.documents.qa.values import leaves
from gemlet.documents.retrieval.bm25 import Ranking
from gemlet.documents.retrieval.statements import tidy
from gemlet.documents.review.corrections import TrueRecord, is_workbook, read_sheet
from gemlet.errors import GemletError

_BYTES = 2400  # of a document in one example, so that it is well within the default length
_HITS = 4
_COPIED = 0.6


def read_examples(path: Path, columns: Columns) -> list[Row]:
    """From a workbook that `extract` or `scan` wrote, or from any other file of examples."""
    if not is_workbook(path):
        return read_rows(path, columns)
    sheet = read_sheet(path)
    if sheet.about.get("kind") == "findings":
        return [
            _row(one.place, yes_or_no_prompt(tidy(one.quote), one.description), "Yes" if one.right else "No")
            for one in sheet.findings()
        ]
    if sheet.about.get("kind") != "records":
        raise GemletError(f"{path} is not a workbook from `gemlet extract` or `gemlet scan`; save other tables as CSV.")
    schema, records = sheet.records()
    if not (rows := [row for record in records for row in _of_record(record, field_specs(schema))]):
        raise GemletError(f"None of the values in {path} is in its files.")
    return rows


def _of_record(record: TrueRecord, specs: Sequence[FieldSpec]) -> Iterator[Row]:
    excerpts = [
        excerpt
        for position, document in enumerate(map(read, record.files))
        for number in range(len(document.passages))
        for excerpt in excerpts_of(document, position, number, lambda text: len(text.encode(errors="replace")), _BYTES)
    ]
    ranking = Ranking(excerpt.text for excerpt in excerpts)
    for spec in (spec for spec in specs if spec.name in record.values):
        value, place = record.values[spec.name], f"{record.place}, {spec.name}"
        near = [excerpts[at] for at, _ in ranking.best(spec.about, _HITS)]
        by_source: dict[Excerpt | None, list[Any]] = {}
        for one in value if spec.item and value else [value]:
            words = "" if spec.closed else " ".join(leaves(one))
            hits = (excerpts[at] for at, _ in ranking.best(f"{words} {words} {spec.about}", 4 * _HITS))
            source = next((hit for hit in [*hits, *excerpts] if _holds(hit.text, words)), None) if words else None
            if words and not source:  # it would teach the model to make values up
                warnings.warn(f"{place}: {words!r:.40} is not in the file's words, so it is left out.", stacklevel=1)
            else:
                by_source.setdefault(source, []).append(one)
        for source, values in by_source.items():
            shown = (
                [source]
                if source and spec.item
                else fitting([*filter(None, [source]), *near, *excerpts[:_HITS]], _BYTES)
            )
            yield _example(place, spec, format_excerpts(shown), values if spec.item and value else values[0])


def _holds(text: str, value: str) -> bool:
    words = {term for term in subject_terms(value) if not term[0].isdecimal()}
    if figures := figures_in(value).values():
        return all(readings & facts_in(text) for readings in figures)
    return shared(words, subject_terms(text)) >= _COPIED


def _example(place: str, spec: FieldSpec, text: str, value: Any) -> Row:
    if not spec.schema:
        asking, reply = spec.about, value or NOT_FOUND
    else:
        asking = json_request(spec.about, spec.with_some_items(MOST_IN_CLAUSE) if spec.item and value else spec.schema)
        reply = json.dumps({spec.name: value}, ensure_ascii=False)
    return _row(place, [{"role": "user", "content": opening_turn(text, f"Question: {asking}")}], reply)


def _row(place: str, prompt: Sequence[dict[str, str]], reply: str) -> Row:
    return Row(place, [*prompt, {"role": "assistant", "content": reply}])

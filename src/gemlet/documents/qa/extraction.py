"""One record from one document. Each field is a question of its own, after the same stored prefix."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from gemlet.api import Model
from gemlet.documents.loader import label
from gemlet.documents.qa.claims import Checker, cite
from gemlet.documents.qa.evidence import LEAST_UNCOPIED, Evidence, Inquiry
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.figures import facts_in, figures_in
from gemlet.documents.qa.matching import match
from gemlet.documents.qa.prompts import OnProgress, Prompter, format_excerpts, format_statements, says_not_found
from gemlet.documents.qa.questions import as_question, subject_terms
from gemlet.documents.qa.quotes import (
    Segment,
    decoded_spans,
    locate,
    segment_of,
    shared_runs,
    span_grammar,
    within_limit,
)
from gemlet.documents.qa.results import Field, Record
from gemlet.documents.qa.signals import Signals
from gemlet.documents.qa.sources import Sources, fitting
from gemlet.documents.qa.statements import Statement
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice, Source
from gemlet.errors import GemletError

VERBATIM = "x-verbatim"
VALUE_TOKENS = 256
_CLAUSE_NUMBER = re.compile(r"\d\d?[.)、]")
_BESIDE_VERBATIM = {VERBATIM, "type", "title", "description", "examples", "default", "$comment"}


class FieldSpec(NamedTuple):
    name: str
    about: str  # the question that is asked for it
    schema: dict[str, Any] | None  # of an object with only this field; None for a verbatim one

    @property
    def closed(self) -> bool:
        """Whether its value is chosen from a list."""
        return any("enum" in inner or "const" in inner for inner in _mappings(self.schema))

    def among(self, figures: Iterable[Decimal]) -> "FieldSpec":
        """A plain number can then be only one of these. Any other field is left as it is."""
        own = self.schema["properties"][self.name]["anyOf"][0] if self.schema else {}
        if own.get("type") not in ("integer", "number") or own.keys() - _BESIDE_VERBATIM:
            return self
        numbers = [int(one) if one == int(one) else float(one) for one in figures]
        allowed = {"enum": [*dict.fromkeys(one for one in numbers if own["type"] == "number" or one == int(one)), None]}
        return self._replace(schema={**(self.schema or {}), "properties": {self.name: allowed}})


def field_specs(schema: object) -> list[FieldSpec]:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    if not isinstance(schema, Mapping) or not isinstance(properties, Mapping) or not properties:
        raise GemletError('The schema must be a JSON Schema of an object, with its fields under "properties".')
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    fields = []
    for name, field in properties.items():
        if not isinstance(field, Mapping):
            raise GemletError(f"The schema of the field {name!r:.40} must be an object.")
        if any(VERBATIM in inner for inner in _mappings([*field.values(), shared])):
            raise GemletError(f"{VERBATIM} goes directly on a field of the record, not inside one or in $defs.")
        about = str(field.get("description") or field.get("title") or str(name).replace("_", " "))
        if not field.get(VERBATIM):
            plain = {key: value for key, value in field.items() if key != VERBATIM}
            alone = {"properties": {name: {"anyOf": [plain, {"type": "null"}]}}, "required": [name]}
            fields.append(FieldSpec(name, about, {"type": "object", "additionalProperties": False, **alone, **shared}))
        elif field.keys() - _BESIDE_VERBATIM or field.get("type", "string") not in ("string", ["string", "null"]):
            raise GemletError(f"The verbatim field {name!r:.40} must be a string with no other constraint.")
        else:
            fields.append(FieldSpec(name, about, None))
    return fields


def extract(
    model: Model,
    schema: Mapping[str, Any],
    source: Source | Corpus,
    *,
    budget: int | None = None,
    whole: bool = False,
    password: str | None = None,
    max_tokens: int = VALUE_TOKENS,
    on_progress: OnProgress | None = None,
    encoding: str | None = None,
    embedder: EmbedderChoice = None,
) -> Record:
    """The fields of `schema` from one file. A field without evidence is null."""
    specs = field_specs(schema)
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 (never raises)
        raise GemletError(f"{source} is a folder, and a record is made from one file.")
    corpus = source
    if not isinstance(corpus, Corpus):
        corpus = Corpus(corpus, embedder=embedder, password=password, encoding=encoding, on_disk=model.uses_disk)
    sources, (summary,) = Sources(model, corpus, budget, whole), corpus.summaries
    signals = Signals(sources.model, sources.corpus.embedder)
    inquiries = {field.name: Inquiry(sources, as_question(field.about), "", on_progress, signals) for field in specs}
    match(list(inquiries.values()))
    found = [field for field in specs if inquiries[field.name].evidence]
    fields = {name: Field(None, None, [], False, inquiry.best_support()) for name, inquiry in inquiries.items()}
    if sources.method == "search":
        steps = [(_hits(sources, inquiries[field.name]), field) for field in found]
    else:  # part by part, so that the prefix store need hold only one at a time
        steps = [(part, field) for part in sources.parts for field in found]
    seen: list[Excerpt] = []
    for part, field in steps:
        inquiry, numbers = inquiries[field.name], {excerpt.number for excerpt in part}
        evidence = [one for one in inquiry.evidence if one.statement.excerpt.number in numbers]
        if fields[field.name].value is None and evidence:
            seen += part
            if filled := _fill(sources, inquiry, evidence, part, field, max_tokens):
                fields[field.name] = replace(filled, support=fields[field.name].support)
    name = label(source) if isinstance(source, str | os.PathLike) else str(summary.file)
    return Record(name, fields, sources.coverage(seen), list(summary.warnings), model.name)


def _hits(sources: Sources, inquiry: Inquiry) -> list[Excerpt]:
    return fitting([*(found.statement.excerpt for found in inquiry.evidence), *inquiry.hits()], sources.budget)


def _fill(
    sources: Sources,
    inquiry: Inquiry,
    evidence: Sequence[Evidence],
    part: Sequence[Excerpt],
    field: FieldSpec,
    max_tokens: int,
) -> Field | None:
    """A value that has no evidence behind it is asked for again, with nothing but the evidence in view."""
    model, statements = sources.model_for(part), [found.statement for found in evidence]
    quoted = (value for one in statements for values in figures_in(one.quote).values() for value in values)
    narrowed = field.among(value for value in quoted if isinstance(value, Decimal))
    for text, read, asked in ((format_excerpts(part), part, field), (format_statements(statements), [], narrowed)):
        prompter, checker = Prompter(model, text, inquiry.on_progress), Checker(sources, inquiry, evidence, read)
        if field.schema:
            filled = _value(prompter, checker, asked, field.closed, evidence[0], max_tokens)
        else:
            filled = _verbatim(prompter, inquiry, statements, read, field, max_tokens)
        if filled and (filled.value is not None or asked is narrowed):
            return filled
    return None


def _verbatim(
    prompter: Prompter,
    inquiry: Inquiry,
    evidence: Sequence[Statement],
    read: Sequence[Excerpt],
    field: FieldSpec,
    max_tokens: int,
) -> Field | None:
    """The model first answers freely. If it is constrained from its first token, a small one stops after "The"."""
    reply = prompter.reply(field.about, max_tokens=max_tokens)
    if says_not_found(answer := reply.text.strip()):
        return None
    # The value may run on past a sentence, so whole passages are looked in. Those with evidence come first.
    passages, about = {one.excerpt.number: one.excerpt for one in evidence}, f"{field.about}\n{answer}"
    for excerpts in (passages.values(), read):
        place = locate(answer, list(map(segment_of, excerpts)), about)
        if place and place.aligned and any(map(inquiry.bears, inquiry.quoted(place.citation, excerpts))):
            return Field(place.span, place.citation, [], reply.finish_reason == "length")
    if place and place.aligned:  # it was copied from a sentence that is beside the point
        return None
    offered = within_limit(Segment(one.excerpt, one.quote, one.start) for one in evidence)
    # "It ends on three months' notice" holds the source's words among its own.
    figures = figures_in(answer).values()
    for run in (run for segment in offered for run in shared_runs(answer, segment.text)) if figures else ():
        if all(readings & facts_in(run) for readings in figures) and (place := locate(run, offered, about)):
            return Field(place.span, place.citation, [], False)
    reply = prompter.reply(field.about, answer, _grammar=span_grammar(offered), max_tokens=max_tokens)
    cut = reply.finish_reason == "length"
    place = locate(spans[0], offered, about) if (spans := decoded_spans(reply.text, cut)) else None
    if not place or not subject_terms(place.span) - subject_terms(field.about) or _CLAUSE_NUMBER.fullmatch(place.span):
        return None
    return Field(place.span, place.citation, [], cut)


def _value(
    prompter: Prompter, checker: Checker, field: FieldSpec, closed: bool, best: Evidence, max_tokens: int
) -> Field | None:
    assert field.schema
    shape = json.dumps(field.schema, ensure_ascii=False)
    advice = f" Reply in JSON, with null if the document does not say: {shape}" if prompter.model.is_chat else ""
    reply = prompter.reply(field.about + advice, schema=field.schema, max_tokens=max_tokens)
    try:
        value = json.loads(reply.text)[field.name]
    except ValueError:  # the grammar leaves a token limit as the only cause
        return Field(None, None, [], True)
    if value is None:
        return None
    if isinstance(value, bool) or (closed and not isinstance(value, dict)):  # the schema's words, not the text's
        return Field(value, cite(best.statement), [], False) if best.support >= LEAST_UNCOPIED else None
    verdict = checker.check(", ".join(_leaves(value)), first=True)
    return None if verdict.faults else Field(value, verdict.citations[0], [], False)


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _mappings(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _mappings(inner)

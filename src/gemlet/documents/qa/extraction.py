"""One record from one document. Each field is a question of its own, after the same stored prefix."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gemlet.api import Model
from gemlet.documents.loader import label
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.figures import unsupported
from gemlet.documents.qa.prompts import ASK_FOR_WORDS, OnProgress, Prompter, format_excerpts, says_not_found
from gemlet.documents.qa.quotes import (
    candidates,
    cite,
    decoded_spans,
    locate,
    segment_of,
    sentences,
    span_grammar,
    within_limit,
)
from gemlet.documents.qa.results import Field, Record
from gemlet.documents.qa.sources import BUDGET, Sources
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice, Source
from gemlet.errors import GemletError

VERBATIM = "x-verbatim"
VALUE_TOKENS = 256
_BESIDE_VERBATIM = {VERBATIM, "type", "title", "description", "examples", "default", "$comment"}


class FieldSpec(NamedTuple):
    name: str
    about: str  # the question that is asked for it
    schema: dict[str, Any] | None  # of an object with only this field; None for a verbatim one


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
    budget: int = BUDGET,
    whole: bool = False,
    password: str | None = None,
    max_tokens: int = VALUE_TOKENS,
    on_progress: OnProgress | None = None,
    encoding: str | None = None,
    embedder: EmbedderChoice = None,
) -> Record:
    """The fields of `schema` from one file. In parts, a field takes the first value found."""
    specs = field_specs(schema)
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 (never raises)
        raise GemletError(f"{source} is a folder, and a record is made from one file.")
    corpus = source
    if not isinstance(corpus, Corpus):
        corpus = Corpus(corpus, embedder=embedder, password=password, encoding=encoding, on_disk=model.uses_disk)
    sources, (summary,) = Sources(model, corpus, budget, whole), corpus.summaries
    fields = {field.name: Field(None, None, [], False) for field in specs}
    # Part by part, so that the prefix store need hold only one at a time.
    steps = [(part, field) for part in sources.fixed_parts for field in specs] or [
        (part, field) for field in specs for part in sources.parts_for(f"{field.name} {field.about}", on_progress)
    ]
    seen: list[Excerpt] = []
    for part, field in steps:
        if fields[field.name].value is None:
            found = (_value if field.schema else _verbatim)(
                Prompter(sources.model_for(part), format_excerpts(part), on_progress), part, field, max_tokens
            )
            if found.value is not None or found.cut:
                fields[field.name] = found
            seen += part
    name = label(source) if isinstance(source, str | os.PathLike) else str(summary.file)
    return Record(name, fields, sources.coverage(seen), list(summary.warnings))


def _verbatim(prompter: Prompter, part: Sequence[Excerpt], field: FieldSpec, max_tokens: int) -> Field:
    """The model first answers freely. If it is constrained from its first token, a small one stops after "The"."""
    reply = prompter.reply(field.about, max_tokens=max_tokens)
    if says_not_found(answer := reply.text.strip()):
        return Field(None, None, [], False)
    offered, about = list(map(segment_of, part)), f"{field.about}\n{answer}"
    place = locate(answer, offered, about)
    if not place or not place.aligned:
        # The value may run on past a sentence, so whole passages are offered.
        likely = candidates(sentences(part), field.about, answer)
        passages = {segment.excerpt.number: segment.excerpt for segment in likely}.values()
        offered = within_limit(map(segment_of, passages))
        grammar = span_grammar(offered)
        reply = prompter.reply(field.about, answer, request=ASK_FOR_WORDS, _grammar=grammar, max_tokens=max_tokens)
        spans = decoded_spans(reply.text, reply.finish_reason == "length")
        place = locate(spans[0], offered, about) if spans else None
    cut = reply.finish_reason == "length"
    return Field(place.span, place.citation, [], cut) if place else Field(None, None, [], cut)


def _value(prompter: Prompter, part: Sequence[Excerpt], field: FieldSpec, max_tokens: int) -> Field:
    assert field.schema
    shape = json.dumps(field.schema, ensure_ascii=False)
    advice = f" Reply in JSON, with null if the document does not say: {shape}" if prompter.model.is_chat else ""
    reply = prompter.reply(field.about + advice, schema=field.schema, max_tokens=max_tokens)
    try:
        value = json.loads(reply.text)[field.name]
    except ValueError:  # the grammar leaves a token limit as the only cause
        return Field(None, None, [], True)
    if value is None:
        return Field(None, None, [], False)
    said = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    citation = next(iter(cite(prompter, part, field.about, said.strip() or '""', 1)), None)
    return Field(value, citation, unsupported(said, (excerpt.text for excerpt in part)), False)


def _mappings(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _mappings(inner)

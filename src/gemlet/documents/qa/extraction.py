"""One record from one document. Each field is a question of its own, after the same stored prefix."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gemlet.api import Model
from gemlet.documents.document import Document
from gemlet.documents.loader import label
from gemlet.documents.qa.contradictions import other_quantity
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.fields import FieldSpec, field_specs
from gemlet.documents.qa.figures import facts_in, figures_in
from gemlet.documents.qa.items import lists_in
from gemlet.documents.qa.matching import match
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.questions import as_question
from gemlet.documents.qa.records import as_text, joined, listed, with_doubts, with_rivals
from gemlet.documents.qa.results import Field, Record
from gemlet.documents.qa.signals import Signals
from gemlet.documents.qa.sources import Sources, fitting
from gemlet.documents.qa.values import fill
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice, Source
from gemlet.errors import GemletError

VALUE_TOKENS = 256


def extract(
    model: Model,
    schema: Mapping[str, Any],
    source: Source | Corpus | Iterable[Source],
    *,
    budget: int | None = None,
    whole: bool = False,
    password: str | None = None,
    max_tokens: int = VALUE_TOKENS,
    on_progress: OnProgress | None = None,
    encoding: str | None = None,
    embedder: EmbedderChoice = None,
) -> Record:
    """The fields of `schema` from one file, or from a contract and its amendments. A field without evidence is null."""
    specs = field_specs(schema)

    def record_of(one: Source | Corpus) -> Record:
        if isinstance(one, str | os.PathLike) and os.path.isdir(one):  # noqa: PTH112 (never raises)
            raise GemletError(f"{one} is a folder, and a record is made from one file or a list of them.")
        corpus = one
        if not isinstance(corpus, Corpus):
            corpus = Corpus(corpus, embedder=embedder, password=password, encoding=encoding, on_disk=model.uses_disk)
        record = _record(Sources(model, corpus, budget, whole), specs, max_tokens, on_progress)
        return replace(record, file=label(one)) if isinstance(one, str | os.PathLike) else record

    if isinstance(source, str | os.PathLike | Document | Corpus):
        return record_of(source)
    if not (records := list(map(record_of, source))):
        raise GemletError("No file was named.")
    return joined(records, specs)


def _record(sources: Sources, specs: Sequence[FieldSpec], max_tokens: int, on_progress: OnProgress | None) -> Record:
    (summary,), signals = sources.corpus.summaries, Signals(sources.model, sources.corpus.embedder)
    inquiries = {field.name: Inquiry(sources, as_question(field.about), "", on_progress, signals) for field in specs}
    match(list(inquiries.values()))
    found = [field for field in specs if inquiries[field.name].evidence and not field.item]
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
            if filled := fill(sources, inquiry, evidence, part, field, max_tokens):
                fields[field.name] = replace(filled, support=fields[field.name].support)
    for field in found:
        rivals = _rivals(sources, inquiries[field.name], field, fields[field.name], max_tokens)
        fields[field.name] = with_rivals(fields[field.name], rivals)
    if lists := {field.name: (field, inquiries[field.name]) for field in specs if field.item}:
        seen += sources.excerpts
        for name, items in lists_in(sources, lists, max_tokens, on_progress).items():
            fields[name] = listed(items, lists[name][0], fields[name].support)
    fields = {field.name: with_doubts(fields[field.name], field, bool(summary.unread)) for field in specs}
    coverage, ((_, title),) = sources.coverage(seen), sources.corpus.names()
    return Record(str(summary.file), fields, coverage, list(summary.warnings), sources.model.name, title=title)


def _hits(sources: Sources, inquiry: Inquiry) -> list[Excerpt]:
    return fitting([*(found.statement.excerpt for found in inquiry.evidence), *inquiry.hits()], sources.budget)


def _rivals(sources: Sources, inquiry: Inquiry, spec: FieldSpec, field: Field, max_tokens: int) -> Iterator[Field]:
    """The value that each other sentence with evidence gives, when the model sees that sentence alone."""
    if field.value is None or not field.citation:
        return
    quote, figures = field.citation.quote, figures_in(as_text(field.value)).values()
    for found in inquiry.evidence:
        other = found.statement.quote
        agrees = figures and all(readings & facts_in(other) for readings in figures)
        agrees = agrees and not other_quantity(as_text(field.value), other)
        if other in quote or quote in other or agrees or (figures and not figures_in(other)):
            continue
        if rival := fill(sources, inquiry, [found], [], spec, max_tokens):
            yield replace(rival, support=found.support)

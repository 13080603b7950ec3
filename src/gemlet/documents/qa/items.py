"""The items of a record's lists. A scan finds the clauses, and the model is asked about each clause alone."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gemlet.documents.qa.checklists import Check
from gemlet.documents.qa.claims import cite
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.excerpts import title_of
from gemlet.documents.qa.fields import VERBATIM, FieldSpec, Schema, resolved
from gemlet.documents.qa.figures import facts_in, figures_in
from gemlet.documents.qa.prompts import OnProgress, Prompter, json_request
from gemlet.documents.qa.questions import subject_terms, topic_of
from gemlet.documents.qa.quotes import span_in
from gemlet.documents.qa.results import Citation, Field
from gemlet.documents.qa.scanner import Scanner, provisions_in
from gemlet.documents.qa.signals import shared
from gemlet.documents.qa.sources import Sources
from gemlet.documents.qa.statements import NUMBERING
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval.statements import tidy

MOST_IN_CLAUSE = 24  # items
_COPIED = 0.6  # the share of a text's words that its quote must have


def lists_in(
    sources: Sources, fields: Mapping[str, tuple[FieldSpec, Inquiry]], max_tokens: int, on_progress: OnProgress | None
) -> dict[str, list[Field]]:
    """By each field's name, its items in reading order. The document is read once for all of them."""
    checks = [Check(topic := topic_of(spec.about), topic) for spec, _ in fields.values()]
    scanner = Scanner(sources.model, sources.corpus.embedder, list(dict.fromkeys(checks)), on_progress)
    findings = list(scanner.findings(provisions_in(sources, sources.excerpts)))
    order = {excerpt.text: at for at, excerpt in enumerate(sources.excerpts)}
    lists = {}
    for (name, (spec, inquiry)), check in zip(fields.items(), checks, strict=True):
        quotes = {one.citation: one.score for one in findings if one.check == check.name}
        # "Who are the parties?" is like no clause, but a clause can answer it.
        for statement, support in inquiry.evidence:
            if not any(statement.quote in other.quote or other.quote in statement.quote for other in quotes):
                quotes[cite(statement)] = support
        in_order = sorted(quotes, key=lambda one: (order.get(one.passage, 0), one.passage.find(one.quote)))
        lists[name] = [
            replace(item, support=quotes[citation])
            for citation in in_order
            for item in _items_in(sources, spec, citation, max_tokens, on_progress)
        ]
    return lists


def _items_in(
    sources: Sources, field: FieldSpec, citation: Citation, max_tokens: int, on_progress: OnProgress | None
) -> Iterator[Field]:
    assert field.item
    text, schema = NUMBERING.sub("", STRUCK.sub(" ", citation.quote), count=1), field.with_some_items(MOST_IN_CLAUSE)
    prompter = Prompter(sources.model.scoped(on_disk=False), f"{title_of(citation.file)}\n\n{tidy(text)}", on_progress)
    asking = json_request(field.about, schema) if prompter.model.is_chat else field.about
    reply = prompter.reply(asking, schema=schema, max_tokens=max_tokens)
    said, cut = _complete_items(reply.text), reply.finish_reason == "length"
    values = [value for one in said if (value := _grounded(one, field.item, field, text)) is not None]
    yield from (Field(value, citation, [], cut) for value in values)
    if values:
        return
    # The clause was found to be one of those wanted, so it must not go unmentioned for the model's failing.
    if field.item.get("type", "string") == "string" and not field.item.keys() & {"enum", "const", "format", "pattern"}:
        yield Field(citation.quote, citation, [], False, doubts=["An item is a whole clause, since no part stood out."])
    else:
        yield Field(None, citation, [], cut)


def _complete_items(reply: str) -> list[Any]:
    """Of `{"name": [...]}`, which the token limit may have cut anywhere."""
    decoder, items = json.JSONDecoder(), []
    try:
        _, at = decoder.raw_decode(reply, reply.index('"'))
        at = reply.index("[", at)
        while reply[at] != "]":
            item, at = decoder.raw_decode(reply, len(reply) - len(reply[at + 1 :].lstrip()))
            at = len(reply) - len(reply[at:].lstrip())
            items += [item] if at < len(reply) else []  # a number at the very end may have lost digits
    except (ValueError, IndexError):
        pass
    return items


def _grounded(value: Any, schema: Schema, field: FieldSpec, text: str) -> Any:
    """`value`, with None for whatever `text` does not bear out."""
    if isinstance(value, Mapping):
        inner = {key: resolved(schema.get("properties", {}).get(key), field.root) for key in value}
        kept = {key: _grounded(one, inner[key], field, text) for key, one in value.items()}
        copied = [one for key, one in kept.items() if not _is_chosen(value[key], inner[key])]
        return kept if any(one is not None for one in copied or kept.values()) else None
    if isinstance(value, list):
        item = resolved(schema.get("items"), field.root)
        return [kept for one in value if (kept := _grounded(one, item, field, text)) is not None] or None
    if value is None or _is_chosen(value, schema):
        return value
    figures, terms = figures_in(str(value)).values(), subject_terms(str(value))
    if not figures and not terms - subject_terms(field.about):
        return None
    if schema.get(VERBATIM):
        return span_in(value, text)
    words = {term for term in terms if not term[0].isdecimal()}
    is_copied = not words or shared(words, subject_terms(text)) >= _COPIED
    return value if is_copied and all(readings & facts_in(text) for readings in figures) else None


def _is_chosen(value: object, schema: Schema) -> bool:
    return isinstance(value, bool) or "enum" in schema or "const" in schema

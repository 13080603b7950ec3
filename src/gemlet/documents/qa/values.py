"""One field's value from some passages, held against the evidence for that field."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from gemlet.documents.qa.claims import Checker, cite
from gemlet.documents.qa.evidence import LEAST_UNCOPIED, Evidence, Inquiry
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.fields import FieldSpec
from gemlet.documents.qa.figures import facts_in, figures_in
from gemlet.documents.qa.prompts import Prompter, format_excerpts, format_statements, json_request, says_not_found
from gemlet.documents.qa.questions import subject_terms
from gemlet.documents.qa.quotes import (
    Segment,
    decoded_spans,
    locate,
    segment_of,
    shared_runs,
    span_grammar,
    within_limit,
)
from gemlet.documents.qa.results import Field
from gemlet.documents.qa.sources import Sources
from gemlet.documents.qa.statements import Statement

_CLAUSE_NUMBER = re.compile(r"\d\d?[.)、]")


def fill(
    sources: Sources,
    inquiry: Inquiry,
    evidence: Sequence[Evidence],
    part: Sequence[Excerpt],
    field: FieldSpec,
    max_tokens: int,
) -> Field | None:
    """A value that has no evidence behind it is asked for again, with nothing but the evidence in view.

    Without a `part`, it is asked for only in that way.
    """
    statements = [found.statement for found in evidence]
    model = sources.model_for(part or [one.excerpt for one in statements])
    quoted = (value for one in statements for values in figures_in(one.quote).values() for value in values)
    narrowed = field.among(value for value in quoted if isinstance(value, Decimal))
    tries = [(format_excerpts(part), part, field), (format_statements(statements), [], narrowed)]
    for text, read, asked in tries if part else tries[1:]:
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
    asking = json_request(field.about, field.schema) if prompter.model.is_chat else field.about
    reply = prompter.reply(asking, schema=field.schema, max_tokens=max_tokens)
    try:
        value = json.loads(reply.text)[field.name]
    except ValueError:  # the grammar leaves a token limit as the only cause
        return Field(None, None, [], True)
    if value is None:
        return None
    if isinstance(value, bool) or (closed and not isinstance(value, dict)):  # the schema's words, not the text's
        return Field(value, cite(best.statement), [], False) if best.support >= LEAST_UNCOPIED else None
    verdict = checker.check(", ".join(leaves(value)), first=True)
    return None if verdict.faults else Field(value, verdict.citations[0], [], False)


def leaves(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(inner)
    elif value is not None and not isinstance(value, bool):
        yield str(value)

"""Putting values together: a list from its items, a field from rival values, and a record from several documents."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from gemlet.documents.qa.contradictions import is_negated, other_quantity
from gemlet.documents.qa.evidence import LEAST_SUPPORT
from gemlet.documents.qa.fields import FieldSpec
from gemlet.documents.qa.figures import figures_in
from gemlet.documents.qa.questions import subject_terms
from gemlet.documents.qa.results import Coverage, Field, Method, Record
from gemlet.documents.qa.values import leaves
from gemlet.documents.retrieval.terms import fold, terms

WELL_SUPPORTED = 0.7
_NEAR_MISS = 0.4

_ORDINALS = [*"first second third fourth fifth sixth seventh eighth ninth tenth".split(), *"一二三四五六七八九十"]  # noqa: SIM905
_ORDINAL = re.compile("|".join(_ORDINALS))
_NUMBERED = re.compile(
    r"(?:(?:no\.?|number|#|amendment|addendum)\s?|[(第]|协议)(\d{1,3})(?!\d|[-/.]\d)|^(\d{1,2})(?!\d)"
)
_AMENDMENT = re.compile(
    r"""amend | addend | supplement | variation | modification | (?<![a-z])rider | side[\s_-]letter | change[\s_-]order
      | (?:补充|变更|修订|修改)(?:协议|合同|条款|约定|书|函|单)""",
    re.VERBOSE,
)


def same_value(one: object, other: object) -> bool:
    """Two spellings of a figure are the same, and so are a name and a longer form of it."""
    if not isinstance(one, str) or not isinstance(other, str):
        return one == other
    if is_negated(one) != is_negated(other) or other_quantity(one, other):
        return False
    ours, theirs = (list(figures_in(text).values()) for text in (one, other))
    if ours or theirs:
        fewer, more = sorted((ours, theirs), key=len)
        return bool(fewer) and all(any(readings & rival for rival in more) for readings in fewer)
    shorter, longer = sorted((set(terms(text)) - {"the"} for text in (one, other)), key=len)
    return shorter <= longer if shorter else fold(one) == fold(other)


def with_rivals(field: Field, rivals: Iterable[Field]) -> Field:
    conflicts = list(field.conflicts)
    for rival in rivals:
        if rival.value is not None and not any(same_value(rival.value, one.value) for one in [field, *conflicts]):
            conflicts.append(replace(rival, doubts=[], conflicts=[]))
    return replace(field, conflicts=conflicts)


def listed(items: Sequence[Field], spec: FieldSpec, support: float) -> Field:
    """Without items it is null, and has no quote. An item without a value stands for a clause that gave none."""
    # Equal words from two clauses, such as "30 days", are two items unless the schema says otherwise.
    unique = spec.own.get("uniqueItems")
    keyed = {(json.dumps(one.value), None if unique else one.citation): one for one in reversed(items)}
    kept = [one for one in reversed(keyed.values()) if one.value is not None]
    check = [
        f"no item could be taken from: {one.citation.quote}" for one in items if one.value is None and one.citation
    ]
    if isinstance(most := spec.own.get("maxItems"), int) and len(kept) > most:
        check += [f"over maxItems: {as_text(one.value)}" for one in kept[most:]]
        kept = kept[:most]
    if not kept:
        return Field(None, None, check, any(one.cut for one in items), support)
    cut, weakest = any(one.cut for one in items), min(one.support for one in kept)
    return Field([one.value for one in kept], kept[0].citation, check, cut, weakest, items=kept)


def with_doubts(field: Field, spec: FieldSpec, unread: bool) -> Field:
    doubts = [doubt for item in field.items for doubt in item.doubts] + [f"Left out: {one}" for one in field.check]
    for other in field.conflicts:
        where = f" ({other.citation.file}, {other.citation.location})" if other.citation else ""
        doubts.append(f"Another place gives {as_text(other.value)}{where}.")
    if field.cut:
        doubts.append("It was cut by the token limit.")
    if field.value is None:
        if field.support >= _NEAR_MISS:
            how = "bears on it" if field.support >= LEAST_SUPPORT else "comes close"
            doubts.append(f"No value was found, but a sentence {how}.")
        if unread:
            doubts.append("It may be in a part that could not be read.")
    elif field.support < WELL_SUPPORTED:
        doubts.append("Its support is weak.")
    if field.citation and (isinstance(field.value, bool) or spec.closed):
        words = subject_terms(" ".join(leaves(field.value)))
        if not words or not words <= subject_terms(field.citation.quote):
            doubts.append("The model chose this value, which is not in the quote's words.")
    return replace(field, doubts=list(dict.fromkeys(doubts)))


def joined(records: Sequence[Record], specs: Sequence[FieldSpec]) -> Record:
    """A contract's record. A value in an amendment replaces an earlier one, which is then among its conflicts."""
    originals, amendments = ([one for one in records if _amends(one) == later] for later in (False, True))
    amendments = _in_order(amendments)
    coverage, fields = _sum([one.coverage for one in records]), {}
    for spec in specs:
        first, later = ([one.fields[spec.name] for one in group] for group in (originals, amendments))
        ranked = [*reversed(later), *sorted(first, key=lambda one: -one.support)]
        best = max(ranked, key=lambda one: one.support)
        if spec.item:
            field = listed([item for one in [*first, *later] for item in one.items], spec, best.support)
            field = replace(field, check=[*field.check, *(note for one in ranked for note in one.check)])
        else:
            field = next((one for one in ranked if one.value is not None), best)
            field = with_rivals(field, (rival for one in ranked for rival in [one, *one.conflicts]))
        fields[spec.name] = with_doubts(field, spec, bool(coverage.unread))
    warnings = [note for one in records for note in one.warnings]
    files = [one.file for one in [*originals, *amendments]]
    return Record(files[0], fields, coverage, warnings, records[0].model, files, [*originals, *amendments][0].title)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _amends(record: Record) -> bool:
    return bool(_AMENDMENT.search(fold(f"{PurePath(record.file).name} {record.title}")))


def _in_order(amendments: Sequence[Record]) -> list[Record]:
    """By the first of these that tells them all apart: their titles' numbers, their dates, and their files' names."""
    for key in (_number, _date):
        if len({key(one) for one in amendments} - {()}) == len(amendments):
            return sorted(amendments, key=key)
    return sorted(amendments, key=_name)


def _in_figures(text: str) -> str:
    return _ORDINAL.sub(lambda found: str(_ORDINALS.index(found[0]) % 10 + 1), fold(text))


def _number(record: Record) -> tuple[int, ...]:
    found = _NUMBERED.search(_in_figures(record.title))
    return (int(found[1] or found[2]),) if found else ()


def _date(record: Record) -> tuple[int, ...]:
    figures = figures_in(f"{record.title}\n{PurePath(record.file).stem}").values()
    return next(
        (one for values in figures for one in values if len(values) == 1 and isinstance(one, tuple) and one[0]), ()
    )


def _name(record: Record) -> list[tuple[str, int]]:
    """So that the tenth comes after the ninth."""
    pieces = re.findall(r"(\D*)(\d{0,9})", _in_figures(PurePath(record.file).stem))
    return [(words, int(number or 0)) for words, number in pieces]


def _sum(coverages: Sequence[Coverage]) -> Coverage:
    methods = {one.method for one in coverages}
    counts = zip(*((one.passages, one.total_passages, one.tokens, one.total_tokens) for one in coverages), strict=True)
    passages, total_passages, tokens, total_tokens = map(sum, counts)
    method: Method = "search" if "search" in methods else "parts"
    return Coverage(
        method, passages, total_passages, tokens, total_tokens, [note for one in coverages for note in one.unread]
    )

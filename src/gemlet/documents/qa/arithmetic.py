"""Changes, ratios, averages and sums. The model writes an expression over quoted figures, and gemlet computes it.

Where the question's words and years name the figures, the grammar allows only expressions over those.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import combinations, permutations
from typing import NamedTuple

from gemlet.documents.qa.claims import cite, merged
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.operations import (
    Operation,
    Worked,
    evaluate,
    expression_for,
    operations_in,
    result_text,
    working_text,
    written,
)
from gemlet.documents.qa.prompts import Prompter
from gemlet.documents.qa.questions import clauses_of, language_of, subject_terms
from gemlet.documents.qa.rows import YEAR, value_of
from gemlet.documents.qa.signals import shared
from gemlet.documents.qa.statements import Statement
from gemlet.documents.retrieval.terms import fold, terms

_NAMED = 0.6  # the share of a label's terms that a question must have, and of the question's that the passage must have
_ROWS, _FIGURES = 4, 8  # that are offered to the model
_SMALL_WORDS = set(terms("a an and as at by for from in of on or the to 的"))
_FILLER = subject_terms(
    "value amount number between year years fiscal fy period over across company ended both total since compared "
    "relative versus vs respect respective annual overall two three during end rate level figure "
    "年，比，到，从，至，较，相，为，共，两，间，度，公司，去，上，率，额，例"
)
_DERIVED = re.compile(r"change|variance|increase|decrease|growth|%|增减|变动|同比|增长", re.IGNORECASE)
_SPAN = re.compile(r"\b(?:to|through|between)\b|[-–至到]", re.IGNORECASE)
_IN_PROSE = re.compile(
    r"difference|how much (?:more|less)|percentage change|\bsum of|combined|相差|差额|之和|合计", re.IGNORECASE
)
_PROSE_FIGURE = re.compile(
    r"""(?<![\w.,~])\d+(?:,\d{3})*(?:\.\d+)?(?![\d~]) (?:\s?(%|thousand|million|billion|[万亿]?元|[天日年]|个月
        |(?:hour|day|week|month|year|dollar|euro|pound)s|yuan))?""",
    re.ASCII | re.VERBOSE,
)
_IN_ORDER = re.compile(r"\bthan\b|\bratio\b|\bas an? (?:percent|proportion|share)|[占比]|几倍", re.IGNORECASE)
# What an expression of the model's own must end in, for the last operation that the question names.
_OUTERMOST: dict[Operation, str] = {"change": "{0} - {0}", "ratio": "{0} / {0}", "growth": r"{0} / {0} \* 100"}


class Figure(NamedTuple):
    value: Decimal
    unit: str
    statement: Statement
    column: int | None = None
    heading: str = ""


Series = list[Figure]


def work_out(inquiry: Inquiry, prompter_for: Callable[[Sequence[Statement]], Prompter]) -> Worked | None:
    """None if the question asks for no arithmetic, or its figures are not there."""
    question = inquiry.question
    if not operations_in(question)[0]:
        return None
    rows = [one for excerpt in inquiry.likely for one in inquiry.of(excerpt) if _figures(one)]
    named = _named_rows(question, rows)
    rest = fold(question)
    for one in named:  # "Total assets" and "Average price" ask for no sum or average
        rest = rest.replace(fold(_label(one)).strip(" :") or "\0", " ")
    operations, _ = operations_in(rest)
    if len(operations) > 1 and "sum" in operations:  # mostly "the change in total assets"
        operations.remove("sum")
    if operations[:1] == ["growth"] or (operations == ["change", "share"] and "as a percent" in rest):
        operations = ["growth", *(one for one in operations if one == "average")]
    if not operations:
        return None
    subject = subject_terms(YEAR.sub(" ", operations_in(question)[1])) - _FILLER
    support = shared(subject, subject_terms(named[0].excerpt.text)) if named and subject else float(bool(named))
    if support < _NAMED:
        if not (evidence := inquiry.evidence):
            return None
        named, support = [found.statement for found in evidence if _figures(found.statement)][:1], evidence[0].support
        if not named:
            return _from_prose(inquiry, operations[0], prompter_for) if _IN_PROSE.search(question) else None
    if language_of(question) == language_of(named[0].excerpt.text):
        known = subject_terms("，".join(f"{one.file} {one.location} {one.text}" for one in inquiry.likely))
        if any(term.isalpha() and (term.isascii() or len(term) == 1) for term in subject - known):
            return None  # "revenue in Europe" is not the revenue
    years = _years(question, spanned=operations[0] in ("average", "sum"))
    if not all(any(str(year) in one.excerpt.text for one in named) for year in years):
        return None
    offered = list(_series(question, operations[0], years, named, rows)) if len(operations) == 1 else []
    if not offered and len(operations) == 1 and (operations[0] in ("sum", "average", "share") or len(years) < 2):
        return None  # "the total for 2019" is looked up
    return _write(question, operations, offered, [one for row in named for one in _figures(row)], support, prompter_for)


def _write(
    question: str,
    operations: list[Operation],
    offered: list[Series],
    figures: Series,
    support: float,
    prompter_for: Callable[[Sequence[Statement]], Prompter],
) -> Worked | None:
    """With nothing `offered`, the model may write any short expression over `figures`."""
    choices = {expression_for(operations[0], [one.value for one in series]): series for series in reversed(offered)}
    statements = list(dict.fromkeys(one.statement for series in offered or [figures] for one in series))
    by_text = {written(one.value): one for one in reversed(figures)}
    if len(choices) == 1:
        (expression,) = choices
    elif choices:
        expression = prompter_for(statements).expression(question, choices=list(choices))
    elif operations[-1] not in _OUTERMOST:
        return None
    else:
        figure = f"(?:{'|'.join(map(re.escape, by_text))})"
        term = rf"(?:{figure}|\({figure}(?: [-+] {figure}){{1,4}}\)(?: / [2-5])?)"
        expression = prompter_for(statements).expression(question, regex=_OUTERMOST[operations[-1]].format(term))
    used = choices.get(expression) or [
        by_text[one] for one in re.findall(r"\(-[\d.]+\)|[\d.]+", expression) if one in by_text
    ]
    try:
        value = evaluate(expression)
    except ArithmeticError:
        return None
    units = {one.unit for one in used}
    if len(units) > 1:  # the figures would first have to be converted
        return None
    unit = "%" if expression.endswith("* 100") else "" if re.search(r"/ (?![2-9]\b)", expression) else units.pop()
    if choices and operations[0] in ("ratio", "average"):
        unit = "" if operations[0] == "ratio" else used[0].unit
    citations = merged(cite(one.statement, columns=[] if one.column is None else [one.column]) for one in used)
    read = [statement.excerpt for statement in statements]
    return Worked(result_text(value, unit), working_text(expression, value), citations, round(support, 3), read)


def _from_prose(
    inquiry: Inquiry, operation: Operation, prompter_for: Callable[[Sequence[Statement]], Prompter]
) -> Worked | None:
    if any(
        operation in operations_in(clause)[0] for one in inquiry.evidence for clause in clauses_of(one.statement.quote)
    ):
        return None  # the text states the total or the difference itself
    subject = subject_terms(operations_in(inquiry.question)[1])
    figures = [
        Figure(Decimal(match[0].removesuffix(match[1] or "").replace(",", "")), match[1] or "", found.statement)
        for found in inquiry.evidence
        for clause in clauses_of(found.statement.quote)
        if subject & subject_terms(clause)
        for match in _PROSE_FIGURE.finditer(clause)
        if not YEAR.match(match[0])
    ][:_FIGURES]
    pairs = combinations(figures, 2) if operation in ("sum", "average") else permutations(figures, 2)
    offered = [list(pair) for pair in pairs if pair[0].unit == pair[1].unit]
    support = inquiry.evidence[0].support
    return _write(inquiry.question, [operation], offered, figures, support, prompter_for) if offered else None


def _figures(statement: Statement) -> Series:
    if not (row := statement.row):
        return []
    values = ((at, value_of(cell)) for at, cell in enumerate(row.cells) if at)
    return [Figure(value, row.unit(at), statement, at, row.headings[at]) for at, value in values if value is not None]


def _label(statement: Statement) -> str:
    assert statement.row
    return statement.row.label


def _words(text: str) -> set[str]:
    return set(terms(re.sub(r"\(\d\)|\((?:see )?note[^)]*\)", " ", text, flags=re.IGNORECASE))) - _SMALL_WORDS


def _named_rows(question: str, rows: Sequence[Statement]) -> list[Statement]:
    """The best named first. A row is left out if a better one accounts for all the words that name it."""
    asked, scores = _words(question), {}
    for one in rows:
        assert one.row
        label = _words(one.row.label)
        if shared(label, asked) >= _NAMED or len(label & asked) >= 3:
            around = len(asked & _words(one.row.section) - label)
            scores[one] = len(label & asked) * shared(label, asked) + 0.4 * around
    named: list[Statement] = []
    for one in sorted(scores, key=scores.__getitem__, reverse=True):
        better = [_words(_label(other)) for other in named if scores[other] > scores[one]]
        if (_words(_label(one)) & asked).difference(*better):
            named.append(one)
    return named[:_ROWS]


def _years(text: str, *, spanned: bool = False) -> list[int]:
    """The latest first. With `spanned`, "2017 to 2019" has three."""
    years = {int(year) for year in YEAR.findall(text)}
    if spanned and len(years) == 2 and _SPAN.search(text, next(YEAR.finditer(text)).end()):
        years = set(range(min(years), max(years) + 1))
    return sorted(years, reverse=True)


def _series(
    question: str, operation: Operation, years: list[int], named: list[Statement], rows: list[Statement]
) -> Iterator[Series]:
    """The runs of figures that the question may mean, each in the order in which `operation` takes them."""
    distinct = list({frozenset(_words(_label(one)) & _words(question)): one for one in reversed(named)}.values())
    if len(distinct) == 1 and operation == "share":
        below = rows[rows.index(named[0]) + 1 :] if named[0] in rows else []
        distinct += [one for one in below if re.match(r"total|合计|总计", _label(one), re.IGNORECASE)][:1]
    dated_rows = sum(bool(_years(_label(one))) for one in distinct) > 1
    found: list[Series] = []
    if len(distinct) > 1 and (len(years) < 2 or dated_rows):
        distinct.sort(key=lambda one: (-max(_years(_label(one)), default=0), _mention(question, _label(one))))
        columns = [{one.column: one for one in _columns(question, _figures(row), years)} for row in distinct]
        found = [[row[at] for row in columns] for at in columns[0] if all(at in row for row in columns)]
    found = found or [
        series
        for row in named
        if _label(row) == _label(named[0])
        for series in _across(question, operation, years, row)
    ]
    for series in found:
        if _IN_ORDER.search(question) and (operation != "growth" or not years):
            if all(_year_of(one) in years for one in series):
                series = sorted(series, key=lambda one: question.index(str(_year_of(one))))
        elif operation == "share":
            series = sorted(series, key=lambda one: abs(one.value))
        elif operation in ("change", "growth") and len({_period(one) for one in series}) == 1:
            # With no years to go by, a change is from the first that is named, and a difference has no sign.
            is_difference = operation == "change" and re.search("difference|相差|差额", question, re.IGNORECASE)
            series = sorted(series, key=lambda one: -one.value) if is_difference else series[::-1]
        if len(series) == 2 or (len(series) > 2 and operation in ("sum", "average")):
            yield series


def _across(question: str, operation: Operation, years: list[int], row: Statement) -> list[Series]:
    """Along one row: by year, or else the columns that the question names."""
    figures = _figures(row)
    named = _named_columns(question, [one for one in figures if not years or _year_of(one) in (0, *years)])
    if len({*map(_year_of, figures)} - {0}) < 2 or (len(years) == 1 and len(named) > 1):
        return [sorted(named, key=lambda one: _mention(question, one.heading))]
    if len(years) == 1 and operation in ("change", "growth"):
        years = [years[0], years[0] - 1]
    if operation == "sum" and len(years) < 2:
        return []
    groups: dict[tuple[frozenset[str], str], Series] = defaultdict(list)
    for one in sorted(_columns(question, figures, years), key=lambda one: _years(one.heading), reverse=True):
        groups[frozenset(term for term in _words(one.heading) if term.isalpha()), one.unit].append(one)
    runs = [run for run in groups.values() if len(run) > 1] or [[one for run in groups.values() for one in run]]
    return [run if years or operation == "average" else run[:2] for run in runs if len(run) >= len(years)]


def _columns(question: str, figures: Series, years: list[int]) -> Series:
    """Those of the years asked about, and among them the ones whose headings have most of the question's words."""
    if dated := [one for one in figures if len(_years(one.heading)) == 1]:
        dated = [one for one in dated if not _DERIVED.search(one.heading)] or dated
        figures = [one for one in dated if not years or _years(one.heading)[0] in years]
    asked = {term for term in _words(question) if term.isalpha()} - _FILLER
    most = max((len(asked & _words(one.heading)) for one in figures), default=0)
    best = [one for one in figures if len(asked & _words(one.heading)) == most]
    return best if {*map(_year_of, best)} == {*map(_year_of, figures)} else figures


def _year_of(figure: Figure) -> int:
    return max(_years(figure.heading), default=0)


def _period(figure: Figure) -> tuple[int, ...]:
    return (*_years(figure.heading), *_years(_label(figure.statement)))


def _named_columns(question: str, figures: Series) -> Series:
    common = set.intersection(*(_words(one.heading) for one in figures)) if figures else set()
    return [one for one in figures if shared(_words(YEAR.sub(" ", one.heading)) - common, _words(question)) >= _NAMED]


def _mention(question: str, name: str) -> float:
    """Where in the question it is named."""
    places = [at for at, term in enumerate(terms(question)) if term in _words(name)]
    return sum(places) / len(places) if places else len(question)

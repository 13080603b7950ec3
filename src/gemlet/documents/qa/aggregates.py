"""Counts, sums and averages over all the rows of a table, however many passages it takes.

They are computed only when every word of the question is accounted for. A condition that was overlooked would give a
wrong figure with a sound-looking working.
"""

import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import PurePath

from gemlet.documents.qa.claims import cite
from gemlet.documents.qa.evidence import Inquiry
from gemlet.documents.qa.operations import Worked, operations_in, result_text
from gemlet.documents.qa.questions import language_of, subject_terms
from gemlet.documents.qa.rows import MULTIPLES, YEAR, Row, value_of
from gemlet.documents.qa.sources import Sources
from gemlet.documents.qa.statements import Statement
from gemlet.documents.retrieval.terms import fold

MOST_CITED = 12  # rows

_COUNT = re.compile(
    r"\b(?:how many|count(?: of)?(?: the)?|(?:total )?number of)\s+(?P<noun>.*)"
    r"|(?:多少|几)[个条笔行名位家项件张份种台]?(?P<han>.*)"
)
_COMPARISONS: dict[str, Callable[[Decimal, Decimal], bool]] = {
    r"at least|no less than|>=|≥|至少|不低于|不少于": operator.ge,
    r"at most|no more than|<=|≤|至多|不超过|不高于": operator.le,
    r"over|above|(?:more|greater|higher|larger) than|exceed(?:s|ing)?|>|超过|大于|高于|多于": operator.gt,
    r"under|below|(?:less|fewer|lower|smaller) than|<|低于|小于|少于|不足": operator.lt,
}
_NEGATION = re.compile(r"\b(?:not|no|non|never|without|except|excluding|other than|or)\b|n't|[不未非没无除或]")
_ROW_WORDS = subject_terms("row entry record line item 行，条，记录")
_GENERIC = _ROW_WORDS | subject_terms(
    "table sheet file list listed all total altogether marked value equal count number "
    "表格，表，中，里，为，共，一，总，所有，个，笔，数"
)
_TOTAL = re.compile(r"(?:grand |sub-?)?totals?\b:?|[合总小]计[:：]?", re.IGNORECASE)
_SCALES = {*MULTIPLES, "k", "m", "mn", "b", "bn"}
_CURRENCY = re.compile(r"^[a-z]+")  # as in "us$" or "rmb"
_YES, _NO = {"yes", "y", "true", "是"}, {"no", "n", "false", "否", ""}

Test = Callable[[str], bool]


def asks_for_count(question: str) -> bool:
    return bool(_COUNT.search(fold(question)))


def aggregate(sources: Sources, inquiry: Inquiry) -> Worked | None:
    """None unless the question is plainly about all the rows of one table that meet its conditions."""
    if not asks_for_count(inquiry.question) and not {"sum", "average"} & {*operations_in(inquiry.question)[0]}:
        return None
    excerpts = inquiry.likely or sources.of(0, 0)
    firsts = {
        (one.excerpt.number[0], *one.row.headings): one
        for excerpt in excerpts
        for one in inquiry.of(excerpt)
        if one.row
    }
    answers = (_over(whole_table(sources, inquiry, first), inquiry.question) for first in firsts.values())
    found = [answer for answer in answers if answer]
    return found[0] if len(found) == 1 else None


def whole_table(sources: Sources, inquiry: Inquiry, one: Statement) -> list[Statement]:
    """The rows of the table that `one` is in, without its total. It goes on into a passage with as many columns."""
    assert one.row
    (document, number, _), width = one.excerpt.number, len(one.row.headings)

    def tables(passage: int) -> list[list[Statement]]:
        found: dict[tuple[object, ...], list[Statement]] = {}
        for statement in (each for piece in sources.of(document, passage) for each in inquiry.of(piece)):
            if row := statement.row:
                found.setdefault((row.table, *row.headings), []).append(statement)
        return list(found.values())

    def continues(table: list[Statement]) -> bool:
        row, excerpt = _row(table[0]), table[0].excerpt
        opens = not row.table and (bool(excerpt.repeated) or not row.caption)
        return opens and (row.headings == _row(one).headings or (not any(row.headings) and len(row.cells) == width))

    own = tables(number)
    first = last = next(table for table in own if one in table)
    parts, after, before = [first], own, own
    for passage in range(number + 1, sources.corpus.summaries[document].passages):
        if last is not after[-1] or not (after := tables(passage)) or not continues(after[0]):
            break
        parts.append(last := after[0])
    for passage in reversed(range(number)):
        if not continues(first) or not (before := tables(passage)):
            break
        if not continues(before[-1]) and _row(before[-1][0]).headings != _row(one).headings:
            break
        parts.insert(0, first := before[-1])
    rows = [each for part in parts for each in part]
    if len(words := _words(rows[-1])) == 1 and _TOTAL.fullmatch(words[0]):
        rows.pop()
    # With subtotals, the rows are not all of one kind. A customer called "Total Wine" has other words in its row.
    return [] if any(len(words := _words(each)) == 1 and _TOTAL.match(words[0]) for each in rows) else rows


def _words(statement: Statement) -> list[str]:
    return [cell for cell in dict.fromkeys(_row(statement).cells) if cell and value_of(cell) is None]


def _row(statement: Statement) -> Row:
    assert statement.row
    return statement.row


def _over(table: list[Statement], question: str) -> Worked | None:
    if len(table) < 2 or not any(headings := _row(table[0]).headings):
        return None
    text, chinese = fold(question), language_of(question) == "zh"
    grid = [(_row(one).cells + [""] * len(headings))[: len(headings)] for one in table]
    columns = list(zip(*grid, strict=True))
    numeric = [
        at
        for at, column in enumerate(columns)
        if any(column) and all(value_of(cell) is not None for cell in column if cell)
    ]
    # "Total assets in 2019" names a row.
    named = [at for at in numeric if _names(text, headings[at]) and not YEAR.search(headings[at])]
    conditions, text = _conditions(text, headings, columns, numeric, named)
    operations, rest = operations_in(text)
    count, summed = _COUNT.search(text), [at for at in named if at not in conditions]
    rest = _COUNT.sub(r"\g<noun>\g<han>", rest).removesuffix("?")
    names = subject_terms("，".join([*headings, PurePath(table[0].excerpt.file).stem, table[0].excerpt.location]))
    left = _unexplained(rest, names | _GENERIC)
    kept = [
        at for at, row in enumerate(grid) if all(test(fold(row[column])) for column, (_, test) in conditions.items())
    ]
    # A column whose cells all differ only names the rows. Any other that the question names must play some part.
    loose = [
        at
        for at, column in enumerate(columns)
        if at not in {*numeric, *conditions} and _names(text, headings[at]) and len({*column} - {""}) < len(column)
    ]
    distinct = not summed and len(loose) == 1 and _is_counted(count, headings[loose[0]])
    # A bound of 3,000,000 cannot be held against cells that count in millions.
    scaled = any(
        _row(one).unit(at) in _SCALES for one in table for at in named if at in conditions and at < len(_row(one).cells)
    )
    if _NEGATION.search(text) or left or scaled or (loose and not distinct):
        return None
    where = ", ".join(shown for shown, _ in conditions.values())
    file = PurePath(table[0].excerpt.file).name
    scope = f"{file} 的全部 {len(table):,} 行" if chinese else f"all {len(table):,} rows of the table in {file}"
    if len(summed) == 1 and operations in (["sum"], ["average"]) and len(kept) > 1:
        (column,) = summed
        values = [value for at in kept if (value := value_of(grid[at][column])) is not None]
        if not values or len({_row(table[at]).unit(column) for at in kept if grid[at][column]}) > 1:
            return None
        total = sum(values, Decimal(0))
        if len(values) > 2 and total == 2 * values[-1] and len(_words(table[kept[-1]])) == 1:
            return None  # the last row may be a total by another name, such as "Amount due"
        value = total / len(values) if operations == ["average"] else total
        working = f"Σ {headings[column]} = {total:,f}" + (f"; ÷ {len(values):,}" if operations == ["average"] else "")
        answer, shown = result_text(value, _row(table[kept[0]]).unit(column)), [*conditions, column]
    elif distinct:
        answer, shown = f"{len({fold(grid[at][loose[0]]) for at in kept} - {''}):,}", [*conditions, *loose]
        working = f"{answer} 个不同的{headings[loose[0]]}" if chinese else f"{answer} values of {headings[loose[0]]}"
    elif count and not summed and (len(kept) != 1 or _ROW_WORDS & subject_terms(text) or 0 not in conditions):
        answer, shown = f"{len(kept):,}", list(conditions)
        working = f"{len(kept):,} 行" if chinese else f"{len(kept):,} rows"
    else:
        return None
    condition = where and (f"，条件是 {where}" if chinese else f" with {where}")
    cited = [
        cite(table[at], columns=[one for one in shown if one < len(_row(table[at]).cells)])
        for at in kept[:MOST_CITED] or [0]
    ]
    working += condition + (f"（统计了 {scope}）" if chinese else f", out of {scope}")
    return Worked(answer, working, cited, 1.0, [one.excerpt for one in table])


def _conditions(
    text: str, headings: list[str], columns: list[tuple[str, ...]], numeric: list[int], named: list[int]
) -> tuple[dict[int, tuple[str, Test]], str]:
    """By column, each as it is shown and as a test of a folded cell. With the rest of the question."""
    conditions: dict[int, tuple[str, Test]] = {}
    for at, shown, test, span in _comparisons(text, named, headings):
        conditions[at], text = (shown, test), text.replace(span, " ")
    for at, column in enumerate(columns):
        if values := [] if at in numeric else _values_in(text, headings[at], column):
            conditions[at] = f"{headings[at]} = {' / '.join(values)}", {*map(fold, values)}.__contains__
            for value in values:
                text = re.sub(rf"{_whole(value)}(?:\s*(?:or\b|或者?))?", " ", text)
        elif _names(text, headings[at]) and {*map(fold, column)} <= _YES | _NO:
            conditions[at] = headings[at], _YES.__contains__
    return conditions, text


def _comparisons(text: str, named: list[int], headings: list[str]) -> Iterator[tuple[int, str, Test, str]]:
    """At most one, and only if the question names one column of figures."""
    for wording, compare in _COMPARISONS.items() if len(named) == 1 else ():
        if found := re.search(rf"(?<![a-z])(?:{wording})\s*[$€£¥]?(-?\d[\d,]*(?:\.\d+)?)\s?[%元]?", text):
            bound = Decimal(found[1].replace(",", ""))

            def test(cell: str, compare: Callable[[Decimal, Decimal], bool] = compare, bound: Decimal = bound) -> bool:
                return (value := value_of(_CURRENCY.sub("", cell))) is not None and compare(value, bound)

            sign = {"ge": "≥", "le": "≤", "gt": ">", "lt": "<"}[compare.__name__]
            yield named[0], f"{headings[named[0]]} {sign} {bound:,f}", test, found[0]
            return


def _values_in(text: str, heading: str, column: tuple[str, ...]) -> list[str]:
    """The cells that the question spells out, without those that are only a part of a longer one.

    One that could be a word of the question itself, such as "A", must follow its heading.
    """
    found: list[str] = []
    for value in sorted({fold(cell): cell for cell in column if cell}.values(), key=len, reverse=True):
        if fold(value) in text:
            lead = "" if subject_terms(value) else rf"{re.escape(fold(heading))}\s*(?:is|of|=|为|是)?\s*"
            text, count = re.subn(lead + _whole(value), " ", text)
            found += [value] if count else []
    return found


def _whole(value: str) -> str:
    return rf"(?<![a-z\d]){re.escape(fold(value))}(?![a-z\d])"


def _names(text: str, heading: str) -> bool:
    words = subject_terms(re.sub(r"[(（].*", "", heading))
    return bool(words) and words <= subject_terms(text)


def _is_counted(count: re.Match[str] | None, heading: str) -> bool:
    """Whether its name comes straight after "how many"."""
    noun, han = (count["noun"] or "", count["han"] or "") if count else ("", "")
    return _names(" ".join(noun.split()[: len(heading.split())]) or han[: len(heading)], heading)


def _unexplained(text: str, known: set[str]) -> list[str]:
    """Pairs of characters are left out, since they also form across two known words."""
    return [term for term in subject_terms(text) - known if term.isascii() or len(term) == 1]

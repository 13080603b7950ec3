"""Where each numbered clause of a document starts and ends, and what the document calls itself.

Stored indexes hold the output of `outline` and `title`: a change here needs a new `terms.VERSION`.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.numerals import HAN
from gemlet.documents.retrieval import lists
from gemlet.documents.retrieval.labels import CHAPTER, LABEL, key, label
from gemlet.documents.retrieval.terms import fold

# The kinds of clauses whose numbers have no noun: one like "12.6" or in a heading, and an item of a plain list.
NUMBERED, LISTED = "numbered", "listed"

_SHORT = 100  # characters in a heading, a title or an entry of a table of contents
_TITLE_LINES = 4
_OPENING = re.compile(r"(?P<indent>\s*)(?P<hashes>#{1,6}\s)?(?:[\s*_>|•【\[]|-\s)*")
_BARE = re.compile(
    rf"""(?P<dotted>[1-9]\d{{0,2}}(?:\.\d{{1,3}}){{1,5}})(?![.,]?\d)[.、]?
      | (?P<whole>[1-9]\d{{0,2}}|[IVX]{{1,5}}(?=\.\s))(?P<sign>\.(?!\d)|[、)]|(?=\s))
      | (?P<han>{HAN})、""",
    re.VERBOSE,
)
# What follows a number in a sentence that cites it.
_CITING = re.compile(
    r"""[的和及与與或至、,。;)]|第.{1,5}[款项項]|[规規约約]定|所[称稱列述]
      | (?:\s?\([^()]{1,60}\)){0,3}(?:[,;]|\s(?![a-z][.)]\s)[a-z]) | (?:\([a-z\d]{1,4}\))+\.""",
    re.VERBOSE,
)
_WORDING = re.compile(r"[\s*_|\"“(《【]*(?:[A-ZÀ-ÞА-Я]|(?![万萬亿億元倍米吨个年月日天千百])[\u4e00-\u9fff])")
_LETTER = re.compile(r"[^\W\d_]")
_PAGE_NUMBER = re.compile(r"(?:[.·]\s?[.·]\s?[.·]|\t)[\s-]*\d{1,4}[\s-]*$|\]\(#[^()]*\)$")
_DIVISION = re.compile(
    rf"""第\s?(?:\d{{1,3}}|{HAN})\s?(?:分?[编編]|[节節]|部分)(?:\s|$) | 附[件录錄表则則]\s?(?:\d|{HAN}|:|$)
      | (?i:schedule|annex|appendix|exhibit|part)\s[\dA-Z]{{1,4}}\b(?![,;)]|\s[a-z]) | IN\ WITNESS""",
    re.VERBOSE,
)


class Clause(NamedTuple):
    """It runs from `start` in the text of passage `first` to `end` in that of `last`, and includes its subclauses."""

    key: str
    kind: str
    first: int
    start: int
    last: int
    end: int


class _Line(NamedTuple):
    passage: int
    start: int
    text: str
    opens: bool  # it is the first of its passage, and so has lost its indent


class _Mark(NamedTuple):
    """A line that starts a clause, or with no `key` a heading that only ends one."""

    line: int
    key: str
    kind: str
    indent: int | None  # below zero for a heading
    form: str = ""  # for an item of a list, the style of its number
    words: str = ""  # after the number
    doubtful: bool = False  # it may be a figure, or a reference that was wrapped


def title(passages: Sequence[Passage]) -> str:
    """The short lines that a document opens with, folded. On a cover, the title may be any of them."""
    found = []
    for line in islice(_lines(passages), _TITLE_LINES):
        text = fold(line.text[: 2 * _SHORT]).strip("#*_= \t")
        if not _is_heading(text) or LABEL.match(text):
            break
        found.append(text)
    return "\n".join(found)


def outline(passages: Sequence[Passage]) -> list[Clause]:
    lines = list(_lines(passages))
    marks = [mark for number in range(len(lines)) if (mark := _mark(lines, number))]
    clauses = []
    for mark, stop in sorted(_extents(_numbered(_believed(_without_contents(marks, lines))), len(lines)), key=_line_of):
        first, last = lines[mark.line], lines[stop - 1]
        end = last.start + len(last.text)
        clauses.append(Clause(mark.key, mark.kind, first.passage, first.start, last.passage, end))
    return clauses


def _line_of(extent: tuple[_Mark, int]) -> int:
    return extent[0].line


def _lines(passages: Sequence[Passage]) -> Iterator[_Line]:
    for number, passage in enumerate(passages):
        start = passage.repeated
        for text in passage.text[start:].split("\n"):
            if text.strip():
                yield _Line(number, start, text, start == passage.repeated)
            start += len(text) + 1


def _is_heading(text: str) -> bool:
    return len(text) <= _SHORT and not text.rstrip("*_ ").endswith((".", "。", ";", "；", ",", "，"))


def _mark(lines: Sequence[_Line], number: int) -> _Mark | None:
    line = lines[number]
    text = unicodedata.normalize("NFKC", line.text[: 2 * _SHORT]).rstrip()
    opening = _OPENING.match(text)
    assert opening  # all of it is optional
    heading, text = bool(opening["hashes"]), text[opening.end() :]
    indent = len(opening["hashes"]) - 8 if heading else None if line.opens else len(opening["indent"].expandtabs(4))
    if found := LABEL.match(text) or _BARE.match(text):
        words = text[found.end() :]
        if _PAGE_NUMBER.search(words):
            return None
        mark = _Mark(number, "", "", indent, words=words)
        if found.re is LABEL:
            if heading or not (text[0].islower() or found["plural"] or _CITING.match(words)):
                own, wrapped = label(found), not heading and number > 0 and _runs_on(lines[number - 1].text)
                return mark._replace(key=own.key, kind=own.kind, doubtful=wrapped)
        elif found["dotted"]:
            if _LETTER.search(words) or not words:
                sure = heading or (_WORDING.match(words) and not (number and _runs_on(lines[number - 1].text)))
                return mark._replace(key=key(found["dotted"]), kind=NUMBERED, doubtful=not sure)
        elif found["han"] or found["sign"] or (_WORDING.match(words) and _is_heading(text)):
            written = found["han"] or found["whole"]
            form = found["sign"] or lists.PLAIN if written.isdecimal() else "I" if written.isascii() else "一"
            return mark._replace(key=key(written), kind=NUMBERED if heading or found["han"] else LISTED, form=form)
    return _Mark(number, "", "", indent) if heading or (_DIVISION.match(text) and _is_heading(text)) else None


def _runs_on(text: str) -> bool:
    """Whether a line is as wide as a page, and stops in mid-sentence."""
    last = text.rstrip()[-1]
    if "\u4e00" <= last <= "\u9fff" or last in "、，》":
        return 25 < len(text) < 70
    return 60 < len(text) < 130 and (last.islower() or last == ",")


def _without_contents(marks: list[_Mark], lines: Sequence[_Line]) -> list[_Mark]:
    """A table of contents with no page numbers is a run of short lines whose numbers and words all come again."""
    later: set[tuple[str, str]] = set()
    repeated = []
    for mark in reversed(marks):
        words = mark.words.strip(" \t*_.:-–—|】]")
        if not words and mark.line + 1 < len(lines):
            words = lines[mark.line + 1].text[:_SHORT]
        name = mark.key, "".join(_LETTER.findall(re.split(r"[.。:]", words)[0])).casefold()
        if mark.key and name in later and _is_heading(words) and (mark.indent or 0) >= 0:
            repeated.append(mark.line)
        later.add(name)
    entries = {line for pair in pairwise(repeated) if pair[0] - pair[1] <= 2 for line in pair}
    return [mark for mark in marks if mark.line not in entries]


def _believed(marks: list[_Mark]) -> list[_Mark]:
    """A doubtful number starts a clause if nothing else starts that clause, and the one before or after it exists."""
    sure = {(mark.kind, mark.key) for mark in marks if not mark.doubtful}

    def fills_a_gap(mark: _Mark) -> bool:
        stem = mark.key.rstrip("0123456789")
        if (mark.kind, mark.key) in sure or stem == mark.key:
            return False
        last = int(mark.key[len(stem) :])
        near = [(mark.kind, f"{stem}{last + step}") for step in (-1, 1)]
        if not sure.isdisjoint(near) or (last == 1 and (mark.kind, stem[:-1]) in sure):
            sure.add((mark.kind, mark.key))
            return True
        return False

    return [mark for mark in marks if not mark.doubtful or fills_a_gap(mark)]


def _numbered(marks: list[_Mark]) -> list[_Mark]:
    """Gives the items of lists their whole numbers."""
    items = [
        lists.Item(mark.key, mark.form or (lists.DOTTED if mark.kind == NUMBERED else lists.NAMED), mark.indent, short)
        if mark.key and mark.kind != CHAPTER
        else None
        for mark in marks
        for short in [_is_heading(mark.words)]
    ]
    whole = zip(marks, lists.whole_numbers(items), strict=True)
    return [mark._replace(key=number) if mark.form else mark for mark, number in whole if number or not mark.form]


def _extents(marks: list[_Mark], lines: int) -> Iterator[tuple[_Mark, int]]:
    """Each clause, with the line after its last."""
    inside: list[list[_Mark]] = []  # the open clauses, each under all its numbers
    for mark in marks:
        while inside and _ends(mark, [names[0] for names in inside]):
            yield from ((name, mark.line) for name in inside.pop())
        if mark.key:
            outer = inside[-1][0] if inside else None
            inside.append([mark])
            if outer and (outer.kind, mark.kind) == ("article", "section") and "." not in mark.key:
                inside[-1].append(mark._replace(key=f"{outer.key}.{mark.key}"))  # Article V, Section 2
    yield from ((name, lines) for names in inside for name in names)


def _ends(mark: _Mark, inside: list[_Mark]) -> bool:
    """Whether `mark` ends the innermost of the open clauses."""
    inner = inside[-1]
    if not mark.key:
        if inner.indent is not None and inner.indent < 0:
            return mark.indent is not None and mark.indent <= inner.indent
        return inner.kind != CHAPTER or (mark.indent or 0) < 0
    if mark.key.startswith(f"{inner.key}."):
        return False
    if mark.kind == CHAPTER or inner.kind in (NUMBERED, LISTED):
        return True
    return any(other.kind == mark.kind and not mark.key.startswith(f"{other.key}.") for other in inside)

"""The spellings of a clause's number, and the places in a text that cite one.

Every spelling of one number has the same key: "585", "12.6", "10-1" for 第十条之一, "1a", "chapter 3". The patterns
take text in NFKC.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gemlet.documents.numerals import HAN, WORDS, count

CHAPTER = "chapter"
_SPELLINGS = {
    "article": "article art artikel articolo artículo 条 條",
    "section": "section sec sect § 节 節",
    "clause": "clause cl 款",
    "paragraph": "paragraph para",
    "rule": "rule",
    "regulation": "regulation reg",
    "item": "item",
    CHAPTER: "chapter 章",
}
_KINDS = {noun: kind for kind, nouns in _SPELLINGS.items() for noun in nouns.split()}
_ROMAN = {"i": 1, "v": 5, "x": 10, "l": 50, "c": 100}
_LONGEST_RANGE = 10
_AROUND = 80  # characters, which may name a document

_NOUN = "|".join(noun for noun in _KINDS if noun[0].isascii())
_DOTTED = r"\d{1,5}+(?:\.\d{1,4}+){0,5}+"
_WORD = "|".join(WORDS)
_END = r"(?![A-Za-z\d])"
_FIGURES = rf"{_DOTTED}(?:-\d{{1,4}}(?!\.\d))?[A-Za-z]?{_END}"
LABEL = re.compile(
    rf"""第\s*(?P<han>{_DOTTED}(?:-\d{{1,3}})?|{HAN})\s*
        (?P<unit>[条條章]|(?:(?<=\.\d)|(?<=\.\d\d))[节節款])(?:之(?P<added>\d{{1,2}}|[一二三四五六七八九十]{{1,3}}))?
      | (?:(?<![A-Za-z])(?P<noun>{_NOUN})(?P<plural>s)?(?:\.\s*|\s+|(?=\d))|§(?P<signs>§)?\s*)
        (?P<number>{_FIGURES}
          | (?=[clxvi])c{{0,3}}(?:xc|xl|l?x{{0,3}})(?:ix|iv|v?i{{0,3}})(?<=[clxvi])(?:\.\d{{1,3}})?{_END}
          | (?:{_WORD})(?:-(?:{_WORD}))?{_END})""",
    re.VERBOSE | re.IGNORECASE,
)
# A part of the clause, as in 第二款, "(1)(a)" or ", paragraph 2"; then a title in brackets.
_PART = re.compile(
    rf"""(?:\s?第\s?(?P<han>\d{{1,3}}|{HAN})\s?款|\s?\((?P<number>\d{{1,3}})\)
          |,?\s(?:section|paragraph|para\.?|clause)\s(?P<named>\d{{1,3}})(?!\.?\d))?
        (?:[、和及至]?第\(?(?:\d{{1,3}}|{HAN})\)?[款项項]|\s?\([^()\n]{{1,60}}\)){{0,8}}""",
    re.VERBOSE | re.IGNORECASE,
)
_JOINT = re.compile(r"\s*(?:(?P<range>[至到–-]|to\b|through\b)|,?\s*(?:and/or|and|or|&)|[,、和与與及]|或者?|以及)\s*")
_MORE = re.compile(_FIGURES)
_PRONOUN = re.compile(r"[a-z]+ [Ii] (?!of\b)[a-z]")  # "the article I read"


class Label(NamedTuple):
    key: str
    kind: str


class Mention(NamedTuple):
    """One or more clauses that are cited together, and so are of one document."""

    clauses: list[list[Label]]  # for each, its readings: the most precise first
    start: int
    end: int
    before: str
    after: str


def label(found: re.Match[str]) -> Label:
    """From a match of `LABEL`."""
    kind = _KINDS.get((found["unit"] or found["noun"] or "§").lower(), "")
    number = key(found["han"] or found["number"]) + (f"-{count(found['added'])}" if found["added"] else "")
    return Label(f"{CHAPTER} {number}" if kind == CHAPTER else number, kind)


def key(number: str) -> str:
    """Leading zeros go, as people ask for Section 1.01 as 1.1."""
    head, dot, rest = number.casefold().partition(".")
    if not head.strip("ivxlc"):
        values = [_ROMAN[letter] for letter in head]
        head = str(sum(-one if one < after else one for one, after in zip(values, [*values[1:], 0], strict=True)))
    elif not head[0].isdecimal():
        head = str(count(head))
    return re.sub(r"\d+", lambda digits: str(int(digits[0])), head + dot + rest)


def written(number: str, kind: str, *, chinese: bool) -> str:
    """A clause's key and kind as people would cite it."""
    number = number.removeprefix(f"{CHAPTER} ")
    if chinese:
        return f"第{number}{'章' if kind == CHAPTER else '条'}"
    return f"{kind.capitalize() if kind in _SPELLINGS else 'Clause'} {number}"


def mentions(text: str) -> Iterator[Mention]:
    at = 0
    while found := LABEL.search(text, at):
        if _PRONOUN.match(text, found.start()):
            at = found.end()
            continue
        before = text[max(at, found.start() - _AROUND) : found.start()]
        clauses, at = _series(text, found)
        yield Mention(clauses, found.start(), at, before, text[at : at + _AROUND])


def _series(text: str, found: re.Match[str]) -> tuple[list[list[Label]], int]:
    """The clauses of "Sections 8.1 (Caps) and 8.2" or 第五条至第七条, and where they end."""
    plural, own, at = bool(found["plural"] or found["signs"]), label(found), found.end()
    clauses: list[list[Label]] = []
    if plural and "-" in own.key:
        prefix, ends = f"{CHAPTER} " * (own.kind == CHAPTER), own.key.removeprefix(f"{CHAPTER} ").split("-")
        low, high = (own._replace(key=prefix + end) for end in ends)
        clauses, own = [[low], *_between(low, high)], high
    while True:
        part = _PART.match(text, at)
        assert part  # all of it is optional
        inner, at = part["han"] or part["number"] or part["named"], part.end()
        clauses.append([Label(f"{own.key}.{count(inner)}", own.kind), own] if inner else [own])
        if not (joint := _JOINT.match(text, at)):
            return clauses, at
        if more := LABEL.match(text, joint.end()):
            following = label(more)
        elif (more := _MORE.match(text, joint.end())) and (plural or ("." in more[0] and "." in own.key)):
            following = own._replace(key=f"{CHAPTER} " * (own.kind == CHAPTER) + key(more[0]))
        else:
            return clauses, at
        clauses += _between(own, following) if joint["range"] else []
        own, at = following, more.end()


def _between(low: Label, high: Label) -> list[list[Label]]:
    (stem, dot, first), (other, _, last) = low.key.rpartition("."), high.key.rpartition(".")
    if stem != other or not (first + last).isdecimal() or int(last) - int(first) > _LONGEST_RANGE:
        return []
    return [[Label(f"{stem}{dot}{number}", low.kind)] for number in range(int(first) + 1, int(last))]

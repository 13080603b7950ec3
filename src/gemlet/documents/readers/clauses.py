"""Finds the numbers of clauses and articles, by which people look a passage up."""

import re
from bisect import bisect_right
from collections.abc import Iterable

_NUMERAL = r"[\d〇零一二三四五六七八九十百千两]{1,12}"
_NOUNS = "Article|Articolo|Artículo|Artikel|Art\\.|Section|Sec\\.|Clause|Rule|Regulation|Item"
_CLAUSE = re.compile(
    rf"""[\s#*_>]{{0,16}}(?:
        (?P<han>第\ ?{_NUMERAL}\ ?[条條](?:[之の]{_NUMERAL})?|제\ ?\d{{1,4}}\ ?조(?:의\d{{1,2}})?)
        (?![的第和及与或至、，。,）)のにを]|规定|規定|所[称列述])
      | (?P<named>(?:(?:{_NOUNS}|{_NOUNS.upper()})\s|§\s?)(?:\d{{1,5}}(?:[.-]\d{{1,4}}){{0,4}}[A-Za-z]?|[IVXLC]{{1,8}}))
        (?![.-]?\w)(?![,;)]|\([a-z\d]{{1,4}}\)[,;.(]|(?:\([a-z\d]{{1,4}}\))?\s[a-z])
      | (?P<bare>[1-9]\d?(?:\.[1-9]\d?){{1,4}})\.?[*_]{{0,2}}
        (?:\s{{1,8}}[*_"“(]{{0,3}}(?:[A-ZÀ-Þ](?:[a-zà-ÿ]|[A-Z]{{3}}|\ [a-z])|[А-Я][а-я])
          |\s{{0,8}}(?![万萬亿億元倍米吨个年月日天千百公])[\u4e00-\u9fff])
    )""",
    re.VERBOSE,
)
_WHOLE = re.compile(r"[\s#*_]{0,16}(\d{1,2})[.、]?\s{0,8}[*_]{0,2}[A-Z\u4e00-\u9fff]")
_ANNEX = re.compile(
    r"[\s#*_]{0,16}(?:(?i:schedule|annex|appendix|exhibit)\s[\dA-Z]{1,4}\b(?![,;)]|\s[a-z])|附[件录錄表]|IN WITNESS)"
)


def clause(line: str) -> str:
    """The number that `line` starts with, such as "第585条", "Article 12", "§ 3" or "9.4". Otherwise ""."""
    found = _CLAUSE.match(line)
    if not found:
        return ""
    return found["han"].replace(" ", "") if found["han"] else " ".join((found["named"] or found["bare"]).split())


class Clauses:
    """Which clause each of some numbered lines lies in. Leave out the rows of tables, whose figures look alike."""

    def __init__(self, lines: Iterable[tuple[int, str]], before: str = "") -> None:
        """`before` is the clause that goes on from earlier lines: the `last` of the page before."""
        self._starts: list[int] = []
        self._names = [before]
        previous = ""
        for number, text in lines:
            # After a long line that stops in mid-sentence, a number is a reference that was wrapped.
            wrapped = 60 < len(previous) < 130 and (previous[-1].islower() or previous[-1] == ",")
            if not wrapped and (name := self._opened_by(text)) is not None:
                self._starts.append(number)
                self._names.append(name)
            previous = text

    @property
    def last(self) -> str:
        return self._names[-1]

    def between(self, first: int, last: int) -> str:
        """Such as "Article 3" or "9.4 to 9.6". It is "" outside any clause."""
        names = self._names[bisect_right(self._starts, first) : bisect_right(self._starts, last) + 1]
        names = list(filter(None, names)) or [""]
        return names[0] if names[0] == names[-1] else f"{names[0]} to {names[-1]}"

    def _opened_by(self, text: str) -> str | None:
        if name := clause(text):
            return name
        if not self.last:
            return None
        # "10. Notices" could be an item of any list, except after 9.4.
        major = self.last.partition(".")[0]
        if major.isdecimal() and (whole := _WHOLE.match(text)) and int(whole[1]) == int(major) + 1:
            return whole[1]
        return "" if _ANNEX.match(text) else None

"""The numbers, dates and cited articles of a text, by their values, so that any two spellings compare."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal

from gemlet.documents.numerals import HAN, SCALES, WORDS, count
from gemlet.documents.readers.lines import STRUCK

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = [name[:3] for name in _MONTH_NAMES.split()]

_COUNT = rf"(?:\d{{1,4}}|{HAN})"
_MONTH = rf"\b(?P<m>{'|'.join([*_MONTH_NAMES.split(), *_MONTHS, 'sept'])})\b\.?"
_DAY = r"(?<!\d)(?P<d>\d\d?)(?!\d)(?:st|nd|rd|th)?"
_YEAR = r"(?:,?\s+(?P<y>\d{4})(?!\d))"
_DATES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<!\d)(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)(?!\d)",
        r"(?<!\d)(?P<either>)(?P<d>\d\d?)[-/.](?P<m>\d\d?)[-/.](?P<y>\d{4})(?!\d)",
        rf"(?:(?P<y>{_COUNT})\s*年\s*)?(?P<m>{_COUNT})\s*月\s*(?P<d>{_COUNT})\s*[日号]",
        rf"{_DAY}\s+(?:of\s+)?{_MONTH}{_YEAR}?",
        rf"{_MONTH}\s+{_DAY}{_YEAR}?",
    )
]
_ARTICLE = re.compile(
    rf"(?:\b(?:article|art\.|section|clause|paragraph)|§)\s*(\d+(?:\.\d+)*)|第\s*(\d+(?:\.\d+)*|{HAN})\s*[条條]",
    re.IGNORECASE,
)
_HEADING = re.compile(rf"^[\s#*]*(?:(\d+(?:\.\d+)*)(?=[.)、\s])|({HAN})、)", re.MULTILINE)
_LIST_MARK = re.compile(r"^\s*\d\d?(?:[.)]\s|、)", re.MULTILINE)
_NUMBER = re.compile(rf"(\d+(?:,\d{{3}}(?!\d))*(?:\.\d+)?)(?:\s*({'|'.join(SCALES)}))?", re.IGNORECASE)
_WORD = f"(?:{'|'.join(WORDS)})\\b"
_SPELLED = re.compile(rf"{HAN}|\b{_WORD}(?:[- ]{_WORD})?", re.IGNORECASE)
_AFTER_DIGITS = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞²³¹⁰⁴-⁹])")
# In an answer, numerals count only before a unit, since "一" and "one" are mostly not numbers.
_UNIT = re.compile(r"元|日|天|年|个月|個月|个工作日|倍|[- ](?:day|week|month|year|percent|dollar)", re.IGNORECASE)


def figures_in(answer: str) -> dict[str, set[object]]:
    """Each as it is written, with the values that it may stand for."""
    return {text: set(readings) for text, readings in _claims(_LIST_MARK.sub(" ", _plain(answer)))}


def facts_in(source: str, multiple: int = 1) -> set[object]:
    """The values that `source` supports. `multiple` is the unit that a table's header gives its figures."""
    facts = set(_facts(_plain(source)))
    return facts | {fact * multiple for fact in facts if isinstance(fact, Decimal)}


def _plain(text: str) -> str:
    """Struck text neither supports nor claims. Normalising alone would turn "1½" into 11/2 and "10³" into 103."""
    return unicodedata.normalize("NFKC", _AFTER_DIGITS.sub(" ", STRUCK.sub(" ; ", text)))


def _facts(text: str) -> Iterator[object]:
    for pattern in _DATES:
        for match in pattern.finditer(text):
            for date in _dates(match):
                yield from (date, (None, *date[1:]))
    for pattern in (_ARTICLE, _HEADING):
        yield from map(_article, pattern.finditer(text))
    for match in _NUMBER.finditer(text):
        yield from (_amount(match), Decimal(match[1].replace(",", "")))
    yield from (count(match[0]) for match in _SPELLED.finditer(text))


def _claims(text: str) -> Iterator[tuple[str, Iterable[object]]]:
    """Each with the values that it may stand for. The digits of a date or an article are not also numbers."""
    for pattern in _DATES:
        yield from ((match[0], _dates(match)) for match in pattern.finditer(text))
        text = pattern.sub(" ", text)
    yield from ((match[0], [_article(match)]) for match in _ARTICLE.finditer(text))
    text = _ARTICLE.sub(" ", text)
    yield from ((match[0], [_amount(match)]) for match in _NUMBER.finditer(text))
    yield from ((match[0], [count(match[0])]) for match in _SPELLED.finditer(text) if _UNIT.match(text, match.end()))


def _dates(match: re.Match[str]) -> list[tuple[int | None, int, int]]:
    name = match["m"][:3].casefold()
    year = count(match["y"]) if match["y"] else None
    month, day = _MONTHS.index(name) + 1 if name in _MONTHS else count(match["m"]), count(match["d"])
    return [(year, month, day), *([(year, day, month)] if "either" in match.groupdict() else [])]


def _article(match: re.Match[str]) -> str:
    number = match[1] or match[2]
    return f"article {number if number[0].isdecimal() else count(number)}"


def _amount(match: re.Match[str]) -> Decimal:
    number = Decimal(match[1].replace(",", ""))
    return number * SCALES.get(match[2].casefold(), 1) if match[2] else number

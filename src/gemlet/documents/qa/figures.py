"""Finds an answer's numbers, dates and cited articles that no source has, in any spelling."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal

from gemlet.documents.readers.lines import STRUCK

_DIGITS = {
    character: value
    for value, spellings in enumerate(
        ("零〇○", "一壹", "二两兩贰", "三叁", "四肆", "五伍", "六陆", "七柒", "八捌", "九玖")
    )
    for character in spellings
}
_UNITS = {"十": 10, "拾": 10, "百": 100, "佰": 100, "千": 1000, "仟": 1000}
_SCALES = {"万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = [name[:3] for name in _MONTH_NAMES.split()]

_HAN = f"[{''.join(_DIGITS)}十拾][{''.join([*_DIGITS, *_UNITS])}万萬亿億]{{0,24}}"
_COUNT = rf"(?:\d{{1,4}}|{_HAN})"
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
    rf"(?:\b(?:article|art\.|section|clause|paragraph)|§)\s*(\d+(?:\.\d+)*)|第\s*(\d+(?:\.\d+)*|{_HAN})\s*[条條]",
    re.IGNORECASE,
)
_HEADING = re.compile(rf"^[\s#*]*(?:(\d+(?:\.\d+)*)(?=[.)、\s])|({_HAN})、)", re.MULTILINE)
_LIST_MARK = re.compile(r"^\s*\d\d?(?:[.)]\s|、)", re.MULTILINE)
_NUMBER = re.compile(rf"(\d+(?:,\d{{3}}(?!\d))*(?:\.\d+)?)(?:\s*({'|'.join(_SCALES)}))?", re.IGNORECASE)
_WORD = f"(?:{'|'.join(_WORDS)})\\b"
_SPELLED = re.compile(rf"{_HAN}|\b{_WORD}(?:[- ]{_WORD})?", re.IGNORECASE)
_AFTER_DIGITS = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞²³¹⁰⁴-⁹])")
# In an answer, numerals count only before a unit, since "一" and "one" are mostly not numbers.
_UNIT = re.compile(r"元|日|天|年|个月|個月|个工作日|倍|[- ](?:day|week|month|year|percent|dollar)", re.IGNORECASE)


def unsupported(answer: str, sources: Iterable[str]) -> list[str]:
    known: set[object] = set()
    for source in sources:
        known.update(_facts(_plain(source)))
    claims = _claims(_LIST_MARK.sub(" ", _plain(answer)))
    return list(dict.fromkeys(text for text, readings in claims if known.isdisjoint(readings)))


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
    yield from (_count(match[0]) for match in _SPELLED.finditer(text))


def _claims(text: str) -> Iterator[tuple[str, Iterable[object]]]:
    """Each with the values that it may stand for. The digits of a date or an article are not also numbers."""
    for pattern in _DATES:
        yield from ((match[0], _dates(match)) for match in pattern.finditer(text))
        text = pattern.sub(" ", text)
    yield from ((match[0], [_article(match)]) for match in _ARTICLE.finditer(text))
    text = _ARTICLE.sub(" ", text)
    yield from ((match[0], [_amount(match)]) for match in _NUMBER.finditer(text))
    yield from ((match[0], [_count(match[0])]) for match in _SPELLED.finditer(text) if _UNIT.match(text, match.end()))


def _dates(match: re.Match[str]) -> list[tuple[int | None, int, int]]:
    name = match["m"][:3].casefold()
    year = _count(match["y"]) if match["y"] else None
    month, day = _MONTHS.index(name) + 1 if name in _MONTHS else _count(match["m"]), _count(match["d"])
    return [(year, month, day), *([(year, day, month)] if "either" in match.groupdict() else [])]


def _article(match: re.Match[str]) -> str:
    number = match[1] or match[2]
    return f"article {number if number[0].isdecimal() else _count(number)}"


def _amount(match: re.Match[str]) -> Decimal:
    number = Decimal(match[1].replace(",", ""))
    return number * _SCALES.get(match[2].casefold(), 1) if match[2] else number


def _count(text: str) -> int:
    """Digits, English words below a hundred, or Chinese numerals (by place, or digit by digit as in a year)."""
    if text.isdecimal():
        return int(text)
    if text[0] not in _DIGITS and text[0] not in _UNITS:
        return sum(_WORDS.get(word, 0) for word in re.split("[- ]", text.casefold()))
    total = group = digits = 0
    for character in text:
        if character in _DIGITS:
            digits = 10 * digits + _DIGITS[character]
        elif character in _UNITS:
            group, digits = group + (digits or 1) * _UNITS[character], 0
        else:
            scale = _SCALES[character]
            total = (total + group + digits) * scale if total < scale else total + (group + digits) * scale
            group = digits = 0
    return total + group + digits

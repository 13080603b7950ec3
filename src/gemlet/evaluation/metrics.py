"""Exact match and F1 between a reply and its references."""

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

HAN = "\u3005\u3007\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U000323af"

# Han, kana and Thai are written without spaces, so each of their characters is a token.
_UNSPACED = f"{HAN}\u3041-\u30ff\u0e01-\u0e4e"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
# A minus sign or a decimal point, which changes the answer, or else any character that may be punctuation.
_MARK = re.compile(r"((?<![0-9a-z-])-(?=\d)|(?<=\d)\.(?=\d))|[^\w\s]|_")
_ARTICLES = frozenset(("a", "an", "the"))


def score(reply: str, references: Sequence[str], *, strict: bool) -> tuple[bool, float]:
    """Exact match and F1, each against the reference that suits it best.

    Without `strict` both follow SQuAD. With it, a match allows only for width and the white space at either end, and
    articles are words like any other: a label or a line of code has to be right as it stands.
    """
    ours, theirs = tokens(reply, strict), [tokens(reference, strict) for reference in references]
    same = _trimmed(reply) in map(_trimmed, references)
    exact = same or (not strict and bool(ours) and ours in theirs)
    return exact, 1.0 if exact else max(_f1(ours, each) for each in theirs)


def tokens(text: str, keep_articles: bool = False) -> list[str]:
    """In lower case and ordinary width, without punctuation."""
    folded = unicodedata.normalize("NFKC", text).lower().replace("\u2212", "-")
    words: list[str] = _TOKEN.findall(
        _MARK.sub(lambda mark: mark[1] or mark[0] * (not _is_punctuation(mark[0])), folded)
    )
    # An answer that is nothing but an article, such as the choice "A", keeps it.
    return words if keep_articles else [word for word in words if word not in _ARTICLES] or words


def mean_and_error(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean and its standard error, which one value does not have."""
    count = len(values)
    mean = math.fsum(values) / count
    squares = math.fsum((value - mean) ** 2 for value in values)
    return mean, math.sqrt(squares / count / (count - 1)) if count > 1 else None


def _trimmed(text: str) -> str:
    # NFKC as a whole would also take x² for x2.
    narrow = re.sub("[\u3000\uff01-\uffee]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    return unicodedata.normalize("NFC", narrow).replace("\r\n", "\n").strip()


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character)[0] == "P"


def _f1(ours: list[str], theirs: list[str]) -> float:
    common = (Counter(ours) & Counter(theirs)).total()
    return 2 * common / (len(ours) + len(theirs)) if common else 0.0

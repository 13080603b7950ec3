"""Which document the words around a reference name: 民法典第585条, or "Section 5 of the lease"."""

import re
from collections.abc import Sequence
from itertools import pairwise
from os.path import basename
from typing import NamedTuple

from gemlet.documents.retrieval.labels import Mention
from gemlet.documents.retrieval.terms import UNSPACED, fold

_STATE = "中华人民共和国"  # it begins every law's title, and people leave it out
_TOKEN = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_HAN = re.compile(f"[{UNSPACED}]")
_SMALL_WORDS = frozenset(["a", "an", "and", "the", "of", "for", "in", "on", "to", "s", "my", "our", "this"])
_GENERIC = frozenset(["agreement", "contract", "document", "terms", "law", "act", "code", "合同", "协议", "文件"])
_FILLER = re.compile(r"(?:[\s,:]|[的中里]|里面|(?<=[法典》])[^法典》]{1,6}编|第.{1,3}[编章节])*$")
_OF = re.compile(r"[\s,]*(?:of|in|from|under)\s", re.IGNORECASE)

_LAWS = "法|法典|条例|解释|细则|公约"
_CHINESE_LAW = re.compile(rf"》$|(?<![本该此这部个])(?<!本办)(?:{_LAWS})$")
_ENGLISH_LAW = re.compile(r"\s*of the (?:\w+ ){1,6}(?:act|law|code|regulations?|directive|convention|treaty)\b")

_DOCUMENTS = f"{_LAWS}|规定|规则|章程|合同|协议|标准"
_THIS = re.compile(rf"(?<![基日资成版文样])本.{{0,3}}(?:{_DOCUMENTS})$|[按照据见反](?:合同|协议)$")
_ANOTHER = re.compile(rf"(?:》|{_DOCUMENTS}|附[件录].{{0,2}})(?:\(.{{1,8}}\))?$")
_CITED_BEFORE = re.compile(r"(?:\b(?:Act|Code|Law|Regulations?|Directive)(?: \d{4})?,?|[A-Z]\.?[A-Z]\.?[A-Z]\.?)\s*$")
_CITED_AFTER = re.compile(
    r"""\s+(?:of|OF)\s+(?!(?i:this|these|the\s+(?:agreement|contract|terms))\b)
      | \s+(?!AND|NOT)[A-Z]{3,5}\b(?!\s[A-Z]{2})
      | \s+(?:in|to|under)\s+(?:the\s+)?(?:Schedule|Annex|Appendix|Exhibit|(?:[A-Z]\w+\s+){1,6}(?:Act|Code|Law))\b""",
    re.VERBOSE,
)


class Naming(NamedTuple):
    only: set[int] | None  # the documents that a reference may be to; None for any
    hints: dict[int, int]  # for a document, the words of its name that are elsewhere in the query
    guessed: bool = False  # a law is named, and `only` has the documents that cannot be ruled out


def is_elsewhere(mention: Mention) -> bool:
    """Whether a document's own text cites a clause of another document."""
    before = "".join(fold(mention.before).split()).rstrip("的中")
    if _ANOTHER.search(before):
        return not _THIS.search(before)
    if re.match(r"\s+of\s+(?:this|these)\b", mention.after, re.IGNORECASE):
        return False
    shouted = mention.before[-30:].isupper() and len(mention.before) > 30  # as disclaimers are
    return bool(_CITED_AFTER.match(mention.after) or (_CITED_BEFORE.search(mention.before) and not shouted))


def naming(mention: Mention, rest: str, names: Sequence[tuple[str, str]]) -> Naming:
    """`rest` is the query without its references, and `names` has each document's file and `outline.title`."""
    rest, before = fold(rest), _FILLER.sub("", fold(mention.before))
    after = fold(mention.after[of.end() :] if (of := _OF.match(mention.after)) else mention.after)
    left, right, wanted = _tokens(before)[::-1], _tokens(after), _words(_tokens(rest))
    if not (left or right or wanted):
        return Naming(None, {})
    # Most of many thousand names share nothing with the query, and one search rules each of those out.
    likely = re.compile("|".join(map(re.escape, {*wanted, *left[:1], *right[:1]})))
    fits, hints = {}, {}
    for document, (file, title) in enumerate(names):
        file = fold(basename(file))  # noqa: PTH119 (a Path for each would take longer than the search)
        if not (likely.search(file) or likely.search(title)):
            continue
        spellings = [_tokens(name) for name in (file.rpartition(".")[0] or file, *title.split("\n"))]
        hints[document] = max(len(wanted & _words(name)) for name in spellings)
        fit = max(max(_fit(left, name[::-1], -1), _fit(right, name, 1) if of else _NO_FIT) for name in spellings)
        if "." in file and file in rest and re.search(rf"(?<![a-z\d_-]){re.escape(file)}(?![a-z\d])", rest):
            fit = True, len(rest), 1.0
        if fit > _NO_FIT:
            fits[document] = fit
    if fits:
        best = max(fits.values())
        return Naming({document for document, fit in fits.items() if fit == best}, hints)
    chinese = bool(_CHINESE_LAW.search(before))
    if chinese or _ENGLISH_LAW.match(fold(mention.after)):
        # A law that is not here. A document with no title, or one in the other language, could still be it.
        unknown = {at for at, (_, title) in enumerate(names) if not title or bool(_HAN.search(title)) != chinese}
        return Naming(unknown | {document for document, shared in hints.items() if shared}, hints, guessed=True)
    return Naming(None, hints)


_NO_FIT = (False, 0, 0.0)


def _tokens(text: str) -> list[str]:
    return [token for token in _TOKEN.findall(text.replace(_STATE, "")) if token not in _SMALL_WORDS]


def _words(tokens: list[str]) -> set[str]:
    """Those that could tell documents apart. In Chinese they are pairs of characters."""
    pairs = {one + two for one, two in pairwise(tokens) if _HAN.match(one) and _HAN.match(two)}
    return (pairs | {token for token in tokens if not _HAN.match(token)}) - _GENERIC


def _fit(said: list[str], name: list[str], direction: int) -> tuple[bool, int, float]:
    """Whether the first tokens of `said` are all of `name`, how many of them are in it, and their share of it.

    Words may come in any order. Characters keep theirs, but may skip some, as 民诉法 does of 民事诉讼法.
    """
    taken, ahead = 0, iter(name)
    while taken < len(said) and said[taken] in (ahead if _HAN.match(said[taken]) else name):
        taken += 1
    phrase = said[:taken][::direction]
    words = _words(phrase)
    if not words or (taken < 3 and words.isdisjoint(_words(name[::direction]))):
        return _NO_FIT
    return taken >= len(name), taken, taken / len(name)

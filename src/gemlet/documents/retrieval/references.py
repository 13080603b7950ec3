"""Puts the clause that a query cites first, and after a hit the clauses that it refers to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Protocol

from gemlet.documents.retrieval.labels import LABEL, Label, Mention, mentions
from gemlet.documents.retrieval.names import Naming, is_elsewhere, naming
from gemlet.documents.retrieval.outline import LISTED, Clause
from gemlet.documents.retrieval.terms import fold, terms

MOST_BROUGHT = 2  # passages that one hit brings along
_MOST_DOCUMENTS = 3  # whose clause comes first, when a query has other words and names none of them
_NEAR_BEST = 0.75  # the share of the query's terms in a hit's best paragraph that another needs for its references

# 条 also counts things, as in 第一条铁路 (the first railway) and 3条建议. After an article's number come other words.
_AFTER_ARTICLE = (
    r"(?![\u4e00-\u9fff])|[的第之中里和与及或至到是说讲写有对关怎如都还所将则也亦]|[规约]定|内容|原文|全文|什么|具体"
    r"|要求|禁止|允许|明确|指出|确立|赋予|载明"
)
_COUNTING = re.compile(rf"第[一二]条(?!{_AFTER_ARTICLE})")
_WITHOUT_PREFIX = re.compile(rf"(?<![第\d.之-])(?<!第 )(?=\d+(?:\.\d+)* ?[条條](?:{_AFTER_ARTICLE}))")
_WITHIN = re.compile(r"(?:第[^第\s]{1,4}[编編章节節]\s?)+(?=第[^第\s]{1,8}[条條])")  # articles count through them
_SERIES = re.compile(r"第(\d{1,5}(?:[、,和至到~-]\d{1,5})+)[条條]")
_ONLY_NUMBER = re.compile(r"\s*\d+(?:\.\d+)+\.?\s*")
_WRAPPED = re.compile(r"(?<![.。:;])\n(?![\s\d#第])|(?<=[a-z法、])\n")

Place = tuple[int, int]  # a document, and the number of a passage in it
Ranked = tuple[int, int, float]


class Shelf(Protocol):
    """The documents of one search, by their positions."""

    def names(self) -> Sequence[tuple[str, str]]:
        """Each one's file and `outline.title`."""

    def clauses(self, key: str, document: int | None = None) -> Iterable[tuple[int, Clause]]: ...

    def text(self, document: int, number: int) -> str: ...


def with_references(query: str, ranked: Sequence[Ranked], shelf: Shelf, limit: int) -> list[Ranked]:
    """The best `limit` passages. A cited one takes the best score, and one that is brought along its hit's."""
    scores = {(document, number): score for document, number, score in ranked}
    top = max(scores.values(), default=1.0)
    found: dict[Place, float] = {}
    wanted = set(terms(query))
    for place in _cited(query, scores, shelf, limit):
        found.setdefault(place, top)
        if len(found) == limit:
            break
    # The words of "Article 5" say nothing about which part of a passage matters, so other hits then bring nothing.
    follow = not found
    for place, score in scores.items():
        if len(found) >= limit:
            break
        found.setdefault(place, score)
        if follow:
            for other in _brought(place[0], _relevant(shelf.text(*place), wanted), [place[1]], shelf):
                found.setdefault(other, score)
    return [(*place, score) for place, score in islice(found.items(), limit)]


def cited(query: str, shelf: Shelf, limit: int) -> list[Place]:
    """The passages of the clauses that `query` cites, and of those that they refer to."""
    return list(islice(dict.fromkeys(_cited(query, {}, shelf, limit)), limit))


def with_plain_references(query: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", query).split())
    text = _SERIES.sub(_one_by_one, _WITHIN.sub("", text))
    return f"§ {text}" if _ONLY_NUMBER.fullmatch(text) else _WITHOUT_PREFIX.sub("第", text)


def references_in(query: str) -> tuple[list[Mention], str]:
    """The references in a query, placed in `with_plain_references(query)`, and the rest of it."""
    text = with_plain_references(query)
    found = [
        mention
        for mention in mentions(text)
        if fold(mention.before).endswith(("法", "典", "例", "》", "合同", "协议"))
        or not _COUNTING.match(fold(text[mention.start : mention.start + 5]))
    ]
    edges = [0, *chain.from_iterable((mention.start, mention.end) for mention in found), len(text)]
    return found, " ".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def _one_by_one(series: re.Match[str]) -> str:
    """第5、6条 becomes 第5条、第6条. 第10-1条 is one article, inserted after the tenth."""
    first, _, last = series[1].partition("-")
    if first.isdecimal() and last.isdecimal() and int(last) <= int(first):
        return series[0]
    return re.sub(r"\d+", r"第\g<0>条", re.sub("[~-]", "至", series[1]))


def cited_at(query: str, shelf: Shelf, document: int, number: int) -> int | None:
    """Where in a passage the first of the clauses that `query` cites starts, if one does."""
    keys = {key for mention in references_in(query)[0] for readings in mention.clauses for key, _ in readings}
    clauses = (clause for key in keys for _, clause in shelf.clauses(key, document))
    return min((clause.start for clause in clauses if clause.first == number), default=None)


def _cited(query: str, scores: dict[Place, float], shelf: Shelf, limit: int) -> Iterator[Place]:
    """Where each cited clause starts, then the rest of each, then what they refer to."""
    asked, rest = references_in(query)
    topical = bool(asked and terms(rest))
    names = shelf.names() if topical else ()
    chosen: list[tuple[int, Clause]] = []
    for mention in asked[:limit]:
        only, hints, guessed = naming(mention, rest, names) if topical else Naming(None, {})
        for readings in mention.clauses[:limit]:
            order = []
            for document, clause in _definitions(readings, shelf, only):
                score = _score(document, clause, scores)
                weak = clause.kind == LISTED and "." not in clause.key
                other_kind = clause.kind != readings[0].kind
                rank = -hints.get(document, 0), weak, -score * topical, other_kind, -score
                if not (weak and guessed):
                    order.append((rank, document, clause.first, clause))
            chosen += [(entry[1], entry[3]) for entry in sorted(order)[: _MOST_DOCUMENTS if topical else limit]]
    yield from ((document, clause.first) for document, clause in chosen)
    for document, clause in chosen:
        numbers = range(clause.first + 1, clause.last + 1)
        # A long clause leaves room for what the query's other words found.
        best = sorted(numbers, key=lambda number: -scores.get((document, number), 0))
        yield from ((document, number) for number in (sorted(best[: max(limit // 2, 2)]) if topical else numbers))
    for document, clause in chosen:
        own = range(clause.first, min(clause.last + 1, clause.first + limit))
        texts = [shelf.text(document, number) for number in own]
        texts[-1] = texts[-1][: clause.end] if own[-1] == clause.last else texts[-1]
        texts[0] = texts[0][clause.start :]
        yield from _brought(document, "\n".join(texts), own, shelf)


def _score(document: int, clause: Clause, scores: dict[Place, float]) -> float:
    return max(scores.get((document, number), 0) for number in range(clause.first, clause.last + 1))


def _definitions(readings: list[Label], shelf: Shelf, only: set[int] | None) -> Iterator[tuple[int, Clause]]:
    """In each document, the clause that is meant: under the same noun if there is one, and not in a plain list."""
    one = next(iter(only)) if only and len(only) == 1 else None
    done: set[int] = set()
    for key, kind in readings:
        by_document = defaultdict(list)
        for document, clause in shelf.clauses(key, one):
            if document not in done and (only is None or document in only):
                by_document[document].append(clause)
        for document, clauses in by_document.items():
            clauses.sort(key=lambda clause: (clause.kind != kind, clause.kind == LISTED, clause.first, clause.start))
            # A file may hold several laws, each with its own Article 5.
            yield from ((document, clause) for clause in [c for c in clauses if c.kind == kind] or clauses[:1])
        done.update(by_document)


def _relevant(text: str, wanted: set[str]) -> str:
    """The paragraphs of a passage that made it a hit. If it was found by its meaning alone, that is all of them."""
    text = unicodedata.normalize("NFKC", text)
    if not LABEL.search(text):
        return ""
    paragraphs = _WRAPPED.sub(" ", text).split("\n")
    shared = [len(wanted.intersection(terms(paragraph))) for paragraph in paragraphs]
    order = sorted(range(len(paragraphs)), key=lambda at: -shared[at])
    return "\n".join(paragraphs[at] for at in order if shared[at] >= _NEAR_BEST * shared[order[0]])


def _brought(document: int, text: str, own: Sequence[int], shelf: Shelf) -> list[Place]:
    """The passages of the clauses that `text` refers to, which lies in the passages `own`."""
    text = unicodedata.normalize("NFKC", text)
    targets = []
    for mention in mentions(text):
        if is_elsewhere(mention):
            continue
        for readings in mention.clauses:
            clauses = [clause for _, clause in _definitions(readings, shelf, {document})]
            # Of several with one number, the nearest is in the same law.
            clause = min(clauses, key=lambda clause: abs(clause.first - own[0]), default=None)
            if clause and not (clause.first <= own[-1] and own[0] <= clause.last):
                targets.append(clause)
    starts = (clause.first for clause in targets)
    rests = (number for clause in targets for number in range(clause.first + 1, clause.last + 1))
    return [(document, number) for number in islice(dict.fromkeys(chain(starts, rests)), MOST_BROUGHT)]

"""Spans of the source: the grammar that allows nothing else, and finding where a decoded one lies."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain
from typing import NamedTuple

from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.results import Citation
from gemlet.documents.qa.sources import pack
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval.terms import terms
from gemlet.documents.sentences import ROW, bounds

MOST_CHARACTERS = 40_000  # offered in one grammar
_LONGEST_SENTENCE = 500  # characters; in a longer one, a quote stays as short as the model made it

# A span starts and ends between these, so it cannot take "500" out of "5000". Scripts from U+0E00 on are split by
# character, as many of them have no spaces. Struck text keeps its marks, and a number its sign, fraction and power.
_NUMBER = r"(?:(?<![\w%)])[-−])?\d+(?:(?:[.,⁄]|\^[-−–+]?)\d+)*[¼-¾⅐-⅞²³¹⁰⁴-⁹⁻]*"
_CHUNK = re.compile(rf"{STRUCK.pattern}|{_NUMBER}|[^\W\d\u0e00-\U0010ffff]+|.", re.DOTALL)
_PAGES = re.compile(r"\bpages? \d+(?:-\d+)?")


class Segment(NamedTuple):
    """Text of one passage, inside which a span must stay."""

    excerpt: Excerpt
    text: str
    start: int = 0  # in the excerpt's text


class LocatedSpan(NamedTuple):
    citation: Citation  # widened to whole sentences
    span: str  # in the source's own white space
    aligned: bool  # it splits no word or number


def sentences(excerpts: Iterable[Excerpt]) -> list[Segment]:
    return [
        Segment(excerpt, text[low:high], start + low)
        for excerpt, text, start in map(segment_of, excerpts)
        for low, high in bounds(text)
    ]


def segment_of(excerpt: Excerpt) -> Segment:
    """All of an excerpt but its repeated header, which is not at the place that would be cited."""
    return Segment(excerpt, excerpt.text[excerpt.repeated :], excerpt.repeated)


def span_grammar(segments: Iterable[Segment]) -> str:
    """One span, on a line. White space is single spaces, so that no span holds the line's end."""
    texts = dict.fromkeys(" ".join(segment.text.split()) for segment in segments)
    rules = [f"S{n}: %regex {json.dumps({'substring_chunks': _CHUNK.findall(text)})}" for n, text in enumerate(texts)]
    spans = " | ".join(f"S{n}" for n in range(len(rules)))
    lines = ["start: ALL", 'ALL: LINE "\\n"?', f'LINE: " "? (({spans}) & /[^ ].*/)', *rules]
    return "\n".join(lines)


def decoded_spans(text: str, cut: bool) -> list[str]:
    """A token limit can fall inside a character."""
    return [span for line in (text.rstrip("\ufffd") if cut else text).split("\n") if (span := line.strip())]


def locate(span: str, segments: Sequence[Segment], about: str) -> LocatedSpan | None:
    """Where `span` occurs. If it occurs several times, the place whose sentence has most in common with `about`."""
    pattern, wanted = re.compile(r"\s+".join(map(re.escape, span.split()))), set(terms(about))
    places = []
    for excerpt, text, offset in segments:
        if not (matches := list(pattern.finditer(text))):
            continue
        edges, whole = {0, *(chunk.end() for chunk in _CHUNK.finditer(text))}, list(bounds(text))
        marks = [found.span() for found in STRUCK.finditer(text)]
        for match in matches:
            struck = [(low, high) for low, high in marks if low < match.end() and high > match.start()]
            first, last = min(chain(match.span(), *struck)), max(chain(match.span(), *struck))
            start = max(low for low, _ in whole if low <= first)
            end = min(high for _, high in whole if high >= last)
            if end - start > last - first + _LONGEST_SENTENCE and not ROW.match(text[start:end]):
                start, end = first, last
            citation = citation_of(excerpt, offset + start, offset + end)
            place = LocatedSpan(citation, text[first:last], edges.issuperset(match.span()))
            places.append((place.aligned, len(wanted.intersection(terms(citation.quote))), not struck, place))
    return max(places, key=lambda one: one[:3])[3] if places else None


def span_in(said: str, text: str) -> str | None:
    """What was `said`, as `text` writes it, if that has it in whole words."""
    edges = {0, *(chunk.end() for chunk in _CHUNK.finditer(text))}
    pattern = r"\s*".join(re.escape(chunk) for chunk in _CHUNK.findall(said.strip(" .。")) if chunk.strip())
    return next(
        (
            found[0]
            for found in re.finditer(pattern, text, re.IGNORECASE)
            if found[0] and edges.issuperset(found.span())
        ),
        None,
    )


def shared_runs(answer: str, text: str) -> list[str]:
    """The runs of whole words that `answer` has in common with `text`, as `text` writes them, the longest first."""
    said, own = (_CHUNK.findall(" ".join(one.split())) for one in (answer, text))
    matcher = SequenceMatcher(None, [*map(str.lower, said)], [*map(str.lower, own)], autojunk=False)
    runs = ("".join(own[at : at + size]).strip(" ,，") for _, at, size in matcher.get_matching_blocks())
    return sorted(filter(None, runs), key=len, reverse=True)


def citation_of(excerpt: Excerpt, start: int, end: int) -> Citation:
    """A passage ends with the whole of a sentence that crosses a page break, so its page may not be the quote's."""
    boxes = [box for box in excerpt.boxes if box.start < end and box.end > start]
    page, location = excerpt.page, excerpt.location
    if boxes and (first := min(boxes, key=lambda box: box.start)).page != page:
        page, location = first.page, _PAGES.sub(f"page {first.page}", location)
    return Citation(excerpt.file, page, location, excerpt.text[start:end], excerpt.text, boxes)


def in_clause(citation: Citation, name: str) -> Citation:
    """With the clause's `name` before its location, unless that already starts with its number."""
    number = re.sub(r"^\w+ |[第条]", "", name)
    if not name or re.match(rf"(?:[A-Za-z]+ |第)?{re.escape(number)}(?!\.?\d| to |条 to )(?:\W|条)", citation.location):
        return citation
    return replace(citation, location=f"{name}, {citation.location}".rstrip(", "))


def within_limit(segments: Iterable[Segment]) -> list[Segment]:
    return pack(segments, lambda segment: len(segment.text), MOST_CHARACTERS)[0]

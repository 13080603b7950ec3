"""Spans of the source: the grammar that allows nothing else, and finding where a decoded one lies."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gemlet.documents.answering.material import Excerpt, pack
from gemlet.documents.answering.prompts import Desk
from gemlet.documents.answering.results import Citation
from gemlet.documents.folding import terms
from gemlet.documents.ranking import Ranking

MOST_QUOTES = 3
QUOTE_TOKENS = 160
MOST_CHARACTERS = 40_000  # offered in one grammar
_COPIED = 0.5  # the share of an answer's terms
_NEAR_BEST = 0.7  # the share of the best score
_LONGEST_SENTENCE = 500  # characters; in a longer one, a quote stays as short as the model made it

# A span starts and ends between these, so it cannot take "500" out of "5000". Scripts from U+0E00 on are split by
# character, as many of them have no spaces.
_CHUNK = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d\u0e00-\U0010ffff]+|.", re.DOTALL)

_SENTENCE_END = re.compile(
    r"""[。！？]+[”’」』）]*
    | (?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bArt)(?<!\bInc)(?<!\bLtd)(?<!\bMrs)
      [.!?]["”’)]*(?=\s+[^\sa-z\d])
    # A line that a page's width has wrapped goes on; a heading or a table's row does not.
    | \n(?!(?:[a-z]|(?<=[\u4e00-\u9fff，、]\n)[\u4e00-\u9fff])[^\t\n]*$)""",
    re.VERBOSE | re.MULTILINE,
)


class Stretch(NamedTuple):
    """Text of one passage, inside which a span must stay."""

    excerpt: Excerpt
    text: str


class Place(NamedTuple):
    citation: Citation  # widened to whole sentences
    span: str  # in the source's own white space
    aligned: bool  # it splits no word or number


def sentences(excerpts: Iterable[Excerpt]) -> list[Stretch]:
    return [Stretch(excerpt, excerpt.text[start:end]) for excerpt in excerpts for start, end in _bounds(excerpt.text)]


def span_grammar(stretches: Iterable[Stretch], most: int = 1) -> str:
    """Up to `most` spans, a line each. White space is single spaces, so that no span holds the separator."""
    texts = dict.fromkeys(" ".join(stretch.text.split()) for stretch in stretches)
    rules = [f"S{n}: %regex {json.dumps({'substring_chunks': _CHUNK.findall(text)})}" for n, text in enumerate(texts)]
    spans = " | ".join(f"S{n}" for n in range(len(rules)))
    more = f' ("\\n" LINE){{0,{most - 1}}}' if most > 1 else ""
    lines = ["start: ALL", f'ALL: LINE{more} "\\n"?', f'LINE: " "? (({spans}) & /[^ ].*/)', *rules]
    return "\n".join(lines)


def decoded_spans(text: str, cut: bool) -> list[str]:
    """A token limit can fall inside a character."""
    return [span for line in (text.rstrip("\ufffd") if cut else text).split("\n") if (span := line.strip())]


def locate(span: str, stretches: Sequence[Stretch], about: str) -> Place | None:
    """Of several places, the one whose sentence has most in common with `about`."""
    pattern, wanted = re.compile(r"\s+".join(map(re.escape, span.split()))), set(terms(about))
    places = []
    for excerpt, text in stretches:
        if not (matches := list(pattern.finditer(text))):
            continue
        edges, bounds = {0, *(chunk.end() for chunk in _CHUNK.finditer(text))}, list(_bounds(text))
        for match in matches:
            start = max(low for low, _ in bounds if low <= match.start())
            end = min(high for _, high in bounds if high >= match.end())
            quote = text[start:end] if end - start <= len(match[0]) + _LONGEST_SENTENCE else match[0]
            citation = Citation(excerpt.file, excerpt.page, excerpt.location, quote, excerpt.text)
            places.append(Place(citation, match[0], edges.issuperset(match.span())))
    return max(places, key=lambda one: (one.aligned, len(wanted.intersection(terms(one.citation.quote)))), default=None)


def candidates(stretches: Sequence[Stretch], question: str, answer: str) -> list[Stretch]:
    """Where the proof of `answer` may lie: the best matches first, and no more than one grammar takes."""
    said = set(terms(answer))
    shared = [len(said.intersection(terms(stretch.text))) for stretch in stretches]
    scores = dict(Ranking(stretch.text for stretch in stretches).best(f"{question}\n{answer}", len(stretches)))
    order = sorted(range(len(stretches)), key=lambda n: -scores.get(n, 0))
    # A small model left to choose among all sentences often takes the first, so the choice is narrowed when the answer
    # is plainly in one sentence's words. A translation, a summary or an inference leaves it open.
    if max(shared) >= _COPIED * len(said) > 0:
        order = [n for n in order if shared[n]]
        order = [n for n in order if scores[n] >= _NEAR_BEST * scores[order[0]]]
    return within_limit(stretches[n] for n in order)


def within_limit(stretches: Iterable[Stretch]) -> list[Stretch]:
    return pack(stretches, lambda stretch: len(stretch.text), MOST_CHARACTERS)[0]


def cite(desk: Desk, excerpts: Sequence[Excerpt], question: str, answer: str, most: int) -> list[Citation]:
    """Has the model quote what proves its answer."""
    offered, about = candidates(sentences(excerpts), question, answer), f"{question}\n{answer}"
    reply = desk.reply(question, answer, _grammar=span_grammar(offered, most), max_tokens=QUOTE_TOKENS)
    places = (locate(span, offered, about) for span in decoded_spans(reply.text, reply.finish_reason == "length"))
    return list(dict.fromkeys(place.citation for place in places if place))


def _bounds(text: str) -> Iterator[tuple[int, int]]:
    """Of each sentence, without the white space around it."""
    start = 0
    for end in [*(found.end() for found in _SENTENCE_END.finditer(text)), len(text)]:
        if end < len(text) and text[end - 1] == "." and not any(map(str.isalpha, text[start:end])):
            continue  # a clause's number
        if sentence := text[start:end].strip():
            first = text.index(sentence, start)
            yield first, first + len(sentence)
        start = end

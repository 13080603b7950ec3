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
    | (?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bArt)(?<!\bInc)(?<!\bLtd)(?<!\bMrs)(?<!^\d)(?<!^\d\d)
      [.!?]["”’)]*(?=\s+[^\sa-z\d])
    # A line that a page's width has wrapped goes on; a heading or a table's row does not.
    | \n(?!(?:[a-z]|(?<=[\u4e00-\u9fff，、]\n)[\u4e00-\u9fff])[^\t\n]*$)""",
    re.VERBOSE | re.MULTILINE,
)


class Stretch(NamedTuple):
    """Text of one passage, inside which a span must stay."""

    excerpt: Excerpt
    text: str


def sentences(excerpts: Iterable[Excerpt]) -> list[Stretch]:
    return [Stretch(excerpt, excerpt.text[start:end]) for excerpt in excerpts for start, end in _bounds(excerpt.text)]


def span_grammar(stretches: Iterable[Stretch], most: int = 1, otherwise: str | None = None) -> str:
    """Up to `most` spans, a line each. White space is single spaces, so that no span holds the separator."""
    texts = dict.fromkeys(" ".join(stretch.text.split()) for stretch in stretches)
    rules = [f"S{n}: %regex {json.dumps({'substring_chunks': _CHUNK.findall(text)})}" for n, text in enumerate(texts)]
    spans = " | ".join(f"S{n}" for n in range(len(rules)))
    more = f' ("\\n" LINE){{0,{most - 1}}}' if most > 1 else ""
    ending = f" | /[ ]?/ {json.dumps(otherwise)}" if otherwise else ""
    lines = ["start: ALL", f'ALL: LINE{more} "\\n"?{ending}', f'LINE: " "? (({spans}) & /[^ ].*/)', *rules]
    return "\n".join(lines)


def decoded_spans(text: str, cut: bool) -> list[str]:
    """A token limit can fall inside a character."""
    return [span for line in (text.rstrip("\ufffd") if cut else text).split("\n") if (span := line.strip())]


def locate(span: str, stretches: Sequence[Stretch], about: str) -> tuple[Citation, str] | None:
    """The citation for `span`, widened to whole sentences, and the span in the source's own white space.

    Of several places, it takes the one whose sentence has most in common with `about`.
    """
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
            merit = edges.issuperset(match.span()), len(wanted.intersection(terms(quote)))
            places.append(
                (merit, Citation(excerpt.file, excerpt.page, excerpt.location, quote, excerpt.text), match[0])
            )
    return max(places, key=lambda place: place[0])[1:] if places else None


def likeliest(stretches: Sequence[Stretch], about: str, share: float = 0) -> list[Stretch]:
    """Those that match `about` at least `share` as well as the best, and no more than one grammar takes."""
    scores = dict(Ranking(stretch.text for stretch in stretches).best(about, len(stretches)))
    floor = share * max(scores.values(), default=0)
    order = sorted((n for n in range(len(stretches)) if scores.get(n, 0) >= floor), key=lambda n: -scores.get(n, 0))
    return pack((stretches[n] for n in order), lambda stretch: len(stretch.text), MOST_CHARACTERS)[0]


def cite(desk: Desk, excerpts: Sequence[Excerpt], question: str, answer: str, most: int) -> list[Citation]:
    """Has the model quote what proves its answer."""
    stretches, said, about = sentences(excerpts), set(terms(answer)), f"{question}\n{answer}"
    # A small model left to choose among all sentences often takes the first, so the choice is narrowed when the answer
    # is plainly in one sentence's words. A translation, a summary or an inference leaves it open.
    copied = any(len(said.intersection(terms(stretch.text))) > _COPIED * len(said) for stretch in stretches)
    if copied:
        stretches = [stretch for stretch in stretches if not said.isdisjoint(terms(stretch.text))]
    offered = likeliest(stretches, about, _NEAR_BEST if copied else 0)
    reply = desk.reply(question, answer, _grammar=span_grammar(offered, most), max_tokens=QUOTE_TOKENS)
    places = (locate(span, offered, about) for span in decoded_spans(reply.text, reply.finish_reason == "length"))
    return list(dict.fromkeys(place[0] for place in places if place))


def _bounds(text: str) -> Iterator[tuple[int, int]]:
    """Of each sentence, without the white space around it."""
    start = 0
    for end in [*(found.end() for found in _SENTENCE_END.finditer(text)), len(text)]:
        if sentence := text[start:end].strip():
            first = text.index(sentence, start)
            yield first, first + len(sentence)
        start = end

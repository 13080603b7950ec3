"""A document cut into the stretches that a scan judges one by one: a clause, a paragraph or a table's row."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.qa.excerpts import Excerpt
from gemlet.documents.qa.questions import Language, language_of
from gemlet.documents.qa.quotes import citation_of, in_clause
from gemlet.documents.qa.results import Citation
from gemlet.documents.qa.rows import rows_of
from gemlet.documents.qa.statements import ITEM, NUMBERING
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval.labels import CHAPTER, written
from gemlet.documents.retrieval.outline import Clause, outline
from gemlet.documents.retrieval.statements import tidy
from gemlet.documents.sentences import ROW, bounds

# In bytes of UTF-8, which measure Chinese and English about alike.
_LONGEST = 1600  # a longer one is judged in several stretches
_FRAGMENT = 45  # a shorter sentence, such as a run-in heading, says too little alone
_HEADING = 70
_ENDED = re.compile(r"[.!?;:。！？；：][\"'”’)）*_~]*$")
_STATES = re.compile(r"(?i)\b(?:shall|may|will|must|is|are|not|no)\b(?!\.)|不[得予能再]|应当|可以|有权|须")
_LEADS = re.compile(r"[:：][*_]*$")


class Sentence(NamedTuple):
    start: int
    end: int
    text: str  # standing alone: an item comes with the line that opens its list, and a row with its headings


@dataclass(frozen=True, eq=False)
class Provision:
    excerpt: Excerpt
    sentences: Sequence[Sentence]
    text: str  # all of it, after any heading or opening line that it depends on
    number: str = ""  # of its clause, for people

    @property
    def citation(self) -> Citation:
        """All of it, since the next sentence may hold an exception, and the next item another case."""
        return in_clause(citation_of(self.excerpt, self.sentences[0].start, self.sentences[-1].end), self.number)


class _Span(NamedTuple):
    start: int
    end: int
    row: str = ""


def provisions_of(passages: Sequence[Passage], excerpts: Sequence[Excerpt]) -> Iterator[Provision]:
    """Those in some `excerpts` of one document, which has these `passages`."""
    clauses = [clause for clause in outline(passages) if clause.kind != CHAPTER]
    starts = [(clause.first, clause.start) for clause in clauses]
    openings = set(starts)
    heading = lead = leading = ""  # `lead` opens a list, in the clause whose key is `leading`
    following = None
    for excerpt in excerpts:
        number, text = excerpt.number[1], excerpt.text
        is_whole = text == passages[number].text  # the outline's offsets do not hold in a piece of a passage
        if excerpt.number != following:
            heading = lead = ""
        following = excerpt.following
        blocks = list(_blocks(excerpt, number if is_whole else -1, openings))
        for at, block in enumerate(blocks):
            own = text[block[0].start : block[-1].end]
            clause = _clause_at(clauses, starts, (number, block[0].start)) if is_whole else None
            is_all = clause and clause.last == number and not text[block[-1].end : clause.end].strip()
            if not block[0].row and not is_all and _is_heading(own, blocks[at + 1 : at + 2], text, bool(heading)):
                heading, lead = _plain(own).lstrip("# "), ""
                continue
            key = f"{clause.key}." if clause else ""
            if not (lead and ITEM.match(own) and key.startswith(leading)):
                lead, leading = "", key
            name = _name(clause, language_of(own))
            for spans in _within_limit(text, block):
                whole = " ".join(
                    filter(None, [heading, lead, spans[0].row or _plain(text[spans[0].start : spans[-1].end])])
                )
                sentences, lead = _sentences(text, spans, lead)
                if sentences:
                    yield Provision(excerpt, sentences, whole, name)
            heading = ""


def _blocks(excerpt: Excerpt, number: int, openings: set[tuple[int, int]]) -> Iterator[list[_Span]]:
    """The sentences of each paragraph, with the items of any list that it opens."""
    text, offset = excerpt.text, excerpt.repeated
    rows = {row.start: row for row in rows_of(text, offset)}
    block: list[_Span] = []
    listing = False
    # A clause that has no full stop must not run on into the next.
    cuts = [
        found.end() for found in re.finditer("\n", text) if (number, found.end()) in openings and found.end() > offset
    ]
    stretches = pairwise([offset, *cuts, len(text)])
    for start, end in ((at + low, at + high) for at, stop in stretches for low, high in bounds(text[at:stop])):
        line = text.rfind("\n", 0, start) + 1
        span = _Span(start, end, _plain(rows[line].spelled_out()) if line in rows else "")
        if not span.row and rows and ROW.match(text, line):
            continue  # a header, which its rows spell out
        if block and "\n" in (gap := text[block[-1].end : start]):
            before, opens = text[block[-1].start : block[-1].end], (number, line) in openings
            listing = (listing or bool(_LEADS.search(before))) and bool(ITEM.match(text, start)) and not opens
            wrapped = not (_ENDED.search(before) or gap.count("\n") > 1 or opens or ITEM.match(text, start))
            if span.row or block[-1].row or not (listing or (wrapped and _size(before) > _HEADING)):
                yield block
                block = []
            elif not listing:
                span = block.pop()._replace(end=end)
        block.append(span)
    if block:
        yield block


def _is_heading(own: str, after: Sequence[Sequence[_Span]], text: str, follows_one: bool) -> bool:
    """One of a run of short lines is an entry in a list, and is judged like any other text."""
    if _STATES.search(own):
        return False
    if own.startswith("#"):
        return True
    words = NUMBERING.sub("", own, count=1).strip("*_ ")
    if _size(words) > _HEADING or re.search(r"[\d:：,，;；。]", words) or own.startswith(("- ", "* ", "•")):
        return False
    if words.endswith("."):
        return bool(after) and words != own and sum(word.islower() for word in words.split() if len(word) > 4) == 0
    if not after:
        return words != own and not follows_one
    return bool(_ENDED.search(text[after[0][0].start : after[0][-1].end])) or bool(after[0][0].row)


def _within_limit(text: str, block: Sequence[_Span]) -> Iterator[list[_Span]]:
    group: list[_Span] = []
    for span in block:
        step = _LONGEST * (span.end - span.start) // _size(text[span.start : span.end])
        pieces = [_Span(at, min(at + step, span.end)) for at in range(span.start, span.end, step)]
        for piece in pieces if len(pieces) > 1 else [span]:
            if group and _size(text[group[0].start : piece.end]) > _LONGEST:
                yield group
                group = []
            group.append(piece)
    yield group


def _sentences(text: str, spans: Sequence[_Span], lead: str) -> tuple[list[Sentence], str]:
    """And the line that opens the list that they end in, if any."""
    sentences, start = [], spans[0].start
    for span in spans:
        quote = text[start : span.end]
        if span is not spans[-1] and _size(quote) < _FRAGMENT and not _LEADS.search(quote):
            continue
        start += len(quote) - len(quote.lstrip())
        own = span.row or _plain(NUMBERING.sub("", quote.lstrip(), count=1))
        if any(map(str.isalnum, own)):
            sentences.append(Sentence(start, span.end, f"{lead} {own}".strip()))
        lead = own[-_LONGEST // 4 :] if _LEADS.search(own) else lead
        start = span.end
    return sentences, lead


def _clause_at(clauses: Sequence[Clause], starts: Sequence[tuple[int, int]], place: tuple[int, int]) -> Clause | None:
    """The innermost. A paragraph after a clause's last subclause gets none."""
    clause = clauses[at - 1] if (at := bisect_right(starts, place)) else None
    return clause if clause and place < (clause.last, clause.end) else None


def _name(clause: Clause | None, language: Language) -> str:
    return written(clause.key, clause.kind, chinese=language == "zh") if clause else ""


def _plain(text: str) -> str:
    return tidy(STRUCK.sub(" ", text))


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))

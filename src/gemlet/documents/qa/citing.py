"""The places where a memo or an answer cites a clause, and what it says there that the clause says."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemlet.documents.document import Passage
from gemlet.documents.qa.questions import subject_terms
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval.labels import CHAPTER, Mention
from gemlet.documents.retrieval.outline import LISTED, NUMBERED, outline
from gemlet.documents.retrieval.references import references_in, with_plain_references
from gemlet.documents.retrieval.statements import tidy
from gemlet.documents.sentences import bounds

_LEAST_TERMS = 2  # in a claim
_LEAST_OWN = 3  # clauses in a row; fewer may be quoted from the source
_MOST_PARTS = 8  # of a sentence that cites several clauses together
# The name of a source, and the words that only say that it is cited.
_FRAME = re.compile(
    r"""《[^《》]{1,60}》 | (?:中华人民共和国|我国)?民法典 | [本该同]法 | (?:之|的|明确)?[规约]定(?=\W|$) | 明确(?=\W|$)
      | [根依][据照] | 按照 | [参详]?见(?=\W|$) | 法律依据 | 可知 | 前款 | 正文 | 如下
      | \b(?:of|in)\s+(?:the|this)\s+(?:[A-Z]\w*\s+){0,6}(?:Act|Code|Law|Regulations?|Agreement|Contract|Lease)\b
      | (?i:\b(?:according\s+to|pursuant\s+to|see(?:\s+also)?|cf|as\s+follows
             |(?:provides|states|says|reads)(?:\s+that)?)\b)
      | ^\W*(?i:under|per)\b | \(\W*\)""",
    re.VERBOSE,
)
_SOURCE = re.compile(r"(?<!\w)(?:中华人民共和国)?[\u4e00-\u9fff]{0,7}(?:法|法典|条例|合同|协议)$")
_NOT_A_PART = re.compile(r"\s?\([^()]{5,}\)")  # such as a clause's title
_BREAK = re.compile(r"[;,](?!\d)|\s(?:and|while|whereas|but)\s")


class Citing(NamedTuple):
    mention: Mention
    sentence: str
    claims: list[str]  # what it may be cited for, the likeliest first; one that is empty if nothing is said
    written: str  # the citation as the text has it; empty if it is of several clauses


def citing_sentences(text: str) -> Iterator[list[Citing]]:
    """The citations of each sentence that has any."""
    text = STRUCK.sub(" ", text)
    spans = list(bounds(text))
    sentences = [tidy(text[start:end]) for start, end in spans]
    own_starts = _own_clauses(text)
    for at, sentence in enumerate(sentences):
        found = [one for one in references_in(sentence)[0] if one.clauses[0][0].kind != CHAPTER]
        if found and not any(map(str.isalnum, found[0].before)) and (sentence[0] == "#" or spans[at][0] in own_starts):
            del found[0]  # its own number, as in "# Section 2: Findings"
        found = [one for one in found if not (own_starts and _is_to_itself(one))]
        if not found:
            continue
        plain = with_plain_references(sentence)
        if not (whole := _claim(plain, found, 0, len(plain))):
            # "Article 5 provides:" is about what follows it, and "(See Article 5.)" about what it follows.
            leads, starts_line = sentence.endswith((":", "：")), not at or "\n" in text[spans[at - 1][1] : spans[at][0]]
            beside = (
                ""
                if starts_line and not leads
                else "".join(sentences[at + 1 : at + 2] if leads else [sentences[at - 1]])
            )
            whole = "" if references_in(beside)[0] else _claim(beside, [], 0, len(beside))
        as_written = [_NOT_A_PART.sub("", plain[one.start : one.end]) if len(one.clauses) == 1 else "" for one in found]
        yield [Citing(one, sentence, _claims(plain, found, n, whole), as_written[n]) for n, one in enumerate(found)]


def _claims(plain: str, found: Sequence[Mention], at: int, whole: str) -> list[str]:
    """Where a sentence cites several clauses, each need bear out only its own part."""
    own = whole
    if len(found) > 1:
        low = _cut(plain, found[at - 1], found[at]) if at else 0
        high = _cut(plain, found[at], found[at + 1]) if at + 1 < len(found) else len(plain)
        own = _claim(plain, found, low, high) or whole
    parts = [_claim(part, [], 0, len(part)) for part in _BREAK.split(own)] if len(found[at].clauses) > 1 else []
    return list(dict.fromkeys([own, *filter(None, parts[:_MOST_PARTS])]))


def _cut(plain: str, one: Mention, two: Mention) -> int:
    """A citation in brackets ends its part of a sentence, and any other starts one."""
    breaks = [found.start() for found in _BREAK.finditer(plain, one.end, two.start)]
    if semicolons := [at for at in breaks if plain[at] == ";"]:
        return semicolons[-1]
    return one.end if not breaks or plain[one.end : one.end + 1] == ")" else breaks[-1]


def _claim(plain: str, found: Sequence[Mention], low: int, high: int) -> str:
    pieces = []
    for mention in found:
        if low <= mention.start < high:
            pieces.append(_SOURCE.sub("", plain[low : mention.start]))
            low = mention.end
    claim = " ".join(_FRAME.sub(" ", _FRAME.sub(" ", " ".join([*pieces, plain[low:high]]))).split()).strip(" ,;:")
    return claim if len(subject_terms(claim)) >= _LEAST_TERMS + (not claim.isascii()) else ""


def _own_clauses(text: str) -> set[int]:
    """Where they start, if the text numbers its own from 1, as a judicial interpretation does."""
    clauses = outline([Passage(text, None, "")])
    starts, following = set(), 1
    for clause in clauses:
        if clause.kind not in (CHAPTER, LISTED, NUMBERED) and clause.key == str(following):
            starts.add(clause.end - len(text[clause.start : clause.end].lstrip()))
            following += 1
    return starts if len(starts) >= _LEAST_OWN else set()


def _is_to_itself(mention: Mention) -> bool:
    return bool(
        re.search(r"本(?:解释|规定|办法|合同|协议|法)$", mention.before) or re.match(r" of this\b", mention.after)
    )

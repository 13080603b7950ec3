"""Cuts lines into passages, at the most natural break that keeps each small."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gemlet.documents.document import Box, Passage

# In UTF-8 bytes, which make about as many tokens in Chinese as in English.
PASSAGE_BYTES = 1600
_BREAKS = [
    re.compile(pattern.encode()) for pattern in (r"\n\s*\n", r"(?:\.|。)\n", r"\n", r"[.!?] |。|！|？|；", r"[ \t]")
]
_EMPTY_CELLS = re.compile(r"\t{1,64}")  # at the start of a passage; without them, its first row would slip left


class Line(NamedTuple):
    number: int
    text: str
    lead: str = ""  # what a passage that starts here must repeat: a table's caption and header
    boxes: tuple[Box, ...] = ()  # with places in `text`


def cut(lines: Iterable[Line], locate: Callable[[int, int], str], page: int | None = None) -> list[Passage]:
    """`locate` names the place from the first and last line numbers. Only white space is lost."""
    numbered = [(number, part) for number, line, *_ in lines for part in line.split("\n")]
    passages, at = [], 0
    for piece in _pieces("\n".join(part for _, part in numbered).encode(errors="replace")):
        if text := piece.strip():
            space = piece[: len(piece) - len(piece.lstrip())]
            first, indent = at + space.count("\n"), space.rpartition("\n")[2]
            text = indent + text if _EMPTY_CELLS.fullmatch(indent) else text
            passages.append(Passage(text, page, locate(numbered[first][0], numbered[first + text.count("\n")][0])))
        at += piece.count("\n")
    return passages


def span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"


def under_headings(lines: Iterable[tuple[str, str]], noun: str = "") -> list[Passage]:
    """Takes each line with the heading that it is, or "". With a `noun`, locations also count the lines."""
    sections: list[tuple[str, list[Line]]] = [("", [])]
    has_body = False
    for number, (line, heading) in enumerate(lines, 1):
        if heading:  # one with nothing under it stays with the next
            title = " ".join(heading.split())
            sections.append((title[:79] + "…" if len(title) > 80 else title, [] if has_body else sections.pop()[1]))
        has_body = not heading and (has_body or bool(line.strip()))
        sections[-1][1].append(Line(number, line))
    passages = []
    for title, section in sections:

        def locate(first: int, last: int, title: str = title) -> str:
            return ", ".join(filter(None, (title, noun and span(noun, first, last))))

        passages += cut(section, locate)
    return passages


def raised(before: str, text: str) -> str:
    """A superscript's `text`, marked if it would otherwise pass for more digits of the number `before` it."""
    return "^" * (before[-1:].isdecimal() and text[:1].isdecimal()) + text


def row_text(cells: Iterable[str]) -> str:
    """A table's row on one line. Empty cells keep their tabs, so that columns can be counted."""
    return "\t".join(" ".join(cell.split()) for cell in cells).rstrip()


def _pieces(data: bytes) -> Iterator[str]:
    start = 0
    while len(data) - start > PASSAGE_BYTES:
        end = start + PASSAGE_BYTES
        for pattern in _BREAKS:
            if breaks := list(pattern.finditer(data, start + PASSAGE_BYTES // 4, end)):
                end = breaks[-1].end()
                break
        while data[end] & 0xC0 == 0x80:  # inside a character
            end -= 1
        yield data[start:end].decode()
        start = end
    yield data[start:].decode()

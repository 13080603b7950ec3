"""Passages as they go into a prompt: measured in a model's tokens, and cut up if they are over the budget."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from gemlet.documents.document import Box, Document, Passage
from gemlet.documents.readers.lines import STRUCK, moved

_LABEL_TOKENS = 8  # allowed for a page's label and the blank lines around a passage


class Excerpt(NamedTuple):
    """A passage, or a piece of one that is over the budget, with its size in a prompt."""

    file: str
    page: int | None
    location: str
    text: str
    tokens: int  # without a repeated header
    cost: int  # the tokens that it adds to a prompt when it follows the excerpt before it, labels included
    number: tuple[int, int, int]  # its document, passage and piece, which sort into reading order
    following: tuple[int, int, int] | None = None  # the number of the excerpt after it
    repeated: int = 0  # see `Passage`
    redundant: int = 0  # repeated characters that can be left out when it follows the excerpt before it
    extra: int = 0  # the tokens of those characters, which it costs in any other position
    boxes: tuple[Box, ...] = ()
    path: str = ""  # see `Document`
    score: float = 0.0  # in the search that found it


def title_of(file: str) -> str:
    return f"Document: {PurePath(file).name.encode(errors='replace').decode()}"


def excerpts_of(
    document: Document, position: int, number: int, count: Callable[[str], int], budget: int
) -> Iterator[Excerpt]:
    """Of one passage of the document at `position` in a corpus. `count` gives a text's tokens."""
    labels = _LABEL_TOKENS + (0 if number else count(title_of(str(document.file))))
    before = document.passages[number - 1].text if number else ""
    pieces = list(_pieces(document.passages[number], count, budget))
    for at, (piece, tokens, header) in enumerate(pieces):
        redundant = piece.redundant_after(before)
        extra = header if redundant else 0
        following = (position, number, at + 1) if at + 1 < len(pieces) else (position, number + 1, 0)
        place, sizes = (str(document.file), piece.page, piece.location), (tokens, tokens + labels + header - extra)
        order, heading = ((position, number, at), following), (piece.repeated, redundant, extra)
        yield Excerpt(*place, piece.text, *sizes, *order, *heading, piece.boxes, document.path)
        labels, before = _LABEL_TOKENS, piece.text


def _pieces(passage: Passage, count: Callable[[str], int], budget: int) -> Iterator[tuple[Passage, int, int]]:
    """A passage is halved until it fits the budget. Each piece comes with its own tokens and its repeated ones."""
    header, own = passage.text[: passage.repeated], passage.text[passage.repeated :]
    if not own.strip():
        return
    tokens, repeated = count(own), count(header)
    # A row stays whole and under its header, even if the two together are over a very small budget.
    size = tokens + repeated if "\n" in own.strip() else tokens
    if size + _LABEL_TOKENS > budget and (halves := _halves(passage)):
        for half in halves:
            yield from _pieces(half, count, budget)
    else:
        yield passage, tokens, repeated


def _halves(passage: Passage) -> list[Passage]:
    """Empty if it is too short. The second half keeps its table's header, its column, and the marks of struck text."""
    text, start = passage.text, passage.repeated
    first = len(text) - len(text[start:].lstrip("\t ~"))  # a half that held no more than these would not be shorter
    if (middle := (first + len(text.rstrip("~"))) // 2) <= first:
        return []
    quarter = (first + middle) // 2
    cut = next((at + 1 for mark in "\n。\t " if (at := text.rfind(mark, quarter, middle)) >= 0), middle)
    if "\t" in text and text[cut - 1] != "\n" and (at := text.find("\n", first, len(text.rstrip()))) >= 0:
        cut = max(at, text.rfind("\n", first, middle)) + 1
    mark = ""
    for found in STRUCK.finditer(text, start):
        if found.start() < cut < found.end():
            if found.start() > first:
                cut = found.start()
            elif found.end() < len(text.rstrip()):
                cut = found.end()
            else:
                mark = "~~"
    line = max(start, text.rfind("\n", 0, cut) + 1)
    header = _header_above(passage, line)
    opening = header + "\t" * text.count("\t", line, cut) + mark
    place = passage.page, passage.location
    before, after = moved(passage.boxes, 0, cut, 0), moved(passage.boxes, cut, len(text), len(opening))
    return [
        Passage((text[:cut].rstrip(" ") if mark else text[:cut]) + mark, *place, start, tuple(before)),
        Passage(opening + (text[cut:].lstrip(" ") if mark else text[cut:]), *place, len(header), tuple(after)),
    ]


def _header_above(passage: Passage, line: int) -> str:
    """For the line that starts at `line`: what the passage repeats, or the first row of a table that begins in it."""
    above = passage.text[passage.repeated : line]
    if passage.repeated and "\n\n" not in above:
        return passage.text[: passage.repeated]
    if not _is_row(passage.text[line:].partition("\n")[0]):
        return ""
    rows = list(takewhile(_is_row, reversed(above.split("\n")[:-1])))
    return f"{rows[-1]}\n" if rows else ""


def _is_row(line: str) -> bool:
    return "\t" in line or line.startswith("|")

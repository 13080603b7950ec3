"""The lines that readers make, and the marks that show struck and raised text in them."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from gemlet.documents.document import Box

STRUCK = re.compile(r"(?<!~)~~[^~\s](?:[^~\n]++|~(?!~))*+~~")


class Line(NamedTuple):
    number: int
    text: str
    lead: str = ""  # what a passage that starts here must repeat: a table's caption and header
    boxes: tuple[Box, ...] = ()  # with places in `text`
    separator: str = ""  # between the cells, if it is a row of a table


def row_text(cells: Iterable[str]) -> str:
    """A table's row on one line. Empty cells keep their tabs, so that columns can be counted."""
    return "\t".join(" ".join(cell.split()) for cell in cells).rstrip()


def moved(boxes: Iterable[Box], start: int, end: int, to: int) -> list[Box]:
    """The boxes of `text[start:end]`, for a text in which that part begins at `to`."""
    return [
        box._replace(start=max(box.start, start) - start + to, end=min(box.end, end) - start + to)
        for box in boxes
        if box.start < end and box.end > start
    ]


def clipped(text: str, size: int) -> str:
    """At most `size` bytes of UTF-8, and a mark if there were more."""
    head = text[:size].encode(errors="replace")[:size].decode(errors="ignore")
    return text if len(head) == len(text) else f"{head}…"


def struck(text: str) -> str:
    """`~~text~~`, with white space outside the marks. Each line and each cell of a row has its own."""
    parts = re.split(r"([\n\t])", text.replace("~~", ""))
    return "".join(part.replace(core, f"~~{core}~~", 1) if (core := part.strip()) else part for part in parts)


def joined_runs(runs: Iterable[tuple[str, bool]]) -> str:
    """Takes each run of text with whether it is struck. Struck runs that touch make one mark."""
    parts = []
    for is_struck, group in groupby((run for run in runs if run[0]), lambda run: run[1]):
        text = "".join(text for text, _ in group)
        parts.append(struck(text) if is_struck else text)
    return "".join(parts)


def raised(before: str, text: str) -> str:
    """A superscript's `text`, marked if it is a power or could change a figure `before` it: 10^-3, m^2, 2^n."""
    if not before[-1:].strip():
        return text
    # The letters are those of exponents. Others are more often the end of an ordinal or a title: 2d, 3e, No, Mr.
    if re.match(r"[-−–+]?\d", text) or re.fullmatch(r"[-−]?[ijkmnptxyz](?:[-−+]\d)?", text):
        return f"^({text})" if re.fullmatch(r"\w+[-−+/]\w+", text) else f"^{text}"
    return text

"""The lines that readers make, and that passages are cut from."""

from collections.abc import Iterable
from typing import NamedTuple

from gemlet.documents.document import Box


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

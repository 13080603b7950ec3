"""What reading and searching return."""

import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Box(NamedTuple):
    """Where `text[start:end]` of a passage lies, in shares of the width and height of its page as that is shown."""

    page: int
    left: float
    top: float
    right: float
    bottom: float
    start: int = 0
    end: int = 0


@dataclass(frozen=True)
class Passage:
    """A few paragraphs or rows, all from one page, section or sheet."""

    text: str
    page: int | None  # from 1; None in formats without fixed pages
    location: str  # for people: a page, a heading, a sheet and rows, or lines
    repeated: int = 0  # leading characters that repeat the caption and header of a table that it continues
    boxes: tuple[Box, ...] = ()  # for a PDF

    def redundant_after(self, before: str) -> int:
        """How many of its first characters need not be shown, if the passage before it has the text `before`."""
        header = self.text[: self.repeated].rstrip("\n").rpartition("\n")[2]
        return self.repeated if header in before else 0


@dataclass(frozen=True)
class Document:
    """The passages, in order, hold all the text that was read. `warnings` name what was not."""

    file: str
    passages: list[Passage]
    warnings: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # those of the warnings that name something left out
    private: bool = False  # it needed a password, so nothing made from it may reach the disk
    # When this file is deleted, so is all that is stored about it. Empty if the document was read from memory.
    path: str = field(default="", compare=False, repr=False)


def on_disk(document: Document, path: str | os.PathLike[str]) -> Document:
    return replace(document, path=os.path.realpath(path))


@dataclass(frozen=True)
class Hit:
    """A passage that a search found. Scores compare only within one search."""

    file: str
    page: int | None
    location: str
    text: str
    score: float

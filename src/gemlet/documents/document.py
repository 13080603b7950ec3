"""What reading and searching return."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Passage:
    """A few paragraphs or rows, all from one page, section or sheet."""

    text: str
    page: int | None  # from 1; None in formats without fixed pages
    location: str  # for people: a page, a heading, a sheet and rows, or lines


@dataclass(frozen=True)
class Document:
    """The passages, in order, hold all the text that was read. `warnings` name what was not."""

    file: str
    passages: list[Passage]
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Hit:
    """A passage that a search found. Scores compare only within one search."""

    file: str
    page: int | None
    location: str
    text: str
    score: float

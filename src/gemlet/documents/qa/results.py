"""What asking and extracting return."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gemlet.documents.document import Box, Hit

Method = Literal["whole", "search", "parts"]


@dataclass(frozen=True)
class Cell:
    text: str
    heading: str  # of its column
    place: str  # its name in a sheet, such as "C7", or else its column's number


@dataclass(frozen=True)
class Citation:
    file: str
    page: int | None  # on which the quote starts
    location: str
    quote: str  # character for character a span of `passage`
    passage: str
    boxes: list[Box] = field(default_factory=list, hash=False)  # of the quote's lines, with places in `passage`
    cells: list[Cell] = field(default_factory=list, hash=False)  # of a quoted row: those that hold the answer's figures


@dataclass(frozen=True)
class Coverage:
    """How much of the documents the model saw."""

    method: Method
    passages: int
    total_passages: int
    tokens: int
    total_tokens: int
    unread: list[str] = field(default_factory=list, hash=False)  # names the files, or parts of them, that gave no text
    estimated: bool = False  # `total_tokens` is, since counting those of many files would take longer than the search

    def __str__(self) -> str:
        if not self.passages:
            read = "The search found no evidence, so nothing was read for an answer."
        elif self.passages == self.total_passages:
            what = "what could be read" if self.unread else "everything"
            read = f"Read {what}{' in parts' if self.method == 'parts' else ''}: {self.tokens:,} tokens."
        else:
            how = "Read in parts" if self.method == "parts" else "Searched, and read"
            share = f"{self.tokens:,} of {'about ' if self.estimated else ''}{self.total_tokens:,} tokens"
            read = f"{how} {self.passages:,} of {self.total_passages:,} passages: {share}."
        return f"{read} Not read: {' '.join(self.unread)}" if self.unread else read


@dataclass(frozen=True)
class Answer:
    answer: str
    citations: list[Citation]
    found: bool
    check: list[str]  # the figures and sentences that the model wrote and that were left out, since no quote has them
    cut: bool  # by the token limit
    coverage: Coverage
    passages: list[Hit] = field(default_factory=list)  # those that were read, in reading order
    support: float = 0.0  # from 0 to 1: how well the best sentence that was found bears on the question
    nearest: list[Hit] = field(default_factory=list)  # if nothing was found
    working: str = ""  # if the answer was computed
    reasoning: str = ""
    model: str = ""


def answer_json(answer: Answer) -> dict[str, Any]:
    citations = [asdict(one) | {"boxes": [box._asdict() for box in one.boxes]} for one in answer.citations]
    return asdict(answer) | {"citations": citations}


@dataclass(frozen=True)
class Field:
    value: Any  # None if the document does not give it
    citation: Citation | None
    check: list[str]
    cut: bool
    support: float = 0.0  # as in `Answer`


@dataclass(frozen=True)
class Record:
    file: str
    fields: dict[str, Field]
    coverage: Coverage
    warnings: list[str]
    model: str = ""

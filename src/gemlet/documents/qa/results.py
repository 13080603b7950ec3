"""What asking and extracting return."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gemlet.documents.document import Box, Hit

Method = Literal["whole", "search", "parts"]


@dataclass(frozen=True)
class Citation:
    file: str
    page: int | None  # on which the quote starts
    location: str
    quote: str  # character for character a span of `passage`
    passage: str
    boxes: list[Box] = field(default_factory=list, hash=False)  # of the quote's lines, with places in `passage`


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
            read = "No passage has the question's words, so none was read."
        elif self.passages == self.total_passages:
            what = "what could be read" if self.unread else "everything"
            read = f"Read {what}{' in parts' if self.method == 'parts' else ''}: {self.tokens:,} tokens."
        else:
            how = "Searched, and read" if self.method == "search" else "Read in parts"
            share = f"{self.tokens:,} of {'about ' if self.estimated else ''}{self.total_tokens:,} tokens"
            read = f"{how} {self.passages:,} of {self.total_passages:,} passages: {share}."
        return f"{read} Not read: {' '.join(self.unread)}" if self.unread else read


@dataclass(frozen=True)
class Answer:
    answer: str
    citations: list[Citation]
    found: bool
    check: list[str]  # its numbers, dates and articles that appear in nothing that was read
    cut: bool  # by the token limit
    coverage: Coverage
    passages: list[Hit] = field(default_factory=list)  # those that were read, in reading order


def answer_json(answer: Answer) -> dict[str, Any]:
    citations = [asdict(one) | {"boxes": [box._asdict() for box in one.boxes]} for one in answer.citations]
    return asdict(answer) | {"citations": citations}


@dataclass(frozen=True)
class Field:
    value: Any  # None if the document does not give it
    citation: Citation | None
    check: list[str]
    cut: bool


@dataclass(frozen=True)
class Record:
    file: str
    fields: dict[str, Field]
    coverage: Coverage
    warnings: list[str]

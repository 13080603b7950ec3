"""What asking and extracting return."""

from dataclasses import dataclass
from typing import Any, Literal

Method = Literal["whole", "search", "parts"]


@dataclass(frozen=True)
class Citation:
    file: str
    page: int | None
    location: str
    quote: str  # character for character a span of `passage`
    passage: str


@dataclass(frozen=True)
class Coverage:
    """How much of the documents the model saw."""

    method: Method
    passages: int
    total_passages: int
    tokens: int
    total_tokens: int

    def __str__(self) -> str:
        if self.passages == self.total_passages:
            return f"Read everything{' in parts' * (self.method == 'parts')}: {self.tokens:,} tokens."
        how = "Searched, and read" if self.method == "search" else "Read in parts"
        share = f"{self.tokens:,} of {self.total_tokens:,} tokens"
        return f"{how} {self.passages:,} of {self.total_passages:,} passages: {share}."


@dataclass(frozen=True)
class Answer:
    answer: str
    citations: list[Citation]
    found: bool
    check: list[str]  # its numbers, dates and articles that appear in nothing that was read
    cut: bool  # by the token limit
    coverage: Coverage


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

"""What asking, scanning, verifying and extracting return."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gemlet.documents.document import Box, Hit

Method = Literal["whole", "search", "parts"]

# The columns of a table of each, from their JSON.
FINDING_KEYS = ("file", "page", "location", "quote", "check", "score")
REFERENCE_KEYS = ("cited", "verdict", "sentence", "reason", "quote", "file", "page", "location", "support")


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

    @property
    def place(self) -> str:
        return place_of(self.file, self.page, self.location)


def place_of(file: str, page: int | None, location: str) -> str:
    """For people."""
    parts = file, f"page {page}" if page and f"page {page}" not in location.split(", ") else "", location
    return " ".join(", ".join(filter(None, parts)).split())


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
class Finding:
    """A clause that meets a check."""

    check: str  # its name
    score: float  # from 0.5 to 1
    citation: Citation


@dataclass(frozen=True)
class Scan:
    findings: list[Finding]  # in reading order
    unmet: list[str]  # the names of the checks that no clause met
    coverage: Coverage
    model: str = ""


@dataclass(frozen=True)
class Reference:
    """An article or clause that a text cites, held against its source."""

    cited: str
    sentence: str  # that cites it
    verdict: Literal["found", "mismatch", "missing"]
    reason: str  # for people; empty if it was found
    support: float  # from 0 to 1: how well the cited clause supports the sentence
    citation: Citation | None  # the cited clause's words; None if it is missing
    fits: str = ""  # the clause that does say it, if the cited one does not and another does
    fitting: Citation | None = None  # that one's words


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
    references: list[Reference] = field(default_factory=list)  # the clauses that the model cited, left out or not
    partial: bool = False  # it is a list or a count that may not be complete, and says so


@dataclass(frozen=True)
class Field:
    value: Any  # None if the document does not give it
    citation: Citation | None
    check: list[str]
    cut: bool
    support: float = 0.0  # as in `Answer`
    doubts: list[str] = field(default_factory=list)  # why a person should look at it
    items: list["Field"] = field(default_factory=list)  # of a list, each with its own quote
    conflicts: list["Field"] = field(default_factory=list)  # other values that the documents give for it


@dataclass(frozen=True)
class Record:
    file: str
    fields: dict[str, Field]
    coverage: Coverage
    warnings: list[str]
    model: str = ""
    files: list[str] = field(default_factory=list)  # if it is made from several: those, with any amendments last
    title: str = ""  # the lines that its document opens with, in lower case


def citation_json(citation: Citation) -> dict[str, Any]:
    return asdict(citation) | {"boxes": [box._asdict() for box in citation.boxes]}


def place_json(citation: Citation | None) -> dict[str, Any]:
    return {key: getattr(citation, key, None) for key in ("file", "page", "location", "quote")}


def finding_json(finding: Finding) -> dict[str, Any]:
    return place_json(finding.citation) | {"check": finding.check, "score": finding.score}


def reference_json(reference: Reference) -> dict[str, Any]:
    own = {key: getattr(reference, key) for key in ("cited", "verdict", "sentence", "reason", "support")}
    fits = {"cited": reference.fits, **place_json(reference.fitting)} if reference.fitting else None
    return own | place_json(reference.citation) | {"fits": fits}


def answer_json(answer: Answer) -> dict[str, Any]:
    lists = {"citations": map(citation_json, answer.citations), "references": map(reference_json, answer.references)}
    return asdict(answer) | {name: list(items) for name, items in lists.items()}

"""Many records: making each from a file's contents, and records as JSON Lines or CSV."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gemlet.api import Model
from gemlet.documents.document import Document
from gemlet.documents.loader import load
from gemlet.documents.qa.extraction import extract, field_specs
from gemlet.documents.qa.journal import Row
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.quotes import locate, segment_of
from gemlet.documents.qa.results import Record
from gemlet.documents.qa.sources import Sources
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice
from gemlet.documents.retrieval.entry import text_bytes
from gemlet.errors import GemletError
from gemlet.formats.fingerprint import fingerprint
from gemlet.plaintext import csv_line

_CELLS = ("value", "quote", "page", "location", "check")


def row_of(record: Record) -> Row:
    fields = {}
    for name, field in record.fields.items():
        place = {key: getattr(field.citation, key, None) for key in ("quote", "page", "location")}
        fields[name] = {"value": field.value, **place, "check": field.check, "cut": field.cut}
    return {"file": record.file, "fields": fields, "coverage": asdict(record.coverage), "warnings": record.warnings}


def contents(path: Path) -> tuple[bytes, str]:
    """A file's bytes and their SHA-256. It is read once, so the hash is of what the record is made from."""
    if not path.is_file():  # a pipe could not be read again to resume
        raise GemletError(f"{path} is not an ordinary file.")
    return (data := load(path)), hashlib.sha256(data).hexdigest()


class Identity(NamedTuple):
    weights: str
    adapter: str  # empty if there is none


class ExtractedRow(NamedTuple):
    row: Row
    private: bool  # see `Document`


@dataclass(frozen=True)
class Extractor:
    """All that turns a document into a row, in this process or in a worker."""

    model: Model
    schema: dict[str, Any]
    budget: int
    whole: bool
    max_tokens: int
    embedder: EmbedderChoice = None
    threads: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for field in field_specs(self.schema):  # so that a bad schema gives one error, not one for each file
            self.model.generate_stream("{", schema=field.schema).close()

    def identity(self) -> Identity:
        adapter = self.model.adapter
        return Identity(fingerprint(self.model.checkpoint), adapter.fingerprint if adapter else "")

    def row(self, document: Document, older: Row | None, on_progress: OnProgress | None = None) -> ExtractedRow:
        """`older` is the file's record from a release with other readers, and is kept if it still holds."""
        if older and self._still_holds(older, document):
            row = older | {"coverage": older["coverage"] | {"unread": document.unread}, "warnings": document.warnings}
            return ExtractedRow(row, document.private)
        reading: dict[str, Any] = {"budget": self.budget, "whole": self.whole, "max_tokens": self.max_tokens}
        record = extract(self.model, self.schema, self._corpus(document), on_progress=on_progress, **reading)
        return ExtractedRow(row_of(record), document.private)

    def _corpus(self, document: Document) -> Corpus:
        """A file that may have to be searched goes through the index, which keeps its vectors for the next batch."""
        corpus = partial(Corpus, embedder=self.embedder, threads=self.threads, encoding=self.encoding)
        if self.model.uses_disk and document.path and not document.private and not self.whole:
            with suppress(GemletError):  # a worker's node need not have the file
                if (
                    text_bytes(document.passages) > self.budget
                    and (kept := corpus(document.file)).document(0) == document
                ):
                    return kept
        return corpus(document)

    def _still_holds(self, row: Row, document: Document) -> bool:
        """Whether the text is as long as it was, and each quote is whole at the place that was cited."""
        sources = Sources(self.model, Corpus(document), self.budget, self.whole)
        now, then = sources.coverage([]), row["coverage"]
        if (now.total_passages, now.total_tokens) != (then.get("total_passages"), then.get("total_tokens")):
            return False
        return all(
            any(
                (found.citation.quote, found.citation.page, found.citation.location)
                == (field["quote"], field["page"], field["location"])
                for excerpt in sources.excerpts
                if (found := locate(field["quote"], [segment_of(excerpt)], field["quote"]))
            )
            for field in row["fields"].values()
            if (field["quote"] or "").strip()
        )


def csv_header(names: Iterable[str]) -> str:
    columns = [name if cell == "value" else f"{name}.{cell}" for name in names for cell in _CELLS]
    return csv_line(["file", *columns, "warnings"])


def csv_record(row: Row) -> str:
    cells = []
    for field in row["fields"].values():
        check = "; ".join([*field["check"], "cut by the token limit"] if field["cut"] else field["check"])
        cells += [(field | {"check": check})[cell] for cell in _CELLS]
    return csv_line([row["file"], *cells, " ".join(row["warnings"])])

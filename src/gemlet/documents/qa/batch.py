"""Making one of a batch's records from a file's contents, in this process or in a worker."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gemlet.api import Model
from gemlet.documents.document import Document
from gemlet.documents.loader import load
from gemlet.documents.qa.evidence import LEAST_SUPPORT, Inquiry
from gemlet.documents.qa.extraction import extract
from gemlet.documents.qa.fields import field_specs
from gemlet.documents.qa.journal import Row
from gemlet.documents.qa.prompts import OnProgress
from gemlet.documents.qa.questions import as_question
from gemlet.documents.qa.quotes import locate, segment_of
from gemlet.documents.qa.record_rows import record_of, row_of
from gemlet.documents.qa.records import with_doubts
from gemlet.documents.qa.results import Record
from gemlet.documents.qa.sources import BUDGET, Sources
from gemlet.documents.retrieval.corpus import Corpus, EmbedderChoice
from gemlet.documents.retrieval.entry import text_bytes
from gemlet.documents.retrieval.outline import title
from gemlet.errors import GemletError
from gemlet.formats.fingerprint import fingerprint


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
    budget: int | None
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
        """`older` is the file's record from an earlier release, and is kept if it still holds."""
        if older and (fields := self._still_holding(older, document, on_progress)):
            record, unread = record_of(older | {"fields": fields}), document.unread
            fields = {
                one.name: with_doubts(record.fields[one.name], one, bool(unread)) for one in field_specs(self.schema)
            }
            record = Record(
                record.file,
                fields,
                replace(record.coverage, unread=unread),
                document.warnings,
                self.model.name,
                title=title(document.passages),
            )
            return ExtractedRow(row_of(record, passages=True), document.private)
        reading: dict[str, Any] = {"budget": self.budget, "whole": self.whole, "max_tokens": self.max_tokens}
        record = extract(self.model, self.schema, self._corpus(document), on_progress=on_progress, **reading)
        return ExtractedRow(row_of(record, passages=True), document.private)

    def _corpus(self, document: Document) -> Corpus:
        """A file that may have to be searched goes through the index, which keeps its vectors for the next batch."""
        corpus = partial(Corpus, embedder=self.embedder, threads=self.threads, encoding=self.encoding)
        if self.model.uses_disk and document.path and not document.private and not self.whole:
            with suppress(GemletError):  # a worker's node need not have the file
                if (
                    text_bytes(document.passages) > (self.budget or BUDGET)
                    and (kept := corpus(document.file)).document(0) == document
                ):
                    return kept
        return corpus(document)

    def _still_holding(self, row: Row, document: Document, on_progress: OnProgress | None) -> Row | None:
        """Its fields with their scores, if the text is as long as it was and each quote is evidence at its place."""
        corpus = Corpus(document, embedder=self.embedder, threads=self.threads)
        sources, fields = Sources(self.model, corpus, self.budget, self.whole), {}
        now, then = sources.coverage([]), row["coverage"]
        specs = {spec.name: spec for spec in field_specs(self.schema)}
        if (now.total_passages, now.total_tokens) != (then.get("total_passages"), then.get("total_tokens")):
            return None
        for name, field in row["fields"].items():
            quote, support = field["quote"] or "", 0.0
            if name not in specs or specs[name].item:  # a list had no quote for each item
                return None
            inquiry = Inquiry(sources, as_question(specs[name].about), "", on_progress)
            for excerpt in sources.excerpts if quote.strip() else ():
                at = (found := locate(quote, [segment_of(excerpt)], quote)) and found.citation
                if at and (at.quote, at.page, at.location) == (quote, field["page"], field["location"]):
                    support = max([support, *map(inquiry.support, inquiry.quoted(at, [excerpt]))])
            if field["value"] is not None and (support < LEAST_SUPPORT or field["check"]):
                return None
            fields[name] = field | {"support": support}
        return fields

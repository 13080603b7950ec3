"""The routes that go through whole documents, for findings or for records, and that make a sheet of either."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from gemlet.documents.document import Document
from gemlet.documents.qa import results
from gemlet.documents.qa.checklists import Check, one_check, parse_checklist, shipped
from gemlet.documents.qa.extraction import extract
from gemlet.documents.qa.fields import field_specs
from gemlet.documents.qa.record_rows import row_of
from gemlet.server.errors import ApiError, Json
from gemlet.server.protocols.payloads import Payload
from gemlet.server.questions import DocumentsRequest, Work
from gemlet.server.service import CurrentService

router = APIRouter()

MOST_SHEET_VALUES = 50_000  # findings, or records times fields, with their items and conflicts
_XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


class ScanRequest(DocumentsRequest):
    what: str | None = None
    checklist: str | None = None
    checks: str | None = None
    filename: str = Field("checks", max_length=255)  # its suffix gives the format of `checks`


class ExtractRequest(DocumentsRequest):
    schema_: Json = Field(alias="schema")
    together: bool = False  # one record of all the documents, as of a contract and its amendments


class Quote(Payload):
    file: str | None = None
    page: int | None = None
    location: str | None = None
    quote: str | None = None


class SheetFinding(Quote):
    check: str
    score: float


class SheetValue(Quote):
    value: Any = None
    support: float | None = None


class SheetField(SheetValue):
    corrected: bool = False
    doubts: list[str] = Field([])
    items: list[SheetValue] = Field([])
    conflicts: list[SheetValue] = Field([])


class SheetRecord(Payload):
    file: str
    files: list[str] = Field([])
    fields: dict[str, SheetField]
    warnings: list[str] = Field([])


class SheetRequest(Payload):
    records: list[SheetRecord] | None = None
    schema_: Json | None = Field(None, alias="schema")
    findings: list[SheetFinding] | None = None
    unmet: list[str] = Field([])
    checks: dict[str, str] = Field({})
    notes: list[str] = Field([])


@router.post("/documents/scan")
async def scan(body: ScanRequest, request: Request, service: CurrentService) -> Response:
    checks = await asyncio.to_thread(_checks, body)

    def run(work: Work) -> None:
        with work.reader() as reader, closing(reader.scan_stream(checks, on_progress=work.progress)) as items:
            for item in items:
                if isinstance(item, results.Finding):
                    citation = results.citation_json(item.citation)
                    work.emit({"finding": results.finding_json(item) | {"citation": citation}})
                else:
                    about = {"unmet": item.unmet, "coverage": asdict(item.coverage), "model": work.model_name}
                    work.emit({"scan": about | {"checks": {check.name: check.description for check in checks}}})

    return Work(body, request, service, run)


def _checks(body: ScanRequest) -> list[Check]:
    match body.what, body.checklist, body.checks:
        case str(what), None, None:
            return one_check(what)
        case None, str(name), None:
            return shipped(name)
        case None, None, str(text):
            return parse_checklist(text, body.filename)
    raise ApiError(400, "Give exactly one of what, checklist and checks.", param="what")


@router.post("/documents/extract")
async def records(body: ExtractRequest, request: Request, service: CurrentService) -> Response:
    await asyncio.to_thread(field_specs, body.schema_)  # a bad schema is refused before any work

    def run(work: Work) -> None:
        corpus = work.corpus
        at, total = 0, len(corpus.summaries)

        def documents() -> Iterator[Document]:
            nonlocal at
            for at, summary in enumerate(corpus.summaries):
                work.progress("extract", at, total)
                if summary.passages:
                    yield corpus.document(at)
                else:  # a library's file that could not be read
                    work.emit({"unread": summary.unread or summary.warnings})

        def report(stage: str, done: int, among: int | None) -> None:
            work.progress(*((stage, done, among) if total == 1 else ("extract", at, total)))

        with work.model() as model:
            for source in [documents()] if body.together else documents():
                record = extract(model, body.schema_, source, embedder=corpus.embedder or "none", on_progress=report)
                work.emit({"record": _with_citations(record) | {"model": work.model_name}})

    return Work(body, request, service, run)


def _with_citations(record: results.Record) -> Json:
    """Its row, in which each quote also has the passage and the boxes that show it in its source."""
    row = row_of(record)
    for name, field in record.fields.items():
        entry = row["fields"][name]
        entries, values = [entry, *entry["items"], *entry["conflicts"]], [field, *field.items, *field.conflicts]
        for one, value in zip(entries, values, strict=True):
            one["citation"] = value.citation and results.citation_json(value.citation)
    return row


@router.post("/documents/sheet")
async def sheet(body: SheetRequest, service: CurrentService) -> Response:
    with service.admit():
        data = await asyncio.to_thread(_sheet, body)
    return Response(data, headers={"Cache-Control": "no-store"}, media_type=_XLSX)


def _sheet(body: SheetRequest) -> bytes:
    from gemlet.documents.review import sheets  # openpyxl is slow to import

    def check_size(values: int) -> None:
        if values + len(body.unmet) + len(body.notes) > MOST_SHEET_VALUES:
            raise ApiError(413, f"A sheet can hold {MOST_SHEET_VALUES:,} values; ask for these in parts.")

    if body.findings is not None and body.records is None:
        check_size(len(body.findings) + len(body.checks))
        checks = [Check(*pair) for pair in body.checks.items()]
        return sheets.findings_sheet([one.model_dump() for one in body.findings], body.unmet, checks, body.notes)
    if body.records is None or body.findings is not None or body.schema_ is None:
        raise ApiError(400, "Give either findings, or records and their schema.", param="records")
    columns = len(field_specs(body.schema_))
    listed = sum(len(one.items) + len(one.conflicts) for record in body.records for one in record.fields.values())
    check_size(listed + columns + sum(max(columns, len(record.fields)) for record in body.records))
    return sheets.records_sheet([one.model_dump() for one in body.records], body.schema_, body.notes)

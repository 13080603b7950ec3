"""Saving results for a reviewer, as a workbook or a report."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gemlet.documents.qa.checklists import Check
from gemlet.documents.qa.fields import Schema
from gemlet.documents.qa.record_rows import row_of
from gemlet.documents.qa.results import Record, Reference, Scan, finding_json, reference_json
from gemlet.documents.review import report
from gemlet.errors import GemletError
from gemlet.storage import atomic_writer

SUFFIXES = (".xlsx", ".html", ".htm")

Results = Scan | Mapping[str, Scan] | Record | Iterable[Record] | Iterable[Reference]


def save_review(
    path: str | os.PathLike[str],
    results: Results,
    *,
    schema: Schema | None = None,
    checks: Sequence[Check] = (),
    notes: Sequence[str] = (),
) -> None:
    """The suffix of `path` chooses the form. Scans may be by file, and `notes` say what gave no result."""
    if (path := Path(path)).suffix.lower() not in SUFFIXES:
        raise GemletError(f"{path} must be named .xlsx or .html.")
    check_uncorrected(path)
    as_workbook = path.suffix.lower() == ".xlsx"
    if as_workbook:
        from gemlet.documents.review import sheets  # openpyxl is slow to import
    contents: str | bytes
    if isinstance(results, Scan | Mapping):
        scans = {"": results} if isinstance(results, Scan) else results
        rows = [finding_json(finding) for scan in scans.values() for finding in scan.findings]
        unmet = {file: scan.unmet for file, scan in scans.items()}
        unread = [*notes, *(note for scan in scans.values() for note in scan.coverage.unread)]
        contents = (
            sheets.findings_sheet(rows, unmet, checks, unread) if as_workbook else report.scan_report(scans, notes)
        )
    else:
        listed = [results] if isinstance(results, Record) else list(results)
        records = [one for one in listed if isinstance(one, Record)]
        references = [one for one in listed if isinstance(one, Reference)]
        if len(listed) not in (len(records), len(references)):
            raise GemletError("The results must be a Scan, Records or References.")
        if records and as_workbook and not schema:
            raise GemletError("A workbook of records needs their schema.")
        if not as_workbook:
            contents = (
                report.records_report(records, notes)
                if records or schema
                else report.verification_report(references, notes)
            )
        elif schema:
            contents = sheets.records_sheet(list(map(row_of, records)), schema, notes)
        else:
            contents = sheets.references_sheet(list(map(reference_json, references)), notes)
    with atomic_writer(path.resolve()) as file:
        file.write(contents.encode(errors="replace") if isinstance(contents, str) else contents)


def check_uncorrected(path: Path) -> None:
    """A person's corrections cannot be made again by running a command."""
    if path.suffix.lower() != ".xlsx" or not path.exists():
        return
    from gemlet.documents.review.corrections import read_sheet

    is_corrected = False
    with suppress(GemletError):
        is_corrected = read_sheet(path).is_corrected
    if is_corrected:
        raise GemletError(f"{path} has been corrected, so it will not be overwritten; choose another name.")

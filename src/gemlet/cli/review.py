"""What `scan`, `verify` and `extract` share: the files to read, and the form of the output."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from gemlet.cli.terminal import check_output, json_text, open_output
from gemlet.documents.loader import find_files
from gemlet.documents.review.output import SUFFIXES, check_uncorrected
from gemlet.errors import GemletError
from gemlet.plaintext import csv_line

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Instead of stdout: .xlsx or .html to review, .csv or .jsonl."),
]

_FORMS = dict.fromkeys(SUFFIXES, "review") | {".csv": "csv"}
_UNWRITTEN = (".xls", ".xlsm", ".ods", ".docx", ".pdf")


def form_of(output: Path | None, inputs: Iterable[Path]) -> str:
    """One of review, csv and jsonl. It also checks that `output` can be written, and that nothing is lost by it."""
    if output is None:
        return "jsonl"
    check_output(output, list(inputs), workbook=True)
    if output.suffix.lower() in _UNWRITTEN:
        raise GemletError(f"gemlet writes no {output.suffix} files; name the output .xlsx, .html, .csv or .jsonl.")
    check_uncorrected(output)
    return _FORMS.get(output.suffix.lower(), "jsonl")


def files_in(paths: list[str], *others: Path | None) -> list[Path]:
    """Without the `others`, such as an earlier run's output, which may lie in one of the folders."""
    unwanted = {other.resolve() for other in others if other}
    if not (files := [file for file in find_files(paths) if file.resolve() not in unwanted]):
        raise GemletError("There is no document to read.")
    return files


def write_rows(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], output: Path, form: str) -> None:
    with open_output(output, form == "csv") as write:
        if form == "csv":
            write(csv_line(columns))
        for row in rows:
            write(csv_line([row[key] for key in columns]) if form == "csv" else json_text(row) + "\n")

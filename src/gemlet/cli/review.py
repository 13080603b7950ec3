"""What `scan`, `verify` and `extract` share: choosing the form of the output, and saving it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli.terminal import check_output
from gemlet.documents.loader import find_files
from gemlet.errors import GemletError
from gemlet.storage import atomic_writer

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Instead of stdout: .xlsx or .html to review, .csv or .jsonl."),
]

_FORMS = {".xlsx": "xlsx", ".html": "html", ".htm": "html", ".csv": "csv"}
_UNWRITTEN = (".xls", ".xlsm", ".ods", ".docx", ".pdf")


def form_of(output: Path | None, inputs: Iterable[Path]) -> str:
    """One of xlsx, html, csv and jsonl. It also checks that `output` can be written, and that nothing is lost by it."""
    if output is None:
        return "jsonl"
    check_output(output, list(inputs), workbook=True)
    if output.suffix.lower() in _UNWRITTEN:
        raise GemletError(f"gemlet writes no {output.suffix} files; name the output .xlsx, .html, .csv or .jsonl.")
    if (form := _FORMS.get(output.suffix.lower(), "jsonl")) == "xlsx" and output.exists() and _is_corrected(output):
        raise GemletError(f"{output} has been corrected, so it will not be overwritten; choose another name.")
    return form


def files_in(paths: list[str], *others: Path | None) -> list[Path]:
    """Without the `others`, such as an earlier run's output, which may lie in one of the folders."""
    unwanted = {other.resolve() for other in others if other}
    if not (files := [file for file in find_files(paths) if file.resolve() not in unwanted]):
        raise GemletError("There is no document to read.")
    return files


def save(output: Path, contents: str | bytes) -> None:
    with atomic_writer(output.resolve()) as file:
        file.write(contents.encode(errors="replace") if isinstance(contents, str) else contents)


def _is_corrected(workbook: Path) -> bool:
    from gemlet.documents.review.corrections import read_sheet

    with suppress(GemletError):
        return read_sheet(workbook).is_corrected
    return False

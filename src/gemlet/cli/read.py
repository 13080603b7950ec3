"""`gemlet read`: the text of documents, as searches and questions see it."""

from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli.options import JsonOption, PasswordOption
from gemlet.cli.terminal import json_text, notice, printable
from gemlet.documents.document import Document
from gemlet.documents.files import find_files
from gemlet.documents.reading import read
from gemlet.errors import GemletError


def command(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders.")],
    password: PasswordOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the text of PDF, DOCX, XLSX, HTML, Markdown, CSV and text files, with the place of each passage."""
    files, failed = find_files(paths), 0
    pages: list[dict[str, object]] = []
    warnings: list[str] = []
    for file in files:
        try:
            document = read(file, password)
        except GemletError as error:
            if len(files) == 1:
                raise
            document, failed = Document(str(file), [], [str(error)]), failed + 1
        for warning in document.warnings:
            notice(f"Warning: {warning}")
        warnings += document.warnings
        label = f"{document.file}, " * (files != [Path(paths[0])])
        for (page, location), group in groupby(document.passages, lambda passage: (passage.page, passage.location)):
            text = "\n".join(passage.text for passage in group)
            if as_json:
                pages.append({"file": document.file, "page": page, "location": location, "text": text})
            else:
                print(printable(f"[{label}{location}]\n{text}\n"))
    if as_json:
        print(json_text({"pages": pages, "warnings": warnings}))
    if failed:
        raise GemletError(f"{failed} of {len(files)} files could not be read.")

"""`gemlet read`: the text of documents, as searches and questions see it."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli.options import EncodingOption, JsonOption, PasswordOption
from gemlet.cli.terminal import describe, json_text, notice, printable
from gemlet.documents.document import Box, Document, Passage
from gemlet.documents.loader import find_files, label, load, read_bytes
from gemlet.documents.parse_pool import each_file
from gemlet.documents.readers.lines import moved
from gemlet.errors import GemletError


def command(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders.")],
    password: PasswordOption = None,
    encoding: EncodingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the text of documents, with the place of each passage.

    It reads PDF, Word, Excel, PowerPoint, OpenDocument, RTF, EPUB, HTML, email (EML), Markdown, CSV and text files, and
    with the ocr extra scans and pictures.
    """
    files, failed = find_files(paths), 0
    pages: list[dict[str, object]] = []
    warnings: list[str] = []
    unread: list[str] = []
    with each_file(files, lambda file, run: run(read_bytes, load(file), str(file), password, encoding)) as documents:
        for file, document in zip(files, documents, strict=True):
            if isinstance(document, Exception):
                if len(files) == 1:
                    raise document
                document, failed = failure(file, document), failed + 1
            for warning in document.warnings:
                notice(f"Warning: {warning}")
            warnings += document.warnings
            unread += document.unread
            name = "" if files == [Path(paths[0])] else f"{document.file}, "
            for entry in _entries(document):
                if as_json:
                    place = {"file": document.file, "page": entry.page, "location": entry.location}
                    boxes = {"boxes": [box._asdict() for box in entry.boxes]} if entry.boxes else {}
                    pages.append({**place, "text": entry.text, **boxes})
                else:
                    print(printable(f"[{name}{entry.location}]\n{entry.text}\n"))
    if as_json:
        print(json_text({"pages": pages, "warnings": warnings} | ({"unread": unread} if unread else {})))
    if failed:
        raise GemletError(f"{failed} of {len(files)} files could not be read.")


def failure(file: Path, error: Exception) -> Document:
    """Stands for a file of which nothing could be read."""
    return Document(label(file), [], [describe(error)], [describe(error)])


def _entries(document: Document) -> Iterator[Passage]:
    """Passages that follow each other at one place are joined, and a table's header then stands once."""
    for (page, location), group in groupby(document.passages, lambda passage: (passage.page, passage.location)):
        texts, size, before = [], 0, ""
        boxes: list[Box] = []
        for passage in group:
            redundant, before = passage.redundant_after(before), passage.text
            texts.append(passage.text[redundant:])
            boxes += moved(passage.boxes, redundant, len(passage.text), size)
            size += len(texts[-1]) + 1
        yield Passage("\n".join(texts), page, location, 0, tuple(boxes))

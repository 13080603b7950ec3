"""Text, Markdown and CSV."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import starmap

from gemlet.documents.document import Passage
from gemlet.documents.readers.passages import Line, cut, span, under_headings, with_clauses
from gemlet.documents.readers.tables import Table, table_lines
from gemlet.plaintext import table_rows


def read_text(text: str) -> list[Passage]:
    return with_clauses(list(starmap(Line, enumerate(text.split("\n"), 1))), "line")


def read_markdown(text: str) -> list[Passage]:
    """The source as it is written, so that a quote can be found in the file."""
    return under_headings(_headed(text.split("\n")), "line")


def _headed(lines: list[str]) -> Iterator[tuple[str, str]]:
    fence = ""
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        heading = ""
        if fence:
            fence = "" if line.strip().startswith(fence) else fence
        elif opening := re.match(r" {0,3}(`{3,}(?!.*`)|~{3,})", line):
            fence = opening[1]
        elif marks := re.match(r" {0,3}#{1,6}\s", line):
            heading = line[marks.end() :].strip("# \t")
        elif not before.strip() and re.fullmatch(r"=+|-{2,}", after.strip()):
            heading = line.strip()
        yield line, heading


def read_table(text: str, notes: list[str]) -> list[Passage]:
    try:
        rows = [cells for _, cells in table_rows(text)]
    except (csv.Error, ValueError) as error:
        notes.append(f"it was read as plain text, as it is not regular CSV ({error})")
        return read_text(text)
    return cut(table_lines(Table(rows), range(1, len(rows) + 1)), partial(span, "row"))

"""Text, Markdown and CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice

from gemlet.documents.document import Passage
from gemlet.documents.readers.passages import cut, row_text, span, under_headings


def read_text(text: str) -> list[Passage]:
    return cut(enumerate(text.split("\n"), 1), partial(span, "line"))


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
    if stated := re.match(r'"?sep=(.)"?\n', text):  # Excel's hint
        text = text[stated.end() :]
    separator = stated[1] if stated else max("\t;,|", key=partial(_regularity, text[: 1 << 16]))
    try:
        # Strictly, since an unclosed quote would otherwise make one cell of all the rows after it.
        rows = [row_text(row) for row in _rows(text, separator, strict=True)]
    except (csv.Error, ValueError) as error:
        notes.append(f"it was read as plain text, as it is not regular CSV ({error})")
        return read_text(text)
    return cut(enumerate(rows, 1), partial(span, "row"))


def _rows(text: str, separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _regularity(sample: str, separator: str) -> int:
    """How many rows agree on a number of cells above one. Titles and empty rows do not disturb it."""
    widths = Counter(len(row) for row in islice(_rows(sample, separator), 200) if len(row) > 1)
    return max(widths.values(), default=0)

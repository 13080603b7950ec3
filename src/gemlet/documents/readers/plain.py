"""Plain text and CSV."""

import csv
from functools import partial
from itertools import starmap

from gemlet.documents.document import Passage
from gemlet.documents.readers.lines import Line
from gemlet.documents.readers.passages import cut, span, with_clauses
from gemlet.documents.readers.tables import Table, table_lines
from gemlet.plaintext import table_rows


def read_text(text: str) -> list[Passage]:
    return with_clauses(list(starmap(Line, enumerate(text.split("\n"), 1))), "line")


def read_table(text: str, notes: list[str]) -> list[Passage]:
    try:
        rows = [cells for _, cells in table_rows(text)]
    except (csv.Error, ValueError) as error:
        notes.append(f"it was read as plain text, as it is not regular CSV ({error})")
        return read_text(text)
    return cut(table_lines(Table(rows), range(1, len(rows) + 1)), partial(span, "row"))

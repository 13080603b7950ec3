"""Splits a table whose header is too long to repeat into bands of columns, as a printer splits a wide sheet."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, pairwise, zip_longest

from gemlet.documents.readers.lines import Line, clipped, moved

MOST_LEAD_BYTES = 3200
_HEADING_BYTES = 300  # of each cell of a header that is too long to repeat whole
_BAND_COLUMNS = 400
_BLOCK_ROWS = 24  # that go through all the bands before the next rows do


def in_bands(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Runs of lines that no passage may cross. No lead in them is over the limit, and no row has very many cells."""
    run: list[Line] = []
    for (lead, separator), grouped in groupby(lines, lambda line: (line.lead, line.separator)):
        group = list(grouped)
        short = clipped(lead, MOST_LEAD_BYTES)
        if not separator:
            run += group if short == lead else [line._replace(lead=short) for line in group]
        elif short == lead and all(line.text.count(separator) < _BAND_COLUMNS for line in group):
            run += group
        else:
            yield run
            yield from _banded(group, lead, separator)
            run = []
    yield run


def _cells(text: str, separator: str) -> list[str]:
    return re.split(r"(?<!\\)\|", text) if separator == "|" else text.split(separator)


def _banded(rows: list[Line], lead: str, separator: str) -> Iterator[list[Line]]:
    parts = lead.split("\n")
    caption = [clipped(part, _HEADING_BYTES) for part in parts if part and separator not in part][:3]
    header = [
        [clipped(cell, _HEADING_BYTES) for cell in _cells(part, separator)] for part in parts if separator in part
    ][:3]
    sizes = [len("".join(column).encode(errors="replace")) + 3 for column in zip_longest(*header, fillvalue="")]
    width = max(line.text.count(separator) for line in rows) + 1
    edges, size = [0], 0
    for column in range(width):
        more = sizes[column] if column < len(sizes) else 0
        if column - edges[-1] == _BAND_COLUMNS or size + more > MOST_LEAD_BYTES // 2:
            edges.append(column)
            size = 0
        size += more
    bands = list(pairwise([*edges, width]))

    def band_text(cells: list[str], left: int, right: int) -> str:
        """Later bands repeat the first column, which names the row."""
        return separator.join(([clipped(cells[0], 80)] if left else []) + cells[left:right]).rstrip()

    leads = []
    for left, right in bands:
        headings = [band_text(cells, left, right) for cells in header]
        where = [f"(column 1, then from column {left + 1})"] if left else []
        leads.append("\n".join(filter(None, [*caption, *where, *headings])))
    remaining = iter(rows)
    while block := list(islice(remaining, _BLOCK_ROWS)):
        runs: dict[int, list[Line]] = {}
        for line in block:
            cells, at = _cells(line.text, separator), 0
            for band, (left, right) in enumerate(bands):
                if left >= len(cells):
                    break
                own, text = separator.join(cells[left:right]), band_text(cells, left, right)
                if kept := len(own.rstrip()):
                    boxes = tuple(moved(line.boxes, at, at + kept, len(text) - kept))
                    runs.setdefault(band, []).append(Line(line.number, text, leads[band], boxes, separator))
                at += len(own) + 1
        yield from (runs[band] for band in sorted(runs))

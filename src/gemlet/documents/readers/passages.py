"""Cuts lines into passages, at the most natural break that keeps each small."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, groupby, islice, pairwise, zip_longest

from gemlet.documents.document import Passage
from gemlet.documents.readers.clauses import Clauses
from gemlet.documents.readers.lines import STRUCK, Line, clipped, moved
from gemlet.documents.readers.tables import Block, Table, with_nested

# In UTF-8 bytes, which make about as many tokens in Chinese as in English.
PASSAGE_BYTES = 1600
_BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n", r"[.。]\n", r"\n", r"\t", r"[.!?] |[。！？；]", r" ")]
_VISIBLE = re.compile(r"\S")
_EMPTY_CELLS = re.compile(r"\t{1,64}")  # at the start of a passage; without them, its first row would slip left

Locate = Callable[[int, int], str]

MOST_LEAD_BYTES = 3200
_HEADING_BYTES = 300  # of each cell of a header that is too long to repeat whole
_BAND_COLUMNS = 400
_BLOCK_ROWS = 24  # rows that are given in every band before the next rows begin


def cut(lines: Iterable[Line | tuple[int, str]], locate: Locate, page: int | None = None) -> list[Passage]:
    """`locate` names the place from the first and last line numbers. Only white space is lost."""
    runs = _in_bands(line if isinstance(line, Line) else Line(*line) for line in lines)
    return [passage for run in runs for passage in _Cutter(run).passages(locate, page)]


def span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"


def with_clauses(lines: list[Line], noun: str, title: str = "") -> list[Passage]:
    """Locations give the `title`, the clauses that it does not name, and with a `noun` the numbers of the lines."""
    clauses = Clauses((line.number, line.text) for line in lines if not line.separator)

    def locate(first: int, last: int) -> str:
        named = clauses.between(first, last)
        parts = title, "" if title.startswith(named) else named, noun and span(noun, first, last)
        return ", ".join(filter(None, parts))

    return cut(lines, locate)


def under_headings(items: Iterable[Block], noun: str = "") -> list[Passage]:
    """Passages whose locations name their headings. With a `noun`, they also count lines."""
    return in_sections(numbered(items), noun)


def in_sections(lines: Iterable[tuple[Line, str]], noun: str) -> list[Passage]:
    """Like `under_headings`, for lines that have their numbers."""
    sections: list[tuple[str, list[Line]]] = [("", [])]
    has_body = False
    for line, heading in lines:
        if heading:  # one with nothing under it stays with the next
            title = " ".join(heading.split())
            sections.append((title[:79] + "…" if len(title) > 80 else title, [] if has_body else sections.pop()[1]))
        has_body = not heading and (has_body or bool(line.text.strip()))
        sections[-1][1].append(line)
    return [passage for title, section in sections for passage in with_clauses(section, noun, title)]


def numbered(items: Iterable[Block], before: str = "") -> Iterator[tuple[Line, str]]:
    """Each line or row that has text, with its heading. `before` is the line above the first."""
    number = 0
    for item in items:
        if isinstance(item, Table):
            for line in with_nested(item, before):
                if line.text:
                    number += 1
                    yield line._replace(number=number), ""
            before = ""
        else:
            number += 1
            yield Line(number, item[0]), item[1]
            before = item[0] if item[0].strip() else before


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


class _Cutter:
    """Places are those of characters in the text of all the lines."""

    def __init__(self, lines: list[Line]) -> None:
        self._lines = lines
        self._text = "\n".join(line.text for line in lines).encode(errors="replace").decode()
        self._starts = list(accumulate((len(line.text) + 1 for line in lines), initial=0))
        # Where marks open and close in turn, so that a place with an odd index lies inside one.
        self._marks = [at for found in STRUCK.finditer(self._text) for at in (found.start() + 1, found.end())]
        self._passed = self._counted = 0  # separators in so many characters of the row that is being cut
        self._first_rows: dict[int, int] = {}  # a line of a caption or header -> the row that it must stay with
        for index, line in enumerate(lines):
            if line.lead and index and not lines[index - 1].lead:
                parts = {"", *line.lead.split("\n")}
                for above in reversed(range(max(index - len(parts) - 3, 0), index)):
                    if lines[above].lead or not (lines[above].separator or lines[above].text in parts):
                        break
                    self._first_rows[above] = index

    def passages(self, locate: Locate, page: int | None) -> Iterator[Passage]:
        end = 0
        while visible := _VISIBLE.search(self._text, end):
            start = visible.start()
            first = self._line_at(start)
            line = self._lines[first]
            lead = f"{line.lead}\n" if line.lead else ""
            opening = lead + self._opening(first, end, start)
            end = self._end(first, start, _size(opening))
            stop = start + len(self._text[start:end].rstrip())
            last = self._line_at(stop - 1)
            boxes = []
            for index in range(first, last + 1):
                at = self._starts[index]
                boxes += moved(self._lines[index].boxes, start - at, stop - at, len(opening))
            text = opening + self._text[start:stop] + self._mark(stop)
            yield Passage(text, page, locate(line.number, self._lines[last].number), len(lead), tuple(boxes))

    def _line_at(self, place: int) -> int:
        return bisect_right(self._starts, place) - 1

    def _mark(self, place: int) -> str:
        """Struck text that is cut in two is closed, and opened again."""
        return "~~" if bisect_right(self._marks, place) % 2 else ""

    def _opening(self, index: int, cut_at: int, start: int) -> str:
        """What keeps the text from `start` in its column. The rest of a cut row also names the row again."""
        line, column = self._lines[index], start - self._starts[index]
        if not line.separator:
            indent = self._text[cut_at:start].rpartition("\n")[2]
            return (indent if _EMPTY_CELLS.fullmatch(indent) else "") + self._mark(start)
        separator = line.separator
        # Counted from the last cut, so that a row of many passages is gone through once.
        if cut_at <= self._starts[index]:
            self._passed, self._counted = 0, 0
        self._passed += line.text.count(separator, self._counted, column)
        self._passed -= line.text.count("\\|", self._counted, column) if separator == "|" else 0
        self._counted = column
        head = line.text[: min(column, 80)]
        label = head[: head.rfind(separator, 0, head.find(separator, head.startswith("|")) + 1) + 1]
        return label + separator * (self._passed - label.count(separator)) + self._mark(start)

    def _end(self, first: int, start: int, used: int) -> int:
        """Where the passage that starts at `start`, after `used` bytes of opening, should stop."""
        if first in self._first_rows:
            row = self._first_rows[first]
            if (header := _size(self._text[start : self._starts[row]])) <= _size(self._lines[row].lead) + 64:
                first, start, used = row, self._starts[row], header
        room = max(PASSAGE_BYTES - used, PASSAGE_BYTES // 2)
        end = start + len(self._text[start : start + room].encode()[:room].decode(errors="ignore"))
        if not _VISIBLE.search(self._text, end):
            return len(self._text)
        last = self._line_at(end)
        line = self._lines[last]
        if line.separator and last > first:
            end = self._starts[last]
        elif line.separator and len(line.text) <= PASSAGE_BYTES and _size(line.text) <= PASSAGE_BYTES:
            return self._starts[last + 1]
        for pattern in _BREAKS:
            if breaks := list(pattern.finditer(self._text, start + (end - start) // 4, end)):
                end = breaks[-1].end()
                break
        else:
            # A mark stays whole, and with its text.
            near = bisect_right(self._marks, end - 2)
            if near < len(self._marks) and self._marks[near] <= end + 2:
                end = max(self._marks[near] - 3, start + 1)
        index = self._line_at(end)
        while end == self._starts[index] and index - 1 in self._first_rows and index - 1 > first:
            index -= 1
            end = self._starts[index]
        return end


def _in_bands(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Runs of lines that no passage may cross.

    A table with very many columns, or with a header too long to repeat, is split into bands of columns, as a printer
    splits a wide sheet.
    """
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

"""The rows of a passage's tables, each with the headings over its cells and the unit that its figures are in."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from gemlet.documents.readers.office.sheets import cell_name
from gemlet.documents.sentences import ROW, cells, headings_of

YEAR = re.compile(r"(?<![\d,.$€£¥])(?:19|20)\d\d(?![\d%]|[,.]\d)")
_HEADER_ROWS = 4
_FIGURE = re.compile(
    r"""(?:[A-Z]{0,3}[$€£¥]|RMB|USD|EUR|CNY)? \s* (?P<sign>\(|[-−–])? \s* [$€£¥]? \s*
        (?P<digits>\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?) \s* %? \)?
        \s* (?:%|(?P<suffix>[a-z]{1,3}|[万亿]?元|[天人件个吨]))?""",
    re.VERBOSE,
)
_UNITS = {
    r"(?:\bin\s|[($€£¥]\s?)(?:\S{1,3}\s)?thousands?\b|['’$€£¥]000s?\b|\(000s?\)": "thousand",
    r"(?:\bin\s|[($€£¥]\s?)(?:\S{1,3}\s)?millions?\b|[$€£¥]'?m\b": "million",
    r"(?:\bin\s|[($€£¥]\s?)(?:\S{1,3}\s)?billions?\b|[$€£¥]bn\b": "billion",
    r"(?<![\d十百千万])千元": "千元",
    r"(?<![\d十百千])百万元?": "百万元",
    r"(?<![\d十百千])万元": "万元",
    r"(?<![\d十百千万])亿元": "亿元",
}
MULTIPLES = dict(zip(_UNITS.values(), (10**3, 10**6, 10**9, 10**3, 10**6, 10**4, 10**8), strict=True))
_NO_MONEY = re.compile(r"per share|\bEPS\b|每股|(?:employees|headcount|^\W*staff|人数)\W*$", re.IGNORECASE)
_RANGE = re.compile(r", ([A-Z]{1,3})(\d+):([A-Z]{1,3})(\d+)")


class Row(NamedTuple):
    cells: list[str]
    headings: list[str]  # one for each cell
    section: str  # the nearest label above it that has no values
    caption: str  # the text above its table
    start: int  # in the passage
    end: int
    table: int  # counts the tables of the passage. The first is 0, also when it goes on from the passage before

    @property
    def label(self) -> str:
        return self.cells[0]

    def spelled_out(self) -> str:
        pairs = (f"{heading}: {cell}" if heading else cell for heading, cell in zip(self.headings, self.cells) if cell)  # noqa: B905
        return f"{self.section.rstrip(':：')}: " * bool(self.section) + "; ".join(pairs)

    def unit(self, column: int) -> str:
        """The cell's own, such as "%" or "kg", or else a key of `MULTIPLES`, or empty. The nearest mention wins."""
        if "%" in self.cells[column]:
            return "%"
        if suffix := _suffix_of(self.cells[column]):
            return suffix
        if _NO_MONEY.search(f"{self.section} {self.label}"):
            return ""
        for text in (self.label, self.headings[column], self.section, " ".join(self.headings), self.caption):
            text = unicodedata.normalize("NFKC", text)
            if units := {unit for pattern, unit in _UNITS.items() if re.search(pattern, text, re.IGNORECASE)}:
                return units.pop() if len(units) == 1 else ""
        return ""

    def multiple(self, column: int) -> int:
        """By which a heading or caption scales the cell."""
        return 1 if _suffix_of(self.cells[column]) else MULTIPLES.get(self.unit(column), 1)


def _suffix_of(cell: str) -> str:
    found = _FIGURE.fullmatch(unicodedata.normalize("NFKC", cell))
    return (found and found["suffix"]) or ""


def value_of(cell: str) -> Decimal | None:
    """Of a cell that is one figure. Brackets make it negative."""
    if not (found := _FIGURE.fullmatch(unicodedata.normalize("NFKC", cell))):
        return None
    return Decimal(("-" if found["sign"] else "") + found["digits"].replace(",", ""))


def rows_of(text: str, repeated: int) -> Iterator[Row]:
    """All but the headers. `repeated` is as in `Passage`."""
    lines, table, caption, start = list(ROW.finditer(text)), 0, "", 0
    while lines:
        count = 1
        while count < len(lines) and _continues(text[lines[count - 1].end() : lines[count].start()]):
            count += 1
        own, lines = lines[:count], lines[count:]
        caption = text[start : own[0].start()].strip() or caption
        grid = [cells(line[0]) for line in own]
        top = sum(line.end() < repeated for line in own) or _header_rows(grid)
        headings = headings_of(grid[:top])
        section = ""
        for at in range(top, count):
            row, between = grid[at], text[own[at - 1].end() : own[at].start()].strip() if at else ""
            section = between or section
            if not any(row[1:]):
                section = row[0] or section
                continue
            above = (headings + [""] * len(row))[: len(row)]
            yield Row(row, above, section, caption[-400:], own[at].start(), own[at].end(), table)
        table, start = table + 1, own[-1].end()


def place_of(row: Row, column: int, text: str, repeated: int, location: str) -> str:
    """A sheet's cell by its name, if the passage fills its range so that counting is safe."""
    lines = text[repeated:].split("\n")
    if found := _RANGE.search(location):
        left, right = (sum(26**at * (ord(one) - 64) for at, one in enumerate(name[::-1])) for name in found.group(1, 3))
        size = int(found[4]) - int(found[2]) + 1, right - left
        if size == (len(lines), max(line.count("\t") for line in lines)) and all(lines):
            return cell_name(int(found[2]) - 1 + text.count("\n", repeated, row.start), left - 1 + column)
    return f"column {column + 1}"


def _continues(gap: str) -> bool:
    """A label with no values can stand between two rows as a line of its own."""
    return "\n\n" not in gap and gap.count("\n") <= 3


def _header_rows(grid: list[list[str]]) -> int:
    def has_figures(row: list[str]) -> bool:
        return any(value_of(cell) is not None and not YEAR.fullmatch(cell) for cell in row[1:])

    if len(grid) == 1 or has_figures(grid[0]):
        return 0
    count = 1
    for row in grid[1 : min(_HEADER_ROWS, len(grid) - 1)]:
        years = (
            any(row[1:]) and all(YEAR.search(cell) for cell in row[1:] if cell) and not any(map(YEAR.search, grid[0]))
        )
        if has_figures(row) or not (years or row[0] in ("", grid[0][0])):
            break
        count += 1
    return count

"""Guesses which rows head a table, where its file does not say, from how they differ from the rows below."""

import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

HEADER_ROWS = 8  # a file that marks more rows as headers is not believed
_TITLE_ROWS = 12  # the most that are skipped above a header; the first and the last two are repeated with it
_SAMPLE_ROWS = 20
_SAMPLE_COLUMNS = 64
_KINDS = {
    "blank": r"[-–—.*/?]*|(?i:n/?a|n\.a\.|null|none|nan|nil)",
    "year": r"(?:19|20)\d\d",
    "date": r"\d{1,4}[-/.年]\d{1,2}[-/.月]\d{1,4}日?(?:[ T].*)?|\d{4}[-/年]\d\d?月?|\d\d?[ -]\w{3,9}[ -]\d{2,4}",
    "share": r"[-−+(]?[\d.,]+ ?%\)?",
    "number": r"[-−+(<>≤≥ ]*(?:[A-Z]{0,3}[$€£¥￥₹₩]|USD|EUR|GBP|CNY)?[-−( ]*\.?\d[\d.,' ]*(?:[eE][-+]?\d+)?[)$€£元 ]*",
}
_KIND = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _KINDS.items()))
_DIGIT = re.compile(r"\d")
_TOTAL = re.compile(r"(?i)\s*(?:(?:grand )?total|summe|gesamt|[合总總小]\s*[计計])")

Row = Sequence[str]


class Head(NamedTuple):
    """Indexes of rows. What it heads goes on until the next head's `start`."""

    titles: list[int]
    rows: list[int]
    start: int
    body: int


def guess_heads(rows: Sequence[Row], spanning: Container[int]) -> list[Head]:
    """Guesses which rows are headers, from how they differ from the rows below.

    Empty rows may separate several tables, or only groups of one. `spanning` are the rows with cells that span columns.
    """
    blocks = list(_blocks(rows))
    heads: list[Head] = []
    titles: list[int] = []
    width = 0  # of the table so far
    for block, following in pairwise([*blocks, []]):
        counts = [_filled(rows[index]) for index in block[: _TITLE_ROWS + _SAMPLE_ROWS]]
        if max(counts) == 1 and len(block) <= _TITLE_ROWS and following:
            titles += block
            continue
        skipped = _titles_in([rows[index] for index in block[: len(counts)]], counts)
        titles, block = titles + block[:skipped], block[skipped:]
        sample = block[:_SAMPLE_ROWS] + (following[:_SAMPLE_ROWS] if len(block) == 1 else [])
        first, *below = (rows[index] for index in sample)
        own_width = max(_width(rows[index]) for index in block[:_SAMPLE_ROWS])
        votes = _votes(first, below)
        if not heads:
            headed = votes > 0 or (votes == 0 and _could_head(first))
        else:
            headed = votes > 0 or (votes == 0 and own_width != width and len(block) > 2 and _could_head(first))
            unsure = votes == 0 and bool(titles) and len(block) > 2  # a new table, or a group under its label
            if not headed and not unsure and (own_width <= width or len(block) == 1):
                titles = []
                continue
        count = int(headed)
        while 0 < count < min(3, len(block) - 1) and _heads_too(rows, sample[count - 1 :], spanning):
            count += 1
        # A sparse row of headings above a full one was skipped with the titles.
        upper = [index for index in titles[-2:] if headed and index in spanning and index >= block[0] - 2]
        start = titles[0] if titles else block[0]
        titles = [index for index in titles if not upper or index < upper[0]]
        upper = list(range(upper[0], block[0])) if upper else []
        heads.append(Head(titles[:1] + titles[1:][-2:], upper + block[:count], start, block[0] + count))
        titles, width = [], own_width
    return heads


def _blocks(rows: Sequence[Row]) -> Iterator[list[int]]:
    for filled, block in groupby(range(len(rows)), lambda index: any(map(str.strip, rows[index]))):
        if filled:
            indexes = list(block)
            starts = [at for at in range(3, len(indexes) - 2) if _starts_table(rows, indexes[at])]
            yield from (indexes[start:end] for start, end in pairwise([0, *starts, len(indexes)]))


def _starts_table(rows: Sequence[Row], index: int) -> bool:
    """Whether a header follows a table with no empty row between: it has words where figures stand below it.

    A row of data may have too, so the row before must be a total, or the table must change its width.
    """
    row = rows[index]
    if len(row) < 2 or any(map(_DIGIT.search, row[1:3])) or not any(map(_DIGIT.search, rows[index + 1])):
        return False
    width, below = _width(row), rows[index + 1 : index + 3]
    after_total = bool(_TOTAL.match("".join(rows[index - 1])))
    if not after_total and _width(rows[index - 1]) == width:
        return False
    words = {cell for cell in row[:width] if _kind(cell) == "text"}
    if len(words) < width or any(_width(other) != width for other in below):
        return False
    if not any(all(is_figure(other[column]) for other in below) for column in range(1, width)):
        return False
    above = rows[max(index - _SAMPLE_ROWS, 0) : index]
    if sum(any(map(is_figure, other[:_SAMPLE_COLUMNS])) for other in above[-4:]) < 3:
        return False
    return after_total or all(_width(other) != width for other in above)


def _filled(row: Row) -> int:
    return sum(1 for cell in row if cell.strip())


def _width(row: Row) -> int:
    return next((column + 1 for column in reversed(range(len(row))) if row[column].strip()), 0)


def _titles_in(rows: list[Row], counts: list[int]) -> int:
    """How many rows at the top are titles or notes: they fill half as many cells as the fullest, or are labels."""
    most = max(counts)
    is_note = [
        count * 2 <= most or row[0].rstrip().endswith((":", "：")) for row, count in zip(rows, counts, strict=True)
    ]
    full = next(index for index, count in enumerate(counts) if count == most or not is_note[index])
    if full > _TITLE_ROWS:
        return 0
    if _votes(rows[full], rows[full + 1 :]) < 0:  # that is data, so a header with gaps may lie above it
        return next((index for index in range(full) if counts[index] > 1 or not rows[index][0].strip()), full)
    return full


def _kind(cell: str) -> str:
    """A name from `_KINDS`, the shape of a code or an address such as "a-9", or "text"."""
    cell = cell.strip()
    if len(cell) > 40:
        return "text"
    if found := _KIND.fullmatch(cell):
        return found.lastgroup or ""
    if "@" in cell or "://" in cell:
        return "address"
    shape = re.sub(r"\d+", "9", re.sub(r"[^\W\d]+", "a", cell))
    return shape if "9" in shape else "text"


def _votes(row: Row, below: Sequence[Row]) -> int:
    """Columns in which `row` differs from the figures below it, less those in which it is like them."""
    if _counts_up(row[1:_SAMPLE_COLUMNS]) and _kind(row[0]) in ("text", "blank"):
        return 1
    # The corner above the rows' labels is often empty.
    votes = int(not row[0].strip() and len(below) > 1 and all(other[0].strip() for other in below[1:]))
    for column, cell in enumerate(row[:_SAMPLE_COLUMNS]):
        if (kind := _kind(cell)) == "blank":
            continue
        cells = [other[column] for other in below if column < len(other)]
        kinds = Counter(other for other in map(_kind, cells) if other != "blank")
        usual = max(kinds, key=kinds.__getitem__, default="text")
        if kind == "text":
            if usual in _KINDS or usual == "address":
                votes += 1
            elif cell in cells[1:]:  # the next row may repeat a heading that is merged down
                votes -= 1
        elif kind in kinds or (kind in ("number", "share") and usual != "share"):
            votes -= 1
        elif usual in _KINDS:
            votes += 1
    return votes


def _counts_up(cells: Row) -> bool:
    """As years, months and weeks do. Three small numbers may do so by chance."""
    if len(cells) < 3 or not all(cell.isdecimal() and len(cell) < 5 for cell in cells):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(cells)}
    return steps in ({1}, {-1}) and (len(cells) > 3 or _kind(cells[0]) == "year")


def is_figure(cell: str) -> bool:
    return _kind(cell) in ("number", "share")


def _could_head(row: Row) -> bool:
    """For a table of words alone. Two columns are often a form, with a label and a value in each row."""
    cells = [cell.strip() for cell in row if cell.strip()]
    if len(cells) < 2 or cells[0].endswith((":", "：")):
        return False
    return len(cells) > 2 or all(len(cell) <= 40 for cell in cells)


def _heads_too(rows: Sequence[Row], sample: list[int], spanning: Container[int]) -> bool:
    """Whether the second of `sample` belongs to the header that the first is in."""
    upper, row, *below = (rows[index] for index in sample)
    votes = _votes(row, below)
    if sample[0] in spanning:
        return votes >= 0 and _filled(row) > 1 and (votes > 0 or not row[0].strip() or row[0] == upper[0])
    grouped = _filled(upper[1:]) < _width(row) - 1 or any(left == right != "" for left, right in pairwise(upper))
    units = all(cell.strip()[:1] in "(（[" for cell in row[1:])
    return votes > 0 and (grouped or units or not row[0].strip() or row[0] == upper[0])

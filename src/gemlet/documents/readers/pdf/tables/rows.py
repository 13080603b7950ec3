"""The rows of a table from its lines, once its columns are known: a line starts a row, or holds cells that wrapped."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf
from statistics import median_low

from gemlet.documents.readers.pdf.geometry import Grid, Piece, centre
from gemlet.documents.readers.pdf.phrases import Phrase, is_figure, phrase_of, unwrapped
from gemlet.documents.readers.pdf.tables.frames import Stroke, between

Span = tuple[float, float]  # left and right

_FOLDED = 10  # the fewest rows of a table that may be set in parts side by side
_UNFINISHED = re.compile(r"(?:\w[-/\x02]|[,，、&]|\b(?:and|or|of|the|for|to|in|with|by|from|on|per))$")
_LEADER = re.compile(r"(?<![ .·…])(?: ?[.·…]){4,}$|(?<![ …]) ?…+$")
_PERIOD = re.compile(r"(?:FY ?|[QH]\d ?)?(?:19|20)\d\d(?:[-–/]\d{2,4})?\W?\w?|[A-Z]{1,2}\d{1,2}|\D+")


@dataclass(slots=True)
class Tier:
    """One line of a table."""

    cells: dict[int, Phrase]  # by the column in which each starts
    ends: dict[int, int]  # the last column of each that spans several
    top: float
    bottom: float
    figures: set[int]  # the columns that hold one

    @property
    def height(self) -> float:
        return max(self.bottom - self.top, 0.01)


def tier_of(placed: Iterable[tuple[int, int, list[Piece]]], top: float, bottom: float) -> Tier:
    """`placed` has a first column, a last column and words, from left to right."""
    words: dict[int, list[Piece]] = {}
    ends = {}
    for first, last, some in placed:
        words.setdefault(first, []).extend(some)
        if last > first:
            ends[first] = last
    cells = {column: phrase_of(some) for column, some in words.items()}
    for cell in cells.values():
        cell.text = without_leader(cell.text)
    return Tier(cells, ends, top, bottom, {column for column, cell in cells.items() if is_figure(cell.text)})


def without_leader(text: str) -> str:
    """The dots that lead the eye to the next cell are not part of this one."""
    return _LEADER.sub("", text) or text if text.endswith((".", "·", "…")) else text


def is_unfinished(text: str) -> bool:
    return bool(_UNFINISHED.search(text, max(len(text) - 5, 0)))


def is_value(text: str) -> bool:
    """Whether it is a figure that would hardly head a column, as a year or a quarter would."""
    return is_figure(text) and not _PERIOD.fullmatch(text)


def texts_of(row: Sequence[Tier], count: int) -> list[str]:
    lines: list[list[str]] = [[] for _ in range(count)]
    for tier in row:
        for column, cell in tier.cells.items():
            lines[column].append(cell.text)
    return list(map(unwrapped, lines))


def words_of(row: Iterable[Tier]) -> list[Piece]:
    return [word for tier in row for cell in tier.cells.values() for word in cell.words]


def unfolded(grid: Grid) -> Grid:
    """A long table that is set in parts side by side, each with the same header, as the one list that it is."""
    table, count = grid.table, len(grid.columns)
    head = table.header_rows or 0
    header, body = table.rows[:head], table.rows[head:]
    if not head or len(body) < _FOLDED or not all(header[-1]):
        return grid
    widths = (width for width in range(2, count // 2 + 1) if not count % width)
    width = next((width for width in widths if all(row == row[:width] * (count // width) for row in header)), 0)
    starts = range(0, count, width) if width else range(0)
    keys = [row[start] for start in starts for row in body]
    listed = [key for key in keys if key]
    # Parts of one list have different keys, and each is full before the next begins.
    if not width or len(set(listed)) < len(listed) or not all(keys[: -len(body)]):
        return grid
    if all(is_value(key) for key in listed) and sorted(listed, key=lambda key: (len(key), key)) != listed:
        return grid
    edges = [(grid.columns[start - 1][1] + grid.columns[start][0]) / 2 for start in starts[1:]]
    rows, pieces = [row[:width] for row in header], grid.pieces[:head]
    for part, start in enumerate(starts):
        for row, words in zip(body, grid.pieces[head:], strict=True):
            own = [word for word in words if bisect_left(edges, centre(word)) == part]
            if own:
                rows.append(row[start : start + width])
                pieces.append(own)
    return Grid(replace(table, rows=rows), pieces, grid.columns[:width])


def rules_between(above: Tier, below: Tier, across: list[Stroke]) -> list[Stroke]:
    """Without those that underline a phrase."""
    found = between(across, above.bottom - 0.25 * above.height, below.top + 0.3 * below.height)
    slack = 0.15 * above.height
    starts = {round(cell.left): cell.right for cell in above.cells.values()} if found else {}
    return [
        rule
        for rule in found
        if rule.at > above.bottom + slack
        or not any(abs(starts.get(round(rule.start) + shift, -1e9) - rule.end) < slack for shift in (-1, 0, 1))
    ]


def is_ruled_off(above: Tier, below: Tier, across: list[Stroke], width: Span) -> bool:
    """Whether a rule that is about as wide as the table lies between two lines."""
    left, right = width
    lengths: dict[float, float] = {}
    for at, start, end in rules_between(above, below, across):
        lengths[at] = lengths.get(at, 0) + max(0, min(end, right) - max(start, left))
    return max(lengths.values(), default=0) > 0.6 * (right - left)


def rows_of(tiers: list[Tier], columns: Sequence[Span], across: list[Stroke]) -> list[list[Tier]]:
    """A line that is centred between two rows is in both, since its cells span them."""
    shared: dict[int, Tier] = {}  # by the id of a line of either row
    gaps = [below.top - above.bottom for above, below in pairwise(tiers) if above.figures & below.figures]
    row_gap = median_low(gaps) if gaps else inf
    for above, middle, below in zip(tiers, tiers[1:], tiers[2:], strict=False):
        roomy = below.top - above.bottom > max(row_gap, 0.4 * middle.height) + 0.5 * middle.height
        if id(above) not in shared and not roomy and _is_shared(above, middle, below):
            shared[id(above)] = shared[id(below)] = middle
    spanning = set(map(id, shared.values()))
    rows = _grouped([tier for tier in tiers if id(tier) not in spanning], columns, across, set(shared))
    return [row + [shared[id(tier)] for tier in row if id(tier) in shared] for row in rows]


def _is_shared(above: Tier, middle: Tier, below: Tier) -> bool:
    if not (above.figures and below.figures) or middle.cells.keys() & (above.cells.keys() | below.cells.keys()):
        return False
    off_centre = abs(middle.top - above.top - (below.top - middle.top))
    label = min(middle.cells) < min(*above.cells, *below.cells)
    room = (below.top - above.bottom) / middle.height
    return off_centre < 0.4 * middle.height and room < (1.6 if label else 1)


def _grouped(tiers: list[Tier], columns: Sequence[Span], across: list[Stroke], apart: set[int]) -> list[list[Tier]]:
    """`apart` has the ids of lines that are rows of their own."""
    if len(tiers) < 2:
        return [tiers] if tiers else []
    width = columns[0][0], columns[-1][1]
    ruled = [is_ruled_off(above, below, across, width) for above, below in pairwise(tiers)]
    starts = [index for index, tier in enumerate(tiers) if _could_start(tier)]
    breaks = [range(first, last) for first, last in pairwise(starts)]
    rules_part_rows = sum(ruled) > 1 and sum(any(ruled[at] for at in gaps) for gaps in breaks) > 0.7 * len(breaks)
    gaps = [below.top - above.bottom for above, below in pairwise(tiers)]
    row_gap = median_low([max(gaps[at] for at in some) for some in breaks]) if breaks else None
    # Where some lines of one cell are closer together than rows are, lines that are as far apart are rows.
    padded = row_gap is not None and any(
        gap < row_gap - 0.2 * below.height and (above.cells.keys() & below.cells.keys()) - below.figures
        for gap, (above, below) in zip(gaps, pairwise(tiers), strict=True)
    )
    continuing, starting = _stored(tiers)
    rows = [[tiers[0]]]
    held, figures = dict(tiers[0].cells), set(tiers[0].figures)  # the last line so far of each cell of the row
    for index, (above, tier) in enumerate(pairwise(tiers)):
        gap, height = gaps[index], min(above.height, tier.height)
        closer = None if row_gap is None else (row_gap - gap) / height
        overlaps = gap < -0.3 * height or (gap < 0.05 * height and (closer or 0) > 0.3)
        second = any(_is_second_figure(held[at]) for at in figures & tier.figures)
        if ruled[index] or second or (id(above) in apart and id(tier) in apart):
            joins = False
        elif overlaps and not above.cells.keys() & tier.cells.keys():
            joins = True
        elif rules_part_rows or any(id(cell) in continuing for cell in tier.cells.values()):
            joins = not (figures and tier.figures and len(tier.cells) > 1 and gap > 0.5 * height)
        elif figures and index + 1 < len(gaps) and gaps[index + 1] < -0.3 * height < gap and tiers[index + 2].figures:
            joins = False  # it goes with the figures that are centred beside it
        elif all(id(cell) in starting for cell in tier.cells.values()) or (padded and (closer or 0) < 0.05):
            joins = False
        else:
            joins = gap < height and _continues(held, figures, tier, columns, gap / height, closer)
        if not joins:
            rows.append([])
            held, figures = {}, set()
        rows[-1].append(tier)
        held |= tier.cells
        figures |= tier.figures
    return rows


def _could_start(tier: Tier) -> bool:
    if tier.figures - {0}:
        return True
    return 0 in tier.cells and len(tier.cells) > 1 and not any(cell.text[0].islower() for cell in tier.cells.values())


def _is_second_figure(above: Phrase) -> bool:
    return not (above.text.endswith(("-", "–", "/")) and len(above.text) > 2)


def _stored(tiers: list[Tier]) -> tuple[set[int], set[int]]:
    """The ids of the phrases that continue a cell and that start one, where a table is stored cell by cell.

    The lines of a cell are then stored one after another, and the next cell can start higher up than they end.
    """
    stored = sorted((cell.order, at, column) for at, tier in enumerate(tiers) for column, cell in tier.cells.items())
    runs: list[list[tuple[int, int]]] = []
    for _, at, column in stored:
        if runs and runs[-1][-1][1] == column and runs[-1][-1][0] < at:
            runs[-1].append((at, column))
        else:
            runs.append([(at, column)])
    if not any(after[0][1] < run[0][1] for run, after in pairwise(runs)):
        return set(), set()  # stored column by column
    continuing, starting = set(), set()
    for left, right in pairwise(runs):
        if right[0][1] <= left[0][1] or right[0][0] > left[-1][0]:
            continue
        if right[0][0] < left[0][0]:
            starting.add(id(tiers[right[0][0]].cells[right[0][1]]))
        for run, lines in (left, range(right[0][0] + 1, len(tiers))), (right, range(left[-1][0] + 1)):
            if sum(column in tiers[at].figures for at, column in run) < 2:
                for (above, _), (at, column) in pairwise(run):
                    if at in lines and tiers[at].top - tiers[above].bottom < tiers[at].height:
                        continuing.add(id(tiers[at].cells[column]))
    return continuing, starting


def _continues(
    held: dict[int, Phrase], figures: set[int], tier: Tier, columns: Sequence[Span], gap: float, closer: float | None
) -> bool:
    """Whether the spacing or the wording shows that a line belongs to the row above.

    `gap` is the space above it, and `closer` how much less that is than between rows, both in line heights.
    """
    pairs = [(held[column], cell, column) for column, cell in tier.cells.items() if column in held]
    if not pairs:
        return False
    above, below, column = pairs[0]
    slack = 0.2 * tier.height
    outdented = above.left - below.left > slack and abs(above.right - below.right) > slack
    if not column and outdented and not below.text[0].islower() and abs(centre(above) - centre(below)) > slack:
        return False
    if closer and closer > 0.3:
        return True
    if any((column in figures) != (column in tier.figures) for _, _, column in pairs) and tier.figures:
        return False
    full = is_full(above, below, columns[column])
    lower = below.text[0].islower() and not above.text[0].islower()
    unfinished = is_unfinished(above.text)
    if closer and closer > 0.1 and (full or lower or column):
        return True
    if gap > 0.45 and (closer is not None or not (lower or unfinished)):
        return False
    several = " " in above.text or above.right - above.left > 6 * above.height
    partial = tier.cells.keys() != held.keys() and not (figures and tier.figures)
    if unfinished or (full and (lower or (partial and several and below.text[0] in "(（"))):
        return True
    if partial and full and several and below.text[0].islower():
        return True
    if column:
        # The rest of a description: the row's label and figures are not there again.
        return 0 not in tier.cells and not tier.figures and (bool(figures) or (full and several))
    indented = 0.2 * below.height < below.left - above.left < 2 * below.height
    return full and several and indented and len(tier.cells) == 1 and len(held) > 1


def is_full(above: Phrase, below: Phrase, column: Span) -> bool:
    """Whether the first word of `below` had no room on the line above."""
    word = below.words[0]
    needed = word.right - word.left if word.text[0] < "\u2e80" else 1.5 * word.height
    return above.right - above.left + needed + 1.5 * word.height > column[1] - column[0]

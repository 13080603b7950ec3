"""Tables whose cells are marked out by rules or shading."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from gemlet.documents.readers.pdf.geometry import Grid, Piece
from gemlet.documents.readers.pdf.phrases import Strip, is_figure, is_prose, phrase_of, phrases_of, strips_of, unwrapped
from gemlet.documents.readers.pdf.tables import aligned
from gemlet.documents.readers.pdf.tables.columns import parts
from gemlet.documents.readers.pdf.tables.frames import REACH, DisjointSets, Frame, Stroke, between
from gemlet.documents.readers.pdf.tables.rows import Tier, is_full, is_value, rows_of, tier_of, without_leader
from gemlet.documents.readers.tables import Table


@dataclass(slots=True)
class _Cell:
    rows: range  # of the bands between the frame's lines across
    columns: range
    lines: list[Strip] = field(default_factory=list)

    @property
    def text(self) -> str:
        texts = [without_leader(line.text) for line in self.lines]
        return texts[0] if len(texts) == 1 else unwrapped(texts)


def edges(frame: Frame) -> tuple[list[float], list[float]]:
    """The x of each line down and the y of each line across. A side that is left open ends where its rules do."""

    def places(lines: list[Stroke], others: list[Stroke]) -> list[float]:
        found = sorted({line.at for line in lines})
        first, last = min(line.start for line in others), max(line.end for line in others)
        if first < found[0] - 2 * REACH:
            found.insert(0, first)
        if last > found[-1] + 2 * REACH:
            found.append(last)
        return found

    return places(frame.down, frame.across), places(frame.across, frame.down)


def grid(frame: Frame, words: list[Piece], across: list[Stroke]) -> Grid | None:
    """The table of the `words` that lie in a frame, if it is one. `across` are all the page's strokes across.

    A title or notes that share the frame are left out of it.
    """
    xs, ys = edges(frame)
    if len(xs) < 3 or len(xs) * len(ys) > 100 * len(words):
        return None
    cells = _cells(frame, xs, ys, words)
    cells, title = _without_title_and_notes(cells)
    if not _is_table(cells, xs):
        return None
    if _hides_columns(cells):
        lines = strips_of(phrase for cell in cells for line in cell.lines for phrase in line.phrases)
        # The lines down show how far a heading reaches, as a rule beneath it would.
        reaches = [
            Stroke(cell.lines[0].bottom, xs[cell.columns.start], xs[cell.columns.stop])
            for cell in cells
            if cell.columns.start and cell.rows.start == cells[0].rows.start
            if len(cell.lines) == 1 or len(cell.lines[1].phrases) > 1
        ]
        return aligned.grid(lines, sorted(between(across, ys[0] - 1, ys[-1] + 1) + reaches), framed=True)
    if _holds_tables(cells) or _is_crowded(cells):
        return None
    # Cells are not merged across a line that few rows have, such as one that is drawn only in the header.
    crossed = Counter(column for cell in cells for column in cell.columns[1:])
    walled = Counter(edge for cell in cells for edge in (cell.columns.start, cell.columns.stop))
    unruled = {column for column, count in crossed.items() if count > max(1, walled[column] / 2) and walled[column] < 5}
    if crossed:
        cells = [part for cell in cells for part in _parted_across(cell, xs, unruled)]
    if any(len(cell.rows) > 1 for cell in cells):
        tops: dict[int, set[int]] = defaultdict(set)
        for cell in cells:
            if len(cell.rows) == 1:
                tops[cell.rows.start].add(round(cell.lines[0].top))
        cells = [part for cell in cells for part in _parted_down(cell, xs, ys, tops)]
    found = _assembled(cells, xs, across)
    found.table.caption = title
    return found


def _cells(frame: Frame, xs: list[float], ys: list[float], words: list[Piece]) -> list[_Cell]:
    """Those that hold text, in reading order. Boxes of the lattice are one cell where no line parts them."""
    width, depth = len(xs) - 1, len(ys) - 1
    walls, floors = _drawn(frame.down, xs, ys), _drawn(frame.across, ys, xs)
    groups = DisjointSets(width * depth)
    first = list(range(width * depth))  # of the boxes that are joined side by side
    for row in range(depth):
        runs = [0, *(column for column in range(1, width) if (column, row) in walls), width]
        for start, end in pairwise(runs):
            box = row * width + start
            if end - start > 1:
                first[box : box + end - start] = [box] * (end - start)
            if (row, start) in floors:
                continue
            # Only boxes of one width are joined downwards, so that every cell is a rectangle.
            alike = row and first[box - width] == first[box - width + end - start - 1] == box - width
            alike = alike and (end == width or (end, row - 1) in walls)
            if alike and not any((row, column) in floors for column in range(start, end)):
                groups.join(box - width, box)
    roots = [box if groups.parents[box] == box else groups.root(box) for box in first]
    last = {root: box for box, root in enumerate(roots)}
    held: dict[int, list[Piece]] = defaultdict(list)
    for word in words:
        # Text that overflows its cell belongs where it starts.
        x = min((word.left + word.right) / 2, word.left + 2 * (word.bottom - word.top))
        column = bisect_right(xs, x, 1, width) - 1
        held[roots[(bisect_right(ys, (word.top + word.bottom) / 2, 1, depth) - 1) * width + column]].append(word)
    return [
        _Cell(
            range(root // width, last[root] // width + 1),
            range(root % width, last[root] % width + 1),
            [Strip([phrase_of(some)])] if len(some) == 1 else strips_of(phrases_of(some)),
        )
        for root, some in sorted(held.items())
    ]


def _drawn(lines: list[Stroke], places: list[float], others: list[float]) -> set[tuple[int, int]]:
    """For each side of a box that a line runs along, the index of the line's place and of the box along it."""
    found = set()
    for at, start, end in lines:
        place = bisect_left(places, at)
        boxes = range(bisect_left(others, start - 1.6 * REACH), bisect_right(others, end + 1.6 * REACH) - 1)
        found |= {(place, box) for box in boxes}
    return found


def _without_title_and_notes(cells: list[_Cell]) -> tuple[list[_Cell], str]:
    left, right = min(cell.columns.start for cell in cells), max(cell.columns.stop for cell in cells)

    def is_across(cell: _Cell) -> bool:
        several = sum(len(line.phrases) > 1 for line in cell.lines)
        return cell.columns.start == left and cell.columns.stop == right and 2 * several <= len(cell.lines)

    start, end = 0, len(cells)
    while start < end and is_across(cells[start]):
        start += 1
    while start < end and is_across(cells[end - 1]) and is_prose(cells[end - 1].lines[0].phrases[-1]):
        end -= 1
    title = " ".join(cell.text for cell in cells[:start])
    return cells[start:end], title if len(title) < 200 else ""


def _is_table(cells: list[_Cell], xs: list[float]) -> bool:
    """A chart's labels lie across its lines, and a page's columns with a line between them make one long row."""
    filled = Counter(cell.rows.start for cell in cells)
    if max(filled.values(), default=0) < 2:
        return False
    cut = sum(
        cell.lines[0].left < xs[cell.columns.start] - REACH or cell.lines[0].right > xs[cell.columns.stop] + 2 * REACH
        for cell in cells
    )
    if cut > 0.3 * len(cells):
        return False
    long = [cell for cell in cells if sum(is_prose(line.phrases[-1]) for line in cell.lines) > 7]
    return len(long) < 2 or sum(count > 1 for count in filled.values()) > 1


def _hides_columns(cells: list[_Cell]) -> bool:
    """Whether the rules part only groups of columns, so that headings and values stand side by side within cells."""
    bands = sorted({cell.rows.start for cell in cells})
    lines: Counter[range] = Counter()
    several: Counter[range] = Counter()
    starts: Counter[tuple[range, int]] = Counter()  # of text that stands apart within a cell
    headed = set()  # the columns of cells at the top that have several parts
    for cell in cells:
        lines[cell.columns] += len(cell.lines)
        for line in cell.lines:
            words = line.phrases[0].words
            if len(line.phrases) == 1 and (len(words) == 1 or not is_figure(words[-1].text)):
                continue
            if len(found := parts(line)) < 2:
                continue
            several[cell.columns] += is_value(found[-1].text)
            if aligned.is_row(line):
                starts[cell.columns, round(found[-1].left)] += 1
            if (
                cell.rows.start == bands[0]
                or (cell.rows.start in bands[:3] and not is_value(found[-1].text))
                or len(bands) < 5
            ):
                headed.add(cell.columns)
    for (columns, _), count in starts.items():
        several[columns] = max(several[columns], count if count > 2 else 0)
    return any(several[columns] > 1 and several[columns] >= 0.35 * lines[columns] for columns in headed)


def _holds_tables(cells: list[_Cell]) -> bool:
    """Whether the rules only box in the parts of a page, and much of the text is rows of figures within those."""
    rows = [[line for line in cell.lines if len(line.phrases) > 2] for cell in cells if len(cell.lines) > 2]
    held = [line for some in rows if len(some) > 2 for line in some if any(is_value(one.text) for one in line.phrases)]
    return bool(held) and sum(len(line.words) for line in held) > 0.25 * sum(len(_words(cell)) for cell in cells)


def _is_crowded(cells: list[_Cell]) -> bool:
    """Whether most rows have no lines down, and more figures than the header's lines give them columns."""
    crowded = {
        cell.rows.start
        for cell in cells
        if len(cell.columns) > 1
        and sum(is_value(phrase.text) for phrase in cell.lines[0].phrases[1:]) >= len(cell.columns)
    }
    return 2 * len(crowded) > len({cell.rows.start for cell in cells})


def _parted_across(cell: _Cell, xs: list[float], unruled: set[int]) -> list[_Cell]:
    """A row with no lines down, such as a shaded header or a total, has a cell for each column that it fills."""
    if len(cell.columns) == 1:
        return [cell]
    held = defaultdict(list)
    for phrase in (phrase for line in cell.lines for phrase in line.phrases):
        column = bisect_right(xs, phrase.left + REACH, cell.columns.start + 1, cell.columns.stop) - 1
        if phrase.right > xs[column + 1] + REACH and len(cell.lines) > 1:
            return [cell]
        held[column].append(phrase)
    first, column = cell.lines[0].phrases[0], min(held)
    loose = not cell.columns.start or unruled.issuperset(cell.columns[1:])
    placed = loose and is_value(first.text) and first.right < xs[column + 1] + REACH
    if not placed and (len(held) < 2 or all(len(line.phrases) == 1 for line in cell.lines)):
        return [cell]
    return [_Cell(cell.rows, range(column, column + 1), strips_of(some)) for column, some in sorted(held.items())]


def _parted_down(cell: _Cell, xs: list[float], ys: list[float], tops: dict[int, set[int]]) -> list[_Cell]:
    """A column with no lines across has a cell for each row, unlike a merged cell whose text wraps.

    `tops` are those of the other cells' text, by row.
    """

    def is_level(row: int, line: Strip) -> bool:
        """Another face or size on the same baseline has another top."""
        return any(abs(top - line.top) < 0.5 + 0.25 * line.height for top in tops[row])

    if len(cell.rows) == 1:
        return [cell]
    held = defaultdict(list)
    for line in cell.lines:
        held[bisect_right(ys, (line.top + line.bottom) / 2, cell.rows.start + 1, cell.rows.stop) - 1].append(line)
    if len(held) < 2:
        # The text of a merged cell is at its top, middle or bottom, and a figure is not merged down a whole column.
        (row,), top, bottom = held, cell.lines[0].top, cell.lines[-1].bottom
        centred = abs(top + bottom - ys[cell.rows.start] - ys[cell.rows.stop]) < 1.5 * cell.lines[0].height
        whole = len(cell.rows) > max(2, len(ys) - 4) and cell.columns.start and is_value(cell.text)
        if centred or (row in (cell.rows[0], cell.rows[-1]) and not whole) or not is_level(row, cell.lines[0]):
            return [cell]
    level = sum(is_level(row, lines[0]) for row, lines in held.items()) >= 0.8 * len(held)
    for above, below in pairwise(held.values()):
        last, first = above[-1].phrases[-1], below[0].phrases[0]
        if first.top - last.bottom > 0.7 * first.height or (is_figure(last.text) and is_figure(first.text)):
            continue
        wraps = first.text[0].islower() or is_full(last, first, (xs[cell.columns.start], xs[cell.columns.stop]))
        if (wraps and len(held) < 4) or not level:
            return [cell]
    return [_Cell(range(row, row + 1), cell.columns, lines) for row, lines in held.items()]


def _assembled(cells: list[_Cell], xs: list[float], across: list[Stroke]) -> Grid:
    # A column that is too narrow for text is a double line or a spacer. An empty one that is wider keeps its place.
    starts = {cell.columns.start for cell in cells}
    inside = {column for cell in cells for column in cell.columns}
    height = cells[0].lines[0].height
    kept = [
        at for at in range(len(xs) - 1) if at in starts or (xs[at + 1] - xs[at] > 1.5 * height and at not in inside)
    ]
    kept = sorted({*kept, *_under_one_heading(cells, xs, height)})
    columns = list(pairwise([*(xs[at] for at in kept), xs[-1]]))
    bands: dict[int, list[_Cell]] = {row: [] for row in sorted({cell.rows.start for cell in cells})}
    for cell in cells:
        cell.columns = range(bisect_left(kept, cell.columns.start), bisect_left(kept, cell.columns.stop))
        for band in cell.rows:
            if band in bands:
                bands[band].append(cell)
    header = _header_bands(bands)
    rows, pieces = [], []
    for number, (band, some) in enumerate(bands.items()):
        own = [cell for cell in some if len(cell.rows) == 1]
        inner = _inner_rows(own, columns, across, len(bands)) if number >= header else []
        row = [""] * len(columns)
        for cell in some:
            if not inner or len(cell.rows) > 1:
                text = cell.text
                for column in cell.columns if number < header else cell.columns[:1]:
                    row[column] = text
        words = [word for cell in some if cell.rows.start == band for word in _words(cell)]
        if not inner:
            rows.append(row)
            pieces.append(words)
            continue
        found = aligned.body(inner, len(columns))
        found.pieces[0] += [w for cell in some if cell.rows[0] == band < cell.rows[-1] for w in _words(cell)]
        rows += [[text or spanning for text, spanning in zip(texts, row, strict=True)] for texts in found.texts]
        pieces += found.pieces
    return Grid(Table(rows, header), pieces, columns)


def _words(cell: _Cell) -> list[Piece]:
    return [word for line in cell.lines for word in line.words]


def _under_one_heading(cells: list[_Cell], xs: list[float], height: float) -> set[int]:
    """Columns that are empty but for a cell that reaches over them from the left, in a table whose lines are even."""
    spans = Counter(column for cell in cells for column in cell.columns[1:])
    rows = len({cell.rows.start for cell in cells})
    return {at for at, count in spans.items() if 2 * count < rows and xs[at + 1] - xs[at] > 1.5 * height}


def _header_bands(bands: dict[int, list[_Cell]]) -> int:
    """The first is a header unless it holds values. So is each that subdivides a heading of the one above."""
    count = 0
    above: list[_Cell] = []
    for band, cells in bands.items():
        own = [cell for cell in cells if cell.rows.start == band]
        values = sum(is_value(line.text) for cell in own if cell.columns.start for line in cell.lines[:1])
        if not count:
            labels = all(cell.text.endswith((":", "：")) for cell in own[::2])
            corner = all(cell.columns.start for cell in own)
            if labels or (values and not corner and 3 * values >= len(own) - 1):
                return 0
        else:
            wide = [cell.columns for cell in above if len(cell.columns) > 1]
            divides = any(sum(cell.columns.start in columns for cell in own) > 1 for columns in wide)
            hangs = any(cell.rows.start < band for cell in cells)
            if not (divides or hangs) or (values and not (divides and hangs)) or count == 5:
                break
        count, above = count + 1, own
    return count if count < len(bands) else min(count - 1, 1)


def _inner_rows(
    cells: list[_Cell], columns: list[tuple[float, float]], across: list[Stroke], bands: int
) -> list[list[Tier]]:
    """The rows within one ruled band, if it holds several."""
    if sum(len(cell.lines) > 1 for cell in cells) < 2 and (bands > 3 or all(len(cell.lines) < 3 for cell in cells)):
        return []
    column_of = {id(phrase): cell.columns.start for cell in cells for line in cell.lines for phrase in line.phrases}
    tiers = [
        tier_of(((column_of[id(one)], 0, one.words) for one in line.phrases), line.top, line.bottom)
        for line in strips_of(phrase for cell in cells for line in cell.lines for phrase in line.phrases)
    ]
    labelled = min(column_of.values())
    data = [tier for tier in tiers if len(tier.cells) > 1 and tier.figures - {labelled}]
    figures = max(Counter(column for tier in data for column in tier.figures).values(), default=0)
    # A figure with its error in brackets beneath, or two telephone numbers beside an address, are still one row.
    plain = sum(labelled in tier.cells and not tier.cells[labelled].text[0].islower() for tier in data)
    brackets = sum(all(tier.cells[column].text[0] in "([" for column in tier.figures) for tier in data)
    stacks = figures > 1 and plain > 1 and (bands < 5 or (len(data) - brackets > 1 and 2 * len(data) > len(tiers)))
    values = Counter(at for tier in data for at in tier.figures - {labelled} if tier.cells[at].text[0] not in "([")
    stacks = stacks or (len(data) == len(tiers) and sum(count > 1 for count in values.values()) > 1)
    rows = rows_of(tiers, columns, across) if stacks or bands < 4 else []
    if not stacks:
        whole = sum(len({column for tier in row for column in tier.cells}) == len(cells) for row in rows)
        short = all(2 * sum(is_prose(line.phrases[0]) for line in cell.lines) <= len(cell.lines) for cell in cells[:1])
        return rows if whole > 2 and whole > 0.6 * len(rows) and short and len(cells) > 1 else []
    return rows if len(rows) > 1 else []

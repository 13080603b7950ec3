"""The header of a table without lines down: which lines it has, and which columns each heading stands over."""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import pairwise

from gemlet.documents.readers.pdf.geometry import centre
from gemlet.documents.readers.pdf.phrases import Phrase, is_figure, unwrapped
from gemlet.documents.readers.pdf.tables.frames import Stroke, between
from gemlet.documents.readers.pdf.tables.rows import Span, Tier, is_ruled_off, is_value, rows_of

_DEPTH = 10  # lines that a header can have
_WIDTH = 40  # headings on a line, above which none is taken to stand over several columns


def header_lines(tiers: list[Tier], columns: list[Span], across: list[Stroke]) -> int:
    top = tiers[: _DEPTH + 1]
    valued = [any(is_value(tier.cells[column].text) for column in tier.figures - {0}) for tier in top]
    first = valued.index(True) if any(valued) else len(top)
    start = next((at for at, tier in enumerate(top) if len(tier.cells) > 1), 0)
    if 0 in top[start].cells and top[start].cells[0].text.endswith((":", "：")):
        return 0  # labels, each with its value
    width = columns[0][0], columns[-1][1]
    ruled = [
        at
        for at, pair in enumerate(pairwise(top), 1)
        if at > start and is_ruled_off(*pair, across, width) and is_ruled_off(*pair, across, columns[0])
    ]
    for at in ruled:
        if at <= first and not (at < first and _groups(top[at - 1], top[at])):
            return at
    # Headings can look like figures, and a rule that alone sets them off from the many rows below shows what they are.
    alone = len(ruled) == 1 and ruled[0] <= first + (3 if first > start else 1) and len(tiers) > 2 * ruled[0] + 1
    if alone and sum(valued[at] and 0 in top[at].cells for at in range(ruled[0])) < 2:
        return ruled[0]
    if first <= start:
        corner = 0 not in top[start].cells and all(0 in tier.cells for tier in top[start + 1 : start + 4])
        return start + 1 if (corner or start) and start + 1 < len(tiers) and top[0].cells.keys() != {0} else 0
    counts = Counter(column for tier in tiers for column in tier.cells)
    figures = Counter(column for tier in tiers[first:] for column in tier.figures)
    numeric = {column for column, count in figures.items() if column and count > 0.5 * (counts[column] - first)}
    over = [at + 1 for at, tier in enumerate(top[:first]) if numeric & tier.cells.keys()]
    if over and any(valued):
        end = over[-1]
        if over[-1] - start > 1 and top[end - 1].top - top[end - 2].bottom > 0.45 * top[end - 1].height:
            end = max(start + 1, next((at + 1 for at in range(start, end) if not _groups(top[at], top[at + 1])), end))
        # The last line of a heading that wraps can be lower than those over the figures.
        rest = rows_of(tiers[end - 1 : end + _DEPTH], columns, across)[0]
        return min(end + len(rest) - 1, first)
    end = start + 1
    while end < len(top) - 1 and _groups(top[end - 1], top[end]):
        end += 1
    end += len(rows_of(tiers[end - 1 : end + 3 * _DEPTH], columns, across)[0]) - 1
    return end if end < len(tiers) else 0


def _groups(above: Tier, below: Tier) -> bool:
    """Whether the headings of a line each stand over several of the next."""
    texts = [cell.text for column, cell in below.cells.items() if column]
    return len(above.cells) < len(below.cells) + (0 in above.cells) and (bool(above.ends) or _repeats(texts))


def _repeats(texts: list[str]) -> bool:
    return sum(count > 1 for count in Counter(texts).values()) > 1


def header_rows(tiers: list[Tier], columns: list[Span], across: list[Stroke]) -> list[tuple[list[str], list[Phrase]]]:
    """A row for each level of headings over several columns, and one for the columns' own, whose lines are joined."""
    levels: list[dict[range, list[Phrase]]] = []
    own: dict[int, list[Phrase]] = {}
    ruled = [_underlined(tiers, at, columns, across) for at in range(len(tiers))]
    for at, tier in enumerate(tiers):
        spans = {column: range(column, end + 1) for column, end in tier.ends.items()} | ruled[at]
        below = next((other for other in tiers[at + 1 :] if max(other.cells) >= min(tier.cells)), None)
        if below and not any(ruled):
            spans = _centred(tier, below, columns, spans)
        for column, cell in tier.cells.items():
            if column not in spans:
                own.setdefault(column, []).append(cell)
                continue
            span = spans[column]
            over = [(depth, other) for depth, level in enumerate(levels) for other in level if _meet(span, other)]
            depth, other = over[-1] if over else (-1, span)
            alone = sum(_meet(other, beside) for beside in spans.values()) == 1
            alone = alone and [deep for deep, _ in over].count(depth) == 1
            if alone and cell.top - levels[depth][other][-1].bottom < 0.3 * cell.height:
                levels[depth][max(span, other, key=len)] = [*levels[depth].pop(other), cell]  # a heading that wraps
                continue
            if depth + 1 == len(levels):
                levels.append({})
            levels[depth + 1][span] = [cell]
    last = [unwrapped(cell.text for cell in own.get(column, ())) for column in range(len(columns))]
    rows = []
    for level in levels:
        # A column's own heading that starts as high as this level spans it.
        high = min(max(lines[-1].bottom for lines in level.values()) + 0.6 * tiers[0].height, tiers[-1].top)
        row = [text if text and own[at][0].top < high - 0.3 * tiers[0].height else "" for at, text in enumerate(last)]
        for span, lines in level.items():
            row[span.start : span.stop] = [unwrapped(cell.text for cell in lines)] * len(span)
        rows.append((row, [cell for lines in level.values() for cell in lines]))
    if own:
        rows.append((last, [cell for lines in own.values() for cell in lines]))
    return rows


def _meet(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _underlined(tiers: list[Tier], at: int, columns: list[Span], across: list[Stroke]) -> dict[int, range]:
    """The columns of each heading of a line that has a rule to itself beneath it."""
    tier, middles = tiers[at], [(left + right) / 2 for left, right in columns]
    spans = {}
    for column, cell in tier.cells.items() if len(tier.cells) < _WIDTH else ():
        lowest = min(cell.bottom + 1.2 * cell.height, tiers[-1].top + 0.3 * cell.height)
        for height, start, end in between(across, cell.bottom - 0.25 * cell.height, lowest):
            if not start < centre(cell) < end:
                continue
            span = range(bisect_left(middles, start), bisect_right(middles, end))
            over = [other for line in tiers[at:] for key, other in line.cells.items() if key in span]
            if len(span) > 1 and span.start and sum(other.top + other.bottom < 2 * height for other in over) == 1:
                spans[column] = span
    return spans


def _centred(tier: Tier, below: Tier, columns: list[Span], spans: dict[int, range]) -> dict[int, range]:
    """Widens the headings of a line to all the columns that they are centred over, or stand at the start of."""
    middles = [(left + right) / 2 for left, right in columns]
    texts = [cell.text for column, cell in below.cells.items() if column]
    repeats = _repeats(texts) or (len(texts) > 1 and all(map(is_figure, texts)))  # such as years
    loose = below.top - tier.bottom > 0.35 * tier.height and len(below.cells) > len(tier.cells)
    if len(tier.cells) > _WIDTH or not (spans or loose or (repeats and 2 * len(tier.cells) <= len(below.cells) + 1)):
        return spans
    starts, free = sorted(tier.cells), 1
    for column, after in zip(starts, [*starts[1:], len(columns)], strict=True):
        cell, least = tier.cells[column], tier.ends.get(column, column)
        under = below.cells.get(column)
        wraps = under and column not in spans and not (loose or repeats) and under.top - cell.bottom < 0.3 * cell.height
        if column and least < after and not wraps:
            middle = centre(cell)
            options = [
                (abs(columns[first][0] + columns[last][1] - 2 * middle) / 2, range(first, last + 1))
                for first in range(max(free, column - 12), column + 1)
                for last in range(least, min(after, least + 12))
            ]
            slack = max(1.2 * tier.height, 0.25 * (middles[column] - middles[column - 1]))
            centred = [span for miss, span in options if miss < slack and len(span) > 1]
            limit = middle + centre(tier.cells[after]) if after in tier.cells else None
            fair = [span for span in centred if limit is None or 2 * middles[span[-1]] < limit] or centred
            if abs(cell.left - columns[column][0]) < 0.1 * tier.height and (column in spans or not fair):
                spans[column] = range(column, after)
            elif fair:
                spans[column] = max(fair, key=len)
        free = spans[column].stop if column in spans else column + 1
    return {column: span for column, span in spans.items() if len(span) > 1}

"""Rules joined into long lines, and lines that meet gathered into the frames of tables."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gemlet.documents.readers.pdf.geometry import Rule

REACH = 2.5  # points by which lines may miss each other and still meet
_CROSSINGS = 200_000  # more than a page of text cells can have, so the rules must be a drawing
_PADDING = 15  # points between the wall of a cell and a table within it
_NESTING = 5_000  # boxes in a frame, above which it is not searched for a table within it


class Stroke(NamedTuple):
    """A line across at the height `at`, or a line down at that distance from the left."""

    at: float
    start: float
    end: float


class Frame(NamedTuple):
    across: list[Stroke]
    down: list[Stroke]


def strokes(rules: Iterable[Rule]) -> Frame:
    """In order. A line that was drawn in parts, in dashes or doubly is one stroke."""
    across, down = [], []
    for left, top, right, bottom, _ in rules:
        if right - left >= bottom - top:
            across.append(((top + bottom) / 2, left, right))
        else:
            down.append(((left + right) / 2, top, bottom))
    return Frame(_joined(across), _joined(down))


def _joined(parts: list[tuple[float, float, float]]) -> list[Stroke]:
    levels: dict[float, list[tuple[float, float]]] = defaultdict(list)
    first = float("-inf")
    for at, start, end in sorted(parts):
        first = at if at - first > REACH else first
        levels[first].append((start, end))
    joined = []
    for at, spans in levels.items():
        spans.sort()
        first, last = spans[0]
        for start, end in spans:
            if start > last + REACH + 1:
                joined.append(Stroke(at, first, last))
                first = start
            last = max(last, end)
        joined.append(Stroke(at, first, last))
    return joined


def frames(page: Frame) -> list[Frame]:
    """The sets of strokes that are connected by crossing or touching."""
    across, down = page
    if not across or not down:
        return []
    groups = DisjointSets(len(across) + len(down))
    # A sweep from the left, in which the strokes across are open from their start to their end.
    events = [(stroke.start - REACH, 0, index) for index, stroke in enumerate(across)]
    events += [(stroke.at, 1, index) for index, stroke in enumerate(down)]
    events += [(stroke.end + REACH, 2, index) for index, stroke in enumerate(across)]
    opened: list[tuple[float, int]] = []
    crossings = 0
    for _, kind, index in sorted(events):
        if kind == 0:
            insort(opened, (across[index].at, index))
        elif kind == 2:
            del opened[bisect_left(opened, (across[index].at, index))]
        else:
            _, top, bottom = down[index]
            met = opened[bisect_left(opened, (top - 1.5 * REACH, 0)) : bisect_right(opened, (bottom + REACH, 0))]
            if (crossings := crossings + len(met)) > _CROSSINGS:
                return []
            for _, other in met:
                groups.join(other, len(across) + index)
    found: dict[int, Frame] = defaultdict(lambda: Frame([], []))
    for index, stroke in enumerate(across + down):
        found[groups.root(index)][index >= len(across)].append(stroke)
    return [part for frame in found.values() if frame.across and frame.down for part in _unnested(frame)]


def _unnested(frame: Frame) -> list[Frame]:
    """A table in a cell can touch the cell's top or bottom. It shows by a corner that is inside the other's wall."""
    across, down = frame
    if len(across) * len(down) > _NESTING:
        return [frame]
    for wall in down:
        ends = [line for at in wall[1:] for line in between(across, at - REACH, at + REACH)]
        corner = next((line for line in ends if abs(line.start - wall.at) < REACH), None)
        beside = between(down, wall.at - _PADDING, wall.at)
        if not corner or not any(one.start < wall.start + REACH and wall.end - REACH < one.end for one in beside):
            continue
        if any(one.start < wall.at - REACH < one.end for one in between(across, wall.start + REACH, wall.end - REACH)):
            continue
        left, top, right, bottom = wall.at - REACH, wall.start - REACH, corner.end + REACH, wall.end + REACH
        own = {line for line in between(across, top, bottom) if left < line.start and line.end < right}
        walls = {line for line in between(down, left, right) if top < line.start and line.end < bottom}
        outer = Frame([line for line in across if line not in own], [line for line in down if line not in walls])
        if outer.across and outer.down and len(own) > 1:
            return [Frame(sorted(own), sorted(walls)), *_unnested(outer)]
    return [frame]


class DisjointSets:
    """Disjoint sets of numbers, each known by its least."""

    def __init__(self, count: int) -> None:
        self.parents = list(range(count))

    def root(self, item: int) -> int:
        parents = self.parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    def join(self, one: int, other: int) -> None:
        low, high = sorted((self.root(one), self.root(other)))
        self.parents[high] = low


def between(lines: list[Stroke], low: float, high: float) -> list[Stroke]:
    """`lines` are in order."""
    return lines[bisect_left(lines, (low,)) : bisect_left(lines, (high,))]

"""What a page's paths draw: rules, slanted strokes, letters turned into outlines, charts and check boxes."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from ctypes import c_float, c_int, c_uint
from typing import Any

from pypdfium2 import PdfMatrix, raw

from gemlet.documents.readers.pdf.geometry import (
    Area,
    Finder,
    Piece,
    Rule,
    around,
    centre,
    clusters,
    extent,
    grown,
    middle,
    turned,
)
from gemlet.documents.readers.pdf.objects import Contents, Path, is_grey, lightness, matrix_of, walk

Point = tuple[float, float]
Rgb = tuple[int, int, int]

_THIN = 3.2  # points: a filled box that is no thicker is a line
_SHORT = 1.5  # points: the corners and dots of a border, which word processors draw apart from its sides
_SKEW = 0.6  # points by which the ends of a line may miss being level

_NUMBER = re.compile(r"\W{0,2}\d[\d.,]*\S{0,2}")

_SMALLEST_BOX, _LARGEST_BOX = 5, 16  # points along the side of a check box


def drawn_rules(page: Any) -> list[Rule]:
    """For upright text: `left` is the page's x and `top` is minus its y, whatever the page's /Rotate."""
    rules: list[Rule] = []
    fills: deque[tuple[Rgb, Rule]] = deque(maxlen=4)
    filled, stroked, bounds = c_int(), c_int(), [c_float() for _ in range(4)]
    for path, kind, outer in walk(page, PdfMatrix(1, 0, 0, -1, 0, 0)):
        if kind != raw.FPDF_PAGEOBJ_PATH:
            continue
        raw.FPDFPath_GetDrawMode(path, filled, stroked)
        stroke = _colour(raw.FPDFPageObj_GetStrokeColor, path) if stroked.value else None
        fill = _colour(raw.FPDFPageObj_GetFillColor, path) if filled.value else None
        # Most of a table's rules are thin filled boxes, whose bounds cost far less to fetch than their points.
        if fill and not stroke and not (outer.b or outer.c) and raw.FPDFPath_CountSegments(path) < 6:
            raw.FPDFPageObj_GetBounds(path, *bounds)
            left, right = sorted(outer.a * x.value + outer.e for x in bounds[::2])
            top, bottom = sorted(outer.d * y.value + outer.f for y in bounds[1::2])
            if min(right - left, bottom - top) <= _THIN:
                if _is_line(right - left, bottom - top):
                    rules.append(Rule(left, top, right, bottom, _is_white(fill)))
                continue
        for points, sides in _subpaths(path, outer) if stroke or fill else ():
            xs, ys = zip(*points, strict=True)
            box = Rule(min(xs), min(ys), max(xs), max(ys))
            thickness, length = sorted((box.right - box.left, box.bottom - box.top))
            if not _SHORT < length < 1e6:  # this also skips coordinates that are not numbers
                continue
            if thickness <= _THIN and (colour := stroke or fill):
                if _is_line(thickness, length) and (sides or fill):
                    rules.append(box._replace(faint=True) if _is_white(colour) else box)
            elif stroke:
                rules += _level_sides(sides, _is_white(stroke))
            elif fill and not _is_white(fill) and not any(fill == tone and _holds(area, box) for tone, area in fills):
                # Word shades a cell, and then each line of the cell again, which shows no edge.
                fills.append((fill, box))
                rules += _level_sides([*sides, (points[-1], points[0])], faint=True)
    return rules


def _subpaths(path: Any, outer: PdfMatrix) -> Iterator[tuple[list[Point], list[tuple[Point, Point]]]]:
    """The points of each subpath, and its straight sides. PDFium ends a closed one with its first point."""
    a, b, c, d, e, f = matrix_of(path, outer).get()
    x, y = c_float(), c_float()
    points: list[Point] = []
    sides: list[tuple[Point, Point]] = []
    for index in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        kind = raw.FPDFPathSegment_GetType(segment)
        point = a * x.value + c * y.value + e, b * x.value + d * y.value + f
        if points and kind == raw.FPDF_SEGMENT_MOVETO:
            yield points, sides
            points, sides = [], []
        elif points and kind == raw.FPDF_SEGMENT_LINETO:
            sides.append((points[-1], point))
        points.append(point)
    if points:
        yield points, sides


def _level_sides(sides: Iterable[tuple[Point, Point]], faint: bool) -> Iterator[Rule]:
    """The sides that are horizontal or vertical."""
    for (x0, y0), (x1, y1) in sides:
        width, height = abs(x1 - x0), abs(y1 - y0)
        if min(width, height) <= _SKEW and max(width, height) > _SHORT:
            yield Rule(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1), faint)


def _colour(get: Any, path: Any) -> Rgb | None:
    """None if it is transparent. A pattern has no one colour, and counts as black."""
    red, green, blue, alpha = c_uint(), c_uint(), c_uint(), c_uint(255)
    get(path, red, green, blue, alpha)
    return (red.value, green.value, blue.value) if alpha.value else None


def _is_line(width: float, height: float) -> bool:
    return max(2 * min(width, height), _SHORT) < max(width, height) < 1e6


def _is_white(colour: Rgb) -> bool:
    return min(colour) > 252


def _holds(outer: Rule, inner: Rule) -> bool:
    across = outer.left - _SKEW < inner.left and inner.right < outer.right + _SKEW
    return across and outer.top - _SKEW < inner.top and inner.bottom < outer.bottom + _SKEW


def outlines(contents: Contents) -> list[list[Path]]:
    """Groups of filled paths that may be words. Unlike dots and boxes, letters differ in how many curves they have."""
    letters = [
        path
        for path in contents.paths
        if path.fill and path.segments > 8 and (2 < path.bottom - path.top < 50 or path.segments > 300)
    ]
    return [
        group
        for group in clusters(letters, 40, 24)
        if (len({path.segments for path in group}) > 3 or max(path.segments for path in group) > 100)
        and any(_sides(path)[0] for path in group)
    ]


def slanted_strokes(contents: Contents, turn: int) -> list[Rule]:
    """Single strokes that rise or fall by about a line of text at that `turn`, as level rules through their middle."""
    strokes = [path for path in contents.paths if path.segments == 2 and not path.fill and _is_slanted(path)]
    return [
        Rule(area.left, middle(area), area.right, middle(area))
        for area in turned((around([path]) for path in strokes), turn)
        if area.bottom - area.top < min(24, 0.7 * (area.right - area.left)) and area.right - area.left < 150
    ]


def _is_slanted(path: Path) -> bool:
    return min(path.right - path.left, path.bottom - path.top) > 2.5 and bool(_sides(path)[1])


def _is_box(path: Path) -> bool:
    """Whether it is an upright rectangle with a drawn edge."""
    raw.FPDFPath_GetDrawMode(path.handle, c_int(), stroked := c_int())
    return bool(stroked.value) and 4 <= path.segments <= 6 and _sides(path) == (0, 0, 1)


def has_chart(contents: Contents, words: list[Piece]) -> bool:
    """A pie, or bars or lines with figures near them. `words` are upright."""
    if _has_pie(contents):
        return True
    if not (areas := [*_bars(contents), *_chart_lines(contents)]):
        return False
    figures = Finder(word for word in words if _NUMBER.fullmatch(word.text))
    return any(len(list(figures.within(grown(area, 70, 40)))) > 1 for area in areas)


def _bars(contents: Contents) -> Iterator[Area]:
    """Boxes of one thickness that start level and differ in length. Shading is the same, but filled with text."""
    groups: dict[tuple[bool, int, int], list[Path]] = defaultdict(list)
    for path in contents.paths:
        width, height = path.right - path.left, path.bottom - path.top
        if path.fill and min(path.fill[:3]) < 240 and 4 <= path.segments <= 6 and min(width, height) > 3.5:
            groups[True, round(path.bottom), round(width)].append(path)
            groups[False, round(path.left), round(height)].append(path)
    finder = None
    for (upright, _, _), bars in groups.items():
        if len({round((bar.top if upright else bar.right) / 2) for bar in bars}) > 2:
            finder = finder or Finder(contents.runs)
            if sum(any(finder.within(grown(bar, -1, 0))) for bar in bars) < len(bars) / 2:
                yield around(bars)


def _chart_lines(contents: Contents) -> Iterator[Area]:
    """Those that rise and fall, drawn whole or stroke by stroke, and the areas under them."""
    strokes, finder = [], Finder(run for run in contents.runs if run.right - run.left > 200)
    for path in contents.paths:
        if path.segments > (5 if path.fill else 3) and path.right - path.left > 80 and path.bottom - path.top > 12:
            curves, slants, moves = _sides(path)
            coloured = not (path.fill and is_grey(path.fill))
            plotted = (slants > 2 and coloured) or (curves > 12 and not path.fill and moves == 1)
            # A diagonal watermark may be drawn in outline too, but then it has prose over it.
            if plotted and len(list(finder.within(path))) < 3:
                yield around([path])
        elif path.segments == 2 and not path.fill and path.right - path.left > 8 and _is_slanted(path):
            strokes.append(path)
    yield from (around(group) for group in clusters(strokes, 1, 1) if len(group) > 3)


def _has_pie(contents: Contents) -> bool:
    slices = []
    for path in contents.paths:
        if path.fill and path.segments > 5 and max(path.right - path.left, path.bottom - path.top) > 30:
            curves, slants, moves = _sides(path)
            if slants and (curves or slants > 8) and moves == 1:
                slices.append(path)
    pies = (around(group) for group in clusters(slices, 4, 4) if len({path.fill for path in group}) > 1)
    return any(
        pie.bottom - pie.top > 70 and 0.9 < (pie.right - pie.left) / (pie.bottom - pie.top) < 2.5 for pie in pies
    )


def _sides(path: Path) -> tuple[int, int, int]:
    """Among its first segments: the points of curves, the straight sides that slant, and the subpaths."""
    curves = slants = moves = 0
    x, y = c_float(), c_float()
    for index in range(min(path.segments, 60)):
        segment, before = raw.FPDFPath_GetPathSegment(path.handle, index), (x.value, y.value)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        kind = raw.FPDFPathSegment_GetType(segment)
        short, long = sorted((abs(x.value - before[0]), abs(y.value - before[1])))
        curves += kind == raw.FPDF_SEGMENT_BEZIERTO
        slants += kind == raw.FPDF_SEGMENT_LINETO and short > 0.02 * long
        moves += kind == raw.FPDF_SEGMENT_MOVETO
    return curves, slants, moves


def with_check_boxes(contents: Contents, words: list[Piece]) -> list[Piece]:
    """A small square is a check box if it stands alone, with no text in it and a word beside it."""
    small = [
        path for path in contents.paths if max(path.right - path.left, path.bottom - path.top) < 1.3 * _LARGEST_BOX
    ]
    if not (squares := {(round(path.left), round(path.top)): path for path in small if _is_square(path)}.values()):
        return words
    text, drawn, others = Finder(words), Finder(small), Finder(squares)
    before, after = dict[int, Piece](), dict[int, Piece]()  # by the id of a word
    for square in squares:
        side = square.right - square.left
        near = text.within(grown(square, 4 * side, 0))
        gaps = [(max(word.left - square.right, square.left - word.right), word) for word in near]
        if not gaps or any(not _coincide(square, other) for other in others.within(grown(square, 0.3 * side, 0))):
            continue  # a row of squares is for the letters of one value
        gap, label = min(gaps, key=lambda pair: pair[0])
        if gap < -1 or not any(map(str.isalnum, label.text)):
            continue
        marks = [
            path
            for path in drawn.within(grown(square, -0.25 * side, -0.25 * side))
            if not (_coincide(square, path) and _is_box(path)) and (path.fill is None or lightness(path.fill) < 200)
        ]
        sign = "☑" if marks and extent(around(marks)) > 0.1 * extent(square) else "☐"
        box = Piece(sign, square.left, label.top, square.right, label.bottom, label.order)
        (before if square.left < label.left else after)[id(label)] = box
    return [piece for word in words for piece in (before.get(id(word)), word, after.get(id(word))) if piece]


def _is_square(path: Path) -> bool:
    """A coloured one is the key of a chart."""
    side = path.right - path.left
    even = _SMALLEST_BOX < side < _LARGEST_BOX and abs(path.bottom - path.top - side) < 0.6
    return even and (path.fill is None or lightness(path.fill) > 250) and _is_box(path)


def _coincide(one: Path, other: Path) -> bool:
    return abs(one.left - other.left) + abs(centre(one) - centre(other)) + abs(middle(one) - middle(other)) < 1.5

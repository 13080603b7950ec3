"""The lines that a page draws across and down, from PDFium's path objects."""

from collections import deque
from collections.abc import Iterable, Iterator
from ctypes import c_float, c_int, c_uint
from typing import Any

from pypdfium2 import raw

from gemlet.documents.readers.pdf.pieces import Rule

Matrix = tuple[float, float, float, float, float, float]  # a to f, as in PDF
Point = tuple[float, float]
Colour = tuple[int, int, int]

_THIN = 3.2  # points: a filled box that is no thicker is a line
_SHORT = 1.5  # points: the corners and dots of a border, which word processors draw apart from its sides
_SKEW = 0.6  # points by which the ends of a line may miss being level


def drawn_rules(page: Any) -> list[Rule]:
    """For upright text: `left` is the page's x and `top` is minus its y, whatever the page's /Rotate."""
    rules: list[Rule] = []
    fills: deque[tuple[Colour, Rule]] = deque(maxlen=4)
    filled, stroked, bounds = c_int(), c_int(), [c_float() for _ in range(4)]
    for path, outer in _paths(page.raw, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject, (1, 0, 0, -1, 0, 0)):
        raw.FPDFPath_GetDrawMode(path, filled, stroked)
        stroke = _colour(raw.FPDFPageObj_GetStrokeColor, path) if stroked.value else None
        fill = _colour(raw.FPDFPageObj_GetFillColor, path) if filled.value else None
        # Most of a table's rules are thin filled boxes, whose bounds cost far less to fetch than their points.
        if fill and not stroke and not (outer[1] or outer[2]) and raw.FPDFPath_CountSegments(path) < 6:
            raw.FPDFPageObj_GetBounds(path, *bounds)
            left, right = sorted(outer[0] * x.value + outer[4] for x in bounds[::2])
            top, bottom = sorted(outer[3] * y.value + outer[5] for y in bounds[1::2])
            if min(right - left, bottom - top) <= _THIN:
                if _is_line(right - left, bottom - top):
                    rules.append(Rule(left, top, right, bottom, _is_white(fill)))
                continue
        for points, sides in _outlines(path, outer) if stroke or fill else ():
            xs, ys = zip(*points, strict=True)
            box = Rule(min(xs), min(ys), max(xs), max(ys))
            thickness, length = sorted((box.right - box.left, box.bottom - box.top))
            if not _SHORT < length < 1e6:  # nor is it when a coordinate is not a number
                continue
            if thickness <= _THIN and (colour := stroke or fill):
                if _is_line(thickness, length) and (sides or fill):
                    rules.append(box._replace(faint=True) if _is_white(colour) else box)
            elif stroke:
                rules += _square(sides, _is_white(stroke))
            elif fill and not _is_white(fill) and not any(fill == tone and _holds(area, box) for tone, area in fills):
                # Word shades a cell, and then each line of the cell again, which shows no edge.
                fills.append((fill, box))
                rules += _square([*sides, (points[-1], points[0])], faint=True)
    return rules


def turned(rules: Iterable[Rule], turns: int) -> list[Rule]:
    """For text that runs so many quarter turns clockwise from upright."""
    for _ in range(turns):
        rules = [Rule(rule.top, -rule.right, rule.bottom, -rule.left, rule.faint) for rule in rules]
    return list(rules)


def _paths(holder: Any, count: Any, get: Any, outer: Matrix) -> Iterator[tuple[Any, Matrix]]:
    """Each with the matrix of the page or form that holds it. PDFium limits how deeply forms nest."""
    for index in range(count(holder)):
        item = get(holder, index)
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_PATH:
            yield item, outer
        elif kind == raw.FPDF_PAGEOBJ_FORM:
            yield from _paths(item, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject, _matrix(item, outer))


def _matrix(item: Any, outer: Matrix) -> Matrix:
    raw.FPDFPageObj_GetMatrix(item, own := raw.FS_MATRIX())
    a, b, c, d, e, f = outer
    return (
        own.a * a + own.b * c,
        own.a * b + own.b * d,
        own.c * a + own.d * c,
        own.c * b + own.d * d,
        own.e * a + own.f * c + e,
        own.e * b + own.f * d + f,
    )


def _outlines(path: Any, outer: Matrix) -> Iterator[tuple[list[Point], list[tuple[Point, Point]]]]:
    """The points of each subpath, and its straight sides. PDFium ends a closed one with its first point."""
    a, b, c, d, e, f = _matrix(path, outer)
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


def _square(sides: Iterable[tuple[Point, Point]], faint: bool) -> Iterator[Rule]:
    """Those that run across or down."""
    for (x0, y0), (x1, y1) in sides:
        width, height = abs(x1 - x0), abs(y1 - y0)
        if min(width, height) <= _SKEW and max(width, height) > _SHORT:
            yield Rule(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1), faint)


def _colour(get: Any, path: Any) -> Colour | None:
    """None if it is transparent. A pattern has no one colour, and counts as black."""
    red, green, blue, alpha = c_uint(), c_uint(), c_uint(), c_uint(255)
    get(path, red, green, blue, alpha)
    return (red.value, green.value, blue.value) if alpha.value else None


def _is_line(width: float, height: float) -> bool:
    return max(2 * min(width, height), _SHORT) < max(width, height) < 1e6


def _is_white(colour: Colour) -> bool:
    return min(colour) > 252


def _holds(outer: Rule, inner: Rule) -> bool:
    across = outer.left - _SKEW < inner.left and inner.right < outer.right + _SKEW
    return across and outer.top - _SKEW < inner.top and inner.bottom < outer.bottom + _SKEW

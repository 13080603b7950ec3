"""What a page's paths draw other than rules: letters turned into outlines, charts, and slanted strokes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_float, c_int

from pypdfium2 import raw

from gemlet.documents.readers.pdf.areas import Area, Finder, around, clusters, grown, middle
from gemlet.documents.readers.pdf.objects import Contents, Path
from gemlet.documents.readers.pdf.pieces import Piece, Rule
from gemlet.documents.readers.pdf.strokes import turned

_NUMBER = re.compile(r"\W{0,2}\d[\d.,]*\S{0,2}")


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


def is_box(path: Path) -> bool:
    """Whether it is an upright rectangle with a drawn edge."""
    raw.FPDFPath_GetDrawMode(path.handle, c_int(), stroked := c_int())
    return bool(stroked.value) and 4 <= path.segments <= 6 and _sides(path) == (0, 0, 1)


def has_chart(contents: Contents, words: list[Piece]) -> bool:
    """A pie, or bars or lines with figures near them. `words` are upright."""
    if _has_pie(contents):
        return True
    if not (areas := [*_bars(contents), *_lines(contents)]):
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


def _lines(contents: Contents) -> Iterator[Area]:
    """Those that rise and fall, drawn whole or stroke by stroke, and the areas under them."""
    strokes, finder = [], Finder(run for run in contents.runs if run.right - run.left > 200)
    for path in contents.paths:
        if path.segments > (5 if path.fill else 3) and path.right - path.left > 80 and path.bottom - path.top > 12:
            curves, slants, moves = _sides(path)
            plotted = (slants > 2 and not _is_grey(path)) or (curves > 12 and not path.fill and moves == 1)
            # A diagonal watermark may be drawn in outline too, but then it has prose over it.
            if plotted and len(list(finder.within(path))) < 3:
                yield around([path])
        elif path.segments == 2 and not path.fill and path.right - path.left > 8 and _is_slanted(path):
            strokes.append(path)
    yield from (around(group) for group in clusters(strokes, 1, 1) if len(group) > 3)


def _is_grey(path: Path) -> bool:
    """As the letters of a drawn watermark are."""
    return path.fill is not None and (max(path.fill[:3]) - min(path.fill[:3]) < 30 or path.fill[3] < 255)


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

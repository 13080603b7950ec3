"""Takes out the text that a page holds but does not show, and the copies of text that is drawn twice."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from ctypes import c_double, c_float
from itertools import islice, pairwise, product

from pypdfium2 import raw

from gemlet.documents.readers.pdf.geometry import Area, Finder, Placed, around, centre, extent, grown, shared
from gemlet.documents.readers.pdf.objects import Colour, Contents, Drawn, Path, Run, lightness, without

WHITE = (255, 255, 255, 255)
_PIXELS = 2000  # along the longer side of what is rendered, at most
_CELL = 10  # points
_ALIKE = 12  # of 255: tones that differ by no more cannot be told apart

Glyph = tuple[int, float]  # its character, and the x at which it starts

_LOOKS = 32  # runs that overlap one other
_SHIFTS = 7  # more than the runs that PDFium looks back over for one that is repeated


def remove_unseen(contents: Contents, pictures: list[Area]) -> list[Area]:
    """Invisible text stays if it is what OCR found in one of `pictures`. Returns those that have such text."""
    contents.remove(run for run in contents.runs if not shared(run, contents.area))
    transcribed, kept = [], set()
    finder = Finder(contents.runs if pictures else [])
    for picture in pictures:
        runs = list(finder.within(picture))
        invisible = [run for run in runs if not run.colour[3]]
        if _amount(invisible) > _amount(runs) / 4 and (len(invisible) == len(runs) or len(invisible) > 1):
            transcribed.append(picture)
            kept.update(invisible)
    contents.remove(run for run in contents.runs if not run.colour[3] and run not in kept)
    _remove_covered(contents)
    return transcribed


def remove_copies(contents: Contents) -> None:
    """Of runs of one size in nearly one place, the last stays: the others are its shadow, or make it look bold."""
    copies, copied = _copies(contents.runs)
    if not copies:
        return
    if parts := _fragments(contents):
        contents.remove(parts)
        copies, copied = _copies(contents.runs)
    copies += [run for run, after in pairwise(contents.runs) if run in copied and _starts(run, after)]
    for run in copied:
        _drop_replacement(run)
    contents.remove(copies)


def _copies(runs: list[Run]) -> tuple[list[Run], set[Run]]:
    """Those that a later run repeats, and those later runs."""
    kept: dict[tuple[float, float], list[Run]] = {}  # by squares of `_CELL`
    copies, copied = [], set()
    for run in reversed(runs):
        left, top, size = run.left, run.top, run.size
        # No narrow letter is so near to the next.
        reach = min(size * (0.3 if run.right - left > size and run.bottom - top > 0.4 * size else 0.14), _CELL)
        columns = {(left - reach) // _CELL, left // _CELL, (left + reach) // _CELL}
        rows = {(top - reach) // _CELL, top // _CELL, (top + reach) // _CELL}
        near = [other for square in product(columns, rows) if square in kept for other in kept[square][-16:]]
        if near and (original := next((other for other in near if _is_copy(run, other, reach)), None)):
            copies.append(run)
            copied.add(original)
        else:
            kept.setdefault((left // _CELL, top // _CELL), []).append(run)
    return copies, copied


def backgrounds(contents: Contents) -> dict[Run, Colour | None]:
    """The colour that each run is written on, if that is not bare paper. A picture has None."""
    finder, found = Finder(contents.runs), dict[Run, Colour | None]()
    # The rectangle of a drawn watermark says little about where its ink is.
    fills = [path for path in _fills(contents) if path.segments < 7 or (path.fill and lightness(path.fill) < 185)]
    for item in sorted([*fills, *contents.images, *contents.shadings], key=lambda item: item.order):
        for run in finder.within(item):
            if item.order < run.order and item.left < centre(run) < item.right:
                found[run] = item.fill if isinstance(item, Path) else None
    return found


def _amount(runs: list[Run]) -> float:
    return sum(max(run.right - run.left, run.bottom - run.top) / run.size for run in runs)


def _is_copy(run: Run, other: Run, reach: float) -> bool:
    across, down = run.left - other.left, run.top - other.top
    if abs(across) > reach or abs(down) > reach or run.font != other.font or run.right == run.left:
        return False
    return abs(run.right - other.right - across) < 0.02 and abs(run.bottom - other.bottom - down) < 0.02


def _starts(run: Run, after: Run) -> bool:
    """Word writes the last copy of a bold run together with the text that follows it."""
    reach = 0.05 * run.size
    within = after.top - reach < run.top and run.bottom < after.bottom + reach and run.right < after.right + reach
    return within and abs(run.left - after.left) < reach and (run.font, run.size) == (after.font, after.size)


def _drop_replacement(run: Run) -> None:
    """Of several runs that are marked with one /ActualText, PDFium may give only the first glyph."""
    for index in reversed(range(raw.FPDFPageObj_CountMarks(run.handle))):
        mark = raw.FPDFPageObj_GetMark(run.handle, index)
        if raw.FPDFPageObjMark_GetParamValueType(mark, b"ActualText") == raw.FPDF_OBJECT_STRING:
            raw.FPDFPageObj_RemoveMark(run.handle, mark)


def _fills(contents: Contents) -> list[Path]:
    return [path for path in contents.paths if path.fill and min(path.right - path.left, path.bottom - path.top) > 3]


def _alike(one: Colour, other: Colour | None) -> bool:
    if other is None or abs(one[1] - other[1]) > _ALIKE:
        return False
    return abs(one[0] - other[0]) <= _ALIKE and abs(one[2] - other[2]) <= _ALIKE


def _suspects(contents: Contents) -> Iterator[tuple[Run, Placed]]:
    """Each run that may not show, with where: under a box, on its own colour, or in a layer."""
    fills = _fills(contents)
    under = backgrounds(contents) if fills or contents.images or contents.shadings else {}
    finder = Finder(run for run in contents.runs if fills and run.colour[3])
    for run in contents.runs:
        # A font that this machine lacks paints nothing, and would always seem hidden.
        if (run.layered or _alike(run.colour, under.get(run, WHITE))) and run.colour[3] and not run.inkless:
            yield run, run
    for fill in fills:
        for run in finder.within(fill):
            if fill.order > run.order:
                hides = not raw.FPDFPageObj_HasTransparency(fill.handle)
            else:
                hides = _alike(run.colour, fill.fill) and not run.inkless and not _alike(run.colour, WHITE)
            if hides and min(fill.bottom, run.bottom) - max(fill.top, run.top) >= 0.65 * (run.bottom - run.top):
                yield run, fill


def _remove_covered(contents: Contents) -> None:
    """Text is hidden only if the page looks the same without it, which is tried only where that seems likely."""
    suspects = [(run, part) for run, cover in _suspects(contents) if (part := shared(run, cover))]
    area = suspects and shared(grown(around(part for _, part in suspects), 2, 2), contents.area)
    if not area:
        return
    scale = min(3, _PIXELS / max(area.right - area.left, area.bottom - area.top, 1))
    before = contents.render(area, scale)
    with without(list[Drawn]({run for run, _ in suspects})):
        changed = abs(before.astype("int16") - contents.render(area, scale)) > _ALIKE
    hidden = []
    for run, part in suspects:
        whole = extent(part) >= extent(run) and part.right - part.left >= run.right - run.left
        # The edge of a box is blurred, and a glyph may stick out from under it.
        inner = part if whole else grown(part, -1.5 / scale, -1.5 / scale)
        left, right = (max(round((x - area.left) * scale), 0) for x in (inner.left, inner.right))
        top, bottom = (max(round((y - area.top) * scale), 0) for y in (inner.top, inner.bottom))
        if changed[top : bottom + 1, left : right + 1].any():
            continue
        if whole:
            hidden.append(run)
        elif left < right:
            run.covered += (grown(part, 0, 0.3 * run.size),)
    contents.remove(hidden)
    for run in contents.runs:
        if run.covered:
            _nudge(run)


def _nudge(run: Run) -> None:
    """PDFium omits a glyph that lies on an identical one, and so would drop the 50 from a 650 typed over 950."""
    raw.FPDFTextObj_GetFontSize(run.handle, size := c_float())
    raw.FPDFPageObj_GetMatrix(run.handle, matrix := raw.FS_MATRIX())
    raw.FPDFPageObj_Transform(run.handle, 1, 0, 0, 1, 0.1 * size.value * matrix.c, 0.1 * size.value * matrix.d)


def _fragments(contents: Contents) -> set[Run]:
    """Upright runs whose every glyph a longer run has in the same place.

    A printer driver that paints in bands draws again the glyphs that reach into the next band.
    """
    runs = [run for run in contents.runs if not run.angle and not run.covered]
    wide = [run for run in runs if run.right - run.left > run.size]
    finder = Finder(runs if wide else [])
    pairs = [(run, whole) for whole in wide for run in islice(finder.within(whole), _LOOKS) if _lies_in(run, whole)]
    if not pairs:
        return set()
    glyphs = _glyphs(contents, {run for pair in pairs for run in pair})
    return {run for run, whole in pairs if _repeats(glyphs[run], glyphs[whole], 0.02 * run.size)}


def _lies_in(run: Run, whole: Run) -> bool:
    if run is whole or run.left < whole.left - 0.1 or (run.font, run.colour) != (whole.font, whole.colour):
        return False
    area = grown(whole, 0.1, 0.1)
    return run.right < area.right and area.top < run.top and run.bottom < area.bottom


def _repeats(part: list[Glyph], whole: list[Glyph], slack: float) -> bool:
    rest = iter(whole)
    return 0 < len(part) < len(whole) and all(
        any(code == other and abs(x - at) < slack for other, at in rest) for code, x in part
    )


def _glyphs(contents: Contents, runs: set[Run]) -> dict[Run, list[Glyph]]:
    """PDFium omits a glyph that lies on an identical one, so the runs are moved apart while it looks."""
    matrices = {run: raw.FS_MATRIX() for run in sorted(runs, key=lambda run: run.order)}
    for at, (run, matrix) in enumerate(matrices.items()):
        raw.FPDFPageObj_GetMatrix(run.handle, matrix)
        shift = 3 * (at % _SHIFTS) * (run.bottom - run.top + run.size)
        raw.FPDFPageObj_Transform(run.handle, 1, 0, 0, 1, 0, shift)
    owners, found = {bytes(run.handle): run for run in runs}, defaultdict[Run, list[Glyph]](list)
    x, y = c_double(), c_double()
    with closing(contents.page.get_textpage()) as layer:
        for at in range(raw.FPDFText_CountChars(layer.raw)):
            owner = owners.get(bytes(raw.FPDFText_GetTextObject(layer.raw, at)))
            if owner and (code := raw.FPDFText_GetUnicode(layer.raw, at)) > 32:
                raw.FPDFText_GetCharOrigin(layer.raw, at, x, y)
                found[owner].append((code, x.value))
    for run, matrix in matrices.items():
        raw.FPDFPageObj_SetMatrix(run.handle, matrix)
    return found

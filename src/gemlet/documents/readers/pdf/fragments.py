"""Parts of a run that are drawn again. A printer driver that paints in bands repeats the glyphs that reach the next."""

from collections import defaultdict
from contextlib import closing
from ctypes import c_double
from itertools import islice

from pypdfium2 import raw

from gemlet.documents.readers.pdf.areas import Finder, grown
from gemlet.documents.readers.pdf.objects import Contents, Run

Glyph = tuple[int, float]  # its character, and the x at which it starts

_LOOKS = 32  # runs that overlap one other
_SHIFTS = 7  # more than the runs that PDFium looks back over for one that is repeated


def fragments(contents: Contents) -> set[Run]:
    """Upright runs whose every glyph a longer run has in the same place."""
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
    """PDFium omits a glyph that lies on its like, so the runs are moved apart while it looks."""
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

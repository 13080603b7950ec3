"""Text that lies across a page and belongs to none of its sentences."""

from collections import defaultdict
from contextlib import closing
from itertools import groupby

from pypdfium2 import raw

from gemlet.documents.readers.pdf.geometry import Finder, Piece, around, extent, grown, shared
from gemlet.documents.readers.pdf.hidden import WHITE, backgrounds
from gemlet.documents.readers.pdf.objects import Colour, Contents, Drawn, Run, is_grey, lightness, without
from gemlet.documents.readers.pdf.words import characters, repaired

_SLANT = 9  # degrees from a quarter turn; the text of a crooked scan is nearer
_LARGE = 32  # points


def take_watermarks(contents: Contents) -> list[Piece]:
    """Removes them from the page, and returns each of their lines once. Slanted labels go the same way."""
    marks = {run for run in contents.runs if _SLANT < run.angle % 90 < 90 - _SLANT}
    marks.update(_pale_marks(contents, [run for run in contents.runs if run not in marks]))
    if not marks:
        return []
    by_handle = {bytes(run.handle): run for run in marks}
    with without([run for run in contents.runs if run not in marks]), closing(contents.page.get_textpage()) as layer:
        text = characters(layer.raw)
        owners = [by_handle.get(bytes(raw.FPDFText_GetTextObject(layer.raw, at))) for at in range(len(text))]
    lines: list[tuple[list[str], list[Drawn]]] = []
    last = None
    for run, pairs in groupby(zip(owners, text, strict=True), lambda pair: pair[0]):
        if run and not (last and abs(run.angle - last.angle) < 30 and shared(grown(last, *[0.6 * run.size] * 2), run)):
            lines.append(([], []))
        if lines:
            lines[-1][0].extend(character for _, character in pairs)
            lines[-1][1].extend([run] if run else [])
        last = run or last
    contents.remove(marks)
    found: dict[str, Piece] = {}
    for letters, runs in lines:
        if line := _once(" ".join(repaired("".join(letters)).split())):
            found.setdefault(line, Piece(line, *around(runs)[:4], 0))
    return list(found.values())


def _once(line: str) -> str:
    """Tiles that touch read as one line."""
    period = f"{line} {line} ".find(f"{line} ", 1)
    return line[: period - 1] if period > 3 else line


def _pale_marks(contents: Contents, runs: list[Run]) -> list[Run]:
    """Pale text of one look is a watermark if it lies over other text, or if it is large and on bare paper."""
    looks: dict[tuple[Colour, int], list[Run]] = defaultdict(list)
    plain = []
    for run in runs:
        if run.colour[3] and lightness(run.colour) > (110 if run.size >= _LARGE else 145):
            looks[run.colour, round(run.size)].append(run)
        else:
            plain.append(run)
    if not looks or not plain:
        return []
    finder, under = Finder(plain), backgrounds(contents)
    marks = []
    for (colour, size), group in looks.items():
        # A light title is often large, but then it has a dark ground, or a colour.
        bare = all(under.get(run, WHITE) == WHITE for run in group)
        crossing = sum(any(_crosses(run, other) for other in finder.within(run)) for run in group)
        if crossing > len(group) / 12 or (size >= _LARGE and is_grey(colour) and bare and lightness(colour) > 170):
            marks += group
    return marks


def _crosses(run: Run, other: Run) -> bool:
    common = shared(run, other)
    return common is not None and extent(common) > min(0.5 * extent(run), 0.5 * extent(other), other.size**2)

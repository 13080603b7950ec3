"""The parts of a page that show something which its text lacks: scans, pictures, outlines and garbled fonts."""

import zlib
from collections.abc import Hashable, Iterator, Sequence
from ctypes import create_string_buffer
from dataclasses import dataclass, field
from typing import Any

from pypdfium2 import raw

from gemlet.documents.readers import ocr
from gemlet.documents.readers.pdf.geometry import (
    Area,
    Finder,
    Piece,
    around,
    clusters,
    extent,
    grown,
    middle,
    shared,
    turned,
)
from gemlet.documents.readers.pdf.objects import Contents, Drawn, Path, Run, without
from gemlet.documents.readers.pdf.paths import outlines

_SCAN_PIXELS = 2000  # along a page's longer side
_APART = 12  # pictures on a page that OCR reads one by one; more are read together

Group = Sequence[Drawn]


@dataclass
class Picture:
    area: Area
    scale: float
    is_scan: bool  # it is most of the page, or all that the page has
    pixels: Any  # until OCR has read them; None without OCR
    pieces: list[Piece] = field(default_factory=list)
    turn: int = 0  # of `pieces`
    shows_more: bool = True  # whether it shows something that `pieces` lack

    def read(self, turn: int) -> None:
        """`turn` is the likeliest."""
        if self.pixels is None:
            return
        found, self.pixels = ocr.recognise(self.pixels, turn), None
        self.turn, self.shows_more = found.turn, found.share < (0.25 if self.is_scan else 0.6)
        (corner,), scale = turned([self.area], found.turn), self.scale
        for piece in found.pieces:
            left, right = (corner.left + x / scale for x in (piece.left, piece.right))
            top, bottom = (corner.top + y / scale for y in (piece.top, piece.bottom))
            self.pieces.append(Piece(piece.text, left, top, right, bottom, piece.order))


PictureCache = dict[Hashable, Picture | None]  # so that a letterhead or a background is looked at once in a document


def groups_of(contents: Contents) -> list[Group]:
    """Printer drivers cut a picture into strips. What lies on a background is not part of it."""
    large = {image for image in contents.images if extent(image) > 0.7 * extent(contents.area)}
    small = (image for image in contents.images if image not in large)
    return [*clusters(large, 1, 1), *clusters(small, 1, 1), *outlines(contents)]


def pictures_of(contents: Contents, groups: list[Group], garbled: list[Run], known: PictureCache) -> list[Picture]:
    """Logos, icons and backgrounds are left out."""
    if not groups and not garbled:
        return []
    unreadable = set(garbled)
    typed = [run for run in contents.runs if run not in unreadable]
    finder = Finder(typed)
    wanted: list[Group] = [*clusters(garbled, 60, 30)]
    ornaments: list[Drawn] = []
    for group in groups:
        if _is_ornament(contents, around(group), finder):
            ornaments += group
        elif not _is_over(group, finder):
            wanted.append(group)
    pictures: list[Picture] = []
    for group in _merged(wanted):
        # Letters without curves, such as a final "l.", are not recognised as letters, so outlines get a wider margin.
        drawn = any(isinstance(item, Path) for item in group)
        if not (area := shared(grown(around(group), 12 if drawn else 2, 2), contents.area)):
            continue
        key = tuple(map(_identity, group)) if unreadable.isdisjoint(group) else object()
        if key not in known:
            with without([*typed] if drawn else [*typed, *contents.paths]):
                # A compressed scan may be a blank background under very many small pictures.
                with without([item for item in ornaments if len(ornaments) < 20 and not isinstance(item, Path)]):
                    shows = not unreadable.isdisjoint(group) or _has_detail(contents, area, finder)
                known[key] = picture_of(contents, area) if shows else None
        pictures += filter(None, [known[key]])
    return pictures


def picture_of(contents: Contents, area: Area) -> Picture:
    whole = contents.area
    scale = _SCAN_PIXELS / max(whole.right - whole.left, whole.bottom - whole.top, 1)
    pixels = contents.render(area, scale) if ocr.installed() else None
    return Picture(area, scale, extent(area) > 0.4 * extent(whole), pixels)


def _merged(groups: list[Group]) -> Iterator[Group]:
    """Those that overlap become one, so that nothing is read twice."""
    if len(groups) > _APART:
        yield [item for group in groups for item in group]
        return
    areas = {Drawn(None, 0, *grown(around(group), 2, 2)[:4]): group for group in groups}
    for cluster in clusters(areas, 0, 0):
        yield [item for area in cluster for item in areas[area]]


def _is_ornament(contents: Contents, area: Area, finder: Finder[Run]) -> bool:
    """An icon, a rule, or a logo, which is small and squat, or in the top or bottom margin."""
    page = contents.area
    width, height, page_height = area.right - area.left, area.bottom - area.top, page.bottom - page.top
    if width < 24 or height < 6 or (width < 90 and height > 0.5 * width and height < 90):
        return True
    if width > 0.45 * (page.right - page.left) or height > 0.12 * page_height:
        return False
    if middle(area) < page.top + 0.15 * page_height:
        return not any(finder.within(area._replace(top=page.top, bottom=area.top)))
    return middle(area) > page.bottom - 0.1 * page_height


def _is_over(group: Group, finder: Finder[Run]) -> bool:
    """Some programs put the text that their OCR found behind the scan."""
    last = max(item.order for item in group)
    behind = {round(run.bottom) for run in finder.within(around(group)) if run.order < last}
    return len(group) < 4 and len(behind) > 8


def _identity(item: Drawn) -> Hashable:
    place = round(item.left), round(item.top), round(item.right), round(item.bottom)
    size = raw.FPDFImageObj_GetImageDataRaw(item.handle, None, 0)
    if not size:
        return object()
    raw.FPDFImageObj_GetImageDataRaw(item.handle, data := create_string_buffer(size), size)
    return place, size, zlib.crc32(data)


def _has_detail(contents: Contents, area: Area, finder: Finder[Run]) -> bool:
    """Whether it has the sharp edges of writing. Under typed text, a photograph or a pale picture is a background."""
    import numpy as np

    scale = min(2, 1200 / max(area.right - area.left, area.bottom - area.top, 1))
    grey = contents.render(area, scale)[..., 1].astype(np.int16)
    edges = np.diff((abs(np.diff(grey)) > 32).astype(np.int8)) > 0
    over = list(finder.within(area))
    if np.count_nonzero(edges.sum(1) >= (7 if over else 5)) < 4:
        return False
    if len(over) < 5:
        return True
    # A photographed page has no even background, but text that is stamped on it covers few of its lines.
    lines = {round(middle(run) / run.size): run.size for run in over}
    paper = np.mean(abs(grey - np.median(grey)) < 32) > 0.6
    return bool(grey.min() < 170 and (paper or sum(lines.values()) < 0.15 * (area.bottom - area.top)))

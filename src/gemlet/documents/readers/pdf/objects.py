"""What a page is drawn with: its runs of text, its paths and its images, each with its place and its look."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from ctypes import c_float, c_int, c_uint, c_ulong, create_string_buffer
from dataclasses import dataclass, field
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from gemlet.documents.readers.pdf.geometry import Area

Colour = tuple[int, int, int, int]  # red, green, blue and opacity
_UNSEEN_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_STROKED_MODES = (raw.FPDF_TEXTRENDERMODE_STROKE, raw.FPDF_TEXTRENDERMODE_STROKE_CLIP)
_LAYER = "OC\0".encode("utf-16-le")


@dataclass(slots=True, eq=False)
class Drawn:
    handle: Any
    order: int  # later ones are painted over earlier ones
    left: float
    top: float
    right: float
    bottom: float


@dataclass(slots=True, eq=False)
class Path(Drawn):
    fill: Colour | None
    segments: int


@dataclass(slots=True, eq=False)
class Run(Drawn):
    """Text in one font and colour. Its rectangle is that of its ink."""

    colour: Colour  # with no opacity if it is not painted
    size: float
    angle: float  # in degrees, clockwise
    font: str
    layered: bool  # it is in a layer, which may be switched off
    inkless: bool  # its glyphs are spaces, or missing from its font
    covered: tuple[Area, ...] = ()  # the parts of it that cannot be seen

    @property
    def turn(self) -> int:
        return round(self.angle / 90) % 4


@dataclass
class Contents:
    page: Any
    area: Area  # that is shown
    runs: list[Run] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    images: list[Drawn] = field(default_factory=list)
    shadings: list[Drawn] = field(default_factory=list)

    def remove(self, runs: Iterable[Run]) -> None:
        """From `runs`, from the page's text and from its picture. The file is not changed."""
        if removed := set(runs):
            switch(removed, on=False)
            for run in removed:  # PDFium omits a run that repeats one in the same place, even one that is off
                raw.FPDFPageObj_Transform(run.handle, 0, 0, 0, 0, -1e6, -1e6)
            self.runs = [run for run in self.runs if run not in removed]

    def render(self, area: Area, scale: float) -> Any:
        """[height, width, 3], blue first, upright whatever the page's /Rotate. `area` lies within the page."""
        import numpy as np

        whole = self.area
        margins = area.left - whole.left, whole.bottom - area.bottom, whole.right - area.right, area.top - whole.top
        crop = [math.floor(margin * scale) / scale - 1e-6 for margin in margins]
        try:
            bitmap = self.page.render(scale, -self.page.get_rotation() % 360, crop)
        except ValueError:  # it is less than a pixel
            return np.full((1, 1, 3), 255, np.uint8)
        with closing(bitmap):
            return bitmap.to_numpy()[..., :3].copy()


def lightness(colour: Colour) -> float:
    """On white, from 0 to 255."""
    red, green, blue, opacity = colour
    return 255 - (255 - 0.3 * red - 0.59 * green - 0.11 * blue) * opacity / 255


def is_grey(colour: Colour) -> bool:
    """Grey or translucent, as watermarks are."""
    return max(colour[:3]) - min(colour[:3]) < 30 or colour[3] < 255


def switch(items: Iterable[Drawn], on: bool) -> None:
    for item in items:
        raw.FPDFPageObj_SetIsActive(item.handle, on)


@contextmanager
def without(items: list[Drawn]) -> Iterator[None]:
    switch(items, on=False)
    try:
        yield
    finally:
        switch(items, on=True)


def contents_of(page: Any) -> Contents:
    left, bottom, right, top = page.get_bbox()
    contents = Contents(page, Area(left, -top, right, -bottom))
    reader = _ObjectReader()
    for order, (item, kind, outer) in enumerate(walk(page)):
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            if run := reader.run(item, order, outer):
                contents.runs.append(run)
        elif kind == raw.FPDF_PAGEOBJ_PATH:
            contents.paths.append(reader.path(item, order, outer))
        else:
            drawn = Drawn(item, order, *reader.bounds(item, outer))
            (contents.images if kind == raw.FPDF_PAGEOBJ_IMAGE else contents.shadings).append(drawn)
    return contents


def walk(page: Any, outer: Any = None) -> Iterator[tuple[Any, int, Any]]:
    """Each object with its kind, and the matrix of the forms that hold it, followed by `outer`."""
    return _walk(page.raw, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject, outer)


def _walk(holder: Any, count: Any, get: Any, outer: Any) -> Iterator[tuple[Any, int, Any]]:
    """PDFium limits how deeply forms nest."""
    for index in range(count(holder)):
        item = get(holder, index)
        if (kind := raw.FPDFPageObj_GetType(item)) == raw.FPDF_PAGEOBJ_FORM:
            yield from _walk(item, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject, matrix_of(item, outer))
        else:
            yield item, kind, outer


def matrix_of(item: Any, outer: Any) -> Any:
    raw.FPDFPageObj_GetMatrix(item, matrix := raw.FS_MATRIX())
    own = pdfium.PdfMatrix.from_raw(matrix)
    return own.multiply(outer) if outer else own


class _ObjectReader:
    """Asks PDFium about objects, through buffers that are made once for thousands of them."""

    def __init__(self) -> None:
        self._sides = c_float(), c_float(), c_float(), c_float()
        self._channels = c_uint(), c_uint(), c_uint(), c_uint()
        self._modes = c_int(), c_int()
        self._size, self._matrix, self._length = c_float(), raw.FS_MATRIX(), c_ulong()
        self._name = (raw.FPDF_WCHAR * 3)()
        self._fonts: dict[bytes, str] = {}

    def bounds(self, item: Any, outer: Any) -> tuple[float, float, float, float]:
        a, b, c, d = self._sides
        raw.FPDFPageObj_GetBounds(item, a, b, c, d)
        sides = a.value, b.value, c.value, d.value
        left, bottom, right, top = outer.on_rect(*sides) if outer else sides
        return (left, -top, right, -bottom) if math.isfinite(left + top + right + bottom) else (0, 0, 0, 0)

    def path(self, item: Any, order: int, outer: Any) -> Path:
        raw.FPDFPath_GetDrawMode(item, *self._modes)
        fill = self._colour(raw.FPDFPageObj_GetFillColor, item) if self._modes[0].value else None
        return Path(item, order, *self.bounds(item, outer), fill, raw.FPDFPath_CountSegments(item))

    def run(self, item: Any, order: int, outer: Any) -> Run | None:
        """None if it is only spaces."""
        font, mode = raw.FPDFTextObj_GetFont(item), raw.FPDFTextObj_GetTextRenderMode(item)
        bounds = self.bounds(item, outer)
        if inkless := min(bounds[2] - bounds[0], bounds[3] - bounds[1]) < 0.01:
            if raw.FPDFFont_GetIsEmbedded(font) == 1 and mode not in _UNSEEN_MODES:
                return None
            _give_width(item, mode)
        paint = raw.FPDFPageObj_GetStrokeColor if mode in _STROKED_MODES else raw.FPDFPageObj_GetFillColor
        colour = (0, 0, 0, 0) if mode in _UNSEEN_MODES else self._colour(paint, item)
        if mode == raw.FPDF_TEXTRENDERMODE_FILL_STROKE and not colour[3]:
            colour = self._colour(raw.FPDFPageObj_GetStrokeColor, item)
        raw.FPDFTextObj_GetFontSize(item, self._size)
        raw.FPDFPageObj_GetMatrix(item, self._matrix)
        x, y = self._matrix.a * self._size.value, self._matrix.b * self._size.value
        if outer:
            x, y = x * outer.a + y * outer.c, x * outer.b + y * outer.d
        if not 0 < (size := math.hypot(x, y)) < math.inf:
            x, y, size = 1, 0, 1
        angle = math.degrees(math.atan2(-y, x))
        return Run(item, order, *bounds, colour, size, angle, self._font(font), self._in_layer(item), inkless)

    def _colour(self, get: Any, item: Any) -> Colour:
        red, green, blue, opacity = self._channels
        if not get(item, red, green, blue, opacity):
            return 0, 0, 0, 255
        return red.value, green.value, blue.value, opacity.value

    def _font(self, font: Any) -> str:
        if (key := bytes(font)) not in self._fonts:
            name = create_string_buffer(256)
            raw.FPDFFont_GetBaseFontName(font, name, len(name))
            self._fonts[key] = name.value.decode("latin-1").rpartition("+")[2]
        return self._fonts[key]

    def _in_layer(self, item: Any) -> bool:
        for index in range(raw.FPDFPageObj_CountMarks(item)):
            raw.FPDFPageObjMark_GetName(raw.FPDFPageObj_GetMark(item, index), self._name, len(_LAYER), self._length)
            if self._length.value == len(_LAYER) and bytes(self._name) == _LAYER:
                return True
        return False


def _give_width(item: Any, mode: int) -> None:
    """PDFium's text omits a run with no ink, as a lone glyph has if neither the file nor this machine has its font.

    Its rectangle is worked out again when it is transformed, and that of stroked text includes the pen.
    """
    raw.FPDFTextObj_SetTextRenderMode(item, raw.FPDF_TEXTRENDERMODE_STROKE)
    raw.FPDFPageObj_SetStrokeWidth(item, 1)
    raw.FPDFPageObj_Transform(item, 1, 0, 0, 1, 0, 0)
    raw.FPDFTextObj_SetTextRenderMode(item, mode)

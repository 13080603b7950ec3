"""What a PDF keeps apart from a page's own content: form fields, text boxes, stamps and strokes of a reviewer's pen."""

from ctypes import byref
from typing import Any, NamedTuple

from pypdfium2 import raw

from gemlet.documents.readers.pdf.geometry import Area

# Those that may hold text, cover it or cross it out.
_DRAWN = (
    raw.FPDF_ANNOT_WIDGET,
    raw.FPDF_ANNOT_FREETEXT,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_WATERMARK,
    raw.FPDF_ANNOT_SQUARE,
    raw.FPDF_ANNOT_LINE,
    raw.FPDF_ANNOT_INK,
)
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


class Annotations(NamedTuple):
    struck_out: list[Area]
    values: list[tuple[str, Area]]  # of check boxes, and of fields that leave it to the viewer to draw them


def annotated_page(document: Any, index: int) -> tuple[Any, Annotations]:
    """The page, with the annotations that draw something made part of its content."""
    page, found, drawn = document[index], Annotations([], []), False
    for number in range(raw.FPDFPage_GetAnnotCount(page.raw)):
        annotation = raw.FPDFPage_GetAnnot(page.raw, number)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_LINK or _is_taken(annotation, kind, found):
            raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
        else:
            drawn = drawn or kind in _DRAWN
        raw.FPDFPage_CloseAnnot(annotation)
    if not drawn:
        return page, found
    # Flattening takes a page that inherits its size for one of US Letter.
    shown = page.get_bbox()
    page.set_mediabox(*shown)
    page.set_cropbox(*shown)
    page.set_artbox(*shown)
    raw.FPDFPage_Flatten(page.raw, raw.FLAT_NORMALDISPLAY)
    page.close()
    return document[index], found


def _is_taken(annotation: Any, kind: int, found: Annotations) -> bool:
    """Adds it to `found` if that says all that it shows."""
    if raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
        return True
    if kind == raw.FPDF_ANNOT_STRIKEOUT:
        count = raw.FPDFAnnot_CountAttachmentPoints(annotation)
        found.struck_out.extend([_quadrilateral(annotation, index) for index in range(count)] or [_area(annotation)])
        return True
    if kind == raw.FPDF_ANNOT_WIDGET and (state := _string(annotation, b"AS")):
        found.values.append(("☐" if state == "Off" else "☑", _area(annotation)))
        return True
    typed = {raw.FPDF_ANNOT_WIDGET: b"V", raw.FPDF_ANNOT_FREETEXT: b"Contents"}.get(kind)
    if not typed or raw.FPDFAnnot_GetAP(annotation, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL, None, 0) > 2:
        return False
    if value := " ".join(_string(annotation, typed).split()):
        if _string(annotation, b"FT") == "Btn":
            value = "☐" if value == "Off" else "☑"
        found.values.append((value, _area(annotation)))
    return True


def _string(annotation: Any, key: bytes) -> str:
    size = raw.FPDFAnnot_GetStringValue(annotation, key, None, 0)
    units = (raw.FPDF_WCHAR * (size // 2))()
    raw.FPDFAnnot_GetStringValue(annotation, key, units, size)
    return bytes(units)[:-2].decode("utf-16-le", "replace")


def _area(annotation: Any) -> Area:
    raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF())
    return _spanning((box.left, box.right), (box.top, box.bottom))


def _quadrilateral(annotation: Any, index: int) -> Area:
    raw.FPDFAnnot_GetAttachmentPoints(annotation, index, byref(at := raw.FS_QUADPOINTSF()))
    return _spanning((at.x1, at.x2, at.x3, at.x4), (at.y1, at.y2, at.y3, at.y4))


def _spanning(xs: tuple[float, ...], ys: tuple[float, ...]) -> Area:
    return Area(min(xs), -max(ys), max(xs), -min(ys))

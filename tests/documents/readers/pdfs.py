"""Small PDFs, written by reportlab."""

import io
from collections.abc import Callable, Iterable
from ctypes import c_float

import pypdfium2
from pypdfium2 import raw
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont, stringWidth
from reportlab.pdfgen.canvas import Canvas

from gemlet.documents import read_bytes

registerFont(UnicodeCIDFont("STSong-Light"))  # which is not embedded
HELVETICA = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"

Placed = Iterable[tuple[float, float, str]]  # x, y from the bottom, text; in the order in which they are stored


def pdf(*pages: Placed | Callable[[Canvas], None], **options) -> bytes:
    canvas = Canvas(file := io.BytesIO(), **options)
    for page in pages:
        canvas.setFont("Helvetica", 10)
        if callable(page):
            page(canvas)
        else:
            for x, y, text in page:
                canvas.drawString(x, y, text)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def by_hand(content: bytes, font=HELVETICA, filters=b"", page=b"", resources=b"", catalog=b"", more=()) -> bytes:
    """One page, for what reportlab will not write. The font is /F, and `more` objects are numbered from 6."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalog,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>%s>>%s>>"
        % (resources, page),
        b"<</Length %d%s>>\nstream\n%s\nendstream" % (len(content), filters, content),
        font,
        *more,
    ]
    data, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    return data + table + b"trailer<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % (len(objects) + 1, len(data))


def picture(data: bytes):
    return pypdfium2.PdfDocument(data)[0].render(scale=2).to_pil()


def outline(canvas: Canvas, x: float, y: float, text: str) -> None:
    """Draws each letter as a filled path."""
    with pypdfium2.PdfDocument.new() as document:
        font = raw.FPDFText_LoadStandardFont(document, b"Helvetica")
        for at, letter in enumerate(text):
            glyph, path, curve = raw.FPDFFont_GetGlyphPath(font, ord(letter), 10), canvas.beginPath(), []
            for index in range(raw.FPDFGlyphPath_CountGlyphSegments(glyph)):
                segment = raw.FPDFGlyphPath_GetGlyphPathSegment(glyph, index)
                raw.FPDFPathSegment_GetPoint(segment, across := c_float(), up := c_float())
                curve += x + stringWidth(text[:at], "Helvetica", 10) + 10 * across.value, y + 10 * up.value
                kind = raw.FPDFPathSegment_GetType(segment)
                if kind != raw.FPDF_SEGMENT_BEZIERTO or len(curve) == 6:
                    {raw.FPDF_SEGMENT_MOVETO: path.moveTo, raw.FPDF_SEGMENT_LINETO: path.lineTo}.get(
                        kind, path.curveTo
                    )(*curve)
                    curve = []
            canvas.drawPath(path, stroke=0, fill=1)
        raw.FPDFFont_Close(font)


def text_of(data: bytes, password=None) -> str:
    return "\n".join(passage.text for passage in read_bytes(data, "a.pdf", password).passages)

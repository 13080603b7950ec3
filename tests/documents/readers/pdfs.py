"""Small PDFs, written by reportlab."""

import io
from collections.abc import Callable, Iterable

import pypdfium2
from reportlab.pdfgen.canvas import Canvas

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


def by_hand(content: bytes, font: bytes = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>", filters=b"") -> bytes:
    """One page, for what reportlab will not write. The font is /F."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>",
        b"<</Length %d%s>>\nstream\n%s\nendstream" % (len(content), filters, content),
        font,
    ]
    data, table = b"%PDF-1.4\n", b"xref\n0 6\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    return data + table + b"trailer<</Size 6/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % len(data)


def picture(data: bytes):
    return pypdfium2.PdfDocument(data)[0].render(scale=2).to_pil()

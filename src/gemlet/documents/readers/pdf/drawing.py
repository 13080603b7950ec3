"""A PDF's pages as pictures, for people to look at. These functions run in a worker of `parse_pool.Pool`."""

import io
from typing import Any

import pypdfium2 as pdfium

from gemlet.errors import GemletError

_MOST_HEIGHT = 8000  # pixels; a taller page is drawn narrower than was asked


def count_pages(data: bytes, name: str, password: str | None) -> int:
    with _open(data, name, password) as document:
        return len(document)


def draw_page(data: bytes, name: str, password: str | None, number: int, width: int) -> bytes:
    """A PNG file of the page as it is shown, which is what a `Box` gives shares of."""
    with _open(data, name, password) as document:
        document.init_forms()  # or filled fields would be blank
        try:
            page = document[number - 1]
        except pdfium.PdfiumError:
            raise GemletError(f"Page {number} of {name} is damaged.") from None
        scale = min(width / page.get_width(), _MOST_HEIGHT / page.get_height())
        page.render(scale).to_pil().save(file := io.BytesIO(), "PNG", compress_level=2)
    return file.getvalue()


def _open(data: bytes, name: str, password: str | None) -> Any:
    try:
        return pdfium.PdfDocument(data, password=password)
    except pdfium.PdfiumError:
        raise GemletError(f"{name} does not open as a PDF.") from None

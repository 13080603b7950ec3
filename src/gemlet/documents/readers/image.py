"""Image files, read by OCR as scanned pages are."""

import io
import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError, ocr
from gemlet.documents.readers.pdf.geometry import Area
from gemlet.documents.readers.pdf.page import Page, read_pictures
from gemlet.documents.readers.pdf.pictures import Picture
from gemlet.documents.readers.pdf.reader import passages_of
from gemlet.errors import GemletError, needs_extra
from gemlet.media.image_files import read_image

_PIXELS = 3_000_000  # of what OCR is given, as for a scanned page
_POINTS = 600  # along the shorter side, since layout is judged in the sizes of a printed page


def read(data: bytes, notes: list[str]) -> list[Passage]:
    if not ocr.installed():
        raise UnreadableError("is a picture, and " + needs_extra("reading its text", "ocr").rstrip("."))
    return passages_of((_page(number, frame) for number, frame in enumerate(_frames(data), 1)), notes)


def _frames(data: bytes) -> Iterator[Image.Image]:
    """Only a TIFF has pages. The other frames of other formats are previews or animation."""
    try:
        yield read_image({"image": data})
        if data.startswith((b"II", b"MM")):
            with Image.open(io.BytesIO(data), formats=["TIFF"]) as file:
                for index in range(1, getattr(file, "n_frames", 1)):
                    file.seek(index)
                    yield read_image({"image": file})
    except GemletError as error:
        raise UnreadableError(str(error).removeprefix("The image ").rstrip(".")) from None
    except (OSError, EOFError, SyntaxError, TypeError, ValueError, KeyError, Image.DecompressionBombError):
        raise UnreadableError("is a damaged or incomplete TIFF") from None


def _page(number: int, frame: Image.Image) -> Page:
    width, height = frame.size
    across, down = frame.info.get("dpi", (1, 1))
    if down and 1.5 < across / down < 2.5:  # a fax has half as many lines as it has dots
        height *= 2
    enlarged = min(max(1000 / max(width, height), 1), 2)
    scale = min(math.sqrt(_PIXELS / (width * height)), ocr.LONGEST / max(width, height), enlarged)
    width, height = max(round(width * scale), 1), max(round(height * scale), 1)
    pixels = np.asarray(frame.resize((width, height), Image.Resampling.LANCZOS))[..., ::-1]
    density = max(min(width, height) / _POINTS, 1)
    area = Area(0, 0, width / density, height / density)
    page = Page(number, area, pictures=[Picture(area, density, is_scan=True, pixels=pixels)])
    read_pictures(page)
    return page

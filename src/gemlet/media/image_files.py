"""From an image part to a decoded picture, within limits. Nothing is ever fetched."""

import base64
import io
import os
import re
import stat
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, UnidentifiedImageError

from gemlet.errors import GemletError
from gemlet.media.appearance import as_seen

MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # JPEG's own limit. Resizing a long strip can take memory for its length times the new width.

# Pillow knows many more, some through other programs (EPS) and some with decoders that few people have tried.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_NAMED = "PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or PNM"

_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)

# Python's warning filters belong to the whole process.
_DECODING = threading.Lock()


def read_image(part: Mapping[str, Any]) -> Image.Image:
    """An upright, opaque sRGB picture of 8 bits a channel. An `image_url` part cannot make this read a file."""
    source, name = _from_url(part.get("image_url")) if part.get("type") == "image_url" else _from_image(part)
    with _DECODING, warnings.catch_warnings():
        # About odd metadata, and about sizes that are refused below.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        try:
            picture = source if isinstance(source, Image.Image) else _open(source, name)
            _check_size(picture, name)
            picture.load()
            return as_seen(picture)
        except (GemletError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise GemletError(f"{name} is over the limit of {MAX_PIXELS:,} pixels; scale it down.") from None
        except Exception as error:  # decoders raise all sorts on damaged data
            reason = "".join(filter(str.isprintable, str(error)[:100])).rstrip(".") or type(error).__name__
            raise GemletError(f"{name} is damaged and cannot be decoded ({reason}).") from None


def _from_url(value: object) -> tuple[bytes, str]:
    url = value.get("url") if isinstance(value, Mapping) else value
    if not isinstance(url, str):
        raise GemletError('An image_url part needs {"image_url": {"url": "data:image/png;base64,..."}}.')
    if not (header := _DATA_URL.match(url)):
        raise GemletError("gemlet never fetches an image's URL; send the image itself, as a base64 data: URL.")
    if not header[1].lower().endswith(";base64"):
        raise GemletError("An image's data: URL must be in base64, as in data:image/png;base64,....")
    if len(url) > 2 * MAX_BYTES:
        raise _too_large("The image")
    text = "".join(url[header.end() :].split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True), "The image"
    except ValueError:
        raise GemletError("An image's data: URL is not valid base64.") from None


def _from_image(part: Mapping[str, Any]) -> tuple[bytes | Image.Image, str]:
    value = part.get("image")
    if isinstance(value, Image.Image):
        return value, "The image"
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), "The image"
    if isinstance(value, str) and (_URL.match(value) or _DATA_URL.match(value)):
        return _from_url(value)
    if not isinstance(value, str | os.PathLike):
        given = "nothing" if value is None else type(value).__name__
        raise GemletError(f'An image part needs a path, bytes or a PIL image under "image", and has {given}.')
    path = os.fsdecode(value)
    name = f"The image {path[:200]!r}"
    try:
        file = Path(path).expanduser() if path.startswith("~/") else Path(path)
        # Checked first, because opening a pipe would wait for ever.
        if not stat.S_ISREG(file.stat().st_mode):
            raise GemletError(f"{name} is not a regular file.")
        with file.open("rb") as opened:
            return opened.read(MAX_BYTES + 1), name
    except (OSError, ValueError) as error:
        raise GemletError(f"{name} cannot be read: {getattr(error, 'strerror', None) or 'not a path'}.") from None


def _open(data: bytes, name: str) -> Image.Image:
    """Reads the header only."""
    if not data:
        raise GemletError(f"{name} is empty.")
    if len(data) > MAX_BYTES:
        raise _too_large(name)
    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[kind for kind in _FORMATS if kind in Image.OPEN])
    except UnidentifiedImageError:
        if data[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
            raise GemletError(f"{name} is a HEIC file, which gemlet cannot decode; export it as JPEG.") from None
        raise GemletError(f"{name} is damaged, or is not a {_NAMED} file.") from None


def _check_size(picture: Image.Image, name: str) -> None:
    width, height = picture.size
    if not width or not height:
        raise GemletError(f"{name} has no pixels.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise GemletError(
            f"{name} is {width:,} by {height:,}, over the limit of {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side; "
            "scale it down."
        )


def _too_large(name: str) -> GemletError:
    return GemletError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB; save it smaller.")

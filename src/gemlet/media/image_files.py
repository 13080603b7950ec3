"""From an image part to a picture as a viewer would show it, within limits. Nothing is ever fetched."""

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

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gemlet.errors import GemletError

MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # JPEG's own limit. Resizing a long strip can take memory for its length times the new width.

# Pillow knows many more, some through other programs (EPS) and some with decoders that few people have tried.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_NAMED = "PNG, JPEG, WebP, GIF, BMP, TIFF, AVIF or PNM"

_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)

# EXIF's orientation -> what makes the picture upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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
            return _normalised(picture)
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


def _normalised(picture: Image.Image) -> Image.Image:
    """Upright, opaque and in sRGB. `picture` is not changed, and may itself be returned."""
    turn, profile = _orientation(picture), picture.info.get("icc_profile")
    if picture.mode.startswith(("I", "F")):
        picture = _eight_bits(picture)
    alpha = None
    if picture.has_transparency_data:
        picture = picture.convert("LA" if picture.mode in ("1", "L", "LA", "La") else "RGBA")
        picture, alpha = picture.convert(picture.mode.removesuffix("A")), picture.getchannel("A")
    if profile:
        picture = _in_srgb(picture, profile)
    if picture.mode != "RGB":
        picture = picture.convert("RGB")
    if alpha is not None:
        picture = _on_background(picture, alpha)
    return picture if turn is None else picture.transpose(turn)


def _orientation(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows a picture whose metadata is damaged
        return None


def _eight_bits(picture: Image.Image) -> Image.Image:
    """Scale grey of more than 8 bits, which Pillow would clip to white. Its decoders already scale deep colour."""
    stored = np.asarray(picture)
    values = np.nan_to_num(stored.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM"):
        low, high = 0, 65_535
    elif low >= 0 and high <= 65_535:
        # Integers of 32 bits and floats have no agreed white: take the least of the usual ones that fits, unless that
        # leaves the picture nearly black, as when it just overshoots the one before.
        usual = next(white for white in (1, 255, 65_535) if high <= white)
        low, high = 0, usual if high > usual / 8 else high
    grey = Image.fromarray(np.rint((values - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8))
    if isinstance(clear := picture.info.get("transparency"), int):
        grey.putalpha(Image.fromarray((stored != clear) * np.uint8(255)))
    return grey


def _in_srgb(picture: Image.Image, profile: bytes) -> Image.Image:
    """As in a browser, a profile that is damaged or does not suit the picture is ignored."""
    try:
        from PIL import ImageCms

        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    except (ImportError, OSError, TypeError):
        return picture
    try:
        # The many copies of sRGB differ by a rounding, which is not worth a pass over a photograph.
        if ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            return picture
        colours = picture if picture.mode in ("L", "RGB", "CMYK") else picture.convert("RGB")
        return ImageCms.profileToProfile(colours, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or picture
    except ImageCms.PyCMSError:
        return picture


def _on_background(picture: Image.Image, alpha: Image.Image) -> Image.Image:
    """On white, unless that hides everything, as it does a white logo made for dark pages."""

    def on(colour: str) -> Image.Image:
        return Image.composite(picture, Image.new("RGB", picture.size, colour), alpha)

    light = on("white")
    if np.min(light.getextrema()) >= 240 and np.max((dark := on("black")).getextrema()) >= 128:
        return dark
    return light

"""A decoded picture as a person sees it: upright, opaque, in sRGB at 8 bits a channel."""

import io

import numpy as np
from PIL import ExifTags, Image

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_seen(picture: Image.Image) -> Image.Image:
    """`picture` is left as it is, and may be what is returned."""
    turn, profile = _turn(picture), picture.info.get("icc_profile")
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
        picture = _on_a_page(picture, alpha)
    return picture if turn is None else picture.transpose(turn)


def _turn(picture: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows a picture whose metadata is damaged
        return None


def _eight_bits(picture: Image.Image) -> Image.Image:
    """Deep grey, which Pillow's own conversion clips at 255, to white. Its decoders already reduce deep colour."""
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


def _on_a_page(picture: Image.Image, alpha: Image.Image) -> Image.Image:
    """On white, unless that hides everything, as it does a white logo made for dark pages."""

    def on(colour: str) -> Image.Image:
        return Image.composite(picture, Image.new("RGB", picture.size, colour), alpha)

    light = on("white")
    if np.min(light.getextrema()) >= 240 and np.max((dark := on("black")).getextrema()) >= 128:
        return dark
    return light

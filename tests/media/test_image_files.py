"""Files of every kind come out as a person sees them, and bad ones get a sentence."""

import base64
import io
import os
import socket
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from gemlet.errors import GemletError
from gemlet.media.image_files import MAX_BYTES, read_image
from tests.media.models import STORED, lettering, part, picture, saved

pytestmark = pytest.mark.filterwarnings("error")

PICTURE = picture(48, 32)
PNG = saved(PICTURE)


def seen(image) -> np.ndarray:
    result = read_image(part(image))
    assert result.mode == "RGB"
    return np.asarray(result).astype(int)


def url_part(url) -> dict:
    return {"type": "image_url", "image_url": {"url": url}}


def test_every_way_to_give_an_image(tmp_path, monkeypatch):
    path = tmp_path / "图 1.png"
    path.write_bytes(PNG)
    monkeypatch.setenv("HOME", str(tmp_path))
    url = "data:image/png;base64," + base64.b64encode(PNG).decode()
    given = [path, str(path), "~/图 1.png", PNG, bytearray(PNG), PICTURE, Image.open(io.BytesIO(PNG)), url]
    parts = [*map(part, given), url_part(url), {"type": "image_url", "image_url": url}]
    parts += [url_part("data:;base64," + base64.encodebytes(PNG).decode())]
    parts += [url_part("DATA:image/jpeg;BASE64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="))]
    for each in parts:
        assert np.array_equal(read_image(each), PICTURE)


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "PPM", "WEBP"])
def test_lossless_formats(kind):
    assert np.array_equal(seen(saved(PICTURE, kind, lossless=True)), PICTURE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation(orientation, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(PICTURE)))
    options = {"quality": 100, "subsampling": 0} if kind == "JPEG" else {"lossless": True}
    data = saved(stored, kind, exif=exif, **options)
    opened = Image.open(io.BytesIO(data))
    # The second use of the caller's own image shows that the first left it alone.
    for given in (data, opened, opened):
        assert np.abs(seen(given) - np.asarray(PICTURE)).max() <= (4 if kind == "JPEG" else 0)


def test_damaged_metadata_is_ignored():
    plain = seen(saved(PICTURE, "JPEG"))
    for exif in (b"Exif\0\0nonsense", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff"):
        assert np.array_equal(seen(saved(PICTURE, "JPEG", exif=exif)), plain)
    assert np.array_equal(seen(saved(PICTURE, "JPEG", icc_profile=b"nonsense")), plain)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_text_on_transparent_black_is_black_text_on_white(mode):
    ink = lettering()
    if mode == "P":
        image = Image.frombytes("P", ink.size, ink.tobytes())
        image.putpalette([0] * 768)
        data = saved(image, transparency=bytes(range(256)))
    else:
        data = saved(Image.merge(mode, [Image.new("L", ink.size)] * (len(mode) - 1) + [ink]))
    assert np.array_equal(seen(data), np.dstack([255 - np.asarray(ink)] * 3))


@pytest.mark.parametrize(("mode", "kind"), [("P", "GIF"), ("L", "PNG"), ("RGB", "PNG"), ("I;16", "PNG")])
def test_one_transparent_colour(mode, kind):
    grey = np.array([[0, 100], [200, 0]], np.uint8)
    image = Image.fromarray(grey * np.uint16(257)) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    data = saved(image, kind, transparency=(0, 0, 0) if mode == "RGB" else 0)
    assert seen(data)[..., 1].tolist() == [[255, 100], [200, 255]]


def test_a_white_logo_stays_visible_and_an_empty_image_is_white():
    ink = lettering()
    white = Image.new("L", ink.size, 255)
    assert np.array_equal(seen(Image.merge("LA", [white, ink])), np.dstack([ink] * 3))
    assert seen(Image.new("RGBA", (3, 3))).min() == 255


def test_cmyk():
    inks = Image.new("CMYK", (32, 16), (255, 0, 0, 0))
    inks.paste((0, 0, 0, 255), (16, 0, 32, 16))
    for kind in ("JPEG", "TIFF"):
        assert np.abs(seen(saved(inks, kind))[8, [4, 28]] - [[0, 255, 255], [0, 0, 0]]).max() <= 2


def test_palette_bilevel_and_first_frame():
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([255, 0, 0, 0, 0, 255])
    assert seen(saved(image)).tolist() == [[[255, 0, 0], [0, 0, 255]]]
    animation = saved(image, "GIF", save_all=True, append_images=[Image.new("RGB", (2, 1), "green")])
    assert seen(animation).tolist() == [[[255, 0, 0], [0, 0, 255]]]
    assert seen(saved(Image.fromarray(np.array([[False, True]])))).tolist() == [[[0] * 3, [255] * 3]]


def png(width: int, height: int, rows: bytes = b"", depth: int = 8) -> bytes:
    """An RGB file, written without Pillow."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows)]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in [*chunks, b"IEND"])
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_deep_images_keep_their_tones():
    ramp = np.arange(256).reshape(16, 16)
    deep = Image.fromarray((ramp * 257).astype(np.uint16))
    files = [saved(deep, kind) for kind in ("PNG", "TIFF", "PPM")]
    for values in ((ramp * 257).astype(">u2"), (ramp / 255).astype("f4"), ramp.astype("i4"), (ramp - 9).astype("i4")):
        files.append(saved(Image.fromarray(values), "TIFF"))
    colour = np.dstack([ramp * 257] * 3).astype(">u2")
    files.append(png(16, 16, b"".join(b"\0" + row.tobytes() for row in colour), depth=16))
    for data in files:
        assert np.array_equal(seen(data), np.dstack([ramp] * 3))


@pytest.mark.parametrize(("kind", "top"), [("f4", 0.01), ("f4", 1.001), ("f4", 3.7), ("f4", 256.5), ("i4", 4080)])
def test_a_deep_image_with_an_unusual_white_is_not_black(kind, top):
    ramp = np.arange(256).reshape(16, 16)
    data = saved(Image.fromarray((ramp * top / 255).astype(kind)), "TIFF")
    assert np.array_equal(seen(data), np.dstack([ramp] * 3))


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Renaming two tags makes a space whose first primary is blue and whose third is red.
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    expected = np.asarray(PICTURE)[..., ::-1]
    for image in (PICTURE, PICTURE.convert("RGBA")):
        assert np.abs(seen(saved(image, icc_profile=swapped)) - expected).max() <= 1
    grey = PICTURE.convert("L")
    assert np.array_equal(seen(saved(grey, "JPEG", icc_profile=swapped)), seen(saved(grey, "JPEG")))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "is empty"),
        (b"just some text", "not a PNG, JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a PNG, JPEG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (PNG[: len(PNG) // 2], "damaged"),
        (saved(PICTURE, "JPEG")[:-200], "damaged"),
        (png(9000, 9000), "9,000 by 9,000, over the limit of 80,000,000"),
        (png(10_000, 10_000), "over the limit of 80,000,000"),
        (png(60_000, 60_000), "over the limit of 80,000,000"),
        (png(1, 70_000), "65,535 a side"),
        (Image.new("RGB", (0, 5)), "no pixels"),
        (None, "has nothing"),
        (np.zeros((2, 2)), "has ndarray"),
        ("no/such/file.png", "No such file"),
        ("a\0b", "not a path"),
        ("data:image/png;base64,@@@", "not valid base64"),
        ("data:image/png;base64,图", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must be in base64"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_refusals(given, message):
    with pytest.raises(GemletError, match=message):
        read_image(part(given))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_any_damage_gives_a_picture_or_a_sentence(kind):
    data, random, refused = saved(PICTURE, kind), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = bytearray(data[: random.integers(1, len(data))] if random.random() < 0.3 else data)
        damaged[random.integers(min(len(damaged), 200))] ^= 1 << random.integers(8)
        try:
            assert read_image(part(damaged)).mode == "RGB"
        except GemletError as error:
            assert str(error).startswith("The image ") and str(error).isprintable()
            refused += 1
    assert 0 < refused < 60


def test_files_that_are_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(GemletError, match="not a regular file"):
            read_image(part(path))
    (tmp_path / "big.png").write_bytes(PNG)
    os.truncate(tmp_path / "big.png", MAX_BYTES + 1)
    with pytest.raises(GemletError, match="64 MiB"):
        read_image(part(tmp_path / "big.png"))


def test_a_url_is_never_fetched_and_never_names_a_file(tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/cat.png"
        parts = [part(url), *map(url_part, (url, str(path), path.as_uri())), url_part(str(path)) | {"image": path}]
        for each in parts:
            with pytest.raises(GemletError, match="never fetches"):
                read_image(each)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    with pytest.raises(GemletError, match="image_url part needs"):
        read_image(url_part(path))

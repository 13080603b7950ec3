"""What a page or an image file shows without holding it as text is read by OCR, or named."""

import io

import pytest
from PIL import Image, ImageChops
from reportlab.graphics import renderPDF
from reportlab.graphics.charts.barcharts import HorizontalBarChart, VerticalBarChart
from reportlab.graphics.charts.linecharts import HorizontalLineChart
from reportlab.graphics.charts.piecharts import Pie
from reportlab.graphics.shapes import Drawing
from reportlab.lib.utils import ImageReader

from gemlet import GemletError
from gemlet.documents import read_bytes
from gemlet.documents.loader import find_files
from gemlet.documents.readers import ocr
from tests.documents.readers.pdfs import outline, pdf, picture

CLAUSE = "The penalty is 9000 dollars."
ABOVE, BELOW = "Both sides have agreed on the following terms.", "They were signed on the first day of March."


def writing(text: str = CLAUSE) -> Image.Image:
    return picture(pdf([(8, 12, text)], pagesize=(160, 32)))


def saved(image: Image.Image, kind: str, **options) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def between_lines(insert):
    def draw(canvas):
        canvas.drawString(50, 600, ABOVE)
        insert(canvas)
        canvas.drawString(50, 300, BELOW)

    return draw


def pasted(canvas):
    canvas.drawImage(ImageReader(writing()), 42, 500, 160, 32)


def in_strips(canvas):
    for n in range(8):
        canvas.drawImage(ImageReader(writing().crop((0, 8 * n, 320, 8 * n + 8))), 42, 528 - 4 * n, 160, 4)


def outlined(canvas):
    outline(canvas, 50, 500, CLAUSE)


@pytest.fixture
def no_ocr(monkeypatch):
    monkeypatch.setattr(ocr, "installed", lambda: False)


@pytest.mark.parametrize("insert", [pasted, in_strips, outlined])
def test_a_picture_of_text_is_read_in_its_place(insert):
    document = read_bytes(pdf(between_lines(insert)), "a.pdf")
    (passage,) = document.passages
    assert passage.text.split("\n") == [ABOVE, CLAUSE, BELOW] and passage.boxes[1].top == pytest.approx(
        0.385, abs=0.015
    )
    assert document.warnings == ["a.pdf: OCR read page 1, and may have made mistakes."] and not document.unread


@pytest.mark.parametrize("insert", [pasted, in_strips, outlined])
def test_without_ocr_it_is_named(insert, no_ocr):
    (note,) = read_bytes(pdf([(50, 700, "Cover.")], between_lines(insert)), "a.pdf").unread
    assert "page 2" in note and "[ocr]" in note


def test_a_scan_under_a_long_stamp_is_named(no_ocr):
    def draw(canvas):
        canvas.drawImage(ImageReader(picture(pdf([(50, 700, CLAUSE)]))), 0, 0, 595, 842)
        for n in range(20):
            canvas.drawString(50, 300 - 12 * n, f"{ABOVE} {n}")

    assert "page 1" in read_bytes(pdf(draw), "a.pdf").unread[0]


def test_a_photographed_page_under_a_stamp_is_named(no_ocr):
    def draw(canvas):
        page = picture(pdf([(50, 700, CLAUSE)])).convert("L")
        light = Image.linear_gradient("L").resize(page.size).point(lambda tone: 255 - tone * 3 // 4)
        canvas.drawImage(ImageReader(ImageChops.multiply(page, light)), 0, 0, 595, 842)
        for n in range(6):
            canvas.drawString(50, 300 - 12 * n, f"{ABOVE} {n}")

    assert "page 1" in read_bytes(pdf(draw), "a.pdf").unread[0]


def test_a_scan_that_has_its_text_is_not_read_again(monkeypatch):
    def draw(canvas):
        canvas.drawImage(ImageReader(picture(pdf([(50, 700, CLAUSE)]))), 0, 0, 595, 842)
        canvas.drawString(50, 700, CLAUSE, mode=3)

    monkeypatch.delattr(ocr, "recognise")
    document = read_bytes(pdf(draw), "a.pdf")
    assert [passage.text for passage in document.passages] == [CLAUSE] and not document.warnings


def test_logos_backgrounds_and_shading_cost_no_ocr_and_no_warning(monkeypatch):
    def decorate(canvas):
        canvas.drawImage(ImageReader(Image.linear_gradient("L").point(lambda tone: 200 + tone // 5)), 0, 0, 595, 842)
        canvas.drawImage(ImageReader(writing("Larkfield Ltd")), 400, 780, 160, 32)
        canvas.drawImage(ImageReader(writing().resize((40, 40))), 400, 400, 40, 40)
        canvas.roundRect(40, 280, 400, 340, 8)
        for n, width in enumerate((90, 140, 200)):
            canvas.setFillGray(0.8)
            canvas.rect(50, 497 - 14 * n, width, 13, stroke=0, fill=1)
            canvas.setFillGray(0)
            canvas.drawString(52, 500 - 14 * n, f"{width} euros")

    monkeypatch.delattr(ocr, "recognise")
    assert not read_bytes(pdf(lambda canvas: (decorate(canvas), canvas.drawString(50, 600, ABOVE))), "a.pdf").warnings


@pytest.mark.parametrize("kind", [VerticalBarChart, HorizontalBarChart, HorizontalLineChart, Pie])
def test_a_drawn_chart_is_named(kind):
    chart, values = kind(), [12, 31, 20, 44]
    chart.data = values if kind is Pie else [values]
    if kind is Pie:
        chart.labels = ["Rent", "Wages", "Power", "Other"]
    drawing = Drawing(300, 150, chart)
    (note,) = read_bytes(pdf(between_lines(lambda canvas: renderPDF.draw(drawing, canvas, 50, 400))), "a.pdf").unread
    assert "charts" in note and "page 1" in note


def test_a_picture_with_more_than_text_is_named_even_with_ocr():
    chart = Image.new("RGB", (320, 200), "white")
    chart.paste(writing())
    for n in range(5):
        chart.paste("navy", (20 + 60 * n, 80 + 15 * n, 60 + 60 * n, 195))
    document = read_bytes(
        pdf(between_lines(lambda page: page.drawImage(ImageReader(chart), 42, 400, 160, 100))), "a.pdf"
    )
    assert CLAUSE in document.passages[0].text and "charts or pictures on page 1" in document.unread[0]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP"])
def test_an_image_file_is_read(kind):
    (passage,) = read_bytes(saved(writing(), kind), f"a.{kind}").passages
    assert (passage.page, passage.text) == (1, CLAUSE)


def test_a_photo_is_turned_as_its_camera_says():
    exif = Image.Exif()
    exif[0x0112] = 6
    (passage,) = read_bytes(saved(writing().rotate(90, expand=True), "JPEG", exif=exif), "a.jpg").passages
    assert passage.text == CLAUSE and passage.boxes[0].right - passage.boxes[0].left > 0.7


def test_a_tiff_has_pages():
    data = saved(writing(), "TIFF", save_all=True, append_images=[writing("Rent is due monthly.")])
    assert [(p.page, p.text) for p in read_bytes(data, "a.tif").passages] == [(1, CLAUSE), (2, "Rent is due monthly.")]


def test_bad_images_get_one_sentence(monkeypatch):
    with pytest.raises(GemletError, match=r"^a\.png is damaged"):
        read_bytes(saved(writing(), "PNG")[:200], "a.png")
    monkeypatch.setattr("gemlet.media.image_files.MAX_PIXELS", 1000)
    with pytest.raises(GemletError, match=r"^a\.png is 320 by 64, over the limit of 1,000 pixels"):
        read_bytes(saved(writing(), "PNG"), "a.png")


def test_without_ocr_an_image_names_the_extra_and_a_folder_passes_it_over(no_ocr, tmp_path):
    (tmp_path / "photo.png").write_bytes(data := saved(writing(), "PNG"))
    with pytest.raises(GemletError, match=r"gemlet\[ocr\]"):
        read_bytes(data, "photo.png")
    with pytest.raises(GemletError, match=r"gemlet\[ocr\]"):
        find_files(tmp_path)
    (tmp_path / "lease.txt").write_text("Rent")
    with pytest.warns(UserWarning, match=r"pictures.*gemlet\[ocr\]"):
        assert find_files(tmp_path) == [tmp_path / "lease.txt"]

import io
import random
import socket
import textwrap
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from reportlab.lib.utils import ImageReader
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from gemlet import GemletError
from gemlet.documents import read_bytes
from gemlet.documents.readers import ocr
from tests.documents.readers.pdfs import by_hand, pdf, picture, text_of

PROSE = (
    "The tenant keeps the garden tidy and clears the gutters each autumn, while the owner looks after the roof, the "
    "boiler and the outer walls. Either side may end the lease by giving notice in writing, and the deposit is paid "
    "back within a month of the day on which the keys are returned, less the cost of any damage beyond fair wear. "
)
TABLE = [["Item", "Count", "Price"], ["Copper pipe", "0", "4.50"], ["Brass valve", "0", "0"], ["Seal", "12", "0.20"]]
CELLS = [(60 + 120 * x, 500 - 16 * y, cell) for y, row in enumerate(TABLE) for x, cell in enumerate(row)]
SCAN = ["Payment is due within thirty days.", "Late payment carries interest."]


def chinese_font(encoding: bytes, ordering: bytes) -> bytes:
    """Not embedded, and with no Unicode map."""
    return (
        b"<</Type/Font/Subtype/Type0/BaseFont/SimSun/Encoding/%s/DescendantFonts[<</Type/Font/Subtype/CIDFontType2"
        b"/BaseFont/SimSun/CIDSystemInfo<</Registry(Adobe)/Ordering(%s)/Supplement 2>>/DW 1000/FontDescriptor"
        b"<</Type/FontDescriptor/FontName/SimSun/Flags 6/Ascent 860/Descent -140>>>>]>>" % (encoding, ordering)
    )


def scan(turn: int = 0, stamp: str = ""):
    image = picture(pdf([(20, 170 - 20 * n, line) for n, line in enumerate(SCAN)], pagesize=(200, 200)))

    def draw(canvas):
        canvas.drawImage(ImageReader(image.rotate(turn)), 0, 0, 200, 200)
        canvas.drawString(5, 5, stamp)

    return draw


def test_each_passage_keeps_its_page_and_a_blank_page_is_named():
    document = read_bytes(pdf([(50, 700, "one")], [], [], [(50, 700, "four")]), "a.pdf")
    assert [(p.page, p.location, p.text) for p in document.passages] == [(1, "page 1", "one"), (4, "page 4", "four")]
    assert document.warnings == ["a.pdf: there is nothing on pages 2-3."]


@pytest.mark.parametrize("seed", range(4))
def test_rows_stay_together_in_whatever_order_cells_are_stored(seed):
    cells = random.Random(seed).sample(CELLS, len(CELLS)) if seed else sorted(CELLS)
    assert [line.split("\t") for line in text_of(pdf(cells)).split("\n")] == TABLE


@pytest.mark.parametrize("page_turn", [0, 90, 180, 270])
@pytest.mark.parametrize("text_turn", [0, 90, 180, 270])
def test_rotation_changes_nothing(page_turn, text_turn):
    def draw(canvas):
        canvas.setPageRotation(page_turn)
        canvas.translate(300, 300)
        canvas.rotate(text_turn)
        for x, y, cell in CELLS:
            canvas.drawString(x - 200, y - 500, cell)

    assert [line.split("\t") for line in text_of(pdf(draw, pagesize=(600, 600))).split("\n")] == TABLE


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("stored_across", [False, True])
def test_columns_are_read_one_after_another(count, stored_across):
    lines = textwrap.wrap(PROSE * 2, 96 // count)
    height = -(-len(lines) // count)
    placed = [(40 + 520 // count * (n // height), 700 - 12 * (n % height), line) for n, line in enumerate(lines)]
    if stored_across:
        placed.sort(key=lambda item: -item[1])
    title, foot = "A title that is wide enough to reach over every one of the gutters on the page below it", PROSE[:110]
    assert text_of(pdf([(40, 730, title), *placed, (40, 400, foot)])).split() == f"{title} {PROSE * 2} {foot}".split()


def test_a_table_of_long_cells_is_not_taken_for_columns():
    rows = [(f"Damage to the building of kind {n}", f"Covered up to the limit in part {n}") for n in range(5)]
    cells = [(50 + 250 * x, 700 - 14 * y, cell) for y, row in enumerate(rows) for x, cell in enumerate(row)]
    for stored in (cells, sorted(cells)):
        assert text_of(pdf(stored)).split("\n") == ["\t".join(row) for row in rows]


def test_a_gbk_font_with_no_unicode_map_is_read_exactly():
    content = b"BT/F 12 Tf 50 700 Td<%s>Tj ET" % "年度报告".encode("gbk").hex().encode()
    assert text_of(by_hand(content, chinese_font(b"GBK-EUC-H", b"GB1"))) == "年度报告"


def test_radicals_become_the_characters_that_they_look_like():
    font = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding<</Differences[65/uni2F45/uni2ED8]>>>>"
    assert text_of(by_hand(b"BT/F 12 Tf 50 700 Td(AB)Tj ET", font)) == "方青"


def test_without_ocr_scans_and_garbled_pages_are_named(monkeypatch):
    monkeypatch.setattr(ocr, "installed", lambda: False)
    document = read_bytes(pdf([(9, 99, "text")], scan(), scan(stamp="3"), pagesize=(200, 200)), "a.pdf")
    assert [passage.text for passage in document.passages] == ["text", "3"]
    assert len(document.warnings) == 1 and "pages 2-3" in document.warnings[0] and "[ocr]" in document.warnings[0]
    content = b"BT/F 12 Tf 50 700 Td<0124024503660487052206230724>Tj ET"
    garbled = read_bytes(by_hand(content, chinese_font(b"Identity-H", b"Identity")), "a.pdf")
    assert not garbled.passages and "no usable text on page 1" in garbled.warnings[0]


@pytest.mark.parametrize("turn", [0, 90])
def test_ocr_reads_a_scan_with_no_network(turn, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("OCR used the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("gemlet.documents.readers.pdf.pictures._SCAN_PIXELS", 736)
    document = read_bytes(pdf(scan(turn), pagesize=(200, 200)), "a.pdf")
    assert [(passage.page, passage.text.split("\n")) for passage in document.passages] == [(1, SCAN)]
    assert "OCR read page 1" in document.warnings[0]


def test_only_a_file_that_needed_its_password_is_private():
    locked = read_bytes(pdf([(50, 700, "secret")], encrypt="sesame"), "a.pdf", "sesame")
    assert locked.private and not locked.warnings
    assert not read_bytes(pdf([(50, 700, "open")]), "a.pdf", "sesame").private


def test_passwords():
    data = pdf([(50, 700, "secret")], encrypt="sesame")
    assert text_of(data, "sesame") == "secret"
    assert text_of(pdf([(50, 700, "open")]), "sesame") == "open"
    with pytest.raises(GemletError, match=r"a\.pdf is encrypted; give its --password"):
        text_of(data)
    with pytest.raises(GemletError, match="does not open with that password"):
        text_of(data, "barley")
    with pytest.raises(GemletError, match="not UTF-8"):
        text_of(data, "\udcff")


@pytest.mark.parametrize("layers", [1, 2])
def test_a_hugely_expanding_stream_is_refused(layers, monkeypatch):
    monkeypatch.setattr("gemlet.documents.readers.pdf.reader.MOST_EXPANDED", 1 << 20)
    stream = b" " * (2 << 20)
    for _ in range(layers):
        stream = zlib.compress(stream)
    with pytest.raises(GemletError, match="expands to more than the limit of 1 MiB"):
        text_of(by_hand(stream, filters=b"/Filter[%s]" % (b"/FlateDecode" * layers)))


def test_threads_may_read_at_once():
    files = [pdf(*[[(50, 700, f"file {n}")]] * 5) for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text_of, files)) == ["\n".join([f"file {n}"] * 5) for n in range(16)]


@pytest.mark.parametrize("align", ["TOP", "MIDDLE", "BOTTOM"])
def test_a_row_whose_cells_wrap_is_one_line(align):
    rows = [
        ["Risk", "What is covered", "Limit"],
        ["Fire", "Damage to the building and to its contents, but not by arson", "50,000"],
        ["Water from a burst pipe or tank", "Repairs", "8,000"],
        ["Theft", "Goods", "2,000 for each claim and 9,000 in a year"],
        ["Storm or hail in any season", "Roofs and walls, but not fences", "700"],
    ]
    cells = [[Paragraph(cell) for cell in row] for row in rows]
    table = Table(cells, [100, 130, 100], style=[("VALIGN", (0, 0), (-1, -1), align)], hAlign="LEFT")
    SimpleDocTemplate(file := io.BytesIO()).build([Paragraph("Cover"), table, Paragraph(PROSE[:80])])
    assert text_of(file.getvalue()).split("\n") == ["Cover", *map("\t".join, rows), PROSE[:80].strip()]


def test_rows_under_one_label_are_not_taken_for_a_wrapped_cell():
    cells = [(50, 700, "Year"), (150, 700, "Paid"), (50, 688, "Both"), (150, 688, "100"), (150, 676, "200")]
    assert text_of(pdf(cells)) == "Year\tPaid\nBoth\t100\n\t200"


def test_a_footnote_mark_does_not_lengthen_a_number():
    SimpleDocTemplate(file := io.BytesIO()).build([Paragraph("Pay 500<super>12</super>, by the 1<super>st</super>")])
    assert text_of(file.getvalue()) == "Pay 500^12, by the 1st"


def test_what_was_typed_into_a_form_is_read():
    def draw(canvas):
        canvas.drawString(50, 700, "Rent:")
        canvas.acroForm.textfield(name="rent", value="950 a month", x=150, y=696, height=16, fontSize=10)

    assert text_of(pdf(draw, [(50, 700, "End")])) == "Rent:\t950 a month\nEnd"


@pytest.mark.parametrize("seed", range(5))
def test_no_layout_loses_or_repeats_a_word(seed):
    chance, pages = random.Random(seed), []
    for _ in range(10):
        cells = [(x, y, line) for y in range(6) for x in range(3) for line in range(chance.randrange(4))]
        pages.append(
            [(50 + 90 * x, 700 - 36 * y - 12 * line, f"{chance.choice('aB7')}{x}{y}{line}") for x, y, line in cells]
        )
    text = "\n".join(passage.text[passage.repeated :] for passage in read_bytes(pdf(*pages), "a.pdf").passages)
    assert sorted(text.split()) == sorted(word for page in pages for _, _, word in page)

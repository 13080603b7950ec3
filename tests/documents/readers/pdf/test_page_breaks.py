"""What a page break parts is joined, what each page repeats is given once, and passages say where they lie."""

import io

import numpy as np
import pypdfium2
import pytest
from reportlab.platypus import SimpleDocTemplate, Table

from gemlet.documents import read_bytes
from tests.documents.readers.pdfs import by_hand, pdf

HEADER = ["Date", "Details", "Paid out", "Paid in"]
ROWS = [[f"2031-03-{n % 28 + 1:02}", f"Order {n}", *([f"{n}.50", ""] if n % 3 else ["", f"{n}.00"])] for n in range(90)]


def passages(data: bytes):
    return read_bytes(data, "a.pdf").passages


def located(data: bytes) -> list[tuple[str, str]]:
    return [(passage.location, passage.text) for passage in passages(data)]


@pytest.mark.parametrize("number", ["{}", "- {} -", "Page {} of 3", "第 {} 页 共 3 页", "A-{}", "roman"])
def test_running_lines_are_given_once_and_page_numbers_not_at_all(number):
    def page(n):
        label = ["ix", "x", "xi"][n] if number == "roman" else number.format(n + 1)

        def draw(canvas):
            canvas.drawString(50, 810, "Supply Agreement")
            canvas.drawString(50, 760, f"Body of part {'ABC'[n]}.")
            canvas.drawString(50, 30, "Confidential")
            canvas.setFont("STSong-Light" if "页" in label else "Helvetica", 10)
            canvas.drawString(290, 30, label)

        return draw

    assert located(pdf(*map(page, range(3)))) == [
        ("page 1, header", "Supply Agreement"),
        ("page 1", "Body of part A."),
        ("page 1, footer", "Confidential"),
        ("page 2", "Body of part B."),
        ("page 3", "Body of part C."),
    ]


@pytest.mark.parametrize("title", ["Invoice {}", "Invoice No.\t{}"])
def test_a_header_whose_figure_changes_is_kept_each_time(title):
    def page(n):
        return [*((50 + 200 * x, 810, cell) for x, cell in enumerate(title.format(n).split("\t"))), (50, 700, "Paid.")]

    texts = [" ".join(text.split()) for _, text in located(pdf(*map(page, (71, 72, 73))))]
    assert " ".join(texts) == " ".join(f"{' '.join(title.format(n).split())} Paid." for n in (71, 72, 73))


def test_an_amount_that_two_pages_share_is_kept_on_both():
    pages = [[(50, 600, name), (50, 80, "Total due 120.00")] for name in ("Ann", "Bob")]
    assert [passage.page for passage in passages(pdf(*pages)) if "120.00" in passage.text] == [1, 2]


def test_a_sentence_that_crosses_a_page_lies_in_one_passage():
    first = [(50, 812, "Terms"), (50, 100, "Prices are fixed. If a delivery is late, then the supplier pays to the")]
    first += [(50, 88, "buyer, without being asked, a penalty for each day of delay of"), (290, 30, "1")]
    second = [(50, 812, "Terms"), (50, 760, "250 euros, up to a tenth of the price that was agreed for the whole")]
    second += [(50, 748, "order. Disputes go to arbitration."), (290, 30, "2")]

    def with_footnote(canvas):
        for x, y, text in first:
            canvas.drawString(x, y, text)
        canvas.setFontSize(7)
        canvas.drawString(50, 60, "* Working days only.")

    _, start, rest = passages(pdf(with_footnote, second))
    whole = " ".join(text for _, _, text in (*first[1:3], second[1])) + " order."
    assert (start.page, start.text) == (1, f"{whole}\n* Working days only.")
    assert (rest.page, rest.text) == (2, "Disputes go to arbitration.")
    assert [start.text[box.start : box.end] for box in start.boxes if box.page == 2] == [second[1][2], "order."]
    assert start.boxes[3].right == pytest.approx(rest.boxes[0].left, abs=0.01)


def test_a_chinese_sentence_is_joined_without_a_space():
    halves = (
        "本合同自签字之日起生效。乙方逾期交货的，每逾期一日应按合同总价的",
        "千分之五支付违约金；最高不超过一成。争议提交仲裁。",
    )

    def page(y, text):
        return lambda canvas: (canvas.setFont("STSong-Light", 12), canvas.drawString(50, y, text))

    found = located(pdf(page(90, halves[0]), page(760, halves[1])))
    assert found == [("page 1", "".join(halves).removesuffix("争议提交仲裁。")), ("page 2", "争议提交仲裁。")]


@pytest.mark.parametrize(
    ("last", "first"),
    [
        ("The supplier pays a penalty for each day by which it is late.", "Disputes go to arbitration."),
        ("The supplier pays a penalty for each day by which it is late", "4. Disputes go to arbitration."),
        ("The supplier pays a penalty for each day by which it is late", "Disputes"),
        ("Penalties", "The supplier pays for each day."),
    ],
)
def test_other_text_stays_on_its_page(last, first):
    assert located(pdf([(50, 90, last)], [(50, 760, first)])) == [("page 1", last), ("page 2", first)]


@pytest.mark.parametrize("ruled", [False, True])
@pytest.mark.parametrize("repeats", [0, 1])
@pytest.mark.parametrize("count", [38, 39, 90])
def test_a_table_goes_on_over_a_page_with_its_columns_and_header(ruled, repeats, count):
    # The last page has nothing under "Paid out".
    rows = [row if n < 37 or n < 74 < count else [*row[:2], "", "7.00"] for n, row in enumerate(ROWS[:count])]
    style = [("GRID", (0, 0), (-1, -1), 0.5, "black")] if ruled else []
    SimpleDocTemplate(file := io.BytesIO()).build([Table([HEADER, *rows], 90, style=style, repeatRows=repeats)])
    found = passages(file.getvalue())
    assert found[-1].page > 1 and all(passage.text.startswith("\t".join(HEADER) + "\n") for passage in found)
    lines = [(passage.page, line) for passage in found for line in passage.text.split("\n")[1:]]
    assert [line for _, line in lines] == ["\t".join(row).rstrip() for row in rows]
    pages = [page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(file.getvalue())]
    assert all(line.split("\t")[1] in pages[page - 1] for page, line in lines)


def test_another_table_with_the_same_columns_has_its_own_header():
    def table(header, y):
        rows = [header, ["North", "10", "20"], ["South", "30", "40"], ["West", "50", "60"]]
        return [(50 + 120 * x, y - 14 * n, cell) for n, row in enumerate(rows) for x, cell in enumerate(row)]

    _, second = passages(pdf(table(["Area", "Sales", "Costs"], 120), table(["Area", "Staff", "Shops"], 760)))
    assert second.text.startswith("Area\tStaff\tShops\n")


def test_locations_name_the_clause_that_goes_on():
    pages = [(50, 700, "Article 7 Rent"), (50, 686, "Rent is due monthly.")], [(50, 700, "It is paid by transfer.")]
    assert [location for location, _ in located(pdf(*pages))] == ["page 1, Article 7", "page 2, Article 7"]


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", [b"1 0 0 1", b"0 1 -1 0", b"-1 0 0 -1"])
@pytest.mark.parametrize("annotations", [b"", b"/Annots[<</Subtype/Square/Rect[0 0 1 1]>>]"])
def test_a_box_is_where_the_ink_is(rotation, matrix, annotations):
    page = b"/Rotate %d/CropBox[100 200 500 800]%s" % (rotation, annotations)
    data = by_hand(b"BT/F 20 Tf %s 250 600 Tm(Highlight me)Tj ET" % matrix, page=page)
    ((box,),) = (passage.boxes for passage in passages(data))
    ink = np.asarray(pypdfium2.PdfDocument(data)[0].render(draw_annots=False).to_pil().convert("L")) < 128
    down, across = (np.flatnonzero(ink.any(axis))[[0, -1]] / ink.shape[1 - axis] for axis in (1, 0))
    assert (box.page, box.start, box.end) == (1, 0, 12)
    assert [box.left, box.right, box.top, box.bottom] == pytest.approx([*across, *down], abs=0.015)


def test_amounts_that_happen_to_count_up_are_not_page_numbers():
    pages = [[(50, 500, f"Goods of kind {n}."), (50, 40, "Amount due"), (400, 40, str(n))] for n in (100, 101, 102)]
    footers = [text for location, text in located(pdf(*pages)) if location.endswith("footer")]
    assert footers == ["Amount due\t100", "Amount due\t101", "Amount due\t102"]

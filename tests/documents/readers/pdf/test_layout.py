"""What `arrange` makes of a page: which lines are a table, and which only look like one."""

import io
import random
import textwrap

import pypdfium2
import pytest
from reportlab.lib import colors
from reportlab.lib.enums import TA_JUSTIFY
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from gemlet.documents import read_bytes
from gemlet.documents.readers.pdf.geometry import Grid, Piece, Rule, turned
from gemlet.documents.readers.pdf.layout import arrange
from gemlet.documents.readers.pdf.paths import drawn_rules
from tests.documents.readers.pdfs import pdf

PROSE = (
    "The harbour board met in the spring to review the state of the northern pier and agreed that the timber deck "
    "could not last another winter without repairs costing far more than the sum set aside for them in the budget. "
)
STATEMENT = [
    ["Date", "Details", "Paid out", "Paid in", "Balance"],
    ["2 Mar", "Office rent", "120.00", "", "880.00"],
    ["", "Refund", "", "310.00", "1,190.00"],
    ["9 Mar", "Courier", "15.50", "", "1,174.50"],
    ["", "Total", "135.50", "310.00", ""],
]


def typed(page: str) -> list[Piece]:
    """The words of a typewritten page, whose characters are 4 wide and 10 high, on lines that are 12 apart."""
    words = []
    for row, line in enumerate(textwrap.dedent(page).strip("\n").split("\n")):
        column = 0
        for text in line.split(" "):
            if text:
                words.append(Piece(text, 4 * column, 12 * row, 4 * (column + len(text)), 12 * row + 10, len(words)))
            column += len(text) + 1
    return words


def lines_of(words: list[Piece], rules=()) -> list[str]:
    """A table's rows have bars between their cells."""
    blocks = arrange(words, rules)
    return [line for one in blocks for line in (map("|".join, one.table.rows) if isinstance(one, Grid) else [one.text])]


def text_of(data: bytes) -> str:
    return "\n".join(passage.text for passage in read_bytes(data, "a.pdf").passages)


def built(*story) -> bytes:
    SimpleDocTemplate(file := io.BytesIO()).build(list(story))
    return file.getvalue()


def test_rules_are_found_inside_a_scaled_form_and_turn_with_the_text():
    def draw(canvas):
        canvas.beginForm("form")
        canvas.line(10, 20, 60, 20)
        canvas.rect(10, 30, 1, 40, stroke=0, fill=1)
        canvas.line(0, 0, 50, 50)
        canvas.endForm()
        canvas.translate(100, 200)
        canvas.scale(2, 2)
        canvas.doForm("form")

    rules = drawn_rules(pypdfium2.PdfDocument(pdf(draw))[0])
    assert rules == [Rule(120, -240, 220, -240), Rule(120, -340, 122, -260)]
    assert turned(rules[:1], 1) == [Rule(-240, -220, -240, -120)]


BLACK, GREY, ALL = colors.black, colors.lightgrey, ((0, 0), (-1, -1))
STYLES = {
    "grid": [("GRID", *ALL, 1, BLACK)],
    "inner lines": [("INNERGRID", *ALL, 1, BLACK)],
    "lines across": [("LINEBELOW", *ALL, 1, BLACK)],
    "lines down": [("LINEBEFORE", *ALL, 1, BLACK), ("BOX", *ALL, 1, BLACK), ("LINEBELOW", (0, 0), (-1, 0), 1, BLACK)],
    "one line down": [("LINEAFTER", (1, 0), (1, -1), 1, BLACK), ("LINEBELOW", *ALL, 1, BLACK)],
    "a line in the header alone": [
        ("BOX", *ALL, 1, BLACK),
        ("LINEBELOW", *ALL, 1, BLACK),
        *(("LINEBEFORE", (column, 0), (column, 0 if column == 3 else -1), 1, BLACK) for column in range(1, 5)),
    ],
    "a column with no lines across": [
        *(("GRID", (column, 0), (column, 0 if column == 3 else -1), 1, BLACK) for column in range(5)),
        ("BOX", *ALL, 1, BLACK),
    ],
    "boxed header": [("GRID", (0, 0), (-1, 0), 1, BLACK)],
    "total outside": [("GRID", (0, 0), (-1, -2), 1, BLACK)],
    "stripes": [("ROWBACKGROUNDS", *ALL, [GREY, None])],
    "white lines": [("BACKGROUND", *ALL, GREY), ("GRID", *ALL, 2, colors.white)],
    "narrow gaps": [("LEFTPADDING", *ALL, 3), ("RIGHTPADDING", *ALL, 3)],
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("align", ["LEFT", "RIGHT", "CENTRE"])
def test_empty_cells_keep_their_place_however_a_table_is_drawn(style, align):
    data = built(Table(STATEMENT, style=[*STYLES[style], ("ALIGN", (2, 0), (-1, -1), align)]))
    assert text_of(data).split("\n") == ["\t".join(row).rstrip() for row in STATEMENT]


def test_a_nested_table_follows_the_one_that_holds_it():
    inner = Table([["Year", "Sum"], ["First", "900"], ["Second", "950"]], style=STYLES["grid"])
    for padding in 0, 4:
        style = [*STYLES["grid"], ("BOTTOMPADDING", (1, 1), (1, 1), padding)]
        data = built(Table([["Item", "Terms"], ["Rent", inner], ["Deposit", "4,800"]], style=style))
        assert text_of(data) == "Item\tTerms\nRent\nDeposit\t4,800\nYear\tSum\nFirst\t900\nSecond\t950"


def test_a_statement_has_a_caption_headings_over_columns_and_signs_with_their_figures():
    page = """
        Table 2. Sales by kind

                                 Year to March
        Kind                   2031         2030
        Products  . . . .   $   1,200    $   1,100
        Services                              (40)
        Licences and
          other rights             30
        Total               $   1,230    $   1,060
    """
    caption, grid = arrange(typed(page))
    assert (grid.table.caption, grid.table.header_rows) == (caption.text, 2)
    assert grid.table.rows == [
        ["", "Year to March", "Year to March"],
        ["Kind", "2031", "2030"],
        ["Products", "$ 1,200", "$ 1,100"],
        ["Services", "", "(40)"],
        ["Licences and other rights", "30", ""],
        ["Total", "$ 1,230", "$ 1,060"],
    ]


def test_headings_on_the_left_of_their_figures_and_a_caption_below():
    page = """
        Item      Debit           Credit
        Rent              120
        Refund                              310
        Post               15

        Table 1: Payments
    """
    grid, _ = arrange(typed(page))
    assert list(map("|".join, grid.table.rows)) == ["Item|Debit|Credit", "Rent|120|", "Refund||310", "Post|15|"]
    assert grid.table.caption == "Table 1: Payments"


def test_a_long_heading_of_a_section_does_not_end_a_table():
    page = """
        Item        Debit     Credit     Balance
        Rent          120                    880
        Sums that were paid back in the year:
        Refund                   310       1,190
    """
    assert lines_of(typed(page))[2:] == ["Sums that were paid back in the year:|||", "Refund||310|1,190"]


def test_a_label_that_is_centred_between_rules_spans_its_rows():
    rows = [["Area", "Month", "Sum"]] + [[area if n == 1 else "", f"M{n}", "5"] for area in "AB" for n in range(3)]
    data = built(Table(rows, style=[("LINEBELOW", (0, row), (-1, row), 1, BLACK) for row in (0, 3, 6)]))
    assert text_of(data).split("\n")[1:] == [f"{area}\tM{n}\t5" for area in "AB" for n in range(3)]


def test_a_table_that_goes_on_from_another_page_has_no_header():
    (grid,) = arrange(typed("Rent      120\nRefund            310\nPost       15"))
    assert (grid.table.header_rows, grid.table.rows[1]) == (0, ["Refund", "", "310"])


def test_a_list_that_is_set_in_two_parts_is_one_table():
    rows = [f"Lot {n}     {7 * n}       Lot {n + 10}     {7 * n + 70}" for n in range(20, 30)]
    page = "\n".join(["Lot        Bid       Lot        Bid", *rows])
    assert lines_of(typed(page)) == ["Lot|Bid", *(f"Lot {n}|{7 * n}" for n in range(20, 40))]


def test_the_loose_boxes_of_ocr_make_a_grid_in_any_order():
    chance = random.Random(0)
    pieces = []
    for row, cells in enumerate(STATEMENT):
        for column, text in enumerate(cells):
            left, top = 200 * column + chance.uniform(-4, 4), 40 * row + 2 * column + chance.uniform(-2, 2)
            pieces += [Piece(text, left, top, left + 14 * len(text), top + chance.uniform(30, 38), 0)] if text else []
    for order, piece in enumerate(chance.sample(pieces, len(pieces))):
        piece.order = order
    assert lines_of(sorted(pieces, key=lambda piece: piece.order)) == list(map("|".join, STATEMENT))


def test_cells_that_ocr_ran_together_are_parted():
    words = typed("\n".join("{:8}{:14}{:>9}{:>10}{:>10}".format(*row) for row in STATEMENT))
    credit, balance = (word for word in words if word.top == 24 and word.text != "Refund")
    credit.text, credit.right = "310.00 1,190.00", balance.right
    assert lines_of([word for word in words if word is not balance]) == list(map("|".join, STATEMENT))


ORDINARY = {
    "clauses": """
        1.1       The tenant keeps the garden tidy and clears
                  the gutters each autumn.
        1.2       The owner looks after the roof.
                  (a)     Slates are replaced.
                  (b)     Gutters are painted.
    """,
    "bullets": """
        •     Keys for both doors
        •     Meter readings
        –     A forwarding address
    """,
    "numbered lines": """
        1     The tenant keeps the garden tidy and clears
        2     the gutters each autumn, while the owner
        3     looks after the roof.
    """,
    "contents": """
        Contents
        Parties                        1
        Rent and deposit               2
        Repairs                       11
    """,
    "leaders": """
        1.    Parties ..................   1
        2.    Rent and deposit .........   2
    """,
    "justified": """
        The tenant keeps the garden tidy and clears the
        gutters    each    autumn    unless    otherwise
        agreed,   whereas   the  owner   looks   after it
        and the roof, the boiler and all the outer walls.
    """,
}


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize("boxed", [False, True])
def test_ordinary_text_gains_no_cells(kind, boxed):
    box = [Rule(-5, y, 300, y) for y in (-5, 90)] + [Rule(x, -5, x, 90) for x in (-5, 300)]
    expected = [" ".join(line.split()) for line in ORDINARY[kind].strip().split("\n")]
    assert lines_of(typed(ORDINARY[kind]), box if boxed else []) == expected


def test_signature_blocks_are_read_one_after_the_other():
    page = """
        ACME LTD              BETA INC
        By: ________          By: ________
        Name: Ann Lee         Name: Bo Chan
    """
    blocks = [["ACME LTD", "By: ________", "Name: Ann Lee"], ["BETA INC", "By: ________", "Name: Bo Chan"]]
    assert lines_of(typed(page)) == blocks[0] + blocks[1]


@pytest.mark.parametrize("across", [False, True])
def test_punctuation_may_hang_into_a_gutter_that_has_a_line_down_it(across):
    lines = textwrap.wrap(PROSE * 4, 45)
    lines[14] = f"“{lines[14]}”"
    placed = [(40 + 250 * (n // 11) - 3 * (n == 14), 700 - 12 * (n % 11), line) for n, line in enumerate(lines)]

    def draw(canvas):
        canvas.line(40, 715, 520, 715)
        canvas.line(275, 715, 275, 560)
        for x, y, line in sorted(placed, key=lambda item: -item[1]) if across else placed:
            canvas.drawString(x, y, line)

    assert text_of(pdf(draw)).split("\n") == lines


def test_chinese_columns_do_not_interleave():
    text = "承租人应当按照约定的方法使用租赁物，出租人应当履行租赁物的维修义务，但是当事人另有约定的除外。" * 3
    lines = [text[at : at + 15] for at in range(0, len(text), 15)]
    places = sorted((16 * (n % 5), 170 * (n // 5), line) for n, line in enumerate(lines))
    words = [Piece(line, x, y, x + 10 * len(line), y + 10, order) for order, (y, x, line) in enumerate(places)]
    assert lines_of(words) == lines


def test_a_table_beside_a_column_of_prose_stays_apart_from_it():
    lines = textwrap.wrap(PROSE, 40)
    cells = [(280 + 55 * x, 700 - 12 * y, cell) for y, row in enumerate(STATEMENT) for x, cell in enumerate(row)]
    data = pdf([(40, 700 - 12 * n, line) for n, line in enumerate(lines)] + cells)
    assert text_of(data).split("\n") == lines + ["\t".join(row).rstrip() for row in STATEMENT]


def test_any_scatter_of_words_and_rules_gives_each_word_once():
    texts = ["the", "Item", "1,200", "$", "(a)", "•", "--------", "Table 1", "By:", "2031", "words that run on and on"]
    for seed in range(300):
        chance = random.Random(seed)
        words = []
        for order in range(chance.choice([3, 10, 60])):
            text, x, y = chance.choice(texts), chance.randrange(0, 400, 40), chance.randrange(0, 200, 6)
            words.append(Piece(text, x, y, x + 5 * len(text), y + chance.choice([10, 10, 10, 6, 0]), order))
        rules = [Rule(-3, y, 420, y) for y in chance.sample(range(-3, 220, 18), chance.randrange(6))]
        rules += [Rule(x, -3, x, chance.choice([105, 213])) for x in chance.sample(range(-3, 420, 40), len(rules))]
        blocks = arrange(words, rules)
        rows = [row for block in blocks for row in (block.pieces if isinstance(block, Grid) else [block.pieces])]
        found = [(word.order, text) for row in rows for word in row for text in word.text.split()]
        assert sorted(found) == sorted((word.order, text) for word in words for text in word.text.split()), seed


@pytest.mark.parametrize(("font", "size"), [("Helvetica", 10), ("Helvetica-Bold", 9), ("Times-Bold", 12)])
def test_labels_beside_a_ruled_block_keep_their_rows_in_any_face(font, size):
    rows = [["Item", "Paid", "Owed"]]
    rows += [
        [name, f"{10 * n}", "" if n % 2 else f"{n}"] for n, name in enumerate(["Rent", "Gas", "Post", "Tax", "Ink"])
    ]
    style = [
        ("GRID", (1, 0), (-1, -1), 0.5, colors.black),
        ("LINEBELOW", (0, 0), (0, 0), 0.5, colors.black),
        ("FONTNAME", (0, 1), (0, -1), font),
        ("FONTSIZE", (0, 1), (0, -1), size),
    ]
    table = Table(rows, colWidths=80, rowHeights=14, style=[*style, ("TOPPADDING", (0, 0), (-1, -1), 0)])
    assert text_of(built(table)) == "\n".join("\t".join(row).rstrip() for row in rows)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_justified_clauses_in_narrow_columns_are_no_table(count):
    sentences = [
        "Either party may terminate on written notice under reference GB29-NWBK-6016.",
        "The Supplier shall deliver the Goods within 30 days of the Order.",
        "Liability is capped at $1,000,000 in any year, notwithstanding previous representations.",
    ]
    chance = random.Random(count)
    clauses = [(f"1.{number}", " ".join(chance.sample(sentences, 2))) for number in range(1, 3 * count + 1)]
    style = ParagraphStyle("clause", alignment=TA_JUSTIFY, leftIndent=28, fontSize=11, leading=14)

    def draw(canvas):
        for column in range(count):
            top = 780
            for number, text in clauses[3 * column : 3 * column + 3]:
                paragraph = Paragraph(text, style, bulletText=number)
                top -= paragraph.wrap(560 / count - 16, 800)[1] + 8
                paragraph.drawOn(canvas, 20 + 560 / count * column, top)

    assert text_of(pdf(draw)).split() == " ".join(map(" ".join, clauses)).split()


def test_boxes_round_the_parts_of_a_page_are_not_cells():
    rows = [[f"Grade {letter}", f"1.{at}5", f"2.{at}5", f"3.{at}5"] for at, letter in enumerate("ABCDEFGH")]
    rows[1][2] = rows[6][1] = ""

    def draw(canvas):
        canvas.grid([40, 340], [730, 700, 640, 580])
        canvas.grid([340, 500], [730, 700, 670, 640, 610, 580])
        canvas.drawString(50, 710, "Weekly prices")
        canvas.drawString(350, 710, "Markets")
        for y in (680, 650, 620, 590):
            canvas.drawString(350, y, "Chart")
        for at, row in enumerate(rows):
            for x, text in zip((50, 150, 210, 270), row, strict=True):
                canvas.drawString(x, 688 - 15 * at, text)

    text = text_of(pdf(draw))
    assert all(text.count("\t".join(row)) == 1 for row in rows)


def test_columns_that_are_stored_line_by_line_may_hold_a_table():
    left, right = textwrap.wrap(PROSE * 5, 48), textwrap.wrap(PROSE * 2, 48)
    left[::2] = map(str.capitalize, left[::2])
    rates = [(f"Rate {letter}", f"{at + 1}.50") for at, letter in enumerate("ABCDEFGHIJ")]
    placed = [(50, 700 - 12 * at, line) for at, line in enumerate(left)]
    placed += [(320, 697 - 12 * at, line) for at, line in enumerate(right)]
    for at, (label, rate) in enumerate(rates, len(right) + 1):
        placed += [(320, 697 - 12 * at, label), (480, 697 - 12 * at, rate)]
    lines = text_of(pdf(sorted(placed, key=lambda item: -item[1]))).split("\n")
    assert list(dict.fromkeys(lines)) == list(dict.fromkeys([*left, *right, *map("\t".join, rates)]))


def test_a_line_down_that_only_the_header_has_leaves_figures_in_their_columns():
    rows = [["Illness", "Total", "Rural", "Town"], *([f"Kind {letter}", "1.9", "2.1", ""] for letter in "ABCDEFG")]
    rows[3][1] = ""

    def draw(canvas):
        canvas.grid([40, 460], [712 - 16 * at for at in range(len(rows) + 1)])
        canvas.line(380, 712, 380, 696)
        for at, row in enumerate(rows):
            for x, text in zip((50, 250, 320, 400), row, strict=True):
                canvas.drawString(x, 700 - 16 * at, text)

    assert text_of(pdf(draw)).split("\n") == ["\t".join(row).rstrip() for row in rows]


def test_chinese_columns_that_are_full_of_figures_are_no_table():
    def clause(number: int) -> list[str]:
        return [
            "投保人应当在本保单下",
            f"保单2024-00087{number}项下",
            "人民币12,500.00元及",
            "利息1,250,000.00元",
            "均付清。",
        ]

    columns = [[line for number in numbers for line in clause(number)] for numbers in ((1, 2), (3, 4))]
    words = [
        Piece(text, x, 12 * row, x + (100 if text[-1] != "。" else 40), 12 * row + 10, 20 * x + row)
        for x, column in zip((0, 130), columns, strict=True)
        for row, text in enumerate(column)
    ]
    assert lines_of(words) == columns[0] + columns[1]

"""A PDF's words come out as they look: struck, hidden, drawn twice, spread out or in a symbol font."""

import io

import pytest
from reportlab.pdfbase.pdfmetrics import stringWidth
from reportlab.platypus import Paragraph, SimpleDocTemplate

from gemlet.documents import read_bytes
from tests.documents.readers.pdfs import by_hand, pdf, text_of

FEE = "Pay within 3045 days of delivery."
BODY = [f"Line {n} of the lease says that the tenant keeps the garden tidy all year." for n in range(12)]


def x_of(text: str, part: str) -> tuple[float, float]:
    """Where `part` starts and ends in a line that starts at 50."""
    at = text.index(part)
    return 50 + stringWidth(text[:at], "Helvetica", 10), 50 + stringWidth(text[: at + len(part)], "Helvetica", 10)


def marked_up(markup: str) -> str:
    SimpleDocTemplate(file := io.BytesIO()).build([Paragraph(markup)])
    return text_of(file.getvalue())


def write_body(canvas) -> None:
    for n, line in enumerate(BODY):
        canvas.drawString(50, 600 - 14 * n, line)


STROKES = {
    "line": lambda canvas, left, right: canvas.line(left, 703, right, 703),
    "thin box": lambda canvas, left, right: canvas.rect(left, 702.5, right - left, 0.6, stroke=0, fill=1),
    "double": lambda canvas, left, right: canvas.lines([(left, 702, right, 702), (left, 704, right, 704)]),
    "slanted": lambda canvas, left, right: canvas.line(left, 700, right, 706),
}


@pytest.mark.parametrize("stroke", STROKES)
@pytest.mark.parametrize("part", ["30", "within 3045 days"])
@pytest.mark.parametrize("turn", [0, 90])
def test_struck_text_is_marked(stroke, part, turn):
    def draw(canvas):
        canvas.translate(800 if turn else 0, 0)
        canvas.rotate(turn)
        canvas.drawString(50, 700, FEE)
        STROKES[stroke](canvas, *x_of(FEE, part))

    assert text_of(pdf(draw)) == FEE.replace(part, f"~~{part}~~")


def test_a_strike_out_annotation_is_marked():
    left, right = x_of(FEE, "30")
    corners = b"%f 708 %f 708 %f 698 %f 698" % (left, right, left, right)
    annotation = b"/Annots[<</Subtype/StrikeOut/Rect[0 690 500 710]/QuadPoints[%s]>>]" % corners
    data = by_hand(b"BT/F 10 Tf 50 700 Td(%s)Tj ET" % FEE.encode(), page=annotation)
    assert text_of(data) == "Pay within ~~30~~45 days of delivery."


def test_underlines_overlines_and_grid_lines_strike_nothing():
    def draw(canvas):
        canvas.drawString(50, 700, FEE)
        canvas.drawString(200, 600, "12")
        canvas.lines([(50, 699, 200, 699), (50, 700, 200, 700), (50, 708, 200, 708), (50, 603, 500, 603)])

    assert text_of(pdf(draw)).split() == [*FEE.split(), "12"]


@pytest.mark.parametrize(
    "secret",
    [
        b"BT/F 10 Tf 3 Tr 50 650 Td(secret words)Tj ET",
        b"1 g BT/F 10 Tf 50 650 Td(secret words)Tj ET",
        b"BT/F 10 Tf 700 650 Td(secret words)Tj ET",
        b"BT/F 10 Tf 50 650 Td(secret words)Tj ET 45 645 100 16 re f",
        b"45 645 100 16 re f BT/F 10 Tf 50 650 Td(secret words)Tj ET",
        b"BT/F 10 Tf 50 650 Td(secret words)Tj ET 1 g 45 645 100 16 re f",
        b"BT/F 10 Tf 3 Tr 50 700 Td(Shown)Tj ET",
    ],
)
def test_hidden_text_is_left_out(secret):
    assert text_of(by_hand(b"q %s Q BT/F 10 Tf 50 700 Td(Shown)Tj ET" % secret)) == "Shown"


def test_a_layer_is_read_only_if_it_is_switched_on():
    content = b"/OC/A BDC BT/F 10 Tf 50 700 Td(Shown)Tj ET EMC /OC/B BDC BT/F 10 Tf 50 650 Td(secret)Tj ET EMC"
    layers = [b"<</Type/OCG/Name(a)>>", b"<</Type/OCG/Name(b)>>"]
    catalog = b"/OCProperties<</OCGs[6 0 R 7 0 R]/D<</OFF[7 0 R]>>>>"
    assert (
        text_of(by_hand(content, resources=b"/Properties<</A 6 0 R/B 7 0 R>>", catalog=catalog, more=layers)) == "Shown"
    )


def test_a_box_over_part_of_a_line_hides_that_part():
    def draw(canvas):
        canvas.drawString(50, 700, FEE)
        left, right = x_of(FEE, "3045")
        canvas.rect(left - 1, 697, right - left + 2, 12, stroke=0, fill=1)

    assert text_of(pdf(draw)).split() == FEE.replace("3045", "").split()


def test_a_correction_typed_over_a_white_patch_replaces_the_old_text():
    content = b"BT/F 10 Tf 50 700 Td(Fee 950)Tj ET 1 g 68.5 697 30 12 re f 0 g BT/F 10 Tf 69.5 700 Td(650)Tj ET"
    assert text_of(by_hand(content)) == "Fee 650"


def test_text_that_only_seems_hidden_is_kept():
    def draw(canvas):
        canvas.rect(45, 695, 200, 16, fill=1)
        canvas.drawString(50, 650, "highlighted")
        canvas.setFillGray(1)
        canvas.drawString(50, 700, "white on black")
        canvas.setFillColorRGB(1, 1, 0, alpha=0.4)
        canvas.rect(45, 645, 200, 16, fill=1, stroke=0)

    assert text_of(pdf(draw)) == "white on black\nhighlighted"


@pytest.mark.parametrize(("shift", "grey"), [(0, 0), (0.3, 0), (1.2, 0.7)])
@pytest.mark.parametrize("block", [False, True])
def test_text_that_is_drawn_twice_is_read_once(shift, grey, block):
    def draw(canvas):
        copies = [(n, copy) for n in range(len(BODY)) for copy in (0, 1)]
        for n, copy in sorted(copies, key=lambda pair: pair[1]) if block else copies:
            canvas.setFillGray(0 if copy else grey)
            canvas.drawString(50 - shift * copy, 600 - 14 * n + shift * copy, BODY[n])

    assert text_of(pdf(draw)).split("\n") == BODY


@pytest.mark.parametrize(("angle", "size", "tiled"), [(45, 60, False), (-30, 12, True), (0, 60, False), (0, 12, True)])
def test_a_watermark_is_given_once_and_apart(angle, size, tiled):
    def draw(canvas):
        write_body(canvas)
        canvas.setFillGray(0.8)
        canvas.setFontSize(size)
        for x, y in [(x, y) for x in range(40, 500, 150) for y in range(100, 800, 62)] if tiled else [(90, 480)]:
            canvas.saveState()
            canvas.translate(x, y)
            canvas.rotate(angle)
            canvas.drawString(0, 0, "DRAFT 2031")
            canvas.restoreState()

    body = "\n".join(BODY)
    assert [(p.location, p.text) for p in read_bytes(pdf(draw, draw), "a.pdf").passages] == [
        ("page 1", body),
        ("page 1, watermark or slanted text", "DRAFT 2031"),
        ("page 2", body),
    ]


def test_grey_text_and_a_light_title_are_no_watermarks():
    def draw(canvas):
        write_body(canvas)
        canvas.rect(0, 680, 595, 80, fill=1)
        canvas.setFillGray(0.85)
        canvas.drawString(50, 300, "Small print.")
        canvas.setFontSize(40)
        canvas.drawString(50, 700, "Lease")

    assert text_of(pdf(draw)).split("\n") == ["Lease", *BODY, "Small print."]


@pytest.mark.parametrize("kind", [b"Type1", b"TrueType"])
@pytest.mark.parametrize(
    ("font", "codes", "looks"),
    [
        (b"Symbol", b"-20 \xb3 5 \xb1 a", "−20 ≥ 5 ± α"),
        (b"Wingdings", b"\xfe \xa8", "☑ ☐"),
        (b"ZapfDingbats", b"4 8", "✔ ✘"),
    ],
)
def test_symbol_fonts_come_out_as_they_look(kind, font, codes, looks):
    data = by_hand(b"BT/F 12 Tf 50 700 Td(%s)Tj ET" % codes, b"<</Type/Font/Subtype/%s/BaseFont/%s>>" % (kind, font))
    assert text_of(data) == looks


def test_a_glyph_with_no_meaning_is_marked_and_named():
    font = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding<</Differences[1/g7]>>>>"
    document = read_bytes(by_hand(b"BT/F 12 Tf 50 700 Td(Take 50 \x01g a day)Tj ET", font), "a.pdf")
    assert document.passages[0].text == "Take 50 \ufffdg a day" and "characters on page 1" in document.unread[0]


def test_check_boxes_show_their_state():
    def draw(canvas):
        for y, label, checked in ((700, "Monthly", True), (670, "Yearly", False)):
            canvas.acroForm.checkbox(name=label, x=50, y=y - 2, size=12, checked=checked)
            canvas.drawString(66, y, label)

    assert text_of(pdf(draw)) == "☑ Monthly\n☐ Yearly"


def test_a_field_that_is_left_to_the_viewer_to_draw_is_read():
    field = b"/Annots[<</Subtype/Widget/FT/Tx/T(rent)/V(950)/Rect[78 696 200 710]>>]"
    assert text_of(by_hand(b"BT/F 10 Tf 50 700 Td(Rent:)Tj ET", page=field)) == "Rent: 950"


@pytest.mark.parametrize(
    ("markup", "looks"),
    [
        ("5 x 10<super>-6</super> mol", "5 x 10^-6 mol"),
        ("80 m<super>2</super>, or 2<super>n</super>", "80 m^2, or 2^n"),
        ("a campus<super>30</super> and H<sub>2</sub>O", "a campus^30 and H2O"),
        ("2<super>1</super>/<sub>2</sub> days", "2 1/2 days"),
    ],
)
def test_powers_and_fractions(markup, looks):
    assert marked_up(markup) == looks


def test_a_stacked_fraction_stays_in_its_sentence():
    def draw(canvas):
        for x, y, text in ((50, 700, "She holds"), (98, 706, "1"), (98, 694, "3"), (108, 700, "of the shares.")):
            canvas.drawString(x, y, text)
        canvas.line(97, 703, 104.5, 703)

    assert text_of(pdf(draw)) == "She holds 1/3 of the shares."


@pytest.mark.parametrize("way", ["even gaps", "even slots", "spacing"])
@pytest.mark.parametrize("name", ["GB29NWBK6016I1", "40071238"])
def test_an_identifier_gains_no_spaces(way, name):
    def draw(canvas):
        canvas.drawString(50, 700, "Pay account")
        x = 112
        for letter in name:
            if way != "spacing":
                canvas.drawString(x, 700, letter)
            x += 10 if way == "even slots" else stringWidth(letter, "Helvetica", 10) + 3
        if way == "spacing":
            canvas.drawString(112, 700, name, charSpace=3)

    assert text_of(pdf(draw)) == f"Pay account {name}"


def test_spread_words_keep_the_spaces_between_them():
    content = b"BT/F 10 Tf 50 700 Td(The )Tj[%s]TJ ET" % b"-400".join(b"(%c)" % letter for letter in b"TERMS OF USE")
    assert text_of(by_hand(content)) == "The TERMS OF USE"


def test_signs_of_a_renamed_symbol_font_are_known_by_their_codes():
    names = b"/uniF02D/uniF06D/uniF0A3/uniF052"
    font = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding<</Differences[1%s]>>>>" % names
    content = b"BT/F 10 Tf 50 700 Td(\x0120, \x03 5 \x02g, \x04 yes, \x03 no)Tj ET"
    assert text_of(by_hand(content, font)) == "−20, ≤ 5 μg, ☑ yes, ☐ no"


def test_spaces_between_single_letters_stay():
    assert text_of(pdf([(50, 700, "Grades A B C D and 1 2 3 4")])) == "Grades A B C D and 1 2 3 4"
    words = b"Choose any one from the four grades that follow: 1 2 3 4".split()
    content = b"BT/F 10 Tf 50 700 Td[%s]TJ ET" % b"-333".join(b"(%s)" % word for word in words)  # as TeX writes it
    assert text_of(by_hand(content)).encode().split() == words


def test_lone_glyphs_of_a_font_that_is_not_embedded_are_read():
    clause = "租金每月3200元，押二付一。"

    def draw(canvas):
        canvas.setFont("STSong-Light", 12)
        for at, letter in enumerate(clause):
            canvas.drawString(50 + stringWidth(clause[:at], "STSong-Light", 12), 700, letter)

    assert text_of(pdf(draw)) == clause


def test_a_bold_copy_that_is_marked_as_saying_nothing_loses_no_letters():
    """As Qt writes it, with each glyph placed by itself."""
    glyphs = b"(2) Tj 6 0 Td (5) Tj 6 0 Td (0) Tj"
    copy = b"/Span <</ActualText <>>> BDC 1 0 0 1 99.7 700 Tm %s EMC" % glyphs
    assert text_of(by_hand(b"BT /F 11 Tf 100 700 Td %s %s ET" % (glyphs, copy))) == "250"


@pytest.mark.parametrize("size", [10, 26])
def test_the_last_bold_copy_may_run_on_into_the_next_words(size):
    bold, whole = "Annual report for", "Annual report for 2011"

    def draw(canvas):
        canvas.setFontSize(size)
        for x, y, text in [(104.3, 700, bold), (103.9, 700.3, bold), (104.3, 700.3, bold), (103.9, 700, whole)]:
            canvas.drawString(x, y, text)

    assert text_of(pdf(draw)) == whole


@pytest.mark.parametrize(("shift", "expected"), [(-14, "☐ Yes ☑ No"), (20, "Yes ☐ No ☑")])
def test_check_boxes_that_are_drawn_with_lines(shift, expected):
    def draw(canvas):
        for x, label in [(100, "Yes"), (145, "No")]:
            canvas.drawString(x, 700, label)
            canvas.rect(x + shift, 698, 10, 10)
        canvas.line(145 + shift, 698, 155 + shift, 708)
        canvas.line(145 + shift, 708, 155 + shift, 698)
        canvas.drawString(100, 600, "Code")
        for x in (130, 140, 150):
            canvas.rect(x, 598, 10, 10)

    assert text_of(pdf(draw)).split() == [*expected.split(), "Code"]


def test_glyphs_that_a_printer_driver_draws_again_change_no_figure():
    """It paints in bands, and repeats the glyphs that reach into the next."""
    whole = b"BT /F 10 Tf 100 700 Td ($749) Tj ET BT /F 10 Tf 200 700 Td (Hefty) Tj ET "
    parts = b"BT /F 10 Tf 100 700 Td [($) -1112 (9)] TJ ET BT /F 10 Tf 200 700 Td [(H) -556 (ft)] TJ ET "
    assert text_of(by_hand(whole + parts)).split() == ["$749", "Hefty"]
    assert text_of(by_hand(parts + whole)).split() == ["$749", "Hefty"]

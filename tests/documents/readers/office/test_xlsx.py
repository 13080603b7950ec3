import random
from datetime import date

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference

from gemlet import GemletError
from gemlet.documents.readers.office.number_formats import shown_number, shown_text
from tests.documents.readers.office.samples import read_saved, text_of

ACCOUNTING = '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)'
SCALED = '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0'


@pytest.mark.parametrize(
    ("code", "value", "shown"),
    [
        ("General", 0.1 + 0.2, "0.3"),
        ("General", 0.00001234, "0.00001234"),
        ('General" m"', -2.5, "-2.5 m"),
        ("0.00", 2.675, "2.68"),
        ("0.00", -0.001, "0.00"),
        ("0", 2.5, "3"),
        ("#.##", 0.5, ".5"),
        ("#,##0.00", -1234567.891, "-1,234,567.89"),
        ("#,##0;(#,##0)", -12553, "(12553)"),
        ('#,##0" kg"', 12553, "12,553 kg"),
        ("#,##0.00\\ [$€-40C]", 1450, "1,450.00 €"),
        ("¥#,##0;¥-#,##0", -1450, "¥-1,450"),
        (ACCOUNTING, -1450, "$(1,450.00)"),
        (ACCOUNTING, 0, "$-"),
        (SCALED, 1250000, "1.3M"),
        (SCALED, 1450, "1.5K"),
        (SCALED, -7, "-7"),
        ('0\\.0,"万"', 123456, "12.3万"),
        ("000-00-0000", 1234567, "001-23-4567"),
        ("[<=9999999]###-####;(###) ###-####", 2125550100, "(212) 555-0100"),
        ('[=1]"Yes";[=0]"No"', 0, "No"),
        ("[Red]0.0%", 0.0755, "7.6%"),
        ('0"%"', 7, "7%"),
        (";;;", 5, ""),
        ("0.00E+00", 0.00012345, "1.23E-04"),
        ("0.0E+0", 9.99, "1.0E+1"),
        ("##0.0E+0", 12345, "12.3E+3"),
        ("# ?/?", 2.3333, "2 1/3"),
        ("# ??/??", -0.75, "-3/4"),
        ("# ?/?", 2.999, "3"),
        ("?/8", 2.675, "21/8"),
        ("# ??/100", 1.25, "1 25/100"),
        ("[h]:mm:ss", 1.5208333333, "36:30:00"),
        ("[mm]:ss", 0.05, "72:00"),
        ("mm:ss.0", 61.25 / 86400, "01:01.3"),
        ("h:mm AM/PM", 0.5, "12:00 PM"),
        ("m/d/yy h:mm", 45352.75, "2024-03-01 18:00"),
        ("dd.mm.yyyy", 45352, "2024-03-01"),
        ("dddd, mmmm d, yyyy", 45352, "Friday, March 1, 2024"),
        ("[$-407]d. mmmm yyyy", 45352, "2024-03-01"),
        ('yyyy"年"m"月"d"日"', 45352, "2024年3月1日"),
        ('[$-411]ggge"年"m"月"d"日"', 45352, "2024-03-01"),
        ("yyyy-mm-dd", 1, "1900-01-01"),
        ("yyyy-mm-dd", 1e12, "1000000000000"),
        ("@", 12.5, "12.5"),
    ],
)
def test_a_number_is_shown_in_its_format(code, value, shown):
    assert shown_number(value, code) == shown


def test_fixed_formats_agree_with_python():
    chance = random.Random(0)
    for _ in range(500):
        value, places = chance.uniform(-1, 1) * 10 ** chance.randrange(1, 9), chance.randrange(1, 5)
        assert shown_number(value, "#,##0." + "0" * places) == f"{value:z,.{places}f}"
        assert shown_number(value, f"0.{'0' * places}E+00") == f"{value:.{places}E}"


def test_text_has_a_section_of_its_own():
    assert [shown_text("A7", code) for code in ('"No. "@', '0;0;0;"<"@">"', "0.00", ";;;")] == [
        "No. A7",
        "<A7>",
        "A7",
        "",
    ]


def test_sheets_keep_their_rows_and_name_what_they_lack():
    book = openpyxl.Workbook()
    book.epoch = openpyxl.utils.datetime.CALENDAR_MAC_1904
    book.active.title = "收入"
    book.active.append(["North", None, 12553, 0.075, date(2024, 3, 1), True])
    book.active["D1"].number_format = "0.0%"
    book.active["A4"], book.active["B4"] = "Total", "=C1"
    book.active.row_dimensions[4].hidden = True
    (chart := BarChart()).add_data(Reference(book.active, 3, 1))
    book.active.add_chart(chart)
    book.create_sheet("Far")["XFD100000"] = "corner"
    document = read_saved(book, "a.xlsx")
    assert [(passage.location, passage.text) for passage in document.passages] == [
        ("sheet 收入, A1:F4 (partly hidden)", "North\t\t12553\t7.5%\t2024-03-01\tTRUE\nTotal"),
        ("sheet 收入, drawings", "Chart"),
        ("sheet Far, XFD100000", "corner"),
    ]
    assert "1 of its formulas" in document.unread[0]
    assert "1 chart was not read (sheet 收入)" in document.unread[1]


def test_each_passage_has_the_title_and_header_of_its_own_table():
    sheet = (book := openpyxl.Workbook()).active
    for title, header in (("Sales", ["Shop", "Units"]), ("Staff", ["Name", "Age", "Pay"])):
        for row in [[title], header, *([f"{title} {n}", *range(n, n + len(header) - 1)] for n in range(300)), []]:
            sheet.append(row)
    passages = read_saved(book, "a.xlsx").passages
    assert next(one for one in passages if "Sales 250\t" in one.text).text.startswith("Sales\nShop\tUnits\n")
    last = passages[-1]
    assert last.text.startswith("Staff\nName\tAge\tPay\n")
    first_row = sheet[last.location.removeprefix("sheet Sheet, ")][0]
    assert last.text[last.repeated :].startswith(first_row[0].value) and last.location.endswith(":C605")


def test_a_merged_value_fills_only_rows_that_hold_something():
    sheet = (book := openpyxl.Workbook()).active
    sheet.append(["East", 1])
    sheet.append([None, 2])
    sheet.merged_cells.ranges.add(openpyxl.worksheet.cell_range.CellRange("A1:A1048576"))
    assert text_of(read_saved(book, "a.xlsx")) == "East\t1\nEast\t2"


def test_a_workbook_that_spans_too_many_cells_is_refused(monkeypatch):
    monkeypatch.setattr("gemlet.documents.readers.office.sheets._MOST_CELLS", 20_000)
    book = openpyxl.Workbook()
    book.active["XFD1"] = book.active["XFD2"] = 1
    with pytest.raises(GemletError, match="limit of 20,000 cells"):
        read_saved(book, "a.xlsx")


def test_what_was_typed_in_a_header_or_footer_is_read():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet["A1"], sheet.oddHeader.left.text, sheet.oddHeader.left.size = 5, "R&&D, in thousands", 14
    sheet.oddFooter.center.text, sheet.oddFooter.right.text = "Page &P of &N", "&A"
    _, printed = read_saved(book, "a.xlsx").passages
    assert (printed.location, printed.text) == ("sheet Sheet, header and footer", "R&D, in thousands")

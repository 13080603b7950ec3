"""Tables of any format on their way into passages."""

import csv
import io
import random
import re

import pytest

from gemlet import GemletError
from gemlet.documents import read_bytes
from gemlet.documents.document import Box
from gemlet.documents.readers.passages import MOST_LEAD_BYTES, PASSAGE_BYTES, cut
from gemlet.documents.readers.tables import Cell, Table, table_lines, table_of

BODY = [[f"item {chr(97 + n % 26)}", str(n * 7), f"{n}.50"] for n in range(300)]
WORDS = [[f"name {chr(97 + n % 26)}{chr(97 + n // 26)}", "Leeds", "nurse"] for n in range(300)]


def passages(rows):
    csv.writer(file := io.StringIO()).writerows(rows)
    return read_bytes(file.getvalue().encode(), "a.csv").passages


def lead(passage):
    return passage.text[: passage.repeated].removesuffix("\n")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([["Item", "Sold", "Price"], *BODY], "Item\tSold\tPrice"),
        ([["", "2023", "2024"], *BODY], "\t2023\t2024"),
        ([["Item", "Q1", "Q2"], *BODY], "Item\tQ1\tQ2"),
        ([["Item", "2024-01-31", "2024-02-29"], *BODY], "Item\t2024-01-31\t2024-02-29"),
        ([["Name", "Town", "Job"], *WORDS], "Name\tTown\tJob"),
        ([[], ["Sales", "", ""], ["", "", ""], ["Item", "Sold", "Price"], *BODY], "Sales\nItem\tSold\tPrice"),
        ([["Sales"], ["in euros"], ["Item", "Sold", "Price"], [], *BODY], "Sales\nin euros\nItem\tSold\tPrice"),
        ([["Item", "North", ""], ["", "Sold", "Price"], *BODY], "Item\tNorth\n\tSold\tPrice"),
        ([["Item", "Mass", "Price"], ["", "(kg)", "(€)"], *BODY], "Item\tMass\tPrice\n\t(kg)\t(€)"),
        ([["Item", "Sold", "Price"], ["item", "n/a", "-"], *BODY], "Item\tSold\tPrice"),
        ([["Item", "Sold", "Price"], *BODY[:9], [], ["Fruit"], *BODY], "Item\tSold\tPrice"),
        ([["Item", "Sold", "Price"], *(row for one in BODY for row in ([], one))], "Item\tSold\tPrice"),
        ([["Item", "Sold", "Price"], *BODY, [], ["Stock"], ["Part", "Left", "Cost"], *BODY], "Stock\nPart\tLeft\tCost"),
        ([["Shop:", "12"], ["Item", "Sold", "Price"], *BODY], "Shop:\t12\nItem\tSold\tPrice"),
        (BODY, ""),
        (WORDS, ""),
        ([["Sales"], *BODY], "Sales"),
        ([[f"AB-{n}", f"user{n}@example.com"] for n in range(300)], ""),
    ],
)
def test_later_passages_repeat_the_header_and_never_a_row_of_data(rows, expected):
    first, *_, last = passages(rows)
    assert first.repeated == 0 and lead(last) == expected


@pytest.mark.parametrize("seed", range(12))
def test_every_value_stands_once_under_its_heading_however_the_table_is_cut(seed):
    chance = random.Random(seed)
    width, longest = [(3, 1), (5, 500), (70, 2), (900, 1)][seed % 4]
    header = [f"heading of c{column}" for column in range(width)]
    rows = [
        [
            " ".join([f"r{row}c{column}"] * chance.choice([0, 0, 1, chance.randint(1, longest)]))
            for column in range(width)
        ]
        for row in range(12 if width > 100 else 200 if longest == 1 else 40)
    ]
    found = []
    for passage in cut(table_lines(Table([header, *rows], 1, "Caption"), range(len(rows) + 1)), lambda *_: ""):
        assert len(passage.text.encode()) <= PASSAGE_BYTES + MOST_LEAD_BYTES
        lines = [line.split("\t") for line in passage.text.split("\n")]
        headings = next(cells for cells in lines if "heading of" in "".join(cells))
        for cells in lines:
            for at, cell in enumerate(cells):
                for value, column in re.findall(r"\b(r\d+(c\d+))", cell):
                    assert headings[at] == f"heading of {column}"
                    found += [value] if at else []  # the first column is repeated to name a row that is cut
    assert sorted(found) == sorted(word for row in rows for cell in row[1:] for word in cell.split())


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ("<tr><th>A<th>B<tr><td>x<td>1<tr><th>C<th>D", "C\tD"),
        ("<tr><th>A<th>B<tr><td>x<td>1<tr><th>Sum<th>1", "A\tB"),
        (
            "<tr><td><td colspan=4>Year<tr><td><td colspan=2>2021<td colspan=2>2020",
            "\tYear\tYear\tYear\tYear\n\t2021\t2021\t2020\t2020",
        ),
    ],
)
def test_the_header_in_force_is_the_one_repeated(top, expected):
    page = f"<table>{top}" + "<tr><td>Sales<td>$<td>1,000<td>$<td>1,500" * 200
    assert lead(read_bytes(page.encode(), "a.html").passages[-1]) == expected


def test_a_row_that_fits_a_passage_is_never_cut():
    rows = [["Name", "Note", "Sum"], *([f"n{n}", "Some words. " * 100 + "End", str(n)] for n in range(9))]
    assert [passage.text for passage in passages(rows)] == ["Name\tNote\tSum\n" + "\t".join(row) for row in rows[1:]]


def test_a_header_is_not_left_behind_its_rows():
    for length in range(1500, 1600, 7):
        page = f"<p>{'a' * length}.<table><caption>Fees</caption><tr><th>Item<th>Sum<tr><td>{'b' * 99}<td>1</table>"
        assert read_bytes(page.encode(), "a.html").passages[-1].text == f"Fees\nItem\tSum\n{'b' * 99}\t1"


@pytest.mark.parametrize("width", [3, 600])
def test_boxes_follow_their_words(width):
    rows = [
        [f"w{row * width + column}" if (row + column) % 3 else "" for column in range(width)]
        for row in range(1800 // width)
    ]
    lines = []
    for line in table_lines(Table(rows, 1), range(len(rows))):
        boxes = (Box(int(word[1]), 0, 0, 1, 1, *word.span()) for word in re.finditer(r"w(\d+)", line.text))
        lines.append(line._replace(boxes=tuple(boxes)))
    found = [(box.page, one.text[box.start : box.end]) for one in cut(lines, lambda *_: "") for box in one.boxes]
    assert sorted(found) == [(int(cell[1:]), cell) for row in rows for cell in row if cell]


def test_a_guessed_header_spreads_over_its_columns():
    top = [[Cell("Item", rows=2), Cell("North", columns=2)], [Cell("Sold"), Cell("Price")]]
    table = table_of([*top, *([Cell(text) for text in row] for row in BODY[:3]), [Cell("All", columns=2), Cell("9")]])
    *_, last = table_lines(table, range(6))
    assert (last.lead, last.text) == ("Item\tNorth\tNorth\nItem\tSold\tPrice", "All\t\t9")


def test_spans_are_bounded():
    assert table_of([[Cell("a", 10**9, 10**9), Cell("b", -1, -1)]]).rows == [["a", *[""] * 999, "b"]]
    with pytest.raises(GemletError, match="merged cells"):
        read_bytes(b"<table><tr>" + b"<th colspan=1000 rowspan=0>a" * 100 + b"<tr>" * 1000, "a.html")


def test_a_markdown_table_carries_its_header():
    head = "Table 2: Sales.\n\n| Item | Sold | Price |\n|---|--:|--:|\n"
    text = head + "".join(f"| {' | '.join(row)} |\n" for row in BODY) + "\n" + "Then some prose. " * 200
    found = read_bytes(text.encode(), "a.md").passages
    assert lead(found[1]) == head.replace("\n\n", "\n").strip() and not found[-1].repeated
    assert "".join(one.text[one.repeated :] for one in found).replace("\n", "").replace(" ", "") == "".join(
        text.split()
    )


@pytest.mark.parametrize(
    ("between", "last_row", "expected"),
    [
        ([["Total", "5", "6"], ["Part", "Cost", "Stock"]], ["Bolt", "2", "3"], "Part\tCost\tStock"),
        ([["Part", "Cost"]], ["Bolt", "2"], "Part\tCost"),
        ([["Nuts", "sold out", "on request"]], ["Bolt", "2", "3"], "Item\tSold\tPrice"),
    ],
)
def test_a_table_may_follow_another_with_no_empty_row(between, last_row, expected):
    assert lead(passages([["Item", "Sold", "Price"], *BODY[:9], *between, *[last_row] * 400])[-1]) == expected

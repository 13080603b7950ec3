"""A random table with gaps and spans reads back as the same grid from every format."""

import html
import io
import random
from dataclasses import dataclass

import docx
import openpyxl
import pytest
from reportlab.lib import colors
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from gemlet.documents import read_bytes

WORDS = "copper valve harbour timber ferry garden boiler ledger window cable gravel engine basket lantern".split()  # noqa: SIM905
BEFORE = "The figures below were agreed at the meeting in the spring, and they replace all of those given before it."
AFTER = "Nothing in this table changes what either side owes for the work that was finished in the year before."


@dataclass
class Sample:
    cells: dict[tuple[int, int], str]  # by row and column; a merged cell is at its top left
    merged: list[tuple[int, int, int, int]]  # first row and column, last row and column
    size: tuple[int, int]
    header: int
    wordy: int | None  # the column whose text is long enough to wrap

    def rows(self) -> list[list[str]]:
        return [[self.cells.get((row, column), "") for column in range(self.size[1])] for row in range(self.size[0])]

    def expected(self) -> list[str]:
        """A merged cell repeats down, and across a header."""
        rows = self.rows()
        for top, left, bottom, right in self.merged:
            for row in range(top, bottom + 1):
                for column in range(left, right + 1 if top < self.header else left + 1):
                    rows[row][column] = self.cells[top, left]
        return ["\t".join(row).rstrip() for row in rows]


def sample(seed: int, boxed: bool = True) -> Sample:
    """Without boxes, a page shows a merged cell only by centring it, so those are of two short rows at most."""
    chance = random.Random(seed)

    def words(count: int) -> str:
        return " ".join(chance.sample(WORDS, count)).capitalize()

    def figure() -> str:
        number = chance.randrange(10 ** chance.randint(1, 6)) / 100
        return chance.choice(["{:,.2f}", "({:,.2f})", "-{:.1f}", "${:,.0f}", "{:.1f}%"]).format(number)

    width, header = chance.randint(3, 6), chance.randint(1, 2)
    depth = header + chance.randint(4, 10)
    wordy = chance.choice([None, 1]) if width > 3 else None
    cells = {(header - 1, column): word.title() for column, word in enumerate(chance.sample(WORDS, width))}
    merged = []
    if header == 2:
        first = 2 if wordy else 1
        for column in range(first):
            cells[0, column] = cells.pop((1, column))
            merged.append((0, column, 1, column))
        for left, right in [(first, width - 1)] if width - first < 4 else [(first, first + 1), (first + 2, width - 1)]:
            cells[0, left] = f"Year to March {2030 + left}"
            merged.append((0, left, 0, right))
    row = header
    while row < depth:
        span = min(chance.choice([1, 1, 1, 1, 2, 3 if boxed else 1]), depth - row)
        if span > 1 or row == header or chance.random() < 0.9:
            cells[row, 0] = words(1 if span > 1 else chance.randint(1, 2))
        if span > 1:
            merged.append((row, 0, row + span - 1, 0))
        for line in range(row, row + span):
            if wordy:
                cells[line, wordy] = words(chance.randint(1, 9 if boxed or span == 1 else 2))
            figures = range(2 if wordy else 1, width)
            for column in chance.sample(figures, chance.randint(1, len(figures))):
                cells[line, column] = figure()
            if boxed and line > header + 1 and (line, width - 2) in cells and (line, width - 1) not in cells:
                merged += [(line, width - 2, line, width - 1)] if chance.random() < 0.4 else []
        row += span
    return Sample(cells, merged, (depth, width), header, wordy)


def as_pdf(table: Sample, seed: int, rules: str) -> bytes:
    chance = random.Random(seed)
    font, size = chance.choice(["Helvetica", "Times-Roman"]), chance.choice([8, 9, 10])
    text = ParagraphStyle("text", fontName=font, fontSize=size, leading=1.2 * size)
    rows: list[list] = table.rows()
    for row in rows[table.header :] if table.wordy else ():
        row[table.wordy] = Paragraph(row[table.wordy], text)
    padding = chance.choice([2, 3])
    style = [
        ("FONT", (0, 0), (-1, -1), font, size, 1.2 * size),
        ("TOPPADDING", (0, 0), (-1, -1), padding),
        ("BOTTOMPADDING", (0, 0), (-1, -1), padding),
        ("VALIGN", (0, 0), (-1, -1), chance.choice(["TOP", "MIDDLE", "BOTTOM"])),
        ("ALIGN", (2 if table.wordy else 1, 0), (-1, -1), chance.choice(["LEFT", "CENTRE", "RIGHT"])),
    ]
    for top, left, bottom, right in table.merged:
        area = (left, top), (right, bottom)
        style += [("SPAN", *area), ("VALIGN", *area, "MIDDLE")]
        if right > left and top == 0:
            style += [("ALIGN", *area, "CENTRE")]
            style += [("LINEBELOW", *area, 0.4, colors.black)] if rules == "header" and right - left > 2 else []
    last = table.header - 1
    style += {
        "grid": [("GRID", (0, 0), (-1, -1), 0.5, colors.black)],
        "header": [("LINEBELOW", (0, row), (-1, row), 0.5, colors.black) for row in (last, -1)],
        "none": [],
    }[rules]
    widths = [
        9 * size if not column else 13 * size if column == table.wordy else 6 * size for column in range(len(rows[0]))
    ]
    story = [
        Paragraph(BEFORE, text),
        Table(rows, widths, style=style, spaceBefore=8, spaceAfter=8),
        Paragraph(AFTER, text),
    ]
    SimpleDocTemplate(file := io.BytesIO(), leftMargin=40, rightMargin=40).build(story)
    return file.getvalue()


def as_docx(table: Sample) -> bytes:
    document = docx.Document()
    document.add_paragraph(BEFORE)
    grid = document.add_table(*table.size)
    for top, left, bottom, right in table.merged:
        grid.cell(top, left).merge(grid.cell(bottom, right))
    for (row, column), text in table.cells.items():
        grid.cell(row, column).text = text
    document.add_paragraph(AFTER)
    document.save(file := io.BytesIO())
    return file.getvalue()


def as_xlsx(table: Sample) -> bytes:
    book = openpyxl.Workbook()
    for (row, column), text in table.cells.items():
        book.active.cell(row + 1, column + 1, text)
    for top, left, bottom, right in table.merged:
        book.active.merge_cells(start_row=top + 1, start_column=left + 1, end_row=bottom + 1, end_column=right + 1)
    book.save(file := io.BytesIO())
    return file.getvalue()


def as_html(table: Sample) -> bytes:
    spans = {(top, left): (bottom - top + 1, right - left + 1) for top, left, bottom, right in table.merged}
    covered = {
        (top + y, left + x)
        for (top, left), (rows, columns) in spans.items()
        for y in range(rows)
        for x in range(columns)
    }
    parts = [f"<p>{BEFORE}</p><table>"]
    for row, texts in enumerate(table.rows()):
        parts.append("<tr>")
        for column, text in enumerate(texts):
            if (row, column) in spans or (row, column) not in covered:
                rows, columns = spans.get((row, column), (1, 1))
                tag = "th" if row < table.header else "td"
                parts.append(f"<{tag} rowspan={rows} colspan={columns}>{html.escape(text)}</{tag}>")
    return "".join([*parts, f"</table><p>{AFTER}</p>"]).encode()


def rows_of(data: bytes, name: str) -> list[str]:
    """The lines that are not from the paragraphs around the table."""
    text = "\n".join(passage.text[passage.repeated :] for passage in read_bytes(data, name).passages)
    return [line for line in text.split("\n") if line not in BEFORE and line not in AFTER]


@pytest.mark.parametrize("rules", ["grid", "header", "none"])
def test_a_random_table_reads_back_from_pdf(rules):
    for seed in range(60):
        table = sample(seed, boxed=rules == "grid")
        assert rows_of(as_pdf(table, seed, rules), "a.pdf") == table.expected(), seed


@pytest.mark.parametrize(("suffix", "write"), [("docx", as_docx), ("xlsx", as_xlsx), ("html", as_html)])
def test_a_random_table_reads_back_from_other_formats(suffix, write):
    for seed in range(20):
        table = sample(seed)
        assert rows_of(write(table), f"a.{suffix}") == table.expected(), seed

import io
from datetime import datetime

import docx
import openpyxl
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from gemlet import GemletError
from gemlet.documents import read_bytes


def read_saved(made, name: str):
    made.save(file := io.BytesIO())
    return read_bytes(file.getvalue(), name)


def test_docx_keeps_order_headings_and_rows():
    made = docx.Document()
    made.sections[0].header.paragraphs[0].text = "Draft"
    made.add_paragraph("Before")
    made.add_heading("费用")
    table = made.add_table(2, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Both"
    for (row, column), text in {(0, 2): "Sum", (1, 0): "a\nb", (1, 2): "9"}.items():
        table.cell(row, column).text = text
    made.add_paragraph("First", "List Number")
    made.add_paragraph("Second", "List Number")
    assert [(passage.location, passage.text) for passage in read_saved(made, "a.docx").passages] == [
        ("paragraph 1", "Before"),
        ("费用, paragraphs 2-6", "费用\nBoth\t\tSum\na b\t\t9\n1. First\n2. Second"),
        ("header", "Draft"),
    ]


def test_docx_is_read_with_tracked_changes_accepted():
    made = docx.Document()
    body = """<w:r><w:t xml:space="preserve">Pay in </w:t></w:r><w:del><w:r><w:delText>30</w:delText></w:r></w:del>
        <w:ins><w:r><w:t>60</w:t></w:r></w:ins><w:sdt><w:sdtContent><w:r><w:t>日</w:t></w:r></w:sdtContent></w:sdt>"""
    made.element.body.insert(0, parse_xml(f"<w:p {nsdecls('w')}>{body}</w:p>"))
    assert [passage.text for passage in read_saved(made, "a.docx").passages] == ["Pay in 60日"]


@pytest.mark.parametrize(
    ("form", "start", "labels"),
    [
        ("chineseCounting", 9, "九 十 十一"),
        ("chineseCountingThousand", 99, "九十九 一百 一百零一"),
        ("upperRoman", 3, "III IV V"),
        ("lowerLetter", 25, "y z aa"),
    ],
)
def test_docx_clause_numbers_are_computed(form, start, labels):
    made = docx.Document()
    level = '<w:lvl w:ilvl="{}"><w:start w:val="{}"/><w:numFmt w:val="{}"/><w:lvlText w:val="{}"/></w:lvl>'.format
    levels = level(0, start, form, "第%1条") + level(1, 1, "decimal", "(%2)")
    for xml in (
        f'<w:abstractNum {nsdecls("w")} w:abstractNumId="90">{levels}</w:abstractNum>',
        f'<w:num {nsdecls("w")} w:numId="91"><w:abstractNumId w:val="90"/></w:num>',
    ):
        made.part.numbering_part.element.append(parse_xml(xml))
    for depth in (0, 1, 1) * 3:
        xml = f'<w:numPr {nsdecls("w")}><w:ilvl w:val="{depth}"/><w:numId w:val="91"/></w:numPr>'
        made.add_paragraph("x")._p.get_or_add_pPr().append(parse_xml(xml))
    expected = "\n".join(f"第{label}条 x\n(1) x\n(2) x" for label in labels.split())
    assert read_saved(made, "a.docx").passages[0].text == expected


def test_xlsx_keeps_sheets_and_rows():
    book = openpyxl.Workbook()
    book.active.title = "收入"
    book.active.append(["North", None, 12553, 0.1 + 0.2, 0.075, datetime(2024, 3, 1), True])
    book.active["E1"].number_format = "0.0%"
    book.active["A4"], book.active["B4"] = "Total", "=C1"
    book.create_sheet("Far")["XFD100000"] = "corner"
    document = read_saved(book, "a.xlsx")
    assert [(passage.location, passage.text) for passage in document.passages] == [
        ("sheet 收入, rows 1-4", "North\t\t12553\t0.3\t7.5%\t2024-03-01\tTRUE\nTotal"),
        ("sheet Far, row 100000", "corner"),
    ]
    assert "1 of its formulas" in document.warnings[0]


def test_xlsx_that_spans_too_many_cells_is_refused(monkeypatch):
    monkeypatch.setattr("gemlet.documents.readers.xlsx._MOST_CELLS", 20_000)
    book = openpyxl.Workbook()
    book.active["XFD1"] = book.active["XFD2"] = 1
    with pytest.raises(GemletError, match="limit of 20,000 cells"):
        read_saved(book, "a.xlsx")


def test_a_superscript_does_not_lengthen_a_number():
    paragraph = (made := docx.Document()).add_paragraph("500")
    for text, high in (("1", True), ("2", True), (" by the 1", False), ("st", True)):
        paragraph.add_run(text).font.superscript = high
    assert read_saved(made, "a.docx").passages[0].text == "500^12 by the 1st"


def test_a_file_inserted_in_a_docx_is_not_dropped_silently():
    (made := docx.Document()).add_paragraph("Annex")
    made.element.body.insert(1, parse_xml(f"<w:altChunk {nsdecls('w')}/>"))
    assert "was not read" in read_saved(made, "a.docx").warnings[0]

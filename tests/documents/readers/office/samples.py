"""A document, a workbook and a presentation with one of each thing that is easy to misread.

`saved.tar.xz` holds them as LibreOffice 7.4 saved them in its other formats. To make it again:

    python -m tests.documents.readers.office.samples
"""

import io
import subprocess
import tarfile
import tempfile
import zipfile
from datetime import date, timedelta
from functools import cache
from pathlib import Path

import docx
import openpyxl
import pptx
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import Inches
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from openpyxl.styles import Font
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from gemlet.documents import Document, read_bytes

SAVED = Path(__file__).with_name("saved.tar.xz")
TABLE = [["部门", "姓名", "补贴"], ["财务部", "张一", "800"], ["", "李二", "700"], ["Total", "", "1500"]]
TABLE_TEXT = "部门\t姓名\t补贴\n财务部\t张一\t800\n财务部\t李二\t700\nTotal\t\t1500"


def to_bytes(made) -> bytes:
    made.save(file := io.BytesIO())
    return file.getvalue()


def read_saved(made, name: str) -> Document:
    return read_bytes(to_bytes(made), name)


def text_of(document: Document) -> str:
    return "\n".join(passage.text for passage in document.passages)


def zipped(parts: dict[str, str | bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def picture() -> io.BytesIO:
    Image.new("1", (40, 20)).save(file := io.BytesIO(), "png")
    return file


def run(text: str, settings: str = "") -> str:
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def sign(font: str, code: str) -> str:
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def field(instruction: str, form: str = "", result: str = "") -> str:
    start = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:name w:val="a"/>{form}</w:ffData></w:fldChar></w:r>'
    result = result and f'<w:r><w:fldChar w:fldCharType="separate"/></w:r>{result}'
    return (
        f'{start}<w:r><w:instrText>{instruction}</w:instrText></w:r>{result}<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


def add_paragraph(made, content: str) -> None:
    made.add_paragraph()._p.extend(list(parse_xml(f"<w:p {nsdecls('w', 'm')}>{content}</w:p>")))


def _fill(table) -> None:
    for row, texts in enumerate(TABLE):
        for column, text in enumerate(texts):
            table.cell(row, column).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    table.cell(3, 0).merge(table.cell(3, 1))


def document() -> bytes:
    made = docx.Document()
    made.sections[0].footer.paragraphs[0].text = "Draft 页脚"
    made.add_heading("费用 Fees")
    made.styles.add_style("Gone", 2).font.strike = True
    made.styles.add_style("Unseen", 2).font.hidden = True
    change = 'w:id="1" w:author="A" w:date="2030-01-01T00:00:00Z"'
    for parts in (
        [run("Due in "), run("30", "<w:strike/>"), run("45 or "), run("6", "<w:dstrike/>"), run("7 days")],
        [run("Grade "), run("B", '<w:rStyle w:val="Gone"/>'), run("A"), run("C", '<w:rStyle w:val="Unseen"/>')],
        [run("For "), run("24", "<w:vanish/>"), run("12 months 𠀀 é")],
        [run("Pay "), f"<w:del {change}><w:r><w:delText>900</w:delText></w:r></w:del>", run("650")],
        [run("50 "), sign("Symbol", "F06D"), run("g at "), sign("Symbol", "F02D"), run("20")],
        [run("3 "), run("mW", '<w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/>')],
        [sign("Wingdings", "F0FE"), run("分期 "), sign("Wingdings 2", "00A3"), run("一次")],
        [run("10"), run("6", '<w:vertAlign w:val="superscript"/>'), run(" cells")],
        [
            field(
                "FORMDROPDOWN",
                '<w:ddList><w:result w:val="1"/><w:listEntry w:val="A"/><w:listEntry w:val="B"/></w:ddList>',
            )
        ],
        [field("FORMCHECKBOX", '<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>'), run(" agreed")],
    ):
        add_paragraph(made, "".join(parts))
    made.add_paragraph("First", "List Number")
    made.add_paragraph("Second", "List Number")
    _fill(made.add_table(4, 3))
    made.add_comment(made.add_paragraph("Between.").runs[0], "A remark")
    outer = made.add_table(1, 2)
    outer.cell(0, 0).text = "Rates"
    inner = outer.cell(0, 1).add_table(2, 2)
    for index, text in enumerate("abcd"):
        inner.cell(*divmod(index, 2)).text = text
    made.add_picture(picture(), Inches(3))
    return to_bytes(made)


def workbook() -> bytes:
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Q3 收入"
    for row, texts in enumerate(TABLE, 2):
        for column, text in enumerate(texts, 2):
            sheet.cell(row, column, int(text) if text.isdecimal() else text or None)
    sheet.merge_cells("B3:B4")
    sheet.merge_cells("B5:C5")
    sheet["D3"].comment = Comment("Check this", "A")
    other = book.create_sheet("Looks")
    other.sheet_state = "hidden"
    for held, code in (
        (1450, '"€"#,##0.00'),
        (-1234567, '0.0,,"M";(0.0,,"M")'),
        (731, "00000"),
        (timedelta(hours=36, minutes=30), "[h]:mm"),
        (date(2031, 3, 1), "dd/mm/yy"),
        ("gone", "General"),
        (CellRichText(TextBlock(InlineFont(strike=True), "30"), TextBlock(InlineFont(b=True), "45")), "General"),
        ("ü", "General"),
    ):
        other.append([held])
        other.cell(other.max_row, 1).number_format = code
    other["A6"].font, other["A8"].font = Font(strike=True), Font(name="Wingdings")
    return to_bytes(book)


def presentation() -> bytes:
    made = pptx.Presentation()
    first, second, third = (made.slides.add_slide(made.slide_layouts[layout]) for layout in (5, 5, 6))
    first.shapes.title.text, second.shapes.title.text = "计划 Plan", "Pay"
    line = first.shapes.add_textbox(0, Inches(3), Inches(6), Inches(1)).text_frame.paragraphs[0]
    for text, look in (("10", {}), ("6", {"baseline": "30000"}), (" at 5 ", {}), ("m", {})):
        (part := line.add_run()).text = text
        part._r.get_or_add_rPr().attrib.update(look)
    part.font.name = "Symbol"
    first.notes_slide.notes_text_frame.text = "Say this"
    second._element.set("show", "0")
    _fill(second.shapes.add_table(4, 3, Inches(1), Inches(2), Inches(6), Inches(2)).table)
    data = CategoryChartData()
    data.categories = ["North", "South"]
    data.add_series("Sales", (None, 12))
    data.add_series("Costs", (3, 4.5))
    third.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, 0, 0, Inches(4), Inches(3), data)
    third.shapes.add_picture(picture(), 0, Inches(4), Inches(3))
    return to_bytes(made)


_SOURCES = {"docx": (document, "doc rtf odt"), "xlsx": (workbook, "xls ods"), "pptx": (presentation, "ppt odp")}


@cache
def sample(suffix: str) -> bytes:
    if suffix in _SOURCES:
        return _SOURCES[suffix][0]()
    with tarfile.open(SAVED) as saved:
        return saved.extractfile(f"a.{suffix}").read()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tarfile.open(SAVED, "w:xz") as saved:
        for source, (make, targets) in _SOURCES.items():
            Path(folder, f"a.{source}").write_bytes(make())
            for target in targets.split():
                profile = f"-env:UserInstallation={Path(folder).as_uri()}"
                subprocess.run(["soffice", profile, "--headless", "--convert-to", target, f"a.{source}"], cwd=folder)
                saved.add(Path(folder, f"a.{target}"), f"a.{target}")

import tracemalloc

import docx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import Inches

from gemlet.documents import read_bytes
from tests.documents.readers.office.samples import add_paragraph, field, picture, read_saved, run, sign, text_of, zipped


def read_body(body: str, parts: dict[str, str] | None = None):
    spaces = nsdecls("w", "m", "r")
    return read_bytes(
        zipped({"word/document.xml": f"<w:document {spaces}>{body}</w:document>"} | (parts or {})), "a.docx"
    )


def cell(text: str, settings: str = "") -> str:
    return f"<w:tc><w:tcPr>{settings}</w:tcPr><w:p>{run(text)}</w:p></w:tc>"


def row(*cells: str, settings: str = "") -> str:
    return f"<w:tr><w:trPr>{settings}</w:trPr>{''.join(cells)}</w:tr>"


def control(content: str) -> str:
    return f"<w:sdt><w:sdtPr/><w:sdtContent>{content}</w:sdtContent></w:sdt>"


def math(tag: str, settings: str = "", **parts: str) -> str:
    inside = "".join(f"<m:{name}>{part if '<' in part else typed(part)}</m:{name}>" for name, part in parts.items())
    return f"<m:{tag}><m:{tag}Pr>{settings}</m:{tag}Pr>{inside}</m:{tag}>"


def typed(text: str) -> str:
    return f"<m:r><m:t>{text}</m:t></m:r>"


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
        ("费用, paragraphs 2-6", "费用\nBoth\tBoth\tSum\na b\t\t9\n1. First\n2. Second"),
        ("header", "Draft"),
    ]


def test_a_tracked_deletion_is_marked():
    made = docx.Document()
    body = """<w:r><w:t xml:space="preserve">Pay in </w:t></w:r><w:del><w:r><w:delText>30</w:delText></w:r></w:del>
        <w:ins><w:r><w:t>60</w:t></w:r></w:ins><w:sdt><w:sdtContent><w:r><w:t>日</w:t></w:r></w:sdtContent></w:sdt>"""
    made.element.body.insert(0, parse_xml(f"<w:p {nsdecls('w')}>{body}</w:p>"))
    assert [passage.text for passage in read_saved(made, "a.docx").passages] == ["Pay in ~~30~~60日"]


@pytest.mark.parametrize(
    ("form", "start", "labels"),
    [
        ("chineseCounting", 9, "九 十 十一"),
        ("irohaFullWidth", 1, "イ ロ ハ"),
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


def test_a_superscript_does_not_lengthen_a_number():
    paragraph = (made := docx.Document()).add_paragraph("500")
    for text, high in (("1", True), ("2", True), (" by the 1", False), ("st", True)):
        paragraph.add_run(text).font.superscript = high
    assert read_saved(made, "a.docx").passages[0].text == "500^12 by the 1st"


def test_a_file_inserted_in_a_docx_is_not_dropped_silently():
    (made := docx.Document()).add_paragraph("Annex")
    made.element.body.insert(1, parse_xml(f"<w:altChunk {nsdecls('w')}/>"))
    assert "was not read" in read_saved(made, "a.docx").unread[0]


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (run("a", '<w:vanish w:val="0"/><w:strike w:val="false"/>'), "a"),
        (run("3", "<w:strike/>") + run("0", "<w:dstrike/>") + run("x", "<w:vanish/>") + run("45"), "~~30~~45"),
        (f"<w:moveFrom>{run('a')}</w:moveFrom>{run('b')}<w:moveTo>{run('a')}</w:moveTo>", "ba"),
        (run("A") + "<w:r><w:noBreakHyphen/></w:r>" + run("1"), "A-1"),
        (run("101") + run("2", '<w:vertAlign w:val="subscript"/>'), "101_2"),
        (run("\uf0b3 5 年", '<w:rFonts w:ascii="Arial" w:hAnsi="Symbol"/>'), "≥ 5 年"),
        (field("FORMCHECKBOX", '<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>'), "☐"),
        (f"<w:sdt><w:sdtContent>{sign('Wingdings 2', 'F052')}</w:sdtContent></w:sdt>", "☑"),
        (field(r'SYMBOL 177 \f "Symbol"') + field(r"eq \o\ac(□,√)") + field(r"EQ \f(1,3)"), "±☑1/3"),
        (
            field(f"IF </w:instrText></w:r>{field('REF a', result=run('9'))}<w:r><w:instrText>", result=run("yes")),
            "yes",
        ),
    ],
)
def test_a_run_reads_as_it_looks(content, shown):
    document = read_body(f"<w:p>{content}</w:p>")
    assert (text_of(document), document.warnings) == (shown, [])


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (math("f", num="a+b", den="2c"), "(a+b)/(2c)"),
        (typed("2") + math("f", num="1", den="3"), "2 1/3"),
        (math("f", num="1", den="2") + typed("x"), "1/2 x"),
        (math("sSup", e="10", sup="-3"), "10^(-3)"),
        (math("sSup", e=math("d", e="1+r"), sup="n"), "(1+r)^n"),
        (math("rad", deg="", e="x+1") + math("rad", deg="5", e="y"), "√(x+1)(y)^(1/5)"),
        (math("nary", '<m:chr m:val="∑"/>', sub="i=1", sup="n", e=math("sSub", e="x", sub="i")), "∑_(i=1)^n x_i"),
    ],
)
def test_an_equation_is_written_on_one_line(content, shown):
    assert text_of(read_body(f"<w:p><m:oMath>{content}</m:oMath></w:p>")) == shown


def test_a_look_comes_through_styles_and_can_be_turned_off():
    made = docx.Document()
    made.styles.add_style("Old", 1).font.strike = True
    made.styles.add_style("Older", 1).base_style = made.styles["Old"]
    made.styles.add_style("Unseen", 1).font.hidden = True
    made.add_paragraph("a", "Older").add_run("b").font.strike = False
    made.add_paragraph("c", "Unseen").add_run("d").font.hidden = False
    assert text_of(read_saved(made, "a.docx")) == "~~a~~b\nd"


def test_what_is_not_read_is_named_but_an_icon_is_not():
    (made := docx.Document()).add_heading("Annex")
    made.add_picture(picture(), Inches(0.3))
    made.add_picture(picture(), Inches(3))
    add_paragraph(made, run("Take ") + "<w:r><w:object><w:OLEObject/></w:object></w:r>" + sign("Wingdings", "F04D"))
    document = read_saved(made, "a.docx")
    assert text_of(document) == "Annex\nTake [embedded object]\ufffd"
    assert [note.removeprefix("a.docx: ") for note in document.unread] == [
        "1 picture was not read (under Annex).",
        "1 embedded object was not read (under Annex).",
        "1 of its signs could not be read, and each appears as \ufffd.",
    ]


def test_diagrams_and_text_boxes_are_read_once():
    box = f"<w:txbxContent><w:p>{run('Boxed')}</w:p></w:txbxContent>"
    drawings = f"""<w:AlternateContent><w:Choice>{box}</w:Choice><w:Fallback>{box}</w:Fallback></w:AlternateContent>
        <w:drawing><relIds r:dm="d"/></w:drawing>"""
    parts = {
        "word/_rels/document.xml.rels": '<a><Relationship Id="d" Target="data.xml"/></a>',
        "word/data.xml": "<a><ptLst><pt><t><p><r><t>Board</t></r></p></t></pt></ptLst></a>",
    }
    assert text_of(read_body(f"<w:p><w:r>{drawings}</w:r></w:p>", parts)) == "Boxed\nBoard"


def test_every_value_stays_under_its_heading():
    rows = [
        row(cell("A"), cell("B"), cell("C"), settings="<w:tblHeader/>"),
        row(cell("1", '<w:vMerge w:val="restart"/>'), cell("2"), settings='<w:gridBefore w:val="1"/>'),
        control(row(cell("3"), cell("", "<w:vMerge/>"), control(cell("4")))),
        row(cell("5", '<w:hMerge w:val="restart"/>'), cell("", "<w:hMerge/>"), cell("6")),
        row(cell("7"), cell(""), cell("8"), settings="<w:del/>"),
    ]
    assert text_of(read_body(f"<w:tbl>{''.join(rows)}</w:tbl>")) == "A\tB\tC\n\t1\t2\n3\t1\t4\n5\t\t6\n~~7~~\t\t~~8~~"


def test_a_sliver_of_a_column_shifts_nothing():
    columns = "".join(f'<w:gridCol w:w="{width}"/>' for width in (10, 2000, 2000))
    rows = row(cell("A", '<w:gridSpan w:val="2"/>'), cell("B")) + row(
        cell("1"), cell("2"), settings='<w:gridBefore w:val="1"/>'
    )
    assert text_of(read_body(f"<w:tbl><w:tblGrid>{columns}</w:tblGrid>{rows}</w:tbl>")) == "A\tB\n1\t2"


def test_a_table_of_one_cell_is_only_a_frame():
    assert (
        text_of(read_body(f"<w:tbl><w:tr><w:tc><w:p>{run('a')}</w:p><w:p>{run('b')}</w:p></w:tc></w:tr></w:tbl>"))
        == "a\nb"
    )


def test_a_long_table_is_streamed_and_each_passage_has_its_caption_and_header():
    rows = "".join(row(cell(f"Item {number}"), cell(str(number))) for number in range(2000))
    header = row(cell("Item"), cell("Count"), settings="<w:tblHeader/>")
    caption = f'<w:p><w:pPr><w:pStyle w:val="C"/></w:pPr>{run("Stock, as counted.")}</w:p>'
    styles = {"word/styles.xml": '<styles><style styleId="C"><name val="caption"/></style></styles>'}
    read_body("")  # for its imports
    tracemalloc.start()
    passages = read_body(f"<w:tbl>{header}{rows}</w:tbl>{caption}", styles).passages
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(one.text.startswith("Stock, as counted.\nItem\tCount\n") for one in passages[1:-1]) and passages[2:]
    assert peak < 2000 * 2500  # the tree of a row alone takes more


def test_text_that_is_moved_up_is_a_power_or_a_fraction():
    up, nudged, down = (f'<w:position w:val="{amount}"/>' for amount in (8, 2, -6))
    runs = (
        run("10") + run("3", up) + run(" 4") + run("5", nudged) + run(" 1") + run("1", up) + run("/") + run("2", down)
    )
    assert text_of(read_body(f"<w:p>{runs}</w:p>")) == "10^3 45 1 1/2"


def test_notes_are_numbered_in_the_order_of_their_marks():
    def mark(kind: str, name: int) -> str:
        return f'<w:r><w:{kind}Reference w:id="{name}"/></w:r>'

    def part(kind: str, texts: dict[int, str]) -> dict[str, str]:
        notes = "".join(
            f'<w:{kind} w:id="{name}"><w:p><w:r><w:{kind}Ref/></w:r>{run(text)}</w:p></w:{kind}>'
            for name, text in texts.items()
        )
        return {f"word/{kind}s.xml": f"<w:{kind}s {nsdecls('w')}>{notes}</w:{kind}s>"}

    body = run("500") + mark("footnote", 7) + run("2 a year") + mark("endnote", 7) + run(".") + mark("footnote", 3)
    parts = part("footnote", {3: "Late.", 7: "20% tax."}) | part("endnote", {7: "Leap."})
    assert text_of(read_body(f"<w:p>{body}</w:p>", parts)) == "500^1 2 a year^i.^2\n^2 Late.\n^1 20% tax.\n^i Leap."

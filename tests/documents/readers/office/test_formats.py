"""The same content reads the same from every format that can hold it."""

import random

import pytest

from gemlet import GemletError
from gemlet.documents import read_bytes
from tests.documents.readers.office.samples import TABLE_TEXT, sample, text_of, zipped

SUFFIXES = ["docx", "doc", "rtf", "odt", "xlsx", "xls", "ods", "pptx", "ppt", "odp"]
DOCUMENT = f"""费用 Fees
Due in ~~30~~45 or ~~6~~7 days
Grade ~~B~~A
For 12 months 𠀀 é
Pay ~~900~~650
50 μg at −20
3 μΩ
☑分期 ☐一次
10^6 cells
B
☒ agreed
1. First
2. Second
{TABLE_TEXT}
Between.
Rates\t[nested table 1]
[nested table 1] Rates
a\tb
c\td"""


@pytest.mark.parametrize("suffix", ["docx", "doc", "rtf", "odt"])
def test_a_document_reads_as_it_looks(suffix):
    document = read_bytes(sample(suffix), f"a.{suffix}")
    body, *extras = document.passages
    # LibreOffice does not save the state of a check box in RTF.
    assert body.text == (DOCUMENT.replace("☒", "\ufffd") if suffix == "rtf" else DOCUMENT)
    assert body.location.startswith("费用 Fees, ")
    assert {passage.text for passage in extras} == {"A remark", "Draft 页脚"}
    assert "1 picture was not read" in document.unread[0]
    assert len(document.unread) == (2 if suffix == "rtf" else 1)


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_a_workbook_reads_as_it_looks(suffix):
    document = read_bytes(sample(suffix), f"a.{suffix}")
    assert [(passage.location, passage.text) for passage in document.passages] == [
        ("sheet Q3 收入, B2:D5", TABLE_TEXT),
        ("sheet Q3 收入, comments", "D3: Check this"),
        ("sheet Looks, A1:A8 (hidden sheet)", "€1,450.00\n(1.2M)\n00731\n36:30\n2031-03-01\n~~gone~~\n~~30~~45\n✓"),
    ]
    assert not document.warnings


@pytest.mark.parametrize("suffix", ["pptx", "ppt", "odp"])
def test_a_presentation_reads_as_it_looks(suffix):
    document = read_bytes(sample(suffix), f"a.{suffix}")
    chart = [] if suffix == "ppt" else [(3, "slide 3", "Chart\n\tSales\tCosts\nNorth\t\t3\nSouth\t12\t4.5")]
    assert [(passage.page, passage.location, passage.text) for passage in document.passages] == [
        (1, "slide 1", "计划 Plan\n10^6 at 5 μ"),
        (1, "slide 1, notes", "Say this"),
        (2, "slide 2 (hidden)", f"Pay\n{TABLE_TEXT}"),
        *chart,
    ]
    unread = ["1 picture"] if chart else ["1 embedded object", "1 picture"]
    assert document.unread == [f"a.{suffix}: {what} was not read (slide 3)." for what in unread]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_known_by_its_content(suffix):
    document = read_bytes(sample(suffix), "a.pdf")
    assert f" {suffix.upper()} file despite its name" in document.warnings[0]
    assert "财务部" in text_of(document)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_was_cut_short_is_refused(suffix):
    with pytest.raises(GemletError, match="damaged or incomplete"):
        read_bytes(sample(suffix)[: len(sample(suffix)) // 2], f"a.{suffix}")


@pytest.mark.parametrize("suffix", ["doc", "xls", "ppt", "rtf"])
def test_changed_bytes_give_text_or_one_sentence(suffix):
    chance = random.Random(0)
    for _ in range(10):
        data = bytearray(sample(suffix))
        for _ in range(20):
            data[chance.randrange(8, len(data))] = chance.randrange(256)
        try:
            read_bytes(bytes(data), f"a.{suffix}")
        except GemletError as error:
            assert str(error).startswith(f"a.{suffix} ") and "\n" not in str(error)


def _encrypted() -> dict[str, bytes]:
    word = bytearray(sample("doc"))
    word[word.index(b"\xec\xa5") + 11] |= 1
    name = "EncryptedPackage\0".encode("utf-16-le").ljust(64, b"\0") + b"\x22\0"
    at = sample("doc").index("WordDocument".encode("utf-16-le"))
    manifest = "<manifest><file-entry><encryption-data/></file-entry></manifest>"
    return {
        "doc": bytes(word),
        "xls": sample("xls").replace(b"\xe1\0\2\0\xb0\4", b"\x2f\0\2\0\0\0"),
        "ppt": sample("ppt").replace(b"\x5f\xc0\x91\xe3", b"\xdf\xc4\xd1\xf3"),
        "docx": sample("doc")[:at] + name + sample("doc")[at + len(name) :],
        "odt": zipped({"mimetype": "application/vnd.oasis.opendocument.text", "META-INF/manifest.xml": manifest}),
    }


@pytest.mark.parametrize("suffix", ["doc", "xls", "ppt", "docx", "odt"])
def test_an_encrypted_file_is_named_as_one(suffix):
    with pytest.raises(GemletError, match="is encrypted; save it with no password"):
        read_bytes(_encrypted()[suffix], f"a.{suffix}")


def ods(rows: str) -> bytes:
    content = f'<a><body><spreadsheet><table name="S">{rows}</table></spreadsheet></body></a>'
    return zipped({"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "content.xml": content})


def test_repeated_cells_cost_nothing_if_empty_and_are_limited_if_not(monkeypatch):
    monkeypatch.setattr("gemlet.documents.readers.office.sheets._MOST_CELLS", 20_000)
    row = '<table-row number-rows-repeated="{}"><table-cell number-columns-repeated="{}">{}</table-cell></table-row>'
    document = read_bytes(ods(row.format(999_999, 16_000, "") + row.format(2, 2, "<p>x</p>")), "a.ods")
    assert [(one.location, one.text) for one in document.passages] == [("sheet S, A1000000:B1000001", "x\tx\nx\tx")]
    for rows, columns in ((10**9, 1), (1, 10**9)):
        with pytest.raises(GemletError, match="limit of 20,000 cells"):
            read_bytes(ods(row.format(rows, columns, "<p>x</p>")), "a.ods")


def epub(spine: list[str], parts: dict[str, str]) -> bytes:
    items = "".join(f'<item id="{name}" href="{name}.xhtml"/>' for name in set(spine))
    order = "".join(f'<itemref idref="{name}"/>' for name in spine)
    container = '<container><rootfiles><rootfile full-path="b/book.opf"/></rootfiles></container>'
    package = f"<package><manifest>{items}</manifest><spine>{order}</spine></package>"
    return zipped({"META-INF/container.xml": container, "b/book.opf": package} | parts)


def test_an_epub_is_read_in_the_order_of_its_spine_with_its_style_sheets():
    page = '<html><head><title/><link rel="stylesheet" href="s.css"/></head><body>{}</body></html>'.format
    parts = {
        "b/a.xhtml": page('<p>Due in <span class="old">30</span>45<span class="note">9</span> days</p>'),
        "b/z.xhtml": page("<h1>序言</h1><p>一<s/>二</p>"),
        "b/s.css": ".old { text-decoration: line-through } .note { display: none }",
    }
    document = read_bytes(epub(["z", "lost", "a"], parts), "a.epub")
    assert [(one.location, one.text) for one in document.passages] == [
        ("section 1, 序言, paragraphs 1-2", "序言\n一二"),
        ("section 3, paragraph 1", "Due in ~~30~~45 days"),
    ]
    assert document.unread == ["a.epub: 1 section was not read (section 2)."]
    parts["META-INF/encryption.xml"] = '<encryption><CipherReference URI="b/a.xhtml"/></encryption>'
    with pytest.raises(GemletError, match="protected against copying"):
        read_bytes(epub(["a"], parts), "a.epub")


def test_a_part_that_is_used_over_and_over_counts_towards_the_limit(monkeypatch):
    monkeypatch.setattr("gemlet.documents.readers.office.archive._SMALL", 50_000)
    with pytest.raises(GemletError, match="expands over the limit"):
        read_bytes(epub(["a"] * 20, {"b/a.xhtml": "<p>word</p>".ljust(10_000)}), "a.epub")


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (r"{\fonttbl{\f1\fcharset134 SimSun;}}\f1\'b8\'b6\'bf\'ee\'95\\", "付款昞"),
        (r"{\fonttbl{\f1\fcharset204 Arial;}{\f2\fcharset2 Symbol;}}{\f1\'e4\'e0} \'e9 {\f2 m\'b1}", "да é μ±"),
        (r"\uc2\u20184\'b8\'b6\uc1\u-10176?\u-9216?!", "付𠀀!"),
        (r"a{\v b}\v c\v0 d\strike e\plain f", "ad~~e~~f"),
        (r'{\field{\*\fldinst SYMBOL 109 \\f "Symbol" \\s 10}{\fldrslt}}g', "μg"),
        (r'{\field{\*\fldinst HYPERLINK "x"}{\fldrslt here}}{\*\unknown no}{\info{\title no}}', "here"),
        (r"{\field{\*\fldinst FORMCHECKBOX{\*\formfield{\fftype1\ffres25\ffdefres1}}}{\fldrslt}}", "☒"),
        (r"{\mmath{\*\moMath{\mf{\mnum{\mr 1}}{\mden{\mr 3}}}}{\mmathPict x}}", "1/3"),
        (r"a{\pict\picwgoal100\pichgoal100\bin3 }}}}b", "ab"),
        (r"\trowd\cellx900\cellx1800\intbl a\cell b\cell\row\trowd\trleft910\cellx1810\intbl c\cell\row", "a\tb\n\tc"),
    ],
)
def test_rtf_as_other_programs_write_it(content, shown):
    assert text_of(read_bytes(rb"{\rtf1\ansi " + content.encode() + b"}", "a.rtf")) == shown


def test_what_programs_export_under_the_name_of_an_xls_file():
    assert text_of(read_bytes(b"a\tb\r\n\t2\r\n", "a.xls")) == "a\tb\n\t2"
    with pytest.raises(GemletError, match="XML format of Office 2003"):
        read_bytes(b'<?xml version="1.0"?>\n<?mso-application progid="Excel.Sheet"?><Workbook/>', "a.xls")


def test_rtf_marks_notes_and_text_that_is_moved_up():
    body = rb"10{\up8 3} 4{\up2 5}{\super\chftn{\*\footnote\chftn Tax.}}.{\super\chftn{\*\footnote\ftnalt\chftn Leap.}}"
    assert text_of(read_bytes(rb"{\rtf1 " + body + b"}", "a.rtf")) == "10^3 45^1.^i\n^1 Tax.\n^i Leap."


def test_opendocument_marks_notes():
    note = "<note><note-citation>4</note-citation><note-body><p>Tax.</p></note-body></note>"
    content = f"<document><body><text><p>500{note} a year</p></text></body></document>"
    data = zipped({"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})
    assert text_of(read_bytes(data, "a.odt")) == "500^4 a year\n^4 Tax."

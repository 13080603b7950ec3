import csv
import io
import random

import pytest

from gemlet import GemletError
from gemlet.documents import read_bytes
from gemlet.documents.readers.clauses import clause
from gemlet.documents.readers.lines import joined_runs
from gemlet.documents.readers.passages import PASSAGE_BYTES

SIMPLIFIED = "第一条 乙方应在30日内支付违约金。\n第二条 本合同自双方签字之日起生效。"
TRADITIONAL = "第一條 乙方應在30日內支付違約金。\n第二條 本合約自雙方簽字之日起生效。"
JAPANESE = "第一条 乙は三十日以内に違約金を支払う。\n第二条 この契約は署名の日から有効です。"
WESTERN = "The café’s fee is €30 – “payable” in advance.\nA naïve reading is no defence."
SPELLINGS = [
    *((SIMPLIFIED, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030")),
    *((WESTERN, name) for name in ("utf-8", "utf-16-le", "utf-16-be", "cp1252")),
    (TRADITIONAL, "big5"),
    (TRADITIONAL, "gb18030"),
    (JAPANESE, "shift_jis"),
    ("请求撤销婚姻的，应当", "gbk"),
    ("A stray\0 zero", "utf-8"),
    ("姓名 金额\n张三 100", "gbk"),
    ("姓名 金額\n張三 100", "big5"),
    ("氏名 金額\n山田 100", "shift_jis"),
    ("Name City\nMüller Zürich", "cp1252"),
    ("An English preface comes first.\n" * 30 + SIMPLIFIED, "gbk"),
    (JAPANESE, "euc_jp"),
    (JAPANESE, "iso2022_jp"),
    ("보증금은 계약이 끝난 날에 돌려준다.", "cp949"),
    ("Арендатор вносит плату каждый месяц.", "cp1251"),
    ("It’s 20°C ± 2, and holds 5 µg.", "cp1252"),
    ("2024-04-01,Rent,£1,200.00\n" * 9 + "End", "cp1252"),
    # Valid UTF-8 that looks like something else: HZ, UTF-7, and a declaration.
    ("a ~{<:Ky2;S{#,NpJ)l6HK!#~} b", "utf-8"),
    ("+/v8 +AGE- c", "utf-8"),
    ("# coding: latin-1\né", "utf-8"),
]
ROWS = [["name", "note", "sum"], ["张三", 'said "yes", twice; loudly', "1,200.50"], ["李四", "two\nlines", "3"]]


def places(text: str, name: str) -> list[tuple[str, str]]:
    return [(passage.location, passage.text) for passage in read_bytes(text.encode(), name).passages]


@pytest.mark.parametrize(("text", "encoding"), SPELLINGS, ids=[encoding for _, encoding in SPELLINGS])
def test_encodings_and_line_ends_change_nothing(text, encoding):
    for end in ("\n", "\r\n", "\r"):
        document = read_bytes((text + "\n").replace("\n", end).encode(encoding), "a.txt")
        assert [passage.text for passage in document.passages] == [text]
        assert not document.warnings


def test_utf8_cut_short_is_read_with_a_warning():
    document = read_bytes(SIMPLIFIED.encode()[:-1], "a.txt")
    assert document.passages[0].text == SIMPLIFIED[:-1] + "\ufffd"
    assert "1 of its characters" in document.warnings[0]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_csv_spellings_change_nothing(separator, quoting, encoding):
    csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting).writerows([["A title"], *ROWS])
    [passage] = read_bytes(file.getvalue().encode(encoding), "a.csv").passages
    assert passage.location == "rows 1-4"
    assert passage.text == 'A title\nname\tnote\tsum\n张三\tsaid "yes", twice; loudly\t1,200.50\n李四\ttwo lines\t3'


def test_decimal_commas_are_not_separators():
    assert (
        places("a;1,5\nb;2,5\n", "a.csv") == places("sep=;\na;1,5\nb;2,5", "a.csv") == [("rows 1-2", "a\t1,5\nb\t2,5")]
    )


def test_an_unclosed_quote_loses_no_rows():
    document = read_bytes(b'a,b\n1,"x\n2,y\n', "a.csv")
    assert document.passages[0].text == 'a,b\n1,"x\n2,y' and "plain text" in document.warnings[0]


@pytest.mark.parametrize("seed", range(10))
def test_passages_hold_all_the_text_and_name_their_lines(seed):
    chance = random.Random(seed)
    parts = ["word", "条款", "𠮷", " ", ". ", "。", "\n", "\n\n", "\u3000", "\x0c", "…"]
    text = "".join(chance.choices(parts, [chance.random() ** 4 for _ in parts], k=4000))
    found = places(text, "a.txt")
    assert "".join("".join(piece for _, piece in found).split()) == "".join(text.split())
    at = 0
    for location, piece in found:
        at = text.index(piece, at)
        first, last = text.count("\n", 0, at) + 1, text.count("\n", 0, at := at + len(piece)) + 1
        assert location == (f"line {first}" if first == last else f"lines {first}-{last}")
        assert len(piece.encode()) <= PASSAGE_BYTES


def test_text_may_end_in_an_ellipsis():
    assert places("hello…", "a.txt") == [("line 1", "hello…")]


def test_markdown_keeps_its_headings():
    text = "intro\n\n# Terms\n\n## Fees ##\nten\n```\n# a comment\n```\n\nNotice\n======\nin writing"
    assert places(text, "a.md") == [
        ("line 1", "intro"),
        ("Fees, lines 3-9", "# Terms\n\n## Fees ##\nten\n```\n# a comment\n```"),
        ("Notice, lines 11-13", "Notice\n======\nin writing"),
    ]


def test_html_gives_what_a_browser_shows():
    page = """<style>p {}</style><script>let a = "<p>no</p>"</script><!-- no --><p>Fish &amp;
        ch<b>ips</b><h2>Prices</h2><table><tr><th>Item<th><th>Sum<tr><td><p>Cod</p><p>large</p><td>2<td>9</table>
        a<br>b<pre>x\n  y</pre>"""
    assert places(page, "a.html") == [
        ("paragraph 1", "Fish & chips"),
        ("Prices, paragraphs 2-7", "Prices\nItem\t\tSum\nCod large\t2\t9\na\nb\nx\n  y"),
    ]


def test_html_may_declare_its_encoding():
    page = '<meta charset="windows-1251"><p>Договор'
    assert read_bytes(page.encode("cp1251"), "a.htm").passages[0].text == "Договор"


def test_an_empty_first_cell_keeps_the_columns_in_place():
    assert places(",2023,2024\nSales,5,7", "a.csv") == [("rows 1-2", "\t2023\t2024\nSales\t5\t7")]


def test_a_superscript_does_not_lengthen_a_number():
    page = "<p>500<sup><a>1</a>2</sup> by the 1<sup>st</sup>, 9<sup></sup>0"
    assert places(page, "a.html") == [("paragraph 1", "500^12 by the 1st, 90")]


def test_names_that_are_not_utf8_stay_distinct():
    names = [f"{word}.txt".encode("gbk").decode(errors="surrogateescape") for word in ("甲方", "丙方")]
    assert len({read_bytes(b"text", name).file.encode() for name in names}) == 2


def test_a_bad_byte_spoils_only_itself():
    data = SIMPLIFIED.encode()
    document = read_bytes(data[:9] + b"\xff" + data[9:], "a.txt")
    assert document.passages[0].text == SIMPLIFIED[:3] + "\ufffd" + SIMPLIFIED[3:] and document.warnings


def test_the_encoding_is_guessed_from_where_it_shows():
    document = read_bytes(("Only English so far.\n" * 20_000 + SIMPLIFIED).encode("gbk"), "a.txt")
    assert document.passages[-1].text.endswith(SIMPLIFIED)


@pytest.mark.parametrize("text", ["2024-04-01,£1,200.00\n" * 9 + "End", "Price: €5, café"])
def test_a_guess_from_very_few_characters_is_right_or_owned_up_to(text):
    document = read_bytes(text.encode("cp1252"), "a.txt")
    assert document.passages[0].text == text or "give --encoding" in document.warnings[0]
    assert read_bytes(text.encode("cp1252"), "a.txt", encoding="cp1252").passages[0].text == text


def test_an_encoding_overrides_the_guess():
    assert read_bytes("Größe".encode("cp850"), "a.csv", encoding="IBM850").passages[0].text == "Größe"
    with pytest.raises(GemletError, match=r"a\.txt is not in the encoding utf-8, which does not fit its line 2"):
        read_bytes(b"a\n\xe9", "a.txt", encoding="UTF8")
    for name in ("klingon", "base64", "", "a\0"):
        with pytest.raises(GemletError, match="is not an encoding"):
            read_bytes(b"a", "a.txt", encoding=name)


@pytest.mark.parametrize(
    ("line", "number"),
    [
        ("第585条 当事人可以约定", "第585条"),
        ("\u3000\u3000第五百八十五条当事人可以约定", "第五百八十五条"),
        ("**第十二条之一**", "第十二条之一"),
        ("Article 12", "Article 12"),
        ("ARTICLE IV. TERM", "ARTICLE IV"),
        ("Section 4.2 Payment", "Section 4.2"),
        ("9.4 The tenant pays.", "9.4"),
        ("9.4. A tenant pays.", "9.4"),
        ("3.2 乙方应付款", "3.2"),
        ("§ 3 Miete", "§ 3"),
        ("第五条的规定", ""),
        ("Section 4.2 of the Act", ""),
        ("Section Is", ""),
        ("3.5 million people", ""),
        ("2.4 GHz", ""),
        ("1.5 万元", ""),
        ("12.05.2024 Meeting", ""),
        ("1. Milk", ""),
    ],
)
def test_a_clause_is_told_from_a_figure_and_a_reference(line, number):
    assert clause(line) == number


def test_locations_name_the_clauses():
    words = "The tenant pays. " * 40
    text = f"9.4 {words}\n9.5 {words}\n10. Notices {words}\n{words}\n{words}\nSchedule 1 {words}\n{words}"
    assert [location for location, _ in places(text, "a.txt")] == [
        "9.4 to 9.5, lines 1-2",
        "10, lines 3-4",
        "10, lines 5-6",
        "line 7",
    ]
    assert places("# 第三条 价款\n十元", "a.md")[0][0] == "第三条 价款, lines 1-2"


def test_struck_runs_make_one_mark_with_the_space_outside():
    runs = [("in", False), (" 3", True), ("", False), ("0 ", True), ("45", False), (" ", True), ("days", False)]
    assert joined_runs(runs) == "in ~~30~~ 45 days"


def test_struck_text_is_marked_in_every_passage_that_it_reaches():
    found = places("<p>Now <del>" + "old words here. " * 300 + "</del> end", "a.html")
    assert len(found) > 2
    assert all("old" not in "".join(text.split("~~")[::2]) and text.count("~~") == 2 for _, text in found)

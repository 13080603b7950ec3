"""HTML, by itself and inside Markdown."""

import random

import pytest

from gemlet import GemletError
from gemlet.documents import read_bytes


def text_of(source: str, name: str = "a.html") -> str:
    return "\n".join(passage.text for passage in read_bytes(source.encode(), name).passages)


SHOWN = {
    "<style>p:before{content:'Q1';float:left}</style><p>5": "Q1 5",
    "<style>.n::before{content:'\\2212' 'US$'} b:after{content:'%'}</style><i class=n>5</i> <b>3</b>": "−US$5 3%",
    "<style>p:after{content:'.';visibility:hidden} p:before{content:'\\f101'}</style><p>5": "5",
    "<style>.r{position:absolute;clip:rect(0,0,0,0)}</style>1<b class=r>2</b>": "1",
    "1<b style='position:absolute;left:-9999px'>2</b> <b style='position:absolute;left:-9px'>3</b>": "1 3",
    "<style>div{display:table} p{display:table-row} b{display:table-cell}</style>"
    "<div><p><b>Item</b><b>In</b><b>Out</b><p><b>a</b><b></b><b>5</b></div>": "Item\tIn\tOut\na\t\t5",
    "in <s>30</s>45 days, <del>a</del><strike><b>b</b> c </strike>d": "in ~~30~~45 days, ~~ab c~~ d",
    '<span style="TEXT-DECORATION: underline line-through">9</span>6': "~~9~~6",
    "<style>.old{text-decoration-line:line-through}</style><b class='x old'>9</b>6": "~~9~~6",
    "<del><p>a<p>b</del>": "~~a~~\n~~b~~",
    "is <b hidden>24</b><i style='display : none'>36</i>12": "is 12",
    "a<b style='visibility:hidden'>b<i style='visibility:visible'>c</i></b>": "a c",
    "<div style='font-size:0'>a<b style='font-size:9pt'>b</b></div><dialog>c</dialog>": "b",
    "<style>p b{display:none} #k{display:inline} p>b{display:none}</style><p><b>a</b><b id=k>b</b>": "b",
    "<style>.a{display:none!important}</style><b class=a style='display:inline'>a</b>b": "b",
    "<style>@media print{p{display:none}} @media(max-width:9px){p{display:none}}</style><p>a": "a",
    "<style>p{display:none} @media(min-width:768px){p{display:block}}</style><p>a": "a",
    "<style>/* p{display:none} */ p::after,p:hover{display:none} body{display:none}</style><p>a": "a",
    "<div style='display:flex'><span>30</span><span>45</span></div>": "30 45",
    "<span style='display:block'>30</span>45<div style='display:inline'>%</div>": "30\n45%",
    "10<sup>-3</sup> m<sup>2</sup> 2<sup>n</sup> 2<sup>nd</sup> 2020.<sup>3</sup>": "10^-3 m^2 2^n 2nd 2020.^3",
    "10<sup>1</sup><sup>2</sup> 10<span style='position:relative;top:-.33em;font-size:.58em'>6</span>": "10^12 10^6",
    "H<sub>2</sub>O 101<sub>2</sub> 1<sup>1</sup>/<sub>2</sub>": "H2O 101_2 1 1/2",
    "<math><mn>2</mn><mfrac><mn>1</mn><mn>3</mn></mfrac></math>": "2 1/3",
    "<math><mfrac><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><msqrt><mn>2</mn></msqrt></mfrac></math>": "(a+1)/(√2)",
    "<math><semantics><msup><mn>10</mn><mn>6</mn></msup><annotation>x</annotation></semantics></math>": "10^6",
    "<input type=checkbox checked>Yes <input type=checkbox>No": "☑ Yes ☐ No",
    "Sum<input value=12><input type=hidden value=3><input type=password value=4>": "Sum 12",
    "<select><option>a<option selected>b</select><textarea>c</textarea>": "b c",
    "<ol start=3><li><p>a<ol type=i><li>b<li value=4>c</ol><li hidden>x<li>d</ol>": "3. a\ni. b\niv. c\n4. d",
    "<ol reversed><li>a<li>b</ol><ol style='list-style:none'><li>c</ol>": "2. a\n1. b\nc",
    "50 <font face=Symbol>m</font>g pay&shy;ment": "50 μg payment",
    "<img alt='A duck' width=16> <img alt=✔ width=16>": "[picture: A duck] ✔",
    "<?xml version='1.0'?><html><head><title/><script src='a'/></head><body><s/>a<br/>b": "a\nb",
    "<table><tfoot><tr><td>z<td>9</tfoot><tr><td rowspan=5>a<td>1<tr><td>2</table>": "a\t1\na\t2\nz\t9",
    "<table><tr><td style='visibility:hidden'>a<td hidden>b<td>1<tr><td>c<td>2</table>": "\t1\nc\t2",
    "<table><tr><th rowspan=2>a<th colspan=2>b<tr><th>c<th>d<tr><td colspan=2>e<td>1": "a\tb\tb\na\tc\td\ne\t\t1",
    "<table><tr><th>a<th>b<th>c<tr><td>d<td><table><tr><td>1<td>2<tr><td><td>3</table><td>e</table>": (
        "a\tb\tc\nd\t[nested table 1]\te\n[nested table 1] d\n1\t2\n\t3"
    ),
    "<table><tr><td>Menu<td><h1>Fees</h1><p>a<table><tr><td>b<td>1</table></table>": "Menu\nFees\na\nb\t1",
}


@pytest.mark.parametrize("page", SHOWN)
def test_a_page_reads_as_it_shows(page):
    assert text_of(page) == SHOWN[page]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_table_with_spans_and_gaps_keeps_its_grid(seed):
    chance = random.Random(seed)
    width, height = chance.randint(2, 6), chance.randint(1, 8)
    grid = [[None] * width for _ in range(height)]
    page = "<table><tr>" + "<th>h" * width
    for row in range(height):
        page += "<tr>"
        for column in range(width):
            if grid[row][column] is None:
                free = next((at for at in range(column, width) if grid[row][at] is not None), width) - column
                down, across = min(chance.choice([1, 1, 2, 3]), height - row), min(chance.choice([1, 1, 2]), free)
                text = chance.choice(["", f"v{row}{column}", f"v{row}{column}"])
                page += f"<td rowspan={down} colspan={across}>{text}"
                for below in grid[row : row + down]:
                    below[column : column + across] = [text] + [""] * (across - 1)
    assert text_of(page).split("\n")[1:] == ["\t".join(row).rstrip() for row in grid if any(row)]


def test_deep_pages_are_read_or_refused():
    for opening in ("<div>", "<table><tr><td>", "<sup>", "<math><mrow>"):
        assert text_of(opening * 1200 + "a") == "a"
    assert text_of("<style>" + "a{(" * 3000 + "</style>a") == "a"
    assert text_of("<table>" + "<tr><td><span>a<td>1" * 6000).count("a\t1") >= 6000
    with pytest.raises(GemletError, match="nested more than 5,000 deep"):
        text_of("<div>" * 100_000)


def test_pictures_and_frames_are_named_but_icons_are_not():
    icons = "<img src=a.gif width=1 height=1><img src=/logo.png><img src=b.png style='width:2em'><svg><path/></svg>"
    icons += "<img src=c.png hidden><iframe src=d width=0></iframe>text"
    assert not read_bytes(icons.encode(), "a.html").warnings
    document = read_bytes(f"{icons}<img src='x/sales.png?v=2'><iframe src=terms.html></iframe>".encode(), "a.html")
    assert document.unread == [
        "a.html: 1 picture was not read (sales.png).",
        "a.html: 1 embedded frame was not read (terms.html).",
    ]
    assert read_bytes(b"![Sales](sales.png) `![a](b.png)`", "a.md").unread == [
        "a.md: 1 picture was not read (sales.png)."
    ]


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16"])
def test_a_page_may_declare_its_encoding_and_pass_for_a_workbook(encoding):
    page = f"<html><meta charset={encoding}><table><tr><td>piątek<td>5"
    assert read_bytes(page.encode(encoding), "a.xls").passages[0].text == "piątek\t5"


MARKDOWN = {
    "in <del>30</del>45 *days*<!-- or\n60 -->, 10<sup>6</sup> &amp; <span hidden>x</span>more": (
        "in ~~30~~45 *days*, 10^6 & more"
    ),
    "a\n\n<!--\nold\n\nolder\n-->\n\nb<br>c": "a\n\n\nb\nc",
    "| a | b |\n|---|---|\n| 1<br>2 | <s>3</s>&#124; |": "| a | b |\n|---|---|\n| 1 2 | ~~3~~\\| |",
    "<table>\n<tr><td rowspan=2>a<td>1\n\n    <tr><td>2\n</table>\n\nb": "a\t1\na\t2\n\nb",
    "<div hidden>\n\nold\n\n</div>\n\nnew": "new",
    "<details>\n<summary>More</summary>\n\n    <b>code</b>\n\n</details>": "More\n\n    <b>code</b>",
    "- a <b>b</b>\n  - c <i>d</i>": "- a b\n  - c d",
    "<b>a</b> `<b>` ``<!-- ` -->`` \\<b> <https://a.example> List<String> 1 < 2": (
        "a `<b>` ``<!-- ` -->`` \\<b> <https://a.example> List<String> 1 < 2"
    ),
    **{
        same: same
        for same in ("```html\n<del>a</del>\n```", "a\n\n    <del>a</del>", "<Company>\nshall pay", "AT&T; a <!-- b")
    },
}


@pytest.mark.parametrize("source", MARKDOWN)
def test_html_in_markdown_is_shown_and_code_is_kept(source):
    assert text_of(source, "a.md") == MARKDOWN[source]


def test_markdown_keeps_its_line_numbers_past_html():
    source = "---\ntitle: a\n---\n<!--\n\n-->\n# <b>Fees</b>\n<table>\n<tr><td>a\n<tr><td>b\n</table>\n\n# End\nc"
    found = read_bytes(source.encode(), "a.md").passages
    assert [passage.location for passage in found] == ["lines 1-3", "Fees, lines 7-11", "End, lines 13-14"]


@pytest.mark.parametrize("text", ["Add a <script> tag, then pay 45.", "A <style> or <iframe> costs 5.", "a<b and c>d"])
def test_markdown_keeps_what_only_looks_like_html(text):
    assert text_of(text, "a.md") == text

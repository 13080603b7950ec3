"""Replies and notices, as they look on a terminal."""

import io
import random
import re
import textwrap

import pytest
from markdown_it import MarkdownIt

from gemlet.cli import markdown
from gemlet.cli.terminal import laid_out, notice, reply_writer
from tests.cli.screen import Screen

pytestmark = pytest.mark.usefixtures("on_screens")

BOLD, DIM, ITALIC, RED, CYAN = 1, 2, 3, 31, 36
REPLY = """\
## Repairs

The **landlord pays for *all* repairs** to the roof, see `clause 7`.

*   Report a leak within three days of finding it.
    - In writing.
12. Keep the receipts for as long as the lease runs.

> Neither party may assign this lease to anyone else.

```python
def f(*args):\treturn "**not bold**"  # a line of code that is longer than the screen
```
---
| Item | 价格 |
|---|--:|
| **Roof** | 1,200 |
| Windows and doors on the ground floor and above | 35 |
Done."""


def shown(pieces, *size: int) -> Screen:
    screen = Screen(*size)
    writer = reply_writer(screen)
    for piece in pieces:
        writer.write(piece)
    writer.end_line()
    return screen


def test_each_kind_of_block():
    screen = shown(REPLY)
    assert screen.lines() == [
        "Repairs",
        "",
        "The landlord pays for all repairs to the",
        "roof, see clause 7.",
        "",
        "• Report a leak within three days of",
        "  finding it.",
        "    • In writing.",
        "12. Keep the receipts for as long as the",
        "    lease runs.",
        "",
        "│ Neither party may assign this lease to",
        "│ anyone else.",
        "",
        "python",
        'def f(*args):\treturn "**not bold**"  # a line of code that is longer than the screen',
        "─" * 40,
        "Item                             │  价格",
        "─────────────────────────────────┼──────",
        "Roof                             │ 1,200",
        "Windows and doors on the ground  │    35",
        "floor and above                  │",
        "Done.",
        "",
    ]
    assert screen.in_style(BOLD) == "Repairslandlord pays for all repairsItem价格Roof"
    assert screen.in_style(ITALIC) == "all" and screen.in_style(CYAN).startswith("clause 7def f(")


@pytest.mark.parametrize(
    "line", ["a **b** c", "*a* and ***b***", "**a `b**` c**", "``a ` b``", r"\*a\* \_", "**a *b***", "(*a*), **b**:"]
)
def test_spans_lose_the_marks_that_commonmark_takes_off(line):
    assert shown(line).lines()[0] == re.sub("<.*?>", "", MarkdownIt().renderInline(line))


@pytest.mark.parametrize(
    "line",
    [
        "2*3*4 and 2**3**2 and 2 * 3 * 4",
        "(a+b)*(c+d)*(e)",
        "长*宽*高",
        "f(*args, **kwargs)",
        "__init__ and snake_case_name",
        "*.txt, src/*/a/* and **/*.py",
        "~~struck~~ 30",
        r"C:\new\(x) \\server",
        "a[i](x) [1]",
        ">= 5",
        "-5 degrees",
        "+ 3",
        "#1 choice",
        "**never closed",
        "|x| is 3",
    ],
)
def test_marks_that_may_be_content_stay(line):
    assert shown(line).lines() == [line, ""]


def test_bold_ends_after_chinese_punctuation_and_a_link_shows_its_address():
    screen = shown("请**注意：**这里 [租约](https://a.example/b)")
    assert screen.lines()[0] == "请注意：这里 租约 (https://a.example/b)" and screen.in_style(BOLD) == "注意："


@pytest.mark.parametrize("columns", [12, 30, 81])
def test_english_wraps_as_textwrap_does(columns):
    chance = random.Random(columns)
    text = " ".join("x" * chance.randint(1, 11) for _ in range(300))
    assert shown(text, columns).lines() == [*textwrap.wrap(text, columns - 1), ""]


@pytest.mark.parametrize("columns", range(14, 22))
def test_chinese_fills_its_rows_and_keeps_punctuation_and_latin_words_in_place(columns):
    text = "乙方应在30日内（含节假日）支付违约金，否则甲方可以解除合同。见《GPU采购办法》第3.2条。" * 3
    screen = shown(text, columns)
    lines = screen.lines()[:-1]
    assert "".join(lines) == text and columns - 2 <= screen.widest() < columns
    assert not [line for line in lines if line[0] in "，。）》" or line[-1] in "（《"]
    assert [sum(line.count(word) for line in lines) for word in ("GPU", "30", "3.2")] == [3, 3, 3]


def test_text_is_on_the_screen_as_soon_as_it_is_written():
    screen = Screen()
    writer = reply_writer(screen)
    for piece, expected in [
        ("Hel", "Hel"),
        ("lo **wor", "Hello **wor"),
        ("ld**", "Hello world"),
        ("!", "Hello world!"),
    ]:
        writer.write(piece)
        assert screen.lines() == [expected]


def test_the_screen_does_not_depend_on_how_the_text_is_cut():
    parts = [
        "*",
        "**",
        "`",
        "```",
        "~~~",
        "\n",
        "\n",
        "\n|a|b|\n|-|-|\n|",
        "|",
        " ",
        " ",
        "- ",
        "> ",
        "# ",
        "1. ",
        "\\",
    ]
    parts += [
        "word",
        "汉字",
        "。",
        "e\u0301",
        "😀",
        "\t",
        "[a](https://b)",
        "[",
        "\x1b[2J",
        "\r",
        "long " * 30,
        "-" * 60,
    ]
    chance = random.Random(0)
    for _ in range(120):
        text, size = "".join(chance.choices(parts, k=40)), (chance.randint(12, 60), chance.randint(2, 12))
        cuts = sorted(chance.choices(range(len(text)), k=40))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        screen = shown(pieces, *size)
        assert screen.rows() == shown([text], *size).rows(), text
        assert "".join(screen.lines()).count("汉") == text.count("汉")


def test_escape_sequences_are_spelled_out_everywhere():
    attack = "\x1b]0;t\x07\x9b2J"
    screen = shown(f"# {attack}\n`{attack}`\n```{attack}\n{attack}\n```\n|{attack}|\n|-|", 80)
    assert "".join(screen.lines()).count(r"\x1b]0;t\x07\x9b2J") == 5


@pytest.mark.parametrize("unit", ["word ", "x", " ", "*a ", "[", "\u0301", "|a|b|\n|-|-|\n", "|", "- a\n", "`", "> "])
def test_work_and_output_grow_with_the_reply_and_no_faster(unit, monkeypatch):
    def cost(characters: int) -> tuple[int, int]:
        wrapped.clear()
        screen = shown([unit * (200 // len(unit))] * (characters // 200))
        return sum(wrapped), len(screen.getvalue())

    wrapped, wrap = [], markdown.wrap
    monkeypatch.setattr(markdown, "wrap", lambda row, width: wrapped.append(len(row)) or wrap(row, width))
    for short, long in zip(cost(2000), cost(8000), strict=True):
        assert long <= 5 * short


@pytest.mark.parametrize(("variable", "value"), [("NO_COLOR", "1"), ("TERM", "dumb"), (None, None)])
def test_pipes_and_plain_terminals_get_the_text_as_it_is(variable, value, monkeypatch):
    stream = Screen() if variable else io.StringIO()
    if variable:
        monkeypatch.setenv(variable, value)
    writer = reply_writer(stream)
    writer.write(REPLY)
    writer.end_line()
    assert stream.getvalue() == f"{REPLY}\n" and laid_out(REPLY, stream, ";2") == REPLY


def test_notices_are_dimmed_and_wrapped_but_paths_stay_whole(monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen(21))
    notice("  Saved to /a/path/that/is/longer/than/a/row for you to *load*")
    notice("Warning: w")
    notice("Error: \x1b")
    assert screen.lines()[:3] == ["  Saved to", "  /a/path/that/is/longer/than/a/row", "  for you to *load*"]
    assert screen.in_style(DIM).endswith("*load*") and screen.in_style(RED) == r"Error: \x1b"

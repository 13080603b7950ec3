"""Markdown on a terminal, rendered as it arrives.

Text is shown at once. Its last few rows stay open, and are drawn again if what follows changes them: a word moves to
the next row, or a closing `**` makes a phrase bold. Everything above them is final, so a piece costs the same however
long the reply is.

This is less than CommonMark on purpose. A mark disappears only where it can hardly be anything else, so `2*3*4`,
`*args` and `__init__` stay as they are, and so do the marks of `~~struck text~~`. It is also more: CommonMark does not
close `**注意：**这里`, which models often write.
"""

import re
from itertools import zip_longest
from typing import TextIO

from gemlet.cli.terminal import printable, size_of
from gemlet.cli.wrapping import BOLD, CYAN, DIM, ITALIC, UNDERLINE, Glyph, Row, paint, styled, trimmed, width_of, wrap

_LONGEST_SPAN = 400  # characters in which a mark must find its partner
_LONGEST_START = 100  # characters of a line that decide what kind it is
_PREVIEWED = 12  # rows of a table that are shown until its end settles the columns' widths
_NARROWEST_COLUMN = 4

_MARK = re.compile(r"[*`\[\\]")
_INSIDE = r"(?:[^`]|`[^`]*`)+?"
_SPAN = re.compile(
    rf"""
      \\(?P<escaped>[*_`|#$])
    | (?<!`)(?P<ticks>`{{1,3}})(?!`)(?P<code>.+?)(?<!`)(?P=ticks)(?!`)
    | (?<![*/)\]A-Za-z0-9])(?P<stars>\*\*\*?)(?![*\s/,)])(?P<strong>{_INSIDE})(?<!\s)(?P=stars)(?![*A-Za-z0-9])
    | (?<![*/)\]\w.])\*(?![*\s/,).])(?P<emphasis>{_INSIDE})(?<![*\s/])\*(?![*\w])
    | \[(?P<label>[^\[\]]+)\]\((?P<address>(?:https?://|mailto:)[^\s()]+)\)
    """,
    re.VERBOSE,
)
_UNDECIDED = re.compile(r"[-\s>#*+_`~\d.)]*")
_START = re.compile(
    r"(?P<indent>\s*)(?P<quotes>(?:>+(?: |$))*)(?P<inner> *)"
    r"(?:(?P<heading>#{1,6}) +|(?P<bullet>[-*]) +|(?P<number>\d{1,9}[.)]|\+) +)?"
)
_FENCE = re.compile(r"\s*(?P<fence>`{3,}|~{3,})\s*(?P<language>[^`~]*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_ALIGNMENT = re.compile(r":?-+:?")


class Markdown:
    """Takes the pieces of a text, cut anywhere. What is on the screen at the end does not depend on the cuts."""

    def __init__(self, stream: TextIO, style: str = "") -> None:
        self._screen, self._style = _Screen(stream), style
        self._start = ""  # of the current line, until its kind is known
        self._prose: _Prose | None = None  # the current line, if it is that
        self._in_code_line = False
        self._fence = ""  # that opened the current block of code
        self._table: list[str] = []
        self._table_line: list[str] | None = None  # the pieces of the current line, if it is part of a table
        self._preview: list[Row] = []

    def write(self, text: str) -> None:
        if not text:
            return
        self._screen.measure()
        *lines, rest = printable(text).split("\n")
        for line in lines:
            self._take(line, ended=True)
        self._take(rest, ended=False)
        self._screen.draw(self._open_rows())

    def end_line(self) -> None:
        """Settles all that was written, and leaves the cursor at the start of a row."""
        if self._start or self._prose or self._in_code_line or self._table_line is not None:
            self._take("", ended=True)
        self._end_table()
        self._screen.draw([])

    def _take(self, text: str, *, ended: bool) -> None:
        if not (self._prose or self._in_code_line or self._table_line is not None):
            line, self._start = self._start + text, ""
            if not ended and len(line) <= _LONGEST_START and self._is_undecided(line):
                self._start = line
                return
            text = self._begin(line, whole=ended and len(line) <= _LONGEST_START)
        if self._prose:
            self._screen.settle(self._prose.add(text, self._screen.width, ended=ended))
        elif self._in_code_line:
            self._screen.verbatim(text, self._style + CYAN, ended=ended)
        elif self._table_line is not None:
            self._table_line.append(text)
            if ended:
                self._table.append("".join(self._table_line))
                recent = [*self._table[:2], *self._table[max(2, len(self._table) - _PREVIEWED) :]]
                self._preview = _table([line[:_LONGEST_SPAN] for line in recent], self._screen.width, self._style)
        if ended:
            self._prose, self._in_code_line, self._table_line = None, False, None

    def _is_undecided(self, line: str) -> bool:
        if self._fence:
            return not line.strip().strip(self._fence[0])
        return bool(_UNDECIDED.fullmatch(line) or _FENCE.fullmatch(line))

    def _begin(self, line: str, *, whole: bool) -> str:
        """Decides what kind of line this is, and returns what is left of it to show."""
        if self._fence:
            if whole and line.strip().startswith(self._fence) and self._is_undecided(line):
                self._fence = ""
            else:
                self._in_code_line = True
            return line
        if line[:_LONGEST_START].lstrip().startswith("|"):
            self._table_line = []
            return line
        self._end_table()
        if whole and (found := _FENCE.fullmatch(line)):
            self._fence = found["fence"]
            if found["language"]:
                self._screen.settle(wrap(styled(found["language"], self._style + DIM), self._screen.width))
        elif whole and _RULE.fullmatch(line):
            self._screen.settle([styled("─" * min(self._screen.width, 40), self._style + DIM)])
        else:
            self._prose, used = _start_prose(line, self._screen.width, self._style)
            return line[used:]
        return ""

    def _end_table(self) -> None:
        lines, self._table, self._preview = self._table, [], []
        self._screen.settle(_table(lines, self._screen.width, self._style))

    def _open_rows(self) -> list[Row]:
        width = self._screen.width
        if self._prose:
            return self._prose.open_rows(width)
        if self._table_line is not None:
            latest = "".join(self._table_line[-_LONGEST_SPAN:])[-_LONGEST_SPAN:]
            return self._preview + wrap(styled(latest, self._style + DIM), width)
        return self._preview + (wrap(styled(self._start, self._style), width) if self._start.strip() else [])


class _Prose:
    """One line of the source. Its first row starts with `first`, and the others with `hanging`, which is as wide."""

    def __init__(self, first: Row, hanging: Row, style: str) -> None:
        self._margin, self._hanging, self._style = first, hanging, style
        self._row: Row = []
        # The text that waits for a closing mark, after one character that is done with, since marks look behind them.
        self._text = " "

    def add(self, text: str, width: int, *, ended: bool) -> list[Row]:
        """The rows that have become final."""
        text = self._text + text
        glyphs, end = _inline(text, 1, self._style, ended=ended)
        rows = wrap(self._row + glyphs, self._room(width))
        self._text, self._row = text[end - 1 :], [] if ended else rows.pop()
        rows = self._with_margins(rows)
        if rows:
            self._margin = self._hanging
        return rows

    def open_rows(self, width: int) -> list[Row]:
        glyphs, _ = _inline(self._text, 1, self._style, ended=True)
        return self._with_margins(wrap(self._row + glyphs, self._room(width)))

    def _room(self, width: int) -> int:
        return max(width - width_of(self._hanging), 2)

    def _with_margins(self, rows: list[Row]) -> list[Row]:
        return [(self._hanging if number else self._margin) + row for number, row in enumerate(rows)]


def _start_prose(line: str, width: int, style: str) -> tuple[_Prose, int]:
    """A paragraph, heading, quotation or item of a list, and how many characters its marks take up."""
    found = _START.match(line[:_LONGEST_START])
    assert found  # all of its parts are optional
    quotes = styled("│ " * found["quotes"].count(">"), style + DIM)
    margin = (styled(found["indent"]) + quotes + styled(found["inner"]))[: width // 2]
    label = "•" if found["bullet"] else found["number"]
    marker = styled(f"{label} ", style) if label else []
    if found["heading"]:
        style += BOLD + UNDERLINE if len(found["heading"]) <= 2 else BOLD
    return _Prose(margin + marker, margin + styled(" " * len(marker)), style), found.end()


def _inline(text: str, at: int, style: str, *, ended: bool) -> tuple[Row, int]:
    """`text` from `at` on, and where that stopped: at a mark that may yet be closed, unless the line has `ended`."""
    glyphs: Row = []
    while mark := _MARK.search(text, at):
        glyphs += styled(text[at : mark.start()], style)
        at, limit = mark.start(), mark.start() + _LONGEST_SPAN
        span = _SPAN.match(text, at, limit + 1)
        if span and span.end() <= limit and (ended or span.end() < len(text)):  # the next character has a say
            glyphs += _span(span, style)
            at = span.end()
        elif ended or len(text) > limit:
            glyphs += styled(mark[0], style)
            at += 1
        else:
            return glyphs, at
    return glyphs + styled(text[at:], style), len(text)


def _span(span: re.Match[str], style: str) -> Row:
    if span["escaped"]:
        return styled(span["escaped"], style)
    if span["code"]:
        return styled(span["code"], style + CYAN)
    if span["label"]:  # the address is always shown, since a label can lie
        return _whole(span["label"], style + UNDERLINE) + styled(f" ({span['address']})", style + DIM)
    if span["emphasis"]:
        return _whole(span["emphasis"], style + ITALIC)
    return _whole(span["strong"], style + (BOLD if span["stars"] == "**" else BOLD + ITALIC))


def _whole(text: str, style: str) -> Row:
    return _inline(text, 0, style, ended=True)[0]


def _table(lines: list[str], width: int, style: str) -> list[Row]:
    """Lines that start with a bar. If they are no table, or one with too many columns, they are shown as they are."""
    split = [re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", line.strip())) for line in lines]
    texts = [[text.strip() for text in row] for row in split]
    count = max(map(len, texts), default=0)
    room = width - len(" │ ") * (count - 1)
    if len(texts) < 2 or not all(map(_ALIGNMENT.fullmatch, texts[1])) or room < _NARROWEST_COLUMN * count:
        return [row for line in lines for row in wrap(styled(line, style), width)]
    header, alignments, *body = [row + [""] * (count - len(row)) for row in texts]
    cells = [[_whole(text, style + BOLD) for text in header], *([_whole(text, style) for text in row] for row in body)]
    widths = _share([max(map(width_of, column)) for column in zip(*cells, strict=True)], room)
    rows: list[Row] = []
    for number, record in enumerate(cells):
        for parts in zip_longest(*map(wrap, record, widths)):
            row: Row = []
            for part, column, alignment in zip(parts, widths, alignments, strict=True):
                text = trimmed(part or [])
                padding = styled(" " * (column - width_of(text)))
                right = alignment.endswith(":") and not alignment.startswith(":")
                row += styled(" │ ", style + DIM) + (padding + text if right else text + padding)
            rows.append(row[len(" │ ") :])
        if number == 0:
            rows.append(styled("─┼─".join("─" * column for column in widths), style + DIM))
    return rows


def _share(wanted: list[int], room: int) -> list[int]:
    """Narrow columns get what they want, and the others share the rest equally."""
    widths = wanted.copy()
    for done, column in enumerate(sorted(range(len(wanted)), key=lambda column: wanted[column])):
        widths[column] = min(wanted[column], room // (len(wanted) - done))
        room -= widths[column]
    return widths


class _Screen:
    """Final rows, and below them the open ones, at whose end the cursor waits."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown: list[Row] = []  # the open rows on the screen
        self._settled: list[Row] = []  # final rows that are yet to be drawn
        self.measure()

    def measure(self) -> None:
        self.width, self._height = size_of(self._stream)

    def settle(self, rows: list[Row]) -> None:
        self._settled += rows

    def verbatim(self, text: str, style: str, *, ended: bool) -> None:
        """Code keeps its tabs and is left to the terminal to wrap, so that it can be copied."""
        self.draw([])
        self._stream.write(paint([Glyph(text, style)] if text else []) + ("\n" if ended else ""))

    def draw(self, open_rows: list[Row]) -> None:
        # The cursor cannot go back to a row that has left the screen.
        open_rows = [trimmed(row) for row in open_rows[-max(self._height - 1, 1) :]]
        shown, rows = self._shown or [[]], [*map(trimmed, self._settled), *(open_rows or [[]])]
        first = 0
        while first < min(len(shown), len(rows)) - 1 and shown[first] == rows[first]:
            first += 1
        kept, up = len(shown[first]), len(shown) - 1 - first
        if up or rows[first][:kept] != shown[first]:
            back = f"\x1b[{up}A\r\x1b[J" if up else "\r\x1b[K"
        else:
            back, rows[first] = "", rows[first][kept:]
        self._shown, self._settled = open_rows, []
        self._stream.write(back + "\n".join(map(paint, rows[first:])))
        self._stream.flush()

"""Markdown as it is written, so that a quote can be found in the file. HTML in it is read as a browser shows it."""

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt

from gemlet.documents.document import Passage
from gemlet.documents.readers.html.pictures import Pictures
from gemlet.documents.readers.html.renderer import BLOCKS, render
from gemlet.documents.readers.html.tree import VOID
from gemlet.documents.readers.lines import Line
from gemlet.documents.readers.passages import in_sections, numbered
from gemlet.documents.readers.tables import as_caption

# Any other word in angle brackets is likely a blank to fill in, or a type: <Company>, List<String>.
_TAGS = (BLOCKS - {"address", "title"}) | VOID
_TAGS |= {"a", "abbr", "b", "big", "cite", "code", "del", "em", "font", "i", "ins", "kbd", "label", "mark", "q", "rp"}
_TAGS |= {"rt", "ruby", "s", "samp", "small", "span", "strike", "strong", "sub", "sup", "tt", "u", "var", "caption"}
_TAGS |= {"tbody", "td", "tfoot", "th", "thead", "tr", "iframe", "script", "style"}
_TAG = re.compile(r"""</?([a-zA-Z][a-zA-Z\d]*+)(?:\s(?:[^<>"']|"[^"<]*+"|'[^'<]*+')*+)?/?>""")
_SPECIAL = re.compile(rf"\\[^\w\s]|`+|<!--|&#?\w{{1,32}};|<math\b|{_TAG.pattern}")
_ENDS = {"<!--": "-->", "<math": "</math>"}
# With no end tag, these would hide the rest of the paragraph, so they are then taken as text about the tag.
_SWALLOWING = {"script", "style", "iframe", "dialog"}
_COMPARISON = re.compile(r"<[a-z](?:\s+(?!hidden\b)[^\s=]+)+\s*>")  # as in: if a<b and c>d
_PICTURE = re.compile(r"!\[([^\[\]]*+)\]\(<?([^\s()<>]++)")
_FRONT_MATTER = re.compile(r"---\n(?:.++\n){1,200}?(?:---|\.\.\.)\n")
# A blank line ends a block of HTML, but these change the meaning of all that comes before their end tag.
_ENCLOSING = re.compile(r"<(table|del|s|strike)[\s>]|<(\w++)\s[^<>]*?(?:\bhidden\b|:\s*none|line-through)", re.I)


class _Block(NamedTuple):
    start: int  # lines, from 0
    end: int
    kind: str  # markdown-it's name for its first token
    heading: str


def read(text: str, notes: list[str]) -> list[Passage]:
    reader = _Reader(text, notes)
    passages = in_sections(reader.lines(), "line")
    notes += reader.pictures.notes()
    return passages


class _Reader:
    def __init__(self, text: str, notes: list[str]) -> None:
        self.pictures = Pictures()
        self._text, self._notes = text, notes
        self._source = text.split("\n")
        self._before = ""  # the last line with text
        self._unclosed: set[str] = set()  # tags whose end was looked for in vain

    def lines(self) -> Iterator[tuple[Line, str]]:
        done = 0
        for block in _blocks(self._text):
            if block.end <= done:
                continue
            start, end = max(block.start, done), block.end
            yield from ((Line(index + 1, self._source[index]), "") for index in range(done, start))
            if block.kind == "html_block":
                end = self._closed_at(start, end)
                made = self._html(start, end)
            elif block.kind == "table_open":
                made = self._table(start, end)
            else:
                made = self._prose(start, end, block.heading)
            yield from made
            self._before = made[-1][0].text if made else self._before
            done = end
        yield from ((Line(index + 1, self._source[index]), "") for index in range(done, len(self._source)))

    def _prose(self, start: int, end: int, heading: str) -> list[tuple[Line, str]]:
        texts = self._shown("\n".join(self._source[start:end]), "\n").split("\n")
        heading = heading and self._shown(heading, " ")
        return [(Line(min(start + 1 + at, end), text), "" if at else heading) for at, text in enumerate(texts)]

    def _table(self, start: int, end: int) -> list[tuple[Line, str]]:
        rows = (re.sub(r"&(?:#124|#x7[cC]|vert);", r"\\|", line) for line in self._source[start:end])
        texts = [self._shown(row, " ").replace("\n", " ") for row in rows]
        lead = "\n".join(filter(None, [as_caption(self._before), *texts[:2]]))
        return [
            (Line(start + 1 + at, text, lead if at > 1 else "", separator="|"), "") for at, text in enumerate(texts)
        ]

    def _html(self, start: int, end: int) -> list[tuple[Line, str]]:
        source = "\n".join(self._source[start:end])
        if (tag := _TAG.match(source.lstrip())) and tag[1].lower() not in _TAGS | {"math", "picture", "svg", "video"}:
            return self._prose(start, end, "")
        made = list(numbered(render(source, self.pictures, self._notes), self._before))
        # The parser keeps no places, so its lines share out those of the source evenly.
        step = (end - start - 1) / max(len(made) - 1, 1)
        return [
            (line._replace(number=start + 1 + round(at * step)), heading) for at, (line, heading) in enumerate(made)
        ]

    def _closed_at(self, start: int, end: int) -> int:
        """The line after the end tag of what the block leaves open, if that must be read with it."""
        opening = _ENCLOSING.search("\n".join(self._source[start:end]))
        name = (opening[1] or opening[2]).lower() if opening else ""
        if name not in _TAGS or name in VOID or name in self._unclosed:
            return end
        depth = 0
        for index in range(start, len(self._source)):
            for tag in re.finditer(rf"<(/?){name}\b", self._source[index], re.IGNORECASE):
                depth += -1 if tag[1] else 1
            if depth <= 0 and index >= end - 1:
                return index + 1
        self._unclosed.add(name)
        return end

    def _shown(self, text: str, line_break: str) -> str:
        """Markdown without its inline HTML. Code stays as it is written."""
        parts, at, has_html = [], 0, False
        prose = []
        missing: set[str] = set()  # ends that do not come, and need not be looked for again
        while found := _SPECIAL.search(text, at):
            prose.append(text[at : found.start()])
            parts.append(html.escape(prose[-1], quote=False))
            token, at = found[0], found.end()
            is_html = token[0] == "&" or (found[1] or "").lower() in _TAGS
            if (name := (found[1] or "").lower()) in _SWALLOWING and token[1] != "/":
                unclosed = name in missing or not re.compile(f"</{name}", re.IGNORECASE).search(text, at)
                missing |= {name} if unclosed else set()
                is_html = not unclosed
            is_html = is_html and not _COMPARISON.fullmatch(token)
            if (ending := token if token[0] == "`" else _ENDS.get(token)) and ending not in missing:
                if (stop := text.find(ending, at)) < 0:
                    missing.add(ending)
                else:
                    at, is_html = stop + len(ending), token[0] == "<"
            has_html |= is_html
            written = text[found.start() : at]
            if (found[1] or "").lower() == "br":
                written = line_break
            parts.append(written if is_html else html.escape(written, quote=False))
        for alt, source in _PICTURE.findall(" ".join([*prose, text[at:]])):
            self.pictures.add_picture({"src": source, "alt": alt})
        if not has_html:
            return text
        source = "".join(["<body>", *parts, html.escape(text[at:], quote=False)])
        made = numbered(render(source, self.pictures, self._notes, preformatted=True))
        return "\n".join(line.text for line, _ in made)


def _blocks(text: str) -> Iterator[_Block]:
    """Those of prose, tables and HTML. What lies between them is code, or only marks."""
    if front := _FRONT_MATTER.match(text):
        text = "\n" * front[0].count("\n") + text[front.end() :]
    tokens = MarkdownIt("commonmark").enable("table").disable("inline").parse(text)
    for index, token in enumerate(tokens):
        if token.map and token.type in ("paragraph_open", "heading_open", "table_open", "html_block"):
            heading = tokens[index + 1].content if token.type == "heading_open" else ""
            yield _Block(token.map[0], token.map[1], token.type, heading)

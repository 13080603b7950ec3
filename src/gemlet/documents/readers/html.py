"""HTML: the text that a browser would show, with each row of a table on one line."""

from html.parser import HTMLParser

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError
from gemlet.documents.readers.passages import raised, row_text, under_headings

_HEADINGS = {f"h{level}" for level in range(1, 7)}
_UNSEEN = {"script", "style", "template", "noscript", "ix:header"}
_BLOCKS = _HEADINGS | {
    *("address", "article", "aside", "blockquote", "br", "caption", "dd", "details", "div", "dl", "dt", "figcaption"),
    *("footer", "form", "header", "hr", "li", "main", "nav", "ol", "option", "p", "pre", "section", "summary"),
    *("title", "ul"),
}


def read(text: str) -> list[Passage]:
    page = _Page()
    try:
        page.feed(text)
        page.close()
    except AssertionError:  # how the parser refuses a malformed declaration
        raise UnreadableError(f"has malformed HTML on line {page.getpos()[0]}") from None
    page.end_line()
    return under_headings(page.lines, "paragraph")


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[str, str]] = []
        self._cells: list[list[str]] = [[]]  # of the current line
        self._unseen = ""  # the element being skipped
        self._in_row = self._in_heading = self._in_pre = self._raising = False

    def end_line(self) -> None:
        cells = ["".join(cell) for cell in self._cells]
        if (line := "\t".join(cells).rstrip() if self._in_pre else row_text(cells)).strip():
            self.lines.append((line, line if self._in_heading else ""))
        self._cells, self._in_row = [[]], False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._unseen or tag in _UNSEEN:
            self._unseen = self._unseen or tag
        elif tag in ("td", "th"):
            self._cells += [[]] * self._in_row
            self._in_row = True
        else:
            self._edge(tag, opening=True)

    def handle_endtag(self, tag: str) -> None:
        if not self._unseen:
            self._edge(tag, opening=False)
        elif tag == self._unseen:
            self._unseen = ""

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            cell = self._cells[-1]
            cell.append(raised(cell[-1], data) if self._raising and cell else data)
            self._raising = False

    def _edge(self, tag: str, *, opening: bool) -> None:
        if tag in ("tr", "table") or tag in _HEADINGS or (tag in _BLOCKS and not self._in_row):
            self.end_line()
            self._in_heading = opening and tag in _HEADINGS
            self._in_pre = opening if tag == "pre" else self._in_pre
        elif tag in _BLOCKS:
            self.handle_data(" ")
        elif tag == "sup":
            self._raising = opening

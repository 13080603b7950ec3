"""Running headers, footers and page numbers: lines at a page's edge that nearby pages have in the same place."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise

from gemlet.documents.readers.pdf.geometry import Area, Piece, around, level, middle, split_cells, turned
from gemlet.documents.readers.pdf.page import Page

_NEAR = 4  # pages to either side: left and right pages may differ, and a chapter's first may have no header
_MARGIN = 0.14  # of the page's height
_DEPTH = 5  # lines
_NUMERAL = r"\d{1,5}|(?=[ivxl])l?x{0,3}(?:ix|iv|v?i{0,3})"
_PAGE_NUMBER = re.compile(
    rf"""(?:\b(?:page|seite|página|pagina|pág\.|p\.)\ ?|第\ ?)(?P<named>{_NUMERAL})(?:\ ?[页頁])?
        (?:[\ ,，]{{0,2}}(?:of|/|von|de|sur|di|/?\ ?共)\ ?\d{{1,5}}(?:\ ?[页頁])?)?(?![\w.,]\w)
    | (?:^|(?<=\t)|(?<=\|\ ))(?:[-–—(\[]\ ?|[A-Z\d]{{1,2}}\ ?-\ ?)?(?P<bare>{_NUMERAL})
        (?:\ ?(?:of|/)\ ?\d{{1,5}})?(?:\ ?[-–—)\]])?(?=$|\t|\ \|)""",
    re.VERBOSE | re.IGNORECASE,
)
_LABEL = re.compile(r"(?i)(?:[:：#号计額额]|\b(?:no\.?|number|invoice|order|receipt|amount|due|total|balance))\s$")
_AMOUNT = re.compile(r"[$€£¥￥] ?\d|(?<![\d.])\d{1,9}[.,]\d\d(?![\d.])|\d ?元")  # two pages may have one total
_DIGITS = re.compile(r"\d+")


@dataclass
class Margin:
    """A line near the top or the bottom of a page."""

    words: list[Piece]
    cells: list[Area]
    text: str
    area: Area
    depth: float  # from the page's edge
    gap: float  # to the next line inwards, in line heights
    tabular: bool = False  # it seems to be a row of the table that follows inwards


@dataclass
class PageMargins:
    page: Page
    edges: tuple[list[Margin], list[Margin]]  # from the top and from the bottom inwards
    kept: tuple[list[Piece], list[Piece]] = field(default_factory=lambda: ([], []))  # to give above and below the body


def strip_margins(pages: Iterable[Page]) -> Iterator[PageMargins]:
    """Takes the running lines out of each page's words. They are `kept` unless they say what an earlier page's did."""
    behind: deque[PageMargins] = deque(maxlen=_NEAR)
    ahead: deque[PageMargins] = deque()
    for page in chain(pages, [None]):
        if page:
            ahead.append(PageMargins(page, (_margins(page, 1), _margins(page, -1))))
        while len(ahead) > (_NEAR if page else 0):
            _strip(current := ahead.popleft(), [*behind, *ahead])
            behind.append(current)
            yield current


def _margins(page: Page, way: int) -> list[Margin]:
    """`way` is 1 from the top and -1 from the bottom."""
    if not page.texts:
        return []
    (area,) = turned([page.area], page.texts[0].turn)
    edge, reach = area.top if way > 0 else area.bottom, _MARGIN * (area.bottom - area.top)
    rows: list[list[Piece]] = []
    # The line after the last in the margin matters only if it is near enough to belong with it.
    near = [word for word in page.texts[0].pieces if abs(word.top - edge) < 1.6 * reach]
    for word in sorted(near, key=middle, reverse=way < 0):
        if rows and (rows[-1][0].top == word.top or level(rows[-1][0], word)):
            rows[-1].append(word)
        elif len(rows) > _DEPTH or (rows and abs(middle(rows[-1][0]) - edge) > reach):
            break
        else:
            rows.append([word])
    margins = [_margin(sorted(row, key=lambda word: word.left), edge) for row in rows]
    for margin, inner in pairwise(margins):
        height = max(min(margin.words[0].height, inner.words[0].height), 1)
        margin.gap = max(inner.area.top - margin.area.bottom, margin.area.top - inner.area.bottom) / height
        paired = sum(any(a.left < b.right and b.left < a.right for b in inner.cells[:50]) for a in margin.cells[:50])
        margin.tabular = min(paired, len(inner.cells)) > 1 and margin.gap < 1.8
    return [margin for margin in margins[:_DEPTH] if margin.depth < reach]


def _margin(words: list[Piece], edge: float) -> Margin:
    cells = split_cells(words)
    text = "\t".join(" ".join(word.text for word in cell) for cell in cells)
    return Margin(words, list(map(around, cells)), text, around(words), abs(middle(words[0]) - edge), float("inf"))


def _strip(current: PageMargins, others: list[PageMargins]) -> None:
    number, found = current.page.number, []
    for side, margins in enumerate(current.edges):
        running: list[tuple[Margin, str]] = []
        for margin in margins:
            twins = [
                (twin, other.page.number - number)
                for other in others
                for twin in other.edges[side]
                if abs(twin.depth - margin.depth) < 0.6 * margin.words[0].height
            ]
            if (new := _new_text(margin, number, twins)) is None:
                break
            running.append((margin, new))
        # The innermost stands clear of the body, as a table's repeated header row or a wrapped line does not.
        least = 0.6
        while running and (running[-1][0].tabular or running[-1][0].gap < least):
            least = 1.3 if running.pop()[0].tabular else least
        found.append(running[:: -1 if side else 1])
    taken = {id(word) for running in found for margin, _ in running for word in margin.words}
    if not taken or not (body := [word for word in current.page.texts[0].pieces if id(word) not in taken]):
        return
    current.page.texts[0].pieces = body
    for kept, running in zip(current.kept, found, strict=True):
        kept.extend(Piece(new, *margin.area[:4], 0) for margin, new in running if new)


def _new_text(margin: Margin, number: int, twins: list[tuple[Margin, int]]) -> str | None:
    """What a running line says that no earlier page did, or None if it is not one. `twins` are so many pages on."""
    text, numbered = margin.text, False
    for match in _PAGE_NUMBER.finditer(margin.text):
        value = _value(match)
        follows = any(
            _value(theirs) == value + step for twin, step in twins for theirs in _PAGE_NUMBER.finditer(twin.text)
        )
        # A long number, or one after a label, is that of something else, such as an invoice to a page.
        if not match["named"] and (value > max(999, number) or _LABEL.search(margin.text, 0, match.start())):
            continue
        if follows or (value == number and (match["named"] or match[0] == margin.text)):
            text, numbered = _without(margin.text, match), True
            break
    earlier = [twin.text for twin, step in twins if step < 0]
    if numbered:
        earlier += [_without(line, match) for line in earlier for match in _PAGE_NUMBER.finditer(line)]
    if text in earlier and not _AMOUNT.search(text):
        return ""
    # Any other number that changes may matter, as that of an invoice does, and so the line is kept each time.
    shape = _DIGITS.sub("0", margin.text)
    return text if numbered or any(_DIGITS.sub("0", twin.text) == shape for twin, _ in twins) else None


def _without(text: str, match: re.Match[str]) -> str:
    return "\t".join(filter(None, (part.strip(" \t|·•-–—") for part in (text[: match.start()], text[match.end() :]))))


def _value(match: re.Match[str]) -> int:
    numeral = (match["named"] or match["bare"]).lower()
    if numeral.isdecimal():
        return int(numeral)
    values = [{"v": 5, "x": 10, "l": 50}.get(letter, 1) for letter in numeral]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))

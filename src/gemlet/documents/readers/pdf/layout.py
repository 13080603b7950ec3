"""Reading order and tables for the words of a page.

A PDF says only where words and lines lie. Tables with lines down are taken out first (`ruled`), what is left is
divided into columns of prose (`columns`), and in each of those the other tables are found by alignment (`aligned`).
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Sequence
from operator import attrgetter

from gemlet.documents.readers.pdf.columns import blocks_of
from gemlet.documents.readers.pdf.geometry import Grid, Piece, Rule, TextLine, centre, middle
from gemlet.documents.readers.pdf.phrases import Phrase, Strip, ends_sentence, phrases_of, strips_of, unstretched
from gemlet.documents.readers.pdf.tables import aligned, ruled
from gemlet.documents.readers.pdf.tables.frames import REACH, Frame, Stroke, frames, strokes
from gemlet.documents.readers.pdf.tables.rows import unfolded

_CAPTION_LINES = 5
_LOOKS = 200  # times that frames may examine each word; a page that needs more is a drawing


def arrange(words: Iterable[Piece], rules: Sequence[Rule] = ()) -> list[TextLine | Grid]:
    """In reading order. A table that is nested in a cell follows the table that holds it."""
    page = _Page([word for word in words if word.text])
    drawn = strokes(rules)
    if drawn.down:
        # Shading marks out cells only where lines do not.
        solid = [rule for rule in rules if not rule.faint]
        for some in [strokes(solid), drawn] if len(solid) < len(rules) else [drawn]:
            for frame in sorted(frames(some), key=_area):
                page.take(frame, drawn.across)
    lines = strips_of(unstretched(phrases_of(page.left_over())) + page.tables)
    found = [item for block in blocks_of(lines) for item in aligned.read(block, drawn.across)] if lines else []
    for index, item in enumerate(found):
        if isinstance(item, Grid) and not item.table.caption:
            before, after = found[max(0, index - _CAPTION_LINES) : index], found[index + 1 : index + 2]
            item.table.caption = _caption(item, before, after)
    return [table for item in found for table in page.with_nested(item)]


class _Page:
    """Words, and the ruled tables that have taken some of them."""

    def __init__(self, words: list[Piece]) -> None:
        self.words = words
        self.tables: list[Phrase] = []  # from top to bottom
        self.nested: dict[int, list[Grid]] = {}  # by the id of the table that holds them
        self.taken: set[int] = set()  # ids of words
        self.places: list[tuple[float, int]] = []  # the middle height and index of each word, in order
        self.looks = _LOOKS * len(words)

    def left_over(self) -> list[Piece]:
        return [word for word in self.words if id(word) not in self.taken] if self.taken else self.words

    def within(self, left: float, top: float, right: float, bottom: float) -> list[Piece]:
        if not self.places:
            self.places = sorted((middle(word), at) for at, word in enumerate(self.words))
        start, end = bisect_left(self.places, (top, 0)), bisect_right(self.places, (bottom, 0))
        self.looks -= end - start
        found = [self.words[at] for at in sorted(at for _, at in self.places[start:end])] if self.looks > 0 else []
        return [word for word in found if left < centre(word) < right and id(word) not in self.taken]

    def take(self, frame: Frame, across: list[Stroke]) -> None:
        xs, ys = ruled.edges(frame)
        if len(xs) < 3 or len(ys) < 2 or len(words := self.within(xs[0], ys[0], xs[-1], ys[-1])) < 2:
            return
        for upwards in (True, False):
            outside = self._rows_outside(xs, ys, words[0].height, upwards)
            if outside and (len(ys) < 4 or len(outside) > 3):
                return  # only a header or a stripe of a table is boxed, and its alignment says more
            for line in outside:
                at = line.top - 0.01 if upwards else line.bottom + 0.01
                low, high = sorted((at, ys[0] if upwards else ys[-1]))
                sides = [Stroke(x, low, high) for x in (xs[0], xs[-1])]
                frame = Frame([*frame.across, Stroke(at, xs[0], xs[-1])], frame.down + sides)
                ys, words = sorted([*ys, at]), words + line.words
        if not (grid := ruled.grid(frame, words, across)):
            return
        own = [word for row in grid.pieces for word in row]
        places = {(word.order, word.top) for word in own}  # a piece may have been cut in two
        self.taken.update(id(word) for word in words if (word.order, word.top) in places)
        top = attrgetter("top")
        beside = slice(bisect_right(self.tables, ys[0], key=top), bisect_left(self.tables, ys[-1], key=top))
        inner = [one for one in self.tables[beside] if xs[0] <= one.left < one.right <= xs[-1] + 3 * REACH]
        self.nested[id(grid)] = [one.grid for one in inner if one.grid]
        self.tables[beside] = [one for one in self.tables[beside] if not any(one is other for other in inner)]
        for one in inner:
            self._name(one, grid)
        first = min(own, key=lambda word: word.top)
        order = min(word.order for word in own)
        insort(self.tables, Phrase("", xs[0], first.top, xs[-1], first.bottom, order, grid=grid), key=top)

    def _rows_outside(self, xs: list[float], ys: list[float], height: float, upwards: bool) -> list[Strip]:
        """The lines right above or below a frame that have a phrase in each of several of its columns."""
        edge = ys[0] if upwards else ys[-1]
        top, bottom = (edge - 3 * height, edge) if upwards else (edge, edge + 9 * height)
        lines = strips_of(phrases_of(self.within(xs[0] - 3 * height, top, xs[-1] + 3 * height, bottom)))
        rows = []
        for line in lines[::-1] if upwards else lines:
            starts = [bisect_right(xs, phrase.left + 1) for phrase in line.phrases]
            ends = [bisect_right(xs, phrase.right - 1) for phrase in line.phrases]
            near = (edge - line.bottom if upwards else line.top - edge) < 0.8 * height
            fits = starts[1:] == ends[1:] and starts[0] > 0 and ends[-1] < len(xs) and len(set(starts)) > 1
            if not (near and fits and aligned.is_row(line)) or (upwards and starts[0] != ends[0]):
                break
            rows.append(line)
            edge = line.top if upwards else line.bottom
        return rows

    @staticmethod
    def _name(inner: Phrase, outer: Grid) -> None:
        """A nested table takes the label of the row that holds it as its caption."""
        for row, words in zip(outer.table.rows, outer.pieces, strict=True):
            if inner.grid and words and min(word.top for word in words) < inner.bottom:
                inner.grid.table.caption = next(filter(None, row), "")[:200]

    def with_nested(self, item: TextLine | Grid) -> list[TextLine | Grid]:
        own = unfolded(item) if isinstance(item, Grid) else item
        return [own, *(table for inner in self.nested.get(id(item), ()) for table in self.with_nested(inner))]


def _area(frame: Frame) -> float:
    xs, ys = ruled.edges(frame)
    return (xs[-1] - xs[0]) * (ys[-1] - ys[0])


def _caption(grid: Grid, before: list[TextLine | Grid], after: list[TextLine | Grid]) -> str:
    """Lines beside a table that start as "Table 3" does, or else a short heading right above it."""
    words = [word for row in grid.pieces for word in row]
    top, bottom, height = min(word.top for word in words), max(word.bottom for word in words), words[0].height
    lines: list[str] = []
    for line in reversed(before):
        if isinstance(line, Grid) or not -height < top - line.pieces[0].bottom < (1.5 if lines else 3) * height:
            break
        lines.insert(0, line.text.replace("\t", " "))
        top = line.pieces[0].top
        if aligned.CAPTION.match(line.text):
            return " ".join(lines)
    for line in after:
        near = isinstance(line, TextLine) and 0 < line.pieces[0].top - bottom < 2.5 * height
        if near and isinstance(line, TextLine) and aligned.CAPTION.match(line.text):
            return line.text.replace("\t", " ")
    heading = lines[-2:] if lines and lines[-1][0] in "([（" else lines[-1:]
    short = all(len(text) < 80 and not text[0].islower() and not ends_sentence(text.rstrip(":：")) for text in heading)
    return " ".join(heading) if short else ""

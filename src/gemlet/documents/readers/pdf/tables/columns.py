"""The columns of a table without lines down, from how its phrases line up."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

from gemlet.documents.readers.pdf.geometry import Piece
from gemlet.documents.readers.pdf.phrases import CURRENCY, Phrase, Strip, is_figure, is_justified, phrase_of
from gemlet.documents.readers.pdf.tables.rows import Span, Tier, is_unfinished, is_value, tier_of

_SIGN = re.compile(rf"[-(]?[A-Z]{{0,3}}[{CURRENCY}]\(?")
_LEADER = re.compile(r"[ .·…]{2,}")


def parts(line: Strip) -> list[Phrase]:
    """A line's would-be cells. They can be closer together than phrases, and a currency sign goes with its figure."""
    if line.parts is None:
        whole = {id(phrase.words[0]): phrase for phrase in line.phrases if len(phrase.words) == 1}
        line.parts = [(len(run) == 1 and whole.get(id(run[0]))) or phrase_of(run) for run in _runs(line)]
    return line.parts


def _runs(line: Strip) -> list[list[Piece]]:
    runs: list[list[Piece]] = []
    for phrase in line.phrases:
        words = phrase.words
        # The space of a fixed-width font is as wide as a letter, and a stretched space says nothing.
        space = 0.42 * phrase.height
        if len(words) > 1 and is_justified(words):
            space = phrase.height
        elif len(words) > 1:
            widths = [(word.right - word.left) / len(word.text) for word in words]
            if max(widths) < 1.02 * min(widths) and not all(word.text[0].isdecimal() for word in words):
                space = max(space, min(1.3 * widths[0], 0.8 * phrase.height))
        for word in words:
            last = runs[-1][-1] if runs else None
            if last and not (word is words[0] and word.left - last.right > 0.2 * phrase.height):
                apart = word.left - last.right > space
            else:
                apart = True
            if last and apart:
                apart = not _belong(runs[-1], word)
            elif last and len(runs[-1]) > 1 and _SIGN.fullmatch(word.text) and word is words[-1]:
                apart = phrase is not line.phrases[-1] and is_figure(last.text)
            if apart:
                runs.append([word])
            else:
                runs[-1].append(word)
    return runs


def _belong(run: list[Piece], word: Piece) -> bool:
    last = run[-1]
    if len(run) == 1 and _SIGN.fullmatch(last.text):
        return is_figure(word.text) and not _SIGN.match(word.text)
    if word.text in (")", "%", ")%", "%)", "€"):
        return word.left - last.right < 0.8 * word.height and last.text[-1].isdecimal()
    return word.text == "." or bool(_LEADER.fullmatch(word.text))


@dataclass(slots=True)
class _Column:
    left: float
    right: float
    lines: set[int]  # that have something in it
    numeric: bool = False


def columns_of(lines: list[list[Phrase]]) -> list[Span]:
    """A column is where many lines have text, and a gap where few do: those few are headings that span it."""
    cuts = _valleys(lines)
    found: dict[int, _Column] = {}
    for number, line in enumerate(lines):
        for phrase in line:
            index = bisect_left(cuts, phrase.left + 0.01)
            if index == bisect_left(cuts, phrase.right - 0.01):
                column = found.setdefault(index, _Column(phrase.left, phrase.right, set()))
                column.left, column.right = min(column.left, phrase.left), max(column.right, phrase.right)
                column.lines.add(number)
                column.numeric |= number > 0 and is_figure(phrase.text) and any(map(str.isdecimal, phrase.text))
    columns = _with_headings([found[index] for index in sorted(found)])
    return [(column.left, column.right) for column in columns]


def _valleys(lines: list[list[Phrase]]) -> list[float]:
    changes: Counter[float] = Counter()
    for line in lines:
        for phrase in line:
            changes[phrase.left] += 1
            changes[phrase.right] -= 1
    cuts: list[float] = []
    depth = peak = 0
    low, span = 0, None  # the least depth since the peak, and its widest stretch
    for x, after in pairwise(sorted(changes)):
        depth += changes[x]
        if span and depth and low <= 0.6 * min(peak, depth):
            cuts.append(sum(span) / 2)
            peak, span = depth, None
        elif depth >= peak:
            peak, span = depth, None
        elif not span or depth < low or (depth == low and after - x > span[1] - span[0]):
            low, span = depth, (x, after)
    return cuts


def _with_headings(columns: list[_Column]) -> list[_Column]:
    """Joins neighbours that no line fills both of, such as a heading on the left and its figures on the right.

    Two columns of figures stay apart even so, since a payment is either a debit or a credit.
    """
    slots: list[_Column | None] = list(columns)
    pairs = list(enumerate(pairwise(columns)))
    pairs.sort(key=lambda item: (not item[1][1].numeric, item[1][1].left - item[1][0].right))
    home = list(range(len(columns)))  # where the column that holds each now is
    for index, _ in pairs:
        while (left := slots[home[index]]) is None:
            home[index] = home[home[index]]
        right = slots[index + 1]
        if right and _are_one(left, right):
            left.right, left.numeric = right.right, left.numeric or right.numeric
            left.lines |= right.lines
            slots[index + 1], home[index + 1] = None, home[index]
    return [column for column in slots if column]


def _are_one(left: _Column, right: _Column) -> bool:
    if (left.numeric and right.numeric) or not left.lines.isdisjoint(right.lines):
        return False
    # The heading of an empty column can be on a lower line than that of its neighbour.
    pairs = (left, right), (right, left)
    return not any(min(other.lines) < min(one.lines) <= max(one.lines) < 3 for one, other in pairs if not one.numeric)


class Ruler:
    """Puts phrases into columns."""

    def __init__(self, columns: list[Span]) -> None:
        self.columns = columns
        self.lefts, self.rights = [left for left, _ in columns], [right for _, right in columns]

    def reach(self, piece: Piece) -> tuple[int, int]:
        """The first and last column that it overlaps, or the nearest."""
        first = bisect_right(self.rights, piece.left + 0.1 * piece.height)
        last = bisect_left(self.lefts, piece.right - 0.1 * piece.height) - 1
        if first <= last:
            return first, last
        first, last = min(first, len(self.lefts) - 1), max(last, 0)
        nearest = first if self.lefts[first] - piece.right < piece.left - self.rights[last] else last
        return nearest, nearest

    def tier(self, line: Strip, phrases: list[Phrase]) -> Tier:
        placed = []
        for phrase in phrases:
            first, last = self.reach(phrase)
            if first == last:
                placed.append((first, last, phrase.words))
                continue
            for words in self._split(phrase):
                first, last = self.reach(part := phrase_of(words))
                if first < last and is_figure(part.text):  # a wide total reaches to the left
                    first = last
                placed.append((first, last, words))
        return tier_of(placed, line.top, line.bottom)

    def _cut(self, piece: Piece) -> list[Piece]:
        """OCR can give neighbouring cells as one piece, in which the place of a space can only be estimated."""
        first, last = self.reach(piece)
        texts = piece.text.split(" ")
        figures = all(map(is_value, texts))
        if len(texts) < 2 or not (figures or abs(piece.left - self.lefts[first]) < 0.4 * piece.height):
            return [piece]
        step = (piece.right - piece.left) / len(piece.text)
        spaces = [at for at, character in enumerate(piece.text) if character == " "]
        cuts = {-1, len(piece.text)}
        for column in range(first + 1, last + 1):
            edge = (self.lefts[column] - piece.left) / step
            at = min(spaces, key=lambda at: abs(at + 1 - edge))
            if figures or abs(at + 1 - edge) * step < 0.8 * piece.height:
                cuts.add(at)
        found = []
        for start, end in pairwise(sorted(cuts)):
            # Narrower than they may be, so that each is in one column.
            left, right = piece.left + step * (start + 1), piece.left + step * end
            margin = min(0.8 * piece.height, (right - left) / 3)
            if start >= 0:
                left += margin
            if end < len(piece.text):
                right -= margin
            found.append(replace(piece, text=piece.text[start + 1 : end], left=left, right=right))
        return [one for one in found if one.text]

    def _split(self, phrase: Phrase) -> list[list[Piece]]:
        """Neighbouring cells can be only a space apart."""
        if len(phrase.words) == 1:
            return [[piece] for piece in self._cut(phrase.words[0])]
        runs = [[phrase.words[0]]]
        start, end = self.reach(phrase)
        slack = 0.15 * phrase.height
        on_left, on_right = abs(phrase.left - self.lefts[start]) < slack, abs(phrase.right - self.rights[end]) < slack
        for last, word in pairwise(phrase.words):
            before, after = self.reach(last)[1], self.reach(word)[0]
            flush = on_right and abs(last.right - self.rights[before]) < slack
            flush = flush or (on_left and abs(word.left - self.lefts[after]) < slack)
            flush = flush and not is_unfinished(last.text) and (is_value(word.text) or not word.text.isdecimal())
            figure = is_figure(word.text) and (is_figure(last.text) or last.text[-1] == ".")
            figure = figure or (on_right and is_value(word.text))
            if before < after and (figure or flush):
                runs.append([])
            runs[-1].append(word)
        return runs

"""Columns of prose, which are read one after another, whereas the cells of a table are read across.

The two are told apart by whether their lines run on, and by the order in which they are stored.
"""

from bisect import bisect_right
from collections import Counter
from itertools import groupby, pairwise
from statistics import median

from gemlet.documents.readers.pdf.phrases import (
    Phrase,
    Strip,
    ends_sentence,
    is_figure,
    is_justified,
    is_marker,
    is_prose,
    phrase_of,
    strips_of,
)

Block = list[Strip]

_TRIES = 8  # gutters that are tried in one block
_DEPTH = 12  # times that a block is divided


def blocks_of(lines: Block, depth: int = 0) -> list[Block]:
    """In reading order."""
    bands: list[tuple[Block, list[Block] | None]] = []
    most = 0  # lines that the best gutter parts
    for edge in _edges(lines) if depth < _DEPTH else ():
        tried = [(band, _sides(band, edge) if clear and len(band) > 2 else None) for band, clear in _bands(lines, edge)]
        if (count := sum(len(band) for band, sides in tried if sides)) > most:
            bands, most = tried, count
        if most > 0.9 * len(lines):
            break
    if not most:
        return [lines]
    blocks: list[Block] = []
    aside: list[Block] = []  # a table that a paragraph flows round, held back until the sentence ends
    for parted, some in groupby(bands, lambda item: bool(item[1])):
        if parted:
            for _, sides in some:
                blocks += aside
                aside = _inset(sides or [])
                blocks += [side for side in sides or () if side not in aside]
            continue
        band = [line for part, _ in some for line in part]
        end = next((at for at, line in enumerate(band[:12], 1) if aside and ends_sentence(line.phrases[-1].text)), 0)
        blocks += [band[:end], *aside, band[end:]]
        aside = []
    return [part for block in blocks + aside if block for part in blocks_of(block, depth + 1)]


def _edges(lines: Block) -> list[int]:
    """Where a column may start: the commonest left edges of prose, or of anything that has prose to its left."""
    starts: Counter[int] = Counter()
    margin = min(line.left for line in lines) + 6 * lines[0].height
    for line in lines:
        prose = list(map(is_prose, line.phrases))
        for at, phrase in enumerate(line.phrases):
            if phrase.left > margin and (phrase.grid or any(prose[max(at - 1, 0) : at + 1])):
                starts[round(phrase.left)] += 3 if phrase.grid else 1
            elif phrase.left > margin and is_marker(phrase.text) and any(prose[at + 1 : at + 2]):
                starts[round(phrase.left)] += 1
    middle = (margin + max(starts, default=0)) / 2  # of equals, the one that halves the work comes first
    return sorted(starts, key=lambda start: (-starts[start], abs(start - middle)))[:_TRIES]


def _is_right(phrase: Phrase, edge: float) -> bool:
    return phrase.left > edge - 0.75 * phrase.height  # punctuation can hang into the gutter


def _crosses(line: Strip, edge: float) -> bool:
    if not line.left < edge < line.right + line.height:
        return False
    reaching = (phrase for phrase in line.phrases if phrase.left < edge < phrase.right + line.height)
    return any(phrase.right > edge - 0.2 * phrase.height and not _is_right(phrase, edge) for phrase in reaching)


def _bands(lines: Block, edge: float) -> list[tuple[Block, bool]]:
    """Stretches of lines, and whether the gutter is clear in each.

    A table across the page can have a gap there too, and a page's header or footer can have a part on either side.
    """
    clear = [not _crosses(line, edge) for line in lines]
    for _, some in groupby(range(len(lines)), lambda at: not clear[at] or _is_beside_prose(lines[at], edge)):
        rows = [at for at in some if clear[at] and _is_across(lines[at], edge)]
        if len(rows) > 1 or (rows and not all(clear[max(rows[0] - 1, 0) : rows[0] + 2])):
            clear[rows[0] : rows[-1] + 1] = [False] * (rows[-1] + 1 - rows[0])
    for at, (above, below) in enumerate(pairwise(lines)):
        if below.top - above.bottom > 1.8 * below.height:
            clear[at] &= at > 0 and clear[at - 1]
            clear[at + 1] &= at + 2 < len(lines) and clear[at + 2]
    return [([lines[at] for at in some], free) for free, some in groupby(range(len(lines)), clear.__getitem__)]


def _is_paired(line: Strip, edge: float) -> bool:
    return _is_right(line.phrases[-1], edge) and not _is_right(line.phrases[0], edge)


def _is_beside_prose(line: Strip, edge: float) -> bool:
    return _is_paired(line, edge) and any(map(is_prose, line.phrases))


def _is_across(line: Strip, edge: float) -> bool:
    return _is_paired(line, edge) and is_figure(line.phrases[-1].text) and not any(map(is_prose, line.phrases))


def _sides(band: Block, edge: float) -> list[Block] | None:
    """The two sides of a gutter, if they are to be read apart."""
    stored = sorted((phrase for line in band for phrase in line.phrases), key=lambda phrase: phrase.order)
    runs = sum(1 for _ in groupby(stored, lambda phrase: _is_right(phrase, edge)))
    if runs < 2:
        return None
    for before, phrase in (pair for line in band for pair in pairwise(line.phrases)):
        near = abs(phrase.left - edge) < 1 and edge - before.right < 3 * before.height
        if near and is_marker(before.text) and is_prose(phrase):
            return None  # the text of a list, whose bullets belong to the same column
    sides = [strips_of(one for one in stored if _is_right(one, edge) == right) for right in (False, True)]
    prose = [_is_text(side) for side in sides]
    flows = [text and _runs_on(side) for text, side in zip(prose, sides, strict=True)]
    shorter = min(map(len, sides))
    paired = sum(_is_paired(line, edge) for line in band)
    if runs == 2 and all(map(_is_filled, sides)):
        return sides
    if any(flows) and runs > shorter and all(map(_has_paragraph, sides)) and _is_out_of_step(*sides):
        return sides
    if all(prose) and shorter > 2:
        if runs <= 2 or runs > 1.5 * shorter:
            # Stored side by side, or line by line across the page: either may still be a table with long cells.
            return sides if all(flows) or (runs <= 2 and paired < len(band)) or paired < 0.5 * shorter else None
        return None if _is_stored_in_rows(stored, edge) else sides
    for text, other, flowing in zip(sides, sides[::-1], flows, strict=True):
        if any(phrase.grid for line in other for phrase in line.phrases) and _is_text(text):
            return sides
        apart = runs <= max(3, 0.25 * shorter)
        if (flowing or (apart and _has_paragraph(text))) and len(text) > 2 and _is_independent(text, other, apart):
            return sides
    return None


def _has_paragraph(side: Block) -> bool:
    phrases = (phrase for line in side if len(line.phrases) < 3 for phrase in line.phrases)
    return sum(is_prose(phrase) and phrase.text[0].islower() for phrase in phrases) > 5


def _is_filled(side: Block) -> bool:
    """Whether it is sentences whose lines reach one right edge, however many figures they hold."""
    if len(side) < 5 or not any(line.phrases[-1].text.endswith(("。", "；", ".")) for line in side):
        return False
    long = [line for line in side if line.right - line.left > 7 * line.height and len(_whole(line)) == 1]
    edge = median(line.right for line in long) if long else 0
    return 2 * sum(abs(line.right - edge) < 0.6 * line.height for line in long) >= len(side)


def _is_out_of_step(left: Block, right: Block) -> bool:
    """Whether few lines are exactly level with one on the other side, as those of a row's cells would be."""
    bottoms = {round(line.bottom) for line in left}
    return sum(round(line.bottom) in bottoms for line in right) < 0.3 * min(len(left), len(right))


def _whole(line: Strip) -> list[Phrase]:
    """Its phrases without bullets, and a justified line as one."""
    if len(line.phrases) > 1 and not any(phrase.grid for phrase in line.phrases) and is_justified(line.words):
        return [phrase_of(line.words)]
    return [phrase for phrase in line.phrases if not is_marker(phrase.text) or phrase is line.phrases[-1]]


def _is_text(side: Block) -> bool:
    phrases = [phrase for line in side for phrase in _whole(line)]
    return sum(map(is_prose, phrases)) >= 0.6 * len(phrases)


def _runs_on(side: Block) -> bool:
    """Whether lines tend to continue the one above."""
    return sum(_carried(side)) >= max(1, 0.4 * (len(side) - 1))


def _carried(side: Block) -> list[bool]:
    """For each line, whether it starts in lower case or, in a script with no case, follows a full line."""
    firsts = [_whole(line)[0] for line in side]
    edge = sorted(phrase.right for phrase in firsts)[int(0.8 * (len(firsts) - 1))]
    carried = [False]
    for above, below in pairwise(firsts):
        first = below.text[:1]
        full = edge - above.right < 1.5 * above.height and not above.text.endswith(("。", "；"))
        carried.append(first.islower() or (first.isalpha() and not first.isupper() and full))
    return carried


def _is_stored_in_rows(stored: list[Phrase], edge: float) -> bool:
    """Whether each stretch on the left is followed by one beside it on the right, as the cells of a row are."""
    runs = [list(run) for _, run in groupby(stored, lambda phrase: _is_right(phrase, edge))]
    pairs = [(one, other) for one, other in pairwise(runs) if _is_right(other[0], edge)]
    beside = sum(other[0].top < one[-1].bottom and one[0].top < other[-1].bottom for one, other in pairs)
    return len(pairs) > 1 and beside >= 0.8 * len(pairs)


def _is_independent(text: Block, other: Block, stored_apart: bool) -> bool:
    """Whether the lines of `other` ignore where the paragraphs beside them start, unlike the cells of a row."""
    if len(other) < 4 and all(is_figure(line.phrases[-1].text) for line in other):
        return False
    rows = sum(len(line.phrases) > 1 and is_figure(line.phrases[-1].text) for line in text)
    if 5 * rows > len(text) or (len(other) < 3 and other[0].left < text[0].left and not _is_text(other)):
        return False
    carried = _carried(text)
    tops = [line.top - 0.3 * line.height for line in text]
    unaligned = 0
    for line in other:
        at = max(bisect_right(tops, line.top) - 1, 0)
        unaligned += carried[at] or abs(line.top - text[at].top) > 0.3 * line.height
    if stored_apart:
        return unaligned >= 0.4 * len(other) or len(other) <= 2 < len(text) - 1
    orders = [line.phrases[0].order for line in text]
    others = sorted(line.phrases[0].order for line in other)
    # Stored line by line across the page, as OCR gives it, a paragraph is interrupted by what lies beside it.
    cut = sum(
        bisect_right(others, above) != bisect_right(others, below)
        for (above, below), goes_on in zip(pairwise(orders), carried[1:], strict=True)
        if goes_on
    )
    dense = len(other) > 2 * carried.count(False) + 1 and len(text) > 4
    return dense and unaligned >= 0.6 * len(other) and cut >= 0.5 * min(len(other), sum(carried))


def _inset(sides: list[Block]) -> list[Block]:
    """The side that is a table with its caption, if it would interrupt a sentence of the other."""
    for text, other in zip(sides, sides[::-1], strict=True):
        if len(other) < 6 and other[-1].phrases[0].grid and not ends_sentence(text[-1].phrases[-1].text):
            return [other]
    return []

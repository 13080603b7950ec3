"""Writes each word as it looks: struck out, raised, in a fraction, or whole although its letters are spread."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median

from gemlet.documents.readers.lines import joined_runs, raised
from gemlet.documents.readers.pdf.geometry import (
    CELL_GAP,
    Area,
    Finder,
    Piece,
    Rule,
    around,
    centre,
    grown,
    is_above,
    level,
    middle,
)
from gemlet.documents.readers.pdf.words import TextLayer, repaired

Word = list[Piece]  # one piece, or its glyphs

_FIGURE = re.compile(r"\w{1,6}")


def spell(layer: TextLayer, words: list[Word], turn: int, rules: list[Rule], struck_out: list[Area]) -> list[Piece]:
    """`struck_out` are the areas of StrikeOut annotations."""
    words = _closed_up(layer, _unbroken(layer, words, turn), turn)
    lines = [rule for rule in rules if not rule.faint and rule.right - rule.left > rule.bottom - rule.top]
    struck = _struck(layer, words, turn, lines, struck_out) if lines or struck_out else set()
    pieces: list[Piece] = []
    for word in words:
        start = word[0].order
        if len(word) > 1 or (struck and not struck.isdisjoint(range(start, start + len(word[0].text)))):
            written = (_written(part, struck) for part in _parts(layer.glyphs(word, turn)))
            pieces += (piece for piece in written if piece.text)  # nothing is left of struck tildes
        else:
            pieces += word
    for piece in pieces:
        if not piece.text.isascii() or piece.text[-1] == "\x02":
            piece.text = repaired(piece.text)
    return _with_fractions(pieces, lines)


def _follows(before: Piece, after: Piece) -> bool:
    height = max(before.height, after.height)
    return -height < after.left - before.right < CELL_GAP * height and (
        level(before, after) or is_above(before, after) or is_above(after, before)
    )


def _parts(glyphs: list[Piece]) -> Iterator[list[Piece]]:
    start = 0
    for end, (before, after) in enumerate(pairwise(glyphs), 1):
        if not _follows(before, after):
            yield glyphs[start:end]
            start = end
    yield glyphs[start:]


def _written(glyphs: list[Piece], struck: set[int]) -> Piece:
    base = glyphs[0]
    groups = [(up, list(group)) for up, group in groupby(glyphs, lambda glyph: is_above(base, glyph))]
    letters: list[tuple[str, bool]] = []
    for (up, group), (_, after) in pairwise([*groups, (False, [])]):
        text = "".join(glyph.text for glyph in group)
        if up and raised("".join(letter for letter, _ in letters[-4:]), text) != text:
            # The numerator of a fraction after a whole number has a small denominator.
            over = len(after) > 1 and after[0].text in "/⁄" and after[1].height < 0.9 * base.height
            letters.append((f" {text}" if over else raised("1", text), group[0].order in struck))
        else:
            letters += ((glyph.text.replace("⁄", "/"), glyph.order in struck) for glyph in group)
    return Piece(
        joined_runs(letters), base.left, base.top, max(glyph.right for glyph in glyphs), base.bottom, base.order
    )


def _unbroken(layer: TextLayer, words: list[Word], turn: int) -> list[Word]:
    """PDFium may end a line between glyphs that touch, if one is raised or it takes the writing for vertical."""
    whole = words[:1]
    for word in words[1:]:
        before, first = whole[-1][-1], word[0]
        broken = layer.text[first.order - 1] == "\n" and first.order - before.order == len(before.text) + 2
        if broken and abs(first.left - before.right) < 0.08 * first.height and _follows(before, first):
            whole[-1] = layer.glyphs(whole[-1], turn)
            whole[-1] += layer.glyphs(word, turn)
        else:
            whole.append(word)
    return whole


def _closed_up(layer: TextLayer, words: list[Word], turn: int) -> list[Word]:
    """Takes out the spaces that PDFium guessed between glyphs that are evenly spread."""
    loose = layer.loose(words)
    chains: list[list[Word]] = []
    for at, word in enumerate(words):
        if loose[at] and at and loose[at - 1] and _is_near(words[at - 1][-1], word[0]):
            chains[-1].append(word)
        else:
            chains.append([word])
    long = [chain for chain in chains if len(chain) > 1 and any(_gaps(layer, chain))]
    if not long:
        return words
    # The usual space, in line heights, on a page that stores no space characters, as TeX's do not.
    spaces = [
        (after.left - before.right) / after.height
        for (*_, before), (after, *_) in pairwise(words[:200])
        if len(before.text) > 2 < len(after.text) and _is_gap(layer, before, after)
    ]
    space = median(spaces) if len(spaces) > 4 else 0
    # Rows of single digits in a narrow table look the same, but come several to a page.
    digit_rows = sum(all(word[0].text.isdecimal() for word in chain) for chain in long if len(chain) > 2)
    return [word for chain in chains for word in _close_up(layer, chain, turn, space, digit_rows > 1)]


def _is_near(before: Piece, after: Piece) -> bool:
    return -before.height < after.left - before.right < 1.6 * before.height and level(before, after)


def _gaps(layer: TextLayer, chain: list[Word]) -> Iterator[bool]:
    return (_is_gap(layer, before[-1], after[0]) for before, after in pairwise(chain))


def _is_gap(layer: TextLayer, before: Piece, after: Piece) -> bool:
    """Whether the two are parted by a narrow gap, and by no space in the file."""
    if layer.text[after.order - 1] not in " \n" or not layer.is_guessed(after.order - 1):
        return False
    return _follows(before, after) and abs(after.height - before.height) < 0.1 * after.height


def _close_up(layer: TextLayer, chain: list[Word], turn: int, space: float, tabular: bool) -> list[Word]:
    if len(chain) == 1 or not any(gaps := list(_gaps(layer, chain))):
        return chain
    words = [layer.glyphs(word, turn) for word in chain]
    glyphs = [glyph for word in words for glyph in word]
    height = glyphs[0].height
    gap = median(after.left - before.right for before, after in pairwise(glyphs))
    if sum(glyph.text.isalnum() for glyph in glyphs) < max(4, 0.6 * len(glyphs)) or gap < 0.02 * height:
        return chain
    if abs(gap / height - space) < 0.3 * space or (tabular and gap > 0.4 * height):
        return chain
    # Either the gaps are even, or each glyph has a slot of one width, in which it lies at the left or in the centre.
    even = [after.left - before.right < gap + 0.08 * height for before, after in pairwise(glyphs)]
    for place in (lambda glyph: glyph.left, centre):
        steps = [place(after) - place(before) for before, after in pairwise(glyphs)]
        usual = median(steps)
        if sum(regular := [abs(step - usual) < 0.02 * height for step in steps]) > 0.7 * len(steps):
            even = [one or other for one, other in zip(even, regular, strict=True)]
    closed, at = [words[0]], len(words[0])
    for word, is_gap in zip(words[1:], gaps, strict=True):
        if is_gap and even[at - 1]:
            closed[-1] += word
        else:
            closed.append(word)
        at += len(word)
    return closed


def _struck(layer: TextLayer, words: list[Word], turn: int, lines: list[Rule], struck_out: list[Area]) -> set[int]:
    """The indexes of the glyphs that are struck out."""
    pieces = [piece for word in words for piece in word]
    finder, struck = Finder(pieces if struck_out else []), set[int]()
    for area in struck_out:
        struck.update(glyph.order for piece in finder.within(area) for glyph in _along(layer, piece, turn, area))
    across, crossed = Finder(lines), defaultdict[Rule, list[Piece]](list)
    levels = sorted(map(middle, lines))
    for piece in pieces:
        margin = 0.2 * (piece.bottom - piece.top)
        if bisect(levels, piece.top + margin) == bisect(levels, piece.bottom - margin):
            continue
        for line in across.within(grown(piece, 0, -margin)):
            # Fonts differ in how much room they claim above and below their letters, so the baseline decides.
            size = run.size if (run := layer.run(piece.order)) else piece.height
            if 0.12 < (layer.baseline(piece.order, turn) - middle(line)) / size < 0.58:
                crossed[line] += _along(layer, piece, turn, line)
    for line, glyphs in crossed.items():
        if glyphs:
            # A chart's grid line runs on far beyond the label that it happens to cross.
            text, length = around(glyphs), line.right - line.left
            if length - (text.right - text.left) < max(0.4 * length, 1.5 * glyphs[0].height):
                struck.update(glyph.order for glyph in glyphs)
    return struck


def _along(layer: TextLayer, piece: Piece, turn: int, area: Area) -> list[Piece]:
    return [glyph for glyph in layer.glyphs([piece], turn) if area.left <= centre(glyph) <= area.right]


def _with_fractions(pieces: list[Piece], lines: list[Rule]) -> list[Piece]:
    """A bar with a figure over it and one under it is a fraction if it is level with the text beside it.

    In a table or a sum, the text beside is level with the figures instead.
    """
    bars = [line for line in lines if line.right - line.left < 48]
    finder, changed = Finder(pieces if bars else []), dict[int, Piece | None]()
    for bar in bars:
        y = middle(bar)
        near = list(finder.within(Area(bar.left + 0.5, y - 13, bar.right - 0.5, y + 13)))
        if len(near) != 2 or not all(_FIGURE.fullmatch(piece.text) for piece in near):
            continue
        (over, under), both = near, around(near)
        fits = abs(both.left - bar.left) < 0.3 * over.height and abs(both.right - bar.right) < 0.3 * over.height
        centred = abs(centre(over) - centre(under)) < 0.15 * over.height and middle(over) < y < middle(under)
        beside = list(finder.within(Area(bar.left - over.height, y - 2.5, bar.right + over.height, y + 2.5)))
        beside = [piece for piece in beside if piece not in near]
        if fits and centred and beside and under.top - over.bottom < 0.6 * over.height:
            text = f"{over.text}/{under.text}"
            changed[over.order] = replace(beside[0], text=text, left=bar.left, right=bar.right, order=over.order)
            changed[under.order] = None
    return [new for piece in pieces if (new := changed.get(piece.order, piece))] if changed else pieces

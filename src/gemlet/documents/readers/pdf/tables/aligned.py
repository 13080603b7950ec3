"""Tables without lines down, found among ordinary lines by the way in which their cells line up."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from gemlet.documents.readers.pdf.geometry import CELL_GAP, Grid, Piece, TextLine
from gemlet.documents.readers.pdf.phrases import (
    Phrase,
    Strip,
    ends_sentence,
    is_figure,
    is_justified,
    is_marker,
    is_wordy,
    phrase_of,
)
from gemlet.documents.readers.pdf.tables.columns import Ruler, columns_of, parts
from gemlet.documents.readers.pdf.tables.frames import Stroke, between
from gemlet.documents.readers.pdf.tables.header import header_lines, header_rows
from gemlet.documents.readers.pdf.tables.rows import Span, Tier, is_ruled_off, is_value, rows_of, texts_of, words_of
from gemlet.documents.readers.tables import Table

CAPTION = re.compile(
    r"(?i:table|tab\.|exhibit|schedule|tableau|tabelle|tabla|tabela|tabella)\s*[A-Z]{0,4}[-.]?[\dIVXA-Z]{1,4}\b"
    r"|(?i:table):|[附续續]?[表표]\s*[\dA-Z一二三四五六七八九十]"
)
_TYPED_RULE = re.compile(r"[-=_─━═+| ]{8,}")
_CONTENTS = re.compile(r"(?i)(?:table of )?contents|index|list of \w+|目\s*[录錄次]|inhalt\w*|sommaire|índice")
_PAGE = re.compile(r"\d{1,4}|[ivxlc]{1,7}|[A-Z\d]{1,2}-\d{1,3}")
_SIGNING = re.compile(r"(?i)___|\b(?:by|signature|signed|title|witness) ?:|/s/|签[字名章]|盖章|簽[字名章]|署名")
_NEAR = 12  # lines that are looked at on either side of a break, to tell whether a table goes on


class Rows(NamedTuple):
    texts: list[list[str]]
    pieces: list[list[Piece]]


def read(lines: list[Strip], across: list[Stroke]) -> Iterator[TextLine | Grid]:
    """The lines of one column of a page, with its tables as grids."""
    done = 0
    lines = [_as_one_phrase(lines, index) for index in range(len(lines))]
    runs = _runs(lines)
    for run, after in zip(runs, [*runs[1:], range(len(lines), 0)], strict=False):
        some = lines[run.start : run.stop]
        ruler = _ruler(some)
        if _is_list(some, lines[max(0, run.start - 3) : run.start]):
            found: list[TextLine | Grid] = [TextLine(line.text, line.words) for line in some]
        elif len(ruler.columns) < 2:
            continue
        elif _is_signed(some, ruler):
            found = list(_side_by_side(some, ruler))
        else:
            run = _widened(run, lines, range(done, after.start), ruler, across)
            if not (table := grid(lines[run.start : run.stop], across)):
                continue
            found = [table]
        yield from _as_text(lines[done : run.start])
        yield from found
        done = run.stop
    yield from _as_text(lines[done:])


def _as_one_phrase(lines: list[Strip], index: int) -> Strip:
    """A line of a paragraph is one phrase, however wide its spaces are."""
    line = lines[index]
    if len(line.phrases) < 2 or any(phrase.grid for phrase in line.phrases):
        return line
    gaps = [(last.right, phrase.left) for last, phrase in pairwise(line.phrases)]
    words, height = line.words, line.height
    lower = sum(word.text[0].islower() for word in words)
    if 2 * lower < len(words) or any(right - left > 3 * height for left, right in gaps):
        return line
    near = [lines[at] for at in (index - 1, index + 1, index - 2, index + 2) if 0 <= at < len(lines)]
    near = [other for other in near if abs(other.top - line.top) < 3.5 * height]
    paragraph = any(
        len(other.phrases) == 1 and other.left < gaps[0][0] and other.right > line.right - 3 * height for other in near
    )
    inner = [phrase for other in near for phrase in other.phrases]
    starts, ends = {round(phrase.left) for phrase in inner}, {round(phrase.right) for phrase in inner}
    rows = all(round(right) in starts or round(left) in ends for left, right in gaps)
    return Strip([phrase_of(words)]) if paragraph and not rows else line


def grid(lines: list[Strip], across: list[Stroke], framed: bool = False) -> Grid | None:
    typed = [line for line in lines if _is_typed_rule(line)]
    if typed:
        lines = [line for line in lines if not _is_typed_rule(line)]
        rules = [Stroke((line.top + line.bottom) / 2, line.left, line.right) for line in typed]
        across = sorted(between(across, lines[0].top, lines[-1].bottom) + rules) if lines else []
    cells = list(map(parts, lines))
    columns = _columns(lines, cells)
    if len(columns) < 2 or len(columns) * len(lines) > 30 * sum(map(len, cells)):
        return None
    ruler = Ruler(columns)
    tiers = [ruler.tier(line, some) for line, some in zip(lines, cells, strict=True)]
    if sum(len(tier.cells) > 1 for tier in tiers) < 2 and len(tiers) < 3:
        return None
    head = header_lines(tiers, columns, across)
    header = header_rows(tiers[:head], columns, across) if head else []
    rows = rows_of(tiers[head:], columns, across)
    found = body(rows, len(columns))
    if not framed and len(header) + len(rows) < 2:
        return None
    _repeat_labels(rows, found.texts, columns, across)
    pieces = [[word for cell in some for word in cell.words] for _, some in header] + found.pieces
    pieces[-1] += [word for line in typed for word in line.words]
    return Grid(Table([texts for texts, _ in header] + found.texts, len(header)), pieces, columns)


def body(rows: list[list[Tier]], count: int) -> Rows:
    last = {id(tier): row for row in rows for tier in row}  # a line that spans two rows gives its words to one
    own = [[tier for tier in row if last[id(tier)] is row] for row in rows]
    return Rows([texts_of(row, count) for row in rows], list(map(words_of, own)))


def _repeat_labels(
    rows: list[list[Tier]], texts: list[list[str]], columns: list[tuple[float, float]], across: list[Stroke]
) -> None:
    """A label spans the rows between two rules if it is centred beside them, or if their own rules leave it out."""
    width = columns[0][0], columns[-1][1]
    rest = columns[1][0], width[1]
    pairs = [(above[-1], below[0]) for above, below in pairwise(rows)]
    ruled = [is_ruled_off(*pair, across, rest) for pair in pairs]
    cuts = [at for at, pair in enumerate(pairs, 1) if ruled[at - 1] and is_ruled_off(*pair, across, columns[0])]
    for start, end in pairwise([0, *cuts, len(rows)]) if cuts else ():
        labelled = [at for at in range(start, end) if texts[at][0]]
        if len(labelled) != 1 or not all(any(row[1:]) for row in texts[start:end]):
            continue
        if 2 * labelled[0] == start + end - 1 or all(ruled[start : end - 1]):
            for row in texts[start:end]:
                row[0] = texts[labelled[0]][0]


def _as_text(lines: list[Strip]) -> Iterator[TextLine | Grid]:
    for line in lines:
        tables = [phrase.grid for phrase in line.phrases if phrase.grid]
        cells = _cells([phrase for phrase in line.phrases if not phrase.grid], 1.5)
        if cells:
            yield TextLine("\t".join(cell.text for cell in cells), line.words)
        yield from tables


def _cells(phrases: list[Phrase], gap: float = CELL_GAP) -> list[Phrase]:
    """What stands apart on a line by more than `gap` heights, and is not a justified word or the start of an item."""
    if len(phrases) < 2:
        return phrases
    words = [word for phrase in phrases for word in phrase.words]
    stretched = is_justified(words)
    runs = [list(phrases[0].words)]
    for last, phrase in pairwise(phrases):
        bullet = len(last.text) < (4 if last.text.isdecimal() else 2) and len(phrases) == 2 and _is_sentence(phrase)
        item = len(runs) == 1 and (bullet or _is_label(last.text)) and not is_figure(phrase.text)
        if stretched or item or phrase.left - last.right < gap * max(last.height, phrase.height):
            runs[-1] += phrase.words
        else:
            runs.append(list(phrase.words))
    return list(map(phrase_of, runs))


def _is_plain(line: Strip) -> bool:
    """Whether it is neither a ruled table nor a caption."""
    return not any(phrase.grid for phrase in line.phrases) and not CAPTION.match(line.phrases[0].text)


def _is_label(text: str) -> bool:
    return is_marker(text) or bool(len(text) < 16 and CAPTION.match(text))


def _has_cells(line: Strip, cells: list[Phrase]) -> bool:
    return len(cells) > 1 and (len(line.phrases) > 1 or not any(map(_is_sentence, cells)))


def _is_sentence(phrase: Phrase) -> bool:
    return len(phrase.words) > 6 and is_wordy(phrase.text)


def _is_typed_rule(line: Strip) -> bool:
    return line.phrases[0].text[:1] in "-=_─━═+|" and bool(_TYPED_RULE.fullmatch(line.text)) and "  " not in line.text


def is_row(line: Strip, above: Strip | None = None) -> bool:
    """Whether a line has several cells. `above` is the last line that had."""
    phrases = line.phrases
    if any(phrase.grid for phrase in phrases):
        return False
    if len(phrases) == 1:
        if len(phrases[0].words) < 2 or not is_figure(phrases[0].words[-1].text):
            return False
        cells = parts(line)
        return len(cells) > 1 and sum(is_figure(cell.text) for cell in cells) > 1
    if is_figure(phrases[-1].text) and phrases[-1].left - phrases[-2].right > 2 * line.height:
        return True
    if len(_cells(phrases)) > 1:
        return True
    # What looks like an item of a list, or a justified line, is a row if it lines up with the row above.
    if above is None or line.top - above.bottom > 3 * line.height:
        return False
    ruler = Ruler([(phrase.left, phrase.right) for phrase in above.phrases])
    reaches = [ruler.reach(phrase) for phrase in phrases]
    flush = any(abs(phrases[1].left - phrase.left) < 0.2 * line.height for phrase in above.phrases[1:])
    return (
        all(first == last for first, last in reaches)
        and len(set(reaches)) == len(reaches)
        and (flush or len(phrases) > 2)
    )


def _runs(lines: list[Strip]) -> list[range]:
    """Each from a table's first line with several cells to its last."""
    groups: list[list[int]] = []
    for index, line in enumerate(lines):
        last = groups[-1][-1] if groups else None
        if not is_row(line, None if last is None else lines[last]):
            continue
        if last is not None and last == index - 1 and line.top - lines[last].bottom < 0.9 * line.height:
            groups[-1].append(index)
        else:
            groups.append([index])
    runs: list[list[int]] = []
    for group in groups:
        if runs and _goes_on(lines, runs[-1], group):
            runs[-1] += group
        else:
            runs.append(group)
    return [range(run[0], run[-1] + 1) for run in runs]


def _goes_on(lines: list[Strip], before: list[int], after: list[int]) -> bool:
    """Whether two groups of rows, with space or other lines between them, are one table."""
    stretch = lines[before[-1] : after[0] + 1]
    inner = [line for line in stretch[1:-1] if not _is_typed_rule(line)]
    gap = max((below.top - above.bottom) / max(above.height, below.height) for above, below in pairwise(stretch))
    if gap > 3.5 or not all(map(_is_plain, inner)):
        return False
    if len(inner) == 1 and stretch[-1].top - stretch[0].bottom < 0.8 * inner[0].height:
        return True  # a cell that is centred between two rows
    return _is_same_row(stretch[0], inner, stretch[-1]) or _share_columns(lines, before, after, inner, gap)


def _is_same_row(above: Strip, inner: list[Strip], below: Strip) -> bool:
    """The quick and common case: two rows of figures, cell under cell, with only a label or two between them."""
    first, second = parts(above), parts(below)
    if len(first) != len(second) or len(first) < 3 or len(inner) > 2:
        return False
    under = all(one.left < other.right and other.left < one.right for one, other in zip(first, second, strict=True))
    labels = all(line.right < first[1].left for line in inner)
    return under and labels and is_value(first[-1].text) and is_value(second[-1].text)


def _share_columns(lines: list[Strip], before: list[int], after: list[int], inner: list[Strip], gap: float) -> bool:
    """`inner` are the lines between the groups, and `gap` is the widest space there, in line heights."""
    upper = [parts(lines[index]) for index in sorted({*before[:2], *before[-_NEAR:]})]
    lower = [parts(lines[index]) for index in after[:_NEAR]]
    above, below, both = columns_of(upper), columns_of(lower), columns_of(upper + lower)
    if len(both) < 2 or not above or not below:
        return False
    ruler = Ruler(both)
    crossing = [line for line in inner if any(first < last for first, last in map(ruler.reach, line.phrases))]
    width = both[-1][1] - both[0][0]
    long = [line for line in crossing if line.right - line.left > 0.7 * width or ends_sentence(line.text)]
    valued = [any(is_value(cell.text) for cell in cells[1:]) for cells in upper + lower]
    # Rows of figures go on after the heading of a section, however long it is.
    rows = valued[len(upper) - 1] and valued[len(upper)]
    if (long and not (rows and len(both) > 2)) or len(crossing) > 2 or sum(one.left < both[0][1] for one in inner) > 8:
        return False
    over = below[0][1] < above[0][0] and above[-1][1] < below[-1][1] + lines[before[0]].height and len(below) > 2
    heading = not any(valued[: len(upper)]) or (upper[0][0].left > below[0][1] and valued[len(upper)])
    heading = heading and not any(cells[0].text.endswith((":", "：")) for cells in upper)
    clear = all(line.left > below[0][1] for line in inner)
    if heading and clear and len(before) < 4 and (gap < 2.5 if over else gap < 1.5 and len(above) > 2):
        return True  # a header, whose headings need not line up with anything
    # The heading of a new table stands over figures, or says again what the first one said.
    figures = {ruler.reach(cell) for cell in upper[-1][1:] if is_value(cell.text)}
    heads = sum(ruler.reach(cell) in figures and not is_figure(cell.text) for cell in lower[0])
    again = upper[0][0].text == lower[0][0].text and not is_figure(upper[0][0].text) and len(before) > 2
    if (gap > 1.2 or inner) and ((heads and not valued[len(upper)] and len(after) > 1) or (again and crossing)):
        return False
    misfits = sum(
        any(first < last for first, last in reaches) or len(set(reaches)) < len(reaches)
        for reaches in ([ruler.reach(cell) for cell in _cells(cells)] for cells in (upper[-1], lower[0]))
    )
    most = max(len(above), len(below))
    if gap > 1.5 or crossing:
        return not misfits and (len(both) == most or (rows and most < len(both) < len(above) + len(below) - 1))
    return misfits < 2 and (gap < 0.9 or most <= len(both) < len(above) + len(below))


def _ruler(lines: list[Strip]) -> Ruler:
    sample = lines if len(lines) < 2 * _NEAR else lines[:_NEAR] + lines[-_NEAR:]
    return Ruler(_columns(sample, list(map(parts, sample))))


def _columns(lines: list[Strip], cells: list[list[Phrase]]) -> list[Span]:
    """Of the lines with several cells. A lone cell that is centred beside the next line counts as part of that."""
    rows = [list(some) if _has_cells(line, some) else [] for line, some in zip(lines, cells, strict=True)]
    for at in range(1, len(lines) - 1):
        above, line, below = lines[at - 1 : at + 2]
        lone = len(cells[at]) == 1 and below.top - above.bottom < 1.15 * line.height
        if lone and all(one.right < line.left or line.right < one.left for one in cells[at - 1] + cells[at + 1]):
            rows[at + 1] = cells[at + 1] + cells[at]
    return columns_of([row for row in rows if row])


def _widened(run: range, lines: list[Strip], free: range, ruler: Ruler, across: list[Stroke]) -> range:
    """With the lines of one phrase that belong to the header above or to the last row below."""
    columns = ruler.columns
    width = columns[0][0], columns[-1][1]

    def tier(index: int) -> Tier:
        return ruler.tier(lines[index], parts(lines[index]))

    def is_near(index: int, below: int, gap: float) -> bool:
        line = lines[index]
        fits = line.left > width[0] - 2 * line.height and line.right < width[1] + 6 * line.height
        return fits and _is_plain(line) and lines[below].top - lines[below - 1].bottom < gap * line.height

    start, stop = run.start, run.stop
    while start > max(free.start, run.start - 6) and is_near(start - 1, start, 1.0):
        line, above, below = lines[start - 1], tier(start - 1), tier(start)
        gap = (below.top - above.bottom) / line.height
        if is_ruled_off(above, below, across, columns[0]) or _is_typed_rule(line):
            break
        if 0 in above.cells:
            wraps = 0 in below.cells and below.cells[0].text[0].islower()
            centred = 0 not in below.cells and gap < 0.2
            if above.ends or not (gap < -0.3 or centred or (gap < 0.3 and wraps)):
                break
        elif abs(line.left + line.right - sum(width)) < 2 * line.height and above.ends and len(columns) < 4:
            break  # a centred title
        elif line.text[0] in "([（" and (above.ends or gap > 0.3):
            break  # the unit of the whole table
        start -= 1
    while stop < min(free.stop, run.stop + 40) and is_near(stop, stop, 1.2):
        if _is_typed_rule(lines[stop]) or tier(stop).ends or lines[stop].left > width[1]:
            break
        stop += 1
    if stop > run.stop:
        tiers = [tier(index) for index in range(max(start, run.stop - _NEAR), stop) if not _is_typed_rule(lines[index])]
        taken = {id(one) for one in tiers[: run.stop - stop]}
        stop = run.stop
        for row in rows_of(tiers, columns, across):
            new = [one for one in row if id(one) not in taken]
            apart = len(new) == len(row) and not any(one.figures - {0} for one in row)
            if apart and (
                0 in row[0].cells or len(row) > 1 or lines[stop].top - lines[stop - 1].bottom > row[0].height
            ):
                break
            taken |= set(map(id, new))
            stop += len(new)
    return range(start, stop)


def _is_list(lines: list[Strip], above: list[Strip]) -> bool:
    """Whether they are numbered lines or paragraphs, or a table of contents."""
    rows = [line.phrases for line in lines if len(line.phrases) > 1]
    numbered = sum(
        len(row) == 2 and (_is_label(row[0].text) or (row[0].text.isdecimal() and len(row[0].text) < 4))
        for row in rows
        if is_wordy(row[1].text)
    )
    if rows and numbered == len(rows):
        return True
    entries = [
        row
        for row in rows
        if _PAGE.fullmatch(row[-1].words[-1].text) and len(row[1:-1]) < 3
        if not any(is_figure(phrase.text) for phrase in row[1:-1]) and any(is_wordy(one.words[0].text) for one in row)
    ]
    pages = [int(text) for row in entries if (text := row[-1].words[-1].text).isdecimal()]
    if not entries or len(entries) < 0.8 * len(rows) or pages != sorted(pages):
        return False
    dotted = sum(any(phrase.text.endswith(("...", ". .", "…")) for phrase in row) for row in entries)
    titled = any(_CONTENTS.fullmatch(line.text) for line in above)
    marked = sum(is_marker(row[0].words[0].text) for row in entries)
    return titled or 2 * dotted > len(entries) or (len(entries) == len(rows) > 3 and 2 * marked > len(entries))


def _is_signed(lines: list[Strip], ruler: Ruler) -> bool:
    """Whether they are the blocks in which two parties sign, side by side."""
    if len(lines) > 20 or len(ruler.columns) not in (2, 4):
        return False
    half = len(ruler.columns) // 2
    sides = {ruler.reach(one)[0] // half for line in lines for one in line.phrases if _SIGNING.search(one.text)}
    return len(sides) == 2


def _side_by_side(lines: list[Strip], ruler: Ruler) -> Iterator[TextLine]:
    for side in (0, 1):
        for line in lines:
            own = [one for one in line.phrases if ruler.reach(one)[0] // (len(ruler.columns) // 2) == side]
            if own:
                yield TextLine((part := Strip(own)).text, part.words)

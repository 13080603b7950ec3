"""Joins what a page break parts: the halves of a sentence, and those of a table."""

import re
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from statistics import median

from gemlet.documents.readers.clauses import clause
from gemlet.documents.readers.lines import Line, moved
from gemlet.documents.readers.pdf.geometry import Area, Grid, Piece, TextLine, around, centre, split_cells, turned
from gemlet.documents.readers.pdf.layout import arrange
from gemlet.documents.readers.pdf.page import Page
from gemlet.documents.readers.tables import Table, table_lines
from gemlet.documents.retrieval.terms import UNSPACED

_SENTENCE_BYTES = 1150  # a line of up to this size is never cut between passages
_TOUCHING = re.compile(r"(?<=[^~\s])~~ ~~(?=[^~\s])")
_PAUSES = (";", ":", "；", "：")
_CLOSERS = "\"'”’)]」』）~"
_END = re.compile(
    rf"""[。！？][{re.escape(_CLOSERS)}]*
    | (?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\b(?:Art|Inc|Ltd|Mrs|Sec|Fig|e\.g|i\.e))
      [.!?][{re.escape(_CLOSERS)}]*(?=\ +[^\sa-z]|$)""",
    re.VERBOSE,
)
_ITEM = re.compile(
    r"[•●▪■◦‣☐☑☒]|[-–*] |[(（]?(?:\d{1,2}|[a-zA-Z]|[ivx]{1,4}|[一二三四五六七八九十]{1,3})(?:[.)] |[、）])"
)
_UNSPACED = re.compile(f"[{UNSPACED}，、（）“”](?<![\uac00-\ud7a3])")
_CONTINUED = re.compile(r"(?i)\bcont(?:inued|'d|\.)|续表|續表|[(（][续續続]")


@dataclass
class Entry:
    """A line of a page."""

    line: Line
    pieces: list[Piece]
    turn: int
    size: float  # the height of its text
    area: Area
    table: "Part | None" = None


@dataclass
class Part:
    """What one page has of a table."""

    columns: list[tuple[float, float]]
    head: list[list[str]]  # the rows of its header, which may be on an earlier page
    last: list[str]
    lead: str = ""


@dataclass
class Body:
    page: Page
    entries: list[Entry] = field(default_factory=list)

    def main(self) -> list[Entry]:
        """Without text in other directions, and without the small print at either end, such as footnotes."""
        entries = [entry for entry in self.entries if entry.turn == self.entries[0].turn]
        usual = median(entry.size for entry in entries) if entries else 0
        large = [at for at, entry in enumerate(entries) if entry.table or entry.size > 0.9 * usual]
        return entries[large[0] : large[-1] + 1] if large else []


def body_of(page: Page, before: Body | None) -> Body:
    """The page's lines. The end of a sentence that began `before` is moved there."""
    body = Body(page)
    ended = before.main() if before else []
    table = ended[-1].table if ended else None
    if not table and len(ended) > 1 and _CONTINUED.search(ended[-1].line.text):
        table = ended[-2].table
    for text in page.texts:
        above = ""
        for block in arrange(text.pieces, turned(page.rules, text.turn)):
            if table and isinstance(block, TextLine):
                block = _as_row(block, table) or block
            if isinstance(block, TextLine):
                body.entries.append(_entry(page, text.turn, Line(0, above := block.text), block.pieces))
                table = table if _CONTINUED.search(block.text) else None
            else:
                body.entries += _rows(page, text.turn, block, table, above)
                # Rows that `arrange` could not tell from text come one by one.
                table, above = body.entries[-1].table if table and len(block.pieces) == 1 else None, ""
    if before and ended and ended[-1].turn == (page.texts[0].turn if page.texts else None):
        _join_sentence(before, body)
    return body


def _entry(page: Page, turn: int, line: Line, pieces: list[Piece], table: Part | None = None) -> Entry:
    text, lead = (_TOUCHING.sub(" ", part) if "~~ " in part else part for part in (line.text, line.lead))
    if not pieces:
        return Entry(Line(0, text, lead, (), line.separator), pieces, turn, 0, Area(0, 0, 0, 0), table)
    area = around(pieces)
    size = sorted((pieces[0].height, pieces[len(pieces) // 2].height, pieces[-1].height))[1]
    line = Line(0, text, lead, (page.box(area, turn, 0, len(text)),), line.separator)
    return Entry(line, pieces, turn, size, area, table)


def _rows(page: Page, turn: int, grid: Grid, earlier: Part | None, above: str) -> list[Entry]:
    places = earlier and _places(grid.columns, earlier.columns)
    table, numbers = grid.table, range(len(grid.table.rows))
    if earlier and places and table.rows:
        rows = [_spread(row, places, len(earlier.columns)) for row in table.rows]
        repeats = bool(earlier.head) and _same(rows[0], earlier.head[0])
        if repeats or not _is_heading(rows, earlier):
            count = next(
                (at for at, pair in enumerate(zip(rows, earlier.head, strict=False)) if not _same(*pair)),
                len(earlier.head),
            )
            lines = table_lines(Table(earlier.head[:count] + rows[count:], 0), range(max(count, len(rows))))
            part = replace(earlier, last=rows[-1])
            return [
                _entry(page, turn, line._replace(lead=earlier.lead if at >= count else ""), pieces, part)
                for at, (line, pieces) in enumerate(zip(lines, grid.pieces, strict=False))
            ]
    own = list(table_lines(table, numbers, above))
    lead = own[-1].lead if own else ""
    head = [line.text.split("\t") for line in own[:8] if line.text and line.text in lead.split("\n")]
    part = Part(grid.columns, head, table.rows[-1] if own else [], lead)
    return [_entry(page, turn, line, pieces, part) for line, pieces in zip(own, grid.pieces, strict=True)]


def _same(row: list[str], header: list[str]) -> bool:
    """A heading over several columns may be given once or for each."""
    return [text for text, _ in groupby(filter(None, row))] == [text for text, _ in groupby(filter(None, header))]


def _is_heading(rows: list[list[str]], earlier: Part) -> bool:
    """Whether the first row starts another table: it has words or years where the rows around it have figures."""
    columns = zip(rows[0], earlier.last, rows[-1], strict=False)
    changes = [_kind(cell) != "figure" for cell, *others in columns if cell and set(map(_kind, others)) == {"figure"}]
    return len(rows) > 1 and bool(changes) and all(changes)


def _kind(cell: str) -> str:
    if re.fullmatch(r"(?:19|20)\d\d", cell):
        return "year"
    return "words" if sum(map(str.isalpha, cell)) > sum(map(str.isdecimal, cell)) else "figure"


def _places(columns: list[tuple[float, float]], earlier: list[tuple[float, float]]) -> list[int] | None:
    """The earlier column of each, if they line up. Without rules, a column that is empty on a page is not seen."""
    if not columns or len(columns) > len(earlier):
        return None
    # Facing pages have different margins.
    for shift in (0, earlier[0][0] - columns[0][0]):
        places = []
        for left, right in columns:
            overlaps = [min(right + shift, end) - max(left + shift, start) for start, end in earlier]
            if (most := max(overlaps)) <= 0 or sum(overlap > 0.5 * most for overlap in overlaps) > 1:
                break
            places.append(overlaps.index(most))
        if len(places) == len(columns) and all(one < other for one, other in pairwise(places)):
            return places
        if len(columns) < len(earlier):
            break
    return None


def _spread(row: list[str], places: list[int], width: int) -> list[str]:
    cells = dict(zip(places, row, strict=False))
    return [cells.get(column, "") for column in range(width)]


def _as_row(line: TextLine, table: Part) -> Grid | None:
    """A row or two that are left over for the next page are too few to show that they are a table."""
    cells = split_cells(sorted(line.pieces, key=lambda word: word.left))
    texts, columns = line.text.split("\t"), [(area.left, area.right) for area in map(around, cells)]
    if len(texts) == len(cells) > 1 and _places(columns, table.columns):
        return Grid(Table([texts], 0), [line.pieces], columns)
    return None


def _join_sentence(before: Body, body: Body) -> None:
    """Makes one line of the sentence, on the page where it starts."""
    ended, begun = before.main(), body.main()
    if not begun or not _runs_on(ended, begun):
        return
    head = [ended[-1]]
    for entry in reversed(ended[-16:-1]):
        if _END.search(head[0].line.text) or _ends(entry) or not _wraps(entry, head[0]):
            break
        head.insert(0, entry)
    tail: list[Line] = []
    rest = None
    for at, entry in enumerate(begun[:16]):
        if at and not _wraps(begun[at - 1], entry):
            break
        if (end := _END.search(entry.line.text)) and entry.line.text[end.end() :].strip():
            first, rest = _split(body.page, entry, end.end())
            tail.append(first)
            break
        tail.append(entry.line)
        if end:
            break
    else:
        if len(begun) > 16:
            return
    # With no end in sight, a line that starts with a capital is more likely a heading.
    if not (rest or _END.search(tail[-1].text) or tail[0].text[0].islower() or tail[-1].text.endswith(_PAUSES)):
        return
    whole = _joined([*(entry.line for entry in head), *tail])
    if len(whole.text.encode(errors="replace")) > _SENTENCE_BYTES:
        return
    head[-1].line, taken = whole, {id(entry) for entry in (*head[:-1], *begun[: len(tail) - bool(rest)])}
    if rest:
        begun[len(tail) - 1].line = rest
    for page in (before, body):
        page.entries = [entry for entry in page.entries if id(entry) not in taken]


def _ends(entry: Entry) -> bool:
    return any(found.end() == len(entry.line.text) for found in _END.finditer(entry.line.text))


def _is_prose(entry: Entry) -> bool:
    """A tab may follow the number of a clause."""
    return not entry.table and bool(entry.line.text) and "\t" not in entry.line.text[10:]


def _opens(entry: Entry) -> bool:
    return bool("\t" in entry.line.text or _ITEM.match(entry.line.text) or clause(entry.line.text))


def _wraps(above: Entry, below: Entry) -> bool:
    """Whether `below` may go on with the paragraph of `above`."""
    if not (_is_prose(above) and _is_prose(below)) or _opens(below) or abs(above.size - below.size) > 0.12 * above.size:
        return False
    if below.line.text[0].islower():
        return True
    return 0 < below.area.top - above.area.top < 2.3 * above.size and _is_full(above, below.area.right)


def _is_full(entry: Entry, edge: float) -> bool:
    width = entry.area.right - entry.area.left
    return width > 10 * entry.size and entry.area.right > edge - max(0.2 * width, 2 * entry.size)


def _runs_on(ended: list[Entry], begun: list[Entry]) -> bool:
    last, first = ended[-1], begun[0]
    text = last.line.text
    if not (_is_prose(last) and _is_prose(first)) or _ends(last) or _opens(first):
        return False
    if abs(last.size - first.size) > 0.12 * last.size:
        return False
    final = text.split()[-1]
    if first.line.text[0].islower():
        return text.count(" ") > 2 or (len(ended) > 1 and " " in text and _wraps(ended[-2], last))
    if text.endswith(_PAUSES):
        return False
    edge = max(
        entry.area.right for entry in ended[-4:] if abs(centre(entry.area) - centre(last.area)) < 200 or entry is last
    )
    return _is_full(last, edge) or (text.count(" ") > 3 and ((final.islower() and len(final) < 5) or final[-1] == ","))


def _split(page: Page, entry: Entry, at: int) -> tuple[Line, Line]:
    """Each part with its own box."""
    text, area = entry.line.text, entry.area
    first, rest = text[:at], text[at:].lstrip()
    if first.count("~~") % 2:
        first, rest = f"{first}~~", f"~~{rest}"
    left, edge = len(re.sub(r"[\s~]", "", first)), area.right
    for piece in sorted(entry.pieces, key=lambda piece: piece.left):
        length = len(re.sub(r"[\s~]", "", piece.text))
        if left <= length:
            edge = piece.left + (piece.right - piece.left) * left / max(length, 1)
            break
        left -= length
    parts = (first, area._replace(right=edge)), (rest, area._replace(left=edge))
    one, other = (Line(0, part, boxes=(page.box(place, entry.turn, 0, len(part)),)) for part, place in parts)
    return one, other


def _joined(lines: list[Line]) -> Line:
    text, boxes = "", []
    for line in lines:
        # Whether a hyphen parts one word or joins two is not known, so search reads it both ways at a line's end.
        if re.search(r"[a-z]-$", text):
            text += "\n"
        elif text and not (_UNSPACED.match(text[-1]) or _UNSPACED.match(line.text)):
            text += " "
        boxes += moved(line.boxes, 0, len(line.text), len(text))
        text += line.text
    return Line(0, text, boxes=tuple(boxes))

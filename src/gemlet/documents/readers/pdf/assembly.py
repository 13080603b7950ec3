"""From pages of words to passages. Only a few pages are held at a time."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from gemlet.documents.document import Passage
from gemlet.documents.readers.clauses import Clauses
from gemlet.documents.readers.lines import Line
from gemlet.documents.readers.passages import cut
from gemlet.documents.readers.pdf.flow import Body, body_of
from gemlet.documents.readers.pdf.page import Page
from gemlet.documents.readers.pdf.pieces import Piece
from gemlet.documents.readers.pdf.running_heads import Framed, framed


def passages_of(pages: Iterable[Page], notes: list[str]) -> list[Passage]:
    """Adds each of the pages' notes to `notes` once, with all the pages that it is about."""
    troubles: dict[str, list[int]] = defaultdict(list)
    writer = _Writer()
    waiting: tuple[Framed, Body] | None = None  # the next page may end its last sentence
    for current in framed(pages):
        for note in dict.fromkeys(current.page.notes):
            troubles[note].append(current.page.number)
        body = body_of(current.page, waiting[1] if waiting else None)
        if waiting:
            writer.add(*waiting)
        waiting = current, body
    if waiting:
        writer.add(*waiting)
    notes += [type(note)(note.format(_name_pages(numbers))) for note, numbers in troubles.items()]
    return writer.passages


class _Writer:
    def __init__(self) -> None:
        self.passages: list[Passage] = []
        self._clause = ""
        self._watermarks: set[frozenset[str]] = set()

    def add(self, frame: Framed, body: Body) -> None:
        page, (header, footer) = frame.page, frame.kept
        turn = page.texts[0].turn if page.texts else 0
        lines = [entry.line._replace(number=at) for at, entry in enumerate(body.entries) if entry.line.text]
        clauses = Clauses(((line.number, line.text) for line in lines if not line.separator), self._clause)
        self._clause = clauses.last

        def locate(first: int, last: int) -> str:
            return ", ".join(filter(None, (f"page {page.number}", clauses.between(first, last))))

        self._add_apart(page, header, turn, "header")
        self.passages += cut(lines, locate, page.number)
        self._add_apart(page, footer, turn, "footer")
        if (watermarks := frozenset(piece.text for piece in page.watermarks)) not in self._watermarks:
            self._watermarks.add(watermarks)
            self._add_apart(page, page.watermarks, 0, "watermark or slanted text")

    def _add_apart(self, page: Page, pieces: list[Piece], turn: int, name: str) -> None:
        if lines := [Line(0, piece.text, boxes=(page.box(piece, turn, 0, len(piece.text)),)) for piece in pieces]:
            self.passages += cut(lines, lambda first, last: f"page {page.number}, {name}", page.number)


def _name_pages(pages: list[int]) -> str:
    runs = [[page for _, page in run] for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0])]
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"page{'s' * (len(pages) > 1)} {named}"

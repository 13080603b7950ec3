"""HTML: the text that a browser would show, with each row of a table on one line. Nothing is fetched or run."""

from gemlet.documents.document import Passage
from gemlet.documents.readers.html.pictures import Pictures
from gemlet.documents.readers.html.renderer import render
from gemlet.documents.readers.passages import under_headings


def read(text: str, notes: list[str]) -> list[Passage]:
    pictures = Pictures()
    blocks = render(text, pictures, notes)
    notes += pictures.notes()
    return under_headings(blocks, "paragraph")

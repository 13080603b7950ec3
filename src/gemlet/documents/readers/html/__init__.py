"""HTML: the text that a browser would show, with each row of a table on one line. Nothing is fetched or run."""

from gemlet.documents.document import Passage
from gemlet.documents.readers.html.flow import Item
from gemlet.documents.readers.html.pictures import Pictures
from gemlet.documents.readers.html.renderer import render
from gemlet.documents.readers.passages import under_headings


def read(text: str, notes: list[str]) -> list[Passage]:
    return under_headings(items(text, notes), "paragraph")


def items(text: str, notes: list[str]) -> list[Item]:
    """The lines and tables of a page, for `under_headings`."""
    pictures = Pictures()
    found = render(text, pictures, notes)
    notes += pictures.notes()
    return found

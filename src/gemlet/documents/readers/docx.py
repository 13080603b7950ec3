"""DOCX: the text as it stands with tracked changes accepted, then its notes, comments, headers and footers."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

from gemlet.documents.document import Passage
from gemlet.documents.readers.numbering import Numbering, value
from gemlet.documents.readers.passages import cut, raised, row_text, under_headings

_MARKS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, settings (whose tab stops are not tabs), phonetic guides, and a second copy for older programs.
_UNSEEN = {"del", "moveFrom", "pPr", "rPr", "rt", "Fallback"}
_EXTRAS = ("footnotes", "endnotes", "comments", "header", "footer")


def main_part(package: ZipFile) -> str | None:
    return next((name for name in package.namelist() if re.fullmatch(r"word/document\d*\.xml", name)), None)


def read(package: ZipFile, main: str, notes: list[str]) -> list[Passage]:
    walker = _Walker(_part(package, "word/styles.xml"), Numbering(_part(package, "word/numbering.xml")))
    body = _part(package, main)
    passages = under_headings(walker.lines(body), "paragraph")
    if body.find(".//altChunk") is not None:
        notes.append("another file is inserted in it, and was not read; open it in a word processor and save it")
    for extra in _EXTRAS:
        names = sorted(name for name in package.namelist() if re.fullmatch(rf"word/{extra}\d*\.xml", name))
        texts = dict.fromkeys("\n".join(line for line, _ in walker.lines(_part(package, name))) for name in names)

        def locate(first: int, last: int, extra: str = extra) -> str:
            return extra

        passages += cut(enumerate(texts), locate)
    return passages


def _part(package: ZipFile, name: str) -> Element:
    """Without namespaces, which differ between the strict and the usual form of the format."""
    root = fromstring(package.read(name) if name in package.namelist() else b"<absent/>")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {key.rpartition("}")[2]: text for key, text in element.items()}
    return root


def _within(parent: Element, *tags: str) -> Iterator[Element]:
    """The outermost elements with these tags, through wrappers such as links, insertions and form fields."""
    for child in parent:
        if child.tag in tags:
            yield child
        elif child.tag not in _UNSEEN:
            yield from _within(child, *tags)


def _text(paragraph: Element, parts: list[Element]) -> str:
    high = {part for run in paragraph.iter("r") if value(run, "rPr/vertAlign") == "superscript" for part in run}
    texts = [""]
    for before, part in zip([None, *parts], parts, strict=False):
        text = part.text or "" if part.tag == "t" else _MARKS.get(part.tag, "")
        texts.append(raised(texts[-1], text) if part in high and before not in high else text)
    return "".join(texts)


class _Walker:
    def __init__(self, styles: Element, numbering: Numbering) -> None:
        self._styles = {style.get("styleId"): style for style in styles.findall("style")}
        self._numbering = numbering

    def lines(self, parent: Element) -> Iterator[tuple[str, str]]:
        """Each paragraph or table row that has text, with the heading that it is."""
        for element in _within(parent, "p", "tr"):
            if element.tag == "p":
                yield from self._paragraph(element)
                continue
            cells = []
            for cell in _within(element, "tc"):
                cells.append(" ".join(line for line, _ in self.lines(cell)))
                cells += [""] * min(int(value(cell, "tcPr/gridSpan") or 1) - 1, 63)
            if row := row_text(cells):
                yield row, ""

    def _paragraph(self, paragraph: Element) -> Iterator[tuple[str, str]]:
        parts = list(_within(paragraph, "t", "txbxContent", *_MARKS))
        text = _text(paragraph, parts).strip()
        settings = [paragraph]  # then its style, and those that the style builds on
        name = value(paragraph, "pPr/pStyle")
        while (style := self._styles.get(name)) is not None and style not in settings:
            settings.append(style)
            name = value(style, "basedOn")

        def setting(path: str) -> str:
            return next(filter(None, (value(holder, path) for holder in settings)), "")

        deleted = paragraph.find("pPr/rPr/del") is not None
        level = int(setting("pPr/numPr/ilvl") or 0)
        label = "" if deleted else self._numbering.next(setting("pPr/numPr/numId"), level)
        if text:
            text = f"{label} {text}".lstrip()
            named = setting("name").lower().startswith(("heading", "title"))
            yield text, text if named or setting("pPr/outlineLvl") not in ("", "9") else ""
        for part in parts:
            if part.tag == "txbxContent":
                yield from self.lines(part)

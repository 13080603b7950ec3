"""PPTX: each slide as a page, with its notes and comments, and then the text that its masters add."""

from xml.etree.ElementTree import Element

from gemlet.documents.document import Passage
from gemlet.documents.readers.office.archive import Package, linked
from gemlet.documents.readers.office.content import Omissions, passages_at, slide_passages, without_repeats
from gemlet.documents.readers.office.drawings import Drawings, paragraphs
from gemlet.documents.readers.tables import Block


def read(package: Package, main: str, notes: list[str]) -> list[Passage]:
    omissions, links = Omissions(), package.links(main)
    passages: list[Passage] = []
    layouts: dict[str, None] = {}  # those in use, in order
    for number, entry in enumerate(package.xml(main).findall("sldIdLst/sldId"), 1):
        omissions.place = f"slide {number}"
        part = links[entry.attrib["r:id"]].part
        if part not in package:
            omissions.add("missing slide")
        slide, drawings = package.xml(part), Drawings(package, part, omissions)
        shapes = sorted(slide.findall("cSld/spTree/*"), key=lambda shape: _role(shape) not in ("title", "ctrTitle"))
        shown = [shape for shape in [*shapes, *slide.findall("cSld/bg")] if _role(shape) != "sldNum"]
        body = [block for shape in shown for block in drawings.blocks(shape)]
        speaker_notes = [
            block
            for page in linked(drawings.links, "notesSlide")
            for shape in package.xml(page).findall("cSld/spTree/sp")
            if _role(shape) in ("", "body")
            for block in drawings.blocks(shape)
        ]
        comments = [block for other in linked(drawings.links, "comments") for block in _comments(package.xml(other))]
        passages += slide_passages(number, slide.get("show") in ("0", "false"), body, speaker_notes, comments)
        layouts |= dict.fromkeys(linked(drawings.links, "slideLayout"))
    masters = dict.fromkeys(master for layout in layouts for master in linked(package.links(layout), "slideMaster"))
    # Their placeholders hold only prompts, and their pictures are the design.
    master_text = [
        block
        for part in [*layouts, *masters]
        for shape in package.xml(part).iter("sp")
        if not _role(shape)
        for body in shape.findall("txBody")
        for block in paragraphs(body)
    ]
    notes += omissions.notes()
    return passages + passages_at("slide master", without_repeats(master_text))


def _role(shape: Element) -> str:
    """The kind of placeholder that a shape is, or ""."""
    placeholder = shape.find("nvSpPr/nvPr/ph")
    return "" if placeholder is None else placeholder.get("type", "body")


def _comments(comments: Element) -> list[Block]:
    older = [(text.text or "", "") for text in comments.findall("cm/text")]
    return [*older, *(block for body in comments.iter("txBody") for block in paragraphs(body))]

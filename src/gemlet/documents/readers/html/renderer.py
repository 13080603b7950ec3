"""Walks a page's tree, and writes down what each element shows."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from selectolax.lexbor import LexborNode

from gemlet.documents.readers import symbols
from gemlet.documents.readers.html.flow import Flow, RenderedCell, table_items
from gemlet.documents.readers.html.mathml import formula
from gemlet.documents.readers.html.pictures import Pictures
from gemlet.documents.readers.html.tree import Style, Styles, parse
from gemlet.documents.readers.lines import raised
from gemlet.documents.readers.office.numbering import spell
from gemlet.documents.readers.tables import Block

_HEADINGS = {f"h{level}" for level in range(1, 7)}
_UNSEEN = {"datalist", "ix:header", "noembed", "noframes", "noscript", "rp", "script", "style", "template"}
BLOCKS = _HEADINGS | {
    *("address", "article", "aside", "blockquote", "center", "dd", "details", "dialog", "div", "dl", "dt", "fieldset"),
    *("figcaption", "figure", "footer", "form", "header", "hgroup", "hr", "legend", "li", "main", "menu", "nav", "ol"),
    *("p", "pre", "section", "summary", "table", "title", "ul"),
}
_BLOCK_DISPLAYS = {"block", "flex", "flow-root", "grid", "list-item", "table", "table-row"}
_SPACED_DISPLAYS = {"inline-block", "inline-flex", "table-cell"}
_FRAMES = {"embed", "frame", "iframe", "object"}
_BOXES = {"checkbox": "☐☑", "radio": "○◉"}
_LIST_TYPES = {"a": "lower-alpha", "A": "upper-alpha", "i": "lower-roman", "I": "upper-roman"}
_NUMBERINGS = {  # by the names that Word gives them
    "decimal": "decimal",
    "decimal-leading-zero": "decimalZero",
    "lower-roman": "lowerRoman",
    "upper-roman": "upperRoman",
    **dict.fromkeys(("lower-alpha", "lower-latin"), "lowerLetter"),
    **dict.fromkeys(("upper-alpha", "upper-latin"), "upperLetter"),
    **dict.fromkeys(("cjk-ideographic", "simp-chinese-informal", "trad-chinese-informal"), "chineseCounting"),
    **dict.fromkeys(("none", "disc", "circle", "square"), ""),
}
_EMS = {"em": 1, "%": 1 / 100, "pt": 1 / 12, "px": 1 / 16}
_NOTHING = re.compile(r"0(?:\.0+)?[a-z%]*")
_UNDRAWN = dict.fromkeys(map(ord, "\xad\u200b\u2060\ufeff"))


class _Look(NamedTuple):
    """The properties that an element's children inherit."""

    struck: bool = False
    invisible: bool = False
    sizeless: bool = False
    preformatted: bool = False
    font: str = ""  # if it is one of symbols


class _Element(NamedTuple):
    node: LexborNode
    tag: str
    attributes: dict[str, str]
    style: Style
    look: _Look


# A step yields the steps that must finish before it goes on. They stand in for calls, which deep pages would overflow.
Step = Iterator["Step"]


def render(text: str, pictures: Pictures, notes: list[str], *, preformatted: bool = False) -> list[Block]:
    tree, flow = parse(text), Flow()
    renderer = _Renderer(Styles(tree, notes), pictures)
    page = tree.root and renderer.element(tree.root, _Look(preformatted=preformatted))
    steps = [renderer.show(page, flow)] if page else []
    while steps:
        if (inner := next(steps[-1], None)) is None:
            steps.pop()
        else:
            steps.append(inner)
    flow.end_line()
    return flow.items


class _Renderer:
    def __init__(self, styles: Styles, pictures: Pictures) -> None:
        self._styles, self._pictures = styles, pictures

    def element(self, node: LexborNode, look: _Look) -> _Element | None:
        """None if it takes no room on the page."""
        tag = node.tag or ""
        if not node.is_element_node or tag in _UNSEEN:
            return None
        attributes = {name: value or "" for name, value in node.attributes.items()}
        style = self._styles.of(node, tag, attributes)
        if tag in ("html", "body"):  # pages hide these only until a script has run
            return _Element(node, tag, attributes, {}, look)
        is_closed = attributes.get("hidden", "until-found") != "until-found" or (
            tag == "dialog" and "open" not in attributes
        )
        # KaTeX gives each formula twice: as MathML, and as characters that are moved into place.
        if style.get("display", "none" if is_closed else "") == "none" or attributes.get("class") == "katex-html":
            return None
        if style and _is_out_of_sight(style):
            return None
        if tag in ("s", "del", "strike") and not style.get("text-decoration", "").startswith("none"):
            look = look._replace(struck=True)
        elif tag in ("pre", "textarea"):
            look = look._replace(preformatted=True)
        elif tag == "font" and "face" in attributes:
            style.setdefault("font-family", attributes["face"])
        return _Element(node, tag, attributes, style, _styled(look, style) if style else look)

    def show(self, element: _Element, flow: Flow) -> Step:
        tag, display = element.tag, element.style.get("display")
        is_block = tag == "table" or (display in _BLOCK_DISPLAYS if display else tag in BLOCKS)
        is_spaced = display in _SPACED_DISPLAYS or tag in ("button", "input", "select", "textarea", "text")
        shift = _shift(element)
        if is_block or tag == "br":
            flow.end_line()
        elif is_spaced:
            flow.add(" ")
        if (text := self._replacement_text(element)) is not None:
            _add(flow, text, element.look)
        elif tag == "table":
            yield self._table(element, flow)
        elif display == "table" and (rows := self._styled_rows(element)):
            yield self._styled_table(rows, flow)
        elif tag == "ol":
            yield self._list(element, flow)
        elif tag == "rt" or (shift and not is_block and flow.last.strip()):
            yield self._shifted(element, flow, shift == "super")
        else:
            heading = tag in _HEADINGS
            flow.headings += heading
            yield self._contents(element, flow)
            if heading:
                flow.end_line()
            flow.headings -= heading
        if is_block:
            flow.end_line()
        elif is_spaced:
            flow.add(" ")

    def _contents(self, element: _Element, flow: Flow) -> Step:
        is_row = element.style.get("display") in ("flex", "inline-flex", "grid")  # of boxes that stand apart
        _add(flow, element.style.get("before", ""), element.look)
        for node in element.node.iter(include_text=True):
            if node.is_text_node:
                _add(flow, node.text_content or "", element.look)
            elif child := self.element(node, element.look):
                yield self.show(child, flow)
            if is_row:
                flow.add(" ")
        _add(flow, element.style.get("after", ""), element.look)

    def _children(self, parent: _Element) -> list[_Element]:
        return [child for node in parent.node.iter() if (child := self.element(node, parent.look))]

    def _replacement_text(self, element: _Element) -> str | None:
        """The text of an element that does not show what it holds. None for any other."""
        node, tag, attributes = element.node, element.tag, element.attributes
        if tag == "input":
            kind = attributes.get("type", "").lower()
            if kind in _BOXES:
                return _BOXES[kind]["checked" in attributes]
            return "" if kind in ("hidden", "password", "file", "image") else attributes.get("value", "")
        if tag == "select":
            return ", ".join(option.text().strip() for option in node.css("option[selected]") or node.css("option")[:1])
        if tag.rpartition(":")[2] == "math":
            return formula(node)
        if element.look.invisible:
            return "" if tag in _FRAMES else None
        if tag in _FRAMES:
            self._pictures.add_frame(attributes)
            return ""
        if tag == "img":
            self._pictures.add_picture(attributes)
            alt = attributes.get("alt", "").strip()
            return f"[picture: {alt}]" if any(map(str.isalnum, alt)) else alt  # or else it is an emoji or a tick
        if tag in ("svg", "canvas"):
            self._pictures.add_drawing(attributes)
            return " ".join(text.text(separator=" ") for text in node.css("text, foreignObject"))
        return None

    def _shifted(self, element: _Element, flow: Flow, is_raised: bool) -> Step:
        inner = Flow()
        yield self._contents(element._replace(look=element.look._replace(struck=False)), inner)
        is_spaced = inner.last == " "
        text, after = inner.text(), element.node.next
        if element.tag == "rt":
            text = f"({text})"
        elif is_raised and after and after.is_text_node and (after.text_content or "").startswith(("/", "⁄")):
            is_fraction = (after.text_content or "").strip() in "/⁄" and flow.last.isdecimal()
            text = f" {text}" if is_fraction else raised(flow.last, text)
        elif is_raised:
            text = text if flow.is_raised else raised(flow.last, text)
        elif flow.last.isdecimal() and text[:1].isdecimal():
            text = f"_{text}"
        flow.add(f"{text} " if is_spaced else text, struck=element.look.struck)
        flow.is_raised |= is_raised and bool(text) and not is_spaced
        flow.items += inner.tables()

    def _list(self, element: _Element, flow: Flow) -> Step:
        attributes, children = element.attributes, self._children(element)
        step = -1 if "reversed" in attributes else 1
        number = _integer(attributes.get("start"), 1 if step > 0 else sum(child.tag == "li" for child in children))
        numbering = _numbering(element, "decimal")
        by_node = {child.node.mem_id: child for child in children}
        for node in element.node.iter(include_text=True):
            child = by_node.get(node.mem_id)
            if node.is_text_node:
                _add(flow, node.text_content or "", element.look)
            elif child and child.tag == "li" and child.style.get("display", "list-item") == "list-item":
                flow.end_line()
                number, waiting = _integer(child.attributes.get("value"), number), flow.marker
                if own := _numbering(child, numbering):
                    flow.marker += f"{spell(number, own)}. "
                yield self.show(child, flow)
                flow.marker = flow.marker and waiting
                number += step
            elif child:
                yield self.show(child, flow)

    def _styled_rows(self, table: _Element) -> list[list[_Element]]:
        """The cells of each row, if the style sheet makes a table of other elements, and all its text is in them."""
        parents, rows = [table], []
        for child in self._children(table):
            if child.style.get("display", "").endswith("-group"):
                parents.append(child)
                rows += self._children(child)
            else:
                rows.append(child)
        cells = [self._children(row) for row in rows]
        loose = (node for one in parents + rows for node in one.node.iter(include_text=True) if node.is_text_node)
        is_table = (
            all(row.style.get("display") == "table-row" for row in rows)
            and all(cell.style.get("display") == "table-cell" for row in cells for cell in row)
            and not any((node.text_content or "").strip() for node in loose)
        )
        return cells if is_table else []

    def _styled_table(self, rows: list[list[_Element]], flow: Flow) -> Step:
        boxes = [[RenderedCell(Flow(), 1, 1, False) for _ in row] for row in rows]
        for cell, box in zip(chain(*rows), chain(*boxes), strict=True):
            yield self._contents(cell, box.flow)
            box.flow.end_line()
        flow.items += table_items(boxes, 0, "")

    def _table(self, table: _Element, flow: Flow) -> Step:
        caption, head_rows = Flow(), 0
        rows: list[list[RenderedCell]] = []
        for group in sorted(self._children(table), key=lambda group: {"thead": 0, "tfoot": 2}.get(group.tag, 1)):
            if group.tag == "caption":
                yield self._contents(group, caption)
                continue
            members = [row for row in self._children(group) if row.tag == "tr"]
            if group.tag == "thead" and not rows:
                head_rows = len(members)
            for index, row in enumerate(members):
                boxes, left = [], len(members) - index  # a cell spans no further than its group of rows
                for cell in self._children(row):
                    if cell.tag not in ("td", "th"):
                        continue
                    yield self._contents(cell, inner := Flow())
                    inner.end_line()
                    down = _integer(cell.attributes.get("rowspan"), 1) or left
                    across = _integer(cell.attributes.get("colspan"), 1)
                    boxes.append(RenderedCell(inner, max(min(down, left), 1), across, cell.tag == "th"))
                rows.append(boxes)
        flow.items += table_items(rows, head_rows, caption.text())


def _add(flow: Flow, text: str, look: _Look) -> None:
    if look.invisible or look.sizeless:
        flow.add(" " if text and look.invisible else "")  # it still takes its room
        return
    if not text.isascii():
        text = text.translate(_UNDRAWN)
    if look.font:
        text = symbols.as_drawn(" ".join(re.split(r"\s+", text)), look.font)
    flow.add(text, struck=look.struck, preformatted=look.preformatted)


def _styled(look: _Look, style: Style) -> _Look:
    if "line-through" in style.get("text-decoration", ""):
        look = look._replace(struck=True)
    if (visibility := style.get("visibility")) in ("hidden", "collapse", "visible"):
        look = look._replace(invisible=visibility != "visible")
    if size := style.get("font-size"):
        look = look._replace(sizeless=bool(_NOTHING.fullmatch(size)))
    if style.get("white-space") in ("pre", "pre-wrap", "pre-line"):
        look = look._replace(preformatted=True)
    if font := style.get("font-family", "").partition(",")[0]:
        look = look._replace(font=font if symbols.is_symbolic(font) else "")
    return look


def _is_out_of_sight(style: Style) -> bool:
    """Whether it is clipped or moved off the page, as text for screen readers is."""
    return style.get("position") == "absolute" and bool(
        re.fullmatch(r"rect\((?:[01](?:px)?[, ]*){4}\)", style.get("clip", ""))
        or style.get("clip-path") in ("inset(50%)", "inset(100%)")
        or re.fullmatch(r"-(?:\d{4,}px|\d{3,}r?em)", style.get("left", ""))
    )


def _shift(element: _Element) -> str:
    """Gives "super", "sub" or "". Word processors export these as smaller text that is moved by some length."""
    style = element.style
    align = style.get("vertical-align", "").partition(" ")[0]
    if align in ("super", "sub") or element.tag in ("sup", "sub"):
        return align if align in ("super", "sub") else {"sup": "super", "sub": "sub"}[element.tag]
    is_moved = style.get("position") == "relative" and "top" in style
    length = re.match(r"(-?\d*\.?\d+)(em|%|pt|px)", style["top"] if is_moved else align)
    if not length or "font-size" not in style:
        return ""
    up = float(length[1]) * _EMS[length[2]] * (-1 if is_moved else 1)
    return "super" if up > 0.15 else "sub" if up < -0.1 else ""


def _numbering(element: _Element, inherited: str) -> str:
    names = [*element.style.get("list-style", "").split(), _LIST_TYPES.get(element.attributes.get("type", ""))]
    return next((_NUMBERINGS[name] for name in names if name in _NUMBERINGS), inherited)


def _integer(value: str | None, default: int) -> int:
    found = re.match(r"\s*([-+]?\d{1,9})", value) if value else None
    return int(found[1]) if found else default

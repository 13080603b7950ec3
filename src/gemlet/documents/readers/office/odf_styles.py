"""The styles of an OpenDocument file: how text looks, and the numbers that lists and headings show."""

from typing import NamedTuple
from xml.etree.ElementTree import Element

from gemlet.documents.readers.office.numbering import LONGEST_LABEL, bullet, spell

_NUMERALS = {"": "none", "a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_NUMERALS |= {"一": "chineseCounting", "①": "decimalEnclosedCircle", "甲": "ideographTraditional", "0": "decimalZero"}
_OUTLINE = "\0"  # a name for the numbering of headings, which no list can have


class Look(NamedTuple):
    struck: bool = False
    hidden: bool = False
    height: int = 0
    font: str = ""
    is_title: bool = False


class Styles:
    def __init__(self, common: Element) -> None:
        self._written: dict[tuple[str, str], Element] = {}  # by family and name
        self._known: dict[tuple[str, str], dict[str, str]] = {}
        self._fonts: dict[str, str] = {}
        self._levels: dict[str, dict[int, Element]] = {}  # of each style of list
        self._counts: dict[str, dict[int, int]] = {}  # of the latest list in each style
        self._lists: dict[str, dict[int, int]] = {}  # the same by id, for lists that go on from another
        for group in common:
            self.add(group)

    def add(self, group: Element) -> None:
        self._known.clear()
        for style in list(group):
            name = style.get("name", "")
            if style.tag == "style":
                self._written[style.get("family", ""), name] = style
            elif style.tag == "font-face":
                self._fonts[name] = style.get("font-family", name)
            elif style.tag in ("list-style", "outline-style"):
                levels = {int(level.get("level", 1)): level for level in style}
                self._levels[_OUTLINE if style.tag == "outline-style" else name] = levels

    def look(self, family: str, name: str, outer: Look) -> Look:
        if not (own := self._settings(family, name)):
            return outer
        struck, hidden, height, font, is_title = outer
        if line := own.get("text-line-through-style") or own.get("text-line-through-type"):
            struck = line != "none"
        if position := own.get("text-position", "").partition(" ")[0].rstrip("%"):
            amount = {"super": 1, "sub": -1}.get(position) or float(position)
            height = (amount > 0) - (amount < 0)
        hidden = own["display"] == "none" if "display" in own else hidden
        font = self._fonts.get(own.get("font-name", ""), own.get("font-name") or own.get("font-family") or font)
        return Look(struck, hidden, height, font, is_title or "Title" in own)

    def is_hidden(self, name: str) -> bool:
        """Of a sheet or a slide."""
        sheet, slide = self._settings("table", name), self._settings("drawing-page", name)
        return sheet.get("display") == "false" or slide.get("visibility") == "hidden"

    def start_list(self, items: Element, style: str) -> None:
        if (earlier := self._lists.get(items.get("continue-list", ""))) is not None:
            self._counts[style] = earlier
        elif items.get("continue-numbering") != "true":
            self._counts[style] = {}
        self._lists[items.get("id", "\0")] = self._counts.setdefault(style, {})

    def outline(self, heading: Element) -> str:
        is_unnumbered = self._settings("paragraph", heading.get("style-name", "")).get("list-style-name") == ""
        if heading.tag != "h" or heading.get("is-list-header") == "true" or is_unnumbered:
            return ""
        start = heading.get("start-value") if heading.get("restart-numbering") == "true" else None
        return self.label(_OUTLINE, int(heading.get("outline-level", 1)), start)

    def label(self, style: str, level: int, start: str | None) -> str:
        """Of the next item of a list."""
        levels, counts = self._levels.get(style, {}), self._counts.setdefault(style, {})
        if (own := levels.get(level)) is None or level > 10:
            return ""
        counts[level] = (
            counts[level] + 1 if level in counts and not start else int(start or own.get("start-value", "1"))
        )
        for deeper in [other for other in counts if other > level]:
            del counts[deeper]
        if own.tag.endswith(("bullet", "image")):
            fonts = (self._fonts.get(part.get("font-name", ""), part.get("font-family", "")) for part in own)
            return bullet(own.get("bullet-char", ""), "".join(fonts))
        numbers = []
        for at in range(max(level - int(own.get("display-levels", 1)), 0) + 1, level + 1):
            shown = levels.get(at, own)
            count = counts.setdefault(at, int(shown.get("start-value", 1)))
            numbers.append(spell(count, _NUMERALS.get(shown.get("num-format", "")[:1], "decimal")))
        before, after = (own.get(side, "")[:LONGEST_LABEL] for side in ("num-prefix", "num-suffix"))
        return before + ".".join(filter(None, numbers)) + after

    def _settings(self, family: str, name: str) -> dict[str, str]:
        """With all that a style takes from those that it builds on."""
        if (family, name) not in self._known:
            self._known[family, name] = {}  # which also ends a circle of styles
            if (style := self._written.get((family, name))) is not None:
                settings = self._settings(family, style.get("parent-style-name", "")) | style.attrib
                settings |= {key: text for group in style for key, text in group.items()}
                self._known[family, name] = settings | ({name: ""} if name == "Title" else {})
        return self._known[family, name]

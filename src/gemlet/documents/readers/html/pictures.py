"""Tells the pictures and frames that may say something from icons and spacers, and names them."""

import re
from collections.abc import Iterator

from gemlet.documents.readers import Unread

_ICON_SIDE = 100  # pixels; a picture this small both ways holds a word at most
_LINE_HEIGHT = 12  # and one this thin is a rule or a spacer
_ICON_CHARACTERS = 2000  # of a picture written into the page
_DECORATION = re.compile(r"icon|logo|avatar|badge|spacer|pixel|emoji|button|bullet|tracking|shields\.io", re.IGNORECASE)


class Pictures:
    def __init__(self) -> None:
        self._unread: dict[str, dict[str, str]] = {"picture": {}, "embedded frame": {}}  # by source, their names

    def add_picture(self, attributes: dict[str, str]) -> None:
        source = attributes.get("data-src") or attributes.get("src", "")
        written = source.startswith("data:")
        sides = list(_sides(attributes))
        words = " ".join([source if not written else "", *(attributes.get(name, "") for name in ("class", "alt"))])
        if sides and (max(sides) <= _ICON_SIDE or min(sides) < _LINE_HEIGHT):
            return
        if not _DECORATION.search(words) and not (written and len(source) < _ICON_CHARACTERS and not sides):
            self._add("picture", source, attributes.get("alt", ""))

    def add_drawing(self, attributes: dict[str, str]) -> None:
        """Most drawings are icons that a sheet sizes, so only one that says that it is large counts."""
        if max(_sides(attributes), default=0) > _ICON_SIDE:
            self.add_picture(attributes)

    def add_frame(self, attributes: dict[str, str]) -> None:
        if min(_sides(attributes), default=_LINE_HEIGHT) >= _LINE_HEIGHT:
            self._add("embedded frame", attributes.get("src") or attributes.get("data", ""), "")

    def notes(self) -> Iterator[Unread]:
        for noun, unread in self._unread.items():
            if not unread:
                continue
            names = list(filter(None, unread.values()))[:3]
            listed = f" ({', '.join(names)}{', …' if len(unread) > len(names) else ''})" if names else ""
            counted = f"1 {noun} was" if len(unread) == 1 else f"{len(unread):,} {noun}s were"
            yield Unread(f"{counted} not read{listed}")

    def _add(self, noun: str, source: str, alt: str) -> None:
        name = alt if source.startswith("data:") else source.partition("?")[0].rstrip("/").rpartition("/")[2]
        unread = self._unread[noun]
        unread[source or str(len(unread))] = " ".join((name or alt).split())[:40]


def _sides(attributes: dict[str, str]) -> Iterator[float]:
    for name in ("width", "height"):
        styled = re.search(rf"(?<![\w-]){name}\s*:\s*([^;]*)", attributes.get("style", ""))
        size = styled[1] if styled else attributes.get(name, "")
        if found := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)(px|pt|r?em|ex|)", size.strip()):
            yield float(found[1]) * (16 if "e" in found[2] else 1)

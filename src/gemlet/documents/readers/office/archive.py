"""The ZIP container of Office, OpenDocument and EPUB files, and the XML in it."""

import io
import posixpath
import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from gemlet.documents.readers import MOST_EXPANDED, UnreadableError

_MOST_RATIO = 100  # real documents' XML packs about 10 to 50 times
_SMALL = 16 << 20
_MEDIA = re.compile(r"/media/|\.(?:png|jpe?g|gif|mp[34])$", re.IGNORECASE)  # parts that are never unpacked

TRUE = ("1", "true")  # the values of a Boolean attribute that is set
Events = Iterator[tuple[str, Element]]  # "start" and "end" of each element, as `iterparse` gives them


class Link(NamedTuple):
    kind: str
    part: str


class Package:
    """Refuses what would expand hugely. A part that is absent reads as an empty one."""

    def __init__(self, data: bytes) -> None:
        self._zip = ZipFile(io.BytesIO(data))
        parts = self._zip.infolist()
        # `zipfile` gives no more than the size that a part declares.
        size = sum(part.file_size for part in parts)
        media = sum(part.file_size for part in parts if _MEDIA.search(part.filename))
        if size - media > MOST_EXPANDED or size > max(_SMALL, _MOST_RATIO * len(data)):
            raise UnreadableError(f"expands to {size >> 20:,} MiB, which is over the limit for a file of its size")
        if any(part.flag_bits & 1 or part.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for part in parts):
            raise UnreadableError("is an encrypted or unusual ZIP archive, not a document")
        self._parts = {part.filename.replace("\\", "/").lower(): part for part in parts}
        self.names = list(self._parts)
        self._room = _SMALL + size - media  # a part counts each time that it is read

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._parts

    def read(self, name: str) -> bytes:
        return self._open(name).read()

    def events(self, name: str) -> Events:
        """What follows the start of the root. Names lose their namespaces, which differ between forms of a format."""
        events = self._events(name)
        next(events)
        return events

    def xml(self, name: str) -> Element:
        events = self._events(name)
        return whole(events, next(events)[1])

    def links(self, name: str) -> dict[str, Link]:
        """An Office part's relationships, by their ids."""
        folder, file = posixpath.split(name)
        return {
            link.get("Id", ""): Link(link.get("Type", "").rpartition("/")[2], resolve(name, link.get("Target", "")))
            for link in self.xml(posixpath.join(folder, "_rels", f"{file}.rels"))
            if link.get("TargetMode") != "External"
        }

    def _open(self, name: str) -> io.BufferedIOBase:
        if (part := self._parts.get(name.lower())) is None:
            return io.BytesIO(b"<absent/>")
        self._room -= part.file_size
        if self._room < 0:
            raise UnreadableError("uses its parts so often that it expands over the limit for a file of its size")
        return self._zip.open(part)  # type: ignore[return-value]

    def _events(self, name: str) -> Events:
        for event, element in iterparse(self._open(name), ("start", "end")):
            if event == "start":
                element.tag = _local(element.tag)
                if attributes := element.items():
                    element.attrib = {_local(key): text for key, text in attributes}
            yield event, element


def resolve(name: str, target: str) -> str:
    """The part that a link in the part `name` leads to."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(name), unquote(target))).lstrip("/")


def linked(links: dict[str, Link], kind: str) -> list[str]:
    return [link.part for link in links.values() if link.kind == kind]


def within(events: Events, tags: Container[str], unseen: Container[str] = ()) -> Iterator[Element]:
    """The outermost elements with these tags, up to the end of the element that `events` are in.

    Each is given at its start. The caller goes on to its end, by `whole` or `within`, and it is then emptied: so a
    long part is never in memory all at once.
    """
    depth = 0
    for event, element in events:
        if event == "end":
            if not depth:
                return
            depth -= 1
        elif element.tag in tags:
            yield element
            element.clear()
        elif element.tag in unseen:
            whole(events, element).clear()
        else:
            depth += 1


def whole(events: Events, element: Element) -> Element:
    """`element`, which has started, with all its content."""
    for _, other in events:
        if other is element:
            break
    return element


def events_in(parent: Element) -> Events:
    """The events of a tree that is in memory already."""
    for element in parent:
        yield "start", element
        yield from events_in(element)
        yield "end", element


def at_path(element: Element | None, path: str) -> Element | None:
    """Step by step, since `find` is many times slower on a path than on a tag."""
    for tag in path.split("/"):
        if element is None:
            break
        element = element.find(tag)
    return element


def value(element: Element | None, path: str) -> str:
    found = at_path(element, path)
    return "" if found is None else found.get("val", "")


def is_on(element: Element | None) -> bool:
    """A switch of Office's, which is on if it is there and does not say otherwise."""
    return element is not None and element.get("val") not in ("0", "false", "off")


@lru_cache(maxsize=4096)
def _local(name: str) -> str:
    space, _, local = name.rpartition("}")
    # A slide has both an `id` and a relationship's.
    return f"r:{local}" if space.endswith("/relationships") and "/package/" not in space else local

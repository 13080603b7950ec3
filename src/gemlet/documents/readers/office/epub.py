"""EPUB: each of its web pages, in the order of reading."""

import re
from dataclasses import replace

from gemlet.documents.document import Passage
from gemlet.documents.readers import UnreadableError, html
from gemlet.documents.readers.office.archive import Package, resolve
from gemlet.documents.readers.office.content import Omissions
from gemlet.plaintext import decode

# To an HTML parser, <title/> or <s/> opens an element that never ends.
_SELF_CLOSED = re.compile(r"<(?!br\b)([a-zA-Z][\w:-]*+)([^<>]*+)(?<=/)>")
_STYLE_SHEET = re.compile(r"""<link\b[^<>]{0,400}?href=["']([^"'<>]{1,400}\.css)["'][^<>]{0,400}>""")


def read(package: Package, notes: list[str]) -> list[Passage]:
    main = resolve("", next(package.xml("META-INF/container.xml").iter("rootfile")).attrib["full-path"])
    book, omissions = package.xml(main), Omissions()
    items = {item.get("id"): item for item in book.findall("manifest/item")}
    # Fonts are often scrambled in a book that is not protected.
    locked = {
        resolve("", part.get("URI", "")) for part in package.xml("META-INF/encryption.xml").iter("CipherReference")
    }
    passages = []
    for number, entry in enumerate(book.findall("spine/itemref"), 1):
        omissions.place = f"section {number}"
        item = items.get(entry.get("idref"))
        part = "" if item is None else resolve(main, item.get("href", ""))
        if part in locked:
            raise UnreadableError("is protected against copying, and cannot be read")
        if part not in package or (text := decode(package.read(part), notes)) is None:
            omissions.add("section")
            continue

        def inlined(link: re.Match[str], part: str = part) -> str:
            return f"<style>{package.read(resolve(part, link[1])).decode(errors='replace')}</style>"

        text = _SELF_CLOSED.sub(lambda tag: f"<{tag[1]}{tag[2][:-1]}></{tag[1]}>", _STYLE_SHEET.sub(inlined, text))
        passages += [replace(one, location=f"section {number}, {one.location}") for one in html.read(text, notes)]
    notes += omissions.notes()
    return passages

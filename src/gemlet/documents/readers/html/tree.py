"""Text to a tree, by Lexbor's HTML5 parser."""

import re
from collections import Counter

from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser

from gemlet.documents.readers import UnreadableError

MOST_DEPTH = 5000  # HTML5 looks through all the open elements at each tag, so the cost would grow with its square
VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr"}
_CLOSE_THEMSELVES = {"a", "dd", "dt", "li", "option", "p", "rp", "rt", "td", "th", "tr"}
_TAG = re.compile(r"<(/?)([a-zA-Z][\w:-]*+)[^<>]*+>")
_EMPTY = re.compile(r"<([a-zA-Z][\w:-]*+)[^<>]*+(?<=/)>")


def parse(text: str) -> LexborHTMLParser:
    if re.search(r"<\?xml|<html[^<>]*xmlns", text[:2048]):
        # To HTML5, XHTML's <title/> or <script/> is never closed, and swallows the page.
        text = _EMPTY.sub(lambda tag: tag[0] if tag[1].lower() in VOID else f"{tag[0][:-2]}></{tag[1]}>", text)
    if text.count("<") > MOST_DEPTH:
        _check_depth(text)
    return LexborHTMLParser(text, options=LexborDocumentOptions.WO_EVENTS, scripting=True)


def _check_depth(text: str) -> None:
    """An estimate, which is generous to pages that leave their tags open."""
    opened: list[str] = []
    counts: Counter[str] = Counter()
    for tag in _TAG.finditer(text):
        name = tag[2].lower()
        repeats = name in _CLOSE_THEMSELVES and opened[-1:] == [name]
        next_row = name == "tr" and counts["tr"] >= counts["table"]
        if counts[name] and (tag[1] or repeats or next_row):
            last = ""
            while last != name:
                last = opened.pop()
                counts[last] -= 1
        if not tag[1] and name not in VOID and name != "font" and not tag[0].endswith("/>"):
            opened.append(name)
            counts[name] += 1
            if len(opened) - counts["p"] - counts["li"] - counts["a"] > MOST_DEPTH:
                raise UnreadableError(f"has HTML elements nested more than {MOST_DEPTH:,} deep")

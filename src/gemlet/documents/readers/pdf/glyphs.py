"""What a glyph of a symbol font looks like. PDFium gives its character if the file names it, and otherwise its code."""

import re
from functools import lru_cache, partial

from gemlet.documents.readers.symbols import as_drawn

_FAMILY = re.compile(r"(?i)wingdings ?[23]?|webdings|zapfdingbats|symbol(?=mt|\W|$)")
_NAMED_IN_SYMBOL = "×÷µ¬®©·"  # it has these, at other codes
# Printer drivers rename fonts, and LibreOffice replaces them. Then only the code is left, with what stands around it.
_USUAL = {
    "Symbol": re.compile(r"[\uf02d\uf0b0\uf0b1\uf0b3\uf0b4\uf0b7]|\uf06d(?=[A-Za-z]{1,3}\b)|\uf0a3(?= ?[-−]?\d)"),
    "Wingdings": re.compile(r"[\uf0a7\uf0a8\uf0d8\uf0fb-\uf0fe]"),
    "Wingdings 2": re.compile(r"[\uf052\uf0a3]"),
}


@lru_cache(maxsize=256)
def family(font: str) -> str:
    """It is "" for an ordinary font."""
    return found[0].lower() if (found := _FAMILY.match(font)) else ""


def shown(font: str, letter: str) -> str:
    name = family(font)
    if name == "symbol" and letter in _NAMED_IN_SYMBOL:
        return letter
    # With no encoding in the file, PDFium reads code A8, the empty box, by the standard one.
    return as_drawn("\xa8" if name == "wingdings" and letter == "¤" else letter, name) if name else letter


def with_usual_signs(text: str) -> str:
    if text.isascii():
        return text
    for font, codes in _USUAL.items():
        text = codes.sub(partial(_drawn, font), text)
    return as_drawn(text, "")


def _drawn(font: str, found: re.Match[str]) -> str:
    return as_drawn(found[0], font)

"""What a glyph of a symbol font looks like. PDFium gives its character if the file names it, and otherwise its code."""

import re
from functools import lru_cache

from gemlet.documents.readers.symbols import as_drawn

_FAMILY = re.compile(r"(?i)wingdings ?[23]?|webdings|zapfdingbats|symbol(?=mt|\W|$)")
_NAMED_IN_SYMBOL = "×÷µ¬®©·"  # it has these, at other codes
# Printer drivers rename fonts, and LibreOffice replaces them. These codes are in common use in only one of the two.
_USUAL = {
    chr(0xF000 + code): as_drawn(chr(code), font)
    for font, codes in (("Symbol", b"\x2d\xa3\xb0\xb1\xb3\xb4\xb7"), ("Wingdings", b"\xa7\xa8\xd8\xfb\xfc\xfd\xfe"))
    for code in codes
}
_MOVED = re.compile(f"[{''.join(_USUAL)}]")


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
    return _MOVED.sub(lambda found: _USUAL[found[0]], text)

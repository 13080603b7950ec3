"""The texts that are embedded for a passage: its sentences, and its tables' rows with their headings.

Stored vectors are made from these, so a change here needs a new `VERSION`.
"""

import re
from collections.abc import Iterator
from itertools import zip_longest

from gemlet.documents.document import Passage
from gemlet.documents.sentences import ROW, bounds, cells, headings_of

VERSION = 1
_HEADING_CHARACTERS = 80  # of a column's heading or a caption, so that they do not drown the row

_WRAP = re.compile(r"(?<=[\u3000-\u9fff\uff00-\uffef])\n(?=[\u3000-\u9fff\uff00-\uffef])")
_SURROGATE = re.compile("[\ud800-\udfff]")


def statements(passage: Passage) -> list[str]:
    """A header that the passage only repeats has no text of its own, and nor has what lacks letters and digits."""
    return [tidy(text) for text in _statements(passage) if any(map(str.isalnum, text))]


def _statements(passage: Passage) -> Iterator[str]:
    text, caption = passage.text[passage.repeated :], ""
    header: list[list[str]] = []
    for line in passage.text[: passage.repeated].split("\n"):
        if ROW.match(line):
            header.append(cells(line))
        else:
            caption += f"{line} "
    rows, last = {row.start() + len(row[0]) - len(row[0].lstrip(" ")) for row in ROW.finditer(text)}, 0
    for start, end in bounds(text):
        if start not in rows or "\n\n" in text[last:start]:  # the table has ended
            header, caption = [], ""
        if start not in rows:
            yield text[start:end]
        elif header:
            yield _labelled(cells(text[start:end]), header, caption.strip())
        else:
            header = [cells(text[start:end])]
            yield _labelled(header[0], [], "")
        last = end


def _labelled(row: list[str], header: list[list[str]], caption: str) -> str:
    """As in "Fees. Item: Parking; Price: 40"."""
    pairs = zip_longest(headings_of(header), row, fillvalue="")
    text = "; ".join(f"{heading[:_HEADING_CHARACTERS]}: {cell}" if heading else cell for heading, cell in pairs if cell)
    return f"{caption[:_HEADING_CHARACTERS]}. {text}" if caption and text else text


def tidy(text: str) -> str:
    return " ".join(_SURROGATE.sub("\ufffd", _WRAP.sub("", text)).split())

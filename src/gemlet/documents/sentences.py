"""Where sentences, and the rows of tables, start and end."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from gemlet.documents.readers.lines import STRUCK

# A line with cells. One whose only tab indents it, or follows a clause's number, is prose.
ROW = re.compile(r"^(?!\t[^\t\n]*$|[^\s]{1,8}[.)]\t[^\t\n]*$)[^\t\n]*\t.*|^\|.*", re.MULTILINE)
_BAR = re.compile(r"(?<!\\)\|")

_SENTENCE_END = re.compile(
    r"""[。！？]+[”’」』）]*
    | (?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bArt)(?<!\bInc)(?<!\bLtd)(?<!\bMrs)
      [.!?]["”’)]*(?=\s+[^\sa-z\d])
    # A line that a page's width has wrapped goes on; a heading or a table's row does not.
    | \n(?!(?:[a-z]|(?<=[\u4e00-\u9fff，、]\n)[\u4e00-\u9fff])[^\t\n]*$)""",
    re.VERBOSE | re.MULTILINE,
)


def cells(row: str) -> list[str]:
    """Of a line that matches `ROW`. Those of a Markdown table's rule are empty."""
    parts = row.split("\t") if "\t" in row else _BAR.split(row.strip().removeprefix("|").removesuffix("|"))
    return [cell.strip() if cell.strip(" :-") else "" for cell in parts]


def headings_of(header: Iterable[list[str]]) -> list[str]:
    """One for each column, from the cells of all the header's rows."""
    return [" ".join(dict.fromkeys(filter(None, column))) for column in zip_longest(*header, fillvalue="")]


def bounds(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each sentence or row, without the white space around it but with a row's empty cells."""
    ends = {found.end() for found in _SENTENCE_END.finditer(text)}
    for found in STRUCK.finditer(text):
        ends.difference_update(range(found.start() + 1, found.end()))
        if found[0][-3] in ".!?。！？":
            ends.add(found.end())
    for row in ROW.finditer(text):
        ends.difference_update(range(row.start(), row.end() + 1))
        ends.update((row.start(), min(row.end() + 1, len(text))))
    start = 0
    for end in sorted({*ends, len(text)} - {0}):
        if end < len(text) and text[end - 1] == "." and not any(map(str.isalpha, text[start:end])):
            continue  # a clause's number
        if sentence := text[start:end].strip():
            first = text.index(sentence, start)
            last = first + len(sentence)
            while first > start and text[first - 1] == "\t":
                first -= 1
            while last < end and text[last] == "\t":
                last += 1
            yield first, last
        start = end

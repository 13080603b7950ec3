"""Writes in plain text what a page shows by the look of its characters."""

import re
from collections.abc import Iterable
from itertools import groupby

STRUCK = re.compile(r"(?<!~)~~[^~\s](?:[^~\n]++|~(?!~))*+~~")


def struck(text: str) -> str:
    """`~~text~~`, with white space outside the marks. Each line and each cell of a row has its own."""
    parts = re.split(r"([\n\t])", text.replace("~~", ""))
    return "".join(part.replace(core, f"~~{core}~~", 1) if (core := part.strip()) else part for part in parts)


def joined_runs(runs: Iterable[tuple[str, bool]]) -> str:
    """Takes each run of text with whether it is struck. Struck runs that touch make one mark."""
    parts = []
    for is_struck, group in groupby((run for run in runs if run[0]), lambda run: run[1]):
        text = "".join(text for text, _ in group)
        parts.append(struck(text) if is_struck else text)
    return "".join(parts)


def raised(before: str, text: str) -> str:
    """A superscript's `text`, marked if it is a power or could change a figure `before` it: 10^-3, m^2, 2^n."""
    if not before[-1:].strip():
        return text
    # The letters are those of exponents. Others are more often the end of an ordinal or a title: 2d, 3e, No, Mr.
    if re.match(r"[-−–+]?\d", text) or re.fullmatch(r"[-−]?[ijkmnptxyz](?:[-−+]\d)?", text):
        return f"^({text})" if re.fullmatch(r"\w+[-−+/]\w+", text) else f"^{text}"
    return text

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
    """A superscript's `text`, marked if it would otherwise change the number `before` it, or subtract from it."""
    if before[-1:].isdecimal() and re.match(r"[-−–+]?\d", text):
        return f"^{text}"
    return text

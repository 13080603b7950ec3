"""Gathers the runs of text in a page or a cell into lines."""

import re

from gemlet.documents.readers.marks import joined_runs
from gemlet.documents.readers.tables import Table

Item = tuple[str, str] | Table  # a line with the heading that it is, or a table
_SPACES = re.compile(r"\s+")


class Flow:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.marker = ""  # a list's number, which waits for its item's first text
        self.headings = 0  # that are open
        self.is_raised = False  # the last run, so that a superscript in several pieces is marked once
        self._runs: list[tuple[str, bool]] = []
        self._preformatted = False

    @property
    def last(self) -> str:
        """The character that the next would follow."""
        return self._runs[-1][0][-1] if self._runs else ""

    def add(self, text: str, *, struck: bool = False, preformatted: bool = False) -> None:
        if not preformatted:
            text = _SPACES.sub(" ", text)
            text = text.lstrip() if self.last in " \n" else text
        if text:
            self._preformatted |= preformatted
            self.is_raised = False
            self._runs.append((text, struck))

    def end_line(self) -> None:
        if not self._runs:
            return
        text = joined_runs(self._runs).rstrip()
        if text := text.lstrip("\n") if self._preformatted else text.lstrip():
            text, self.marker = self.marker + text, ""
            self.items.append((text, text if self.headings else ""))
        self._runs, self._preformatted = [], False

    def text(self) -> str:
        """All its lines as one, without its tables."""
        self.end_line()
        return " ".join(item[0] for item in self.items if not isinstance(item, Table))

    def tables(self) -> tuple[Table, ...]:
        return tuple(item for item in self.items if isinstance(item, Table))

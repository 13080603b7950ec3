"""The manual's pages, and the fenced blocks in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"^(?: *<!-- not run: ([^\n]+?) -->\n+)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    place: str  # page and line
    language: str
    text: str
    excuse: str | None  # why it is not run

    def transcript(self) -> list[tuple[str, list[str]]]:
        """Each shell script in it, with the lines that it is shown to print."""
        if self.language != "console":
            return [(self.text, [])] if self.language == "sh" else []
        turns = re.findall(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", self.text, re.MULTILINE)
        assert turns, f"{self.place}: a console block has commands after `$ `"
        return [(command, shown.splitlines()) for command, shown in turns]


def name(page: Path) -> str:
    return page.relative_to(ROOT).as_posix()


def blocks(page: Path) -> list[Block]:
    text, found = page.read_text(encoding="utf-8"), []
    for match in _BLOCK.finditer(text):
        excuse, indent, language, body = match.groups()
        line = text.count("\n", 0, match.start(3)) + 1
        found.append(Block(f"{name(page)}:{line}", language, re.sub(f"(?m)^{indent}", "", body), excuse))
    return found


def prose(page: Path) -> str:
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))

"""A terminal in memory: what a person would see after some output. It refuses sequences that gemlet has no use for."""

import io
import re

from prompt_toolkit.utils import get_cwidth

_TOKEN = re.compile(r"\x1b\[([\d;]*)([mAJK])|(.)", re.DOTALL)


class Screen(io.StringIO):
    encoding = "utf-8"

    def __init__(self, columns: int = 41, height: int = 24) -> None:
        super().__init__()
        self.size = columns, height

    def isatty(self) -> bool:
        return True

    def fileno(self):
        """The `on_screens` fixture takes this for the size."""
        return self.size

    def rows(self) -> list[list[tuple[str, frozenset[str]]]]:
        rows, y, at_start, style, top = [[]], 0, False, frozenset(), 0
        for numbers, action, character in _TOKEN.findall(self.getvalue()):
            if action == "m":
                style = frozenset(numbers.split(";")) - {"0"}
            elif action == "A":
                y -= int(numbers)
                assert y >= top, "that row has left the screen"
            elif action:
                assert at_start and (action == "J" or y == len(rows) - 1)
                rows[y:], at_start = [[]], False
            elif character == "\r":
                at_start = True
            elif character == "\n":
                rows.append([])
                y += 1
                top = max(top, y + 1 - self.size[1])
            else:
                assert not at_start and not re.match(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", character)
                rows[y].append((character, style))
        assert not style, "a style was left on"
        return rows

    def lines(self) -> list[str]:
        return ["".join(character for character, _ in row) for row in self.rows()]

    def in_style(self, number: int) -> str:
        return "".join(character for row in self.rows() for character, style in row if str(number) in style)

    def widest(self) -> int:
        return max(map(get_cwidth, self.lines()))

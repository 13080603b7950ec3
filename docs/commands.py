"""`python docs/commands.py` writes reference/commands.md from the command line's own help."""

import inspect
import re
from collections import Counter
from pathlib import Path

from gemlet.cli import COMMANDS, command_group

PAGE = Path(__file__).parent / "reference" / "commands.md"
_SHARED_BY = 3  # commands, from which on an option is described only once
_OPENING = """\
<!-- Written by `python docs/commands.py` from the commands' help. Edit that, not this page. -->

# Command reference

`gemlet COMMAND --help` prints the same. Other pages give the [environment variables and exit statuses](environment.md),
and further [limits](limits.md)."""

Row = tuple[str, str]  # an argument or an option, and its help


def reference() -> str:
    commands = dict(found for name in COMMANDS for found in _commands(name, command_group(name).commands[name]))
    rows = {name: _rows(command) for name, command in commands.items()}
    counts = Counter(row for own in rows.values() for row in own if row[0].startswith("-"))
    # Where one flag has several meanings, only the commonest is shared.
    commonest = {_flag(row): row for row, count in reversed(counts.most_common()) if count >= _SHARED_BY}
    shared = [row for row in counts if row in commonest.values()]
    summaries = "".join(f"\n| [`gemlet {name}`](#gemlet-{name}) | {summary} |" for name, summary in COMMANDS.items())
    parts = [_OPENING, f"| Command | What it does |\n|---|---|{summaries}"]
    for name, command in commands.items():
        usage = " ".join(command.collect_usage_pieces(command.context_class(command))).replace("{", "").replace("}", "")
        parts += [f"## gemlet {name}", f"```text\ngemlet {name} {usage}\n```", *_description(command.help or "")]
        if own := [row for row in rows[name] if row not in shared]:
            parts.append(_table(own))
        if flags := [_flag(row) for row in rows[name] if row in shared]:
            parts.append(f"[Shared options](#shared-options): {', '.join(f'`{flag}`' for flag in flags)}.")
    return "\n\n".join([*parts, "## Shared options", _table(shared)]) + "\n"


def _commands(name: str, command) -> list:
    inner = getattr(command, "commands", {})
    return [(name, command), *(found for word, one in inner.items() for found in _commands(f"{name} {word}", one))]


def _rows(command) -> list[Row]:
    context = command.context_class(command)
    return [record for parameter in command.params if (record := parameter.get_help_record(context))]


def _flag(row: Row) -> str:
    return re.search(r"--[\w-]+", row[0])[0]


def _description(text: str) -> list[str]:
    """A paragraph that begins with `\\b` keeps its lines."""
    return [
        f"```text\n{inspect.cleandoc(paragraph[1:])}\n```" if paragraph[0] == "\b" else _prose(paragraph)
        for paragraph in inspect.cleandoc(text).split("\n\n")
        if paragraph
    ]


def _table(rows: list[Row]) -> str:
    lines = ["| Argument or option | Meaning | Default | Range |", "|---|---|---|---|"]
    for name, text in rows:
        notes = [note for brackets in re.findall(r"(?:^|  )\[(.*?)\]", text) for note in brackets.split("; ")]
        default = next((note.removeprefix("default: ") for note in notes if note.startswith("default: ")), "")
        bounds = next((f"`{note}`" for note in notes if re.search(r"x[<>]|=x|<x", note)), "")
        meaning = re.sub(r"(?:^|  )\[.*?\]", "", text)
        if "required" in notes:
            meaning += " Required."
        cells = (f"`{name}`", _prose(meaning), _prose(default), bounds)
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def _prose(text: str) -> str:
    return re.sub(r"(?<![`\w-])--[a-z][a-z-]*", r"`\g<0>`", " ".join(text.split()))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")

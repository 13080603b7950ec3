"""`--config`: a command's options from a TOML file. Flags on the command line win over it."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Annotated

import typer

from gemlet.datasets.records import read_text
from gemlet.errors import GemletError
from gemlet.formats.files import one_line, quoted


def _apply(context: typer.Context, path: Path | None) -> None:
    """The file's values become the defaults, as text, so that they are checked exactly as flags are."""
    if path is None:
        return
    try:
        given = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise GemletError(f"{path} is not valid TOML: {one_line(error)}.") from None
    known = {max(one.opts, key=len).lstrip("-"): one for one in context.command.params if one.name != "config"}
    context.default_map = {}
    for key, value in given.items():
        if (parameter := known.get(key.replace("_", "-"))) is None:
            close = difflib.get_close_matches(key, known, 1)
            advice = f"did you mean {close[0]}?" if close else "keys are named as the flags are."
            raise GemletError(f"{path} sets {quoted(key)}, which is not an option; {advice}")
        if isinstance(value, dict) and key == "rank":
            value = ",".join(f"{kind}={rank}" for kind, rank in value.items())
        values = value if isinstance(value, list) and parameter.nargs != 1 else [value]
        if not all(isinstance(one, str | int | float) for one in values):
            raise GemletError(f"{path} must give {key} one plain value.")
        # No shell has seen these paths. Unlike Path's, this function does not raise for an unknown user.
        texts = [os.path.expanduser(str(x)) if parameter.type.name == "path" else str(x) for x in values]  # noqa: PTH111
        context.default_map[str(parameter.name)] = texts[0] if parameter.nargs == 1 else texts


ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Options as TOML; flags win.", callback=_apply, is_eager=True),
]

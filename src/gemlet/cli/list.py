"""`gemlet list`: the models on disk."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal

from gemlet import hub
from gemlet.cli.options import JsonOption
from gemlet.cli.terminal import notice, printable


def command(
    everything: Annotated[bool, typer.Option("--all", help="Also show those that cannot run, and why.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the models on disk: gemlet's downloads, huggingface_hub's and Ollama's. This needs no network."""
    models = hub.local_models(runnable_only=not everything)
    if as_json:
        print(json.dumps([asdict(model) | {"modified": model.modified.isoformat()} for model in models], default=str))
        return
    if not models:
        notice("There is no model on disk; `gemlet models` lists some that `gemlet pull` can download.")
        return
    default = hub.find_model(hub.default_model())
    rows = []
    for model in models:
        use = "chat (default)" if default and model == default.local and model.role else model.role or model.problem
        rows.append((model.name, decimal(model.size), f"{model.modified.astimezone():%Y-%m-%d}", model.owner, use))
    print_table(("NAME", "SIZE", "MODIFIED", "OWNER", "USE"), rows)


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Never wrapped or cut, so that names and paths can be copied."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    for row in (titles, *rows):
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))

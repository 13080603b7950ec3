"""`gemlet models`: the aliases, and what has been downloaded."""

import json
from collections.abc import Sequence

from rich.filesize import decimal

from gemlet import hub
from gemlet.cli.options import JsonOption
from gemlet.cli.terminal import printable


def command(as_json: JsonOption = False) -> None:
    """List the aliases and the models on disk. This needs no network."""
    stored = hub.stored_models()
    defaults = {model.repository.lower(): model for model in stored if model.default}
    aliases = [(alias, repository, defaults.get(repository.lower())) for alias, repository in hub.ALIASES.items()]
    if as_json:
        report = {
            "default": hub.DEFAULT_MODEL,
            "aliases": [
                {"name": alias, "repository": repository, "path": model and str(model.path)}
                for alias, repository, model in aliases
            ],
            "stored": [
                {"name": m.name, "path": str(m.path), "bytes": m.size, "projector": m.projector and str(m.projector)}
                for m in stored
            ],
        }
        print(json.dumps(report))
        return
    _print_table(
        ("ALIAS", "REPOSITORY", "ON DISK"),
        [
            (
                f"{alias} (default)" if alias == hub.DEFAULT_MODEL else alias,
                repository,
                decimal(model.size) if model else "-",
            )
            for alias, repository, model in aliases
        ],
    )
    print()
    if stored:
        _print_table(("DOWNLOADED", "SIZE", "PATH"), [(m.name, decimal(m.size), str(m.path)) for m in stored])
    else:
        print("No model has been downloaded; `gemlet pull ALIAS` fetches one.")


def _print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Never wrapped or cut, so that names and paths can be copied."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    for row in (titles, *rows):
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))

"""`gemlet rm`: delete models that gemlet downloaded."""

import os
from contextlib import suppress
from typing import Annotated

import typer
from rich.filesize import decimal

from gemlet import hub
from gemlet.cli.terminal import notice
from gemlet.errors import CheckpointError, GemletError
from gemlet.formats import open_checkpoint
from gemlet.shortlist.store import path_for


def command(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As `gemlet list` shows them.")],
) -> None:
    """Delete models that gemlet downloaded. It never deletes Ollama's, other programs' or your own files."""
    for name in names:
        if os.path.lexists(name) and not hub.find_model(name):
            raise GemletError(
                f"{name} is a path, and gemlet deletes only its downloads, by their names in `gemlet list`."
            )
    # Every name is checked before anything is deleted.
    models = {model.path: model for model in map(hub.removable, names)}
    for model in models.values():
        shortlist = None
        with suppress(CheckpointError):
            shortlist = path_for(open_checkpoint(model.path))
        freed = hub.remove(model.name)
        if shortlist and shortlist.exists():
            freed += shortlist.stat().st_size
            shortlist.unlink()
        notice(f"Deleted {model.name}, which freed {decimal(freed)}.")

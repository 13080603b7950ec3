"""`gemlet pull`: fetch a model and prepare it, so that its first use needs no network and no wait."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli.options import JsonOption
from gemlet.cli.terminal import notice, printable
from gemlet.errors import HubError


def command(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="An alias, a hub repository with an optional :QUANT, or a local model.  [default: gemma-4-e2b]",
        ),
    ] = None,
    no_projector: Annotated[bool, typer.Option("--no-projector", help="Leave out the file that images need.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Download a model, or bring a downloaded one up to date, and print its path."""
    from gemlet.checkpoint import hub, open_checkpoint

    name = hub.DEFAULT_MODEL if model is None else model
    path, fresh = _fetch(name)
    # Says now, and before a projector is fetched for nothing, if gemlet cannot run it.
    path = open_checkpoint(path).path
    projector = None if no_projector else hub.projector_for(path, refresh=fresh)
    if as_json:
        print(json.dumps({"model": name, "path": str(path), "projector": projector and str(projector)}))
    else:
        print(printable(str(path)))


def _fetch(name: str) -> tuple[Path, bool]:
    """The model's path, and False if the hub could not say whether the copy on disk is the latest."""
    from gemlet.checkpoint import hub

    try:
        return hub.resolve(name, refresh=True), True
    except HubError as error:
        if not (path := hub.on_disk(name)):
            raise
        notice(f"Keeping the copy on disk without a check for updates. {error}")
        return path, False

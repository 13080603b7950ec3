"""`gemlet default`: the model that is used when none is named."""

from typing import Annotated

import typer

from gemlet import hub
from gemlet.cli.terminal import notice, printable
from gemlet.errors import GemletError


def command(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="Any name or path that --model takes.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help=f"Go back to {hub.DEFAULT_MODEL}.")] = False,
) -> None:
    """Show the model that is used when you name none, or set it."""
    if name is not None and reset:
        raise GemletError("Give either a model or --reset, not both.")
    if name is not None or reset:
        hub.set_default_model(name)
    print(printable(hub.default_model()))
    if name is not None and not hub.on_disk(name):
        notice("It is not on disk yet. It will be downloaded when it is first used, or by `gemlet pull`.")

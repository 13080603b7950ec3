"""`gemlet pull`: fetch a model and prepare it, so that its first use needs no network and no wait."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gemlet.cli.options import JsonOption, ModelOption, ThreadsOption, one_model
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import notice, printable
from gemlet.errors import GemletError, HubError

if TYPE_CHECKING:
    from gemlet.formats import Checkpoint


def command(
    name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: ModelOption = None,
    no_projector: Annotated[bool, typer.Option("--no-projector", help="Leave out the file that images need.")] = False,
    no_draft: Annotated[bool, typer.Option("--no-draft", help="Leave out a Gemma 4 model's assistant.")] = False,
    shortlist: Annotated[
        Literal["auto", "skip", "force"],
        typer.Option(help="Build the shortlisted head and keep it if it passes its check, build none, or keep any."),
    ] = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Download a model, or bring a downloaded one up to date, build its shortlisted head, and print its path."""
    from gemlet import hub
    from gemlet.formats import open_checkpoint
    from gemlet.formats.embedder import is_embedder, open_embedder_checkpoint

    name = one_model(name, model)
    path, fresh = _fetch(name)
    if is_embedder(path):
        _print_path(name, open_embedder_checkpoint(path).path, None, as_json)
        return
    # Says now, and before a projector is fetched for nothing, if gemlet cannot run it.
    checkpoint = open_checkpoint(path)
    path = checkpoint.path
    projector = None if no_projector else hub.projector_for(path, refresh=fresh)
    if not no_draft and (assistant := hub.assistant_of(name)):
        _fetch_assistant(assistant, refresh=fresh)
    if shortlist != "skip":
        _build_shortlist(checkpoint, threads, force=shortlist == "force")
    _print_path(name, path, projector, as_json)


def _print_path(name: str, path: Path, projector: Path | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"model": name, "path": str(path), "projector": projector and str(projector)}))
    else:
        print(printable(str(path)))


def _build_shortlist(checkpoint: "Checkpoint", threads: int | None, *, force: bool) -> None:
    from gemlet.planning.fit import check_fits
    from gemlet.shortlist.build import ensure_shortlist

    bar = Progress(sys.stderr)
    try:
        check_fits(checkpoint, kv_type="f16", device="cpu")
        outcome = ensure_shortlist(
            checkpoint.path,
            threads=threads,
            on_progress=lambda done, total: bar("shortlist", done, total),
            on_wait=lambda: notice("Waiting for another process that is building the shortlisted head."),
            force=force,
        )
        message = outcome.message if outcome.accuracy or force else ""
    except GemletError as error:  # The model itself has arrived, and may be meant for a GPU or another machine.
        message = f"No shortlisted head was built. {error}"
    finally:
        bar.clear()
    if message:
        notice(message)


def _fetch_assistant(name: str, *, refresh: bool) -> None:
    from gemlet import hub

    try:
        hub.resolve(name, refresh=refresh, role="draft")
    except GemletError as error:
        outcome = "Keeping the assistant that is on disk" if hub.on_disk(name) else "Going without the assistant"
        notice(f"{outcome}. {error}")


def _fetch(name: str) -> tuple[Path, bool]:
    """The model's path, and False if the hub could not say whether the copy on disk is the latest."""
    from gemlet import hub

    try:
        return hub.resolve(name, refresh=True, role="any"), True
    except HubError as error:
        if not (path := hub.on_disk(name)):
            raise
        notice(f"Keeping the copy on disk without a check for updates. {error.__cause__ or error}")
        return path, False

"""`gemlet cache`: the prompts stored on disk."""

import json
from datetime import datetime
from typing import Annotated, Literal

import typer

from gemlet.cli.options import JsonOption
from gemlet.cli.terminal import notice, printable
from gemlet.documents import index
from gemlet.engine.disk_format import Folder
from gemlet.planning.sizes import format_size


def command(
    action: Annotated[Literal["list", "clear"], typer.Argument(metavar="ACTION", help="list or clear.")] = "list",
    as_json: JsonOption = False,
) -> None:
    """List the points from which stored prompts can be resumed, or delete them and the search index."""
    folder = Folder()
    size = folder.size()
    if action == "clear":
        folder.clear()
        size += index.clear()
        if as_json:
            print(json.dumps({"folder": str(folder.root), "freed_bytes": size}))
        else:
            notice(f"Freed {format_size(size)}.")
        return
    rows = [
        (
            entry.header.model,
            entry.header.tokens,
            entry.status.st_size + sum(entry.header.sizes().values()),
            datetime.fromtimestamp(entry.status.st_mtime).astimezone(),
        )
        for entry in reversed(folder.entries())
    ]
    if as_json:
        entries = [
            {"model": model, "tokens": tokens, "bytes": held, "last_used": used.isoformat(timespec="seconds")}
            for model, tokens, held, used in rows
        ]
        print(json.dumps({"folder": str(folder.root), "bytes": size, "entries": entries}))
    elif rows:
        print(f"{'Last used':<16}  {'Tokens':>8}  {'Size':>9}  Model")
        for model, tokens, held, used in rows:
            print(f"{used:%Y-%m-%d %H:%M}  {tokens:>8,}  {format_size(held):>9}  {printable(model)}")
        print(f"{format_size(size)} in {folder.root} (entries share what their prompts have in common)")
    else:
        print(f"No prompts are stored in {folder.root}.")

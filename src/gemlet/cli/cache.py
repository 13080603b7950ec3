"""`gemlet cache`: what is stored on disk of prompts and documents."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal

import typer

from gemlet.cli.options import JsonOption
from gemlet.cli.terminal import notice, printable
from gemlet.documents import stored
from gemlet.documents.qa import journal
from gemlet.documents.retrieval import index
from gemlet.engine.cache.disk_format import Entry, Folder
from gemlet.planning.sizes import format_size
from gemlet.storage import size_of

Listing = dict[str, Any]


def command(
    action: Annotated[Literal["list", "clear"], typer.Argument(metavar="ACTION", help="list or clear.")] = "list",
    as_json: JsonOption = False,
) -> None:
    """List or delete the stored prompts, the search index and the records of unfinished extractions."""
    prompts = Folder()
    if action == "clear":
        size = prompts.size()
        prompts.clear()
        for folder in (index.folder(), journal.folder()):
            size += size_of(folder)
            stored.empty(folder)
        if as_json:
            print(json.dumps({"folder": str(prompts.root), "freed_bytes": size}))
        else:
            notice(f"Freed {format_size(size)}.")
        return
    stored.forget_deleted()
    entries = [_describe_entry(entry) for entry in reversed(prompts.entries())]
    listing: Listing = {"folder": str(prompts.root), "bytes": prompts.size(), "entries": entries}
    extracted = [file for batch in journal.journals() for file in batch.files]
    for name, folder, files in (("index", index.folder(), index.files()), ("extractions", journal.folder(), extracted)):
        listing[name] = {"folder": str(folder), "bytes": size_of(folder), "files": sorted(set(files))}
    if as_json:
        print(json.dumps(listing))
        return
    _print_prompts(listing)
    _print_files("Text in the search index", listing["index"])
    _print_files("Extracted values of unfinished batches", listing["extractions"])


def _describe_entry(entry: Entry) -> Listing:
    return {
        "model": entry.header.model,
        "tokens": entry.header.tokens,
        "bytes": entry.status.st_size + sum(entry.header.sizes().values()),
        "last_used": datetime.fromtimestamp(entry.status.st_mtime).astimezone().isoformat(timespec="seconds"),
        "files": entry.header.files,
    }


def _print_prompts(listing: Listing) -> None:
    if not listing["entries"]:
        print(f"No prompts are stored in {listing['folder']}.")
        return
    print(f"{'Last used':<16}  {'Tokens':>8}  {'Size':>9}  Model")
    for entry in listing["entries"]:
        line = f"{datetime.fromisoformat(entry['last_used']):%Y-%m-%d %H:%M}  {entry['tokens']:>8,}"
        line += f"  {format_size(entry['bytes']):>9}  {entry['model']}"
        if files := entry["files"]:
            line += f", about {files[0]}" + (f" and {len(files) - 1} more" if files[1:] else "")
        print(printable(line))
    print(f"{format_size(listing['bytes'])} in {listing['folder']} (entries share what their prompts have in common)")


def _print_files(title: str, listing: Listing) -> None:
    if listing["bytes"]:
        print(f"\n{title}: {format_size(listing['bytes'])} in {listing['folder']}")
        for file in listing["files"]:
            print(printable(f"  {file}"))

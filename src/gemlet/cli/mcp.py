"""`gemlet mcp`: documents for a coding agent, by the Model Context Protocol."""

import importlib.util
import sys
from functools import cache, partial
from typing import Annotated

import typer

from gemlet.cli import options
from gemlet.cli.ask import Budget
from gemlet.cli.terminal import notice
from gemlet.documents.qa.reader import Reader
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.errors import GemletError, needs_extra
from gemlet.mcp.library import Library
from gemlet.mcp.scope import Scope


@options.with_groups
def command(
    *,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="The only files and folders to offer.")],
    model: options.ModelOption = None,
    budget: Budget = None,
    embedder: options.EmbedderOption = None,
    password: options.PasswordOption = None,
    encoding: options.EncodingOption = None,
    loading: options.Loading,
) -> None:
    """Let a coding agent search, read and ask these documents. The agent starts this MCP server itself:

    \b
        claude mcp add contracts -- gemlet mcp ~/contracts
    """
    if not importlib.util.find_spec("mcp"):
        raise GemletError(needs_extra("gemlet mcp", "mcp"))

    from gemlet.mcp.tools import serve

    loading.load_options()  # refuses options that conflict now, and not at the first question
    load = cache(partial(loading.load, model, fallback=True))

    def open_reader(corpus: Corpus) -> tuple[Reader, list[str]]:
        loaded = load()
        notes = [note] if (note := options.stand_in_note(model, loaded)) else []
        if not loaded.is_chat:
            notes.append("The model is a base model, not tuned to follow instructions, so expect poor answers.")
        return Reader(loaded, corpus, budget=budget), notes

    reading = partial(Corpus, password=password, encoding=encoding, on_disk=loading.uses_disk)
    library = Library(Scope(paths), partial(reading, embedder=embedder, threads=loading.threads), open_reader)
    if sys.stdin.isatty():
        notice("This command is for an MCP client to start, and is now waiting for one. Ctrl-D ends it.")
    serve(library)

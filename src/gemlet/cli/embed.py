"""`gemlet embed`: a vector for each text."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

import typer

from gemlet.cli.options import ThreadsOption
from gemlet.cli.replies import argument_text
from gemlet.cli.stdin import is_interactive, piped_lines
from gemlet.cli.terminal import json_text
from gemlet.errors import GemletError

_LINES = 64  # that are embedded together


def command(
    texts: Annotated[
        list[str] | None, typer.Argument(metavar="[TEXT]...", help="Without any, each line of stdin.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-m", "--embedder", metavar="MODEL", help="An embedding model.  [default: embeddinggemma-2]"
        ),
    ] = None,
    kind: Annotated[
        str, typer.Option(metavar="NAME", help="The prompt: document, query, another of the model's, or none.")
    ] = "document",
    dimensions: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Shorter vectors, from a model trained for that.")
    ] = None,
    threads: ThreadsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print objects that name the text and the model.")] = False,
) -> None:
    """Print a line of JSON for each text: its vector, of length 1.

    \b
        gemlet embed --kind query "Who pays for repairs?"
    """
    if not texts and is_interactive():
        raise GemletError("Give the texts as arguments, or pipe in one a line.")

    from gemlet.api.embedder import default_embedder, load_embedder

    embedder = load_embedder(default_embedder() if model is None else model, threads)
    prompt = None if kind == "none" else kind
    embedder.embed([], prompt, dimensions)  # so that a bad option is refused before any input is awaited
    waiting: Iterator[str] = map(argument_text, texts) if texts else (line.rstrip("\r\n") for line in piped_lines())
    while batch := list(islice(waiting, _LINES)):
        for text, vector in zip(batch, embedder.embed(batch, prompt, dimensions), strict=True):
            numbers = [float(str(number)) for number in vector]  # the shortest that gives the same float32
            print(json_text({"text": text, "embedding": numbers, "model": embedder.name} if as_json else numbers))
        sys.stdout.flush()

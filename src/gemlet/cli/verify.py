"""`gemlet verify`: whether the articles and clauses that a text cites exist, and say what it says they do."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli import options, replies, review
from gemlet.cli.ask import open_corpus, reference_lines
from gemlet.cli.progress import Progress
from gemlet.cli.terminal import json_text, laid_out, notice, unwrapped
from gemlet.documents.document import Document
from gemlet.documents.formats import SUFFIXES
from gemlet.documents.loader import read, read_bytes
from gemlet.documents.qa.results import REFERENCE_KEYS, Reference, reference_json
from gemlet.documents.qa.verification import Verifier, text_of
from gemlet.documents.readers import MOST_BYTES
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.documents.review.output import save_review
from gemlet.documents.review.report import verdict_counts
from gemlet.errors import GemletError


@options.with_groups
def command(
    *,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="A file, the text itself, or - for stdin.")],
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="The statutes or contracts that it cites.")],
    output: review.Output = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each citation.")] = False,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="MODEL", help="A model for a second opinion.  [default: none]"),
    ] = None,
    embedder: options.EmbedderOption = None,
    password: options.PasswordOption = None,
    encoding: options.EncodingOption = None,
    loading: options.Loading,
) -> None:
    """Check each article or clause that a text cites: found, mismatch or missing.

    \b
        gemlet verify memo.docx statutes/ -o citations.html
    """
    own = Path(text) if os.path.lexists(text) else None
    form = review.form_of(output, [*filter(None, [own]), *map(Path, paths)])
    memo = _memo(text, own, password, encoding)
    reading = partial(Corpus, password=password, encoding=encoding, on_disk=loading.uses_disk)
    files = list(map(str, review.files_in(paths, own, output)))
    corpus = open_corpus(files, partial(reading, embedder=embedder, threads=loading.threads))
    progress, references = Progress(sys.stderr), []
    verifier = Verifier(corpus, loading.load(model) if model or loading.adapter else None, progress)
    try:
        for reference in verifier.references(text_of(memo)):
            references.append(reference)
            if not output:
                progress.clear()
                print(json_text(reference_json(reference)) if as_json else _shown(reference), flush=True)
    finally:
        progress.clear()
    unread = [
        *(memo.unread if isinstance(memo, Document) else ()),
        *(note for one in corpus.summaries for note in one.unread),
    ]
    notes = [f"Not read: {' '.join(unread)}"] if unread else []
    if output and form == "review":
        save_review(output, references, notes=notes)
    elif output:
        rows = (reference_json(one) | ({"fits": one.fits} if form == "csv" else {}) for one in references)
        review.write_rows(rows, [*REFERENCE_KEYS, "fits"], output, form)
    notice(" ".join([verdict_counts(references) if references else "The text cites no article or clause.", *notes]))


def _memo(text: str, file: Path | None, password: str | None, encoding: str | None) -> str | Document:
    if text == "-":
        return read_bytes(sys.stdin.buffer.read(MOST_BYTES + 1), "stdin.txt", password, encoding)
    if file:
        return read(file, password, encoding)
    if text.lower().endswith(tuple(SUFFIXES)) and len(text.split()) < 4:
        raise GemletError(f"There is no file at {text!r:.80}.")
    return replies.argument_text(text)


def _shown(reference: Reference) -> str:
    first, *rest = reference_lines(reference)
    return laid_out("\n".join([first, f"  {unwrapped(reference.sentence)}", *rest, ""]), sys.stdout)

"""`gemlet ask`: answers from documents, with the quotes that they rest on."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli import options, replies
from gemlet.cli.progress import Progress
from gemlet.cli.read import failure
from gemlet.cli.stdin import is_interactive, piped_lines, typed_lines
from gemlet.cli.terminal import describe, explained_if_slow, json_text, notice, printable, unwrapped
from gemlet.documents.document import Document
from gemlet.documents.formats import SUFFIXES
from gemlet.documents.qa.reader import Reader
from gemlet.documents.qa.results import Answer, answer_json
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.errors import ContextError, GemletError

Budget = Annotated[int, typer.Option("--budget", min=64, metavar="N", help="The most tokens of documents in a prompt.")]
Whole = Annotated[bool, typer.Option("--whole", help="Read everything, in parts if need be, instead of searching.")]


@options.with_groups
def command(
    *,
    arguments: Annotated[list[str], typer.Argument(metavar="[QUESTION] PATH...", help="Files or folders.")],
    model: options.ModelOption = None,
    budget: Budget = 8192,
    whole: Whole = False,
    embedder: options.EmbedderOption = None,
    password: options.PasswordOption = None,
    encoding: options.EncodingOption = None,
    max_tokens: replies.MaxTokens = None,
    as_json: options.JsonOption = False,
    loading: options.Loading,
) -> None:
    """Answer from documents, with quotes and their pages. Without QUESTION, take one question a line.

    \b
        gemlet ask "Who pays for repairs?" lease.pdf
    """
    question, paths = _split(arguments)
    reading = partial(Corpus, password=password, encoding=encoding, on_disk=loading.uses_disk)
    with explained_if_slow("Taking the text out of the documents..."):
        # Before a model is downloaded for them.
        corpus = _open(paths, partial(reading, embedder=embedder, threads=loading.threads))

    loaded = loading.load(model, fallback=True)
    if not loaded.is_chat:
        notice("This is a base model, not tuned to follow instructions, so expect poor answers.")
    reader = Reader(loaded, corpus, budget=budget, whole=whole)
    limit = replies.given(max_tokens=max_tokens)
    if question is None:
        private = any(summary.private for summary in corpus.summaries)  # a question can reveal its document
        _converse(reader, limit, as_json, keep_history=not loading.no_cache and not private)
    else:
        _answer(reader, question, limit, as_json)


def _split(arguments: list[str]) -> tuple[str | None, list[str]]:
    """The first argument is the question, unless a file has that name."""
    options.check_order(arguments, "a question")
    first, *others = arguments
    if os.path.lexists(first):
        return None, arguments
    question = replies.argument_text(first)
    if not others:
        raise GemletError(f"There is no file at {question!r:.80}; name the files or folders after the question.")
    if not question.strip():
        raise GemletError("The question is empty.")
    if question.lower().endswith(tuple(SUFFIXES)) and " " not in question:
        notice(f"Warning: there is no file at {question!r:.80}, so that is taken as the question.")
    return question, others


def _open(paths: list[str], open_corpus: Callable[..., Corpus]) -> Corpus:
    """A bad file among good ones is named, here and with each answer."""
    errors: list[Exception] = []

    def left_out(file: Path, error: Exception) -> Document:
        errors.append(error)
        return failure(file, error)

    corpus = open_corpus(paths, on_unreadable=left_out)
    if errors and len(corpus.summaries) == 1:
        raise errors[0]
    reasons = [describe(error) for error in errors]
    for reason in reasons:
        notice(f"Warning: left out of the answer: {reason}")
    for warning in (warning for summary in corpus.summaries for warning in summary.warnings):
        if warning not in reasons:
            notice(f"Warning: {warning}")
    if not any(summary.passages for summary in corpus.summaries):
        raise GemletError("The documents hold no text to read.")
    return corpus


def _converse(reader: Reader, limit: dict[str, int], as_json: bool, *, keep_history: bool) -> None:
    typing, stop = is_interactive(), threading.Event()
    warming = threading.Thread(target=_warm, args=(reader, stop), daemon=True)
    warming.start()
    if typing:
        notice("Ask about the documents, which are being read meanwhile. Ctrl-D or /exit leaves.")
    try:
        for line in typed_lines(["/exit"], keep_history=keep_history) if typing else piped_lines():
            if line.strip() == "/exit":
                break
            if not line.strip():
                continue
            # Stop warming first, so that the question reuses its work instead of reading the same text beside it.
            stop.set()
            warming.join()
            try:
                _answer(reader, line, limit, as_json)
            except (KeyboardInterrupt, ContextError) as error:
                if not typing:
                    raise
                notice(describe(error) or "Stopped.")
    finally:
        stop.set()
        warming.join()


def _warm(reader: Reader, stop: threading.Event) -> None:
    with suppress(GemletError):  # the first question meets the same error, and reports it
        reader.warm(stop=stop)


def _answer(reader: Reader, question: str, limit: dict[str, int], as_json: bool) -> None:
    progress, line_open = Progress(sys.stderr), False

    def report(stage: str, done: int, total: int | None) -> None:
        if not line_open:  # the bar of the request for quotes would be drawn over the answer's last line
            progress(stage, done, total)

    try:
        with closing(reader.ask_stream(question, on_progress=report, **limit)) as stream:
            for item in stream:
                progress.clear()
                if not isinstance(item, str):
                    answer = item
                elif not as_json:
                    print(printable(item), end="", flush=True)
                    line_open = True
    finally:
        progress.clear()
        if line_open:
            print(flush=True)
    print(json_text(answer_json(answer)) + "\n" if as_json else _evidence(answer), end="", flush=True)
    more = " --whole reads everything." if answer.coverage.method == "search" else ""
    notice(f"{answer.coverage}{more}")
    if answer.cut:
        notice("The answer was cut at its token limit; --max-tokens sets that.")


def _evidence(answer: Answer) -> str:
    lines = []
    for citation in answer.citations:
        page = f"page {citation.page}" if citation.page else ""
        place = ", ".join(dict.fromkeys(filter(None, (citation.file, page, citation.location))))
        lines += ["", f'  "{unwrapped(citation.quote)}"', f"  {' '.join(place.split())}"]
    if checks := [value if len(value) <= 60 else f"{value[:57]}..." for value in answer.check]:
        aside = " (struck text aside)" if any("~~" in citation.passage for citation in answer.citations) else ""
        lines += ["", f"Check these, which appear in nothing that was read{aside}: {'; '.join(checks)}"]
    return printable("".join(f"{line}\n" for line in lines))

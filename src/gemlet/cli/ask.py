"""`gemlet ask`: answers from documents, with the quotes that they rest on."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gemlet.cli import options, replies
from gemlet.cli.progress import Progress
from gemlet.cli.read import failure
from gemlet.cli.stdin import is_interactive, piped_lines, typed_lines, unquoted
from gemlet.cli.terminal import (
    describe,
    explained_if_slow,
    json_text,
    laid_out,
    notice,
    reply_writer,
    shortened,
    unwrapped,
)
from gemlet.documents.document import Document
from gemlet.documents.formats import SUFFIXES
from gemlet.documents.qa.reader import Conversation, Reader
from gemlet.documents.qa.results import Answer, Reference, answer_json, place_of
from gemlet.documents.readers.lines import STRUCK
from gemlet.documents.retrieval.corpus import Corpus
from gemlet.errors import ContextError, GemletError

Budget = Annotated[
    int | None,
    typer.Option(
        "--budget",
        min=64,
        metavar="N",
        help="The most tokens of documents in a prompt.  [default: 8192, or the context for reading everything]",
    ),
]
Whole = Annotated[bool, typer.Option("--whole", help="Read everything, in parts if need be, instead of searching.")]


@options.with_groups
def command(
    *,
    arguments: Annotated[list[str], typer.Argument(metavar="[QUESTION] PATH...", help="Files or folders.")],
    model: options.ModelOption = None,
    budget: Budget = None,
    whole: Whole = False,
    embedder: options.EmbedderOption = None,
    password: options.PasswordOption = None,
    encoding: options.EncodingOption = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The most tokens in an answer.")] = None,
    system: replies.System = None,
    think: Annotated[bool, typer.Option("--think", help="Reason before each answer.")] = False,
    think_budget: replies.ThinkBudget = None,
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
        corpus = open_corpus(paths, partial(reading, embedder=embedder, threads=loading.threads))

    loaded = loading.load(model, fallback=True)
    if not loaded.is_chat:
        notice("This is a base model, not tuned to follow instructions, so expect poor answers.")
    system = system and replies.argument_text(system)
    reader = Reader(
        loaded, corpus, budget=budget, whole=whole, system=system, thinking=think, thinking_budget=think_budget
    )
    limit, note = replies.given(max_tokens=max_tokens), options.stand_in_note(model, loaded)
    show = partial(_answer, limit=limit, as_json=as_json, note=note)
    if question is None:
        private = any(summary.private for summary in corpus.summaries)  # a question can reveal its document
        _converse(reader, show, keep_history=not loading.no_cache and not private)
    else:
        show(reader, question)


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


def open_corpus(paths: list[str], opening: Callable[..., Corpus]) -> Corpus:
    """A bad file among good ones is named, here and with each answer."""
    errors: list[Exception] = []

    def left_out(file: Path, error: Exception) -> Document:
        errors.append(error)
        return failure(file, error)

    corpus = opening(paths, on_unreadable=left_out)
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


@contextmanager
def _warming(reader: Reader, *, ahead: bool) -> Iterator[None]:
    """Stopped before each question, which then reuses its work instead of reading the same text beside it."""

    def warm() -> None:
        with suppress(GemletError):  # a question meets the same error, and reports it
            reader.warm(stop=stop, ahead=ahead)

    stop = threading.Event()
    thread = threading.Thread(target=warm, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _converse(reader: Reader, show: Callable[[Reader | Conversation, str], None], *, keep_history: bool) -> None:
    """Typed questions are a conversation, and piped ones are independent."""
    typing = is_interactive()
    asked: Reader | Conversation = reader.conversation() if typing else reader
    if typing:
        notice("Ask about the documents, which are being read meanwhile. /new starts afresh, and Ctrl-D leaves.")
    lines = typed_lines(["/exit", "/new"], keep_history=keep_history) if typing else piped_lines()
    while True:
        with _warming(reader, ahead=typing):
            line = next(lines, "/exit").strip()
        if line == "/exit":
            return
        if line == "/new" and typing:
            asked = reader.conversation()
        elif line:
            try:
                show(asked, unquoted(line))
            except (KeyboardInterrupt, ContextError) as error:
                if not typing:
                    raise
                notice(describe(error) or "Stopped.")


def _answer(asked: Reader | Conversation, question: str, *, limit: dict[str, int], as_json: bool, note: str) -> None:
    progress, out, line_open = Progress(sys.stderr), reply_writer(sys.stdout), False

    def report(stage: str, done: int, total: int | None) -> None:
        if not line_open:  # a bar would be drawn over the answer's last line
            progress(stage, done, total)

    try:
        with closing(asked.ask_stream(question, on_progress=report, **limit)) as stream:
            for item in stream:
                progress.clear()
                if not isinstance(item, str):
                    answer = item
                elif not as_json:
                    out.write(item)
                    line_open = True
    finally:
        progress.clear()
        out.end_line()
    print(json_text(answer_json(answer)) + "\n" if as_json else _evidence(answer), end="", flush=True)
    if answer.reasoning and not as_json:
        notice(f"Reasoning: {answer.reasoning.strip()}")
    more = "--whole reads everything." if answer.coverage.method == "search" and answer.found else ""
    notice(" ".join(filter(None, [str(answer.coverage), f"Support: {answer.support:.2f}.", more, note])))
    if answer.cut:
        notice("The answer was cut at its token limit; --max-tokens sets that.")


def _evidence(answer: Answer) -> str:
    lines = ["", f"  {answer.working}"] if answer.working else []
    for citation in answer.citations:
        cells = (f"{cell.heading}{': ' * bool(cell.heading)}{cell.text} ({cell.place})" for cell in citation.cells)
        lines += ["", f'  "{unwrapped(citation.quote)}"', *(f"  {cell}" for cell in cells), f"  {citation.place}"]
    lines += ["", "The nearest passages:"] if answer.nearest else []
    for hit in answer.nearest:
        lines += [
            "",
            f"  {shortened(unwrapped(STRUCK.sub('~~…~~', hit.text)), 200)}",
            f"  {place_of(hit.file, hit.page, hit.location)}",
        ]
    if answer.check and answer.found:
        lines += ["", f"Left out, since no quote supports it: {'; '.join(shortened(one, 60) for one in answer.check)}"]
    for reference in answer.references:
        lines += ["", *reference_lines(reference)] if reference.verdict != "found" else []
    return laid_out("".join(f"{line}\n" for line in lines), sys.stdout)


def reference_lines(reference: Reference) -> list[str]:
    lines = [f"{reference.verdict}: {reference.cited}. {reference.reason}".rstrip()]
    for label, words in (("It reads", reference.citation), (f"{reference.fits} fits", reference.fitting)):
        lines += [f'  {label}: "{unwrapped(words.quote)}"', f"    {words.place}"] if words else []
    return lines

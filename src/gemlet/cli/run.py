"""`gemlet run`: one prompt, one reply."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from gemlet.cli import options, replies
from gemlet.cli.progress import Progress
from gemlet.cli.stdin import Piped
from gemlet.cli.terminal import json_text, notice
from gemlet.errors import GemletError

if TYPE_CHECKING:
    from gemlet.api import Reply


@options.with_groups
def command(
    *,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Follows any piped text.")] = None,
    model: options.ModelOption = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without a chat template.")] = False,
    suffix: Annotated[
        str | None, typer.Option("--suffix", metavar="TEXT", help="Write what goes between the prompt and this text.")
    ] = None,
    control_tokens: Annotated[
        bool, typer.Option("--control-tokens", help="With --raw, take names such as <start_of_turn> as those tokens.")
    ] = False,
    system: replies.System = None,
    image: replies.Images = None,
    image_tokens: replies.ImageTokens = None,
    no_pan_and_scan: replies.NoPanAndScan = False,
    schema: replies.Schema = None,
    think: replies.Think = None,
    think_budget: replies.ThinkBudget = None,
    sampling: replies.Sampling,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Carry on past the model's stop tokens.")] = False,
    logprobs: Annotated[
        int | None, typer.Option("--logprobs", min=0, metavar="N", help="Log-probabilities, with N alternatives.")
    ] = None,
    as_json: options.JsonOption = False,
    loading: options.Loading,
) -> None:
    """Answer one prompt. Piped text comes first and PROMPT after it, so a document is read only once:

    \b
        gemlet run "Who pays for repairs?" < lease.txt
    """
    if model is None and prompt:
        _refuse_model_name(prompt)
    images = [replies.image_part(path) for path in image or ()]
    chat_options = replies.chat_options(think, think_budget, image_tokens, no_pan_and_scan)
    needs_chat = bool(system or images or chat_options.get("thinking"))
    if control_tokens and (not raw or suffix is not None):
        raise GemletError("--control-tokens needs --raw, and cannot go with --suffix.")
    raw = raw or suffix is not None
    if raw and needs_chat:
        flag = "--raw" if suffix is None else "--suffix"
        raise GemletError(f"{flag} uses no chat template, so it cannot go with --system, --image or thinking.")
    opening = [{"role": "system", "content": replies.argument_text(system)}] if system else []
    settings = sampling.given() | replies.given(
        ignore_eos=ignore_eos,
        logprobs=logprobs,
        schema=replies.read_schema(schema) if schema else None,
        suffix=suffix and replies.argument_text(suffix),
        control_tokens=control_tokens or None,
    )
    source = _Prompt(replies.argument_text(prompt or ""), may_be_blank=bool(images) or (raw and prompt is not None))
    source.text()  # Input that is already there is checked before a model is downloaded for it.

    loaded = loading.load(model, fallback=True)
    progress = Progress(sys.stderr)
    as_chat = needs_chat or (loaded.is_chat and not raw)
    if as_chat:
        messages = [*opening, replies.user_message(images, source.text())]
        stream = loaded.chat_stream(messages, on_progress=progress, **settings, **chat_options)
        if not loaded.is_chat:
            notice(replies.NO_TEMPLATE)
    else:
        needs_whole = control_tokens or suffix is not None
        text = "".join(source.text()) if needs_whole else source.text()
        stream = loaded.generate_stream(text, on_progress=progress, **settings)
    result = replies.show(stream, progress, silently=as_json, markdown=as_chat and not schema)
    if as_json:
        print(json_text(asdict(result) | {"model": loaded.name}))
    elif logprobs is not None:
        _print_logprobs(result)
    replies.note_if_cut(
        result, loaded.context, may_loop=bool(schema) and result.usage.completion_tokens != sampling.max_tokens
    )


def _refuse_model_name(prompt: str) -> None:
    """Ollama's users write `run MODEL`, which would download the default model only to ask it about a name."""
    from gemlet.hub import find_model

    if prompt.isascii() and prompt.split() == [prompt] and find_model(prompt):
        raise GemletError(
            f"{prompt} is a model's name, and `run` takes a prompt. Write `gemlet run -m {prompt} PROMPT`, "
            f"or `gemlet chat -m {prompt}` for a conversation."
        )


class _Prompt:
    """The prompt: what is piped in, a blank line, and the question."""

    def __init__(self, question: str, *, may_be_blank: bool) -> None:
        self._question, self._may_be_blank = question, may_be_blank
        self._piped = None if sys.stdin is None or sys.stdin.isatty() else Piped(sys.stdin.fileno())

    def text(self) -> str | Iterator[str]:
        """A string if all of it has arrived, since the progress bar can then estimate the time left."""
        if self._piped is None:
            return "".join(self._joined([]))
        whole = self._piped.whole()
        return self._joined(self._piped) if whole is None else "".join(self._joined([whole]))

    def _joined(self, document: Iterable[str]) -> Iterator[str]:
        end, blank = "", True
        for piece in filter(None, document):
            end, blank = (end + piece[-2:])[-2:], blank and piece.isspace()
            yield piece
        if blank and not self._question.strip() and not self._may_be_blank:
            raise GemletError('Give a prompt, as in `gemlet run "Why is the sky blue?"`, or pipe text in.')
        if self._question:
            newlines = len(end) - len(end.rstrip("\n")) if end else 2
            yield "\n" * (2 - newlines) + self._question


def _print_logprobs(result: Reply) -> None:
    for entry in result.logprobs or ():
        others = "  ".join(f"{other.token!r} {other.logprob:.3f}" for other in entry.alternatives)
        notice(f"{entry.logprob:8.3f}  {entry.token!r:16} {others}".rstrip())

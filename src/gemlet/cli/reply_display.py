"""Shows a reply as it is written: the answer on stdout, and reasoning and notices on stderr."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TextIO

from gemlet.cli.progress import Progress
from gemlet.cli.terminal import notice, printable

if TYPE_CHECKING:
    from gemlet.api import Reply, Stream

NO_TEMPLATE = "This model has no chat template, so its family's is used; a base model may not follow it."


class _Lines:
    """A stream that knows whether its last line is open."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._open = False

    def write(self, text: str) -> None:
        if text := printable(text):
            self._open = not text.endswith("\n")
            self._stream.write(text)
            self._stream.flush()

    def end_line(self) -> None:
        if self._open:
            self.write("\n")


def show(stream: Stream, progress: Progress, *, silently: bool = False) -> Reply:
    """Runs `stream` to its end, and closes it whatever happens."""
    answer, reasoning = _Lines(sys.stdout), _Lines(sys.stderr)
    try:
        with stream:
            for chunk in stream:
                progress.clear()
                if silently:
                    continue
                reasoning.write(chunk.reasoning)
                if chunk.text:
                    reasoning.end_line()
                    answer.write(chunk.text)
    finally:
        progress.clear()
        reasoning.end_line()
        answer.end_line()
    return stream.reply


def note_if_cut(reply: Reply, context: int, *, may_loop: bool = False) -> None:
    if reply.finish_reason != "length":
        return
    written = reply.usage.completion_tokens
    if reply.usage.prompt_tokens + written >= context:
        notice(f"The reply was cut: with the prompt, it filled the context of {context:,} tokens.")
    elif may_loop:
        notice(f"The reply was cut at {written:,} tokens, since it only repeated itself.")
    else:
        notice(f"The reply was cut at {written:,} token{'s' * (written != 1)}; --max-tokens sets that limit.")

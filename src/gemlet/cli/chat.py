"""`gemlet chat`: a conversation."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemlet.cli import options, replies
from gemlet.cli.progress import Progress
from gemlet.cli.stdin import is_interactive, piped_lines, typed_lines
from gemlet.cli.terminal import describe, notice
from gemlet.errors import ContextError, GemletError

if TYPE_CHECKING:
    from gemlet.api import Model

_COMMANDS = ("/image", "/think", "/clear", "/help", "/exit")
_HELP = """\
/image FILE      Show an image with your next message.
/think [on|off]  Switch Gemma 4's reasoning on or off.
/clear           Start a new conversation.
/help            Show this list.
/exit            Leave, as Ctrl-D does.
Ctrl-C stops a reply. Alt-Enter starts a new line. To send a message that looks like a command, start it with //."""

# A path such as /etc/hosts is a message.
_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)


@options.with_groups
def command(
    *,
    model: options.ModelOption = None,
    system: replies.System = None,
    image: replies.Images = None,
    image_tokens: replies.ImageTokens = None,
    no_pan_and_scan: replies.NoPanAndScan = False,
    think: replies.Think = None,
    think_budget: replies.ThinkBudget = None,
    sampling: replies.Sampling,
    no_history: Annotated[bool, typer.Option("--no-history", help="Do not keep typed lines on disk.")] = False,
    loading: options.Loading,
) -> None:
    """Hold a conversation. /help lists its commands. With piped input, each line is a message."""
    images = [replies.image_part(path) for path in image or ()]
    settings = replies.chat_options(think, think_budget, image_tokens, no_pan_and_scan) | sampling.given()
    loaded = loading.load(model, fallback=True)
    conversation = Conversation(loaded, replies.argument_text(system or ""), settings, images)
    if not loaded.is_chat:
        notice(replies.NO_TEMPLATE)
    interactive, failed = is_interactive(), False
    if interactive:
        notice("Type a message. /help lists the commands, and Ctrl-D leaves.")
    for line in typed_lines(_COMMANDS, keep_history=not no_history) if interactive else piped_lines():
        try:
            if not conversation.take(line):
                break
        except KeyboardInterrupt:
            if not interactive:
                raise
            notice("Stopped.")
        except BrokenPipeError:
            raise
        except (GemletError, OSError, MemoryError) as error:
            advice = " /clear starts a new conversation." if isinstance(error, ContextError) else ""
            notice(f"Error: {describe(error)}{advice}")
            failed = True
    if failed and not interactive:
        raise typer.Exit(1)


class Conversation:
    def __init__(self, model: Model, system: str, settings: dict[str, Any], images: list[dict[str, Any]]) -> None:
        self._model = model
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []  # for the next message
        self._settings = self._checked(settings)
        for image in images:
            self._attach(image)

    def take(self, line: str) -> bool:
        """Acts on one line of the user's. False ends the chat."""
        found = _COMMAND.fullmatch(line.strip())
        if not found:
            if line.strip():
                self._answer(line[1:] if line.startswith("//") and _COMMAND.fullmatch(line[1:].strip()) else line)
            return True
        name, argument = found[1].lower(), found[2] or ""
        match name:
            case "/exit" | "/quit" | "/bye":
                return False
            case "/help" | "/?":
                notice(_HELP)
            case "/clear":
                self._turns, self._images = [], []
                notice("The conversation is cleared.")
            case "/image":
                self._attach(replies.image_part(_typed_path(argument)))
                notice("The image goes with your next message.")
            case "/think":
                self._think(argument.lower())
            case _:
                raise GemletError(f"There is no command {name}; /help lists them.")
        return True

    def _answer(self, text: str) -> None:
        """A turn that fails leaves the conversation as it was. One that is stopped keeps what was shown."""
        message, self._images = replies.user_message(self._images, text), []
        progress = Progress(sys.stderr)
        messages = [*self._opening, *self._turns, message]
        stream = self._model.chat_stream(messages, on_progress=progress, **self._settings)
        try:
            result = replies.show(stream, progress)
        except KeyboardInterrupt:
            if stream.reply.text:
                self._turns += [message, {"role": "assistant", "content": stream.reply.text}]
            raise
        self._turns += [message, {"role": "assistant", "content": result.text}]
        replies.note_if_cut(result, self._model.context)

    def _attach(self, image: dict[str, Any]) -> None:
        """Every later turn needs the image again, and by then its file may have changed or gone."""
        self._checked(self._settings, image)
        self._images.append(image | {"image": image["image"].read_bytes()})

    def _think(self, argument: str) -> None:
        if argument not in ("", "on", "off"):
            raise GemletError("Write /think, /think on or /think off.")
        thinking = argument == "on" if argument else not self._settings.get("thinking")
        self._settings = self._checked(self._settings | {"thinking": thinking})
        notice(f"Thinking is {'on' if thinking else 'off'}.")

    def _checked(self, settings: dict[str, Any], *images: dict[str, Any]) -> dict[str, Any]:
        """Refuses now what would fail the next turn. A stream computes nothing until it is read."""
        self._model.chat_stream([*self._opening, replies.user_message(list(images), "?")], **settings).close()
        return settings


def _typed_path(text: str) -> Path:
    """As typed, or as a terminal quotes a file that is dragged onto it."""
    if not text:
        raise GemletError("Name a file, as in /image photo.jpg.")
    forms = (text, text.strip("'\""), re.sub(r"\\(.)", r"\1", text))
    paths = [Path(os.path.expanduser(form)) for form in forms]  # noqa: PTH111 (Path's own raises for an unknown user)
    return next((path for path in paths if path.exists()), paths[0])

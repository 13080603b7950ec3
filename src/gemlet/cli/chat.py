"""`gemlet chat`: a conversation."""

from __future__ import annotations

import glob
import os
import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gemlet.cli import options, replies, saved_chat
from gemlet.cli.progress import Progress
from gemlet.cli.saved_chat import Chat, Exchange
from gemlet.cli.stdin import is_interactive, joined_blocks, piped_lines, typed_lines, unquoted
from gemlet.cli.terminal import describe, explained_if_slow, notice, shortened
from gemlet.errors import ContextError, GemletError

if TYPE_CHECKING:
    from gemlet.api import Model

_HELP = '''\
/system [TEXT|off]  Show or set the instructions that the model follows.
/model [NAME]       Show the model, or carry on with another.
/image FILE         Show an image with your next message.
/think [on|off]     Switch reasoning before the answer on or off.
/save [FILE]        Save the conversation.
/load FILE          Carry on with a saved conversation.
/trim               Make room by leaving out the oldest messages.
/clear              Start a new conversation.
/help               Show this list.
/exit               Leave, as Ctrl-D does.

For several lines, begin and end with """, or press Alt-Enter between them.
Ctrl-C stops a reply. To send what looks like a command, start it with //.'''
_COMMANDS = re.findall(r"^/\w+", _HELP, re.MULTILINE)

# A path such as /etc/hosts is a message.
_COMMAND = re.compile(r"(/[A-Za-z?]+)(?:\s+(.*))?", re.DOTALL)
_PROBE = Exchange("?", "")  # stands for the next message

_Part = dict[str, Any]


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
    conversation = Conversation(loading, model, replies.argument_text(system or ""), settings, images)
    interactive, failed = is_interactive(), False
    if interactive:
        notice(f"Chatting with {conversation.model.name}. /help lists the commands, and Ctrl-D leaves.")
        lines = typed_lines(_COMMANDS, keep_history=not no_history, arguments=_arguments)
    else:
        lines = joined_blocks(piped_lines())
    for line in lines:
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
            notice(f"Error: {describe(error)}")
            failed = True
    if failed and not interactive:
        raise typer.Exit(1)


class Conversation:
    """A command or a turn that fails leaves it as it was."""

    def __init__(
        self, loading: options.Loading, name: str | None, system: str, settings: dict[str, Any], images: list[_Part]
    ) -> None:
        self._first = self._source = loading, name
        self._model: Model | None = None
        self._chat, self._settings = Chat(system), settings
        self._images: list[bytes] = []  # for the next message
        self._unsent: Exchange | None = None  # the last message, if there was no room for it
        self._file: Path | None = None  # the only one that /save may overwrite
        self._check(self._chat, settings)
        for image in images:
            self._attach(image)

    @property
    def model(self) -> Model:
        if self._model is None:
            loading, name = self._source
            self._model = loading.load(name, fallback=True)
            if not self._model.is_chat:
                notice(replies.NO_TEMPLATE)
        return self._model

    def take(self, line: str) -> bool:
        """Acts on one line of the user's, or one block in triple quotes. False ends the chat."""
        found = _COMMAND.fullmatch(line.strip())
        if not found:
            text = line[1:] if line.startswith("//") and _COMMAND.fullmatch(line[1:].strip()) else unquoted(line)
            if text.strip():
                images, self._images = tuple(self._images), []
                self._answer(Exchange(text, "", images))
            return True
        name, argument = found[1].lower(), found[2] or ""
        actions: dict[str, Callable[[str], None]] = {
            "/system": self._system,
            "/model": self._switch,
            "/image": self._image,
            "/think": self._think,
            "/save": self._save,
            "/load": self._load,
            "/trim": lambda _: self._trim(),
            "/clear": lambda _: self._clear(),
            "/help": lambda _: notice(_HELP),
            "/?": lambda _: notice(_HELP),
        }
        if name in ("/exit", "/quit", "/bye"):
            return False
        if name not in actions:
            raise GemletError(f"There is no command {name}; /help lists them.")
        actions[name](argument)
        return True

    def _answer(self, asked: Exchange) -> None:
        """A turn that is stopped keeps what was shown."""
        progress, chat, self._unsent = Progress(sys.stderr), self._chat, None
        try:
            stream = self.model.chat_stream(_messages(chat, asked), on_progress=progress, **self._settings)
        except ContextError as error:
            if self._size(asked, len(chat.exchanges)) >= self.model.context:
                raise ContextError(
                    f"{error} This message is too long even by itself; `gemlet ask` reads files of any length."
                ) from None
            self._unsent = asked
            raise ContextError(
                f"{error} /trim leaves out the oldest messages and sends this one again. /clear starts afresh."
            ) from None
        try:
            result = replies.show(stream, progress)
        except KeyboardInterrupt:
            if stream.reply.text:
                chat.exchanges.append(replace(asked, reply=stream.reply.text))
            raise
        chat.exchanges.append(replace(asked, reply=result.text))
        replies.note_if_cut(result, self.model.context, way_on="/trim makes room by leaving out the oldest messages.")

    def _trim(self) -> None:
        """Frees half of the context, since each cut makes the model read all that is left again."""
        chat, asked = self._chat, self._unsent or _PROBE
        start, count = chat.left_out, len(chat.exchanges)
        if start == count:
            raise GemletError("There are no earlier messages to leave out.")
        room = self.model.context // 2
        end = bisect_left(range(count), True, start + 1, key=lambda first: self._size(asked, first) <= room)
        freed = self._size(asked, start) - self._size(asked, end)
        chat.left_out = end
        first, last = (shortened(chat.exchanges[at].message, 40) for at in (start, end - 1))
        if end == start + 1:
            what = f'your message {end} of {count}, "{first}", and its reply'
        else:
            what = f'your messages {start + 1} to {end} of {count}, from "{first}" to "{last}", and their replies'
        notice(f"The model no longer sees {what} ({freed:,} tokens). /save still keeps them.")
        if self._unsent:
            self._answer(self._unsent)

    def _size(self, asked: Exchange, left_out: int) -> int:
        return self.model.count_tokens(_messages(replace(self._chat, left_out=left_out), asked), **self._settings)

    def _clear(self) -> None:
        self._start(Chat(self._chat.system), None)
        notice("The conversation is cleared.")

    def _start(self, chat: Chat, file: Path | None) -> None:
        self._chat, self._file, self._images, self._unsent = chat, file, [], None

    def _system(self, argument: str) -> None:
        if not argument:
            notice(self._chat.system or "There is no system message; /system TEXT sets one.")
            return
        chat = replace(self._chat, system="" if argument.lower() == "off" else unquoted(argument))
        self._check(chat, self._settings)
        self._chat = chat
        notice(f"The system message is {'set' if chat.system else 'removed'}.")

    def _switch(self, name: str) -> None:
        """The old model is closed first, since memory may not hold both. After a failure it is loaded again."""
        if not name:
            notice(f"This is {self.model.name}, with a context of {self.model.context:,} tokens. /model NAME switches.")
            return
        name, before = os.path.expanduser(name.strip("'\"")), self._source  # noqa: PTH111 (Path's own raises)
        loading, first_name = self._first
        if name != first_name:  # an adapter and a draft model suit only the model that they were given with
            loading = replace(loading, adapter=None, draft=None)
        loading.fetch(name)
        try:
            self._unload((loading, name))
            with explained_if_slow("Loading the model..."):
                can_think = self.model.chat_format.can_think
            settings = {key: value for key, value in self._settings.items() if can_think or "thinking" not in key}
            self._check(self._chat, settings, *self._images)
        except BaseException:
            self._unload(before)
            raise
        without = ", without the adapter" if before[0].adapter and not loading.adapter else ""
        notice(f"The conversation goes on with {self.model.name}{without}.")
        if self._settings.get("thinking") and not can_think:
            notice("Thinking is off, since this model cannot think.")
        self._settings = settings

    def _unload(self, source: tuple[options.Loading, str | None]) -> None:
        """The next use of `model` loads `source`."""
        model, self._model, self._source = self._model, None, source
        if model is not None:
            model.close()

    def _image(self, argument: str) -> None:
        self._attach(replies.image_part(_typed_path(argument, "/image photo.jpg")))
        notice("The image goes with your next message.")

    def _attach(self, image: _Part) -> None:
        """Every later turn needs the image again, and by then its file may have changed or gone."""
        self.model.chat_stream([replies.user_message([image], "?")], **self._settings).close()
        self._images.append(image["image"].read_bytes())

    def _think(self, argument: str) -> None:
        if argument.lower() not in ("", "on", "off"):
            raise GemletError("Write /think, /think on or /think off.")
        thinking = argument.lower() == "on" if argument else not self._settings.get("thinking")
        self._check(self._chat, self._settings | {"thinking": thinking})
        self._settings = self._settings | {"thinking": thinking}
        notice(f"Thinking is {'on' if thinking else 'off'}.")

    def _save(self, argument: str) -> None:
        path = self._file if self._file and not argument else _chat_path(argument, "/save lease")
        if path != self._file and os.path.lexists(path):
            raise GemletError(f"{path} exists and is not this conversation's file; choose another name.")
        if not path.parent.is_dir():
            raise GemletError(f"There is no folder at {path.parent}.")
        saved_chat.save(path, self._chat, self.model.name)
        self._file = path
        notice(f"Saved to {path}.")

    def _load(self, argument: str) -> None:
        """The model stays, since a file should not be able to start a download."""
        path = _chat_path(argument, "/load lease")
        chat, model_name = saved_chat.load(path)
        self._check(chat, self._settings)
        self._start(chat, path)
        facts = [f"Loaded {path}."]
        if chat.exchanges:
            last = shortened(chat.exchanges[-1].message, 60)
            facts.append(f'It ends with your message {len(chat.exchanges)}, "{last}".')
        if chat.left_out:
            facts.append(f"The model sees nothing up to your message {chat.left_out} and its reply.")
        if chat.system:
            facts.append(f'Its system message is "{shortened(chat.system, 60)}".')
        if model_name != self.model.name:
            facts.append(f"It was held with {shortened(model_name, 200)}; /model switches.")
        notice(" ".join(facts))

    def _check(self, chat: Chat, settings: dict[str, Any], *images: bytes) -> None:
        """Refuses now what would fail the next turn, unless /trim mends it. A stream computes nothing until read."""
        self.model.chat_stream(_messages(Chat(chat.system), _PROBE), **settings).close()
        self.model.count_tokens(_messages(chat, replace(_PROBE, images=images)), **settings)


def _messages(chat: Chat, asked: Exchange) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": chat.system}] if chat.system else []
    for one in [*chat.exchanges[chat.left_out :], asked]:
        images = [{"type": "image", "image": data} for data in one.images]
        messages += [replies.user_message(images, one.message), {"role": "assistant", "content": one.reply}]
    return messages[:-1]


def _arguments(command: str, typed: str) -> Iterable[str]:
    """What Tab offers after a command."""
    if command == "/model":
        return options.model_names()
    if command in ("/image", "/load", "/save"):
        return sorted(glob.glob(f"{glob.escape(typed)}*"))  # noqa: PTH207 (Path's takes no absolute pattern)
    return ("on", "off") if command == "/think" else ()


def _typed_path(text: str, example: str) -> Path:
    """As typed, or as a terminal quotes a file that is dragged onto it."""
    if not text:
        raise GemletError(f"Name a file, as in {example}.")
    forms = (text, text.strip("'\""), re.sub(r"\\(.)", r"\1", text))
    paths = [Path(os.path.expanduser(form)) for form in forms]  # noqa: PTH111 (Path's own raises for an unknown user)
    return next((path for path in paths if path.exists()), paths[1])


def _chat_path(text: str, example: str) -> Path:
    path = _typed_path(text, example)
    return Path(os.path.realpath(path if path.suffix.lower() == ".json" else f"{path}.json"))

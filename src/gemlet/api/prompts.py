"""From what a caller gives (ids, text, messages, text that is still arriving) to the engine's prompts."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.chat import ChatFormat
from gemlet.chat.messages import Message
from gemlet.chat.tools import Tool
from gemlet.engine import Engine, ImageSpan, Job, Prompt
from gemlet.errors import GemletError
from gemlet.fork_guard import unforked
from gemlet.tokenizer import IncrementalPrompt, Tokenizer

# Text that is already there gets this long to arrive, so that the prefix store is searched for all of it at once.
_HEAD_START_SECONDS = 0.25


def is_prompt_list(given: object) -> bool:
    """Numbers are the ids of one prompt, and mappings are the messages of one."""
    if not isinstance(given, Sequence) or isinstance(given, str) or not given:
        return False
    return all(isinstance(item, Sequence | np.ndarray | Iterator) for item in given)


def as_messages(given: str | Sequence[Message]) -> Sequence[Message]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def token_ids(ids: object, vocab_size: int) -> list[int]:
    array: NDArray[Any] = np.empty((0, 0))
    if not isinstance(ids, bytes | bytearray):
        with suppress(ValueError, TypeError):
            array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise GemletError(f"Token ids must be a flat list of whole numbers, not {ids!r:.40}.")
    if len(outside := array[(array < 0) | (array >= vocab_size)]):
        raise GemletError(f"The token id {outside[0]} is outside the model's vocabulary of {vocab_size}.")
    listed: list[int] = array.tolist()
    return listed


class Conversation:
    """Renders messages whose images have been expanded. In the ids, a view is the negative of its number."""

    def __init__(
        self, tokenizer: Tokenizer, chat: ChatFormat, thinking: bool, tools: Sequence[Tool], continue_last: bool
    ) -> None:
        self._tokenizer, self._chat, self._thinking = tokenizer, chat, thinking
        self._tools, self._continue_last = tools, continue_last
        self._views: list[ImageSpan] = []
        self._images: list[list[int | str]] = []

    def add_image(self, items: Iterable[int | str | ImageSpan]) -> None:
        self._images.append([])
        for item in items:
            if isinstance(item, ImageSpan):
                self._views.append(item)
            self._images[-1].append(-len(self._views) if isinstance(item, ImageSpan) else item)

    def render(self, messages: Sequence[Message]) -> list[int]:
        return self._chat.render(
            messages, thinking=self._thinking, images=self._images, tools=self._tools, continue_last=self._continue_last
        )

    def prompt(self, ids: Sequence[int], messages: Sequence[Message] = ()) -> Prompt:
        """With `messages`, `ids` are all of their prompt."""
        items = [self._views[-1 - token] if token < 0 else token for token in ids] if self._views else ids
        if not messages:
            return Prompt(items, complete=False)
        ends = np.cumsum([item.count if isinstance(item, ImageSpan) else 1 for item in items])
        marks = self._tokenizer.turn_end_ids
        boundaries = [int(end) for end, token in zip(ends, ids, strict=True) if token in marks][:-1]
        # In the last message, what comes before the last part is taken to be a document.
        content = messages[-1].get("content")
        if isinstance(content, Sequence) and not isinstance(content, str) and len(content) > 1:
            boundaries.append(int(ends[-1]) - len(self._tokenizer.encode(content[-1].get("text") or "")))
        return Prompt(items, boundaries)


class Opening(NamedTuple):
    pieces: Iterator[str]
    fill: Callable[[str], Sequence[Message]]  # the messages, given all the pieces


def find_opening(messages: Sequence[Message]) -> Opening | None:
    """The iterator that stands for the last message's content, or for the text of its last part."""
    if not isinstance(messages, Sequence) or not messages or not isinstance(last := messages[-1], Mapping):
        return None

    def having(content: Any) -> Sequence[Message]:
        return [*messages[:-1], {**last, "content": content}]

    content = last.get("content")
    if isinstance(content, Iterator):
        return Opening(content, having)
    part = content[-1] if isinstance(content, Sequence) and content else None
    if content and isinstance(part, Mapping) and isinstance(part.get("text"), Iterator):
        return Opening(part["text"], lambda text: having([*content[:-1], {**part, "text": text}]))
    return None


class StreamedPrompt(NamedTuple):
    pieces: Iterator[str]
    growing: IncrementalPrompt
    prompt: Callable[[Sequence[int], bool], Prompt]  # (ids, whether they are all)

    def start(self, engine: Engine, job: Job) -> None:
        """Take the pieces on a thread of their own, since the engine must go on while the iterator blocks."""
        reader = threading.Thread(target=self._read, args=(engine, job), name="gemlet-input", daemon=True)
        reader.start()
        reader.join(_HEAD_START_SECONDS)

    def _read(self, engine: Engine, job: Job) -> None:
        ids: list[int] = []
        given = 0
        try:
            for piece in self.pieces:
                if job.cancelled or job.finish_reason:
                    return
                with unforked():
                    ids += self.growing.feed(piece)
                # An update costs time in proportion to the whole prompt, so a busy engine is not given every one.
                if len(ids) > given and (not job.runnable or len(ids) - given >= min(32, given // 64)):
                    engine.update(job, self.prompt(ids, False))
                    given = len(ids)
            with unforked():
                engine.update(job, self.prompt(self.growing.finish(), True))
        except BaseException as error:
            engine.cancel(job, error)

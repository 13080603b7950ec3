"""Generated ids to text, a token at a time: whole characters, stop strings, and thoughts apart from the answer."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gemlet.chat.calls import CallPiece, CallReader
from gemlet.chat.tools import TRIGGER, Markers
from gemlet.tokenizer.tokenizer import Tokenizer

_CHANNEL_NAME = "thought\n"  # ordinary text that follows the opening marker


@dataclass(frozen=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()


def thought_markers(tokenizer: Tokenizer) -> tuple[int, int] | None:
    """The ids that open and close a thought, if the model has them."""
    opening, closing = tokenizer.control_id("<|channel>"), tokenizer.control_id("<channel|>")
    return None if opening is None or closing is None else (opening, closing)


def in_thought(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether the prompt ends inside a thought."""
    return _open_thought(tokenizer, prompt_ids) is not None


def _open_thought(tokenizer: Tokenizer, ids: Sequence[int]) -> int | None:
    """The index of the marker of a thought that neither its closing marker nor a turn's has ended."""
    markers = thought_markers(tokenizer)
    if markers is None:
        return None
    bounds = {*markers, tokenizer.control_id("<|turn>"), tokenizer.control_id("<turn|>")}
    last = next((index for index in reversed(range(len(ids))) if ids[index] in bounds), None)
    return last if last is not None and ids[last] == markers[0] else None


class ReplyParser:
    """Joined, the deltas depend only on the bytes and markers fed, not on how tokens divide them.

    The exception is the prompted opening of a call, which counts only where a token ends, as it does for the grammar.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        calls: Markers | Literal["prompted"] | None = None,
    ) -> None:
        """`calls` is the syntax of tool calls, if any may come."""
        self._syntax = calls
        self._reader: CallReader | None = None  # from the first call on
        self._opening = ""  # the end of the answer, while it may still grow into a prompted call
        self.stop_string: str | None = None  # the one that stopped it
        self._tokenizer = tokenizer
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        self._markers = thought_markers(tokenizer)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking = False
        self._heading: str | None = None  # the start of a thought, while it may still be the channel's name
        self._heading_given = 0  # characters of it that came from the prompt, and so are no part of the reply
        self._held = ""  # the end of the answer, while it may still grow into a stop string
        start = _open_thought(tokenizer, prompt_ids)
        if start is not None:
            for token in prompt_ids[start:]:
                self.feed(token)
            self._heading_given = len(self._heading or "")

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def feed(self, token: int) -> Delta:
        if self.stopped:
            return Delta()
        if self._markers and token in self._markers:
            self._opening, text = "", self._answer(self._opening) if self._opening else ""
            self._characters.reset()  # a thinking budget can end a thought inside a character
            reasoning = self._release_heading()
            self._thinking = token == self._markers[0]
            self._heading = "" if self._thinking else None
            return Delta(text, reasoning)
        text = self._characters.decode(self._tokenizer.piece(token))
        if self._thinking:
            return Delta(reasoning=self._thought(text))
        native = self._syntax if isinstance(self._syntax, Markers) else None
        if self._reader:
            return Delta(calls=self._reader.quote() if native and token == native.quote else self._reader.read(text))
        opens = native is not None and token == native.opening
        if self._syntax == "prompted":
            text = self._opening + text
            opens, cut = text.endswith(TRIGGER), _start_of_prefix(text, TRIGGER)
            text, self._opening = text[:cut], "" if opens else text[cut:]
        text = self._answer(text)
        if opens and not self.stopped:
            self._reader = CallReader(native is not None)
            text += self.finish().text
        return Delta(text)

    def finish(self) -> Delta:
        """What was held back. The bytes of an unfinished character are dropped."""
        self._characters.reset()
        text = "" if self.stopped else self._answer(self._opening) + self._held
        self._held = self._opening = ""
        return Delta(text, self._release_heading())

    def _thought(self, text: str) -> str:
        if self._heading is None:
            return text
        self._heading += text
        if self._heading.startswith(_CHANNEL_NAME):
            text, self._heading, self._heading_given = self._heading.removeprefix(_CHANNEL_NAME), None, 0
            return text
        return "" if _CHANNEL_NAME.startswith(self._heading) else self._release_heading()

    def _release_heading(self) -> str:
        heading, given = self._heading, self._heading_given
        self._heading, self._heading_given = None, 0
        return "" if heading is None or heading == _CHANNEL_NAME.strip() else heading[given:]

    def _answer(self, text: str) -> str:
        text = self._held + text
        # The match that ends first wins: it is the one that a stream of single characters would meet.
        matches = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            _, start, self.stop_string = min(matches)
            self._held = ""
            return text[:start]
        cut = min((_start_of_prefix(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)

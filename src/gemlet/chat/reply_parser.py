"""Generated ids to text, a token at a time: whole characters, stop strings, thoughts and tool calls."""

import codecs
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemlet.chat.thoughts import open_thought, thought_markers, thought_syntax
from gemlet.chat.tools import TRIGGER, Markers
from gemlet.tokenizer.tokenizer import Tokenizer

_GEMMA_HEAD = re.compile(r"call:([^{]+)\{\Z")
_JSON_HEAD = re.compile(r'"name": "([^"]+)", "arguments": \{\Z')


class CallPiece(NamedTuple):
    name: str | None  # given if this piece begins a call
    arguments: str


@dataclass(frozen=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()


def opens_with_space(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> bool:
    """Whether the reply will begin with a space that is no part of its text.

    Mistral's replies follow "[/INST]" directly, so they begin with the space that sentencepiece puts before any text.
    """
    return tokenizer.space_prefix and "".join(map(tokenizer.name, prompt_ids[-7:])).endswith("[/INST]")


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
        self._calls = calls
        self._reader: _CallReader | None = None  # from the first call on
        self._opening = ""  # the end of the answer, while it may still grow into a prompted call
        self.stop_string: str | None = None  # the one that stopped it
        self._tokenizer = tokenizer
        self._stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        # A control token has no text, so a stop string that is its name stands for the token too.
        self._stop_tokens = {tokenizer.controls[text]: text for text in self._stops if text in tokenizer.controls}
        self._markers = thought_markers(tokenizer)
        syntax = thought_syntax(tokenizer)
        self._full_heading, self._gap = (syntax.heading, syntax.gap) if syntax else ("", "")
        self._padding = " " if opens_with_space(tokenizer, prompt_ids) else ""  # dropped, as far as it comes next
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking = False
        self._heading: str | None = None  # the start of a thought, while it may still be its heading
        self._heading_given = 0  # characters of it that came from the prompt, and so are no part of the reply
        self._held = ""  # the end of the answer, while it may still grow into a stop string
        start = open_thought(tokenizer, prompt_ids)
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
        if token in self._stop_tokens:
            held = self.finish()
            self.stop_string = self.stop_string or self._stop_tokens[token]
            return held
        if self._markers and token in self._markers:
            self._opening, text = "", self._answer(self._opening) if self._opening else ""
            self._characters.reset()  # a thinking budget can end a thought inside a character
            reasoning = self._release_heading()
            self._thinking = token == self._markers[0]
            self._heading = "" if self._thinking else None
            self._padding = self._gap
            return Delta(text, reasoning)
        text = self._unpadded(self._characters.decode(self._tokenizer.piece(token)))
        if self._thinking:
            return Delta(reasoning=self._thought(text))
        native = self._calls if isinstance(self._calls, Markers) else None
        if self._reader:
            return Delta(calls=self._reader.quote() if native and token == native.quote else self._reader.read(text))
        opens = native is not None and token == native.opening
        if self._calls == "prompted":
            text = self._opening + text
            opens, cut = text.endswith(TRIGGER), _start_of_prefix(text, TRIGGER)
            text, self._opening = text[:cut], "" if opens else text[cut:]
        text = self._answer(text)
        if opens and not self.stopped:
            self._reader = _CallReader(native is not None and native.quote is not None)
            text += self.finish().text
        return Delta(text)

    def finish(self) -> Delta:
        """What was held back. The bytes of an unfinished character are dropped."""
        self._characters.reset()
        text = "" if self.stopped else self._answer(self._opening) + self._held
        self._held = self._opening = ""
        return Delta(text, self._release_heading())

    def _unpadded(self, text: str) -> str:
        while text and self._padding:
            if text[0] == self._padding[0]:
                text, self._padding = text[1:], self._padding[1:]
            else:
                self._padding = ""
        return text

    def _thought(self, text: str) -> str:
        if self._heading is None:
            return text
        self._heading += text
        if self._heading.startswith(self._full_heading):
            text = self._heading.removeprefix(self._full_heading)
            self._heading, self._heading_given = None, 0
            return text
        return "" if self._full_heading.startswith(self._heading) else self._release_heading()

    def _release_heading(self) -> str:
        heading, given = self._heading, self._heading_given
        self._heading, self._heading_given = None, 0
        return "" if heading is None or heading == self._full_heading.strip() else heading[given:]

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


class _CallReader:
    """Turns all that follows the first call's opening into names and JSON arguments, a character at a time.

    The text is Gemma's notation, JSON, or one inside the other. The grammar has already made sure of its form.
    """

    def __init__(self, gemma_notation: bool) -> None:
        self._pattern = _GEMMA_HEAD if gemma_notation else _JSON_HEAD
        self._head = ""  # the text since the last call's arguments
        self._open: list[str] = []  # brackets
        self._inside: str | None = None  # "key" (bare), "quotes" (Gemma's), "string" (JSON's) or its "escape"
        self._key_next = False

    def quote(self) -> tuple[CallPiece, ...]:
        self._inside, self._key_next = None if self._inside else "quotes", False
        return (CallPiece(None, '"'),)

    def read(self, text: str) -> tuple[CallPiece, ...]:
        pieces: list[CallPiece] = []
        for character in text:
            if self._open:
                name, before = pieces.pop() if pieces else (None, "")
                pieces.append(CallPiece(name, before + self._convert(character)))
                continue
            self._head += character
            if found := self._pattern.search(self._head):
                self._head = ""
                pieces.append(CallPiece(found[1], self._convert(character)))
        return tuple(pieces)

    def _convert(self, character: str) -> str:
        match self._inside, character:
            case "key", ":":
                self._inside = None
                return '":'
            case "key" | "quotes", _:
                return json.dumps(character, ensure_ascii=False)[1:-1]
            case "string", _:
                self._inside = {'"': None, "\\": "escape"}.get(character, "string")
            case "escape" | None, '"':
                self._inside, self._key_next = "string", False
            case "escape", _:
                self._inside = "string"
            case _, "{" | "[":
                self._open.append(character)
                self._key_next = character == "{"
            case _, "}" | "]":
                self._open.pop()
                self._key_next = False
            case _, ",":
                self._key_next = self._open[-1] == "{"
            case _ if self._key_next and character != " ":
                self._inside, self._key_next = "key", False
                return '"' + character
        return character


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)

"""Tool calls out of a reply, as JSON, a character at a time. The grammar has already made sure of their form."""

import json
import re
from typing import NamedTuple

_NATIVE_HEAD = re.compile(r"call:([^{]+)\{\Z")
_PROMPTED_HEAD = re.compile(r'"name": "([^"]+)", "arguments": \{\Z')


class CallPiece(NamedTuple):
    name: str | None  # given if this piece begins a call
    arguments: str


class CallReader:
    """Reads all that follows the first call's opening: Gemma's notation, JSON, or one inside the other."""

    def __init__(self, native: bool) -> None:
        self._pattern = _NATIVE_HEAD if native else _PROMPTED_HEAD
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

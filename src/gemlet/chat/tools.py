"""Tools as callers declare them, and the three ways in which models call them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemlet.chat.json_values import plain_json
from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import Tokenizer

MOST_TOOLS = 512

# The prompted form. Its trigger stops short of the ">", which tokenizers join with what follows.
TRIGGER, CLOSING = "<tool_call", "\n</tool_call>"

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_MARKERS = (
    ("<|tool_call>", "<tool_call|>", '<|"|>'),  # Gemma 4
    ("<start_function_call>", "<end_function_call>", "<escape>"),  # FunctionGemma
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON Schema; empty if there are none
    strict: bool


class Markers(NamedTuple):
    """The control tokens of a model's own syntax for calls."""

    opening: int
    closing: int
    quote: int


def find_markers(tokenizer: Tokenizer) -> Markers | None:
    """None for a model that has to be prompted."""
    for names in _MARKERS:
        if names[0] in (tokenizer.template or "") and all(name in tokenizer.controls for name in names):
            return Markers(*(tokenizer.controls[name] for name in names))
    return None


def check_name(name: object, where: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise GemletError(f"{where} needs a function name of 1 to 128 letters, digits and _.:/-, not {name!r:.40}.")
    return name


def read_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if isinstance(tools, str) or not isinstance(tools, Sequence) or len(tools) > MOST_TOOLS:
        raise GemletError(f"tools must be a list of at most {MOST_TOOLS} tools.")
    found: dict[str, Tool] = {}
    for number, entry in enumerate(plain_json(list(tools), "tools"), 1):
        where = f"Tool {number}"
        function = entry.get("function") if isinstance(entry, dict) and entry.get("type") == "function" else None
        if not isinstance(function, dict):
            raise GemletError(f'{where} must have the form {{"type": "function", "function": {{"name": ...}}}}.')
        name = check_name(function.get("name"), where)
        description, parameters = function.get("description") or "", function.get("parameters") or {}
        if not isinstance(description, str):
            raise GemletError(f"{where} needs a string as its description.")
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise GemletError(f"{where} needs the JSON Schema of an object as its parameters.")
        if name in found:
            raise GemletError(f"Two tools are named {name}.")
        found[name] = Tool(name, description, parameters, bool(function.get("strict")))
    return list(found.values())


def read_choice(choice: object, tools: list[Tool]) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    if choice is None or choice in ("auto", "none"):
        return [] if choice == "none" else tools, False
    if choice == "required":
        if not tools:
            raise GemletError('tool_choice is "required", but there are no tools.')
        return tools, True
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping):
        raise GemletError('tool_choice must be "auto", "none", "required" or a mapping that names a function.')
    if not (named := [tool for tool in tools if tool.name == function.get("name")]):
        raise GemletError(f"tool_choice names {function.get('name')!r:.40}, which is not among the tools.")
    return named, True


def instructions(tools: Sequence[Tool]) -> str:
    listed = [{"name": x.name, "description": x.description, "parameters": x.parameters} for x in tools]
    return (
        "You can call these functions:\n"
        + "".join(f"{_json(entry)}\n" for entry in listed)
        + "\nTo call one, write exactly this, once for each call:\n"
        + call_text("function name", {"parameter": "value"})
        + "\nThe results will follow in <tool_response> tags. If you need no function, just answer."
    )


def call_text(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{TRIGGER}>\n{_json({'name': name, 'arguments': arguments})}{CLOSING}"


def result_text(name: str, content: str) -> str:
    # Escaped, a result cannot close its own tag.
    body = _json({"name": name, "content": content}).replace("</tool_", "<\\/tool_")
    return f"<tool_response>\n{body}\n</tool_response>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

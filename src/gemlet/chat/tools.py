"""Tools as callers declare them and as templates are given them, and the ways in which models call them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemlet.chat.json_values import plain_json, resolve
from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import Tokenizer

MOST_TOOLS = 512

# The prompted form. Its trigger stops short of the ">", which tokenizers join with what follows.
TRIGGER, CLOSING = "<tool_call", "</tool_call>"

_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
# The tokens of each syntax for calls (opening, closing, quote), and what a template that uses it must contain.
_SYNTAXES = {
    ("<|tool_call>", "<tool_call|>", '<|"|>'): ("<|tool_call>",),  # Gemma 4
    ("<start_function_call>", "<end_function_call>", "<escape>"): ("<start_function_call>",),  # FunctionGemma
    ("<tool_call>", "</tool_call>"): ("<tool_call>", "<tools>", '"arguments":'),  # Qwen
}

# Some of Gemma's templates leave out a parameter that is named like one of these keywords. Such a name gets a mark at
# its end, which is removed from the template's output.
MARK = "\udffe"
_KEYWORDS = ("description", "type", "properties", "required", "nullable")

_MOST_EXPANDED = 256  # references; a few that each use the next twice would otherwise fill any memory
_MOST_DEPTH = 24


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
    quote: int | None = None  # around the strings of Gemma's notation; None if the call is written as JSON


def find_markers(tokenizer: Tokenizer) -> Markers | None:
    """None for a model that has to be prompted."""
    template = tokenizer.template or ""
    for names, signs in _SYNTAXES.items():
        if all(name in tokenizer.controls for name in names) and all(sign in template for sign in signs):
            return Markers(*(tokenizer.controls[name] for name in names))
    return None


def unprompted_opening(tokenizer: Tokenizer) -> int | None:
    """The token with which a prompted model might open a call in its own syntax, which nothing would read."""
    return tokenizer.controls.get("<tool_call>", tokenizer.controls.get("[TOOL_CALLS]"))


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


def declaration(tool: Tool, markers: Markers) -> dict[str, Any]:
    """A tool as a template takes it."""
    function: dict[str, Any] = {"name": tool.name, "description": tool.description}
    if markers.quote is None:
        function["parameters"] = tool.parameters
    elif tool.parameters:
        function["parameters"] = _Reducer(tool.parameters).reduce({"type": "object"} | tool.parameters, ("#",), 0)
    return {"type": "function", "function": function}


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
    return f"{TRIGGER}>\n{_json({'name': name, 'arguments': arguments})}\n{CLOSING}"


def result_text(name: str, content: str) -> str:
    # Escaped, a result cannot close its own tag.
    body = _json({"name": name, "content": content}).replace("</tool_", "<\\/tool_")
    return f"<tool_response>\n{body}\n</tool_response>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class _Reducer:
    """Reduces a schema to what Gemma's templates can print. Calls are still held to the whole schema."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._expanded = root, 0

    def reduce(self, schema: object, inside: tuple[object, ...], depth: int) -> dict[str, Any]:
        """Every schema gets one `type`, and no references or alternatives. `inside` are the references followed."""
        if not isinstance(schema, dict) or depth > _MOST_DEPTH:
            return {"type": "object", "properties": {}} if isinstance(schema, dict) else {"type": "string"}
        node = dict(schema)
        if (reference := node.pop("$ref", None)) is not None:
            self._expanded += 1
            target = resolve(self._root, reference)
            if reference in inside or self._expanded > _MOST_EXPANDED or not isinstance(target, dict):
                target = {"type": "object"}
            return self.reduce(target | node, (*inside, reference), depth + 1)
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(options := node.pop(keyword, None), list):
                others = [x for x in options if isinstance(x, dict) and x.get("type") != "null"]
                nullable = {"nullable": True} if {"type": "null"} in options else {}
                return self.reduce((others[0] if others else {}) | nullable | node, inside, depth + 1)
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if isinstance(kinds := node.get("type"), list):
            node["type"] = next((kind for kind in kinds if kind != "null"), "null")
            node |= {"nullable": True} if "null" in kinds else {}
        if not isinstance(node.get("type"), str):
            node["type"] = "object" if "properties" in node else "array" if "items" in node else "string"
        if node["type"] == "object":
            properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
            node["properties"] = {
                (name + MARK if name in _KEYWORDS else name): self.reduce(x, inside, depth + 1)
                for name, x in properties.items()
            }
        if not isinstance(node.get("required", []), list):
            del node["required"]
        if node.get("items"):
            node["items"] = self.reduce(node["items"], inside, depth + 1)
        return node

"""A tool's schema, reduced to what Gemma's templates can print. Calls are still held to the whole schema."""

from typing import Any

from gemlet.chat.json_values import resolve
from gemlet.chat.tools import Tool

# Some templates leave out a parameter that is named like one of these keywords. A mark that is removed from their
# output hides the likeness.
MARK = "\udffe"
_KEYWORDS = ("description", "type", "properties", "required", "nullable")

_MOST_EXPANDED = 256  # references; a few that each use the next twice would otherwise fill any memory
_MOST_DEPTH = 24


def declaration(tool: Tool) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name, "description": tool.description}
    if tool.parameters:
        function["parameters"] = _Reducer(tool.parameters).reduce({"type": "object"} | tool.parameters, ("#",), 0)
    return {"type": "function", "function": function}


class _Reducer:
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
                name + MARK * (name in _KEYWORDS): self.reduce(x, inside, depth + 1) for name, x in properties.items()
            }
        if not isinstance(node.get("required", []), list):
            del node["required"]
        if node.get("items"):
            node["items"] = self.reduce(node["items"], inside, depth + 1)
        return node

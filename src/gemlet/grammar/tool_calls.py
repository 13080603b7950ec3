"""The grammar of tool calls, in a model's own syntax or in the prompted one."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gemlet.chat.json_values import resolve, standalone
from gemlet.chat.tools import CLOSING, TRIGGER, Markers, Tool
from gemlet.errors import GemletError
from gemlet.grammar.schemas import json_rule, lenient_schema, literal

_BARE_KEY = r"[\w$@.-]+"
_TERMINALS = rf"""
TEXT: /(?s:.+)/
KEY: /{_BARE_KEY}/
INTEGER: /-?(0|[1-9][0-9]*)/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
"""

# The keywords that restrict a value. Any other is an annotation.
_ASSERTIONS = frozenset(
    {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "$dynamicRef", "$recursiveRef"}
    | {"minLength", "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {"multipleOf", "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"}
    | {"properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"}
    | {"maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
)
_KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_SCALARS = {"integer": "INTEGER", "number": "NUMBER", "boolean": '("true" | "false")', "null": '"null"'}
_TYPES = {"string": str, "boolean": bool, "integer": int, "null": type(None)}


def call_grammar(
    tools: Sequence[Tool], markers: Markers | None, *, parallel: bool, triggered: bool, otherwise: str | None = None
) -> str:
    """If `triggered`, it begins after the first call's opening. `otherwise` is a rule for a reply without calls."""
    rules = _Rules()
    tools = [x if x.strict else replace(x, parameters=lenient_schema(x.parameters)) for x in tools]
    if markers:
        opening, closing, head = f"<[{markers.opening}]>", f"<[{markers.closing}]>", "\n"
    else:
        opening, closing, head = literal(TRIGGER), literal(CLOSING), ">\n"
    if markers and markers.quote is not None:
        between = ""
        try:
            calls = [f"{literal('call:' + x.name)} {_GemmaRules(rules, x, markers.quote).arguments()}" for x in tools]
        except RecursionError:
            raise GemletError("A tool's schema has too long a chain of references.") from None
    else:
        between, calls = literal("\n"), []
        closing = literal("}\n") + " " + closing
        for tool in tools:
            arguments = rules.add(json_rule(_object(tool), strict=tool.strict))
            calls.append(literal(f'{head}{{"name": "{tool.name}", "arguments": ') + " " + arguments)
    call = rules.add(f"({' | '.join(calls)}) {closing}")
    start = call if triggered else f"{opening} {call}"
    if parallel:
        start += f" ({between} {opening} {call})*"
    if otherwise:
        start += f" | {rules.add(otherwise)}"
    return f"start: {start}\n{rules}{_TERMINALS}"


def _object(tool: Tool) -> dict[str, Any]:
    """The schema of the arguments. A tool gets only those that it lists, unless it says that it takes others."""
    schema = {"type": "object"} | tool.parameters
    listed, required = schema.get("properties", {}), schema.get("required", [])
    plain = _ASSERTIONS & schema.keys() <= {"type", "properties", "required"}
    if plain and _are_names(required) and isinstance(listed, dict) and listed.keys() >= set(required):
        schema["additionalProperties"] = False
    return schema


class _Rules:
    def __init__(self) -> None:
        self.bodies: list[str] = []

    def add(self, body: str = "") -> str:
        self.bodies.append(body)
        return f"r{len(self.bodies) - 1}"

    def define(self, name: str, body: str) -> None:
        self.bodies[int(name[1:])] = body

    def __str__(self) -> str:
        return "\n".join(f"r{number}: {body}" for number, body in enumerate(self.bodies))


class _GemmaRules:
    """Gemma's notation: bare keys in alphabetical order, and unescaped strings between two quote tokens.

    A value whose schema needs more than these rules can say is written as JSON, which llguidance enforces.
    """

    def __init__(self, rules: _Rules, tool: Tool, quote: int) -> None:
        self._rules, self._tool, self._quote = rules, tool, f"<[{quote}]>"
        self._named: dict[str, str] = {}

    def arguments(self) -> str:
        return self._value(_object(self._tool))

    def _value(self, schema: Any) -> str:
        """The name of a rule. Equal schemas share one, which also ends the recursion of a schema that holds itself."""
        key = json.dumps(schema)
        if key not in self._named:
            self._named[key] = self._rules.add()
            body = self._body({} if schema is True else schema) or self._as_json(schema)
            self._rules.define(self._named[key], body)
        return self._named[key]

    def _body(self, schema: Any) -> str | None:
        if not isinstance(schema, dict):
            return None
        keywords, kind = _ASSERTIONS & schema.keys(), schema.get("type")
        if not keywords:
            return " | ".join(self._value({"type": x}) for x in ("number", "boolean", "null", *_KEYWORDS_BY_TYPE))
        if keywords == {"$ref"}:
            target = resolve(self._tool.parameters, schema["$ref"])
            return None if target is None else self._value(target)
        if keywords == {"anyOf"} or (keywords == {"oneOf"} and not self._tool.strict):
            options = schema[min(keywords)]
            return " | ".join(map(self._value, options)) if isinstance(options, list) else None
        if keywords - {"type"} in ({"enum"}, {"const"}):
            return self._constants(schema["enum"] if "enum" in schema else [schema["const"]], kind)
        if isinstance(kind, list) and _are_names(kind):
            return " | ".join(self._value(_for_type(schema, one)) for one in kind)
        if not isinstance(kind, str) or not keywords <= {"type", *_KEYWORDS_BY_TYPE.get(kind, ())}:
            return None
        builders = {"string": self._string, "array": self._array, "object": self._members}
        return builders[kind](schema) if kind in builders else _SCALARS.get(kind)

    def _constants(self, values: object, kind: object) -> str | None:
        kinds = list(_TYPES) if kind is None else kind if isinstance(kind, list) else [kind]
        types = [python for name, python in _TYPES.items() if name in kinds]
        if not isinstance(values, list) or not all(type(value) in types for value in values):
            return None
        return " | ".join(self._quoted(x) if isinstance(x, str) else literal(json.dumps(x)) for x in values)

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {literal(text) if text else ''} {self._quote}"

    def _string(self, schema: dict[str, Any]) -> str | None:
        if not (bounds := _bounds(schema, "minLength", "maxLength")):
            return None
        least, most = bounds
        text = "TEXT" if least <= 1 and most == "" else f"/(?s:.{{{max(least, 1)},{most}}})/"
        return f"{self._quote} {_optional(text, not least)} {self._quote}"

    def _array(self, schema: dict[str, Any]) -> str | None:
        if not (bounds := _bounds(schema, "minItems", "maxItems")) or not isinstance(schema.get("items", {}), dict):
            return None
        (least, most), item = bounds, self._value(schema.get("items", {}))
        others = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most and int(most) - 1}}}'
        return f'"[" {_optional(f"({item} {others})", not least)} "]"'

    def _members(self, schema: dict[str, Any]) -> str | None:
        listed, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties")
        if not isinstance(listed, dict) or not _are_names(required) or not listed.keys() >= set(required):
            return None
        if not listed and others is not False:
            member = self._rules.add(f'KEY ":" {self._value(True if others is None else others)}')
            return f'"{{" ({member} ("," {member})*)? "}}"'
        if others or False in listed.values():
            return None
        # Built from the last key back: `first` is the members from here on, and `rest` the same after another.
        first: list[str] = []
        rest = ""
        for name in sorted(listed, key=str.lower, reverse=True):
            key = literal(name + ":") if re.fullmatch(_BARE_KEY, name) else self._quoted(name) + ' ":"'
            member = f"{key} {self._value(listed[name])}"
            first = [f"{member} {rest}", *([] if name in required else first)]
            rest = self._rules.add(_optional(f'("," {member})', name not in required) + f" {rest}")
        members = _optional(f"({' | '.join(first)})", not required) if first else ""
        return f'"{{" {members} "}}"'

    def _as_json(self, schema: Any) -> str:
        return json_rule(standalone(self._tool.parameters, schema), strict=self._tool.strict)


def _optional(rule: str, optional: bool) -> str:
    return f"{rule}?" if optional else rule


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _for_type(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    foreign = {keyword for other, keywords in _KEYWORDS_BY_TYPE.items() if other != kind for keyword in keywords}
    return {key: value for key, value in schema.items() if key not in foreign} | {"type": kind}


def _bounds(schema: dict[str, Any], lower: str, upper: str) -> tuple[int, int | str] | None:
    """As a repetition is written, with "" for no upper bound. None if they are no such range."""
    least, most = schema.get(lower, 0), schema.get(upper, "")
    valid = type(least) is int and least >= 0 and (upper not in schema or (type(most) is int and most >= max(least, 1)))
    return (least, most) if valid else None

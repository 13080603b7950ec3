"""A schema as rules of Lark, for what llguidance's own `%json` cannot say: sets, and Gemma's notation."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from gemlet.chat.json_values import map_inner, resolve, standalone
from gemlet.errors import GemletError
from gemlet.grammar.schemas import json_rule, literal, refusal, simplified
from gemlet.grammar.strings import FORMATS, text_patterns

MOST_SET_VALUES = 64  # a rule's parameter has one bit for each

_KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_RANGES = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# A tool that is not strict is not held to these, so they need not stand in the way of its notation.
_UNENFORCED = {"not", "if", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"} | {
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
}
# The keywords that restrict a value. Any other is an annotation.
_ASSERTIONS = frozenset(
    {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "$dynamicRef", "$recursiveRef"}
    | {"patternProperties", "minProperties", "maxProperties"}
).union(_RANGES, _UNENFORCED, *_KEYWORDS_BY_TYPE.values())

_SCALARS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "boolean": '("true" | "false")',
    "null": '"null"',
}
_TYPES = {"string": (str,), "boolean": (bool,), "integer": (int,), "number": (int, float), "null": (type(None),)}


class Rules:
    """Numbered rules and terminals. Two of these can be parts of one grammar if their prefixes differ."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._bodies: dict[str, str] = {}

    def add(self, body: str = "", *, terminal: bool = False, parametric: bool = False) -> str:
        name = f"{self._prefix.upper() if terminal else self._prefix}{len(self._bodies)}"
        self._bodies[name + "::_" if parametric else name] = body.replace("SELF::", f"{name}::") if parametric else body
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def __str__(self) -> str:
        return "\n".join(f"{name} : {body}" for name, body in self._bodies.items())


def schema_rule(schema: dict[str, Any]) -> str:
    """The body of a rule for JSON that fits `schema`, followed by any rules that it uses."""
    rules = Rules("s")
    return f"{json_value(rules, schema, strict=True)}\n{rules}"


def json_value(rules: Rules, schema: dict[str, Any], *, strict: bool) -> str:
    """The name of a rule for JSON that fits `schema`."""
    if '"uniqueItems": true' in json.dumps(schema):
        return _JsonNotation(rules, schema, strict).root()
    return rules.add(json_rule(schema, strict=strict))


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """As llama.cpp reads a schema: an object that lists members gets no others, unless it says that it takes them.

    Where several schemas may describe one object, closing each would contradict the rest, so nothing is closed.
    """
    combined = False

    def visit(node: Any) -> Any:
        nonlocal combined
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        keywords = node.keys() & _ASSERTIONS
        if "allOf" in keywords or (keywords & {"$ref", "anyOf", "oneOf"} and len(keywords - {"type"}) > 1):
            combined = True
        new = map_inner(node, visit)
        if node.get("properties") and only_lists_members(node):
            new["additionalProperties"] = False
        return new

    narrowed: dict[str, Any] = visit(schema)
    return schema if combined else narrowed


def only_lists_members(schema: dict[str, Any]) -> bool:
    """Whether it says no more of an object than what its members are, and which of those are required."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    plain = _ASSERTIONS & schema.keys() <= {"type", "properties", "required"}
    return plain and _are_names(required) and isinstance(listed, dict) and listed.keys() >= set(required)


class _Notation(ABC):
    """A value whose schema needs more than these rules can say is written as JSON, which llguidance enforces."""

    comma: str  # between items and between members

    def __init__(self, rules: Rules, schema: dict[str, Any], strict: bool) -> None:
        self._rules, self._root, self._strict = rules, simplified(schema), strict
        self._named: dict[str, str] = {}

    @abstractmethod
    def _string(self, schema: dict[str, Any]) -> str | None: ...

    @abstractmethod
    def _constant(self, value: object) -> str: ...

    @abstractmethod
    def _key(self, name: str) -> str:
        """With its colon."""

    @abstractmethod
    def _other_key(self, listed: list[str]) -> str:
        """Any key but these, with its colon."""

    def _order(self, names: list[str]) -> list[str]:
        return names

    def root(self) -> str:
        try:
            return self._value(self._root)
        except RecursionError:
            raise GemletError("A schema has too long a chain of references.") from None

    def _value(self, schema: Any) -> str:
        """The name of a rule. Equal schemas share one, which also ends the recursion of a schema that holds itself."""
        key = json.dumps(schema)
        if key not in self._named:
            self._named[key] = self._rules.add()
            body = self._body({} if schema is True else schema)
            self._rules.define(self._named[key], body or json_rule(standalone(self._root, schema), strict=self._strict))
        return self._named[key]

    def _keywords(self, schema: dict[str, Any]) -> set[str]:
        found = schema.keys() & _ASSERTIONS
        return found if self._strict else found - _UNENFORCED

    def _options(self, schema: dict[str, Any]) -> list[Any] | None:
        """The schemas of which a value must fit one, if this says no more than that."""
        keywords, kind = self._keywords(schema), schema.get("type")
        options = None
        if keywords == {"$ref"} and (target := resolve(self._root, schema["$ref"])) is not None:
            options = [target]
        elif keywords == {"anyOf"} or (keywords == {"oneOf"} and not self._strict):
            options = schema[min(keywords)]
        elif keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
            options = schema["allOf"]
        elif isinstance(kind, list) and _are_names(kind) and not keywords & {"enum", "const"}:
            options = [_for_type(schema, one) for one in kind]
        return options if isinstance(options, list) else None

    def _body(self, schema: Any) -> str | None:
        if not isinstance(schema, dict):
            return None
        keywords, kind = self._keywords(schema), schema.get("type")
        if not keywords:
            return " | ".join(self._value({"type": x}) for x in ("number", "boolean", "null", *_KEYWORDS_BY_TYPE))
        if options := self._options(schema):
            return " | ".join(map(self._value, options))
        if values := self._constants(schema):
            return " | ".join(map(self._constant, values))
        if kind is None:  # the type that its keywords are for is surely the one that was meant
            kind = next((name for name, own in _KEYWORDS_BY_TYPE.items() if keywords <= own), None)
        if not isinstance(kind, str) or not keywords <= {"type", *_KEYWORDS_BY_TYPE.get(kind, ())}:
            return None
        builders = {"string": self._string, "array": self._array, "object": self._object}
        return builders[kind](schema) if kind in builders else _SCALARS.get(kind)

    def _constants(self, schema: dict[str, Any]) -> list[Any] | None:
        if self._keywords(schema) - {"type"} not in ({"enum"}, {"const"}):
            return None
        values, kind = schema["enum"] if "enum" in schema else [schema["const"]], schema.get("type")
        kinds = list(_TYPES) if kind is None else kind if isinstance(kind, list) else [kind]
        types = [python for name, pythons in _TYPES.items() if name in kinds for python in pythons]
        return values if isinstance(values, list) and all(type(value) in types for value in values) else None

    def _few_values(self, schema: Any, seen: set[str]) -> list[Any] | None:
        """Every value that fits, if they can be listed. Schemas that were `seen` before add nothing."""
        if not isinstance(schema, dict):
            return None
        if (key := json.dumps(schema)) in seen:
            return []
        seen.add(key)
        if options := self._options(schema):
            found = [self._few_values(option, seen) for option in options]
            return None if None in found else [value for values in found for value in values or ()]
        keywords, kind = self._keywords(schema), schema.get("type")
        if keywords == {"type"} and kind in ("boolean", "null"):
            return [True, False] if kind == "boolean" else [None]
        if keywords == {"type", "minimum", "maximum"} and kind == "integer":
            least, most = schema["minimum"], schema["maximum"]
            if type(least) is int and type(most) is int and most - least < MOST_SET_VALUES:
                return list(range(least, most + 1))
        return self._constants(schema)

    def _array(self, schema: dict[str, Any]) -> str | None:
        items, leading = schema.get("items", {}), schema.get("prefixItems", [])
        if not (bounds := _bounds(schema, "minItems", "maxItems")) or not isinstance(items, dict | bool):
            return None
        least, most = bounds
        if "uniqueItems" in schema:
            if not leading and (body := self._set(items, least, most)):
                return f'"[" {body} "]"'
            if self._strict:
                return None
        if leading:  # only a tuple, of one length
            if not isinstance(leading, list) or not least == most == len(leading):
                return None
            return '"[" ' + f" {self.comma} ".join(map(self._value, leading)) + ' "]"'
        if items is False:
            return None
        item = self._value(items)
        others = "" if most == 1 else f"({self.comma} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return f'"[" {_optional(f"({item} {others})", not least)} "]"'

    def _set(self, items: Any, least: int, most: int | None) -> str | None:
        """Items in any order, none twice. The rule's parameter has the bits of those that have been written."""
        # To JSON, 1 and 1.0 are one value, and true is another.
        values = list({(x is True, x is False, x): x for x in self._few_values(items, set()) or ()}.values())
        if not max(least, 1) <= len(values) <= MOST_SET_VALUES:
            return None
        room = f"bit_count_le(_, {min(most or len(values), len(values)) - 1})"
        written = [self._rules.add(self._constant(value)) for value in values]
        more = [f"{self.comma} {x} SELF::set_bit({n}) %if and(bit_clear({n}), {room})" for n, x in enumerate(written)]
        rest = self._rules.add("\n  | ".join([f'"" %if bit_count_gt(_, {max(least - 1, 0)})', *more]), parametric=True)
        return _optional("(" + " | ".join(f"{x} {rest}::{1 << n:#x}" for n, x in enumerate(written)) + ")", not least)

    def _object(self, schema: dict[str, Any]) -> str | None:
        listed, required = schema.get("properties", {}), schema.get("required", [])
        if not isinstance(listed, dict) or not _are_names(required):
            return None
        # An object gets only the members that it lists, if it lists any and does not ask for others.
        extra = schema.get("additionalProperties", not listed or not listed.keys() >= set(required))
        listed = listed | {name: extra for name in required if name not in listed}
        if any(listed[name] is False for name in required):
            return None
        other = others = ""
        if extra is not False:
            other = self._rules.add(f"{self._other_key(list(listed))} {self._value(extra)}")
            others = f"({self.comma} {other})*"
        # Built from the last key back: `first` is the members from here on, and `rest` the same after another.
        first: list[str] = []
        rest = ""
        for name in reversed(self._order([name for name in listed if listed[name] is not False])):
            member = f"{self._key(name)} {self._value(listed[name])} {others} {rest}"
            first = [member, *([] if name in required else first)]
            rest = self._rules.add(f"{self.comma} {member}" + ("" if name in required else f" | {rest}"))
        if other:
            first.append(f"{other} {others} {rest}")
        members = _optional(f"({' | '.join(first)})", not required) if first else ""
        return f'"{{" {members} "}}"'

    def _except(self, pattern: str, texts: list[str]) -> str:
        excluded = f" & ~({' | '.join(map(literal, texts))})" if texts else ""
        return self._rules.add(f"/{pattern}/{excluded}", terminal=True)


class _JsonNotation(_Notation):
    """JSON in the layout of `json_rule`."""

    comma = '", "'

    def _string(self, schema: dict[str, Any]) -> None:
        return None

    def _constant(self, value: object) -> str:
        return literal(json.dumps(value, ensure_ascii=False))

    def _key(self, name: str) -> str:
        return literal(_json_key(name))

    def _other_key(self, listed: list[str]) -> str:
        return self._except(r'"[^"\\\x00-\x1f]*": ', list(map(_json_key, listed)))


class GemmaNotation(_Notation):
    """Gemma's notation: bare keys in alphabetical order, and unescaped strings between two quote tokens."""

    comma = '","'
    _BARE_KEY = r"[\w$@.\/-][\w$@.\/ +*#-]*"

    def __init__(self, rules: Rules, schema: dict[str, Any], strict: bool, quote: int) -> None:
        super().__init__(rules, schema, strict)
        self._quote = f"<[{quote}]>"

    def _string(self, schema: dict[str, Any]) -> str | None:
        if not self._strict and str(schema.get("format")) not in FORMATS:
            schema = {key: value for key, value in schema.items() if key != "format"}
        bounds, patterns = _bounds(schema, "minLength", "maxLength"), text_patterns(schema)
        if bounds is None or patterns is None:
            return None
        least, most = bounds
        if not patterns:
            text = _optional(f"/(?s:.{{{max(least, 1)},{most or ''}}})/", not least)
            return f"{self._quote} {text} {self._quote}"
        if bounds != (0, None):
            patterns.append(f"/(?s:.{{{least},{most or ''}}})/")
        if refusal(f"TEXT\nTEXT: {' & '.join(patterns)}"):
            return None
        return f"{self._quote} {self._rules.add(' & '.join(patterns), terminal=True)} {self._quote}"

    def _constant(self, value: object) -> str:
        if not isinstance(value, str):
            return literal(json.dumps(value))
        return f"{self._quote} {literal(value) if value else ''} {self._quote}"

    def _key(self, name: str) -> str:
        return literal(name + ":") if re.fullmatch(self._BARE_KEY, name) else self._constant(name) + ' ":"'

    def _other_key(self, listed: list[str]) -> str:
        return self._except(self._BARE_KEY + ":", [name + ":" for name in listed])

    def _order(self, names: list[str]) -> list[str]:
        return sorted(names, key=str.lower)


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _json_key(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) + ": "


def _optional(rule: str, optional: bool) -> str:
    return f"{rule}?" if optional else rule


def _for_type(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    foreign = {keyword for other, keywords in _KEYWORDS_BY_TYPE.items() if other != kind for keyword in keywords}
    if kind not in ("integer", "number"):
        foreign |= _RANGES
    return {key: value for key, value in schema.items() if key not in foreign} | {"type": kind}


def _bounds(schema: dict[str, Any], lower: str, upper: str) -> tuple[int, int | None] | None:
    """The least and the most, if there is a most. None if they are no range that a repetition can have."""
    least, most = schema.get(lower, 0), schema.get(upper)
    valid = type(least) is int and least >= 0 and (upper not in schema or (type(most) is int and most >= max(least, 1)))
    return (least, most) if valid else None

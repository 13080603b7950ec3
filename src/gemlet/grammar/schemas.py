"""JSON Schemas, patterns and choices as grammars, in llguidance's dialect of Lark.

A schema that llguidance would refuse is first rewritten, where that can be done.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gemlet.chat.json_values import MOST_CHARACTERS, inner_values, map_inner, plain_json, resolve, standalone
from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import check_text

# One fixed layout: whitespace cannot run on, and punctuation is forced together with the names around it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# The keywords of a group are kept or dropped together.
_KEYWORD_GROUPS = (
    {"type"},
    {"pattern"},
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    {"patternProperties", "additionalProperties"},
)
_MOST_PROOFS = 256  # each compiles a schema; a `oneOf` that is left as it was is refused
MOST_REFERENCE_LEVELS = 1000

# Pydantic's own formats, as the patterns that they mean. Any text can be a path, bytes or a secret.
_PYDANTIC_FORMATS = dict.fromkeys(("path", "file-path", "directory-path", "binary", "password"), "") | {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    "base64url": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}==|[A-Za-z0-9_-]{3}=)?$",
}


def json_rule(schema: Mapping[str, Any], *, strict: bool = True) -> str:
    """Unless `strict`, keywords that cannot be enforced are passed over."""
    schema = simplified(dict(schema))
    _check_references(schema)
    options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}

    def rule(schema: Mapping[str, Any]) -> str:
        return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)

    text = rule(schema)
    if strict and '"oneOf"' in text and "oneOf constraints" in refusal(text):
        return rule(_OneOfRewriter(schema).rewrite(dict(schema)))
    return text


def simplified(node: Any) -> Any:
    """The same schema without keywords that llguidance would refuse, where they mean nothing or have another form."""
    if isinstance(node, list):
        return [simplified(item) for item in node]
    if not isinstance(node, dict):
        return node
    new = map_inner(node, simplified)
    if new.get("uniqueItems") is False or new.get("maxItems") in (0, 1):
        new.pop("uniqueItems", None)
    pattern = _PYDANTIC_FORMATS.get(str(new.get("format")))
    if pattern == "" or (pattern and "pattern" not in new):
        del new["format"]
        if pattern:
            new["pattern"] = pattern
    return new


def _check_references(schema: dict[str, Any]) -> None:
    """llguidance follows references by recursion, each once, and too long a chain would end the process."""
    depths: dict[str, int] = {}
    level: list[Any] = [schema]
    depth = -2  # a definition begins two levels down
    while level:
        depths |= {str(x["$ref"]): max(depth, 1) for x in level if isinstance(x, dict) and "$ref" in x}
        level, depth = inner_values(level), depth + 1
    if sum(depths.values()) > MOST_REFERENCE_LEVELS:
        raise GemletError(f"A schema's references may be {MOST_REFERENCE_LEVELS:,} levels deep in all; this has more.")


def literal(text: str) -> str:
    # Lark's strings are JSON's, except that DEL must be escaped too.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_rule(pattern: object) -> str:
    from llguidance import regex_to_lark

    if not isinstance(pattern, str) or not 0 < len(pattern) <= MOST_CHARACTERS:
        raise GemletError(f"regex must be a string of 1 to {MOST_CHARACTERS:,} characters.")
    return f"/{regex_to_lark(check_text(pattern), '')}/"


def choices_rule(choices: object) -> str:
    if isinstance(choices, str) or not isinstance(choices, Sequence) or not choices:
        raise GemletError("choices must be a list of at least one string.")
    texts = plain_json([check_text(choice) for choice in choices], "choices")
    # As one terminal, any number of them is a single automaton.
    return "CHOICE\nCHOICE: " + " | ".join(map(literal, texts))


def after_space(lark: str) -> str:
    """The grammar of a space followed by whatever `lark` accepts."""
    return re.sub(r"(?m)^start:", 'start: " " after_space\nafter_space:', lark, count=1)


def lenient_schema(root: dict[str, Any]) -> dict[str, Any]:
    """Drops what llguidance refuses even when lenient, so that one odd tool does not fail a whole request."""

    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        kept = map_inner(node, visit)
        if "$ref" in kept and resolve(root, kept["$ref"]) is None:
            del kept["$ref"]
        for group in _KEYWORD_GROUPS:
            # additionalProperties is never the cause. It goes with the patterns, or it would forbid their keys.
            alone = {key: kept[key] for key in (group | {"type"}) - {"additionalProperties"} if key in kept}
            if group & alone.keys() and not _compiles(alone):
                kept = {key: value for key, value in kept.items() if key not in group}
        return kept

    return root if _compiles(root) else dict(visit(root))


def _compiles(schema: dict[str, Any]) -> bool:
    return not refusal(json_rule(schema, strict=False))


def refusal(rule: str) -> str:
    """Why llguidance cannot compile a rule, or "" if it can."""
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(f"start: {rule}")


class _OneOfRewriter:
    """Turns `oneOf` into `anyOf`, since a grammar cannot count how many branches a value fits.

    Each branch is narrowed until it provably fits no other, and then "any of them" means "exactly one".
    """

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._proofs = root, 0

    def rewrite(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.rewrite(item) for item in node]
        if not isinstance(node, dict):
            return node
        new = map_inner(node, self.rewrite)
        if isinstance(branches := node.get("oneOf"), list) and "anyOf" not in node:
            around = {key: node[key] for key in ("type", "required", "properties") if key in node}
            limits = [self._limits(around, x, branches[:n] + branches[n + 1 :]) for n, x in enumerate(branches)]
            if None not in limits:
                new["anyOf"] = [
                    {"allOf": [x, *more]} for x, more in zip(new.pop("oneOf"), filter(None, limits), strict=True)
                ]
        return new

    def _limits(self, around: dict[str, Any], branch: Any, others: list[Any]) -> list[Any] | None:
        """What keeps `branch` from fitting any of `others`, or None if nothing was found."""
        limits: list[Any] = [True]
        own, needed = self._names(branch)
        for other in others:
            listed, required = self._names(other)
            # Leave out what the other requires, or else include what the two describe differently.
            absent = [x for x in required if x not in (*needed, *self._names(around)[1])]
            tries = [
                {},
                *({"properties": {x: False}} for x in absent),
                *({"required": [x]} for x in own if x in listed),
            ]
            limit = next((x for x in tries if self._impossible(around, branch, *limits, x, other)), None)
            if limit is None:
                return None
            limits.append(limit)
        return limits

    def _names(self, schema: Any) -> tuple[list[str], list[str]]:
        """The properties that a schema lists, and those that it requires."""
        if isinstance(schema, dict) and "$ref" in schema:
            schema = resolve(self._root, schema["$ref"])
        if not isinstance(schema, dict):
            return [], []
        listed, required = schema.get("properties"), schema.get("required")
        names = [*listed] if isinstance(listed, dict) else []
        return names, [*map(str, required)] if isinstance(required, list) else []

    def _impossible(self, *parts: Any) -> bool:
        self._proofs += 1
        if self._proofs > _MOST_PROOFS:
            return False
        # Passing over keywords only widens a schema, so what is impossible then is impossible with them.
        schema = standalone(self._root, *parts) | {"x-guidance": {"lenient": True, "coerce_one_of": True}}
        return "Unsatisfiable schema" in refusal(f"%json {json.dumps(schema)}").partition("\n")[0]

"""JSON that callers give: checking it, and walking the parts of a schema, including those that `$ref` points to."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from gemlet.errors import GemletError
from gemlet.tokenizer.tokenizer import check_text

MOST_DEPTH = 100  # llguidance reads no JSON that is nested much deeper
MOST_CHARACTERS = 1_000_000

_BY_NAME = ("properties", "patternProperties", "definitions", "$defs")
_NESTED = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def plain_json(value: object, subject: str) -> Any:
    """A copy made only of JSON's types, within the limits."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_dict)
        copy = json.loads(check_text(text))
    except (TypeError, ValueError, RecursionError):
        raise GemletError(f"{subject} holds something that JSON cannot express.") from None
    if len(text) > MOST_CHARACTERS:
        raise GemletError(f"{subject} is longer than {MOST_CHARACTERS:,} characters.")
    level = [copy]
    for _ in range(MOST_DEPTH):
        level = inner_values(level)
    if level:
        raise GemletError(f"{subject} is nested more than {MOST_DEPTH} deep.")
    return copy


def inner_values(level: list[Any]) -> list[Any]:
    """All that lies directly inside any of these values."""
    return [x for y in level if isinstance(y, dict | list) for x in (y.values() if isinstance(y, dict) else y)]


def salvaged(text: str) -> dict[str, Any]:
    """As much as can be read of a JSON object that may have been cut off, or be past the limits."""
    from pydantic_core import from_json

    try:
        value = plain_json(from_json(text, allow_partial="trailing-strings"), "It")
    except (ValueError, GemletError):
        return {}
    return value if isinstance(value, dict) else {}


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)


def map_inner(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy in which `change` has replaced each schema, or list of schemas, that lies directly inside."""
    new = schema | {key: change(schema[key]) for key in _NESTED if key in schema}
    for key in _BY_NAME:
        if isinstance(schema.get(key), dict):
            new[key] = {name: change(value) for name, value in schema[key].items()}
    return new


def resolve(root: Mapping[str, Any], reference: object) -> Any:
    """What a reference points to within `root`, or None."""
    if not _is_local(reference):
        return None
    node: Any = root
    for step in str(reference).split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def standalone(root: Mapping[str, Any], *parts: Any) -> dict[str, Any]:
    """A schema that asks for all of `parts`, whose references point into `root`."""
    unnamed = [_unnamed(part) for part in parts]
    moved = _moved(unnamed)
    return {"allOf": moved} | ({} if moved == unnamed else {"$defs": {"root": _moved(_unnamed(root))}})


def _unnamed(schema: Any) -> Any:
    """An id would change what the references inside a schema are relative to."""
    if not isinstance(schema, Mapping):
        return schema
    return {key: value for key, value in schema.items() if key not in ("$id", "id", "$schema")}


def _is_local(reference: object) -> bool:
    return isinstance(reference, str) and reference.split("/")[0] == "#"


def _moved(node: Any) -> Any:
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _moved(value) for key, value in node.items()}
    if _is_local(node.get("$ref")):
        moved["$ref"] = "#/$defs/root" + node["$ref"][1:]
    return moved

"""A schema without what llguidance refuses even when lenient, so that one odd tool does not fail a whole request."""

from typing import Any

from gemlet.chat.json_values import map_inner, resolve
from gemlet.grammar.schemas import json_rule

# The keywords of a group are kept or dropped together.
_GROUPS = (
    {"type"},
    {"pattern"},
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    {"patternProperties", "additionalProperties"},
)


def loosened(root: dict[str, Any]) -> dict[str, Any]:
    def visit(node: Any) -> Any:
        if isinstance(node, list):
            return [visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        kept = map_inner(node, visit)
        if "$ref" in kept and resolve(root, kept["$ref"]) is None:
            del kept["$ref"]
        for group in _GROUPS:
            # additionalProperties is never the cause. It goes with the patterns, or it would forbid their keys.
            alone = {key: kept[key] for key in (group | {"type"}) - {"additionalProperties"} if key in kept}
            if group & alone.keys() and not _compiles(alone):
                kept = {key: value for key, value in kept.items() if key not in group}
        return kept

    return root if _compiles(root) else dict(visit(root))


def _compiles(schema: dict[str, Any]) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: {json_rule(schema, strict=False)}")

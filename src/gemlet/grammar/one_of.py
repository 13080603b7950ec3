"""`oneOf` over objects that may overlap, which a grammar cannot count.

Each branch is narrowed until it provably fits no other, and then "any of them" means "exactly one".
"""

import json
from collections.abc import Mapping
from typing import Any

from gemlet.chat.json_values import map_inner, resolve, standalone

_MOST_PROOFS = 256  # each compiles a schema; a `oneOf` that is left as it was is refused


def separate_branches(schema: Mapping[str, Any]) -> Any:
    return _Separator(schema).rewrite(dict(schema))


class _Separator:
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
        from llguidance import LLMatcher

        self._proofs += 1
        if self._proofs > _MOST_PROOFS:
            return False
        # Passing over keywords only widens a schema, so what is impossible then is impossible with them.
        schema = standalone(self._root, *parts) | {"x-guidance": {"lenient": True, "coerce_one_of": True}}
        return (
            "Unsatisfiable schema"
            in LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}").partition("\n")[0]
        )

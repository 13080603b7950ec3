"""`$ref` within one schema."""

from collections.abc import Mapping
from typing import Any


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
    kept = {key: value for key, value in root.items() if key not in ("$id", "id", "$schema")}
    moved = _moved(list(parts))
    return {"allOf": moved} | ({} if moved == list(parts) else {"$defs": {"root": _moved(kept)}})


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

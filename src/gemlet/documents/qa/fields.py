"""A record's schema, as the fields that are asked for one by one."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from gemlet.chat.json_values import MOST_DEPTH
from gemlet.errors import GemletError

VERBATIM = "x-verbatim"
_BESIDE_VERBATIM = {VERBATIM, "type", "title", "description", "examples", "default", "$comment"}

Schema = Mapping[str, Any]


class FieldSpec(NamedTuple):
    name: str
    about: str  # the question that is asked for it
    schema: dict[str, Any] | None  # of an object with only this field; None for a verbatim one
    own: Schema  # the field's, with its references followed
    root: Schema  # the record's

    @property
    def closed(self) -> bool:
        """Whether its value is chosen from a list."""
        return "enum" in self.own or "const" in self.own

    @property
    def item(self) -> Schema | None:
        """The schema of a list's items."""
        if self.own.get("type") != "array" or "prefixItems" in self.own:
            return None
        item = resolved(self.own.get("items"), self.root) or {"type": "string"}
        return {**item, VERBATIM: True} if self.own.get(VERBATIM) else item

    def among(self, figures: Iterable[Decimal]) -> "FieldSpec":
        """A plain number can then be only one of these. Any other field is left as it is."""
        kind = self.own.get("type")
        if kind not in ("integer", "number") or self.own.keys() - _BESIDE_VERBATIM:
            return self
        numbers = [int(one) if one == int(one) else float(one) for one in figures]
        allowed = {"enum": [*dict.fromkeys(one for one in numbers if kind == "number" or one == int(one)), None]}
        return self._replace(schema={**(self.schema or {}), "properties": {self.name: allowed}})

    def with_some_items(self, most: int) -> dict[str, Any]:
        """The schema for the part of a list that one clause gives."""
        return _alone(self.name, {"type": "array", "items": self.item, "minItems": 1, "maxItems": most}, self.root)


def field_specs(schema: object) -> list[FieldSpec]:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    if not isinstance(schema, Mapping) or not isinstance(properties, Mapping) or not properties:
        raise GemletError('The schema must be a JSON Schema of an object, with its fields under "properties".')
    fields = []
    for name, field in properties.items():
        if not isinstance(field, Mapping):
            raise GemletError(f"The schema of the field {name!r:.40} must be an object.")
        about = str(field.get("description") or field.get("title") or str(name).replace("_", " "))
        spec = FieldSpec(
            name, about, _alone(name, {"anyOf": [field, {"type": "null"}]}, schema), resolved(field, schema), schema
        )
        _check_verbatim(name, spec.item or spec.own, schema, listed=spec.item is not None)
        fields.append(spec._replace(schema=None) if spec.own.get(VERBATIM) and not spec.item else spec)
    return fields


def resolved(schema: object, root: Schema) -> dict[str, Any]:
    """What a schema says beyond a `$ref`, and beside null: every value here may be null anyway."""
    own = dict(schema) if isinstance(schema, Mapping) else {}
    for _ in range(MOST_DEPTH):
        choices = own.get("anyOf")
        others = [one for one in choices if one != {"type": "null"}] if isinstance(choices, list) else []
        if isinstance(kinds := own.get("type"), list) and len(kinds) == 2 and "null" in kinds:
            own["type"] = kinds[kinds[0] == "null"]
        elif len(others) == 1 and isinstance(others[0], Mapping):
            del own["anyOf"]
            own = {**others[0], **own}
        elif target := _target(own.get("$ref"), root):
            del own["$ref"]
            own = {**target, **own}
        else:
            break
    return own


def _target(reference: object, root: Schema) -> Schema | None:
    match reference.split("/") if isinstance(reference, str) else None:
        case ["#", ("$defs" | "definitions") as group, name] if isinstance(root.get(group), Mapping):
            return target if isinstance(target := root[group].get(name), Mapping) else None
    return None


def _check_verbatim(name: str, own: Schema, root: Schema, *, listed: bool) -> None:
    """A field may be verbatim, and so may a list's item, and a property of such an item."""
    if own.get(VERBATIM):
        if own.keys() - _BESIDE_VERBATIM or own.get("type", "string") != "string":
            raise GemletError(
                f"A verbatim value, as in the field {name!r:.40}, must be a string with no other constraint."
            )
    elif listed and isinstance(properties := own.get("properties"), Mapping):
        for inner in properties.values():
            _check_verbatim(name, resolved(inner, root), root, listed=False)
    elif any(one.get(VERBATIM) or resolved(one, root).get(VERBATIM) for one in _mappings(own)):
        raise GemletError(
            f"{VERBATIM} goes on a field, a list's items or their properties, but lies deeper in {name!r:.40}."
        )


def _alone(name: str, field: Schema, root: Schema) -> dict[str, Any]:
    shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
    alone = {"type": "object", "additionalProperties": False, "properties": {name: field}, "required": [name], **shared}
    return dict(_unmarked(alone))


def _unmarked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _unmarked(inner) for key, inner in value.items() if key != VERBATIM}
    return list(map(_unmarked, value)) if isinstance(value, list) else value


def _mappings(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _mappings(inner)

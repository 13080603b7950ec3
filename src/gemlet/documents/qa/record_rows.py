"""Records as the rows of JSON that are printed and journalled, and as CSV."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from gemlet.documents.qa.journal import Row
from gemlet.documents.qa.records import as_text
from gemlet.documents.qa.results import Citation, Coverage, Field, Record, place_json
from gemlet.plaintext import csv_line

_CELLS = ("value", "quote", "page", "location", "check")


def row_of(record: Record, *, passages: bool = False) -> Row:
    """With `passages`, each quote comes with the text around it."""

    def entry(field: Field) -> dict[str, Any]:
        around = {"passage": field.citation.passage} if passages and field.citation else {}
        return {"value": field.value, **place_json(field.citation), **around, "support": field.support}

    fields = {
        name: entry(field)
        | {"check": field.check, "cut": field.cut, "doubts": field.doubts}
        | {
            "items": [entry(one) | {"doubts": one.doubts} for one in field.items],
            "conflicts": list(map(entry, field.conflicts)),
        }
        for name, field in record.fields.items()
    }
    about = {"coverage": asdict(record.coverage), "warnings": record.warnings, "model": record.model}
    return {"file": record.file, "fields": fields, **about, "files": record.files, "title": record.title}


def record_of(row: Row) -> Record:
    """The rows of earlier versions lack some keys."""

    def field(entry: Mapping[str, Any]) -> Field:
        own = [entry.get(key, []) for key in ("check", "doubts")]
        items, conflicts = (list(map(field, entry.get(key, []))) for key in ("items", "conflicts"))
        cut, support = entry.get("cut", False), entry.get("support", 0.0)
        return Field(entry["value"], citation_in(entry, row["file"]), own[0], cut, support, own[1], items, conflicts)

    fields = {name: field(entry) for name, entry in row["fields"].items()}
    rest = row.get("model", ""), row.get("files", []), row.get("title", "")
    return Record(row["file"], fields, Coverage(**row["coverage"]), row["warnings"], *rest)


def citation_in(entry: Mapping[str, Any], file: str = "") -> Citation | None:
    if (quote := entry.get("quote")) is None:
        return None
    place = entry.get("file") or file, entry.get("page"), entry.get("location") or ""
    return Citation(*place, quote, entry.get("passage") or quote)


def csv_header(names: Sequence[str]) -> str:
    """Scores come last, so that the other columns keep the places that programs know them by."""
    columns = [name if cell == "value" else f"{name}.{cell}" for name in names for cell in _CELLS]
    return csv_line(["file", *columns, "warnings", *(f"{name}.support" for name in names)])


def csv_record(row: Row) -> str:
    cells = []
    for field in row["fields"].values():
        notes = [*field["check"], *(f"conflicts with {as_text(one['value'])}" for one in field.get("conflicts", ()))]
        shown = field | {"check": "; ".join([*notes, "cut by the token limit"] if field["cut"] else notes)}
        if items := field.get("items"):
            shown |= {cell: "\n".join(" ".join(str(one[cell] or "").split()) for one in items) for cell in _CELLS[1:4]}
        cells += [shown[cell] for cell in _CELLS]
    scores = [field.get("support") for field in row["fields"].values()]
    return csv_line(["\n".join(row.get("files") or [row["file"]]), *cells, " ".join(row["warnings"]), *scores])

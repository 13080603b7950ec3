"""Many records: the file from which an interrupted batch goes on, and records as JSON Lines or CSV."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gemlet.checkpoint.home import home, private_folder
from gemlet.checkpoint.identity import fingerprint
from gemlet.documents.answering.extracting import extract, wanted_fields
from gemlet.documents.answering.prompts import OnProgress
from gemlet.documents.answering.results import Record
from gemlet.documents.reading import load, read_bytes
from gemlet.errors import GemletError
from gemlet.plaintext import csv_line

if TYPE_CHECKING:
    from gemlet.api import Model

VERSION = 1
Row = dict[str, Any]  # a record as it is printed

_CELLS = ("value", "quote", "page", "location", "check")


def row_of(record: Record) -> Row:
    fields = {}
    for name, field in record.fields.items():
        place = {key: getattr(field.citation, key, None) for key in ("quote", "page", "location")}
        fields[name] = {"value": field.value, **place, "check": field.check, "cut": field.cut}
    return {"file": record.file, "fields": fields, "coverage": asdict(record.coverage), "warnings": record.warnings}


def _is_row(row: object) -> bool:
    match row:
        case {"fields": dict(fields), "coverage": {"method": str()}, "warnings": list(notes)}:
            return all(map(_is_field, fields.values())) and all(isinstance(note, str) for note in notes)
    return False


def _is_field(field: object) -> bool:
    match field:
        case {"value": _, "quote": _, "page": _, "location": _, "check": list(check), "cut": bool()}:
            return all(isinstance(item, str) for item in check)
    return False


def contents(path: Path) -> tuple[bytes, str]:
    """With their SHA-256, which is thus of the very bytes that a record is made from."""
    if not path.is_file():  # a pipe could not be read again to resume
        raise GemletError(f"{path} is not an ordinary file.")
    return (data := load(path)), hashlib.sha256(data).hexdigest()


class Identity(NamedTuple):
    weights: str
    adapter: str  # empty if there is none


@dataclass(frozen=True)
class Extractor:
    """All that turns a file's contents into a row, in this process or in a worker."""

    model: "Model"
    schema: dict[str, Any]
    budget: int
    whole: bool
    password: str | None
    max_tokens: int

    def __post_init__(self) -> None:
        for field in wanted_fields(self.schema):  # one that cannot be enforced is one error, not one for each file
            self.model.generate_stream("{", schema=field.schema).close()

    def identity(self) -> Identity:
        adapter = self.model._adapter
        return Identity(fingerprint(self.model._checkpoint), adapter.fingerprint if adapter else "")

    def row(self, name: str, data: bytes, on_progress: OnProgress | None = None) -> Row:
        document = read_bytes(data, name, self.password)
        reading: dict[str, Any] = {"budget": self.budget, "whole": self.whole, "max_tokens": self.max_tokens}
        return row_of(extract(self.model, self.schema, document, on_progress=on_progress, **reading))


class Journal:
    """A line for each finished record. Lines stand alone, so a torn or foreign one costs only its own record."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[tuple[str, str], Row] = {}
        with suppress(OSError):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError, KeyError, RecursionError):
                    entry = json.loads(line)
                    row = entry["record"]
                    if entry["version"] == VERSION and entry["check"] == _digest(row) and _is_row(row):
                        self._rows[row["file"], entry["sha256"]] = row

    @classmethod
    def of(cls, settings: object) -> "Journal":
        """`settings` is all that decides a batch's records, besides the contents of its files."""
        return cls(home() / "extract" / f"{_digest(settings)}.jsonl")

    def find(self, file: str, sha256: str) -> Row | None:
        return self._rows.get((file, sha256))

    def add(self, sha256: str, row: Row) -> None:
        entry = {"version": VERSION, "sha256": sha256, "check": _digest(row), "record": row}
        private_folder(self._path.parent)
        with open(self._path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(b"\n" + json.dumps(entry).encode())  # the newline ends any torn line before it
            file.flush()
            os.fsync(file.fileno())

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def csv_header(names: Iterable[str]) -> str:
    columns = [name if cell == "value" else f"{name}.{cell}" for name in names for cell in _CELLS]
    return csv_line(["file", *columns, "warnings"])


def csv_record(row: Row) -> str:
    cells = []
    for field in row["fields"].values():
        check = "; ".join([*field["check"], *["cut by the token limit"] * field["cut"]])
        cells += [(field | {"check": check})[cell] for cell in _CELLS]
    return csv_line([row["file"], *cells, " ".join(row["warnings"])])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]

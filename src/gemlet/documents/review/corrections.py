"""Reading back a sheet that a person has corrected."""

import csv
import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from openpyxl import load_workbook
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape

from gemlet.datasets.records import read_text
from gemlet.documents.loader import load
from gemlet.documents.qa.fields import FieldSpec, Schema, field_specs
from gemlet.documents.readers import MOST_EXPANDED
from gemlet.documents.retrieval.terms import fold
from gemlet.documents.review.sheets import ABOUT, VERSION, digest_of
from gemlet.errors import GemletError
from gemlet.plaintext import table_rows

_YES, _NO = ("true", "yes", "y", "1", "是", "对"), ("false", "no", "n", "0", "否", "错")
_NUMBER = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?(?:e[-+]?\d{1,2})?")
_GUARDED = re.compile(r"^'(?=\W)")  # CSV has this before text that a spreadsheet would run


class TrueRecord(NamedTuple):
    place: str
    files: list[Path]
    values: dict[str, Any]  # of the fields that the sheet has a column for


class TrueFinding(NamedTuple):
    place: str
    description: str
    quote: str
    right: bool


class Sheet(NamedTuple):
    path: Path
    rows: list[Sequence[object]]
    about: dict[str, Any]  # empty unless gemlet wrote it
    is_corrected: bool = False  # since gemlet wrote it

    def records(self, schema: Schema | None = None) -> tuple[Schema, list[TrueRecord]]:
        if not (schema := schema or self.about.get("schema")):
            raise GemletError(f"{self.path} does not hold the schema of its fields; give that with --schema.")
        specs, records = field_specs(schema), []
        for place, (file, *cells) in self._table(["file", *(spec.name for spec in specs)], required=1):
            if not file or not (names := [name for name in str(file[1]).splitlines() if name.strip()]):
                raise GemletError(f"{place}: The row names no file.")
            values = {spec.name: _value(*cell, spec) for spec, cell in zip(specs, cells, strict=True) if cell}
            records.append(TrueRecord(place, [self._find(name.strip(), place) for name in names], values))
        return schema, records

    def findings(self) -> list[TrueFinding]:
        found = []
        for place, cells in self._table(["check", "quote", "right"], required=3):
            (_, check), (_, quote), (where, right) = filter(None, cells)
            if not str(check).strip() or not str(quote).strip():
                raise GemletError(f"{place}: A finding needs its check and its quote.")
            description = self.about.get("checks", {}).get(check, check)
            found.append(
                TrueFinding(place, str(description), str(quote), _truth(where, "yes" if right == "" else right))
            )
        return found

    def _table(self, names: Sequence[str], required: int) -> Iterator[tuple[str, list[tuple[str, object] | None]]]:
        """Each row's place, and for each of the `names` its cell's place and value, or None if it has no column."""
        for top, header in enumerate(self.rows):  # noqa: B007 (a title may stand above it)
            columns = _columns(header, names)
            if None not in columns[:required] and len(names) - columns.count(None) > 1:
                break
        else:
            raise GemletError(f"{self.path} has no header row with columns such as {', '.join(names[:3])}.")
        filled = [
            (number, row)
            for number, row in enumerate(self.rows[top + 1 :], top + 2)
            if any(str(x).strip() for x in row)
        ]
        if not filled:
            raise GemletError(f"{self.path} has no rows.")
        if absent := [name for name, column in zip(names, columns, strict=True) if column is None]:
            warnings.warn(f"{self.path} has no column for {', '.join(absent)}, which is left out.", stacklevel=1)
        for number, row in filled:
            cells = [
                None
                if at is None
                else (f"{self.path}, cell {get_column_letter(at + 1)}{number}", row[at] if at < len(row) else "")
                for at in columns
            ]
            yield f"{self.path}, row {number}", cells

    def _find(self, name: str, place: str) -> Path:
        for path in (Path(name), self.path.parent / name):
            with suppress(OSError, ValueError):
                if path.is_file():
                    return path
        raise GemletError(f"{place}: There is no file {name!r:.200}, here or beside the sheet.")


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


def read_sheet(path: Path) -> Sheet:
    """From a workbook or a CSV file."""
    if not is_workbook(path):
        try:
            return Sheet(
                path, [[_GUARDED.sub("", cell) for cell in cells] for _, cells in table_rows(read_text(path))], {}
            )
        except csv.Error as error:
            raise GemletError(f"{path} is not a regular table: {error}.") from None
    data = io.BytesIO(load(path))
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(data).infolist()) > MOST_EXPANDED:
            raise GemletError(f"{path} unpacks to more than the limit of {MOST_EXPANDED >> 20} MiB.")
        book = load_workbook(data, read_only=True, data_only=True)
        about = json.loads("".join(row[0] for row in book[ABOUT].values if row and row[0])) if ABOUT in book else {}
        sheet = next((book[name] for name in ("Records", "Findings") if name in book), book.worksheets[0])
        for one in book.worksheets:
            one.reset_dimensions()  # some programs save wrong ones
        rows: list[Sequence[object]] = [["" if value is None else value for value in row] for row in sheet.values]
        is_corrected = bool(about) and about.get("digest") != digest_of(book)
        is_later = about.get("version", VERSION) > VERSION
    except GemletError:
        raise
    except Exception:  # openpyxl lets through whatever its parsers raise
        raise GemletError(f"{path} cannot be read as an Excel workbook.") from None
    if is_later:
        raise GemletError(f"{path} is from a later version of gemlet; upgrade to read it.")
    return Sheet(path, rows, about, is_corrected)


def _columns(header: Sequence[object], names: Sequence[str]) -> list[int | None]:
    """Each column is taken once, and by its exact name before any other spelling."""
    free, columns = {at: unescape(str(cell)) for at, cell in enumerate(header)}, dict[int, int]()
    for plain in (str, lambda name: "_".join(fold(name).split())):
        for number, name in enumerate(names):
            if number not in columns and (found := [at for at, cell in free.items() if plain(cell) == plain(name)]):
                columns[number] = found[0]
                del free[found[0]]
    return [columns.get(number) for number in range(len(names))]


def _value(place: str, cell: object, spec: FieldSpec) -> Any:
    if not spec.item or not str(cell).strip():
        return _single(place, cell, spec.own)
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(str(cell)), list):
            return listed or None
    return [
        _single(place, line, spec.item)
        for line in (cell.split("\n") if isinstance(cell, str) else [cell])
        if str(line).strip()
    ]


def _single(place: str, cell: object, schema: Schema) -> Any:
    if isinstance(cell, datetime.datetime):
        cell = cell.date() if cell.time() == datetime.time() else cell
    elif isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    if not (text := unescape(str(cell)).strip()):
        return None
    if isinstance(choices := schema.get("enum"), list):
        for choice in sorted(choices, key=lambda choice: str(choice) != text):
            if fold(str(choice)) == fold(text):
                return choice
        raise GemletError(f"{place}: {text!r:.40} is not one of {', '.join(map(str, choices)):.200}.")
    match schema.get("type"):
        case "boolean":
            return _truth(place, text)
        case "integer" | "number" as kind:
            number = (
                json.loads(re.sub(r"^(-?)\+?0*(?=\d)", r"\1", fold(text).replace(",", "")))
                if _NUMBER.fullmatch(fold(text))
                else None
            )
            if number is None or (kind == "integer" and number != int(number)):
                raise GemletError(
                    f"{place}: {text!r:.40} is not a plain {'whole ' if kind == 'integer' else ''}number, such as 1500."
                )
            return int(number) if kind == "integer" else number
        case "object" | "array":
            with suppress(ValueError, RecursionError):
                if isinstance(value := json.loads(text), Mapping | list):
                    return value
            raise GemletError(f"{place}: {text!r:.40} is not JSON, which this field needs.")
    return text


def _truth(place: str, cell: object) -> bool:
    if (word := fold(str(cell)).strip()) not in _YES + _NO:
        raise GemletError(f"{place}: {str(cell)!r:.40} is neither yes nor no.")
    return word in _YES

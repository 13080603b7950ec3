"""Records, findings and citations as Excel workbooks, with each value's quote attached to its cell."""

import hashlib
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

from openpyxl import Workbook
from openpyxl.comments import Comment
from openpyxl.styles import Alignment, Font, PatternFill
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._writer import WorksheetWriter
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.writer.excel import ExcelWriter

from gemlet.documents.qa.checklists import Check
from gemlet.documents.qa.records import WELL_SUPPORTED, as_text
from gemlet.documents.qa.results import FINDING_KEYS, REFERENCE_KEYS, place_of
from gemlet.documents.retrieval.statements import tidy

VERSION = 1
ABOUT = "gemlet"  # the hidden sheet, which says what the first one holds

Json = Mapping[str, Any]

_CELL_CHARACTERS = 32_767  # Excel's limit, in UTF-16
_NOTE_CHARACTERS = 2000  # more cannot be read in a note; the sheet of sources has it all
_CUT = "… [cut: too long for a cell]"
_DOUBTFUL, _WRONG, _CORRECTED = "FFE699", "F8CBAD", "C6E0B4"
# What XML cannot hold, and the underscore of what Excel would take for such a character's escape.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_WIDEST = 60


class _Cell(NamedTuple):
    value: object
    colour: str = ""
    note: str = ""


class _MemoryWriter(ExcelWriter):  # type: ignore[misc]
    """openpyxl's own puts each sheet in a temporary file, but quotes from private documents must stay off the disk."""

    def write_worksheet(self, sheet: Any) -> None:
        writer = WorksheetWriter(sheet, io.BytesIO())
        writer.write()
        sheet._rels = writer._rels  # noqa: SLF001 (as in the method that this replaces)
        self._archive.writestr(sheet.path[1:], writer.read())
        self.manifest.append(sheet)


def records_sheet(rows: Sequence[Json], schema: Json, notes: Sequence[str] = ()) -> bytes:
    """A row for each record and a column for each field. A second sheet lists every quote."""
    names = list(schema["properties"])
    table, sources = [], []
    for row in rows:
        file, warnings = "\n".join(row.get("files") or [row["file"]]), "\n".join(row.get("warnings") or ())
        table.append(
            [_Cell(file, _DOUBTFUL if warnings else "", warnings), *(_field(row["fields"].get(name)) for name in names)]
        )
        for name, field in row["fields"].items():
            for entry, role in _entries(field):
                place = entry.get("file") or row["file"], name, entry["value"], entry["quote"], entry.get("page")
                rest = entry.get("location"), entry.get("support"), role
                sources.append([_Cell(value, _DOUBTFUL if role else "") for value in (*place, *rest)])
    book = Workbook()
    _fill(book.active, "Records", ["file", *names], table)
    _fill(
        book.create_sheet(),
        "Sources",
        ["file", "field", "value", "quote", "page", "location", "support", "note"],
        sources,
    )
    _add_notes(book, notes)
    return _saved(book, {"kind": "records", "schema": schema})


def findings_sheet(
    findings: Sequence[Json],
    unmet: Sequence[str] | Mapping[str, Sequence[str]],
    checks: Sequence[Check] = (),
    notes: Sequence[str] = (),
) -> bytes:
    """`unmet` may list the names for each file. A reviewer sets `right` to no for a wrong finding."""
    table = []
    for finding in findings:
        colour = _DOUBTFUL if finding["score"] < WELL_SUPPORTED else ""
        table.append([*(_Cell(finding[key], colour) for key in FINDING_KEYS), _Cell("yes", colour)])
    by_file = unmet if isinstance(unmet, Mapping) else {"": unmet}
    book = Workbook()
    _fill(book.active, "Findings", [*FINDING_KEYS, "right"], table)
    book.active.add_data_validation(choice := DataValidation("list", formula1='"yes,no"'))
    choice.add(f"G2:G{len(table) + 2}")
    missing = [[_Cell(file), _Cell(name)] for file, names in by_file.items() for name in names]
    _fill(book.create_sheet(), "Nothing met", ["file", "check"], missing)
    _add_notes(book, notes)
    return _saved(book, {"kind": "findings", "checks": {check.name: check.description for check in checks}})


def references_sheet(references: Sequence[Json], notes: Sequence[str] = ()) -> bytes:
    table = []
    for one in references:
        colour = _WRONG if one["verdict"] != "found" else _DOUBTFUL if one["support"] < WELL_SUPPORTED else ""
        fits = _Cell(one["fits"]["cited"], colour, _source(one["fits"])) if one["fits"] else _Cell(None, colour)
        table.append([*(_Cell(one[key], colour) for key in REFERENCE_KEYS), fits])
    book = Workbook()
    _fill(book.active, "Citations", [*REFERENCE_KEYS, "fits"], table)
    _add_notes(book, notes)
    return _saved(book, {"kind": "citations"})


def digest_of(book: Any) -> str:
    """Of every value and its place, so that corrections can be noticed. Saving the book again does not change this."""
    cells = [
        (sheet.title, number, column, re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(unescape(str(value)).split())))
        for sheet in book.worksheets
        if sheet.title != ABOUT
        for number, row in enumerate(sheet.values)
        for column, value in enumerate(row)
        if value not in (None, "")
    ]
    return hashlib.sha256(json.dumps(cells).encode()).hexdigest()


def _field(field: Json | None) -> _Cell:
    if field is None:
        return _Cell(None)
    value = field["value"]
    if isinstance(value, list):
        value = "\n".join(tidy(as_text(item)) for item in value)
    if field.get("corrected"):
        return _Cell(value, _CORRECTED, "Corrected by a reviewer.")
    doubts = field.get("doubts") or []
    notes = [*doubts, *(f"{role} {_source(entry)}".strip() for entry, role in _entries(field))]
    return _Cell(value, _DOUBTFUL if doubts else "", "\n\n".join(notes))


def _entries(field: Json) -> list[tuple[Json, str]]:
    """Those with a quote."""
    own = [] if field.get("corrected") else [(one, "") for one in field.get("items") or [field]]
    rivals = [(one, "Conflicting:") for one in field.get("conflicts") or ()]
    return [(one, role) for one, role in [*own, *rivals] if one.get("quote")]


def _source(entry: Json) -> str:
    place = place_of(entry.get("file") or "", entry.get("page"), entry.get("location") or "")
    return f"“{tidy(entry['quote'])}”\n{place}"


def _fill(sheet: Any, title: str, header: Sequence[str], table: Sequence[Sequence[_Cell]]) -> None:
    sheet.title, sheet.freeze_panes, widths = title, "B2", [10] * len(header)
    top, bold = Alignment(wrap_text=True, vertical="top"), Font(bold=True)
    fills = {colour: PatternFill("solid", fgColor=colour) for colour in (_DOUBTFUL, _WRONG, _CORRECTED)}
    for number, cells in enumerate([list(map(_Cell, header)), *table], 1):
        for column, (value, colour, note) in enumerate(cells):
            cell = _put(sheet.cell(number, column + 1), value)
            cell.alignment = top
            if number == 1:
                cell.font = bold
            if colour:
                cell.fill = fills[colour]
            if note:
                cell.comment = Comment(_text(note, _NOTE_CHARACTERS), "gemlet", height=220, width=440)
            widths[column] = max(widths[column], min(len(str(cell.value or "").encode()) + 2, _WIDEST))
    for column, width in enumerate(widths, 1):
        sheet.column_dimensions[get_column_letter(column)].width = width
    sheet.auto_filter.ref = sheet.dimensions


def _add_notes(book: Any, notes: Sequence[str]) -> None:
    if notes:
        _fill(book.create_sheet(), "Not read", ["note"], [[_Cell(note, _WRONG)] for note in notes])


def _put(cell: Any, value: object) -> Any:
    """Text is marked as text, so that it is no formula, date or number now or after an edit."""
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 10**15):
        cell.value = value
        return cell
    cell.number_format = "@"
    if value is not None:
        cell.value = _text(as_text(value), _CELL_CHARACTERS)
        cell.data_type, cell.quotePrefix = "s", True
    return cell


def _text(text: str, most: int) -> str:
    text = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", text.encode(errors="replace").decode())
    wide = text.encode("utf-16-le")
    return text if len(wide) <= 2 * most else wide[: 2 * (most - len(_CUT))].decode("utf-16-le", "ignore") + _CUT


def _saved(book: Any, about: Json) -> bytes:
    text = json.dumps({"version": VERSION, **about, "digest": digest_of(book)}).replace("_", "\\u005f")
    hidden = book.create_sheet(ABOUT)
    hidden.sheet_state = "hidden"
    for number, start in enumerate(range(0, len(text), _CELL_CHARACTERS), 1):
        _put(hidden.cell(number, 1), text[start : start + _CELL_CHARACTERS])
    book.properties.creator = "gemlet"
    _MemoryWriter(book, ZipFile(saved := io.BytesIO(), "w", ZIP_DEFLATED)).save()
    return saved.getvalue()

"""A file to its records, each with the place where it begins. What their fields mean is for `reader` to say."""

import csv
import json
import re
import warnings
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gemlet.errors import GemletError
from gemlet.plaintext import decode, table_rows

MOST_BYTES = 1 << 30  # of a file, since all its rows are held in memory

_FORMATS = "JSON, JSON Lines, CSV, TSV or plain text"
_BLANK = re.compile(r"\s*")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_ONE_COLUMN = re.compile(r'\s*"?\w+"?\n')  # whose cells may hold any number of bare semicolons


class Record(NamedTuple):
    place: str
    fields: Any  # a dict, in a sound file


def read_records(path: Path) -> Iterator[Record]:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".md", ".markdown") and _JSON_START.match(text)):
        return _JsonReader(path, text).records()
    if suffix in (".csv", ".tsv"):
        return _table_records(path, text)
    if suffix in (".txt", ".md", ".markdown"):
        return iter([Record(str(path), {"text": text})] if text.strip() else [])
    raise GemletError(f"{path} is not JSON, and its name does not end in .csv, .tsv, .txt or .md.")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = b"".join(piece for _ in range((MOST_BYTES >> 24) + 1) if (piece := file.read(1 << 24)))
    except OSError as error:
        raise GemletError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise GemletError(f"{path} is larger than the limit of {MOST_BYTES >> 30} GiB.")
    notes: list[str] = []
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"%PDF-")) or (text := decode(data, notes)) is None:
        raise GemletError(f"{path} is not text in an encoding that gemlet knows; save it as {_FORMATS}, in UTF-8.")
    for note in notes:
        line = text.count("\n", 0, text.find("\ufffd")) + 1
        where = f", the first on line {line}" if "\ufffd" in note else ""
        warnings.warn(f"{path}: {note}{where}.", stacklevel=1)
    return text


class _JsonReader:
    """Values one after another, whether a line each or not. An array among them stands for its items."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique)
        self._at, self._line = 0, 1
        self._count = self._last_line = 0  # of the records so far

    def records(self) -> Iterator[Record]:
        while self._next():
            if not self._take("["):
                yield self._record()
                continue
            while not self._take("]"):
                yield self._record()
                if not self._take(",") and self._next() != "]":
                    cause = "a comma or ] is missing" if self._next() else "the file ends before the array does"
                    raise GemletError(f"{self._path}, line {self._line}: This is not valid JSON ({cause}).")

    def _record(self) -> Record:
        self._next()
        self._count += 1
        place = f"{self._path}, line {self._line}"
        if self._line == self._last_line:
            place += f", row {self._count}"
        self._last_line = self._line
        try:
            fields, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise GemletError(f"{place}: This is not valid JSON ({cause[0].lower()}{cause[1:]}).") from None
        except (ValueError, RecursionError):
            raise GemletError(f"{place}: The JSON is nested too deeply, or has too long a number.") from None
        except GemletError as error:
            raise GemletError(f"{place}: {error}") from None
        self._move(end)
        return Record(place, fields)

    def _next(self) -> str:
        """The next character that is not blank; "" at the end."""
        blank = _BLANK.match(self._text, self._at)
        assert blank
        self._move(blank.end())
        return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        if found := self._next() == character:
            self._at += 1
        return found

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = sorted(name for name, _ in pairs)
        twice = next(name for name, following in pairwise(names) if name == following)
        raise GemletError(f"The key {twice!r:.40} occurs twice in one object.")
    return fields


def _table_records(path: Path, text: str) -> Iterator[Record]:
    rows = _filled_rows(path, text)
    if not rows:
        return
    place, header = rows[0][0], [name.strip() for name in rows[0][1]]
    try:
        _unique([(name, None) for name in header if name])
    except GemletError:
        raise GemletError(f"{place}: Two columns have the same name; the first row must name the columns.") from None
    while not header[-1]:
        header.pop()
    for place, cells in rows[1:]:
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise GemletError(
                f"{place}: The row has {len(cells)} cells and the header {len(header)}; the header must come first, "
                "with no title above it, and a cell that holds a separator or a line break needs double quotes."
            )
        yield Record(place, {name: cell for name, cell in zip(header, cells, strict=False) if name})


def _filled_rows(path: Path, text: str) -> list[tuple[str, list[str]]]:
    rows, line = [], 1
    usual_limit = csv.field_size_limit(MOST_BYTES)
    try:
        for lines, cells in table_rows(text, "\t" if _ONE_COLUMN.match(text) else None):
            line = lines.stop
            if any(map(str.strip, cells)):
                rows.append((f"{path}, line {lines.start}", cells))
    except (csv.Error, ValueError):
        raise GemletError(
            f"{path}, line {line}: A quoted cell does not end properly; a quote inside one must be doubled."
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return rows

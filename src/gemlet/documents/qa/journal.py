"""The progress of `gemlet extract` and `gemlet scan`: a file for each batch, from which an interrupted one goes on."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gemlet.documents.document import Box
from gemlet.storage import home, private_folder, write_atomically

VERSION = 4
Row = dict[str, Any]  # a record as it is printed, or the findings in some of a file's clauses
Entry = dict[str, Any]  # a line


def folder() -> Path:
    return home() / "extract"


class Journal:
    """A line for each finished record. Lines stand alone, so a torn or foreign one costs only its own record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries = {(entry["record"]["file"], entry["sha256"]): entry for entry in self._read()}

    @classmethod
    def of(cls, settings: object) -> "Journal":
        """`settings` is all that decides a batch's records, besides the contents of its files."""
        return cls(folder() / f"{_digest(settings)}.jsonl")

    @property
    def files(self) -> list[str]:
        """Those that its records were made from."""
        return list(dict.fromkeys(entry.get("path") or file for (file, _), entry in self._entries.items()))

    def find(self, file: str, sha256: str) -> Row | None:
        entry = self._entries.get((file, sha256))
        return entry["record"] if entry else None

    def is_current(self, file: str, sha256: str) -> bool:
        """Whether the record was made from text as gemlet reads it now, and with evidence for each value."""
        return bool(self._entries.get((file, sha256), {}).get("version") == VERSION)

    def add(self, sha256: str, row: Row, source: Path) -> None:
        path = os.path.realpath(source)
        entry = {"version": VERSION, "sha256": sha256, "path": path, "check": _digest(row), "record": row}
        private_folder(self.path.parent)
        with open(self.path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_line(entry))
            file.flush()
            os.fsync(file.fileno())

    def drop(self, unwanted: Callable[[str], bool]) -> None:
        """Deletes the records of the `files` that are `unwanted`.

        A line that another process adds meanwhile may be lost, and its record is then extracted again.
        """
        if not any(map(unwanted, self.files)):
            return
        kept = [entry for entry in self._read() if not unwanted(entry.get("path") or entry["record"]["file"])]
        self._entries = {(entry["record"]["file"], entry["sha256"]): entry for entry in kept}
        if not kept:
            return self.remove()
        with suppress(OSError):
            write_atomically(self.path, b"".join(map(_line, kept)))

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _read(self) -> Iterator[Entry]:
        with suppress(OSError):
            for line in self.path.read_bytes().splitlines():
                with suppress(ValueError, RecursionError):
                    match entry := json.loads(line):
                        case {"version": 1 | 2 | 3 | 4, "sha256": str(), "check": check, "record": row}:
                            if check == _digest(row) and _is_row(row) and isinstance(entry.get("path", ""), str):
                                yield entry


def journals() -> list[Journal]:
    return [Journal(path) for path in sorted(folder().glob("*.jsonl"))]


def _line(entry: Entry) -> bytes:
    return b"\n" + json.dumps(entry).encode()  # the newline ends any torn line before it


def _is_row(row: object) -> bool:
    match row:
        case {"file": str(), "fields": dict(fields), "coverage": coverage, "warnings": notes, **rest}:
            texts = [rest.get("model", ""), rest.get("title", "")], rest.get("files", []), notes
            return all(map(_is_field, fields.values())) and _is_coverage(coverage) and all(map(_are_texts, texts))
        case {"file": str(), "findings": list(findings), "warnings": notes}:
            return all(map(_is_finding, findings)) and _are_texts(notes)
    return False


def _is_finding(finding: object) -> bool:
    match finding:
        case {
            "check": str(),
            "score": float(),
            "quote": str(),
            "passage": str(),
            "location": str(),
            "boxes": list(boxes),
            **rest,
        }:
            return {"file", "page"} <= rest.keys() and all(
                isinstance(box, dict) and (*box,) == Box._fields for box in boxes
            )
    return False


def _is_coverage(coverage: object) -> bool:
    match coverage:
        case {
            "method": str(),
            "passages": int(),
            "total_passages": int(),
            "tokens": int(),
            "total_tokens": int(),
            **rest,
        }:
            return rest.keys() <= {"unread", "estimated"} and _are_texts(rest.get("unread", []))
    return False


def _is_field(field: object, inner: bool = False) -> bool:
    """An `inner` one is an item of a list, or a conflicting value."""
    match field:
        case {"value": _, "quote": str() | None, "page": _, "location": str() | None, **rest}:
            texts = [rest.get(key) or "" for key in ("file", "passage")], rest.get("doubts", []), rest.get("check", [])
            lists = rest.get("items", []), rest.get("conflicts", [])
            return (
                (inner or ("check" in rest and isinstance(rest.get("cut"), bool)))
                and all(map(_are_texts, texts))
                and isinstance(rest.get("support", 0.0), float)
                and all(isinstance(one, list) and all(_is_field(item, inner=True) for item in one) for one in lists)
            )
    return False


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]

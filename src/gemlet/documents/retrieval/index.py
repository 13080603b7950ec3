"""The search index on disk: each file's passages, their terms, and their sentences' vectors.

A file's passages have consecutive ids, and the file has that of its first. An id is never given out again and what it
stands for never changes, so all that another process can do to a reader is to make an id vanish.
"""

import json
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.documents.retrieval.database import NAME, VERSION, Database, folder
from gemlet.documents.retrieval.entry import DamagedError, Entry

__all__ = ["VERSION", "Addition", "Index", "Listed", "files", "folder", "sweep"]

_AMONG = "id IN (SELECT value FROM json_each(?))"


class Listed(NamedTuple):
    id: int
    stamp: str | None  # if it still matches, the file need not be opened
    digest: str
    reading: str  # all else that the entry depends on


class Addition(NamedTuple):
    path: str  # absolute, with links resolved
    suffix: str
    stamp: str | None
    digest: str
    reading: str
    entry: Entry
    terms: list[str]  # of each passage, joined by spaces


class Index:
    """No method fails because of the disk. What cannot be read is missing, and what cannot be written is dropped."""

    def __init__(self) -> None:
        self._database = Database()

    def listing(self) -> dict[tuple[str, str], Listed]:
        """By path and suffix."""

        def work(connection: sqlite3.Connection) -> dict[tuple[str, str], Listed]:
            rows = connection.execute("SELECT path, suffix, id, stamp, digest, reading FROM files")
            return {(_text(row[0]), _text(row[1])): Listed._make(row[2:]) for row in rows}

        return self._database.read(work) or {}

    def entries(self, ids: Sequence[int]) -> dict[int, Entry]:
        def work(connection: sqlite3.Connection) -> dict[int, Entry]:
            found = {}
            for row in connection.execute(f"SELECT * FROM entries WHERE {_AMONG}", [json.dumps(ids)]):
                found[row[0]] = entry = Entry._make(row[2:])
                if entry.checksum() != row[1] or len(entry.lengths) % 4:
                    raise DamagedError
            return found

        return self._database.read(work) or {}

    def update(self, stale: Sequence[int], stamps: dict[int, str], additions: Sequence[Addition]) -> list[int] | None:
        """Returns the ids of the `additions`. Text that this removes is not all gone until the next `sweep`."""

        def work(connection: sqlite3.Connection) -> list[int]:
            _remove(connection, stale)
            connection.executemany("UPDATE files SET stamp = ?2 WHERE id = ?1", stamps.items())
            return _add(connection, additions)

        return self._database.write(work)

    def occurrences(self, terms: Sequence[str]) -> tuple[NDArray[np.int64], list[NDArray[np.int64]]] | None:
        """The ids of all files, and at the same moment, for each term, a passage's id for each time that it has it."""

        def work(connection: sqlite3.Connection) -> tuple[NDArray[np.int64], list[NDArray[np.int64]]]:
            # FTS5's own ranking would take its statistics from every file in the index.
            query = "SELECT group_concat(doc) FROM occurrences WHERE term = ?"
            found = [_integers(connection, query, term) for term in terms]
            return _integers(connection, "SELECT group_concat(id) FROM files"), found

        return self._database.read(work)

    def vectors(self, embedder: int, ids: Sequence[int]) -> dict[int, bytes]:
        """Of the runs of passages that start at these ids."""

        def work(connection: sqlite3.Connection) -> dict[int, bytes]:
            query = f"SELECT id, checksum, data FROM vectors WHERE embedder = ? AND {_AMONG}"
            rows = connection.execute(query, [embedder, json.dumps(ids)])
            return {first: data for first, checksum, data in rows if zlib.crc32(data, first) == checksum}

        return self._database.read(work) or {}

    def add_vectors(self, embedder: int, runs: Iterable[tuple[int, int, bytes]]) -> None:
        """Each run has the id of its file, that of its first passage, and its data. A removed file gets none."""
        rows = [(first, embedder, zlib.crc32(data, first), data, file) for file, first, data in runs]
        statement = "INSERT OR REPLACE INTO vectors SELECT ?, ?, ?, ? FROM files WHERE id = ?"
        if rows:
            self._database.write(lambda connection: connection.executemany(statement, rows).rowcount)

    def discard(self) -> None:
        self._database.discard()


def files() -> list[str]:
    return [path for path, _ in Index().listing()]


def sweep(gone: Callable[[str], bool]) -> None:
    """Deletes other versions of the index, the entries of files that are `gone`, and all traces of removed entries."""
    with suppress(OSError):
        for file in list(folder().iterdir()):
            if not file.name.startswith(NAME):
                with suppress(OSError):
                    file.unlink()

    def look(connection: sqlite3.Connection) -> tuple[list[tuple[int, str]], int]:
        [(residue,)] = connection.execute("SELECT residue FROM state")
        return [(file, _text(path)) for file, path in connection.execute("SELECT id, path FROM files")], residue

    database = Database()
    paths, residue = database.read(look) or ([], 0)
    if ids := [file for file, path in paths if gone(path)]:
        database.write(lambda connection: _remove(connection, ids))
    if ids or residue:
        database.write(_purge, atomic=False)


def _add(connection: sqlite3.Connection, additions: Sequence[Addition]) -> list[int]:
    [(next_id,)] = connection.execute("SELECT next_id FROM state")
    ids: list[int] = []
    words: list[tuple[int, str]] = []
    for path, suffix, stamp, digest, reading, entry, terms in additions:
        key = _bytes(path), _bytes(suffix)
        query = "SELECT id, digest, reading, checksum FROM files LEFT JOIN entries USING (id) WHERE path=? AND suffix=?"
        checksum = entry.checksum()
        if row := connection.execute(query, key).fetchone():
            if row[1:] == (digest, reading, checksum):  # another process was quicker
                ids.append(row[0])
                continue
            _remove(connection, [row[0]])
        connection.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", (next_id, *key, stamp, digest, reading))
        connection.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (next_id, checksum, *entry))
        words += enumerate(terms, next_id)
        ids.append(next_id)
        next_id += max(1, len(terms))
    connection.executemany("INSERT INTO words (rowid, terms) VALUES (?, ?)", words)
    connection.execute("UPDATE state SET next_id = ?", [next_id])
    return ids


def _remove(connection: sqlite3.Connection, ids: Sequence[int]) -> None:
    following = "SELECT coalesce((SELECT min(id) FROM files WHERE id > ?), next_id) FROM state"
    for first in sorted(ids):
        if connection.execute("DELETE FROM files WHERE id = ?", [first]).rowcount:
            [(end,)] = connection.execute(following, [first])
            for table, column in (("entries", "id"), ("words", "rowid"), ("vectors", "id")):
                connection.execute(f"DELETE FROM {table} WHERE {column} >= ? AND {column} < ?", (first, end))
            connection.execute("UPDATE state SET removals = removals + 1, residue = 1")


def _purge(connection: sqlite3.Connection) -> None:
    """Wipes what removed entries have left behind.

    FTS5 only marks terms as deleted until it merges its segments. SQLite zeroes what it frees, but can miss a copy of a
    row that it once moved, which only writing the whole file anew gets rid of. The mark is cleared last, and only if no
    more was removed, so the next process does what this one did not.
    """
    [(removals, residue)] = connection.execute("SELECT removals, residue FROM state")
    if residue:
        connection.execute("INSERT INTO words (words) VALUES ('optimize')")
        connection.execute("VACUUM")
        connection.execute("UPDATE state SET residue = 0 WHERE removals = ?", [removals])


def _integers(connection: sqlite3.Connection, query: str, *values: object) -> NDArray[np.int64]:
    """From one string, which is many times quicker than a row for each."""
    [(text,)] = connection.execute(query, values)
    return np.fromstring(text or "", np.int64, sep=",")


def _bytes(name: str) -> bytes:
    """A name that is not UTF-8 cannot be SQLite's text."""
    return name.encode(errors="surrogatepass")


def _text(name: bytes) -> str:
    return str(name, errors="surrogatepass")

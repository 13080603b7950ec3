"""The index's SQLite file: transactions, and carrying on without it.

All in it can be made again, so a damaged file is deleted, and one that cannot be used only costs a warning. Each
transaction has a connection of its own. Nothing is then held open across a fork, or after the file was cleared away.
"""

import os
import sqlite3
import string
import threading
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from gemlet.documents.retrieval.entry import DamagedError
from gemlet.fork_guard import unforked
from gemlet.storage import home, private_folder

T = TypeVar("T")

VERSION = 3
NAME = f"v{VERSION}.sqlite"
PATIENCE_SECONDS = 20  # for another process's transaction

# Terms are separated by spaces, and FTS5 must split them nowhere else.
_TOKENIZER = "ascii tokenchars '" + string.punctuation.replace("'", "").replace('"', "") + "'"
_SCHEMA = (
    "CREATE TABLE state (next_id INTEGER NOT NULL, removals INTEGER NOT NULL, residue INTEGER NOT NULL)",
    # The first id is random, so that an id from a file that was cleared away means nothing in its successor.
    "INSERT INTO state VALUES (random() & 0xffffffffff, 0, 0)",
    """CREATE TABLE files (
        id INTEGER PRIMARY KEY, path BLOB NOT NULL, suffix BLOB NOT NULL, stamp TEXT, digest TEXT NOT NULL,
        reading TEXT NOT NULL, UNIQUE (path, suffix))""",
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY, checksum INTEGER, text_bytes INTEGER, lengths BLOB, notes BLOB, heading BLOB,
        outline BLOB, passages BLOB)""",
    f'CREATE VIRTUAL TABLE words USING fts5 (terms, columnsize = 0, tokenize = "{_TOKENIZER}")',
    "CREATE VIRTUAL TABLE occurrences USING fts5vocab (words, instance)",
    "CREATE TABLE vectors (id INTEGER, embedder INTEGER, checksum INTEGER, data BLOB, UNIQUE (id, embedder))",
    f"PRAGMA user_version = {VERSION}",
)
# These say nothing against the file itself.
_UNAVAILABLE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOLFS,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_TOOBIG,
}

# Closing any descriptor of a file drops all of a process's locks on it, so only one thread has the file open.
_lock = threading.Lock()


def folder() -> Path:
    return home() / "index"


class Database:
    """After one failure it warns, and stops trying what failed. `work` may be called twice."""

    def __init__(self) -> None:
        self._file = folder() / NAME
        self._readable = self._writable = True

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        """None if there is no index, or none that can be read."""
        if self._readable and os.path.isfile(self._file):  # noqa: PTH113 (never raises)
            try:
                return self._transaction("BEGIN", work)
            except DamagedError:
                self.discard()
            except OSError as error:
                self._readable = False
                self._give_up(error)
        return None

    def write(self, work: Callable[[sqlite3.Connection], T], *, atomic: bool = True) -> T | None:
        """None if it could not be done. Without `atomic`, each statement is a transaction of its own."""
        for last in (False, True) if self._writable else ():
            try:
                self._create()
                return self._transaction("BEGIN IMMEDIATE" if atomic else "", work)
            except DamagedError as error:
                self.discard()
                if last:
                    self._give_up(error)
            except OSError as error:
                if last or not isinstance(error, _VanishedError):
                    self._give_up(error)
                    break
        return None

    def discard(self) -> None:
        for name in (NAME, f"{NAME}-journal"):
            with suppress(OSError):
                self._file.with_name(name).unlink()

    def _create(self) -> None:
        """SQLite would let others read the file. Its journal takes the same permissions."""
        private_folder(self._file.parent)
        with unforked(), _lock, suppress(FileExistsError):
            self._file.touch(0o600, exist_ok=False)

    def _transaction(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T | None:
        address = f"{self._file.as_uri()}?mode=rw"
        try:
            with unforked(), _lock, closing(sqlite3.connect(address, PATIENCE_SECONDS, uri=True)) as connection:
                connection.isolation_level = None
                # The default rollback journal is deleted with each commit. A write-ahead log would keep old text.
                for setting in ("secure_delete = ON", "temp_store = MEMORY", "synchronous = NORMAL"):
                    connection.execute(f"PRAGMA {setting}")
                connection.execute(begin)
                if connection.execute("PRAGMA user_version").fetchall() != [(VERSION,)]:
                    if begin != "BEGIN IMMEDIATE":
                        return None
                    for statement in _SCHEMA:
                        connection.execute(statement)
                result = work(connection)
                connection.commit()
                return result
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _UNAVAILABLE:
                raise DamagedError(str(error)) from None
            moved = error.sqlite_errorcode == sqlite3.SQLITE_READONLY_DBMOVED or not self._file.exists()
            raise (_VanishedError if moved else OSError)(str(error)) from None
        except (TypeError, ValueError, OverflowError) as error:  # a column of a damaged row can have any type
            raise DamagedError(str(error)) from None

    def _give_up(self, error: Exception) -> None:
        if self._writable:
            self._writable = False
            cause = getattr(error, "strerror", None) or error
            warnings.warn(f"The index in {self._file.parent} was not updated: {cause}.", stacklevel=2)


class _VanishedError(OSError):
    """Another process has just cleared the index, or found it damaged."""

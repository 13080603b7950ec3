"""The prefix store's files, and keeping them within a budget. docs/reference/stored-formats.md describes the format."""

import hashlib
import json
import os
import re
import struct
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from gemlet.backends.base import Bytes
from gemlet.storage import folder_lock, home, size_of

VERSION = 2  # of a snapshot's file. One of version 1 is the same without `files`, and lies in the same folder.

_MAGIC = b"GEMLETKV"
_LEAD = struct.Struct("<8sII32s")  # magic, version, the header's length and its digest
_MOST_HEADER_BYTES = 1 << 24
_LOCK_SECONDS = 10
_NAMES = re.compile("(?:[0-9a-f]{32} )*")


class DamagedError(ValueError):
    pass


def digest(data: bytes | Bytes) -> str:
    return hashlib.sha256(memoryview(data)).hexdigest()[:32]  # type: ignore[arg-type]


@dataclass(frozen=True)
class Header:
    model: str  # for people
    tokens: int
    keys: str  # the digest of what follows the header: a little-endian int64 for each token
    local_first: int
    sound_from: int  # `Sequence.complete_from`
    pages: list[list[str]]  # by kind: the digests that name their files
    page_bytes: list[int]
    files: list[str] = field(default_factory=list)  # the documents whose text is among its tokens

    def encode(self) -> bytes:
        text = json.dumps(asdict(self)).encode()
        return _LEAD.pack(_MAGIC, VERSION, len(text), digest(text).encode()) + text

    def sizes(self) -> dict[str, int]:
        return {page: size for pages, size in zip(self.pages, self.page_bytes, strict=True) for page in pages}


class Entry(NamedTuple):
    path: Path
    header: Header
    status: os.stat_result  # the time of the last change is that of the last use


def read_snapshot(path: Path, *, with_keys: bool = True) -> tuple[Header, bytes]:
    with path.open("rb") as file:
        try:
            magic, version, length, expected = _LEAD.unpack(file.read(_LEAD.size))
            text = file.read(min(length, _MOST_HEADER_BYTES))
            if (magic, expected) != (_MAGIC, digest(text).encode()) or version not in (1, VERSION):
                raise DamagedError
            header = Header(**json.loads(text))
            if not _is_sound(header) or 8 * header.tokens > os.fstat(file.fileno()).st_size:
                raise DamagedError
        except (struct.error, TypeError, ValueError, RecursionError):
            raise DamagedError from None
        keys = file.read(8 * header.tokens) if with_keys else b""
    if with_keys and digest(keys) != header.keys:
        raise DamagedError
    return header, keys


def _is_sound(header: Header) -> bool:
    """A checksum shows only that a file is as it was written. Page names become paths, so they must be digests."""
    numbers = [header.tokens, header.local_first, header.sound_from, *header.page_bytes]
    return (
        type(header.files) is list
        and all(isinstance(text, str) for text in [header.model, *header.files])
        and all(type(number) is int and 0 <= number < 1 << 48 for number in numbers)
        and len(header.pages) == len(header.page_bytes) == 2
        and all(type(names) is list and _NAMES.fullmatch(" ".join([*names, ""])) for names in header.pages)
    )


class Folder:
    """Readers take no lock, since any file may be missing. Writers hold it, so that they can tell what is garbage."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or home() / "prefixes" / "v1"
        self.snapshots, self.pages = self.root / "points", self.root / "pages"

    def locked(self) -> AbstractContextManager[None]:
        return folder_lock(self.root, _LOCK_SECONDS)

    def entries(self) -> list[Entry]:
        """The readable ones, the least recently used first."""
        entries = []
        for name in names_in(self.snapshots):
            if name.endswith(".point"):
                with suppress(OSError, DamagedError):
                    path = self.snapshots / name
                    entries.append(Entry(path, read_snapshot(path, with_keys=False)[0], path.stat()))
        return sorted(entries, key=lambda entry: entry.status.st_mtime_ns)

    def sweep(self, budget: int, coming: Header | None = None) -> set[str]:
        """With the lock held: evict until `coming` fits too, and delete garbage. Returns the pages that remain."""
        entries = self.entries()
        holdings = [header.sizes() for header in [*(entry.header for entry in entries), *filter(None, [coming])]]
        holders = Counter(page for sizes in holdings for page in sizes)
        total = sum({page: size for sizes in holdings for page, size in sizes.items()}.values())
        total += sum(entry.status.st_size for entry in entries)
        kept = set()
        for entry, sizes in zip(entries, holdings, strict=False):
            if total <= budget:
                kept.add(entry.path.name)
                continue
            holders.subtract(sizes.keys())
            total -= entry.status.st_size + sum(size for page, size in sizes.items() if not holders[page])
        for name in set(names_in(self.snapshots)) - kept:
            (self.snapshots / name).unlink(missing_ok=True)
        present = set(names_in(self.pages))
        for name in (garbage := present - set(+holders)):
            (self.pages / name).unlink(missing_ok=True)
        return present - garbage

    def forget_files(self, gone: Callable[[str], bool]) -> None:
        """Deletes the snapshots about any file that is `gone`, and the pages that only they hold."""
        if stale := [entry.path for entry in self.entries() if any(map(gone, entry.header.files))]:
            with suppress(OSError), self.locked():
                for path in stale:
                    path.unlink(missing_ok=True)
                self.sweep(sys.maxsize)

    def size(self) -> int:
        return size_of(self.snapshots) + size_of(self.pages)

    def clear(self) -> None:
        if self.root.exists():
            with self.locked():
                self.sweep(0)


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (there may be tens of thousands)
    except OSError:
        return []

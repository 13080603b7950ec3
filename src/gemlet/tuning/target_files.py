"""A teacher's targets on disk. docs/reference/stored-formats.md describes the format."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemlet.backends.base import Floats, Ints
from gemlet.errors import GemletError
from gemlet.storage import atomic_writer
from gemlet.tuning.choices import CHOICES

VERSION = 1
RECORD = np.dtype([("ids", "<i4", CHOICES), ("probabilities", "<f4", CHOICES)])  # one for each position

_MAGIC = b"GEMLETTT"
_HEADER = struct.Struct("<8sII32s")  # magic, version, the number of records and their SHA-256


class Span(NamedTuple):
    """The records of one example."""

    path: Path
    first: int
    positions: int


class Targets:
    """For each example, token ids and their probabilities: both `[positions with a weight, CHOICES]`."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> tuple[Ints, Floats]:
        # Mapped only for the moment: a map holds a descriptor, and there may be thousands of files.
        path, first, positions = self._spans[index]
        try:
            records = np.memmap(path, RECORD, "r", _HEADER.size + first * RECORD.itemsize, positions)
        except (OSError, ValueError):
            raise GemletError(f"The teacher's targets in {path} were removed or changed; run this again.") from None
        return np.array(records["ids"], np.int32), np.array(records["probabilities"], np.float32)


def write_shard(path: Path, records: Iterable[tuple[Ints, Floats]]) -> None:
    digest, count = hashlib.sha256(), 0
    with atomic_writer(path, private=False) as file:
        file.seek(_HEADER.size)
        for record in records:
            data = np.array(record, RECORD).tobytes()
            file.write(data)
            digest.update(data)
            count += 1
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, VERSION, count, digest.digest()))


def is_sound(path: Path, positions: int, vocab_size: int) -> bool:
    """The ids are checked too, since training indexes with them."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size != _HEADER.size + positions * RECORD.itemsize:
                return False
            header, digest = file.read(_HEADER.size), hashlib.sha256()
            while data := file.read(1024 * RECORD.itemsize):
                digest.update(data)
                ids, shares = (np.frombuffer(data, RECORD)[field] for field in ("ids", "probabilities"))
                if not ((ids >= 0) & (ids < vocab_size) & (shares >= 0) & (shares <= 1)).all():
                    return False
    except FileNotFoundError:
        return False
    return header == _HEADER.pack(_MAGIC, VERSION, positions, digest.digest())

"""The file that holds a model's sketch, or the fact that it was rejected.

magic, version, length and CRC-32 of the JSON | JSON | zeros up to HEADER_BYTES | the sketch, if it was kept
"""

import json
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gemlet.backends.base import Bytes, StoredSketch
from gemlet.formats import Checkpoint
from gemlet.formats.fingerprint import fingerprint
from gemlet.storage import home

# Raise it when the layout changes, and also when a search keeps fewer rows than those that the check passed.
VERSION = 1
HEADER_BYTES = 4096

_MAGIC = b"gemletSL"
_PREFIX = struct.Struct("<8sIII")


class Accuracy(NamedTuple):
    """The shortlist against the whole head."""

    positions: int
    same_top: int  # positions at which greedy decoding picks the same token
    lost: float  # the mean share of the top 64 tokens' probability that belongs to those it missed


class Header(NamedTuple):
    kept: bool
    accuracy: Accuracy
    checksum: int  # of the sketch
    source: str  # the same for every file that has had the model's path


def folder() -> Path:
    return home() / "shortlists"


def path_for(checkpoint: Checkpoint) -> Path:
    return folder() / f"{fingerprint(checkpoint)}.shortlist"


def lock_path(path: Path) -> Path:
    """Whoever builds the shortlist at `path` holds this lock."""
    return home() / "shortlist-builds" / f"{path.stem}.lock"


def attempts_path(path: Path) -> Path:
    """It has a byte for each build that was started in the background, until a build ends well."""
    return lock_path(path).with_suffix(".attempts")


def is_rejected(path: Path) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return bool((header := read_header(file)) and not header.kept)
    return False


def find_sketch(checkpoint: Checkpoint) -> StoredSketch | None:
    """None unless one has been built and kept. The back end checks its bytes as it reads them."""
    try:
        if not folder().is_dir():
            return None
        with (path := path_for(checkpoint)).open("rb", buffering=0) as file:
            header = read_header(file)
    except OSError:
        return None
    return StoredSketch(path, HEADER_BYTES, header.checksum) if header and header.kept else None


def write_header(file: BinaryIO, header: Header) -> None:
    text = json.dumps(header._asdict()).encode()
    file.seek(0)
    file.write((_PREFIX.pack(_MAGIC, VERSION, len(text), zlib.crc32(text)) + text).ljust(HEADER_BYTES, b"\0"))


def read_header(file: BinaryIO) -> Header | None:
    """None if it is damaged or of another version."""
    data = file.read(HEADER_BYTES)
    if len(data) < HEADER_BYTES:
        return None
    magic, version, length, crc = _PREFIX.unpack_from(data)
    text = data[_PREFIX.size :][:length]
    if (magic, version, crc) != (_MAGIC, VERSION, zlib.crc32(text)):
        return None
    with suppress(ValueError, TypeError, RecursionError):
        match header := Header(**json.loads(text)):
            case bool(), [int(count), int(same), float(lost)], int(), str() if 0 <= same <= count < 1 << 32:
                return header._replace(accuracy=Accuracy(count, same, lost))
    return None


def checksum(data: Bytes, offset: int) -> int:
    """What the bytes at `offset` of a sketch add to its checksum, modulo 2**64. Parts may come in any order.

    The nth 64-bit word counts 2n + 1 times, so a change to any one word shows. This costs far less than reading them.
    """
    words = data[: len(data) // 8 * 8].view("<u8")
    return int((words * (2 * (np.arange(len(words), dtype=np.uint64) + offset // 8) + 1)).sum())


def read_sound_header(path: Path, sketch_bytes: int) -> Header | None:
    """The header of a file that is whole. The size matters too, since trailing zeros add nothing to the checksum."""
    try:
        with path.open("rb") as file:
            header, total, offset = read_header(file), 0, 0
            while header and (data := file.read(1 << 20)):
                total += checksum(np.frombuffer(data, np.uint8), offset)
                offset += len(data)
    except OSError:
        return None
    whole = header and (total % 2**64, offset) == (header.checksum, sketch_bytes if header.kept else 0)
    return header if whole else None


def remove_others(path: Path, source: str) -> None:
    """Delete the shortlists of files that the model has replaced, which nothing could use again."""
    for other in set(path.parent.glob("*.shortlist")) - {path}:
        try:
            with other.open("rb") as file:
                header = read_header(file)
            if header and header.source == source:
                other.unlink()
        except OSError:
            continue

"""A key for "these weights and this spec", under which results derived from them are stored."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Protocol

from gemlet.formats.tensors import OpenFile, StoredTensor
from gemlet.model.family import Family

_SAMPLES, _SAMPLE_BYTES = 16, 1024

# File times come from a clock that ticks every few milliseconds, or every second or two on some file systems.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class Described(Protocol):
    @property
    def spec(self) -> object: ...

    @property
    def tensors(self) -> Mapping[str, StoredTensor]: ...


def fingerprint(checkpoint: Described) -> str:
    """32 hex digits that change whenever the weights or the spec may have.

    Hashing gigabytes would take seconds, so this trusts the file system: any write moves a file's change time, which
    no program can set back. A copy of a model therefore gets a new key. The sampled bytes are a second guard, for
    file systems that invent inodes and times.
    """
    files: dict[OpenFile, int] = {}

    def plain(value: object) -> object:
        if isinstance(value, Family):
            return value.name
        return files.setdefault(value, len(files)) if isinstance(value, OpenFile) else _stated_fields(value)

    digest = hashlib.sha256(json.dumps([checkpoint.spec, checkpoint.tensors], sort_keys=True, default=plain).encode())
    for file in files:
        status = _settled_status(file)
        digest.update(json.dumps([status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]).encode())
        count = min(file.size, _SAMPLE_BYTES)
        for sample in range(_SAMPLES):
            digest.update(file.read((file.size - count) * sample // (_SAMPLES - 1), count))
    return digest.hexdigest()[:32]


def _stated_fields(record: object) -> dict[str, object]:
    """The fields that differ from their defaults, so that adding a field changes no existing fingerprint."""
    assert is_dataclass(record), record
    return {field.name: value for field in fields(record) if (value := getattr(record, field.name)) != field.default}


def _settled_status(file: OpenFile) -> os.stat_result:
    """Wait out the tick in which the file last changed: a further write within it would leave its times as they are."""
    changed = os.fstat(file.descriptor).st_ctime_ns
    tick = _FINE_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS
    if 0 <= (age := time.time_ns() - changed) < tick:
        time.sleep((tick - age) / 1e9)
    return os.fstat(file.descriptor)

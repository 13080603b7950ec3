"""Writes the GGUF container, a tensor at a time."""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gemlet.formats.gguf.container import ARRAY, MAGIC, NUMBERS, STRING, TENSOR_TYPES, StringArray
from gemlet.formats.hf.safetensors_writer import Entry
from gemlet.formats.tensors import byte_count
from gemlet.storage import atomic_writer

_VERSION = 3
_ALIGNMENT = 32
_NUMBER_CODES = {np.dtype("<" + letter): code for code, letter in NUMBERS.items()}
_TYPE_CODES = {name: code for code, name in TENSOR_TYPES.items()}


def write_gguf(path: Path, entries: Sequence[Entry], metadata: Mapping[str, Any]) -> None:
    """Atomically. Values are strings, lists of them, numpy arrays, or numbers, which get 32 bits if they fit."""
    header = [MAGIC, struct.pack("<IQQ", _VERSION, len(entries), len(metadata))]
    header += [_string(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for name, kind, shape, _ in entries:
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), _TYPE_CODES[kind], offset)
        header.append(_string(name) + place)
        offset += math.ceil(byte_count(kind, shape) / _ALIGNMENT) * _ALIGNMENT
    with atomic_writer(path, private=False) as file:
        file.writelines(header)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for name, kind, shape, chunks in entries:
            end = file.tell() + byte_count(kind, shape)
            file.writelines(chunks())
            if file.tell() != end:
                raise ValueError(f"the bytes of {name} do not fill its shape exactly")
            file.write(bytes(-end % _ALIGNMENT))


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list | StringArray):
        strings = StringArray.of(value) if isinstance(value, list) else value
        return struct.pack("<IIQ", ARRAY, STRING, len(strings)) + strings.packed()[0]
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _NUMBER_CODES[value.dtype], len(value)) + value.tobytes()
    if type(value) is int and abs(value) < 1 << 31:
        value = np.int32(value) if value < 0 else np.uint32(value)
    number = np.asarray(value, np.float32 if type(value) is float else None)
    return struct.pack("<I", _NUMBER_CODES[number.dtype]) + number.tobytes()

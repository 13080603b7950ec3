"""The safetensors container: reading where the tensors lie, which is all that a back end needs, and writing it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gemlet.errors import CheckpointError
from gemlet.formats.file_names import SAFETENSORS_INDEX, SINGLE_SAFETENSORS, safetensors_files
from gemlet.formats.files import MAX_JSON_BYTES, names_in, open_file, parse_json, quoted, read_json
from gemlet.formats.tensors import BLOCKS, FLOAT_TYPES, Entry, OpenFile, StoredTensor
from gemlet.storage import atomic_writer

_VALUE_BYTES = {"BOOL": 1, "BF16": 2} | {f"{kind}{8 * size}": size for kind in "FIU" for size in (1, 2, 4, 8)}
_COPIED_BYTES = 1 << 22


@dataclass(frozen=True)
class Safetensors:
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # a scalar has the shape (1,)
    # Name -> type of those that are not floats. They are a fault only if the model needs them.
    other_types: dict[str, str] = field(default_factory=dict)
    other_places: dict[str, tuple[OpenFile, int, int]] = field(default_factory=dict)  # their bytes [begin, end)
    metadata: dict[str, Any] = field(default_factory=dict)


def read_safetensors(folder: Path) -> Safetensors:
    """The tensors of a folder's one file, or of all its shards."""
    found = Safetensors()
    for name in _file_names(folder):
        _add_file(found, folder / name)
    return found


def read_safetensors_file(path: Path) -> Safetensors:
    found = Safetensors()
    _add_file(found, path)
    return found


def shard_names(index: Path) -> list[str]:
    """The files that a `model.safetensors.index.json` refers to."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f"{index} is damaged: it has no weight_map.")
    for name in places.values():
        if not isinstance(name, str) or not name.isprintable() or "/" in name or len(name.encode()) > 255:
            raise CheckpointError(f"{index} is damaged: {quoted(name)} is not the name of a file beside it.")
    return sorted(set(places.values()))


def _file_names(folder: Path) -> list[str]:
    # In the order that transformers looks, since saving over a sharded model can leave a stale index behind.
    names = names_in(folder)
    if SINGLE_SAFETENSORS in names:
        return [SINGLE_SAFETENSORS]
    if SAFETENSORS_INDEX not in names:
        return safetensors_files(names)
    shards = shard_names(folder / SAFETENSORS_INDEX)
    if missing := sorted(set(shards) - set(names)):
        raise CheckpointError(f"{folder} lacks {len(missing)} of its {len(shards)} shards, such as {missing[0]}.")
    return shards


def _add_file(found: Safetensors, path: Path) -> None:
    file = open_file(path)
    start = file.read(0, min(file.size, 9))
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{" or length > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is not a safetensors file.")
    entries = parse_json(file.read(8, length), f"The header of {path}")
    if isinstance(metadata := entries.pop("__metadata__", None), dict):
        found.metadata.update(metadata)
    needed = 0
    for name, entry in entries.items():
        if not _well_formed(entry):
            raise CheckpointError(f"{path} is damaged: the type, shape and place of {quoted(name)} do not agree.")
        if name in found.tensors or name in found.other_types:
            raise CheckpointError(f"{path} repeats {quoted(name)} from another file in its folder.")
        begin, end = (8 + length + offset for offset in entry["data_offsets"])
        needed = max(needed, end)
        if entry["dtype"] in FLOAT_TYPES:
            found.tensors[name] = StoredTensor(file, begin, entry["dtype"], tuple(entry["shape"]) or (1,))
        else:
            found.other_types[name] = entry["dtype"]
            found.other_places[name] = file, begin, end
    if needed > file.size:
        raise CheckpointError(f"{path} is truncated: it has {file.size:,} bytes of {needed:,}.")


def _well_formed(entry: Any) -> bool:
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [begin, end]}:
            if len(shape) > 8 or not all(type(n) is int and 0 <= n < 1 << 63 for n in [*shape, begin, end]):
                return False
            return kind not in FLOAT_TYPES or end - begin == math.prod(shape) * BLOCKS[kind][1]
    return False


def copied_entries(file: OpenFile, wanted: Callable[[str, tuple[OpenFile, int]], bool]) -> Iterator[Entry]:
    """Tensors of a file that has been read, exactly as it holds them: also integers, and scalars without an axis.

    `wanted` is given each one's name and place.
    """

    def chunks(begin: int, end: int) -> Iterator[bytes]:
        return (file.read(at, min(_COPIED_BYTES, end - at)) for at in range(begin, end, _COPIED_BYTES))

    length = int.from_bytes(file.read(0, 8), "little")
    entries = parse_json(file.read(8, length), str(file.path))
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        begin, end = (8 + length + offset for offset in entry["data_offsets"])
        if wanted(name, (file, begin)):
            if math.prod(entry["shape"]) * _VALUE_BYTES.get(entry["dtype"], -1) != end - begin:
                raise CheckpointError(f"{file.path} stores {quoted(name)} in a way that gemlet cannot copy.")
            yield name, entry["dtype"], entry["shape"], partial(chunks, begin, end)


def write_safetensors(path: Path, entries: Sequence[Entry], metadata: Mapping[str, str]) -> None:
    """Write atomically, a tensor at a time, readable as the umask allows. Failures are plain `OSError`s.

    Tensors of wider types go first, and otherwise in the order given, so that each is aligned when the file is mapped.
    """
    ordered = sorted(entries, key=lambda entry: -_VALUE_BYTES[entry[1]])
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    ends = [0]
    for name, kind, shape, _ in ordered:
        if name in header:
            raise ValueError(f"{name} is given twice")
        ends.append(ends[-1] + math.prod(shape) * _VALUE_BYTES[kind])
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": ends[-2:]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_writer(path, private=False) as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for (name, _, _, chunks), end in zip(ordered, ends[1:], strict=True):
            file.writelines(chunks())
            if file.tell() != start + end:
                raise ValueError(f"the bytes of {name} do not fill its shape exactly")

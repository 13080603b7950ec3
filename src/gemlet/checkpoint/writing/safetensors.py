"""Writes a safetensors file without holding more of it in memory than its caller does."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from gemlet.checkpoint.home import atomic_writer
from gemlet.checkpoint.stored import BLOCKS

# Name, type, shape, and what gives the tensor's bytes in row-major order when its turn comes.
Entry = tuple[str, str, Sequence[int], Callable[[], Iterable[bytes]]]


def write_safetensors(path: Path, entries: Sequence[Entry], metadata: Mapping[str, str]) -> None:
    """Atomically, and readable as the umask allows. Failures are plain `OSError`s.

    Tensors of wider types go first, and otherwise in the order given, so that each is aligned when the file is mapped.
    """
    ordered = sorted(entries, key=lambda entry: -_value_bytes(entry[1]))
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    ends = [0]
    for name, kind, shape, _ in ordered:
        if name in header:
            raise ValueError(f"{name} is given twice")
        ends.append(ends[-1] + math.prod(shape) * _value_bytes(kind))
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": ends[-2:]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_writer(path, private=False) as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for (name, _, _, chunks), end in zip(ordered, ends[1:], strict=True):
            file.writelines(chunks())
            if file.tell() != start + end:
                raise ValueError(f"the bytes of {name} do not fill its shape exactly")


def _value_bytes(kind: str) -> int:
    """Types other than the floats, such as I64 and U8, are named by their bits."""
    return BLOCKS[kind][1] if kind in BLOCKS else 1 if kind == "BOOL" else int(kind[1:]) // 8

"""Writes a safetensors file without holding more of it in memory than its caller does."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from gemlet.storage import atomic_writer

# Name, type, shape, and what gives the tensor's bytes in row-major order when its turn comes.
Entry = tuple[str, str, Sequence[int], Callable[[], Iterable[bytes]]]
VALUE_BYTES = {"BOOL": 1, "BF16": 2} | {f"{kind}{8 * size}": size for kind in "FIU" for size in (1, 2, 4, 8)}


def write_safetensors(path: Path, entries: Sequence[Entry], metadata: Mapping[str, str]) -> None:
    """Atomically, and readable as the umask allows. Failures are plain `OSError`s.

    Tensors of wider types go first, and otherwise in the order given, so that each is aligned when the file is mapped.
    """
    ordered = sorted(entries, key=lambda entry: -VALUE_BYTES[entry[1]])
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    ends = [0]
    for name, kind, shape, _ in ordered:
        if name in header:
            raise ValueError(f"{name} is given twice")
        ends.append(ends[-1] + math.prod(shape) * VALUE_BYTES[kind])
        header[name] = {"dtype": kind, "shape": list(shape), "data_offsets": ends[-2:]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_writer(path, private=False) as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for (name, _, _, chunks), end in zip(ordered, ends[1:], strict=True):
            file.writelines(chunks())
            if file.tell() != start + end:
                raise ValueError(f"the bytes of {name} do not fill its shape exactly")

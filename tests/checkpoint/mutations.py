"""Damages a model in seeded ways and runs each result: `python -m tests.checkpoint.mutations MODEL FIRST_SEED COUNT`.

It has a process of its own, so that a crash in native code fails one test and names its seed. MODEL is changed in
place and put back. Each line of output is a seed, then "ran", "refused" and a message, or "FAILED" and an exception.
"""

import json
import random
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import gguf

import gemlet

NUMBERS = (0, 1, 2, 3, 7, 31, 32, 33, 64, 255, 320, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 63)
VALUES = (None, True, False, "", "x", [], [1], {}, {"a": 1}, -1, 0.5, 1e30, float("nan"), float("inf"), *NUMBERS)


def gguf_numbers(path: Path) -> list[list[tuple[int, int]]]:
    """For each key and tensor, the offset and size of its numbers: lengths, types, shapes, places and first values."""
    reader, records = gguf.GGUFReader(path), []
    tensors = [tensor.field for tensor in reader.tensors]
    keys = [field for name, field in reader.fields.items() if not name.startswith("general.")]
    # There are many more tensors than keys.
    for field in keys * (len(tensors) // len(keys) + 1) + tensors:
        at, places = field.offset, []
        for part in field.parts[:12]:
            if part.itemsize > 1 or part.size == 1:
                places += [(at + index * part.itemsize, part.itemsize) for index in range(part.size)]
            at += part.nbytes
        # A key's value, or a tensor's type and offset, counts more than once: most other damage ends the parse.
        records.append(places + places[-2:] + places[-1:] * 3)
    return records


def change_number(data: bytes, rng: random.Random, offset: int, size: int) -> bytes:
    old = int.from_bytes(data[offset : offset + size], "little")
    new = rng.choice((rng.choice(NUMBERS), old + rng.choice((-32, -1, 1, 32)), old * 2, old // 2, rng.randrange(32)))
    return data[:offset] + (new % (1 << 8 * size)).to_bytes(size, "little") + data[offset + size :]


def change_bytes(data: bytes, rng: random.Random) -> bytes:
    """A cut, a flipped bit, a hole or a run of NaNs, as likely in the first kilobytes as in all the rest."""
    at = rng.randrange(min(len(data), rng.choice((16_000, len(data)))))
    patch = rng.choice((None, bytes([data[at] ^ 1 << rng.randrange(8)]), bytes(64), b"\xff" * 64, rng.randbytes(4096)))
    return data[:at] if patch is None else (data[:at] + patch + data[at + len(patch) :])[: len(data)]


def change_json(data: bytes, rng: random.Random) -> bytes:
    """One value, at any depth, dropped, scaled or replaced."""
    parent = root = json.loads(data)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(old := parent[key], dict | list) and old and rng.random() < 0.9):
            break
        parent = old
    near = (old + 1, old - 1, old * 2, old // 2) * 8 if type(old) is int else ()
    parent[key] = rng.choice((*VALUES, *near))
    if rng.random() < 0.1:
        del parent[key]
    return json.dumps(root).encode()


def change_header(data: bytes, rng: random.Random) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    header = change_json(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:]


def damaged(model: Path, seeds: range) -> Iterator[int]:
    """Yields each seed while the model has its damage."""
    files = {file: file.read_bytes() for file in (sorted(model.iterdir()) if model.is_dir() else [model])}
    numbers = [] if model.is_dir() else gguf_numbers(model)
    for seed in seeds:
        rng = random.Random(seed)
        (file,) = rng.choices(list(files), [1 if "generation" in file.name else 4 for file in files])
        data = files[file]
        if rng.random() < 0.25:
            file.write_bytes(change_bytes(data, rng))
        elif numbers:
            file.write_bytes(change_number(data, rng, *rng.choice(rng.choice(numbers))))
        else:
            file.write_bytes((change_json if file.suffix == ".json" else change_header)(data, rng))
        try:
            yield seed
        finally:
            file.write_bytes(data)


def outcome(path: Path) -> str:
    try:
        model = gemlet.load(path, threads=2, device="cpu", cache=False)
        # Longer than the window, so that local layers' pages are reached too.
        model.generate("Every byte of it ~ 好", max_tokens=3, seed=0)
        model.chat([{"role": "user", "content": "Hi"}], max_tokens=1, seed=0)
    except gemlet.GemletError as error:
        return f"refused {json.dumps(str(error))}"
    except Exception:
        return f"FAILED {json.dumps(traceback.format_exc(-3))}"
    return "ran"


if __name__ == "__main__":
    warnings.simplefilter("error")
    model, first, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    if (whole := outcome(model)) != "ran":
        sys.exit(f"The undamaged model {whole}")
    for seed in damaged(model, range(first, first + count)):
        print(seed, end=" ", flush=True)
        print(outcome(model), flush=True)

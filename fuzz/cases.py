"""A case is JSON, so one mutator serves every format and a finding can be read.

A target turns a case's `value` into files with sound lengths and checksums, so that damage gets behind those. Its
`edits` change bytes instead, and reach what the structure cannot express.
"""

import copy
import json
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

NUMBERS = (0, 1, 2, 3, 7, 31, 32, 33, 64, 255, 256, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 63, 10**400)
ODDITIES = (None, True, False, "", "x", [], [1], [[]], {}, {"a": 1}, -1, 0.5, 1e-30, 1e30, float("nan"), float("inf"))
LETTERS = ("\0", "\n", " ", '"', "\\", "/", "../", "{", "}", "[", "]", ":", ",", "<", ">", "▁", "好", "\x1b", "\ud800")
PATCHES = (b"\0", b"\xff", b"\x7f", bytes(8), b"\xff" * 4, b"\xff" * 64, b"\0\x7c", b"\0\0\x80\x7f", b"[" * 2000)


class Case(NamedTuple):
    value: Any
    edits: tuple[tuple[int, int, str], ...] = ()  # offset, bytes removed, hex of the bytes put there

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Case":
        return cls(*json.loads(data))

    def edited(self, data: bytes) -> bytes:
        for offset, removed, added in self.edits:
            at = offset % (len(data) + 1)
            data = data[:at] + bytes.fromhex(added) + data[at + removed :]
        return data


class Target(NamedTuple):
    seeds: Callable[..., Iterable[Any]]  # given a `Tiny` and a folder for whatever files `run` needs; yields values
    run: Callable[[Case, Path, Path], object]  # given that folder and an empty one, which is also GEMLET_HOME
    packages: tuple[str, ...]  # of gemlet: where its parser is
    libraries: tuple[str, ...] = ()  # large ones, whose own mappings the memory cap leaves out


class Unwritable(Exception):
    """The format has no way to hold this case."""


@contextmanager
def writing() -> Iterator[None]:
    """Around a target's own code that lays a case out, whose failures say nothing about gemlet."""
    try:
        yield
    except Exception as error:
        raise Unwritable from error


class Mutator:
    def __init__(self, seeds: list[Case], words: Iterable[str]) -> None:
        """`words` are tried as keys and strings, beside those of the seeds."""
        self._members = [member for seed in seeds for member in _members(seed.value)]
        self._words = sorted({"", *words, *(key for key, _ in self._members)})

    def mutate(self, case: Case, rng: random.Random) -> Case:
        root, edits = [copy.deepcopy(case.value)], [edit for edit in case.edits if rng.random() < 0.7]
        for _ in range(rng.choice((1, 1, 1, 2, 4))):
            if rng.random() < 0.2:
                edits.append(_edit(rng))
            else:
                self._change(root, 0, rng)
        return Case(root[0], tuple(edits))

    def _change(self, parent: Any, key: Any, rng: random.Random, depth: int = 0) -> None:
        old = parent[key]
        if isinstance(old, dict | list) and old and rng.random() > (0.02 if depth < 2 else 0.15):
            self._change(old, rng.choice(list(old) if isinstance(old, dict) else range(len(old))), rng, depth + 1)
        elif depth and rng.random() < 0.1:
            del parent[key]
        elif depth and rng.random() < 0.2:
            self._add_beside(parent, key, rng)
        else:
            parent[key] = self._near(old, rng) if rng.random() < 0.6 else self._anything(rng)

    def _add_beside(self, parent: Any, key: Any, rng: random.Random) -> None:
        if isinstance(parent, list):
            parent.insert(key, copy.deepcopy(rng.choice(parent)))
        elif rng.random() < 0.5:
            name, value = rng.choice(self._members)
            parent[name] = copy.deepcopy(value)
        else:  # GGUF's keys begin with their section
            parent[key[: key.find(".") + 1] + rng.choice(self._words)] = self._anything(rng)

    def _near(self, old: Any, rng: random.Random) -> Any:
        if isinstance(old, bool):
            return not old
        if isinstance(old, int | float):
            return rng.choice((old + 1, old - 1, old + 32, old * 2, old // 2, -old, [old], rng.randrange(32)))
        if isinstance(old, str):
            at = rng.randint(0, len(old))
            added = rng.choice(("", rng.choice(LETTERS), rng.choice(self._words), chr(rng.randrange(256)), old[at:]))
            return old[:at] + added + old[at + rng.choice((0, 0, 1, 4, len(old))) :]
        return rng.choice((old[: len(old) // 2], old * 2)) if isinstance(old, list) else self._anything(rng)

    def _anything(self, rng: random.Random) -> Any:
        return copy.deepcopy(rng.choice(rng.choice((ODDITIES, NUMBERS, self._words, [rng.choice(self._members)[1]]))))


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _members(child)


def _edit(rng: random.Random) -> tuple[int, int, str]:
    added = rng.choice((rng.choice(PATCHES), rng.randbytes(rng.choice((1, 1, 4)))))
    removed = rng.choice((len(added),) * 6 + (0, 1 << 30))
    return rng.randrange(1 << rng.choice((6, 10, 12, 14, 20))), removed, added.hex()

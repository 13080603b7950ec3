"""Stand-ins for the extension's classes that send the work to driver.cpp, so the same tests judge another CPU.

GEMLET_TEST_DRIVER is the command that starts the driver. Each message is a 64-bit length and that many bytes.
As a script, this prints the kernel set that gemlet chooses on that CPU.
"""

import atexit
import functools
import os
import shlex
import subprocess
from dataclasses import dataclass, field

import numpy as np

from gemlet.backends.native import _core
from gemlet.backends.native.targets import choose_kernels
from tests.backends.native.oracles import QUANTISED


@functools.cache
def _driver() -> subprocess.Popen:
    command = shlex.split(os.environ["GEMLET_TEST_DRIVER"])
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


def _send(*messages) -> None:
    for message in messages:
        if isinstance(message, list):
            message = np.array(message, np.int64)
        data = b"" if message is None else message.encode() if isinstance(message, str) else message.tobytes()
        _driver().stdin.write(len(data).to_bytes(8, "little") + data)


def _receive(into: np.ndarray | None = None) -> bytes:
    _driver().stdin.flush()
    length = _driver().stdout.read(8)
    assert length, f"the driver ended with status {_driver().wait()}"
    data = _driver().stdout.read(int.from_bytes(length, "little"))
    if into is not None:
        into[:] = np.frombuffer(data, into.dtype).reshape(into.shape)
    return data


def _path(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def supported_kernels() -> list[str]:
    _send("kernels")
    return _receive().decode().split()


class Matrix:
    int16 = False

    def __init__(self, descriptor, offset, kind, rows, columns, slices, stride, order) -> None:
        self.rows, self.columns, self.quantised = rows, columns, kind in QUANTISED
        self.messages = _path(descriptor), kind, [offset, rows, columns, slices, stride, *order]


class Adapter(list):
    def add(self, matrix, half, rank, scale, factors) -> None:
        self.append((*matrix.messages, [half, rank], np.float32(scale), factors))


def KvPlace(kind, offset, heads, dim, kv_type) -> tuple[int, ...]:
    return kind, offset, heads, dim, kv_type.value


@dataclass(slots=True)
class Op:
    code: _core.Code = _core.Code.Function
    function: _core.Function = _core.Function.Add
    level: int = 0
    out: int = -1
    x: int = -1
    y: int = -1
    width: int = 0
    y_width: int = 0
    group: int = 0
    start: int = 0
    quantise: bool = False
    a: float = 0
    b: float = 0
    kv: tuple[int, ...] = (0, 0, 0, 0, 0)
    constants: np.ndarray | None = None
    matrices: list[Matrix] = field(default_factory=list)

    def set_constants(self, values) -> None:
        self.constants = values

    def send(self) -> None:
        sizes = [self.level, self.out, self.x, self.y, self.width, self.y_width, self.group, self.start]
        _send([self.code.value, self.function.value, *sizes, self.quantise, *self.kv, len(self.matrices)])
        _send(np.float32([self.a, self.b]), self.constants)
        for matrix in self.matrices:
            _send(*matrix.messages)


@dataclass
class Program:
    slot_bytes: list[int]
    stages: list[list[Op]]
    levels: int
    result: int
    result_width: int

    def send(self) -> None:
        _send(self.slot_bytes, [len(stage) for stage in self.stages], [self.levels, self.result, self.result_width])
        for stage in self.stages:
            for op in stage:
                op.send()


@dataclass
class Executor:
    kernels: str
    threads: int

    def prefer_int16(self, matrix) -> None:
        """The driver multiplies floats as they are stored, as every Arm set does."""

    def load(self, matrix) -> None:
        """The driver keeps nothing between requests."""

    def decode(self, matrix, out) -> None:
        _send("decode", self.kernels, [self.threads], *matrix.messages)
        _receive(out)

    def run(self, program, result, counts, inputs, tables=(), adapters=(), **arrays) -> None:
        _send("run", self.kernels, [self.threads])
        program.send()
        names = "tokens", "positions", "owners", "key_ranges", "supplied_rows", "supplied"
        _send(counts, *(arrays.get(name) for name in names), *inputs)
        runs = [run for table in tables for run in table]
        pages = [page.bytes() for _, pages in runs for page in pages]
        _send([number for first, pages in runs for number in (first, len(pages))], *pages)
        _send([-1 if adapter is None else len(adapter) for adapter in adapters])
        _send(*(message for adapter in adapters for change in adapter or () for message in change))
        for array in (result, *pages):
            _receive(array)


class Shortlist:
    def __init__(self, head, *factors) -> None:
        self.head, self.factors = head, np.float32(factors)

    def read(self, executor, descriptor, offset) -> None:
        self.path, self.offset = _path(descriptor), offset

    def search(self, executor, hidden, wanted) -> list[tuple[np.ndarray, np.ndarray]]:
        results = []
        for state, (scanned, refined, also, allowed) in zip(hidden, wanted, strict=True):
            _send("search", executor.kernels, [executor.threads], *self.head.messages, self.factors)
            _send(self.path, [self.offset, scanned, refined], state, also, allowed)
            results.append((np.frombuffer(_receive(), np.int32), np.frombuffer(_receive(), np.float32)))
        return results


def stand_in(replace=setattr) -> None:
    for thing in (Adapter, Executor, KvPlace, Matrix, Op, Program, Shortlist, supported_kernels):
        replace(_core, thing.__name__, thing)


if __name__ == "__main__":
    stand_in()
    print(choose_kernels())

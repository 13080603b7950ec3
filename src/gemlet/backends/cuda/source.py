"""Writing the source of a kernel, and noting what its arguments stand for."""

import struct
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gemlet.backends.cuda.cards import Card, Kernel
from gemlet.backends.cuda.formats import FORMATS
from gemlet.backends.cuda.weights import Matrix
from gemlet.backends.recorder import Function, Node

_FLOATS = {"F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
_KV_TYPES = {"f32": "tl.float32", "f16": "tl.float16", "q8": "tl.int8"}

_OF_ONE = {Function.Tanh: "rows.tanh", Function.Gelu: "rows.gelu", Function.Silu: "rows.silu"}

# Triton builds a launcher in C for each number of arguments, so there should be few such numbers.
_ARGUMENT_STEP = 16


class Shape(NamedTuple):
    """All that a step's launches depend on. Its counts are bounds: the kernels read the true ones on the card."""

    rows: tuple[int, ...]  # by level
    runs: int = 1  # of rows that follow each other in one sequence
    decoding: bool = False  # each sequence has one row, and every row goes through all layers
    best: int = 0  # tokens to list for each row of the last level


@dataclass(frozen=True)
class Field:
    """An array of a step's description, from its element `index` on. `inputs.py` lists them."""

    name: Hashable
    index: int = 0


@dataclass(frozen=True)
class Buffer:
    """Memory in the workspace. A node's value is [rows, terms, stride], and is the sum of its terms."""

    owner: Hashable


@dataclass(frozen=True)
class Constants:
    node: Node


Argument = int | Field | Buffer | Constants


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: tuple[Argument, ...]


class Context(NamedTuple):
    """What the launches of one stage are written for."""

    card: Card
    shape: Shape
    terms: Mapping[Node, int]  # of the stage's inputs that have several
    stored: frozenset[Node]  # the stage's nodes that are read after it
    summable: frozenset[Node]  # those of them whose readers can add up terms


class Lowered(NamedTuple):
    launches: list[Launch]
    buffers: dict[Buffer, int]  # the bytes of each that the stage writes
    terms: dict[Node, int]


def stride_of(node: Node) -> int:
    return -(-node.width // 8) * 8


def type_of(node: Node) -> str:
    return "bfloat16" if node.applies(Function.Quantise) else "float32"


def bytes_of(node: Node, rows: int) -> int:
    return rows * stride_of(node) * (2 if node.applies(Function.Quantise) else 4)


def kv_type_of(node: Node) -> str:
    return _KV_TYPES[node.settings["kv"].type]


class Source:
    """What differs between layers is an argument, so that they share their kernels.

    A kernel has three sections. `early` may read only what no kernel writes, since it can run while earlier kernels
    do. `loads` come next, all together so that their latencies overlap.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.early: list[str] = []
        self.loads: list[str] = []
        self.lines: list[str] = []
        self._arguments: list[Argument] = []
        self._declared: dict[Hashable, str] = {}
        self._declarations: list[str] = []
        self._names, self._depth = 0, 0

    def let(self, expression: str, section: list[str] | None = None, count: int = 1) -> str:
        """The name, or the `count` names, of the expression's value."""
        names = ", ".join(f"v{self._names + index}" for index in range(count))
        self._names += count
        self.add(f"{names} = {expression}", section)
        return names

    def add(self, line: str, section: list[str] | None = None) -> None:
        if section is None:
            self.lines.append("    " * self._depth + line)
        else:
            section.append(line)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header + ":")
        self._depth += 1
        yield
        self._depth -= 1

    def integer(self, value: int) -> str:
        return self._argument(value, "{}.to(tl.int32)")

    def number(self, value: float) -> str:
        bits = struct.unpack("<i", struct.pack("<f", value))[0]
        return self._argument(bits, "{}.to(tl.int32).to(tl.float32, bitcast=True)")

    def pointer(self, target: Argument, kind: str) -> str:
        if (target, kind) not in self._declared:
            alignment = 4 if isinstance(target, Field) else 16
            self._declared[target, kind] = self._argument(target, f"instructions.pointer({{}}, tl.{kind}, {alignment})")
        return self._declared[target, kind]

    def field(self, name: Hashable, kind: str = "int32") -> str:
        return self.pointer(Field(name), kind)

    def count(self, level: int) -> str:
        """How many rows the step has at that level."""
        if ("count", level) not in self._declared:
            counts = self.pointer(Field("counts", level), "int32")
            self._declared["count", level] = self.let(f"tl.load({counts})", self._declarations)
        return self._declared["count", level]

    def buffer(self, node: Node) -> str:
        return self.pointer(Buffer(node), type_of(node))

    def constants(self, node: Node) -> str:
        return self.pointer(Constants(node), "float32")

    def matrix(self, matrix: Matrix) -> tuple[str, int, str]:
        """A pointer to it, the elements from one row to the next, and the constants `HIGH, SCALES`."""
        kind, size = _FLOATS.get(matrix.type, ("int32", 4))
        high, scales = FORMATS.get(matrix.type, (0, ""))
        return self.pointer(matrix.address, kind), matrix.row_bytes // size, f"{high}, {scales!r}"

    def value(self, node: Node, row: str, columns: str, mask: str) -> str:
        """An expression that reads a value which is in the workspace."""
        terms, stride = self.context.terms.get(node, 1), stride_of(node)
        start = f"{self.buffer(node)} + {row} * {terms * stride} + {columns}"
        return " + ".join(f"tl.load({start} + {term * stride}, {mask}, 0.0).to(tl.float32)" for term in range(terms))

    def elementwise(self, node: Node, x: str, y: str) -> str:
        """An expression for one of `ELEMENTWISE`, or for a rounding, which is left to the store."""
        match node.function:
            case Function.Add:
                return f"{x} + {y}"
            case Function.Multiply:
                return f"{x} * {y}"
            case Function.Scale:
                return f"{x} * {self.number(node.settings['a'])}"
            case Function.Clamp:
                return f"rows.clamp({x}, {self.number(node.settings['a'])}, {self.number(node.settings['b'])})"
            case Function.Quantise:
                return x
        return f"{_OF_ONE[node.function]}({x})"

    def launch(self, name: str, grid: tuple[int, ...], warps: int, stages: int = 1) -> Launch:
        # Every program waits, also one with nothing to do: the next kernel relies on this one for all before it.
        start, wait = ["instructions.let_next_start()"], ["instructions.await_previous()"]
        if not self.context.card.chip.overlaps:
            start = wait = []
        lines = [*start, *self._declarations, *self.early, *wait, *self.loads, *self.lines]
        padding = -len(self._arguments) % _ARGUMENT_STEP
        body = "\n".join(f"    {line}" for line in lines)
        kernel = Kernel(name, body, len(self._arguments) + padding, warps, stages)
        x, y, z = (*grid, 1, 1)[:3]
        return Launch(kernel, (x, y, z), (*self._arguments, *[0] * padding))

    def _argument(self, argument: Argument, cast: str) -> str:
        self._arguments.append(argument)
        return self.let(cast.format(f"a{len(self._arguments) - 1}"), self._declarations)

"""The ops protocol, implemented by writing down what was asked. The native and cuda back ends replay the record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NoReturn, Protocol

import numpy as np

from gemlet.backends.base import Floats
from gemlet.model.family import Activation

# csrc/program.h says what each of these does, and which settings it has.
Code = Enum("Code", "Function Input Embed Lookup Turns Columns Route KvWrite Linear Gated Attend Experts")
Function = Enum(
    "Function",
    "Add Multiply MultiplyByFirst Scale Clamp Tanh Gelu Silu Centre Sparsify RmsNorm MatchMagnitude Rope Quantise "
    "RoundToInt16",
)

# Each column of the result depends only on that column of the inputs.
ELEMENTWISE = tuple(Function[name] for name in ("Add", "Multiply", "Scale", "Clamp", "Tanh", "Gelu", "Silu"))

_ACTIVATIONS = {"gelu": Function.Gelu, "silu": Function.Silu}


class Matrix(Protocol):
    rows: int
    columns: int
    quantised: bool  # whether its input is rounded first, to whatever the back end multiplies


class Weights(Protocol):
    def vector(self, name: str) -> Floats: ...

    def matrix(self, name: str, *, load: bool = True) -> Matrix:
        """Without `load`, a step needs only a few of its rows."""


# (layer, KV heads, head size) -> where that layer's keys and values go, in the back end's own terms
PlaceKv = Callable[[int, int, int], Any]


@dataclass(eq=False)
class Node:
    code: Code
    width: int
    inputs: tuple["Node", ...] = ()
    function: Function = Function.Add
    matrices: tuple[Any, ...] = ()
    constants: Floats | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    level: int = 0  # which of a step's row counts it runs on

    def applies(self, *functions: Function) -> bool:
        return self.code is Code.Function and self.function in functions


@dataclass(frozen=True, eq=False)
class Traced:
    node: Node
    level: int = 0  # 0 for all rows of a step, i + 1 for those that need the output of layer i

    @property
    def width(self) -> int:
        return self.node.width

    def __bool__(self) -> NoReturn:
        raise TypeError("A definition cannot branch on a value: it is recorded once and replayed.")


class Recorder:
    def __init__(self, weights: Weights, place_kv: PlaceKv | None = None) -> None:
        self._weights, self._place_kv = weights, place_kv
        self.nodes: list[Node] = []
        self._roundings: dict[tuple[Function, Node], Node] = {}
        self.places: dict[int, Any] = {}

    def needed(self, result: Node, levels: int) -> list[Node]:
        """Drop what feeds neither the result nor the cache, and run the rest on just the rows that its readers need."""
        found = {node: node.level for node in self.nodes if node.code in (Code.KvWrite, Code.Input)}
        found.setdefault(result, levels - 1)
        for node in reversed(self.nodes):
            if node in found:
                node.level = found[node]
                for source in node.inputs:
                    found[source] = min(node.level, found.get(source, levels - 1))
        return [node for node in self.nodes if node in found]

    def input(self, width: int) -> Traced:
        """The next of the arrays that a run is given."""
        return self._record(Code.Input, width, start=sum(node.code is Code.Input for node in self.nodes))

    def embed(self, scale: float) -> Traced:
        table = self._weights.matrix("embedding")
        return self._record(Code.Embed, table.columns, matrices=(table,), a=scale)

    def lookup(self, table: str, start: int, count: int) -> Traced:
        return self._record(Code.Lookup, count, matrices=(self._weights.matrix(table, load=False),), start=start)

    def take_rows(self, x: Traced, layer: int) -> Traced:
        return Traced(x.node, max(x.level, layer + 1))

    def columns(self, x: Traced, start: int, count: int) -> Traced:
        assert start + count <= x.width
        return self._record(Code.Columns, count, x, start=start)

    def linear(self, x: Traced, weight: str) -> Traced:
        return self.product(x, self._weights.matrix(weight))

    def product(self, x: Traced, matrix: Matrix) -> Traced:
        return self._record(Code.Linear, matrix.rows, self._input_for(matrix, x), matrices=(matrix,))

    def add(self, x: Traced, y: Traced) -> Traced:
        assert x.width == y.width
        return self._apply(Function.Add, x, y)

    def mul(self, x: Traced, y: Traced) -> Traced:
        assert y.width in (1, x.width)
        return self._apply(Function.Multiply if y.width == x.width else Function.MultiplyByFirst, x, y)

    def scale(self, x: Traced, factor: float) -> Traced:
        return self._apply(Function.Scale, x, a=factor)

    def gain(self, x: Traced, weight: str) -> Traced:
        gain = self._weights.vector(weight)
        return self.scale(x, float(gain[0])) if gain.size == 1 else self._apply(Function.Multiply, x, constants=gain)

    def bias(self, x: Traced, weight: str) -> Traced:
        return self._apply(Function.Add, x, constants=self._weights.vector(weight))

    def clamp(self, x: Traced, low: float, high: float) -> Traced:
        return self._apply(Function.Clamp, x, a=low, b=high)

    def tanh(self, x: Traced) -> Traced:
        return self._apply(Function.Tanh, x)

    def activate(self, x: Traced, kind: Activation) -> Traced:
        return self._apply(_ACTIVATIONS[kind], x)

    def sparsify(self, x: Traced, cutoff: float) -> Traced:
        return self._apply(Function.Sparsify, x, a=cutoff)

    def rms_norm(self, x: Traced, weight: str | None, eps: float, group: int | None = None) -> Traced:
        group = group or x.width
        gain = self._weights.vector(weight) if weight else np.ones(group, np.float32)
        return self._apply(Function.RmsNorm, x, constants=gain, group=group, a=eps)

    def layer_norm(self, x: Traced, weight: str, eps: float) -> Traced:
        return self.rms_norm(self._apply(Function.Centre, x), weight, eps)

    def match_magnitude(self, x: Traced, like: Traced, floor: float) -> Traced:
        return self._apply(Function.MatchMagnitude, x, like, a=floor)

    def turns(self, frequencies: tuple[float, ...]) -> Traced:
        return self._record(Code.Turns, 2 * len(frequencies), constants=np.array(frequencies, np.float32))

    def rope(self, x: Traced, turns: Traced, group: int) -> Traced:
        return self._apply(Function.Rope, x, turns, group=group, y_width=turns.width)

    def kv_write(self, k: Traced, v: Traced, layer: int, head_dim: int) -> None:
        assert self._place_kv
        self.places[layer] = self._place_kv(layer, k.width // head_dim, head_dim)
        self._record(Code.KvWrite, k.width, k, v, kv=self.places[layer])

    def attend(self, q: Traced, layer: int, scale: float, cap: float = 0.0) -> Traced:
        return self._record(Code.Attend, q.width, q, kv=self.places[layer], a=scale, b=cap)

    def route(self, scores: Traced, chosen: int, gain: str) -> Traced:
        return self._record(Code.Route, 2 * chosen, scores, constants=self._weights.vector(gain))

    def experts(self, x: Traced, routes: Traced, gate: str, up: str, down: str, kind: Activation) -> Traced:
        matrices = tuple(self._weights.matrix(name, load=False) for name in (gate, up, down))
        x = self._input_for(matrices[0], x)
        function = _ACTIVATIONS[kind]
        return self._record(
            Code.Experts, matrices[2].rows, x, routes, function=function, matrices=matrices, y_width=routes.width
        )

    def _input_for(self, matrix: Matrix, x: Traced) -> Traced:
        """`x` in the form that `matrix` multiplies, quantised once for all the matrices that share it."""
        assert matrix.columns == x.width
        return self._rounded(Function.Quantise, x) if matrix.quantised else x

    def _rounded(self, rounding: Function, x: Traced) -> Traced:
        if (rounding, x.node) not in self._roundings:
            self._roundings[rounding, x.node] = self._apply(rounding, x).node
        return Traced(self._roundings[rounding, x.node], x.level)

    def _apply(self, function: Function, *inputs: Traced, **settings: Any) -> Traced:
        return self._record(Code.Function, inputs[0].width, *inputs, function=function, **settings)

    def _record(
        self,
        code: Code,
        width: int,
        *inputs: Traced,
        function: Function = Function.Add,
        matrices: tuple[Matrix, ...] = (),
        constants: Floats | None = None,
        **settings: object,
    ) -> Traced:
        level = max((x.level for x in inputs), default=0)
        node = Node(code, width, tuple(x.node for x in inputs), function, matrices, constants, settings, level)
        self.nodes.append(node)
        return Traced(node, level)

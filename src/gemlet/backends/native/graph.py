"""Recorded ops, and how they become a program: pruned, fused, grouped into stages and given slots."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gemlet.backends.base import Floats
from gemlet.backends.native import _core
from gemlet.backends.native._core import Code, Function

_PRODUCTS = (Code.Linear, Code.Gated)
_ALONE = (Code.Attend, Code.Experts)
_IN_PLACE = {Function[name] for name in ("Add", "Multiply", "Scale", "Clamp", "Tanh", "Gelu", "Silu")}


@dataclass(eq=False)
class Node:
    code: Code
    width: int
    inputs: tuple["Node", ...] = ()
    function: Function = Function.Add
    matrices: tuple[_core.Matrix, ...] = ()
    constants: Floats | None = None
    settings: dict[str, object] = field(default_factory=dict)  # further fields of `_core.Op`
    level: int = 0  # which of a step's row counts it runs on

    def applies(self, *functions: Function) -> bool:
        return self.code is Code.Function and self.function in functions

    @property
    def row_bytes(self) -> int:
        quantised = self.applies(Function.Quantise) or self.settings.get("quantise")
        return _core.quantised_row_bytes(self.width) if quantised else _core.float_row_bytes(self.width)


def build_program(nodes: list[Node], result: Node, levels: int, *, fuse: bool = True) -> _core.Program:
    if fuse:
        _fuse_gated_products(nodes, result)
    stages = _group(_needed(nodes, result, levels - 1))
    slots, slot_bytes = _assign_slots(stages, result)
    ops = [[_as_op(node, slots) for node in stage] for stage in stages]
    return _core.Program(slot_bytes, ops, levels, slots[result], result.width)


def _fuse_gated_products(nodes: Sequence[Node], result: Node) -> None:
    """Rewrite `activation(gate x) * up x`, and its quantisation, into one node. What it replaces is left unused."""
    uses = Counter([result, *(source for node in nodes for source in node.inputs)])
    for node in nodes:
        if node.applies(Function.Multiply) and len(node.inputs) == 2:
            activated, up = node.inputs
            if not activated.applies(Function.Gelu, Function.Silu):
                continue
            gate = activated.inputs[0]
            linear = gate.code is Code.Linear and up.code is Code.Linear and gate.inputs == up.inputs
            if linear and uses[gate] == uses[up] == uses[activated] == 1:
                node.code, node.function = Code.Gated, activated.function
                node.inputs, node.matrices = gate.inputs, gate.matrices + up.matrices
        elif node.applies(Function.Quantise) and (gated := node.inputs[0]).code is Code.Gated and uses[gated] == 1:
            node.code, node.function, node.settings = Code.Gated, gated.function, {"quantise": True}
            node.inputs, node.matrices = gated.inputs, gated.matrices


def _needed(nodes: Sequence[Node], result: Node, last_level: int) -> list[Node]:
    """Drop what feeds neither the result nor the cache, and run the rest on just the rows that its readers need."""
    levels = {node: node.level for node in nodes if node.code in (Code.KvWrite, Code.Input)}
    levels.setdefault(result, last_level)
    for node in reversed(nodes):
        if node in levels:
            node.level = levels[node]
            for source in node.inputs:
                levels[source] = min(node.level, levels.get(source, last_level))
    return [node for node in nodes if node in levels]


def _group(nodes: Sequence[Node]) -> list[list[Node]]:
    """Threads meet only between stages, so a node joins the latest stage of its sort if its inputs allow."""
    stages: list[list[Node]] = []
    stage_of: dict[Node, int] = {}
    latest = {"rows": -1, "products": -1}
    for node in nodes:
        sort = "products" if node.code in _PRODUCTS else "rows"
        # Within a row-local stage a row meets the ops in order, so there an input may share the stage.
        earliest = max((stage_of[source] + (sort == "products") for source in node.inputs), default=0)
        if node.code in _ALONE:
            index = len(stages)
        else:
            index = latest[sort] = latest[sort] if latest[sort] >= earliest else len(stages)
        if index == len(stages):
            stages.append([])
        stages[index].append(node)
        stage_of[node] = index
    return stages


def _assign_slots(stages: list[list[Node]], result: Node) -> tuple[dict[Node, int], list[int]]:
    """Reuse a slot only for values of the same size: each row then touches only its own bytes, whatever its thread."""
    readers = Counter([result, *(source for stage in stages for node in stage for source in node.inputs)])
    slots: dict[Node, int] = {}
    slot_bytes: list[int] = []
    free: dict[int, list[int]] = defaultdict(list)

    def allocate(node: Node) -> None:
        if node.code is not Code.KvWrite:
            if not free[node.row_bytes]:
                free[node.row_bytes].append(len(slot_bytes))
                slot_bytes.append(node.row_bytes)
            slots[node] = free[node.row_bytes].pop()

    def release(node: Node) -> None:
        for source in node.inputs:
            readers[source] -= 1
            if not readers[source]:
                free[source.row_bytes].append(slots[source])

    for stage in stages:
        # Products run side by side, so none may take a slot that another is still reading.
        for together in [stage] if stage[0].code in _PRODUCTS else [[node] for node in stage]:
            for action in (release, allocate) if together[0].applies(*_IN_PLACE) else (allocate, release):
                for node in together:
                    action(node)
    return slots, slot_bytes


def _as_op(node: Node, slots: dict[Node, int]) -> _core.Op:
    op = _core.Op()
    op.code, op.function, op.level, op.width = node.code, node.function, node.level, node.width
    op.out = slots.get(node, -1)
    op.x, op.y = [*(slots[source] for source in node.inputs), -1, -1][:2]
    if node.matrices:
        op.matrices = list(node.matrices)
    if node.constants is not None:
        op.set_constants(node.constants)
    for name, value in node.settings.items():
        setattr(op, name, value)
    return op

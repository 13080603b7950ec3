"""How recorded ops become a program for the executor: fused, grouped into stages and given slots."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gemlet.backends.native import _core
from gemlet.backends.recorder import ELEMENTWISE, Code, Function, Node, Recorder, Traced

_PRODUCTS = (Code.Linear, Code.Gated)
_ALONE = (Code.Attend, Code.Experts)


class NativeRecorder(Recorder):
    def program(self, result: Traced, levels: int = 1, *, fuse: bool = True) -> _core.Program:
        if fuse:
            _fuse_gated_products(self.nodes, result.node)
        stages = _group(self.needed(result.node, levels))
        slots, slot_bytes = _assign_slots(stages, result.node)
        ops = [[_as_op(node, slots) for node in stage] for stage in stages]
        return _core.Program(slot_bytes, ops, levels, slots[result.node], result.width)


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
            if not free[_row_bytes(node)]:
                free[_row_bytes(node)].append(len(slot_bytes))
                slot_bytes.append(_row_bytes(node))
            slots[node] = free[_row_bytes(node)].pop()

    def release(node: Node) -> None:
        for source in node.inputs:
            readers[source] -= 1
            if not readers[source]:
                free[_row_bytes(source)].append(slots[source])

    for stage in stages:
        # Products run side by side, so none may take a slot that another is still reading.
        for together in [stage] if stage[0].code in _PRODUCTS else [[node] for node in stage]:
            for action in (release, allocate) if together[0].applies(*ELEMENTWISE) else (allocate, release):
                for node in together:
                    action(node)
    return slots, slot_bytes


def _row_bytes(node: Node) -> int:
    quantised = node.applies(Function.Quantise) or node.settings.get("quantise")
    return _core.quantised_row_bytes(node.width) if quantised else _core.float_row_bytes(node.width)


def _as_op(node: Node, slots: dict[Node, int]) -> _core.Op:
    op = _core.Op()
    op.code, op.function = _core.Code[node.code.name], _core.Function[node.function.name]
    op.level, op.width = node.level, node.width
    op.out = slots.get(node, -1)
    op.x, op.y = [*(slots[source] for source in node.inputs), -1, -1][:2]
    if node.matrices:
        op.matrices = list(node.matrices)
    if node.constants is not None:
        op.set_constants(node.constants)
    for name, value in node.settings.items():
        setattr(op, name, value)
    return op

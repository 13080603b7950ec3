"""No program, step or matrix, however wrong, makes the native code stray: it raises instead."""

import multiprocessing

import numpy as np
import pytest

from gemlet.backends.native import _core
from gemlet.backends.native._core import Code, Function
from gemlet.errors import CheckpointError
from tests.backends.native.rig import Rig

ROWS = 5


class Sample:
    """A right program that uses every op, and a right step, both open to damage."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        for name, kind, *shape in [
            ("embedding", "Q8_0", 10, 64),
            ("table", "Q4_K", 10, 256),
            *((name, "Q4_0", 64, 64) for name in ("gate", "up", "down")),
            *((name, "F16", 4, 64, 64) for name in ("gates", "ups", "downs")),
        ]:
            rig.matrix(name, kind, *shape)
        rig.vector("gains", 4)
        ops = rig.recorder(lambda layer, heads, dim: _core.KvPlace(0, 0, heads, dim, _core.KvType.F16))
        x = ops.add(ops.add(ops.embed(1.0), ops.lookup("table", 8, 64)), ops.input(64))
        x = ops.rope(ops.rms_norm(x, None, 1e-6, 32), ops.turns((0.5,) * 16), 32)
        ops.kv_write(x, x, 0, 32)
        x = ops.attend(x, 0, 1.0)
        x = ops.linear(ops.mul(ops.activate(ops.linear(x, "gate"), "gelu"), ops.linear(x, "up")), "down")
        x = ops.experts(x, ops.route(ops.columns(x, 3, 4), 2, "gains"), "gates", "ups", "downs", "silu")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_core, "Program", lambda *arguments: arguments)
            self.slots, self.stages, self.levels, self.result, self.width = ops.program(x)
        self.ops = [op for stage in self.stages for op in stage]
        self.page = _core.Buffer(2 * _core.kv_head_bytes(_core.KvType.F16, 32))
        self.step = {
            "result": np.empty((ROWS, 64), np.float32),
            "counts": [ROWS],
            "inputs": [rig.normal(ROWS, 64)],
            "tokens": np.arange(ROWS, dtype=np.int32),
            "positions": np.arange(ROWS, dtype=np.int32),
            "owners": np.zeros(ROWS, np.int32),
            "key_ranges": np.int32([[[0] * ROWS, [ROWS] * ROWS]] * 2),
            "tables": [[(0, [self.page]), (0, [])]],
            "supplied_rows": np.int32([-1, 0, -1, -1, -1]),
            "supplied": rig.normal(1, 64),
        }

    def op(self, which: Code | Function) -> _core.Op:
        return next(op for op in self.ops if which is (op.function if op.code is Code.Function else op.code))

    def run(self) -> np.ndarray:
        program = _core.Program(self.slots, self.stages, self.levels, self.result, self.width)
        self.rig.executor(2).run(program, **self.step)
        return self.step["result"]


@pytest.fixture
def sample(tmp_path):
    """The checks come before any kernel, so one set will do."""
    return Sample(Rig(_core.supported_kernels()[0], tmp_path))


def place(**changes):
    return _core.KvPlace(**{"kind": 0, "offset": 0, "heads": 2, "dim": 32, "type": _core.KvType.F16} | changes)


@pytest.mark.parametrize(
    ("which", "field", "value", "complaint"),
    [
        (Function.Add, "out", 99, "does not fit its slot"),
        (Function.Add, "x", -1, "does not fit its slot"),
        (Function.Add, "y", -1, "constants do not fit"),
        (Function.Add, "width", 65, "does not fit its slot"),
        (Function.Add, "width", 0, "width out of range"),
        (Function.Add, "level", 1, "level out of range"),
        (Function.Add, "code", Code.Attend, "cannot share a stage"),
        (Function.RmsNorm, "group", 0, "groups do not fill"),
        (Function.RmsNorm, "group", 64, "constants do not fit"),
        (Function.Rope, "y_width", 0, "turns do not fill"),
        (Function.Quantise, "width", 40, "whole blocks"),
        (Code.Input, "start", 1, "in order"),
        (Code.Embed, "width", 32, "embedding does not fit"),
        (Code.Lookup, "start", 200, "beyond the table"),
        (Code.Turns, "width", 30, "frequencies do not fit"),
        (Code.Columns, "start", 61, "does not fit its slot"),
        (Code.Columns, "start", -1, "out of range"),
        (Code.Route, "width", 10, "more routes than experts"),
        (Code.Linear, "width", 32, "product does not fit"),
        (Code.Linear, "matrices", [], "number of matrices"),
        (Code.Gated, "function", Function.Quantise, "not an activation"),
        (Code.Experts, "y_width", 3, "in pairs"),
        (Code.KvWrite, "kv", place(kind=2), "bad KV place"),
        (Code.KvWrite, "kv", place(heads=3), "heads do not fill"),
        (Code.Attend, "kv", place(dim=0), "heads out of range"),
        (Code.Attend, "kv", place(offset=64), "page too small"),
    ],
)
def test_wrong_ops(sample, which, field, value, complaint):
    setattr(sample.op(which), field, value)
    with pytest.raises(ValueError, match=complaint):
        sample.run()


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("result", np.empty((ROWS - 1, 64), np.float32), "result does not fit"),
        ("counts", [], "a count is needed"),
        ("counts", [-1], "counts out of order"),
        ("inputs", [], "number of inputs"),
        ("inputs", [np.zeros((ROWS, 63), np.float32)], "input does not fit"),
        ("tokens", None, "a token is needed"),
        ("tokens", np.int32([0, 1, 2, 3, 10]), "outside the vocabulary"),
        ("tokens", np.int32([0, 1, 2, 3, -1]), "outside the vocabulary"),
        ("positions", None, "a position is needed"),
        ("positions", np.int32([0, 1, 2, 3, 64]), "keys without a page"),
        ("positions", np.int32([-1, 1, 2, 3, 4]), "keys without a page"),
        ("owners", np.int32([0, 0, 0, 0, 1]), "owner out of range"),
        ("key_ranges", None, "key ranges are needed"),
        ("key_ranges", np.int32([[[0] * ROWS, [65] * ROWS]] * 2), "keys without a page"),
        ("key_ranges", np.int32([[[-1] * ROWS, [ROWS] * ROWS]] * 2), "keys without a page"),
        ("tables", [[(0, []), (0, [])]], "keys without a page"),
        ("tables", [[(-1, []), (0, [])]], "page number out of range"),
        ("tables", [[(0, [_core.Buffer(64)]), (0, [])]], "page too small"),
        ("supplied", None, "supplied row out of range"),
        ("supplied_rows", np.int32([0]), "supplied rows do not fit"),
    ],
)
def test_wrong_steps_are_refused_and_leave_no_trace(sample, name, value, complaint):
    expected, right = sample.run().copy(), sample.step[name]
    sample.step[name] = value
    with pytest.raises(ValueError, match=complaint):
        sample.run()
    sample.step[name] = right
    np.testing.assert_array_equal(sample.run(), expected)
    assert np.isfinite(expected).all()


def test_a_route_to_no_expert(sample):
    sample.op(Code.Experts).y = sample.op(Code.Experts).x
    with pytest.raises(ValueError, match="route to no expert"):
        sample.run()


def _damage_at_random(sample: Sample) -> None:
    rng, outcomes = sample.rig.rng, set()
    numbers = [-(2**31), -1, *range(9), 31, 32, 33, 63, 64, 65, 128, 4096, 2**24, 2**31 - 1]
    choices = dict.fromkeys(("level", "out", "x", "y", "width", "y_width", "group", "start"), numbers)
    choices |= {"code": list(Code), "function": list(Function), "quantise": [False, True]}
    choices |= {"matrices": [op.matrices for op in sample.ops]}
    choices |= {"kv": [place(heads=64 // dim, dim=dim, type=kind) for dim in (1, 64) for kind in _core.KvType]}

    def pick(options):
        return options[rng.integers(len(options))]

    for _ in range(10_000):
        targets = [(pick(sample.ops), pick(list(choices))) for _ in range(rng.integers(1, 4))]
        # A copy of the place, because the attribute is a view of the op's own.
        saved = [place() if name == "kv" else getattr(op, name) for op, name in targets]
        for op, name in targets:
            setattr(op, name, pick(choices[name]))
        try:
            sample.run()
            outcomes.add("ran")
        except ValueError:
            outcomes.add("refused")
        for (op, name), value in zip(targets, saved, strict=True):
            setattr(op, name, value)
    assert outcomes == {"ran", "refused"}


def test_random_damage_never_crashes(sample):
    child = multiprocessing.get_context("fork").Process(target=_damage_at_random, args=[sample])
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("Q9_9", 4, 32, 1, 0, []), "unknown tensor type"),
        (("Q4_0", 4, 33, 1, 0, []), "whole number of blocks"),
        (("F32", 0, 32, 1, 0, []), "size out of range"),
        (("F32", 4, 2**30, 1, 0, []), "size out of range"),
        (("F32", 4, 32, 0, 0, []), "expert count"),
        (("F32", 2, 32, 1, 0, [0]), "wrong length"),
        (("F32", 2, 32, 1, 0, [0, 2]), "row order out of range"),
    ],
)
def test_wrong_matrices(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        _core.Matrix(-1, 0, *arguments)


def test_a_matrix_beyond_the_end_of_its_file(sample):
    sample.rig.store("short", "Q4_0", (64, 64), np.zeros(100, np.uint8))
    with pytest.raises(CheckpointError, match="could not be read"):
        sample.rig.run(lambda ops, x: ops.linear(x, "short"), sample.rig.normal(1, 64))


@pytest.mark.parametrize(("kernels_name", "threads"), [("mmx", 1), ("portable", 0), ("portable", 100_000)])
def test_wrong_executors(kernels_name, threads):
    with pytest.raises(ValueError, match=r"cannot run the kernels|thread count"):
        _core.Executor(kernels_name, threads)


@pytest.mark.parametrize(
    ("code", "rank", "size", "complaint"),
    [
        (Code.Linear, 4, 4 * 128 * 2 - 1, "do not fit their matrix"),
        (Code.Linear, 3, 3 * 128 * 2, "rank out of range"),
        (Code.Linear, 0, 0, "rank out of range"),
        (Code.Experts, 4, 4 * 128 * 2, "only a single matrix"),
    ],
)
def test_wrong_adapters(sample, code, rank, size, complaint):
    with pytest.raises(ValueError, match=complaint):
        _core.Adapter().add(sample.op(code).matrices[0], True, rank, 1.0, np.zeros(size, np.uint8))


def test_every_owner_needs_an_entry_among_the_adapters(sample):
    sample.step |= {"tables": sample.step["tables"] * 2, "owners": np.int32([0, 0, 0, 0, 1]), "adapters": [None]}
    with pytest.raises(ValueError, match="owner out of range"):
        sample.run()

"""Adapters' products against float64, and the same bits whatever shares their step."""

import numpy as np
import pytest

from gemlet.backends.native.adapter import pack_adapter
from gemlet.backends.native.graph import NativeRecorder
from gemlet.backends.native.weights import Weights
from gemlet.model.adapter import LowRank
from tests.backends.native.oracles import ACTIVATIONS, as_input, assert_same_bits


def linear(ops, x):
    return ops.linear(x, "w")


def gated(ops, x):
    return ops.mul(ops.activate(ops.linear(x, "gate"), "gelu"), ops.linear(x, "up"))


def mlp(ops, x):
    return ops.linear(gated(ops, x), "down")


def change(rig, name, rank, size=1.0):
    rows, columns = rig.tensors[name].shape
    return LowRank(rig.normal(rank, columns) * np.float32(size), rig.normal(rows, rank) / np.float32(size), 0.3)


def delta(change):
    return change.scale * change.b.astype(np.float64) @ change.a


def run(rig, block, x, adapters, owners=0, *, half=True, threads=1):
    weights = Weights(rig.tensors, rig.executor())
    recorder = NativeRecorder(weights)
    program = recorder.program(block(recorder, recorder.input(x.shape[1])))
    packed = [None if adapter is None else pack_adapter(adapter, weights, half=half) for adapter in adapters]
    return rig.step(program, len(x), [x], threads, owners=np.full(len(x), owners, np.int32), adapters=packed)


def assert_close(result, expected, half):
    """Each factor's rounding to float16 is within 2^-11, and the terms' errors mostly cancel."""
    np.testing.assert_allclose(result, expected, rtol=0, atol=np.abs(expected).max() * (1e-3 if half else 3e-6))


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("kind", ["F32", "BF16", "Q4_0"])
def test_odd_sizes(rig, kind, half):
    unit = 32 if kind == "Q4_0" else 7
    for tokens, rows, blocks, rank in [(1, 1, 1, 1), (1, 200, 5, 16), (3, 33, 3, 5), (53, 70, 11, 37)]:
        w, x = rig.matrix("w", kind, rows, unit * blocks), rig.normal(tokens, unit * blocks)
        adapter = {"w": change(rig, "w", rank)}
        assert_close(run(rig, linear, x, [adapter], half=half), as_input(kind, x) @ (w + delta(adapter["w"])).T, half)


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_factors_beyond_float16(rig, size):
    w, x = rig.matrix("w", "Q8_0", 40, 64), rig.normal(2, 64) * np.float32(1e6)
    adapter = {"w": change(rig, "w", 8, size)}
    assert_close(run(rig, linear, x, [adapter]), as_input("Q8_0", x) @ (w + delta(adapter["w"])).T, half=True)


def test_padding_does_not_reach_a_result(rig):
    rig.matrix("w", "F32", 8, 33)
    adapter, x = {"w": change(rig, "w", 4)}, rig.normal(2, 33)
    clean = run(rig, linear, x, [adapter])
    rig.run(lambda ops, x: ops.scale(x, 2.0), np.full((8, 64), np.nan, np.float32))  # leaves NaN in the slots
    assert_same_bits(run(rig, linear, x, [adapter]), clean)


@pytest.mark.parametrize("names", [("gate",), ("up",), ("gate", "up")])
def test_changes_come_before_the_activation(rig, names):
    weights = {name: rig.matrix(name, "Q8_0", 300, 64) for name in ("gate", "up")}
    adapter = {name: change(rig, name, 6) for name in names}
    for tokens in (1, 11):  # in one piece, and in several
        x = rig.normal(tokens, 64)
        gate, up = (as_input("Q8_0", x) @ (w + (delta(adapter[n]) if n in names else 0)).T for n, w in weights.items())
        assert_close(run(rig, gated, x, [adapter], half=False), ACTIVATIONS["gelu"](gate) * up, half=False)


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_row_depends_on_its_own_adapter_alone(rig, kind):
    for name, shape in {"gate": (192, 32), "up": (192, 32), "down": (70, 192)}.items():
        rig.matrix(name, kind, *shape)
    adapters = [None, {name: change(rig, name, 8) for name in rig.tensors}, {"down": change(rig, "down", 3)}]
    x = rig.normal(400, 32)  # more rows than one product takes
    owners = np.concatenate([rig.rng.integers(0, 3, 100), np.repeat([1, 2, 0], [151, 100, 49])])
    mixed = run(rig, mlp, x, adapters, owners, threads=3)
    assert_same_bits(mixed[owners == 0], rig.run(mlp, x[owners == 0]))
    for owner in (1, 2):
        rows = np.flatnonzero(owners == owner)
        for some in (rows, rows[:1], rows[-5:]):
            assert_same_bits(mixed[some], run(rig, mlp, x[some], [adapters[owner]]))
        assert (mixed[rows] != rig.run(mlp, x[rows])).any(axis=1).all()

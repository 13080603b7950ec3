"""Matrix products against float64, and the same bits however they are divided."""

from itertools import chain

import numpy as np
import pytest

from gemlet.backends.native import _core
from gemlet.backends.native.targets import passes_self_check
from tests.backends.native.oracles import ACTIVATIONS, QUANTISED, TYPES, as_input, assert_same_bits, block_values


def linear(ops, x):
    return ops.linear(x, "w")


def assert_product(result, kind, x, w):
    """Within float32's rounding: of each term, and of each addition to a sum that holds the largest possible term."""
    x = as_input(kind, x)
    largest = np.outer(np.abs(x).max(1), np.abs(w).max(1))
    bound = 2**-23 * (4 * np.abs(x) @ np.abs(w).T + largest * w.shape[1] ** 0.5)
    assert result.shape == (len(x), len(w))
    np.testing.assert_array_less(np.abs(result - x @ w.T), np.nextafter(bound, np.inf))


def several_slabs(kind):
    """A number of columns that no kernel set unpacks in one piece."""
    return 1280 if kind in QUANTISED else 301


@pytest.mark.parametrize("kind", TYPES)
def test_odd_sizes(rig, kind):
    block = block_values(kind)
    for tokens, rows, columns in [(1, 1, block), (3, 33, 3 * block), (9, 17, 7 * block), (25, 70, several_slabs(kind))]:
        w, x = rig.matrix("w", kind, rows, columns), rig.normal(tokens, columns)
        assert_product(rig.run(linear, x), kind, x, w)


@pytest.mark.parametrize("kind", QUANTISED)
def test_extreme_levels_do_not_overflow(rig, kind):
    """Sums in 16-bit lanes wrap on the way, and come closest to their limit when every term is as large as can be."""
    column = np.arange(256)
    signs = [column < 256, column % 2, column // 2 % 2, column // 16 % 2, rig.rng.integers(0, 2, 256)]
    x = np.float32([(2 * sign - 1) * size for sign in signs for size in (127, -127)])
    for levels in (0x00, 0xFF, 0x7F, 0x80, 0x0F, 0xF0):
        expected = x.astype(np.float64) @ rig.matrix("w", kind, 32, 256, levels=levels).T
        for tokens in (2, len(x)):  # decoded on the way, and unpacked first
            result = rig.run(linear, x[:tokens])
            np.testing.assert_allclose(result, expected[:tokens], rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("kind", TYPES)
def test_activations_beyond_float16(rig, kind):
    """From 1e7 on even a block's scale would overflow float16, and at 1e-9 it would vanish."""
    w = rig.matrix("w", kind, 32, 512)
    x = rig.normal(6, 512) * np.float32([[1e5], [1e8], [1e-9], [0], [1], [1]])
    x[4, 100] = 1e5
    x[5, 32:64] = 0
    assert_product(rig.run(linear, x), kind, x, w)


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q8_0", "Q2_K", "Q6_K"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_activation_spoils_its_own_row_only(rig, kind, poison):
    rig.matrix("w", kind, 32, 256)
    x = rig.normal(33, 256)
    clean = rig.run(linear, x)
    x[np.arange(32), 64 + np.arange(32)] = poison
    result = rig.run(linear, x)
    assert not np.isfinite(result[:32]).any()
    assert_same_bits(result[32], clean[32])


@pytest.mark.parametrize("kind", TYPES)
def test_bits_do_not_depend_on_the_other_tokens(rig, kind):
    rig.matrix("w", kind, 20, several_slabs(kind))
    x, runner = rig.normal(199, several_slabs(kind)), rig.runner()
    together = runner.run(linear, x)
    for count in range(1, 20):
        rows = slice(10 * count - 10, 11 * count - 10)
        assert_same_bits(runner.run(linear, x[rows]), together[rows], count)


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K"])
def test_a_few_tokens_through_a_wide_matrix(rig, kind):
    """neon_i8mm pairs up to 12,288 columns of them at a time, and here the second piece starts inside a Q6_K block."""
    w, x = rig.matrix("w", kind, 9, 12544), rig.normal(3, 12544)
    together = rig.run(linear, x)
    assert_product(together, kind, x, w)
    for token in range(3):
        assert_same_bits(rig.run(linear, x[token : token + 1])[0], together[token], token)


@pytest.mark.parametrize("kind", TYPES)
def test_one_token_through_a_tall_matrix(rig, kind):
    """Alone, a token reads several far-apart tiles at once, in tasks of 64 rows or more; then the rows left over."""
    columns = 512 if kind in QUANTISED else 301
    w, x = rig.matrix("w", kind, 470, columns), rig.normal(2, columns)
    pair = rig.run(linear, x)
    assert_product(pair, kind, x, w)
    for threads in (1, 3):
        assert_same_bits(rig.run(linear, x[:1], threads=threads), pair[:1], threads)


@pytest.mark.parametrize("kind", ["BF16", "Q4_0", "Q4_K"])
def test_bits_do_not_depend_on_threads(rig, kind):
    w = rig.matrix("w", kind, 333, 512)
    for x in (rig.normal(1, 512), rig.normal(14, 512)):
        alone = rig.run(linear, x)
        assert_product(alone, kind, x, w)
        for threads in (2, 3, 16):
            assert_same_bits(rig.run(linear, x, threads=threads), alone, threads)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("gate", "up", "down", "hidden"),
    [("Q4_0", "Q4_0", "Q4_0", 2112), ("Q5_0", "Q8_0", "Q6_K", 256), ("Q4_1", "Q4_1", "F16", 150), ("F32",) * 3 + (37,)],
)
def test_fused_gate_equals_its_parts(rig, activation, gate, up, down, hidden):
    """Input and output have one width, so a fused kernel that wrote over its input would show."""
    gates, ups = rig.matrix("gate", gate, hidden, 64), rig.matrix("up", up, hidden, 64)
    downs = rig.matrix("down", down, 64, hidden)

    def gated(ops, x):
        return ops.mul(ops.activate(ops.linear(x, "gate"), activation), ops.linear(x, "up"))

    def mlp(ops, x):
        return ops.linear(gated(ops, x), "down")

    for x in (rig.normal(1, 64), rig.normal(13, 64)):
        middle, rounded = rig.run(gated, x), as_input(gate, x)
        expected = ACTIVATIONS[activation](rounded @ gates.T) * (rounded @ ups.T)
        np.testing.assert_allclose(middle, expected, rtol=0, atol=2e-6 * np.abs(expected).max())
        unfused = rig.run(mlp, x, fuse=False)
        assert_product(unfused, down, middle, downs)
        for threads in (1, 3):
            assert_same_bits(rig.run(mlp, x, threads=threads), unfused)


def test_the_gate_is_really_fused(rig, monkeypatch):
    for name in ("gate", "up", "down"):
        rig.matrix(name, "Q4_0", 32, 32)
    ops = rig.recorder()
    x = ops.input(32)
    result = ops.linear(ops.mul(ops.activate(ops.linear(x, "gate"), "gelu"), ops.linear(x, "up")), "down")
    monkeypatch.setattr(_core, "Program", lambda slots, stages, *rest: [op.code.name for op in chain(*stages)])
    assert ops.program(result) == ["Input", "Function", "Gated", "Linear"]


@pytest.mark.parametrize(("kind", "hidden"), [("F32", 45), ("Q4_0", 96)])
def test_experts(rig, kind, hidden):
    rig.matrix("gate", kind, 7, hidden, 64), rig.matrix("up", kind, 7, hidden, 64)
    rig.matrix("down", kind, 7, 50, hidden)
    gains, x, scores = rig.vector("gains", 7), rig.normal(30, 64), rig.normal(30, 7)

    def mixture(ops, x, scores):
        return ops.experts(x, ops.route(scores, 3, "gains"), "gate", "up", "down", "gelu")

    def dense(ops, x):
        return ops.linear(ops.mul(ops.activate(ops.linear(x, "one gate"), "gelu"), ops.linear(x, "one up")), "one down")

    # Each expert's output comes from the dense kernels, checked above, so that both round the same hidden values.
    outputs = []
    for expert in range(7):
        for name in ("gate", "up", "down"):
            stack = rig.tensors[name]
            stored = np.frombuffer(stack.file.read(stack.offset, stack.nbytes), np.uint8).reshape(7, -1)
            rig.store(f"one {name}", kind, stack.shape[1:], stored[expert])
        outputs.append(rig.run(dense, x))
    weights = np.exp(scores.astype(np.float64)) * (scores >= np.sort(scores)[:, [-3]])
    expected = np.einsum("te,etw->tw", weights / weights.sum(1, keepdims=True) * gains, outputs)

    result = rig.run(mixture, x, scores)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6 * np.abs(expected).max())
    assert_same_bits(rig.run(mixture, x, scores, threads=3), result)
    assert_same_bits(rig.run(mixture, x[11:12], scores[11:12]), result[11:12])


def test_the_check_at_load_accepts_these_kernels(rig, kernels):
    assert passes_self_check(kernels)

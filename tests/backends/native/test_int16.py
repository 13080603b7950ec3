"""Products with float matrices that were rounded to 16-bit integers as they were loaded."""

import numpy as np
import pytest

from gemlet.backends.native.blocks import NativeBlockRunner
from tests.backends.native.conftest import EMULATED
from tests.backends.native.oracles import assert_same_bits, gelu

BLOCK = 128


def linear(ops, x):
    return ops.linear(x, "w")


def runner_of(rig, threads=1):
    return NativeBlockRunner(rig.tensors, rig.executor(threads), roundable=rig.tensors)


def block_lengths(x):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, -x.shape[1] % BLOCK)])
    return np.linalg.norm(padded.reshape(len(x), -1, BLOCK), axis=2)


def assert_product(result, x, w):
    """A value is off by up to half a step, and a step is at most its block's length over 32,767."""
    share = min(BLOCK, x.shape[1]) ** 0.5 / 2 / 32767
    bound = (2 * share + 1e-6) * block_lengths(x) @ block_lengths(w).T
    assert result.shape == (len(x), len(w))
    np.testing.assert_array_less(np.abs(result - x.astype(np.float64) @ w.T), np.nextafter(bound, np.inf))


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_odd_sizes(rig, kind):
    for tokens, rows, columns in [(1, 1, 1), (3, 33, 3), (9, 17, 128), (13, 48, 129), (25, 70, 588), (7, 20, 4304)]:
        w, x = rig.matrix("w", kind, rows, columns), rig.normal(tokens, columns)
        result, expected = runner_of(rig).run(linear, x), x.astype(np.float64) @ w.T
        assert_product(result, x, w)
        assert np.linalg.norm(result - expected) < 2e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
def test_only_16_bit_floats_are_rounded_and_only_with_avx(rig, kernels, kind):
    rig.matrix("w", kind, 64, 1152)
    rounded, stored, x = runner_of(rig), rig.runner(), rig.normal(3, 1152)
    expected = kind in ("F16", "BF16") and kernels.startswith("avx") and not EMULATED
    assert np.array_equal(rounded.run(linear, x), stored.run(linear, x)) != expected
    if expected:
        assert rounded.weights.matrix("w").loaded_bytes == pytest.approx(rig.tensors["w"].nbytes, rel=0.02)


def test_parallel_rows_do_not_overflow(rig):
    """A sum is greatest when the activations are a multiple of the weights, whatever shape those have."""
    shapes = [np.arange(300) < count for count in (1, 2, 3, 64, 300)]
    w = np.float16([*shapes, *rig.normal(20, 300)])
    rig.store("w", "F16", w.shape, w)
    x = np.float32([*w, *-w])
    assert_product(runner_of(rig).run(linear, x), x, w)


def test_activations_of_any_size(rig):
    w = rig.matrix("w", "BF16", 32, 512)
    x = rig.normal(6, 512) * np.float32([[1e5], [1e12], [1e-9], [0], [1], [1]])
    x[4, 100] = 1e5
    x[5, 128:256] = 0
    assert_product(runner_of(rig).run(linear, x), x, w)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_value_spoils_its_own_results_only(rig, poison):
    w, x = np.float16(rig.normal(20, 141)), rig.normal(5, 141)
    rig.store("w", "F16", w.shape, w)
    clean = runner_of(rig).run(linear, x)
    x[0, 5] = x[1, 140] = w[0, 140] = poison
    rig.store("w", "F16", w.shape, w)
    result = runner_of(rig).run(linear, x)
    assert not np.isfinite(result[:2]).any()
    assert not np.isfinite(result[:, 0]).any()
    assert_same_bits(result[2:, 1:], clean[2:, 1:])


def test_bits_do_not_depend_on_threads_or_other_tokens(rig):
    rig.matrix("w", "BF16", 200, 301)
    x, runner = rig.normal(400, 301), runner_of(rig)
    together = runner.run(linear, x)
    assert_same_bits(runner_of(rig, threads=3).run(linear, x), together)
    for count in range(1, 18):
        assert_same_bits(runner.run(linear, x[count : 2 * count]), together[count : 2 * count])


@pytest.mark.parametrize("up_kind", ["BF16", "F32"])
def test_a_gated_mlp(rig, up_kind):
    gate, up = rig.matrix("gate", "BF16", 200, 70), rig.matrix("up", up_kind, 200, 70)
    down, x = rig.matrix("down", "BF16", 70, 200), rig.normal(20, 70)

    def mlp(ops, x):
        return ops.linear(ops.mul(ops.activate(ops.linear(x, "gate"), "gelu"), ops.linear(x, "up")), "down")

    result, exact = runner_of(rig).run(mlp, x), x.astype(np.float64)
    expected = (gelu(exact @ gate.T) * (exact @ up.T)) @ down.T
    assert np.linalg.norm(result - expected) < 3e-4 * np.linalg.norm(expected)
    assert_same_bits(runner_of(rig).run(mlp, x, fuse=False), result)

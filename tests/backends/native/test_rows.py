"""Functions of single rows against float64."""

import numpy as np
import pytest

from tests.backends.native.oracles import assert_same_bits, gelu, silu


def rms(x):
    return np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def centred(x):
    return x - x.mean(-1, keepdims=True)


# Name -> (the block, its value), both of two inputs; `g` is the stored vector "g".
FUNCTIONS = {
    "add": (lambda ops, x, y: ops.add(x, y), lambda x, y, g: x + y),
    "mul": (lambda ops, x, y: ops.mul(x, y), lambda x, y, g: x * y),
    "square": (lambda ops, x, y: ops.mul(x, x), lambda x, y, g: x * x),
    "mul by a column": (lambda ops, x, y: ops.mul(x, ops.columns(y, y.width - 1, 1)), lambda x, y, g: x * y[:, -1:]),
    "scale": (lambda ops, x, y: ops.scale(x, -1.75), lambda x, y, g: x * -1.75),
    "gain": (lambda ops, x, y: ops.gain(x, "g"), lambda x, y, g: x * g),
    "bias": (lambda ops, x, y: ops.bias(x, "g"), lambda x, y, g: x + g),
    "clamp": (lambda ops, x, y: ops.clamp(x, -0.5, 1.25), lambda x, y, g: x.clip(-0.5, 1.25)),
    "tanh": (lambda ops, x, y: ops.tanh(x), lambda x, y, g: np.tanh(x)),
    "gelu": (lambda ops, x, y: ops.activate(x, "gelu"), lambda x, y, g: gelu(x)),
    "silu": (lambda ops, x, y: ops.activate(x, "silu"), lambda x, y, g: silu(x)),
    "sparsify": (
        lambda ops, x, y: ops.sparsify(x, 0.5),
        lambda x, y, g: np.maximum(0, centred(x) - 0.5 * x.std(-1, keepdims=True)),
    ),
    "rms_norm": (lambda ops, x, y: ops.rms_norm(x, "g", 1e-6), lambda x, y, g: x / rms(x) * g),
    "rms_norm without gain": (lambda ops, x, y: ops.rms_norm(x, None, 1e-6), lambda x, y, g: x / rms(x)),
    "layer_norm": (lambda ops, x, y: ops.layer_norm(x, "g", 1e-6), lambda x, y, g: centred(x) / rms(centred(x)) * g),
    "match_magnitude": (
        lambda ops, x, y: ops.match_magnitude(x, y, 1e-5),
        lambda x, y, g: x * np.sqrt((y**2).mean(-1, keepdims=True) / np.maximum((x**2).mean(-1, keepdims=True), 1e-5)),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(rig, name):
    block, oracle = FUNCTIONS[name]
    for width in (1, 7, 32, 72, 641):
        g, y = rig.vector("g", width), rig.normal(5, width)
        x = rig.normal(5, width) * np.float32([[1], [10], [1e5], [1e-4], [0]])
        expected = oracle(x.astype(np.float64), y.astype(np.float64), g)
        result = rig.run(block, x, y)
        # Relative to the row's largest value; tanh alone is exact only relative to 1.
        size = 1 if name == "tanh" else np.abs(expected).max(-1, keepdims=True) + 1e-6 * np.abs(x)
        assert (np.abs(result - expected) <= 1e-6 * size).all(), width
        assert_same_bits(rig.run(block, x, y, threads=3), result)
        assert_same_bits(rig.run(block, x[1:2], y[1:2]), result[1:2])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_is_never_hidden(rig, name):
    rig.vector("g", 40)
    x = rig.normal(40, 40)
    np.fill_diagonal(x, np.nan)
    assert np.isnan(rig.run(FUNCTIONS[name][0], x, rig.normal(40, 40)).diagonal()).all()


@pytest.mark.parametrize("name", ["tanh", "gelu", "silu"])
def test_curves_over_their_whole_range(rig, name):
    block, oracle = FUNCTIONS[name]
    sizes = np.concatenate([np.linspace(0, 100, 4000), np.geomspace(1e-30, 1e19, 500)])  # squares overflow above
    x = np.float32([sizes, -sizes])
    np.testing.assert_allclose(rig.run(block, x, x), oracle(x.astype(np.float64), x, None), rtol=5e-7, atol=3e-7)


def test_a_norm_whose_squares_overflow_is_not_a_row_of_zeros(rig):
    assert np.isnan(rig.run(lambda ops, x: ops.rms_norm(x, None, 1e-6), rig.normal(1, 64) * 1e25)).all()


def test_padding_does_not_reach_a_result(rig):
    """The narrow value takes over the slot of a wide one, which has left NaN beyond its end."""

    def block(ops, wide):
        return ops.layer_norm(ops.columns(ops.columns(wide, 0, 50), 0, 33), "g", 1e-6)

    g, x = rig.vector("g", 33), rig.normal(3, 64)
    x[:, 33:] = np.nan
    np.testing.assert_allclose(rig.run(block, x), FUNCTIONS["layer_norm"][1](x[:, :33], None, g), atol=2e-6)


@pytest.mark.parametrize("group", [6, 72, 256])
def test_norm_by_groups(rig, group):
    g, x = rig.vector("g", group), rig.normal(4, 3, group) * np.float32([[1], [100], [0.01]])
    result = rig.run(lambda ops, x: ops.rms_norm(x, "g", 1e-6, group), x.reshape(4, -1))
    np.testing.assert_allclose(result.reshape(x.shape), x / rms(x.astype(np.float64)) * g, rtol=1e-6)


@pytest.mark.parametrize("group", [2, 72, 256])
def test_rope_at_far_positions(rig, group):
    frequencies = np.float32(1e4 ** -(np.arange(group // 2) / (group // 2)))
    positions, x = np.int32([0, 1, 63, 4097, 262143]), rig.normal(5, 3, 2, group // 2)
    ops = rig.recorder()
    program = ops.program(ops.rope(ops.input(3 * group), ops.turns(tuple(frequencies)), group))

    result = rig.step(program, 5, [x.reshape(5, -1)], positions=positions).reshape(x.shape)

    angles = np.float32(positions)[:, None, None] * frequencies
    expected = (x[:, :, 0] + 1j * x[:, :, 1]) * np.exp(1j * angles.astype(np.float64))
    np.testing.assert_allclose(result[:, :, 0] + 1j * result[:, :, 1], expected, atol=1e-6)


def test_rope_takes_runs_of_turns_in_rotation(rig):
    x, turns = rig.normal(3, 2, 2, 2, 18), rig.normal(3, 1, 2, 2, 18)  # [row][head][axis][half][pair]
    result = rig.run(lambda ops, x, turns: ops.rope(x, turns, 36), x.reshape(3, -1), turns.reshape(3, -1))
    result, x, turns = (a[..., 0, :] + 1j * np.float64(a[..., 1, :]) for a in (result.reshape(x.shape), x, turns))
    np.testing.assert_allclose(result, x * turns, atol=1e-6)

"""Functions of single rows, and rows of tables, against float64."""

import numpy as np
import pytest

from gemlet.backends.cuda.formats import FORMATS
from tests.backends.cuda.oracles import ULP, Bounded, assert_within
from tests.backends.cuda.rig import kernel_names, on_gpu
from tests.backends.native.oracles import block_values
from tests.backends.native.test_rows import FUNCTIONS, rms

pytestmark = pytest.mark.gpu_kernels

# A GPU's exponential, division and square root are each good to two units in the last place, and follow a few sums.
ROUNDING = 16 * ULP


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values(rig, name):
    block, oracle = FUNCTIONS[name]
    for width in (7, 641, *on_gpu(5376)):
        g, y = rig.vector("g", width), rig.normal(5, width)
        x = rig.normal(5, width) * np.float32([[1], [10], [1e5], [1e-4], [0]])
        expected = oracle(x.astype(np.float64), y.astype(np.float64), g)
        # Relative to the row's largest value; tanh alone is exact only relative to 1.
        size = np.ones((5, 1)) if name == "tanh" else np.abs(expected).max(-1, keepdims=True)
        if name in ("gelu", "silu", "sparsify"):  # all that they leave of a row may be small
            size = np.abs(x).max(-1, keepdims=True)
        assert_within(rig.run(block, x, y), Bounded(expected, ROUNDING * size.repeat(width, 1)), note=width)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_is_never_hidden(rig, name):
    rig.vector("g", 7)
    x = rig.normal(7, 7)
    np.fill_diagonal(x, np.nan)
    assert np.isnan(rig.run(FUNCTIONS[name][0], x, rig.normal(7, 7)).diagonal()).all()


@pytest.mark.parametrize("name", ["tanh", "gelu", "silu"])
def test_curves_over_their_whole_range(rig, name):
    block, oracle = FUNCTIONS[name]
    sizes = np.concatenate([np.linspace(0, 100, 4000), np.geomspace(1e-30, 1e19, 500)])
    x = np.float32([sizes, -sizes])
    np.testing.assert_allclose(rig.run(block, x, x), oracle(x.astype(np.float64), x, None), rtol=4 * ULP, atol=4 * ULP)


def test_a_norm_whose_squares_overflow_is_not_a_row_of_zeros(rig):
    assert np.isnan(rig.run(lambda ops, x: ops.rms_norm(x, None, 1e-6), rig.normal(1, 64) * 1e25)).all()


def test_columns_beside_those_taken_do_not_reach_a_result(rig):
    def block(ops, wide):
        return ops.layer_norm(ops.columns(ops.scale(ops.columns(wide, 2, 50), 2), 1, 33), "g", 1e-6)

    g, x = rig.vector("g", 33), rig.normal(3, 64)
    x[:, :3] = x[:, 36:] = np.nan
    expected = FUNCTIONS["layer_norm"][1](2 * np.float64(x[:, 3:36]), None, g)
    np.testing.assert_allclose(rig.run(block, x), expected, rtol=0, atol=ROUNDING * np.abs(expected).max())


@pytest.mark.parametrize("group", [6, 72, 256])
def test_a_row_is_seen_whole_and_in_groups_in_one_launch(rig, plans, group):
    def block(ops, x):
        return ops.rms_norm(ops.rms_norm(ops.rms_norm(x, None, 1e-6), "g", 1e-6, group), None, 1e-6)

    g, x = rig.vector("g", group), (rig.normal(4, 3, group) * np.float32([[1], [100], [0.01]])).reshape(4, -1)
    groups = (x / rms(np.float64(x))).reshape(4, 3, group)
    normed = (groups / rms(groups) * g).reshape(4, -1)
    np.testing.assert_allclose(rig.run(block, x), normed / rms(normed), rtol=3 * ROUNDING)
    assert kernel_names(plans[0]) == ["row_stage"]


@pytest.mark.parametrize("group", [2, 72, 256, 512])
def test_rope_at_far_positions(rig, group):
    frequencies = np.float32(1e4 ** -(np.arange(group // 2) / (group // 2)))
    positions, x = np.int32([0, 1, 63, 4097, 262143]), rig.normal(5, 3, 2, group // 2)
    ops = rig.recorder()
    program = rig.program(ops, ops.rope(ops.input(3 * group), ops.turns(tuple(frequencies)), group))

    result = rig.step(program, 5, [x.reshape(5, -1)], positions=positions).reshape(x.shape)

    angles = np.float32(positions)[:, None, None] * frequencies
    expected = (x[:, :, 0] + 1j * x[:, :, 1]) * np.exp(1j * angles.astype(np.float64))
    np.testing.assert_allclose(result[:, :, 0] + 1j * result[:, :, 1], expected, rtol=ROUNDING)


def test_rope_takes_runs_of_turns_in_rotation(rig):
    x, turns = rig.normal(3, 2, 2, 2, 18), rig.normal(3, 1, 2, 2, 18)  # [row][head][axis][half][pair]
    result = rig.run(lambda ops, x, turns: ops.rope(x, turns, 36), x.reshape(3, -1), turns.reshape(3, -1))
    result, x, turns = (a[..., 0, :] + 1j * np.float64(a[..., 1, :]) for a in (result.reshape(x.shape), x, turns))
    np.testing.assert_allclose(result, x * turns, rtol=ROUNDING)


@pytest.mark.parametrize("kind", [*FORMATS, "F32", "F16", "BF16"])
def test_rows_of_tables(rig, kind):
    """A token past the end of a table reads its first row, and a supplied embedding replaces the token's."""
    width = 7 * block_values(kind) if kind in FORMATS else 101
    table, supplied = rig.matrix("embedding", kind, 9, width), rig.normal(2, width)
    bound = {"rtol": 0, "atol": 4 * ULP * np.abs(table).max()}
    found = rig.table_rows("embedding", [8, 3, 9], 37, width - 40)
    np.testing.assert_allclose(found, table[[8, 3, 0], 37:-3], **bound)

    ops, tokens = rig.recorder(), np.int32([8, 1, 0, 2])
    program = rig.program(ops, ops.embed(-0.75))
    np.testing.assert_allclose(rig.step(program, 4, tokens=tokens), -0.75 * table[tokens], **bound)
    found = rig.step(program, 4, tokens=tokens, supplied=supplied, supplied_rows=np.int32([-1, 1, -1, 0]))
    np.testing.assert_allclose(found[::2], -0.75 * table[[8, 0]], **bound)
    np.testing.assert_array_equal(found[1::2], supplied[::-1])


@pytest.mark.parametrize(("experts", "chosen"), [(7, 3), (128, 8), (4, 4)])
def test_routes_take_the_best_experts_and_the_first_in_a_tie(rig, experts, chosen):
    gains, scores = rig.vector("gains", experts), rig.normal(4, experts)
    scores[1], scores[2], scores[3] = 0, scores[2].round(), scores[3] - 1000
    routes = rig.run(lambda ops, x: ops.route(x, chosen, "gains"), scores)
    best = np.argsort(-scores, kind="stable")[:, :chosen]
    weights = np.exp(np.take_along_axis(np.float64(scores), best, 1) - scores.max(1, keepdims=True))
    np.testing.assert_array_equal(routes[:, ::2], best)
    np.testing.assert_allclose(routes[:, 1::2], weights / weights.sum(1, keepdims=True) * gains[best], rtol=ROUNDING)


def test_routes_from_scores_that_are_not_finite_name_experts_that_exist(rig):
    rig.vector("gains", 7)
    scores = rig.normal(3, 7)
    scores[0], scores[1, 6], scores[2, 2] = np.nan, np.nan, np.inf
    routes = rig.run(lambda ops, x: ops.route(x, 3, "gains"), scores)
    assert all(len(set(row) & set(range(7))) == 3 for row in routes[:, ::2].tolist())
    assert np.isnan(routes[:, 1::2]).all()

"""Matrix products and mixtures of experts against float64."""

import numpy as np
import pytest
import torch

from gemlet.backends.cuda.formats import FORMATS
from tests.backends.cuda import oracles
from tests.backends.cuda.oracles import ULP, Bounded, assert_within, exactly
from tests.backends.cuda.rig import ON_GPU, kernel_names, launches_of, on_gpu
from tests.backends.native.oracles import QUANTISED, assert_same_bits, block_values

pytestmark = pytest.mark.gpu_kernels

TYPES = [*FORMATS, "F32", "F16", "BF16"]


def linear(ops, x):
    return ops.linear(x, "w")


def way_of(rig, kind, rows) -> str:
    if rig.dtype is torch.float32:
        return "float32"
    if rows > 1:
        return "tensor cores"
    return "integers" if kind in QUANTISED else "floats"


def whole_blocks(kind, columns) -> int:
    return -(-columns // block_values(kind)) * block_values(kind)


def check_product(rig, kind, rows, outputs, columns) -> None:
    columns = whole_blocks(kind, columns)
    w, x = rig.matrix("w", kind, outputs, columns), rig.normal(rows, columns)
    assert_within(rig.run(linear, x), oracles.product(exactly(x), w, way_of(rig, kind, rows)))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "columns"),
    [
        (1, 17, 1),
        (1, 37, 1185),
        (5, 70, 201),
        (40, 33, 65),
        *on_gpu((1, 6912, 1152), (1, 2560, 6912), (1, 40000, 2560), (5, 1152, 6912), (40, 2560, 1152)),
        *on_gpu((200, 1152, 2560), (600, 1030, 1185), (1300, 1152, 2560)),
    ],
)
def test_ragged_sizes(rig, kind, rows, outputs, columns):
    check_product(rig, kind, rows, outputs, columns)


@pytest.mark.parametrize(("kind", "rows"), [("Q4_0", 200), ("Q6_K", 600), ("Q4_K", 1100), ("BF16", 200)])
def test_the_tiles_of_prompts(rig, kind, rows):
    check_product(rig, kind, rows, 130, 96)


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q4_0", "Q5_K"])
@pytest.mark.parametrize("rows", [1, 5, *on_gpu(200)])
def test_float32_rounds_nothing(rig, kind, rows):
    rig.dtype = torch.float32
    check_product(rig, kind, rows, 37, 201)


@pytest.mark.parametrize("kind", ["Q4_1", "Q3_K", "IQ4_XS"])
def test_other_types_are_converted_to_eight_bits(rig, kind):
    w = rig.matrix("w", kind, 20, 256)
    converted = rig.table_rows("w", range(20), 0, 256)
    steps = np.abs(w).reshape(20, -1, 32).max(-1).repeat(32, 1) / 127
    assert_within(converted, Bounded(w, steps / 2 * (1 + 2**-10)))  # a step is a float16
    for x in (rig.normal(1, 256), rig.normal(3, 256)):
        assert_within(rig.run(linear, x), oracles.product(exactly(x), converted, way_of(rig, kind, len(x))))


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_K", "Q6_K", "F16"])
@pytest.mark.parametrize("rows", [1, 3, *on_gpu(40)])
def test_split_sums_are_added_up_by_their_reader(rig, plans, kind, rows):
    rig.widen()
    columns = 6912 if ON_GPU or rows == 1 else 768
    w, x = rig.matrix("w", kind, 18, columns), rig.normal(rows, columns)
    result = rig.run(lambda ops, x: ops.columns(linear(ops, x), 1, 17), x)
    expected = oracles.product(exactly(x), w[1:], way_of(rig, kind, rows))
    assert_within(result, expected)

    rig.run(linear, x)
    split, whole = (next(x.grid for x in launches_of(plan) if x.kernel.name == "product_stage") for plan in plans)
    assert np.prod(split) > np.prod(whole)


@pytest.mark.parametrize("kind", FORMATS)
def test_extreme_levels_do_not_overflow(rig, kind):
    x = np.float32([np.ones(256), -np.ones(256)])
    for levels in (0x00, 0xFF, 0x7F):
        w = rig.matrix("w", kind, 4, 256, levels=levels)
        for rows in (1, 2):
            expected = oracles.product(exactly(x[:rows]), w, way_of(rig, kind, rows))
            assert_within(rig.run(linear, x[:rows]), expected, note=(levels, rows))


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "F16"])
def test_activations_beyond_float16(rig, kind):
    w = rig.matrix("w", kind, 17, 256)
    x = rig.normal(5, 256) * np.float32([[1e8], [1e-9], [0], [1], [1]])
    x[3, 100] = 1e5
    x[4, 32:64] = 0
    for part in (x, *x[:, None]):
        assert_within(rig.run(linear, part), oracles.product(exactly(part), w, way_of(rig, kind, len(part))))


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q6_K"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_activation_spoils_its_own_row_only(rig, kind, poison):
    rig.matrix("w", kind, 17, 256)
    x = rig.normal(3, 256)
    clean = rig.run(linear, x)
    x[0, 64], x[1, 255] = poison, poison
    result = rig.run(linear, x)
    assert not np.isfinite(result[:2]).any()
    assert_same_bits(result[2], clean[2])
    assert not np.isfinite(rig.run(linear, x[1:2])).any()


@pytest.mark.parametrize("rows", [1, 5])
def test_a_small_matrix_is_multiplied_in_a_row_kernel(rig, plans, rows):
    w, x = rig.matrix("w", "F16", 5, 70), rig.normal(rows, 70)
    assert_within(rig.run(linear, x), oracles.product(exactly(x), w, "float32"))
    assert kernel_names(plans[0]) == ["row_stage"]


@pytest.mark.parametrize("rows", [1, 5, *on_gpu(200)])
def test_products_of_different_types_share_a_launch(rig, plans, rows):
    kinds, x = {"q": ("Q4_0", 70), "k": ("Q6_K", 33), "v": ("F16", 20)}, rig.normal(rows, 256)
    matrices = [rig.matrix(name, kind, outputs, 256) for name, (kind, outputs) in kinds.items()]

    def block(ops, x):
        q, k, v = (ops.linear(x, name) for name in kinds)
        return ops.add(ops.add(ops.columns(q, 50, 20), ops.columns(k, 13, 20)), v)

    ways = [way_of(rig, kind, rows) for kind, _ in kinds.values()]
    terms = [oracles.product(exactly(x), w[-20:], way) for w, way in zip(matrices, ways, strict=True)]
    assert_within(rig.run(lambda ops, x: ops.columns(block(ops, x), 0, 20), x), Bounded(*np.sum(terms, 0)))
    assert kernel_names(plans[0]).count("product_stage") == 1


def mlp(rig, x, matrices, kinds, activation, rows) -> Bounded:
    gate, up = (oracles.product(exactly(x), matrices[at], way_of(rig, kinds[at], rows)) for at in (0, 1))
    return oracles.product(oracles.gated(gate, up, activation), matrices[2], way_of(rig, kinds[2], rows))


@pytest.mark.parametrize("rows", [1, 13, *on_gpu(40, 200, 1300)])
@pytest.mark.parametrize(
    ("kinds", "hidden", "activation"),
    [(("Q4_0",) * 3, 96, "gelu"), (("Q5_0", "Q8_0", "Q6_K"), 256, "silu"), (("BF16",) * 3, 37, "gelu")],
)
def test_a_gate_is_fused_with_its_products(rig, plans, kinds, hidden, activation, rows):
    width = 1152 if ON_GPU else 64
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    matrices = [rig.matrix(name, kind, *shapes[name]) for name, kind in zip(shapes, kinds, strict=True)]
    x = rig.normal(rows, width)

    def gated(ops, x):
        return ops.mul(ops.activate(ops.linear(x, "gate"), activation), ops.linear(x, "up"))

    gate, up = (oracles.product(exactly(x), matrices[at], way_of(rig, kinds[at], rows)) for at in (0, 1))
    middle = rig.run(gated, x)
    assert_within(middle, oracles.gated(gate, up, activation))
    result = rig.run(lambda ops, x: ops.linear(gated(ops, x), "down"), x)
    # Two kernels need not add in one order, so a value of `middle` near a tie may be rounded the other way.
    middle = Bounded(middle.astype(np.float64), 16 * ULP * np.abs(middle).max(1, keepdims=True))
    assert_within(result, oracles.product(middle, matrices[2], way_of(rig, kinds[2], rows)))
    assert kernel_names(plans[1]) == ["row_stage", "product_stage", "product_stage"]


@pytest.mark.parametrize("rows", [1, 30, *on_gpu(5, 200, 1300)])
@pytest.mark.parametrize(
    ("kinds", "hidden", "dtype"),
    [(("F32",) * 3, 45, "float32"), (("Q4_0",) * 3, 96, "bfloat16"), (("Q4_K", "Q4_K", "Q8_0"), 64, "bfloat16")],
)
def test_experts(rig, kinds, hidden, dtype, rows):
    """Of many rows none chooses the first expert, and all choose the last, which so has more than one tile."""
    rig.dtype, width, experts = getattr(torch, dtype), whole_blocks(kinds[0], 64), 7
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (50, hidden)}
    stacks = [rig.matrix(name, kind, experts, *shapes[name]) for name, kind in zip(shapes, kinds, strict=True)]
    gains, x, scores = rig.vector("gains", experts), rig.normal(rows, width), rig.normal(rows, experts)
    scores[:, 0], scores[:, -1] = -9, scores.max(1) + 0.5

    def mixture(ops, x, scores):
        return ops.columns(ops.experts(x, ops.route(scores, 3, "gains"), "gate", "up", "down", "gelu"), 0, 50)

    weights = np.exp(scores.astype(np.float64)) * (scores >= np.sort(scores)[:, [-3]])
    shares = (weights / weights.sum(1, keepdims=True) * gains).T[:, :, None]
    each = np.array([mlp(rig, x, [stack[at] for stack in stacks], kinds, "gelu", rows) for at in range(experts)])
    values, errors = each[:, 0], each[:, 1] + 8 * ULP * np.abs(each[:, 0])
    assert_within(rig.run(mixture, x, scores), Bounded((shares * values).sum(0), (np.abs(shares) * errors).sum(0)))

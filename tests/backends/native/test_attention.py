"""Attention against float64, and the same bits however rows, pages and threads are divided."""

import numpy as np
import pytest

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS
from gemlet.backends.native import _core
from tests.backends.native import oracles
from tests.backends.native.oracles import assert_same_bits

pytestmark = pytest.mark.parametrize("kv_type", ["F16", "Q8", "F32", "I16"])

# The oracle rounds keys and values as the other types store them. It rounds nothing for I16, so that bound covers the
# format itself. Its greatest error is in a page's 64 weights, each of which may be off by half a part in 32,700.
TOLERANCES = {"F16": 1e-5, "Q8": 1e-5, "F32": 1e-5, "I16": 64 * 0.5 / 32_700}


class Layer:
    """One attention layer, and random queries, keys and values for `length` positions."""

    def __init__(self, rig, kv_type, length, dim, heads=(2, 1), cap=0.0, kind=GLOBAL) -> None:
        self.rig, self.kind, self.length = rig, kind, length
        self.tolerance = TOLERANCES[kv_type]
        self.settings = {"dim": dim, "kv_type": kv_type, "scale": 2 / dim**0.5, "cap": cap}
        self.q, self.k, self.v = (rig.normal(length, count * dim) for count in (heads[0], heads[1], heads[1]))
        stored = _core.KvType[kv_type]
        self.page_bytes = 128 + heads[1] * _core.kv_head_bytes(stored, dim)
        ops = rig.recorder(lambda layer, heads, dim: _core.KvPlace(kind, 128, heads, dim, stored))
        q, k, v = (ops.input(x.shape[1]) for x in (self.q, self.k, self.v))
        ops.kv_write(k, v, 0, dim)
        self.program = ops.program(ops.attend(q, 0, self.settings["scale"], cap))
        self.see(np.zeros(length), np.arange(length) + 1)

    def see(self, low, high) -> None:
        self.low, self.high = np.int32(low), np.int32(high)

    def pages(self) -> list:
        """Full of NaN, so that any use of a slot that was not written shows."""
        pages = [_core.Buffer(self.page_bytes) for _ in range(0, self.length, PAGE_TOKENS)]
        for page in pages:
            page.bytes()[:] = 0xFF
        return pages

    def run(self, rows=None, runs=None, owners=0, threads=1) -> np.ndarray:
        """`runs` has the first page's number and the pages of each sequence."""
        rows = np.int32(range(self.length) if rows is None else rows)
        key_ranges = np.zeros((2, 2, len(rows)), np.int32)
        key_ranges[self.kind] = self.low[rows], self.high[rows]
        return self.rig.step(
            self.program,
            len(rows),
            [x[rows] for x in (self.q, self.k, self.v)],
            threads,
            positions=rows,
            owners=np.zeros_like(rows) + np.int32(owners),
            key_ranges=key_ranges,
            tables=[[run, (0, [])] if self.kind == GLOBAL else [(0, []), run] for run in runs or [(0, self.pages())]],
        )

    def assert_right(self, result) -> None:
        expected = oracles.attention(self.q, self.k, self.v, self.low, self.high, **self.settings)
        np.testing.assert_allclose(result, expected, rtol=0, atol=self.tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("dim", "heads"), [(64, (9, 3)), (72, (2, 2)), (256, (4, 1)), (512, (2, 1)), (5, (50, 1))])
def test_head_sizes(rig, kv_type, dim, heads):
    layer = Layer(rig, kv_type, 70, dim, heads)
    layer.assert_right(layer.run())


@pytest.mark.parametrize("cap", [0.0, 1.5, 50.0])
def test_any_key_ranges(rig, kv_type, cap):
    layer, rows = Layer(rig, kv_type, 200, 32, cap=cap), np.arange(200)
    layer.see(rig.rng.integers(0, rows + 1), rig.rng.integers(rows + 1, 201))
    result = layer.run()
    layer.assert_right(result)
    assert_same_bits(layer.run(threads=16), result)


@pytest.mark.parametrize("window", [1, 16, 64, 100])
def test_windows_need_no_earlier_pages(rig, kv_type, window):
    layer, rows = Layer(rig, kv_type, 200, 32, kind=LOCAL), np.arange(200)
    layer.see(np.maximum(0, rows + 1 - window), rows + 1)
    pages, first = layer.pages(), layer.low[195] // PAGE_TOKENS
    early, late = layer.run(rows[:195], [(0, pages)]), layer.run(rows[195:], [(first, pages[first:])])
    layer.assert_right(np.vstack([early, late]))


def test_scores_far_apart(rig, kv_type):
    """Scores in the thousands overflow unless each page's greatest is taken off; these have one clear winner."""
    layer = Layer(rig, kv_type, 150, 64, heads=(1, 1))
    layer.see(np.zeros(150), np.full(150, 150))
    layer.q = layer.k[::-1] * 300
    layer.assert_right(layer.run())


@pytest.mark.parametrize(("dim", "heads", "window"), [(72, (2, 2), 1000), (64, (4, 1), 70), (32, (7, 1), 1000)])
def test_bits_do_not_depend_on_chunks_or_threads(rig, kv_type, dim, heads, window):
    layer, rows = Layer(rig, kv_type, 150, dim, heads, cap=30.0), np.arange(150)
    layer.see(np.maximum(0, rows + 1 - window), rows + 1)
    whole = layer.run()
    for threads in (1, 2, 5):
        runs = [(0, layer.pages())]
        chunks = np.split(rows, np.cumsum([1, 55, 2, 3, 4, 5, 6, 7, 44, 1, 1, 13, 1]))
        assert_same_bits(np.vstack([layer.run(chunk, runs, threads=threads) for chunk in chunks]), whole, threads)


def test_sequences_in_one_step_keep_apart(rig, kv_type):
    layer = Layer(rig, kv_type, 140, 64)
    runs, alone = [], []
    for length in (139, 64, 5):  # each redraws only rows before its last, so those of longer ones stay
        layer.k[:length], layer.v[:length] = rig.normal(2, length, 64)
        runs.append((0, layer.pages()))
        alone.append(layer.run(range(length + 1), runs[-1:])[-1])
    assert_same_bits(layer.run([139, 64, 5], runs, owners=[0, 1, 2], threads=2), np.array(alone))


def test_stored_values_are_rounded_to_nearest(rig, kv_type):
    layer = Layer(rig, kv_type, 64, 128, heads=(1, 1))
    layer.see(np.arange(64), np.arange(64) + 1)  # each row returns its own value
    halves = rig.rng.integers(0, 0x7BFF, (32, 128), np.uint16)
    ties = (np.float32(halves.view(np.float16)) + (halves + 1).view(np.float16)) / 2
    layer.v = np.float32(np.vstack([ties, 2 ** rig.rng.uniform(-30, 15, (32, 128))]) * rig.rng.choice([-1, 1], 128))
    if kv_type == "I16":  # half a step, which is a row's peak over 32,700 and is itself rounded up to 8 bits
        assert (np.abs(layer.run() - layer.v) <= 0.51 * np.abs(layer.v).max(axis=1, keepdims=True) / 32_700).all()
        return
    np.testing.assert_array_equal(layer.run(), oracles.as_stored(kv_type, layer.v).astype(np.float32))


@pytest.mark.parametrize("operand", ["q", "k", "v"])
def test_nan_is_never_hidden(rig, kv_type, operand):
    layer = Layer(rig, kv_type, 140, 32, heads=(1, 1), cap=30.0)
    getattr(layer, operand)[139 if operand == "q" else 70, 3] = np.nan
    assert np.isnan(layer.run()[139, 3])


def test_values_beyond_float16_are_kept_or_reported(rig, kv_type):
    layer = Layer(rig, kv_type, 10, 32)
    layer.v[0, 0] = 1e5
    if kv_type != "F16":
        layer.assert_right(layer.run())
    else:
        assert not np.isfinite(layer.run()[:, 0]).any()


@pytest.mark.parametrize("dim", [1, 2, 256, 512])
def test_the_greatest_sums_do_not_overflow(rig, kv_type, dim):
    """Equal queries and keys have the greatest product for their length, and equal values the greatest sum."""
    layer = Layer(rig, kv_type, 64, dim, heads=(1, 1))
    layer.q[:], layer.k[:], layer.v[:] = 1, 1, -3
    layer.k[::2], layer.v[::2] = -1, 3
    layer.assert_right(layer.run())


def test_a_block_sees_all_its_rows(rig, kv_type):
    def block(ops, q, k, v):
        ops.kv_write(k, v, 0, 72)
        return ops.attend(q, 0, 0.1)

    q, k, v = rig.normal(3, 81, 144)
    result = rig.run(block, q, k, v, kv_type=_core.KvType[kv_type], threads=2)
    expected = oracles.attention(q, k, v, np.zeros(81), np.full(81, 81), dim=72, kv_type=kv_type, scale=0.1, cap=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=TOLERANCES[kv_type])

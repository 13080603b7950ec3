"""Attention over pages against float64."""

import numpy as np
import pytest

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, PageRun
from gemlet.backends.cuda.pages import Pages
from tests.backends.cuda import oracles
from tests.backends.cuda.oracles import Bounded, assert_within
from tests.backends.cuda.rig import ON_GPU, kernel_names, on_gpu

pytestmark = pytest.mark.gpu_kernels

every_kv_type = pytest.mark.parametrize("kv_type", ["f16", "q8", "f32"])


class Layer:
    """One attention layer, which is not the first in its pages."""

    def __init__(self, rig, kv_type, dim, heads=(2, 1), cap=0.0, window=None) -> None:
        self.rig, self.heads, self.window, self.kind = rig, heads, window, LOCAL if window else GLOBAL
        self.settings = {"dim": dim, "kv_type": kv_type, "scale": 2 / dim**0.5, "cap": cap}
        self.pages = Pages(self.kind, kv_type)
        self.pages.place(rig.card, 1, 32, window)
        self.place = self.pages.place(rig.card, heads[1], dim, window)
        ops = rig.recorder(lambda *_: self.place)
        q, k, v = (ops.input(count * dim) for count in (heads[0], heads[1], heads[1]))
        ops.kv_write(k, v, 0, dim)
        self.program = rig.program(ops, ops.attend(q, 0, self.settings["scale"], cap))

    def run(self, *parts) -> np.ndarray:
        """Each part is a sequence and some of its positions. A step gets no page from before its rows' ranges."""

        def gathered(name):
            return np.concatenate([getattr(sequence, name)[list(rows)] for sequence, rows in parts])

        tables, ranges = [], np.zeros((2, 2, len(gathered("low"))), np.int32)
        ranges[self.kind] = gathered("low"), gathered("high")
        for sequence, rows in parts:
            first = int(sequence.low[list(rows)].min()) // PAGE_TOKENS
            tables.append([PageRun(0, []), PageRun(0, [])])
            tables[-1][self.kind] = PageRun(first, sequence.pages[first:])
        return self.rig.step(
            self.program,
            ranges.shape[-1],
            [gathered(name) for name in "qkv"],
            positions=np.int32([row for _, rows in parts for row in rows]),
            owners=np.int32([owner for owner, (_, rows) in enumerate(parts) for _ in rows]),
            key_ranges=ranges,
            tables=tables,
        )

    def check(self, *parts) -> None:
        expected = [sequence.expected(list(rows)) for sequence, rows in parts]
        assert_within(self.run(*parts), Bounded(*np.concatenate(expected, 1)), note=[rows for _, rows in parts])


class Sequence:
    """Random queries, keys and values."""

    def __init__(self, layer: Layer, length: int) -> None:
        (heads, kv_heads), dim, self.layer = layer.heads, layer.settings["dim"], layer
        self.q = layer.rig.normal(length, heads * dim)
        self.k, self.v = oracles.clear_of_ties(layer.rig.normal(2, length, kv_heads, dim)).reshape(2, length, -1)
        self.high = np.arange(length) + 1
        self.low = np.maximum(0, self.high - (layer.window or length))
        # So that the pages do not lie in order.
        self.pages = [layer.pages.new() for _ in range(0, length, PAGE_TOKENS)][::-1]

    def expected(self, rows) -> Bounded:
        return oracles.attention(self.q[rows], self.k, self.v, self.low[rows], self.high[rows], **self.layer.settings)

    def write_history(self, length: int) -> None:
        """From the host, by the documented layout, which is far quicker than the interpreter."""
        place, pages = self.layer.place, self.layer.pages
        x = np.zeros((len(self.pages) * PAGE_TOKENS, place.heads, 2, place.padded), np.float32)
        for at, values in enumerate((self.k, self.v)):
            x[:length, :, at, : place.dim] = values[:length].reshape(length, place.heads, -1)
        x = x.reshape(len(self.pages), PAGE_TOKENS, -1, place.padded).swapaxes(1, 2)
        blocks = x.copy().reshape(*x.shape[:2], -1, 32)
        if place.type == "q8":
            scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
            parts = [np.rint(blocks / np.maximum(scales, 1e-30)).astype(np.int8), scales]
        else:
            parts = [blocks.astype(np.float16 if place.type == "f16" else np.float32)]
        data = np.concatenate([part.reshape(*x.shape[:2], -1).view(np.uint8) for part in parts], -1)
        self.pages = [pages.restore(np.pad(page.ravel(), (place.offset, 0))) for page in data]


@every_kv_type
@pytest.mark.parametrize(
    ("dim", "heads"),
    [(64, (9, 3)), (72, (2, 2)), (256, (4, 1)), (512, (2, 1)), (5, (50, 1)), *on_gpu((256, (8, 4)), (512, (16, 2)))],
)
def test_head_sizes(rig, kv_type, dim, heads):
    """A prompt that crosses into a new page, a few drafts, and one token."""
    layer, end = Layer(rig, kv_type, dim, heads), 300 if ON_GPU else 69
    sequence = Sequence(layer, end + 3)
    sequence.write_history(60)
    for rows in (range(60, end), range(end, end + 2), [end + 2]):
        layer.check((sequence, rows))


@pytest.mark.parametrize(
    ("kv_type", "dim", "heads", "rows"),
    [
        ("f16", 256, (2, 1), 70),
        *on_gpu(("f16", 256, (8, 4), 1300), ("q8", 256, (4, 1), 600), ("f16", 512, (8, 1), 600)),
        *on_gpu(("f16", 256, (8, 4), 40), ("q8", 512, (8, 2), 40), ("f16", 128, (4, 2), 1300)),
    ],
)
def test_a_whole_prompt(rig, kv_type, dim, heads, rows):
    layer = Layer(rig, kv_type, dim, heads)
    layer.check((Sequence(layer, rows), range(rows)))


@pytest.mark.parametrize(("kv_type", "cap"), [("f16", 0.0), ("f16", 1.5), ("q8", 50.0), ("f32", 1.5)])
def test_any_key_ranges_and_soft_caps(rig, kv_type, cap):
    layer, rows = Layer(rig, kv_type, 32, cap=cap), np.arange(200)
    sequence = Sequence(layer, 200)
    sequence.low, sequence.high = rig.rng.integers(0, rows + 1), rig.rng.integers(rows + 1, 201)
    sequence.write_history(200)
    layer.check((sequence, range(200) if ON_GPU else range(120, 140)))


@pytest.mark.parametrize("window", [1, 16, 64, 100])
def test_windows_need_no_earlier_pages(rig, window):
    layer = Layer(rig, "f16", 32, window=window)
    sequence = Sequence(layer, 200)
    sequence.write_history(188)
    layer.check((sequence, range(188, 199)))
    layer.check((sequence, [199]))


@every_kv_type
@pytest.mark.parametrize(("dim", "length"), [(72, 300), *on_gpu((256, 9000), (512, 9000))])
def test_split_keys_are_merged(rig, plans, kv_type, dim, length):
    """The short sequence leaves most splits idle, and a narrow range leaves one row nothing in some."""
    rig.widen(4)
    layer = Layer(rig, kv_type, dim, cap=30.0)
    long, short = Sequence(layer, length), Sequence(layer, 1)
    long.low[-3] = length - 10
    long.write_history(length - 4)
    for part in ((long, range(length - 4, length - 1)), (long, [length - 1]), (short, [0])):
        layer.check(part)
    assert all("merge_splits" in kernel_names(plan) for plan in plans)


@every_kv_type
def test_sequences_in_one_step_keep_apart(rig, kv_type):
    layer = Layer(rig, kv_type, 64)
    a, b, c = (Sequence(layer, length) for length in (140, 66, 5))
    a.write_history(136)
    b.write_history(63)
    # As in the engine's steps, the last rows of the sequences come first.
    layer.check((a, [138]), (b, [63]), (c, [2]), (a, [136, 137]), (c, [0, 1]))
    layer.check((a, [139]), (b, [64]), (c, [3]))
    layer.check((c, [4]), (b, [65]))


@pytest.mark.parametrize("rows", [1, 6])
def test_a_later_layer_shares_keys_and_values(rig, rows):
    def block(ops, q, k, v):
        ops.kv_write(k, v, 0, 72)
        return ops.add(ops.attend(q, 0, 0.1), ops.attend(ops.scale(q, -2), 0, 0.3, 2.0))

    (q, k, v), ranges = rig.normal(3, rows, 144), (np.zeros(rows), np.full(rows, rows))
    first = oracles.attention(q, k, v, *ranges, dim=72, kv_type="f16", scale=0.1, cap=0)
    second = oracles.attention(-2 * q, k, v, *ranges, dim=72, kv_type="f16", scale=0.3, cap=2.0)
    assert_within(rig.run(block, q, k, v), Bounded(*np.add(first, second)))


def test_scores_far_apart(rig):
    """Scores in the thousands overflow unless the greatest is taken off; these have one clear winner."""
    rig.widen(2)
    layer = Layer(rig, "f16", 64, heads=(1, 1))
    sequence = Sequence(layer, 150)
    sequence.write_history(150)
    sequence.q[-3:] = sequence.k[[0, 70, 149]] * 300
    np.testing.assert_allclose(layer.run((sequence, range(147, 150))), np.float16(sequence.v[[0, 70, 149]]), rtol=1e-6)


@every_kv_type
def test_pages_are_written_as_documented(rig, kv_type):
    layer = Layer(rig, kv_type, 72, heads=(2, 2))
    sequence = Sequence(layer, 4)
    layer.run((sequence, range(3)))
    layer.run((sequence, [3]))
    written = layer.pages.export(sequence.pages[0])
    sequence.write_history(4)
    expected = layer.pages.export(sequence.pages[0])
    # A scale comes from a division, which on a GPU may be off in its last bits.
    words = np.abs(written.view(np.int32).astype(np.int64) - expected.view(np.int32))
    assert words.max() <= (2 if kv_type == "q8" else 0)


@every_kv_type
@pytest.mark.parametrize("operand", ["q", "k", "v"])
def test_nan_is_never_hidden(rig, kv_type, operand):
    rig.widen(2)
    layer = Layer(rig, kv_type, 32, heads=(1, 1), cap=30.0)
    sequence = Sequence(layer, 70)
    sequence.write_history(69)
    getattr(sequence, operand)[69, 3] = np.nan
    assert np.isnan(layer.run((sequence, [69]))[0, 3])

"""Stored tensors have exactly the values that the gguf package gives them."""

import numpy as np
import pytest

from gemlet.backends.native import dequantise
from tests.backends.native.oracles import TYPES, block_values, decoded, random_bytes


def decode(rig, name):
    values = np.empty(rig.tensors[name].shape, np.float32)
    runner = rig.runner(threads=2)
    rig.executor(2).decode(runner.weights.matrix(name), values)
    return values


@pytest.mark.parametrize("kind", TYPES)
def test_matrices(rig, kind):
    for rows, blocks in [(1, 1), (37, 3), (64, 5)]:
        # So many octaves include subnormal factors, and minima that dwarf their scale.
        expected = rig.matrix("w", kind, rows, blocks * block_values(kind), octaves=36)
        np.testing.assert_array_equal(decode(rig, "w"), expected)
        np.testing.assert_array_equal(dequantise(rig.tensors["w"]), expected)


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_every_16_bit_float(rig, kind):
    stored = np.arange(1 << 16, dtype="<u2").reshape(256, 256).view(np.uint8)
    rig.store("w", kind, (256, 256), stored)
    np.testing.assert_array_equal(decode(rig, "w"), decoded(kind, stored))


def test_interleaved_heads_are_put_in_order(rig):
    stored = random_bytes(rig.rng, "Q5_0", 24, 64)
    rig.store("w", "Q5_0", (24, 64), stored, interleaved_heads=3)
    order = [8 * head + row for head in range(3) for row in (0, 2, 4, 6, 1, 3, 5, 7)]
    np.testing.assert_array_equal(decode(rig, "w"), decoded("Q5_0", stored)[order])


@pytest.mark.parametrize("kind", TYPES)
def test_embeddings_and_table_rows(rig, kind):
    embedding, table = rig.matrix("embedding", kind, 50, 256), rig.matrix("table", kind, 40, 768)
    ops = rig.recorder()
    program = ops.program(ops.add(ops.embed(4.0), ops.lookup("table", 300, 256)))
    tokens = np.arange(50, dtype=np.int32)[::-1].copy()
    supplied, supplied_rows = rig.normal(2, 256), np.full(50, -1, np.int32)
    supplied_rows[[7, 20]] = 1, 0

    result = rig.step(program, 50, tokens=tokens, supplied_rows=supplied_rows, supplied=supplied, threads=2)

    expected = embedding[tokens] * 4
    expected[[20, 7]] = supplied
    np.testing.assert_array_equal(result, expected + table[np.where(tokens < 40, tokens, 0), 300:556])

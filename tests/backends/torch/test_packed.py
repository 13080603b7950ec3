"""Packed matrices have exactly the values that the gguf package gives them, whoever unpacks them."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from gemlet.backends.torch import packed
from gemlet.backends.torch.packed import Packed
from gemlet.formats.tensors import OpenFile, StoredTensor
from tests.backends.gpus import PretendGpus, device_of
from tests.backends.native.oracles import TYPES, block_values, decoded, random_bytes

ROWS = 48


@pytest.fixture(params=["cpu", "cuda:1"])
def device(request):
    with nullcontext() if request.param == "cpu" else PretendGpus():
        yield torch.device(request.param)


def stored(folder, kind, **changes):
    columns = 3 * max(block_values(kind), 7)
    data = random_bytes(np.random.default_rng(0), kind, ROWS, columns, octaves=36)
    (folder / "w").write_bytes(b"odd" + data.tobytes())
    return StoredTensor(OpenFile(folder / "w"), 3, kind, (ROWS, columns), **changes), decoded(kind, data)


def assert_holds(matrix, expected, device):
    assert matrix.shape == expected.shape
    for first, count, dtype in [(0, ROWS, torch.float32), (5, 18, torch.bfloat16), (ROWS - 1, 1, torch.float32)]:
        rows = matrix.rows(first, count, dtype)
        assert (device_of(rows), rows.dtype) == (device, dtype)
        assert torch.equal(rows.cpu(), torch.tensor(expected[first : first + count]).to(dtype))
    for ids in ([40, 0, 9, 40, ROWS - 1], []):
        rows = matrix.take(np.array(ids, np.int32))
        assert (device_of(rows), rows.dtype) == (device, torch.float32)
        np.testing.assert_array_equal(rows.cpu().numpy(), expected[ids])


@pytest.mark.parametrize("kind", TYPES)
def test_every_type(tmp_path, monkeypatch, kind, device):
    monkeypatch.setattr(packed, "_CHUNK_BYTES", 1001)
    monkeypatch.setattr(packed, "_WORTH_THREADS", 10_000)
    tensor, expected = stored(tmp_path, kind)
    assert_holds(Packed(tensor, device), expected, device)


@pytest.mark.parametrize("kind", ["BF16", "Q4_K", "Q2_K"])
def test_interleaved_heads_and_shift(tmp_path, kind, device):
    tensor, expected = stored(tmp_path, kind, interleaved_heads=6, shift=1.0)
    order = [8 * head + row for head in range(6) for row in (0, 2, 4, 6, 1, 3, 5, 7)]
    assert_holds(Packed(tensor, device), expected[order] + 1, device)


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_a_gpu_reads_common_types_from_the_file_once(tmp_path, kind):
    tensor, expected = stored(tmp_path, kind)
    with PretendGpus():
        matrix = Packed(tensor, torch.device("cuda:0"))
        matrix.rows(0, 1, torch.float32)
        (tmp_path / "w").write_bytes(b"")
        np.testing.assert_array_equal(matrix.rows(0, ROWS, torch.float32).cpu().numpy(), expected)


def test_rows_outside_the_matrix_are_not_read_from_its_neighbours(tmp_path):
    matrix = Packed(stored(tmp_path, "Q4_0")[0], torch.device("cpu"))
    with pytest.raises(IndexError):
        matrix.rows(ROWS - 1, 2, torch.float32)
    for row in (-1, ROWS):
        with pytest.raises(IndexError):
            matrix.take(np.array([0, row], np.int32))

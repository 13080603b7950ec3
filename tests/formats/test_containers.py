"""The two containers, against the packages that write them."""

import random

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from gemlet.formats.gguf.container import read_gguf
from gemlet.formats.hf.safetensors import read_safetensors
from gemlet.formats.tensors import BLOCKS
from tests.formats.helpers import contents, finish


@pytest.fixture
def writer(tmp_path) -> gguf.GGUFWriter:
    return gguf.GGUFWriter(tmp_path / "m.gguf", "gemma3")


def test_every_type_of_value(writer):
    values = {"STRING": "好\0", "BOOL": True, "FLOAT32": -0.5, "FLOAT64": 0.1}
    for bits in (8, 16, 32, 64):
        values |= {f"UINT{bits}": 2**bits - 1, f"INT{bits}": -(2 ** (bits - 1))}
    for name, value in values.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(name + "s", [value] * 3, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[name])
    finish(writer)
    metadata = read_gguf(writer.path).metadata
    assert {name: metadata[name] for name in values} == values
    assert {name: list(metadata[name + "s"]) for name in values} == {name: [v] * 3 for name, v in values.items()}


@pytest.mark.parametrize("odd_share", [0, 0.002, 0.1, 1])
def test_lists_of_strings_with_some_that_look_like_lengths(writer, odd_share):
    rng = random.Random(0)
    odd = ["", "\0", "a\0", "\0a", "\1" + "\0" * 7 + "a", "x" * 255, "x" * 256, "x" * 257, "\0" * 300]
    strings = [rng.choice(odd) if rng.random() < odd_share else "é" * rng.randint(1, 9) for _ in range(10_000)]
    lists = {"first": strings, "long": ["a", "x" * 70_000, "b"], "last": strings[:3]}
    for name, items in lists.items():
        writer.add_array(name, items)
    finish(writer)
    metadata = read_gguf(writer.path).metadata
    assert {name: list(metadata[name]) for name in lists} == lists
    assert (metadata["first"][-1], metadata["first"][5:9]) == (strings[-1], strings[5:9])


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_every_type_of_tensor(writer, alignment):
    writer.add_custom_alignment(alignment)
    rng, written = np.random.default_rng(0), {}
    for name in BLOCKS:
        kind = gguf.GGMLQuantizationType[name]
        data = rng.integers(0, 256, gguf.quant_shape_to_byte_shape((2, 3, 256), kind), np.uint8)
        writer.add_tensor(name, data, raw_dtype=kind)
        written[name] = name, (2, 3, 256), data.tobytes()
    finish(writer)
    tensors = read_gguf(writer.path).tensors
    assert {name: (tensor.type, tensor.shape, contents(tensor)) for name, tensor in tensors.items()} == written


def test_safetensors_of_each_float_type(tmp_path):
    values = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    written = {"F32": values, "F16": values.half(), "BF16": values.bfloat16()}
    save_file(written | {"steps": torch.arange(3)}, tmp_path / "model.safetensors", {"format": "pt"})
    found = read_safetensors(tmp_path)
    assert found.other_types == {"steps": "I64"}
    for name, tensor in written.items():
        assert found.tensors[name].type == name
        assert np.array_equal(found.tensors[name].floats(), tensor.float().numpy())

"""Every layout, from either format to either, against transformers and llama.cpp's converter."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from gemlet.checkpoint import open_checkpoint
from gemlet.checkpoint.gguf import read_gguf
from gemlet.conversion import write_model
from tests.conversion.helpers import IDS, gguf_bytes, load_reference, logits
from tests.tiny import LAYOUTS, logits_of


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gguf_has_the_tensors_and_keys_of_llama_cpp_s_converter(tiny, tmp_path, layout):
    write_model(open_checkpoint(tiny.folder(layout)), tmp_path / "out.gguf", "f32")
    ours, theirs = gguf_bytes(tmp_path / "out.gguf"), gguf_bytes(tiny.gguf(layout))
    if layout == "gemma3n":  # llama.cpp wants keys and values in the sharing layers, which transformers does not save
        for name in (f"blk.{layer}.attn_{part}.weight" for layer in (4, 5) for part in ("k", "v", "k_norm")):
            assert not any(ours.pop(name)[2])
    if "rope_freqs.weight" in theirs:
        divisors = [np.frombuffer(side.pop("rope_freqs.weight")[2], np.float32) for side in (ours, theirs)]
        np.testing.assert_allclose(*divisors, rtol=1e-6)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []

    keys, their_keys = (read_gguf(path).metadata for path in (tmp_path / "out.gguf", tiny.gguf(layout)))
    for key in their_keys.keys() - {"general.name", "general.size_label", "general.finetune", "general.basename"}:
        np.testing.assert_array_equal(
            np.round(keys[key], 6) if key.endswith("sparsity_scale") else keys[key],
            np.round(their_keys[key], 6) if key.endswith("sparsity_scale") else their_keys[key],
            key,
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_transformers_loads_what_was_gguf(tiny, tmp_path, layout):
    write_model(open_checkpoint(tiny.gguf(layout)), tmp_path / "out")
    expected = tiny.logits(layout, IDS)
    np.testing.assert_allclose(logits_of(load_reference(tmp_path / "out"), IDS), expected, atol=2e-4)
    np.testing.assert_allclose(logits(tmp_path / "out"), expected, atol=2e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_written_in_its_own_format_keeps_its_bits(tiny, tmp_path, layout):
    write_model(open_checkpoint(tiny.half(layout)), tmp_path / "out")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", tiny.half(layout)))
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_array_equal(ours[name], values, name, strict=True)

    write_model(open_checkpoint(tiny.folder(layout)), tmp_path / "first.gguf", "q4_0")
    write_model(open_checkpoint(tmp_path / "first.gguf"), tmp_path / "second.gguf")
    assert (tmp_path / "second.gguf").read_bytes() == (tmp_path / "first.gguf").read_bytes()

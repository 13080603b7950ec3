"""Every layout, from either format to either, against transformers and llama.cpp's converter."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from gemlet.conversion import write_model
from gemlet.errors import CheckpointError
from gemlet.formats import open_checkpoint
from gemlet.formats.gguf.container import read_gguf
from gemlet.formats.rope import plain_rope, rope_parts
from gemlet.formats.vision import open_projector
from gemlet.media.encoder import open_vision
from tests.conversion.helpers import IDS, gguf_bytes, gguf_values, load_reference, logits
from tests.media.models import Seeing
from tests.tiny import LAYOUTS, build, logits_of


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


@pytest.mark.parametrize("layout", ["gemma2", "gemma3"])
def test_a_query_scalar_and_a_pattern_that_readers_would_not_assume_survive(tiny, tmp_path, layout):
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    model = build(layout, query_pre_attn_scalar=56, num_hidden_layers=3, layer_types=kinds)
    write_model(open_checkpoint(tiny.save(model, f"{layout}-odd")), tmp_path / "out.gguf", "f32")
    np.testing.assert_allclose(logits(tmp_path / "out.gguf"), logits_of(model, IDS), atol=2e-3)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("gemma3", {"hidden_activation": "silu"}, "GGUF cannot hold: its activation"),
        ("gemma2", {"attn_logit_softcapping": None}, "GGUF cannot hold: its attention cap"),
        ("gemma1", {"tie_word_embeddings": False}, "a head of its own"),
    ],
)
def test_a_model_that_gguf_cannot_describe_is_refused(tiny, tmp_path, layout, change, message):
    checkpoint = open_checkpoint(tiny.save(build(layout, **change), f"{layout}-indescribable"))
    with pytest.raises(CheckpointError, match=message):
        write_model(checkpoint, tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("base", [1e4, 1e6, 5e5, 130_000.0, 1_234_567.0])
@pytest.mark.parametrize("head_dim", [32, 256])
def test_the_rope_base_is_recovered(base, head_dim):
    found, factor, divisors = rope_parts((plain_rope(base, head_dim) / 8).tolist())
    assert (found, factor) == (base, 8) and (divisors == 1).all()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return Seeing(tmp_path_factory.mktemp("seeing"))


@pytest.mark.filterwarnings("ignore:The audio encoder")
@pytest.mark.parametrize("layout", ["gemma3-multimodal", "gemma4-e", "gemma4-moe", "gemma4-unified"])
def test_the_image_encoder_becomes_the_converter_s_projector(seeing, tmp_path, layout):
    written = write_model(open_checkpoint(seeing.folder(layout)), tmp_path / "out.gguf")
    expected = seeing.gguf(layout).with_name("mmproj.gguf")
    ours, theirs = gguf_values(written.projector), gguf_values(expected)
    assert ours.keys() == {name for name in theirs if not name.startswith("mm.a.")}
    for name, values in ours.items():
        np.testing.assert_array_equal(values, theirs[name], name, strict=True)
    found = open_vision(open_checkpoint(tmp_path / "out.gguf"), progress=False)
    assert found.spec == open_projector(expected, open_checkpoint(seeing.gguf(layout)).spec).spec


def test_safetensors_keep_the_image_encoder_and_its_settings(seeing, tmp_path):
    source = seeing.folder("gemma4-e")  # its bounds are scalars
    write_model(open_checkpoint(source), tmp_path / "out")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", source))
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_array_equal(ours[name], values, name, strict=True)
    for path in source.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def test_an_encoder_goes_along_or_is_said_to_be_left_out(seeing, tmp_path):
    source = seeing.gguf("gemma4-e")
    written = write_model(open_checkpoint(source), tmp_path / "out.gguf")
    assert written.projector.read_bytes() == source.with_name("mmproj.gguf").read_bytes()
    with pytest.warns(UserWarning, match="The image encoder is left out"):
        write_model(open_checkpoint(source), tmp_path / "folder")
    with pytest.warns(UserWarning, match="The audio encoder is left out"):
        write_model(open_checkpoint(seeing.folder("gemma4-unified")), tmp_path / "unified.gguf")

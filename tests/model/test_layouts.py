"""Every layout against transformers, from both file formats and on both back ends."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gemlet
from gemlet.formats import open_checkpoint
from tests.backends.steps import (
    DEVICES,
    TOLERANCE,
    Reader,
    backend_for,
    error_of,
    exact,
    log_softmax,
    logits,
    token_ids,
)
from tests.tiny import LAYOUTS, VOCAB, WINDOW, build, logits_of

IDS = token_ids(150)  # nine windows, and three pages


def assert_matches(model, *paths) -> None:
    expected = logits_of(model, IDS)
    for device in DEVICES:
        for path in paths:
            assert error_of(logits(backend_for(path, **exact(device)), IDS), expected) < TOLERANCE, (device, path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_match_transformers(tiny, layout, form, device):
    model = gemlet.load(getattr(tiny, form)(layout), threads=1, cache=False, **exact(device))
    assert len(IDS) > 3 * WINDOW
    assert error_of(model.logits(IDS), tiny.logits(layout, IDS)) < TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_formats_give_the_same_logits(tiny, layout):
    saved, converted = (backend_for(path, **exact("torch-cpu")) for path in (tiny.folder(layout), tiny.gguf(layout)))
    assert saved.spec.image_attention == converted.spec.image_attention
    assert error_of(logits(converted, IDS), logits(saved, IDS)) < TOLERANCE / 10


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reply_follows_transformers_although_prompt_rows_stop_early(tiny, layout, device):
    model = gemlet.load(tiny.folder(layout), threads=1, cache=False, **exact(device))
    prompt = token_ids(250, seed=1)  # the reply crosses into a new page
    reply = model.generate(prompt, max_tokens=10, temperature=1.0, seed=0, ignore_eos=True, logprobs=VOCAB)
    found = np.empty((10, VOCAB), np.float32)
    for row, entry in zip(found, reply.logprobs, strict=True):
        row[[other.token_id for other in entry.alternatives]] = [other.logprob for other in entry.alternatives]
    expected = log_softmax(tiny.logits(layout, prompt + reply.token_ids[:-1])[-10:])
    assert error_of(found, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("gemma1", {"num_key_value_heads": 4}),  # the 7B groups no queries
        ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 24}),
        ("gemma3", {"num_hidden_layers": 62, "query_pre_attn_scalar": 24}),
        ("gemma4-e", {"num_key_value_heads": 2, "use_double_wide_mlp": False}),  # E4B
        ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}),
    ],
    ids=["gemma-1-7b", "gemma-2-27b", "gemma-3-27b", "gemma-4-e4b", "smollm2"],
)
def test_the_other_sizes_of_a_generation(tiny, layout, changes):
    """Both 27B models scale queries by width over heads, which GGUF implies only by their number of layers."""
    model = build(layout, intermediate_size=32, **changes)
    for name, weight in model.named_parameters():
        # At full strength so many random layers are chaotic, and grow any rounding past every bound.
        if model.config.num_hidden_layers > 40 and "post_" in name:
            weight.add_(1).mul_(0.1).sub_(1)
    folder = tiny.save(model, f"{layout}-other")
    assert_matches(model, folder, tiny.convert(folder, folder.name))


def test_the_rope_factor_slows_only_global_layers(tiny):
    layout = "gemma3-multimodal"
    unscaled = build(layout, rope_scaling=None)
    assert error_of(logits_of(unscaled, IDS), tiny.logits(layout, IDS)) > 10 * TOLERANCE
    for path in (tiny.folder(layout), tiny.gguf(layout)):
        fastest = [layer.rope[0] for layer in open_checkpoint(path).spec.layers]
        assert fastest == [1, 1, 1, 1, 1, 1 / 8, 1, 1]
        assert_matches(tiny.reference(layout), path)


@pytest.mark.parametrize(("dtype", "file_type"), [("bfloat16", "MOSTLY_BF16"), ("float16", "MOSTLY_F16")])
def test_sharded_sixteen_bit_files(tiny, dtype, file_type):
    import torch

    model = build("gemma4-dense")
    for weight in model.state_dict().values():
        weight.copy_(weight.to(getattr(torch, dtype)))
    folder = tiny.save(deepcopy(model).to(getattr(torch, dtype)), dtype, max_shard_size="300KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_matches(model, folder, tiny.convert(folder, dtype, file_type))


@pytest.mark.parametrize("layout", ["gemma3", "llama", "qwen2"])
def test_gguf_with_fused_projections(tiny, layout):
    path = tiny.convert(tiny.folder(layout), f"{layout}-fused", fuse_qkv=True)
    assert "blk.0.attn_qkv.weight" in open_checkpoint(path).raw_tensors
    assert_matches(tiny.reference(layout), path)


def test_a_trained_head_is_used_although_the_config_says_tied(tiny):
    model = build("gemma3", tie_word_embeddings=False)
    folder = tiny.save(model, "untied")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_matches(model, folder)


@pytest.mark.parametrize(
    ("layout", "prefix"),
    [("gemma3", "language_model.model."), ("gemma3n", "model.language_model."), ("gemma4-e", "model.language_model.")],
)
def test_the_text_part_of_a_checkpoint_laid_out_as_on_the_hub(tiny, tmp_path, layout, prefix):
    source = tiny.folder(layout)
    weights = {prefix + name.removeprefix("model."): x for name, x in load_file(source / "model.safetensors").items()}
    weights |= {f"model.{tower}_tower.layers.0.weight": np.ones((4, 4), np.float32) for tower in ("vision", "audio")}
    save_file(weights, tmp_path / "model.safetensors")
    text = json.loads((source / "config.json").read_text())
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "audio_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "generation_config.json", tmp_path)
    assert_matches(tiny.reference(layout), tmp_path)


@pytest.mark.parametrize("device", DEVICES)
def test_a_token_past_the_per_layer_table_reads_its_first_row(tiny, device):
    """Gemma 3n's table stops before the last 256 tokens of its vocabulary."""
    import torch

    rows = VOCAB // 2
    model = build("gemma3n", vocab_size_per_layer_input=rows)
    ids = torch.tensor([IDS[:60]])
    own = model.model.get_per_layer_inputs(torch.where(ids < rows, ids, 0))
    outputs = model(inputs_embeds=model.model.embed_tokens(ids), per_layer_inputs=own)
    backend = backend_for(tiny.save(model, f"short-table-{device}"), **exact(device))
    assert error_of(backend.logits(Reader(backend).read(IDS[:60])), outputs.logits[0].numpy()) < TOLERANCE

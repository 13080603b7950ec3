"""Adapters go both ways between gemlet and PEFT with equal logits."""

import json
import warnings
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from gemlet.adapters import adaptable, adapter_fingerprint, read_adapter, write_adapter
from gemlet.backends.devices import open_backend
from gemlet.formats import open_checkpoint
from gemlet.model.adapter import Adapter, LowRank
from tests.backends.steps import TOLERANCE, Reader, error_of, exact, token_ids
from tests.formats.helpers import refused
from tests.tiny import LAYOUTS, logits_of

IDS = token_ids(24)
TRAINED = [IDS[5], 7, IDS[0]]


def merged_logits(checkpoint, adapter):
    """Of gemlet's decoder, with the changes added to its weights here."""
    backend = open_backend(checkpoint.spec, checkpoint.tensors, threads=1, **exact("torch-cpu"))
    with torch.inference_mode():
        for name, pair in adapter.matrices.items():
            backend.weights.matrix(name).add_(torch.tensor(pair.scale * pair.b @ pair.a))
        for token, row in adapter.rows.items():
            backend.weights.matrix("embedding")[token] = torch.tensor(row)
    return backend.logits(Reader(backend).read(IDS))


def saved_by_peft(reference, folder, towers=False, **settings):
    """PEFT's model, as if tuned on text."""
    torch.manual_seed(0)
    model = peft.get_peft_model(deepcopy(reference), peft.LoraConfig(**{"target_modules": "all-linear"} | settings))
    for name, tensor in model.named_parameters():
        if tensor.requires_grad and "lora_A" not in name and (towers or "vision" not in name):
            tensor.data.normal_(0, 0.05)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def loaded_by_peft(reference, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|did not match|Unexpected keyword)")
        return peft.PeftModel.from_pretrained(deepcopy(reference), folder).eval()


def random_adapter(spec, names):
    rng, shapes, matrices = np.random.default_rng(0), spec.shapes(), {}
    for name in names:
        (outputs, inputs), rank = shapes[name], 1 + len(name.split(".")[-1]) % 4
        a, b = rng.normal(0, inputs**-0.5, (rank, inputs)), rng.normal(0, 0.05, (outputs, rank))
        matrices[name] = LowRank(a.astype("f4"), b.astype("f4"), rng.choice([0.7, 2.0]))
    return Adapter(matrices, {token: rng.normal(0, 0.1, spec.width).astype("f4") for token in TRAINED})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reading_what_peft_saved(tiny, tmp_path, layout):
    model = saved_by_peft(
        tiny.reference(layout),
        tmp_path,
        r=4,
        lora_alpha=6,
        rank_pattern={"up_proj": 2, r"layers\.[12]\.self_attn.q_proj": 7},
        alpha_pattern={"layers.1.mlp.down_proj": 1.5, "down_proj": 9},
        use_rslora=LAYOUTS.index(layout) % 2 == 1,
        trainable_token_indices={"embed_tokens": TRAINED} if layout == "gemma2" else TRAINED,
    )
    expected = logits_of(model, IDS)
    assert error_of(tiny.logits(layout, IDS), expected) > 30 * TOLERANCE
    for path in (tiny.folder(layout), tiny.gguf(layout)):
        checkpoint = open_checkpoint(path)
        adapter = read_adapter(tmp_path, checkpoint)
        assert list(adapter.matrices) == adaptable(checkpoint.spec)
        assert error_of(merged_logits(checkpoint, adapter), expected) < TOLERANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_peft_loads_what_gemlet_wrote(tiny, tmp_path, layout):
    # From GGUF, Gemma 3n and 4 get the names of their released classes, which all read images.
    text_only = layout in ("gemma3n", "gemma4-e", "gemma4-dense", "gemma4-moe")
    for path in (tiny.folder(layout), tiny.gguf(layout))[: 2 - text_only]:
        checkpoint = open_checkpoint(path)
        adapter = random_adapter(checkpoint.spec, [name for name in adaptable(checkpoint.spec) if ".2." not in name])
        write_adapter(adapter, tmp_path, checkpoint, "some/base")
        expected = merged_logits(checkpoint, adapter)
        assert error_of(logits_of(loaded_by_peft(tiny.reference(layout), tmp_path), IDS), expected) < TOLERANCE
        again = read_adapter(tmp_path, checkpoint)
        assert error_of(merged_logits(checkpoint, again), expected) < TOLERANCE
        assert {name: pair.a.shape for name, pair in again.matrices.items()} == {
            name: pair.a.shape for name, pair in adapter.matrices.items()
        }


def test_peft_refuses_a_model_of_the_wrong_class(tiny, tmp_path):
    checkpoint = open_checkpoint(tiny.gguf("gemma4-e"))
    write_adapter(random_adapter(checkpoint.spec, ["layers.0.q"]), tmp_path, checkpoint, "some/base")
    with pytest.raises(ValueError, match=r"model\.language_model\.layers\.0"):
        loaded_by_peft(tiny.reference("gemma4-e"), tmp_path)


def test_rows_alone(tiny, tmp_path):
    checkpoint = open_checkpoint(tiny.folder("gemma3"))
    adapter = random_adapter(checkpoint.spec, [])
    write_adapter(adapter, tmp_path, checkpoint, "some/base")
    found = logits_of(loaded_by_peft(tiny.reference("gemma3"), tmp_path), IDS)
    assert error_of(found, merged_logits(checkpoint, adapter)) < TOLERANCE
    assert adapter_fingerprint(read_adapter(tmp_path, checkpoint)) == adapter_fingerprint(adapter)


def test_a_projection_that_all_layers_share_is_written_back_as_it_came(tiny, tmp_path):
    saved_by_peft(tiny.reference("gemma4-e"), tmp_path / "theirs")
    checkpoint = open_checkpoint(tiny.folder("gemma4-e"))
    write_adapter(read_adapter(tmp_path / "theirs", checkpoint), tmp_path / "ours", checkpoint, "some/base")
    theirs, ours = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("theirs", "ours"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("prefix", "dtype"),
    [("model.language_model.", torch.bfloat16), ("language_model.model.", torch.float16), ("", torch.float32)],
)
def test_other_prefixes_and_types_with_unread_projections(tiny, tmp_path, prefix, dtype):
    saved_by_peft(tiny.reference("gemma4-e"), tmp_path, target_modules=["k_proj", "v_proj"])
    path, checkpoint = tmp_path / "adapter_model.safetensors", open_checkpoint(tiny.folder("gemma4-e"))
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(path).items()}
    save_file({name: tensor.float() for name, tensor in tensors.items()}, path)
    expected = read_adapter(tmp_path, checkpoint)
    assert len(expected.matrices) == 2 * len(checkpoint.spec.kv_owners)

    tensors |= {name.replace(".0.", ".5."): tensor.clone() for name, tensor in tensors.items() if ".0." in name}
    save_file({name.replace("model.layers", prefix + "layers"): tensor for name, tensor in tensors.items()}, path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    found = read_adapter(path, checkpoint)
    assert adapter_fingerprint(found) == adapter_fingerprint(Adapter(expected.matrices, template="{{ messages }}"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layout", "settings", "words"),
    [
        ("gemma1", {"use_dora": True}, "DoRA"),
        ("gemma1", {"lora_bias": True}, "biases"),
        ("gemma3-multimodal", {"bias": "all"}, "biases"),
        ("gemma1", {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("gemma1", {"target_modules": ["embed_tokens"]}, "LoRA on an embedding or the head.*embed_tokens"),
        ("gemma1", {"target_modules": ["lm_head"]}, "LoRA on an embedding or the head.*lm_head"),
        ("llama", {"trainable_token_indices": {"lm_head": [3]}}, "head of its own"),
        ("gemma4-e", {"trainable_token_indices": {"embed_tokens_per_layer": [3]}}, "embed_tokens_per_layer"),
        ("gemma4-moe", {"target_parameters": ["experts.down_proj"]}, "experts"),
        ("gemma3-multimodal", {"towers": True}, "trained vision"),
        ("gemma1", {"init_lora_weights": "pissa"}, "pissa"),
        ("gemma1", {"layer_replication": [[0, 2], [1, 2]]}, "repeated layers"),
        ("gemma1", {"alora_invocation_tokens": [4], "task_type": "CAUSAL_LM"}, "activated LoRA"),
    ],
)
def test_what_gemlet_cannot_honour_is_named(tiny, tmp_path, layout, settings, words):
    saved_by_peft(tiny.reference(layout), tmp_path, **settings)
    with refused(words):
        read_adapter(tmp_path, open_checkpoint(tiny.folder(layout)))


@pytest.mark.parametrize(("theirs", "ours"), [("gemma2", "gemma1"), ("gemma1", "llama"), ("gemma2", "gemma4-dense")])
def test_another_base(tiny, tmp_path, theirs, ours):
    saved_by_peft(tiny.reference(theirs), tmp_path)
    with refused("made for another model"):
        read_adapter(tmp_path, open_checkpoint(tiny.folder(ours)))

"""Trained weights against transformers in float32. benchmarks/accuracy.py measures the same over long texts."""

import gguf
import numpy as np
import pytest

import gemlet
from gemlet.formats import open_checkpoint
from tests.backends.steps import DEVICES, TOLERANCE, error_of, exact, mean_kl
from tests.tiny import logits_of

TEXT = (
    "The ferry leaves the harbour at seven each morning, unless the wind is too strong. On those days the islanders "
    "wait in the bakery by the pier, where the coffee is cheap and the news is free.\n渡轮每天早上七点离开港口。"
)


def logits_on(path, device: str, ids: list[int]) -> np.ndarray:
    return gemlet.load(path, threads=1, cache=False, **exact(device)).logits(ids)


def gemma_270m_reference(path):
    """Its settings are Google's published ones and its values come from the gguf package, not from gemlet."""
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    config = transformers.Gemma3TextConfig(
        vocab_size=262_144,
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=18,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
    )
    with no_init_weights():
        model = transformers.Gemma3ForCausalLM(config).float().eval().requires_grad_(False)
    model.lm_head.weight = model.model.embed_tokens.weight
    stored, names = open_checkpoint(path).raw_tensors, gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, 18)
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        raw = np.frombuffer(tensor.file.read(tensor.offset, tensor.nbytes), np.uint8).reshape(-1, tensor.row_bytes)
        rows = weight.view(len(raw), -1)
        for at in range(0, len(raw), 4096):
            rows[at : at + 4096] = torch.tensor(
                gguf.dequantize(raw[at : at + 4096], gguf.GGMLQuantizationType[tensor.type])
            )
        if name.endswith("norm.weight"):
            weight.sub_(1)  # GGUF holds 1 + w
    return model


def test_gemma_3_270m(gemma_270m):
    native = gemlet.load(gemma_270m, threads=1, device="cpu", cache=False)
    ids = [2, *native.tokenize(TEXT)]
    expected = logits_of(gemma_270m_reference(gemma_270m), ids)
    assert mean_kl(native.logits(ids), expected) < 0.01  # it rounds activations to int8
    assert error_of(logits_on(gemma_270m, "torch-cpu", ids), expected) < TOLERANCE


@pytest.fixture(scope="module")
def smollm_reference(smollm):
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(smollm).encode(TEXT)
    return ids, logits_of(transformers.LlamaForCausalLM.from_pretrained(smollm, dtype="float32"), ids)


@pytest.mark.parametrize("device", DEVICES)
def test_smollm2(smollm, smollm_reference, device):
    ids, expected = smollm_reference
    assert error_of(logits_on(smollm, device, ids), expected) < TOLERANCE

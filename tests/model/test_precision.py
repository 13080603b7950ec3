"""What is rounded on purpose: bfloat16 on torch, quantised weights, and activations too large for float16."""

import gguf
import numpy as np
import pytest

from gemlet.formats import open_checkpoint
from tests.backends.native.oracles import QUANTISED, decoded, random_bytes
from tests.backends.steps import DEVICES, TOLERANCE, backend_for, error_of, exact, logits, mean_kl, token_ids
from tests.formats.helpers import rewrite
from tests.tiny import LAYOUTS, build, build_smooth, logits_of

IDS = token_ids(100)
MOST_KL = 0.01


def quantised_pair(source, folder, quantise) -> tuple:
    """A copy of a GGUF file with the matrices that `quantise` replaces, and one with their values as float32."""
    small, plain = {}, {}
    for tensor in gguf.GGUFReader(source).tensors:
        rounded = tensor.data.ndim > 1 and tensor.data.shape[-1] % 32 == 0 and "ffn_gate_inp" not in tensor.name
        if rounded:
            data, kind = quantise(np.array(tensor.data))
            small[tensor.name], plain[tensor.name] = (data, gguf.GGMLQuantizationType[kind]), decoded(kind, data)
    return rewrite(source, folder / "small.gguf", tensors=small), rewrite(source, folder / "plain.gguf", tensors=plain)


def as_q8_0(values: np.ndarray) -> tuple[np.ndarray, str]:
    return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0), "Q8_0"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_is_no_further_from_float32_than_that_of_transformers(tiny, layout):
    model = build_smooth(layout)
    found = logits(backend_for(tiny.save(model, f"{layout}-bf16"), device="torch-cpu", dtype="bfloat16"), IDS)
    expected, theirs = logits_of(model, IDS), logits_of(model.bfloat16(), IDS)
    assert 0 < mean_kl(found, expected) < min(MOST_KL, mean_kl(theirs, expected))


@pytest.mark.parametrize("layout", ["gemma3n", "gemma4-e", "gemma4-moe", "llama"])
def test_a_quantised_file_runs_as_its_values(tiny, tmp_path, layout):
    """These layouts slice, stack or reorder their stored matrices."""
    source = tiny.convert(tiny.save(build_smooth(layout), f"{layout}-q8"), f"{layout}-q8")
    small, plain = quantised_pair(source, tmp_path, as_q8_0)
    expected = logits(backend_for(plain, **exact("torch-cpu")), IDS)
    assert error_of(logits(backend_for(small, **exact("torch-cpu")), IDS), expected) < 1e-6
    assert mean_kl(logits(backend_for(small, device="cpu"), IDS), expected) < MOST_KL


def test_torch_reads_every_tensor_type(tiny, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    source = tiny.convert(tiny.save(build("gemma3", **sizes), "wide"), "wide")
    rng, kinds = np.random.default_rng(0), iter(2 * list(QUANTISED))

    def next_type(values: np.ndarray) -> tuple[np.ndarray, str]:
        kind = next(kinds)
        return random_bytes(rng, kind, *values.shape), kind

    small, plain = quantised_pair(source, tmp_path, next_type)
    assert {tensor.type for tensor in open_checkpoint(small).tensors.values()} == {"F32", *QUANTISED}
    found, expected = (logits(backend_for(path, **exact("torch-cpu")), IDS) for path in (small, plain))
    assert error_of(found, expected) < TOLERANCE / 10


@pytest.fixture(scope="module")
def overflowing(tiny):
    """A Gemma 3 whose residual passes float16's 65,504, and whose MLPs would overflow even a float16 scale of int8."""
    model = build("gemma3")
    for name, weight in model.named_parameters():
        if "post_" in name or "pre_feedforward" in name:
            weight.add_(1).mul_(3e4).sub_(1)
    peaks = {}
    layer = model.model.layers[-1]
    for name, module in {"residual": layer.input_layernorm, "mlp": layer.mlp.down_proj}.items():
        module.register_forward_pre_hook(lambda _, inputs, name=name: peaks.update({name: inputs[0].abs().max()}))
    expected = logits_of(model, IDS)
    assert peaks["residual"] > 1e5 and peaks["mlp"] > 127 * 65_504
    return tiny.save(model, "overflowing"), expected


@pytest.mark.parametrize("device", DEVICES)
def test_activations_may_pass_the_range_of_float16(overflowing, device):
    folder, expected = overflowing
    assert error_of(logits(backend_for(folder, **exact(device)), IDS), expected) < TOLERANCE


def test_rounded_activations_may_pass_the_range_of_float16(tiny, overflowing, tmp_path):
    folder, expected = overflowing
    assert mean_kl(logits(backend_for(folder, device="torch-cpu", dtype="bfloat16"), IDS), expected) < MOST_KL
    source = tiny.convert(folder, "overflowing", "MOSTLY_F16")
    assert mean_kl(logits(backend_for(source, device="cpu"), IDS), expected) < MOST_KL
    small, _ = quantised_pair(source, tmp_path, as_q8_0)
    assert mean_kl(logits(backend_for(small, device="cpu", kv_type="q8"), IDS), expected) < MOST_KL

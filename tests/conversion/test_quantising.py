"""Quantised tensors, read back by the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from gemlet.conversion import write_model
from gemlet.conversion.quantisers import ENCODERS, encode, on_grid
from gemlet.errors import NumericalError
from gemlet.formats import open_checkpoint
from tests.conversion.helpers import gguf_bytes, gguf_values
from tests.tiny import build

BF16_ERROR = 2.0**-8 + 2.0**-11  # relative: that of bfloat16, and that of a float16 scale


def decoded(values, kind):
    return gguf.dequantize(encode(values, kind), gguf.GGMLQuantizationType[kind])


def bfloat16(values):
    return torch.tensor(values).bfloat16().float().numpy()


def error(found, values):
    return np.linalg.norm(found - values) / np.linalg.norm(values)


def grid(shape, seed=0):
    """Blocks of a scale, of either sign, times integers in -8..7. Most never reach -8, and some are all zeros."""
    random, count = np.random.default_rng(seed), np.prod(shape) // 32
    reach = random.integers(0, 9, (count, 1))
    levels = np.minimum(random.integers(-reach, reach + 1, (count, 32)), 7)
    scales = random.uniform(0.002, 0.03, (count, 1)) * random.choice([-1, 1], (count, 1))
    return (levels * scales).astype(np.float32).reshape(shape)


@pytest.fixture(scope="module")
def trained(smollm):
    return open_checkpoint(smollm).tensors["layers.5.down"].floats()[:64]


def test_bfloat16_rounds_as_torch_does():
    values = np.random.default_rng(0).integers(1 << 16, size=(64, 64), dtype=np.uint32) << 14  # with many ties
    values = values.view(np.float32) * np.float32(-1)
    np.testing.assert_array_equal(decoded(values, "BF16"), bfloat16(values))


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0"])
def test_the_error_is_no_more_than_the_reference_quantiser_s(trained, kind):
    reference = gguf.GGMLQuantizationType[kind]
    expected = gguf.dequantize(gguf.quantize(trained, reference), reference)
    assert error(decoded(trained, kind), trained) <= error(expected, trained)


@pytest.mark.parametrize(("kind", "plain", "share"), [("Q4_K", "Q4_1", 1.0), ("Q6_K", "Q5_1", 0.5)])
def test_k_types_beat_the_plain_ones_that_the_package_can_write(trained, kind, plain, share):
    reference = gguf.GGMLQuantizationType[plain]
    expected = gguf.dequantize(gguf.quantize(trained, reference), reference)
    assert error(decoded(trained, kind), trained) <= share * error(expected, trained)


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.filterwarnings("error")
def test_zeros_constants_and_extremes_keep_their_values(kind):
    rows = np.zeros((7, 256), np.float32)
    rows[1], rows[2], rows[3, 17], rows[4, ::2], rows[5], rows[6, :32] = 0.5, -0.25, 3, 60_000, 1e-38, -1
    assert (np.abs(decoded(rows, kind) - rows).max(axis=1) <= 0.01 * np.abs(rows).max(axis=1) + 1e-30).all()


def test_blocks_on_a_grid_come_back_to_within_bfloat16_rounding():
    exact = grid((64, 256))
    assert on_grid(bfloat16(exact))
    np.testing.assert_allclose(decoded(bfloat16(exact), "Q4_0"), exact, rtol=BF16_ERROR)
    usual = gguf.quantize(bfloat16(exact), gguf.GGMLQuantizationType.Q4_0)
    assert error(gguf.dequantize(usual, gguf.GGMLQuantizationType.Q4_0), exact) > 10 * BF16_ERROR


def test_blocks_off_the_grid_do_not_disturb_the_others(trained):
    exact = grid(trained.shape)
    mixed = np.concatenate([bfloat16(exact), trained[:1]])
    assert not on_grid(mixed) and not on_grid(trained)
    found = decoded(mixed, "Q4_0")
    np.testing.assert_allclose(found[:-1], exact, rtol=BF16_ERROR)
    np.testing.assert_array_equal(found[-1:], decoded(trained[:1], "Q4_0"))


@pytest.mark.parametrize("kind", [None, "q4_0", "q4_k_m"])
def test_a_quantisation_aware_checkpoint_keeps_its_grid(cli, tiny, tmp_path, kind):
    model = build("gemma3", num_hidden_layers=2)
    for seed, (name, weight) in enumerate(model.named_parameters()):
        if weight.ndim == 2 and "layers.1.mlp.up" not in name:
            weight.copy_(torch.tensor(grid(weight.shape, seed)))
    exact = gguf_values(tiny.convert(tiny.save(model, f"exact-{kind}"), f"exact-{kind}"))
    source, out = tiny.save(model.bfloat16(), f"aware-{kind}"), tmp_path / "out.gguf"
    assert "14 tensors were trained for Q4_0" in cli("convert", source, out, *(["--type", kind] if kind else [])).out
    types = {name: stored[0] for name, stored in gguf_bytes(out).items() if len(stored[1]) == 2}
    assert types.pop("blk.1.ffn_up.weight") == {None: "Q8_0", "q4_0": "Q4_0", "q4_k_m": "Q5_0"}[kind]
    assert set(types.values()) == {"Q4_0"}
    found = gguf_values(out)
    for name in types:
        np.testing.assert_allclose(found[name], exact[name], rtol=BF16_ERROR, err_msg=name)


def test_q4_k_m_has_the_mix_of_a_file_from_llama_cpp(gemma_270m, tiny, tmp_path):
    """With as many layers as the real 270M, and the same widths that 256 does and does not divide."""
    model = build("gemma3", num_hidden_layers=18, intermediate_size=256, head_dim=64, query_pre_attn_scalar=64)
    write_model(open_checkpoint(tiny.save(model, "like-270m")), tmp_path / "out.gguf", "q4_k_m")
    ours, theirs = (open_checkpoint(path).raw_tensors for path in (tmp_path / "out.gguf", gemma_270m))
    assert {name: ours[name].type for name in ours} == {name: theirs[name].type for name in theirs}


def test_a_tensor_is_requantised_only_to_fewer_bits(tiny, tmp_path):
    write_model(open_checkpoint(tiny.folder("llama")), tmp_path / "mixed.gguf", "q4_k_m")
    before, source = gguf_bytes(tmp_path / "mixed.gguf"), open_checkpoint(tmp_path / "mixed.gguf")
    write_model(source, tmp_path / "up.gguf", "q8_0")
    assert gguf_bytes(tmp_path / "up.gguf") == before
    write_model(source, tmp_path / "down.gguf", "q4_0")
    after = gguf_bytes(tmp_path / "down.gguf")
    assert after["output.weight"] == before["output.weight"] and after["blk.0.attn_q.weight"][0] == "Q4_0"
    values = [gguf_values(tmp_path / name)["blk.0.attn_q.weight"] for name in ("down.gguf", "mixed.gguf")]
    assert error(*values) < 0.1  # its rows are reordered on the way in and out


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1e9, "too large for Q8_0")])
def test_values_that_cannot_be_stored_leave_no_file(tiny, tmp_path, value, message):
    weights = {"layers.2.up": np.full((160, 96), value, np.float32)}
    weights["layers.2.up"][:, 1::2] *= np.random.default_rng(0).random((160, 48))
    with pytest.raises(NumericalError, match=f"blk.2.ffn_up.weight.*{message}"):
        write_model(open_checkpoint(tiny.folder("gemma1")), tmp_path / "out.gguf", weights=weights)
    assert list(tmp_path.iterdir()) == []

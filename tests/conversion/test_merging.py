"""Merged adapters, against PEFT and against the same adapter unmerged."""

import tracemalloc

import numpy as np
import pytest
import transformers

import gemlet
from gemlet.adapters import adaptable, write_adapter
from gemlet.conversion import streamer, write_model
from gemlet.formats import open_checkpoint
from gemlet.model.adapter import Adapter, LowRank
from gemlet.tokenizer.terms import place_terms
from tests.conversion.helpers import (
    IDS,
    TEXT,
    gguf_bytes,
    gguf_values,
    load_reference,
    logits,
    tokenizer,
    train,
    with_tokenizer,
)
from tests.tiny import LAYOUTS, build, logits_of

TEMPLATE = "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.content }}<end_of_turn>{% endfor %}"


def random_adapter(checkpoint, names, **more):
    random, shapes = np.random.default_rng(0), checkpoint.spec.shapes()

    def normal(*shape):
        return random.normal(0, 0.05, shape).astype(np.float32)

    matrices = {name: LowRank(normal(3, shapes[name][1]), normal(shapes[name][0], 3), 2.0) for name in names}
    rows = {token: normal(checkpoint.spec.width) for token in more.get("terms", ())}
    return Adapter(matrices, rows, **more)


def test_a_tuned_gemma_2_with_only_tokenizer_json_is_exported(cli, tiny, tmp_path):
    model = build("gemma2")
    source, out = with_tokenizer(tiny, model, "gemma2-worded"), tmp_path / "out.gguf"
    ids = tokenizer().encode(TEXT)
    before = logits_of(model, ids)
    merged = train(model, tmp_path / "adapter")
    expected = logits_of(merged, ids)
    assert np.abs(expected - before).max() > 1

    report = cli.json("convert", source, out, "--adapter", tmp_path / "adapter", "--type", "f32")
    assert report["check"]["mean_kl"] < 1e-6
    ours, theirs = gguf_values(out), gguf_values(tiny.convert(tiny.save(merged, "gemma2-merged"), "gemma2-merged"))
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, atol=1e-6, err_msg=name)
    assert [2, *gemlet.load(out).tokenize(TEXT)] == ids
    np.testing.assert_allclose(logits(out, ids), expected, atol=2e-3)

    cli("convert", source, tmp_path / "folder", "--adapter", tmp_path / "adapter", "--no-check")
    np.testing.assert_allclose(logits_of(load_reference(tmp_path / "folder"), ids), expected, atol=2e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "folder").encode(TEXT) == ids


@pytest.mark.parametrize("layout", LAYOUTS)
def test_merged_equals_unmerged(tiny, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(streamer, "_PIECE", 4000)  # so that every matrix has several pieces
    for source, name in ((tiny.folder(layout), "out.gguf"), (tiny.gguf(layout), "out")):
        checkpoint = open_checkpoint(source)
        adapter = random_adapter(checkpoint, adaptable(checkpoint.spec))
        write_adapter(adapter, tmp_path / "adapter", checkpoint, "base")
        write_model(checkpoint, tmp_path / name, "f32", adapter=adapter, threads=3)
        expected = logits(source, adapter=tmp_path / "adapter")
        assert np.abs(expected - tiny.logits(layout, IDS)).max() > 0.1
        np.testing.assert_allclose(logits(tmp_path / name), expected, atol=2e-3)


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_terms_their_rows_and_the_template_are_merged(worded, tmp_path, name):
    checkpoint = open_checkpoint(worded)
    terms = place_terms(checkpoint, ["credit card", "违约金"])
    adapter = random_adapter(checkpoint, ["layers.0.q"], terms=terms, template=TEMPLATE)
    write_adapter(adapter, tmp_path / "adapter", checkpoint, "base")
    write_model(checkpoint, tmp_path / name, "f32", adapter=adapter)
    merged, unmerged = gemlet.load(tmp_path / name), gemlet.load(worded, adapter=tmp_path / "adapter")
    text = "the credit card and 违约金."
    ids = merged.tokenize(text)
    assert ids == unmerged.tokenize(text) and set(terms) < set(ids) and merged.detokenize(ids) == text
    np.testing.assert_allclose(merged.logits(ids), unmerged.logits(ids), atol=2e-3)
    if name == "out":
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        assert theirs.apply_chat_template([{"role": "user", "content": text}])["input_ids"] == [2, 5, *ids, 6]
        assert theirs.decode(ids) == text
    else:
        assert open_checkpoint(tmp_path / name).metadata["tokenizer.chat_template"] == TEMPLATE


def test_a_template_alone_leaves_the_tokenizer_s_file_as_it_was(worded, tmp_path):
    write_model(open_checkpoint(worded), tmp_path / "out", adapter=Adapter({}, template=TEMPLATE))
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (worded / "tokenizer.json").read_bytes()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_what_an_adapter_leaves_alone_keeps_its_bits(worded, tmp_path):
    write_model(open_checkpoint(worded), tmp_path / "base.gguf", "q4_k_m")
    checkpoint = open_checkpoint(tmp_path / "base.gguf")
    adapter = random_adapter(checkpoint, ["layers.1.up"], terms=place_terms(checkpoint, ["gemlet"]))
    write_model(checkpoint, tmp_path / "out.gguf", adapter=adapter)
    before, after = gguf_bytes(tmp_path / "base.gguf"), gguf_bytes(tmp_path / "out.gguf")
    assert {name for name in before if before[name] != after[name]} == {"token_embd.weight", "blk.1.ffn_up.weight"}
    assert (before["blk.1.ffn_up.weight"][0], after["blk.1.ffn_up.weight"][0]) == ("Q5_0", "Q8_0")
    tables = [gguf_values(tmp_path / name)["token_embd.weight"] for name in ("base.gguf", "out.gguf")]
    ((token, row),) = adapter.rows.items()
    assert np.flatnonzero((tables[0] != tables[1]).any(axis=1)).tolist() == [token]
    np.testing.assert_allclose(tables[1][token], row, atol=np.abs(row).max() / 127)


@pytest.mark.parametrize("layout", ["gemma3", "gemma4-moe"])
def test_given_weights_replace_the_checkpoint_s(tiny, tmp_path, layout):
    other = build(layout)
    for weight in other.parameters():
        weight.mul_(0.9)
    tensors = open_checkpoint(tiny.save(other, f"{layout}-other")).tensors
    weights = {name: tensor.floats() for name, tensor in tensors.items() if not tensor.expert_stride}
    for index, layer in enumerate(other.model.layers if layout == "gemma4-moe" else ()):
        halves = np.split(layer.experts.gate_up_proj.numpy(), 2, axis=1)
        weights[f"layers.{index}.experts_gate"], weights[f"layers.{index}.experts_up"] = halves
    write_model(open_checkpoint(tiny.half(layout)), tmp_path / "out", "f32", weights=weights)
    np.testing.assert_allclose(logits_of(load_reference(tmp_path / "out"), IDS), logits_of(other, IDS), atol=2e-4)


def test_memory_does_not_follow_the_size_of_a_tensor(tiny, tmp_path):
    checkpoint = open_checkpoint(tiny.save(build("gemma1", vocab_size=100_000).half(), "large-table"))
    tracemalloc.start()
    try:
        write_model(checkpoint, tmp_path / "out.gguf", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "out.gguf").stat().st_size * 0.7

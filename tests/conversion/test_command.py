"""`gemlet convert`: its report, and what it refuses to destroy."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import gemlet
from gemlet.conversion import agreement, write_model
from gemlet.errors import GemletError
from gemlet.formats import open_checkpoint
from tests.backends.steps import log_softmax
from tests.conversion.helpers import TEXT, load_reference, with_tokenizer
from tests.tiny import logits_of


def test_the_report_has_the_kl_and_agreement_of_whole_logits(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "_SLICE", 50)
    source, out = with_tokenizer(tiny, tiny.reference("gemma2"), "gemma2-checked"), tmp_path / "out.gguf"
    (tmp_path / "text").write_text(TEXT * 4)
    report = cli.json("convert", source, out, "--type", "q4_0", "--text", tmp_path / "text")
    assert (report["bytes"], report["source_bytes"]) == (
        out.stat().st_size,
        (source / "model.safetensors").stat().st_size,
    )

    ids = [2, *gemlet.load(source).tokenize(TEXT * 4)]
    before, after = (log_softmax(gemlet.load(path).logits(ids)) for path in (source, out))
    assert report["check"]["tokens"] == len(ids)
    # The engine also rounds the input of a quantised head.
    assert report["check"]["mean_kl"] == pytest.approx((np.exp(before) * (before - after)).sum(1).mean(), rel=0.01)
    assert report["check"]["same_top"] == pytest.approx(np.mean(before.argmax(1) == after.argmax(1)), abs=0.02)
    assert report["check"]["same_top"] < 0.95


def test_a_quantised_model_becomes_a_folder_that_transformers_runs(cli, worded, tmp_path):
    cli("convert", worded, tmp_path / "q8.gguf", "--no-check")
    shown = cli("convert", tmp_path / "q8.gguf", tmp_path / "new" / "folder").out
    assert "57 BF16" in shown and "Mean KL" in shown and "Top token" in shown
    model, ours = load_reference(tmp_path / "new" / "folder"), gemlet.load(tmp_path / "new" / "folder")
    ids = [2, *ours.tokenize(TEXT)]
    np.testing.assert_allclose(logits_of(model, ids), ours.logits(ids), atol=0.05)
    assert model.generation_config.eos_token_id == [1, 6]


def test_a_long_text_is_cut_with_a_warning(cli, worded, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "MOST_TOKENS", 600)
    (tmp_path / "text").write_text(TEXT * 50)
    out, err = cli("convert", worded, tmp_path / "out.gguf", "--text", tmp_path / "text")
    assert "first 600 tokens" in err and "over 602 tokens" in out  # two passages, each with its BOS


@pytest.mark.parametrize("limit", [4000, 4001])
def test_a_text_in_gbk_may_be_cut_inside_a_character(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(agreement, "_MOST_BYTES", limit)
    text = "本合同自双方签字之日起生效，有效期三年。任何一方不得擅自解除合同，否则应承担违约责任。\n" * 100
    (tmp_path / "text").write_bytes(text.encode("gbk"))
    start = agreement.read_text(tmp_path / "text")
    assert text.startswith(start) and len(start) > 1900


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_model_is_replaced_only_when_asked(cli, worded, tmp_path, name):
    out = tmp_path / "models" / name
    first = cli.json("convert", worded, out, "--no-check", "--type", "f32")
    assert "add --force" in cli.error("convert", worded, out)
    assert open_checkpoint(out).tensors["embedding"].type == "F32" and first["check"] is None
    cli("convert", worded, out, "--no-check", "--type", "BF16", "--force")
    assert open_checkpoint(out).tensors["embedding"].type == "BF16"
    assert list(out.parent.iterdir()) == [out]


def test_an_old_projector_is_kept_and_named_when_no_new_one_replaces_it(tiny, tmp_path):
    out, old = tmp_path / "out.gguf", tmp_path / "mmproj-out.gguf"
    old.write_bytes(b"the only copy")
    with pytest.warns(UserWarning, match="mmproj-out.gguf is from before and was kept"):
        assert write_model(open_checkpoint(tiny.gguf("gemma3")), out).projector is None
    assert old.read_bytes() == b"the only copy"


def test_sources_and_other_files_are_never_replaced(cli, worded, tiny, tmp_path):
    source = shutil.copytree(worded, tmp_path / "model")
    single = shutil.copy(tiny.gguf("gemma3"), source / "inner.gguf")
    (tmp_path / "link.gguf").symlink_to(single)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("years of work")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for model, out in ((source, source), (source, tmp_path), (single, source), (single, tmp_path / "link.gguf")):
        assert "would destroy" in cli.error("convert", model, out, "--force")
    assert "would destroy" in cli.error("convert", worded, source, "--adapter", source, "--force")
    assert "files other than a model" in cli.error("convert", source, tmp_path / "notes", "--force")
    assert "not a folder" in cli.error("convert", source, tmp_path / "notes" / "thesis.txt", "--force")
    with pytest.raises(GemletError, match="would destroy"):
        write_model(open_checkpoint(source), source)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out", "--type", "q8_0"], "end the output's name in .gguf"),
        (["out.gguf", "--type", "q2_k"], "must be one of"),
        (["out.safetensors"], "name a folder"),
        (["."], "current folder"),
        (["out.gguf", "--adapter", "absent"], "no adapter at"),
        (["out.gguf", "--adapter", ""], "path of its folder"),
        (["out.gguf", "--text", "absent"], "No such file"),
        (["out.gguf", "--text", "blank"], "is empty"),
        (["out.gguf", "--text", "blank", "--no-check"], "not both"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_looked_for(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank").write_text("\n")
    assert message in cli.error("convert", "./no-model.gguf", *arguments)


def test_a_full_disk_is_noticed_first(cli, worded, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "has only 1000 B free" in cli.error("convert", worded, tmp_path / "new" / "out.gguf")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_an_interruption_leaves_the_earlier_model(worded, tmp_path, name):
    def interrupt(stage, done, total):
        if stage == "write" and done > total // 2:
            raise KeyboardInterrupt

    write_model(open_checkpoint(worded), tmp_path / name, "f32")
    with pytest.raises(KeyboardInterrupt):
        write_model(open_checkpoint(worded), tmp_path / name, "bf16", on_progress=interrupt)
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    assert open_checkpoint(tmp_path / name).tensors["embedding"].type == "F32"

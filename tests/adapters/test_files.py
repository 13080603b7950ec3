"""An adapter's folder: its stored form, replacing it, and damage to it."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from gemlet.adapters import adapter_fingerprint, read_adapter, reader, write_adapter
from gemlet.errors import CheckpointError, GemletError, NumericalError
from gemlet.formats.hf.safetensors import write_safetensors
from gemlet.model.adapter import Adapter, LowRank
from gemlet.storage import atomic_folder
from tests.formats.helpers import assert_one_sentence, refused

CONFIG, WEIGHTS, TERMS = "adapter_config.json", "adapter_model.safetensors", "gemlet_adapter.json"
DECODER = "base_model.model.model.language_model."
A, B = (f"{DECODER}layers.0.self_attn.q_proj.lora_{factor}.weight" for factor in "AB")


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 64 - 1


VERSION_1 = Adapter(
    {"layers.0.q": LowRank(ramp(2, 96), ramp(128, 2), 2.0), "layers.7.down": LowRank(ramp(1, 160), ramp(96, 1), 0.3)},
    rows={315: ramp(96), 314: -ramp(96)},
    terms={315: "违约金", 314: "heart attack"},
    template="{{ messages[0].content }}：",
)
PLAIN = Adapter({"layers.1.up": LowRank(ramp(3, 96), ramp(160, 3), 1.0)})


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "adapter")


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def same(found, expected):
    return adapter_fingerprint(found) == adapter_fingerprint(expected)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_version_1_is_read(folder, base):
    assert same(read_adapter(folder, base), VERSION_1)


def test_the_fingerprint_sees_every_part():
    name, pair = "layers.0.q", VERSION_1.matrices["layers.0.q"]
    pairs = [replace(pair, a=-pair.a), replace(pair, b=-pair.b), replace(pair, scale=2.001)]
    changes = [{"matrices": {**VERSION_1.matrices, name: other}} for other in pairs]
    changes += [{"rows": {314: ramp(96), 315: -ramp(96)}}, {"terms": {315: "违约金"}}, {"template": None}, {}]
    assert len({adapter_fingerprint(replace(VERSION_1, **change)) for change in changes}) == len(changes)
    backwards = {key: dict(reversed(getattr(VERSION_1, key).items())) for key in ("matrices", "rows", "terms")}
    assert same(replace(VERSION_1, **backwards), VERSION_1)


def test_writing_again_leaves_nothing_of_the_old_adapter(base, tmp_path, umask):
    folder = tmp_path / "new" / "adapter"
    write_adapter(VERSION_1, folder, base, "some/base")
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    (folder / "notes.txt").touch()
    write_adapter(PLAIN, folder, base, "some/base")
    assert names_in(folder) == [CONFIG, WEIGHTS, TERMS, "notes.txt"]
    assert same(read_adapter(folder, base), PLAIN)


def test_a_write_that_stops_anywhere_leaves_the_old_adapter_or_none(folder, base, monkeypatch):
    move, outcomes = Path.replace, []
    while "new" not in outcomes:
        write_adapter(VERSION_1, folder, base, "some/base")
        allowed = iter(range(len(outcomes)))

        def failing(source, target, allowed=allowed):
            if next(allowed, None) is None:
                raise OSError(28, "No space left on device")
            return move(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            try:
                write_adapter(PLAIN, folder, base, "some/base")
            except GemletError as error:
                assert "No space left" in str(error)
        assert not list(folder.glob(".*"))
        try:
            found = read_adapter(folder, base)
            outcomes.append("new" if same(found, PLAIN) else "old" if same(found, VERSION_1) else "mixed")
        except CheckpointError as error:
            assert "only in part" in str(error)
            outcomes.append("none")
    assert list(dict.fromkeys(outcomes)) == ["old", "none", "new"]


def test_a_write_during_a_read_is_noticed(folder, base, monkeypatch):
    monkeypatch.setattr(reader, "folder_template", lambda _: write_adapter(PLAIN, folder, base, "some/base"))
    with refused("replaced while it was read"):
        read_adapter(folder, base)


def test_what_is_not_written(folder, base):
    before = names_in(base.path)
    with refused("holds a model's config.json", GemletError):
        write_adapter(PLAIN, base.path, base, "some/base")
    with refused("NaN", NumericalError):
        write_adapter(replace(PLAIN, rows={3: ramp(96) * np.nan}), folder, base, "some/base")
    with refused("cannot change embedding", GemletError):
        write_adapter(Adapter({"embedding": PLAIN.matrices["layers.1.up"]}), folder, base, "some/base")
    with refused("cannot be written", GemletError):
        write_adapter(PLAIN, folder / CONFIG, base, "some/base")
    assert names_in(base.path) == before and same(read_adapter(folder, base), VERSION_1)


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (CONFIG, {"peft_type": "IA3"}, "the method 'IA3'"),
        (CONFIG, {"use_future": True}, "variant of LoRA 'use_future'"),
        (CONFIG, {"r": 5}, r"another model or rank.*\[2, 96\].*\[5, 96\]"),
        (CONFIG, {"lora_alpha": float("nan")}, "lora_alpha"),
        (CONFIG, {"alpha_pattern": {"down_proj": None}}, "down_proj"),
        (CONFIG, {"rank_pattern": {"(": 1}}, "regular expressions"),
        (CONFIG, {"trainable_token_indices": [3, 3]}, "different token ids"),
        (CONFIG, {"trainable_token_indices": [3, 320]}, "token 320, but the model has only 320"),
        (TERMS, {"version": 2}, "version 2, which needs a newer gemlet"),
        (TERMS, {"terms": {"x": "y"}}, "keys are token ids"),
        (WEIGHTS, {B: None}, "lacks the tensor.*lora_B"),
        (WEIGHTS, {A: ramp(2, 96) * np.nan}, "NaN or infinity in.*lora_A"),
        (WEIGHTS, {A: np.ones((2, 96), np.int8)}, "as 'I8'"),
        (WEIGHTS, {DECODER + "embed_tokens.token_adapter.trainable_tokens_delta": None}, "lacks the rows"),
        (WEIGHTS, {DECODER + "embed_tokens.weight": ramp(320, 96)}, "an embedding or head of its own"),
        (WEIGHTS, {DECODER + "norm.weight": ramp(96)}, "weights other than LoRA's"),
        (WEIGHTS, {DECODER + "layers.0.experts.lora_B.weight": ramp(2, 2)}, "LoRA on experts"),
    ],
)
def test_damaged_and_foreign_files(folder, base, file, changes, words):
    if file == WEIGHTS:
        tensors = load_file(folder / file) | changes
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / file)
    else:
        edit(folder / file, **changes)
    with refused(words):
        read_adapter(folder, base)


def test_any_value_of_any_setting_is_read_or_refused(folder, base):
    values = [None, True, -1, 0.5, 10**400, "", "x", [], [None], [[1]], {}, {"embed_tokens": 1}, {"315": []}]
    for file, more in ((CONFIG, ["use_rslora", "init_lora_weights"]), (TERMS, [])):
        original = (folder / file).read_bytes()
        for key in [*json.loads(original), *more]:
            for value in values:
                edit(folder / file, **{key: value})
                try:
                    assert read_adapter(folder, base).matrices.keys() == VERSION_1.matrices.keys()
                except CheckpointError as error:
                    assert_one_sentence(error)
                (folder / file).write_bytes(original)


def test_paths_that_hold_no_usable_adapter(folder, base):
    with refused("holds no adapter"):
        read_adapter(base.path, base)
    with refused("is a file, but an adapter is a folder"):
        read_adapter(base.path / "config.json", base)
    with refused("No such file"):
        read_adapter(folder / "absent", base)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with refused("pickled"):
        read_adapter(folder, base)


def test_rows_for_tokens_that_only_the_adapters_tokenizer_has(folder, base):
    (folder / TERMS).unlink()
    shutil.copy(base.path / "tokenizer.json", folder)
    assert list(read_adapter(folder, base).rows) == [314, 315]
    (folder / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes().replace(b"<unused3>", b"<tool>"))
    with refused("its own tokenizer adds.*<tool>"):
        read_adapter(folder, base)


def test_the_library_reads_written_safetensors(tmp_path):
    tensors = {"odd": torch.arange(3).bfloat16(), "一": torch.tensor(2.5), "ids": torch.arange(6).view(2, 3)}

    def entry(name, kind):
        data = tensors[name].flatten().view(torch.uint8).numpy().tobytes()
        return name, kind, tensors[name].shape, lambda: [data[:3], data[3:]]

    path = tmp_path / "model.safetensors"
    write_safetensors(path, list(map(entry, tensors, ("BF16", "F32", "I64"))), {"format": "pt"})
    with pytest.raises(ValueError, match="odd"):
        write_safetensors(path, [entry("odd", "F32")], {})
    assert names_in(tmp_path) == [path.name]
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}
        torch.testing.assert_close({name: file.get_tensor(name) for name in file.offset_keys()}, tensors)


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path, umask):
    path = tmp_path / "parent" / "folder"
    for name in ("first", "second"):
        with atomic_folder(path) as temporary:
            (temporary / name).touch()
            assert not (path / name).exists()
    with pytest.raises(KeyboardInterrupt), atomic_folder(path) as temporary:
        (temporary / "third").touch()
        raise KeyboardInterrupt
    with pytest.raises(NotADirectoryError), atomic_folder(path / "second"):
        pass
    assert (names_in(path.parent), names_in(path)) == (["folder"], ["second"])
    assert path.stat().st_mode & 0o777 == 0o750

"""Building, checking, storing and loading."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gemlet.backends.devices import open_backend
from gemlet.backends.native import NativeBackend, _core
from gemlet.cli import main
from gemlet.errors import GemletError, NumericalError
from gemlet.formats import open_checkpoint
from gemlet.shortlist import check, store
from gemlet.shortlist.build import ensure_shortlist
from tests.tiny import VOCAB, build


def load(path):
    checkpoint = open_checkpoint(path)
    return NativeBackend(checkpoint.spec, checkpoint.tensors, 2, sketch=store.find_sketch(checkpoint)).shortlist


def stored_files():
    return sorted(store.folder().iterdir())


@pytest.fixture
def copied(capped, gemlet_home) -> Path:
    """The file of `capped`'s shortlist, in this test's home."""
    shutil.copytree(capped.home, gemlet_home, dirs_exist_ok=True)
    [file] = stored_files()
    return file


def test_builds_once_with_progress(capped):
    assert load(capped.path) is None and not store.folder().exists()
    calls = []
    first = ensure_shortlist(capped.path, threads=1, on_progress=lambda *call: calls.append(call))
    assert first.kept and first.built and "passed" in first.message
    assert first.accuracy.same_top == first.accuracy.positions > 500
    assert calls == sorted(calls) and calls[0][0] == 0 and calls[-1][0] == calls[-1][1]
    assert load(capped.path) is not None

    calls.clear()
    again = ensure_shortlist(capped.path, on_progress=lambda *call: calls.append(call))
    assert (again.kept, again.built, again.accuracy, calls) == (True, False, first.accuracy, [])


def test_a_rejection_is_remembered_until_forced(capped, monkeypatch):
    monkeypatch.setattr("gemlet.backends.native.shortlist.list_sizes", lambda top_k: (top_k, top_k))
    first = ensure_shortlist(capped.path)
    assert first.built and not first.kept and first.accuracy.lost > 0.01 and "not used" in first.message
    assert [file.stat().st_size for file in stored_files()] == [store.HEADER_BYTES]
    assert load(capped.path) is None
    again = ensure_shortlist(capped.path)
    assert not again.built and not again.kept

    forced = ensure_shortlist(capped.path, force=True)
    assert forced.built and forced.kept and "failed its check but was kept" in forced.message
    assert load(capped.path) is not None


def test_pull_builds_one_unless_told_not_to(capped, capsys):
    assert main(["pull", str(capped.path), "--shortlist", "skip"]) == 0
    assert load(capped.path) is None
    capsys.readouterr()
    assert main(["pull", str(capped.path)]) == 0
    out, err = capsys.readouterr()
    assert out == f"{capped.path}\n" and "passed its check" in err
    assert load(capped.path) is not None


def test_pull_can_force_one(tiny):
    path = tiny.folder("gemma1")
    assert main(["pull", str(path)]) == 0 and load(path) is None
    assert main(["pull", str(path), "--shortlist", "force"]) == 0 and load(path) is not None


def test_pull_builds_none_for_a_model_beyond_memory(capped, capsys, monkeypatch):
    monkeypatch.setenv("GEMLET_MEMORY", "1MB")
    assert main(["pull", str(capped.path)]) == 0
    assert "No shortlisted head was built" in capsys.readouterr().err and not store.folder().exists()


def test_the_check_counts_what_is_missed():
    logits = np.log(np.array([[8, 4] + [1] * 62 + [0.5] * 36] * 2, np.float32))
    lists = [np.arange(1, 80), np.delete(np.arange(80), [1, 2])]
    shortlist = SimpleNamespace(candidates=lambda hidden, wants: [(ids, logits[0, ids]) for ids in lists])
    accuracy = check.measure(shortlist, SimpleNamespace(logits=lambda hidden: logits), np.zeros((2, 4)))
    assert accuracy == (2, 1, pytest.approx((8 / 74 + 5 / 74) / 2))
    verdicts = [check.passes(store.Accuracy(*x)) for x in [(10_000, 9999, 9e-5), (10_000, 9997, 0), (9, 9, 2e-4)]]
    assert verdicts == [True, False, False]


def test_a_small_vocabulary_is_declined(tiny):
    outcome = ensure_shortlist(tiny.folder("gemma1"))
    assert not outcome.kept and outcome.accuracy is None and "vocabulary" in outcome.message
    assert not store.folder().exists()


def test_no_damaged_file_is_loaded(capped, copied):
    sound = copied.read_bytes()
    assert load(capped.path) is not None
    # In the magic, the version, the JSON, the mean, a tile and the last record.
    places = [0, 8, 30, store.HEADER_BYTES, len(sound) // 2, len(sound) - 1]
    flipped = [sound[:at] + bytes([sound[at] ^ 0x80]) + sound[at + 1 :] for at in places]
    for damaged in [b"", sound[:10], sound[: store.HEADER_BYTES], sound[:-100], *flipped]:
        copied.write_bytes(damaged)
        assert load(capped.path) is None
        assert store.read_sound_header(copied, len(sound) - store.HEADER_BYTES) is None


def test_a_damaged_file_is_built_again(capped, copied):
    os.truncate(copied, copied.stat().st_size - 8)  # only padding is lost
    assert ensure_shortlist(capped.path).built
    assert load(capped.path) is not None


def test_only_the_native_back_end_gets_one(capped, copied):
    spec, tensors, sketch = capped.checkpoint.spec, capped.checkpoint.tensors, store.find_sketch(capped.checkpoint)
    assert sketch and not open_backend(spec, tensors, device="torch-cpu", threads=1, sketch=sketch).shortlisted


def test_a_replaced_model_gets_a_new_one_in_place_of_the_old(tiny, copied):
    path = tiny.save(build("gemma1"), "shortlist-replaced")
    ensure_shortlist(path, force=True)
    before = stored_files()
    tiny.save(build("gemma1", intermediate_size=64), "shortlist-replaced")
    assert load(path) is None
    assert ensure_shortlist(path, force=True).built
    assert len(stored_files()) == 2 and set(stored_files()) & set(before) == {copied}


def test_an_interrupted_build_leaves_nothing(capped):
    def interrupt(done, total):
        if done > 0.7 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ensure_shortlist(capped.path, on_progress=interrupt)
    assert stored_files() == []


def test_a_home_that_cannot_be_written_is_reported(capped, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMLET_HOME", str(tmp_path / "file"))
    assert load(capped.path) is None
    with pytest.raises(GemletError, match="cannot be stored"):
        ensure_shortlist(capped.path)


@pytest.mark.parametrize("value", [float("nan"), 0.0])
def test_a_useless_head_is_reported(tiny, value):
    model = build("gemma2", tie_word_embeddings=False)
    model.lm_head.weight.fill_(value)
    with pytest.raises(NumericalError, match="damaged"):
        ensure_shortlist(tiny.save(model, f"shortlist-{value}"), force=True)


def test_importing_it_builds_nothing_heavy():
    code = "import sys, gemlet.shortlist.store; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "gemlet.shortlist.store" in modules
    assert not modules & {"gemlet.shortlist.build", "numpy.random", "gemlet.backends.native._core"}


def fixed_model(tiny):
    """Its head comes from arithmetic alone. `v1.shortlist` was built for it with `force`."""
    import torch

    weights = np.arange(VOCAB * 64).reshape(VOCAB, 64) ** 2 * 7919 % 10_007 / 10_007 - 0.5
    model = build("gemma1", hidden_size=64)
    model.model.embed_tokens.weight.copy_(torch.from_numpy(weights))
    return tiny.save(model, "shortlist-fixed"), weights


def test_a_file_of_version_1_is_read(tiny):
    path, weights = fixed_model(tiny)
    checkpoint, fixture = open_checkpoint(path), Path(__file__).with_name("v1.shortlist")
    store.folder().mkdir()
    shutil.copy(fixture, store.path_for(checkpoint))
    assert not ensure_shortlist(path).built
    assert load(path) is not None

    packed = NativeBackend(checkpoint.spec, checkpoint.tensors, 1).weights
    head = _core.Shortlist(packed.matrix(checkpoint.spec.head), 0.0, 0.0, 0.0)
    with fixture.open("rb") as file:
        head.read(packed.executor, file.fileno(), store.HEADER_BYTES)
    hidden = (weights * 3).astype(np.float32)
    found = head.search(
        packed.executor, hidden, [(8, 2, np.empty(0, np.int32), None)] * VOCAB
    )  # rows 104 and 169 nearly tie
    assert [ids[logits.argmax()] for ids, logits in found] == (hidden @ weights.T).argmax(axis=1).tolist()

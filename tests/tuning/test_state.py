"""A run that was stopped goes on to the same bits."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file

from gemlet import storage
from gemlet.errors import GemletError
from gemlet.tuning import run
from gemlet.tuning.state import read_history, restore_state
from gemlet.tuning.trainer import Trainer
from tests.tuning.test_command import report

FIXTURE = Path(__file__).with_name("checkpoint-v1.safetensors")
OPTIONS = ("--batch-size", 4, "--holdout", 0.25, "--learning-rate", 1e-2, "--schedule", "cosine")
SMALL = (*OPTIONS, "--rank", "0,k=1,o=1")


@pytest.fixture
def stopped(train, monkeypatch):
    """A run of 9 steps that gets Ctrl-C, or `error`, in the `count`-th call of a method of the trainer."""

    def stop(name, options, method="compute_gradients", count=5, error=None):
        original, calls = getattr(Trainer, method), []

        def interrupted(*arguments):
            calls.append(result := original(*arguments))
            if len(calls) == count:
                raise error or KeyboardInterrupt
            return result

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, method, interrupted)
            return train(name, *options, refused=True) if error else train(name, *options, status=130)

    return stop


def outcome(folder):
    weights = next(folder.glob("*model.safetensors")).read_bytes()
    return weights, report(folder)["losses"], report(folder)["validation"]


@pytest.mark.parametrize("kind", ["lora", "full", "taught"])
def test_resumed_equals_uninterrupted(train, stopped, other_speller, kind):
    options = (*OPTIONS, *{"lora": [], "full": ["--full"], "taught": ["--teacher", other_speller]}[kind])
    folder = stopped("stopped", options)
    assert {path.name for path in folder.iterdir()} - {"teacher"} == {"checkpoint.safetensors", "loss.svg"}
    assert "--resume" in train("stopped", *options, refused=True)
    stopped("stopped", (*options, "--resume", "--checkpointing", "on"), count=3)
    assert outcome(train("stopped", *options, "--resume")) == outcome(train("whole", *options))


def test_sigterm_saves_a_checkpoint(train, monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(Trainer, "validate", lambda *_: signal.raise_signal(signal.SIGTERM) if next(calls) else 1.0)
    earlier = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert (train("out", *OPTIONS, status=130) / "checkpoint.safetensors").exists()
    finally:
        assert signal.signal(signal.SIGTERM, earlier) == signal.SIG_IGN


def test_an_update_that_was_cut_short_is_not_saved(train, stopped):
    stopped("stopped", (*OPTIONS, "--save-every", 3), "update")
    assert outcome(train("stopped", *OPTIONS, "--resume")) == outcome(train("whole", *OPTIONS))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (RuntimeError("MPS backend out of memory"), "--checkpointing on"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "--checkpointing on"),
        (GemletError("Another training process stopped."), "Another"),
    ],
)
def test_running_out_of_memory_or_losing_a_process_loses_no_step(train, stopped, monkeypatch, error, words):
    assert words in stopped("stopped", SMALL, count=9, error=error)
    wanted, update, rates = outcome(train("whole", *SMALL)), Trainer.update, []
    monkeypatch.setattr(Trainer, "update", lambda self, rate: rates.append(rate) or update(self, rate))
    assert outcome(train("stopped", *SMALL, "--resume", "--checkpointing", "on")) == wanted and len(rates) == 1


def test_what_a_killed_save_left_is_removed(train, stopped):
    folder = stopped("out", SMALL)
    leftover = storage._beside(folder / "checkpoint.safetensors")
    leftover.write_bytes(b"half")
    train("out", *SMALL, "--resume")
    assert not leftover.exists()


def test_a_result_that_cannot_be_written_is_not_lost(train, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(run, "write_adapter", full_disk)
        assert "No space" in train("stopped", *OPTIONS, refused=True)
    wanted = outcome(train("whole", *OPTIONS))
    monkeypatch.delattr(Trainer, "update")
    assert outcome(train("stopped", *OPTIONS, "--resume")) == wanted


def test_another_run_cannot_take_up_a_checkpoint(train, stopped, colours, other_speller):
    folder = stopped("out", OPTIONS)
    assert "The teacher is not" in train("out", *OPTIONS, "--resume", "--teacher", other_speller, refused=True)
    assert not (folder / "teacher").exists()
    assert "--epochs must be 3" in train("out", *OPTIONS, "--resume", "--epochs", 4, refused=True)
    assert "The model is not the same" in train("out", *OPTIONS, "--resume", "-m", other_speller, refused=True)
    colours.write_text(colours.read_text().replace("blue", "grey"))
    assert "The data is not the same" in train("out", *OPTIONS, "--resume", refused=True)


def test_a_damaged_checkpoint_is_refused(train, stopped):
    path = stopped("out", SMALL) / "checkpoint.safetensors"
    whole = path.read_bytes()
    damages = {
        "is damaged": [whole[:-1] + bytes([whole[-1] ^ 1]), whole.replace(b"losses", b"lasses")],
        "is truncated": [whole[:-9]],
        "a later gemlet": [whole.replace(b'"gemlet_training":"1"', b'"gemlet_training":"2"')],
    }
    for words, versions in damages.items():
        for data in versions:
            path.write_bytes(data)
            assert words in train("out", *SMALL, "--resume", refused=True)


def test_any_changed_byte_is_refused_or_changes_nothing(tmp_path):
    whole, path, random = FIXTURE.read_bytes(), tmp_path / "changed", np.random.default_rng(0)
    with safe_open(FIXTURE, "pt") as file:
        saved, wanted = json.loads(file.metadata()["run"]), load_file(FIXTURE)
    places, refused = random.integers(8 + int.from_bytes(whole[:8], "little"), size=600), 0
    for place in [*places, *random.integers(len(whole), size=50)]:
        path.write_bytes(whole[:place] + bytes([random.choice(list(b'0129"{}[],:.-ex\0\xff'))]) + whole[place + 1 :])
        tensors = {name: torch.zeros(values.shape) for name, values in wanted.items()}
        try:
            history = read_history(path, saved["identity"])
            restore_state(path, tensors)
        except GemletError:
            refused += 1
            continue
        assert history.losses == saved["history"]["losses"]
        assert all(np.array_equal(tensors[name], values) for name, values in wanted.items())
    assert refused > 500


def test_a_checkpoint_of_format_1_goes_on(train, tmp_path, monkeypatch):
    """It is `stopped("out", SMALL)`. Another CPU rounds differently, so the result is close rather than equal."""
    wanted = train("whole", *SMALL)
    (tmp_path / "old").mkdir()
    shutil.copy(FIXTURE, tmp_path / "old" / "checkpoint.safetensors")
    update, rates = Trainer.update, []
    monkeypatch.setattr(Trainer, "update", lambda self, rate: rates.append(rate) or update(self, rate))
    found = train("old", *SMALL, "--resume")
    assert len(rates) == 5 and report(found)["losses"] == pytest.approx(report(wanted)["losses"], rel=1e-4)
    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (found, wanted))
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, atol=1e-4)

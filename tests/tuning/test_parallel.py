"""Two processes equal one. They meet in a network namespace that has only loopback."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from gemlet.errors import GemletError
from gemlet.tuning.settings import Launch, this_launch
from gemlet.tuning.trainer import ProcessGroup
from tests.cluster.sealing import sealed
from tests.tuning.test_command import report

_START = (
    "import runpy, sys; from tests.cluster.sealing import raise_loopback; raise_loopback(); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
LAUNCHERS = {
    "torchrun": ["torch.distributed.run", "--nproc-per-node", 2],
    "accelerate": ["accelerate.commands.launch", "--multi_gpu", "--num_processes", 2],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_processes_equal_one(train, speller, other_speller, colours, tmp_path, launcher):
    # Nine examples in fours: in every third step, one process has nothing to do.
    options = ["--batch-size", 4, "--holdout", 0.25, "--learning-rate", 1e-3]
    options += ["--teacher", other_speller] * (launcher == "accelerate")
    arguments = ["-m", "gemlet", "train", colours, "-m", speller, "-o", tmp_path / "two", *options]
    done = subprocess.run(
        sealed("-c", _START, *LAUNCHERS[launcher], *arguments),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{tmp_path / 'two'}\n" and done.stderr.count("2 processes") == 1

    folders = tmp_path / "two", train("one", *options)
    for key in ("losses", "validation"):
        np.testing.assert_allclose(*(report(folder)[key] for folder in folders), rtol=1e-5)
    two, one = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    for name, values in one.items():
        assert np.linalg.norm(two[name] - values) < 1e-3 * np.linalg.norm(values)


def test_processes_must_agree_on_the_model_and_every_option(train, other_speller, monkeypatch):
    told = []
    monkeypatch.setattr(ProcessGroup, "agrees_on", lambda self, value: told.append(value))
    for options in ([], ["--checkpointing", "on"], ["--learning-rate", 0.1], ["-m", other_speller], ["--seed", 1]):
        assert "different models, data or options" in train("out", *options, refused=True)
    assert told[0] == told[1] and len(set(told)) == 4


def test_mpis_variables_count_and_incomplete_ones_are_refused(monkeypatch):
    for name, value in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items():
        monkeypatch.setenv("OMPI_COMM_WORLD_" + name, value)
    with pytest.raises(GemletError, match="torchrun or accelerate"):
        this_launch()
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "29500")
    assert this_launch() == Launch(3, 4, 1, 2)

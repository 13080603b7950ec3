"""Runs on_ray.py in a network namespace of its own, and checks what needs no cluster."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

from gemlet import GemletError
from gemlet.adapters import write_adapter
from gemlet.cli import main
from gemlet.cluster.connection import Share, _kill_all, _signals_held, threads_each
from gemlet.formats import open_checkpoint
from gemlet.model.adapter import Adapter, LowRank
from tests.cluster.sealing import sealed
from tests.tiny import build

ROOT = Path(__file__).parents[2]


def test_on_a_cluster_of_two_replicas(tiny, smollm, tmp_path):
    model = build("llama", vocab_size=49152, hidden_size=32, num_hidden_layers=1, max_position_embeddings=131072)
    folder = tiny.save(model, "replicated")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, folder)
    random = np.random.default_rng(0)
    change = LowRank(*(random.standard_normal(shape, np.float32) for shape in [(2, 32), (160, 2)]), 1.0)
    write_adapter(Adapter({"layers.0.up": change}), tmp_path / "tuned", open_checkpoint(folder), "base")
    given = {"TEST_MODEL": str(folder), "TEST_ADAPTER": str(tmp_path / "tuned")}
    options = "-v", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"
    command = sealed("-m", "pytest", *options, Path(__file__).with_name("on_ray.py"))
    assert subprocess.run(command, cwd=ROOT, env=os.environ | given).returncode == 0


def test_what_ray_starts_while_it_is_stopped_ends_too_and_nothing_else(tmp_path):
    words = ["known", f"--temp-dir={tmp_path}", f"--temp_dir={tmp_path}", f"--temp-dir={tmp_path}2", str(tmp_path)]
    waiting = [sys.executable, "-c", "print(flush=True); open(0).read()"]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children = [stack.enter_context(subprocess.Popen([*waiting, word], **pipes)) for word in words]
        assert all(child.stdout.readline() for child in children)
        _kill_all({psutil.Process(children[0].pid)}, str(tmp_path))
        assert [child.poll() for child in children] == [-signal.SIGKILL] * 3 + [None] * 2


@pytest.mark.parametrize("presses", [1, 2])
def test_only_a_second_ctrl_c_interrupts_rays_start(presses):
    passed, before = 0, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), _signals_held():
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
                passed += 1
        assert passed == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_clusters_free_cpus_are_divided_by_whole_nodes():
    assert [threads_each([16, 8, 0], replicas, None) for replicas in (1, 2, 3, 4, 24)] == [16, 8, 8, 5, 1]
    assert threads_each([16, 8], 2, 3) == 3
    with pytest.raises(GemletError, match="no room for --replicas 2 with --threads 4"):
        threads_each([5, 3], 2, 4)


def test_a_node_that_lacks_the_model_is_named(tmp_path):
    with pytest.raises(GemletError, match=rf"The node \S+ has no {tmp_path}/a.gguf; put it"):
        Share(1, 0, None, [str(tmp_path), f"{tmp_path}/a.gguf"]).load(int)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--ray-address", "auto"], "needs --replicas"),
        (["--no-prefix-routing"], "needs --replicas"),
        (["--replicas", "2"], 'pip install "gemlet[ray]"'),
    ],
)
def test_mistakes_and_a_missing_ray(capsys, monkeypatch, options, complaint):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["serve", "--port", "0", "-m", "./absent", *options]) == 1
    assert complaint in capsys.readouterr().err


def test_ray_is_not_imported_unless_it_is_asked_for():
    code = "import sys, gemlet.cli.serve, gemlet.cli.extract, gemlet.documents.qa.batch, gemlet.cluster.connection"
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit('ray' in sys.modules)"]).returncode == 0

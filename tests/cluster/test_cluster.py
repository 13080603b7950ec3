"""Runs on_ray.py in a network namespace of its own, and checks what needs no cluster."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gemlet import GemletError
from gemlet.checkpoint import open_checkpoint
from gemlet.checkpoint.adapter import write_adapter
from gemlet.cli import main
from gemlet.cluster import Share, threads_each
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
    code = "import sys, gemlet.cli.serve, gemlet.cli.extract, gemlet.documents.answering.batch, gemlet.cluster"
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit('ray' in sys.modules)"]).returncode == 0

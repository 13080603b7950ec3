import csv
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from gemlet.api.loader import LoadOptions
from gemlet.errors import GemletError
from gemlet.evaluation import worker
from gemlet.evaluation.perplexity import Perplexity
from gemlet.evaluation.subjects import choose_subjects
from gemlet.evaluation.worker import measure_apart
from gemlet.plots import heat_maps, line_chart
from tests.cli.scripted import GREETING
from tests.homes import stored

SVG = "{http://www.w3.org/2000/svg}"
QUICK = ("--threads", 1, "--device", "cpu")


def keys_of(value, path="") -> set[str]:
    if isinstance(value, dict):
        return {path}.union(*(keys_of(item, f"{path}.{key}") for key, item in value.items() if key != "files"))
    return {path}.union(*(keys_of(item, path) for item in value)) if isinstance(value, list) else {path}


def test_models_side_by_side_with_a_record_and_predictions(cli, talker, lettered, tmp_path, gemlet_home):
    data, saved, predictions = tmp_path / "rows.csv", tmp_path / "out.json", tmp_path / "replies.csv"
    data.write_text(f"ask,want\n{'Long ' * 200},{GREETING}\nStop!,=1+1\n", encoding="utf-8")
    files = ("-o", saved, "--predictions", predictions)
    columns = ("--prompt-column", "ask", "--response-column", "want")
    out, err = cli("eval", "task", data, "-m", talker, "-m", lettered, *columns, *files, *QUICK)
    header, first, second = out.splitlines()
    assert "Peak memory" in header and first.split()[:3] == [talker.name, "2", "50.0"] and "lettered" in second
    assert "Warning: lettered: 2 of 2 replies had not ended" in err
    assert not stored(gemlet_home)

    rows = list(csv.DictReader(predictions.read_text(encoding="utf-8-sig").splitlines(keepends=True)))
    assert [row["exact_match"] for row in rows] == ["true", "false", "false", "false"]
    assert (rows[0]["prediction"], rows[1]["references"]) == (GREETING, "'=1+1")

    record = json.loads(saved.read_text())
    fixture = json.loads(Path(__file__).with_name("results-v1.json").read_text())
    assert record["version"] == 1 and keys_of(fixture) <= keys_of(record)
    assert record["data"]["sha256"] == hashlib.sha256(data.read_bytes()).hexdigest()
    result = record["results"][0]
    listing = "".join(f"{hashlib.sha256(x.read_bytes()).hexdigest()}  {x.name}\n" for x in sorted(talker.iterdir()))
    assert result["model"]["sha256"] == hashlib.sha256(listing.encode()).hexdigest()
    assert result["template"] == json.loads((talker / "tokenizer_config.json").read_text())["chat_template"]
    assert (result["kv_type"], result["head"], result["adapter"]) == ("f32", "exact", None)


def test_needle_on_a_chat_model_and_a_model_that_fails(cli, talker, lettered, tmp_path):
    plot = tmp_path / "map.svg"
    grid = ("--lengths", "2100,2200", "--depths", "0,50,100", "--plot", plot)
    out, err = cli("eval", "needle", "-m", lettered, "-m", talker, *grid, *QUICK, status=1)
    assert "No result for lettered: Every length is over the context" in err and "1 of 2 models" in err
    assert out.splitlines()[1].split() == ["Depth", "2,100", "2,200"] and out.count("0/1") == 6
    assert len(ElementTree.parse(plot).findall(f"{SVG}rect")) == 1 + 6


def test_ctrl_c_shows_the_models_that_had_finished(cli, talker, lettered, tmp_path, monkeypatch):
    def first_only(subject, *others):
        if subject.path == talker:
            raise KeyboardInterrupt
        return worker.measure(subject, *others)

    monkeypatch.setattr(worker, "measure_apart", first_only)
    (text := tmp_path / "text.txt").write_text("abc " * 50)
    options = "eval", "perplexity", text, "--length", 32, *QUICK, "-m", lettered
    alone, _ = cli(*options)
    out, _ = cli(*options, "-m", talker, "-o", tmp_path / "out.json", status=130)
    assert out.splitlines()[1].split()[:3] == alone.splitlines()[1].split()[:3] and len(out.splitlines()) == 2
    assert not (tmp_path / "out.json").exists()


def test_a_model_has_its_own_peak_memory_and_a_killed_one_is_reported(lettered, monkeypatch):
    (subject,), running = choose_subjects([str(lettered)], [], []), LoadOptions(1, "cpu", exact_head=True)
    ballast = np.ones(300 << 20, np.uint8)
    result = measure_apart(subject, running, Perplexity("x" * 100, 32), lambda done, total: None)
    assert 20 << 20 < result.peak_memory_bytes < ballast.nbytes

    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    with pytest.raises(GemletError, match="killed, perhaps for lack of memory"):
        measure_apart(subject, running, Perplexity("x" * 100_000), lambda *_: os.kill(started[0].pid, signal.SIGKILL))


def test_evaluation_needs_no_torch(lettered, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "q.csv").write_text("question,answer\nWhy?,x\n")
    command = [sys.executable, "-m", "gemlet", "eval", "qa", "q.csv", "-m", lettered, "--device", "cpu", "--json"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["results"][0]["template"] is None


def test_mistakes_show_before_a_model_is_looked_for(cli, tmp_path):
    data = tmp_path / "q.csv"
    data.write_text("context,question,answer\nSo.,Why?,x\n")

    def error(*arguments, status=1):
        return cli.error("eval", *arguments, "-m", tmp_path / "no-model", status=status)

    assert "also an input" in error("qa", data, "-o", data)
    assert "same name" in error("qa", data, "-o", tmp_path / "a", "--predictions", tmp_path / "a")
    assert "have none" in error("qa", data, "--without-image")
    assert "cannot use --shortlist" in error("qa", data, "--window", 4, "--shortlist")
    assert "Cannot read" in error("perplexity", tmp_path / "gone")
    assert "0 to 100" in error("needle", "--depths", "5,101", status=2)
    assert "whole numbers" in error("needle", "--lengths", "4k", status=2)
    assert "map.svg" in error("needle", "--plot", tmp_path / "map.png")
    assert "perplexity, needle" in cli.error("eval", status=2)
    data.write_text("question,answer\nWhy?,x\nHow?,\n")
    assert "line 3" in error("qa", data) and "line 3" in error("task", data)


def test_plots_place_their_values_and_keep_labels_as_text():
    label = "<script>&\x00"
    chart = ElementTree.fromstring(line_chart({label: [(0, 1), (1, float("nan")), (10, 3), (20, 2)]}, label, "x", "y"))
    (x0, y0), (x1, y1), (x2, y2) = (
        map(float, p.split(",")) for p in chart.find(f"{SVG}polyline").get("points").split()
    )
    assert x1 - x0 == pytest.approx(x2 - x1, abs=0.2) and y1 < y2 < y0 and y2 == pytest.approx((y0 + y1) / 2, abs=0.2)
    grid = ElementTree.fromstring(heat_maps({label: [[1, 0.5, None]]}, ["a", "b", "c"], ["d"], "t", "x", "y"))
    assert {"<script>&\ufffd", "100%", "50%", "-"} <= {text.text for text in grid.iter(f"{SVG}text")}
    assert len({cell.get("fill") for cell in grid.iter(f"{SVG}rect")}) == 4

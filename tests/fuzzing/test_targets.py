"""Every fuzzer for a few seconds, after the cases that it once found. Each has a process, under its memory cap."""

import copy
import gc
import json
import subprocess
import sys
import weakref

import numpy as np
import pytest

import gemlet
from fuzz.cases import Case
from fuzz.running import TARGETS, write_seeds
from tests.api.adapters.making import random_adapter

CASES = {"gguf": 300, "safetensors": 150, "prefixes": 50, "shortlist": 50, "adapter": 100}  # the others are quicker
DROP = object()
FIELD = ("record", "fields", "penalty")

# Target -> changes to its first seed: the keys that lead to a value, and what takes its place.
FOUND = {
    "replies": [("options", "tools", 0, "function", "parameters", "properties", "a", "type", "strin\x1b")],
    "prefixes": [
        ("header", "pages", 0, 0, "../x"),
        ("header", "pages", 0, 0, []),
        ("header", "pages", None),
        ("header", "page_bytes", []),
        ("header", "tokens", 1 << 40),
        ("header", "local_first", "x"),
        ("header", "model", 1),
    ],
    "shortlist": [("header", "accuracy", 1, "x"), ("header", "accuracy", 0, 10**400), ("header", "accuracy", 2, None)],
    "index": [
        ("text_bytes", 5),
        ("passages", {}),
        ("passages", 1, DROP),
        ("passages", 0, 0, [1]),
        ("passages", 0, 0, "\ud800"),
        ("passages", 0, 1, "x"),
        ("outline", 1),
        ("notes", 0, 0, {}),
        ("lengths", [0]),
        ("lengths", [0, 0]),
    ],
    "journal": [
        ("record", "fields", DROP),
        ("record", "warnings", 1),
        ("record", "coverage", "method", DROP),
        (*FIELD, "cut", 1 << 40),
    ],
    "teacher": [("records", 0, 0, 0, 1 << 24), ("records", 0, 1, 0, float("nan")), ("records", 1, DROP)],
    "training": [("run", "identity", "recipe", "rank", "\x1b,k=1"), ("run", "history", "validation", 0, 0, 10**400)],
}


def changed(seed: Case, *change) -> Case:
    *keys, last, new = change
    parent = value = copy.deepcopy(seed.value)
    for key in keys:
        parent = parent[key]
    parent[last] = new
    if new is DROP:
        del parent[last]
    return Case(value)


@pytest.mark.parametrize("name", TARGETS)
def test_damage_gives_a_result_or_one_sentence(name, tiny, tmp_path, pytestconfig):
    write_seeds(name, tiny, tmp_path)
    seed = Case.decode((tmp_path / "seeds" / "0.json").read_bytes())
    found = [tmp_path / f"found-{number}.json" for number in range(len(FOUND.get(name, ())))]
    for path, change in zip(found, FOUND.get(name, ()), strict=True):
        path.write_bytes(changed(seed, *change).encode())
    count = CASES.get(name, 300)
    command = [sys.executable, "-X", "faulthandler", "-m", "fuzz", name, tmp_path, "--cases", str(count), *found]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    counts = json.loads(done.stdout)
    # Damage that never got past the first check would prove little.
    assert counts["ran"] > count / 10 and counts.get("unwritable", 0) < count / 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_adapter_row_that_overflows_gives_one_error(tiny, tmp_path):
    base = tiny.folder("gemma2")
    adapter = random_adapter(base, tmp_path / "adapter", 0, rows={7: np.full(96, 3e38, np.float32)})
    with pytest.raises(gemlet.NumericalError):
        gemlet.load(base, device="cpu", adapter=adapter).generate([7], max_tokens=1)


def test_a_model_whose_reply_failed_is_freed(tiny, tmp_path):
    base = tiny.folder("gemma2")
    adapter = random_adapter(base, tmp_path / "adapter", 0, rows={7: np.full(96, 3e38, np.float32)})
    model = gemlet.load(base, device="cpu", adapter=adapter)
    engine = weakref.ref(model.engine)
    with pytest.raises(gemlet.NumericalError):
        model.generate([7], max_tokens=1)
    del model
    gc.collect()
    assert engine() is None

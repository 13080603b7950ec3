"""`gemlet pull` and `gemlet models`."""

import json
from pathlib import Path

import pytest

from gemlet import hub

REPO = hub.ALIASES[hub.DEFAULT_MODEL]


@pytest.fixture
def files(server, tiny) -> dict[str, bytes]:
    server.repositories[REPO] = {"g-Q4_0.gguf": tiny.gguf("gemma3").read_bytes(), "mmproj-g.gguf": b"projector"}
    return server.repositories[REPO]


def test_pull_fetches_the_default_with_its_projector_and_prints_only_the_path(server, files, run):
    out, err = run("pull")
    assert Path(out.strip()).read_bytes() == files["g-Q4_0.gguf"]
    assert server.fetched() == list(files) and "Downloading" in err
    assert run("pull", "gemma-4-e2b").out == out and server.fetched() == list(files)


def test_pull_can_leave_the_projector(server, files, run):
    report = json.loads(run("pull", REPO, "--no-projector", "--json").out)
    assert report == {"model": REPO, "path": str(hub.on_disk(REPO)), "projector": None}
    assert server.fetched() == ["g-Q4_0.gguf"]


def test_pull_updates_a_model_and_keeps_it_when_the_hub_is_down(server, files, run, tiny):
    out = run("pull").out
    files["g-Q4_0.gguf"] = tiny.gguf("llama").read_bytes()
    assert run("pull").out == out and Path(out.strip()).read_bytes() == files["g-Q4_0.gguf"]
    server.answer = (503, b"")
    kept = run("pull")
    assert kept.out == out and "Keeping the copy on disk" in kept.err


def test_pull_never_replaces_a_model_that_is_refused(server, run):
    server.answer = (403, b"")
    out, err = run("pull", status=1)
    assert out == "" and len(err.splitlines()) == 1 and REPO in err
    assert len(server.requests) == 1


def test_pull_says_when_what_came_is_no_model(server, files, run):
    files["g-Q4_0.gguf"] = b"something else"
    assert "is not a GGUF file" in run("pull", status=1).err
    assert server.fetched() == ["g-Q4_0.gguf"]


def test_models_lists_aliases_and_downloads_without_the_network(server, files, run):
    before = json.loads(run("models", "--json").out)
    assert before["stored"] == []
    assert before["aliases"] == [{"name": a, "repository": r, "path": None} for a, r in hub.ALIASES.items()]
    pulled = json.loads(run("pull", "--json").out)
    server.requests.clear()
    after = json.loads(run("models", "--json").out)
    size = sum(map(len, files.values()))
    assert after["stored"] == [
        {"name": f"{REPO}:Q4_0", "path": pulled["path"], "bytes": size, "projector": pulled["projector"]}
    ]
    assert [alias["name"] for alias in after["aliases"] if alias["path"]] == [after["default"]]
    table = run("models").out
    assert all(text in table for text in (*hub.ALIASES, f"{size / 1e6:.1f} MB"))
    assert server.requests == []

"""`gemlet rm` deletes what gemlet downloaded, and only that."""

import json
import os
from pathlib import Path

import huggingface_hub
import pytest
from filelock import FileLock

from gemlet import hub
from gemlet.formats import open_checkpoint
from gemlet.shortlist.store import path_for
from gemlet.storage import write_atomically
from tests.hub.ollama_folder import add
from tests.hub.test_hub import REPO, made_up
from tests.hub.test_store import files, hf_download, shards, state  # noqa: F401 (fixtures)

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("server", "ollama")


@pytest.fixture(params=["home", "shared cache"])
def roots(request, gemlet_home) -> list[Path]:
    """Where downloads can go."""
    return [gemlet_home] if request.param == "home" else [gemlet_home, request.getfixturevalue("shared_cache")]


def left(roots: list[Path]) -> list[str]:
    found = (path for root in roots for path in root.rglob("*") if not path.is_dir())
    return sorted(path.name for path in found if not path.name.endswith((".lock", ".gemlet.json", ".TAG")))


def test_a_projector_goes_with_the_last_model_and_the_users_file_stays(files, roots):
    path, other = hub.resolve(REPO), hub.resolve(f"{REPO}:Q8_0")
    projector = hub.projector_for(path)
    path.with_name("notes.txt").write_text("mine")
    assert hub.remove(REPO) == len(files[path.name])
    assert [model.path for model in hub.local_models()] == [other] and projector.exists()
    assert hub.remove(f"{REPO}:q8_0") == len(files[other.name]) + len(files[projector.name])
    assert left(roots) == ["notes.txt"] and hub.local_models() == []
    assert hub.resolve(REPO).read_bytes() == files[path.name]


def test_earlier_revisions_go_too(server, shards, roots):
    hub.resolve(REPO)
    shards["tokenizer.json"] = b"newer"
    hub.resolve(REPO, refresh=True)
    hub.remove(REPO)
    assert left(roots) == []


def test_the_assistant_and_the_shortlist_go_with_their_model(server, tiny, roots, run):
    assistant = hub.assistant_of("gemma-4-e2b")
    server.repositories[hub.ALIASES["gemma-4-e2b"]] = {"g-Q4_0.gguf": tiny.gguf("gemma3").read_bytes()}
    server.repositories[assistant.removeprefix("hf.co/")] = made_up("config.json", "model.safetensors")
    path = hub.resolve("gemma-4-e2b")
    assert hub.resolve(hub.assistant_of(path), role="draft")
    write_atomically(path_for(open_checkpoint(path)), b"sketch")
    assert "Deleted" in run("rm", "gemma4:e2b", "gemma-4-e2b").err
    assert left(roots) == []


def test_other_programs_files_stay_and_the_cache_stays_sound(files, shared_cache, hf_download, run):
    theirs = hf_download("m-Q8_0.gguf")
    hub.resolve(f"{REPO}:Q8_0", refresh=True)  # which only links to it
    hub.resolve(f"{REPO}:Q4_K_M")
    assert "`hf cache rm" in run("rm", f"{REPO}:Q4_K_M", f"{REPO}:Q8_0", status=1).err
    assert len(hub.local_models()) == 2
    run("rm", f"{REPO}:Q4_K_M")
    scan = huggingface_hub.scan_cache_dir(shared_cache)
    assert scan.warnings == [] and scan.size_on_disk == len(theirs.read_bytes())


def test_a_file_that_another_program_fetched_again_is_no_longer_gemlets(files, shared_cache, hf_download, run):
    path = hub.resolve(REPO)
    path.resolve().unlink()
    os.utime(hf_download(path.name), (1, 1))  # however coarse the file system's clock is
    assert "no record of downloading" in run("rm", REPO, status=1).err and path.exists()


def test_a_manifest_that_names_blobs_is_read(files, shared_cache, gemlet_home):
    """The stored form of version 1."""
    blob = shared_cache / f"models--{REPO.replace('/', '--')}" / "blobs" / "abc"
    write_atomically(blob, b"12345")
    os.utime(blob, ns=(10**18, 10**18))
    record = {
        "version": 1,
        "repository": REPO,
        "files": {"m.gguf": {"tag": "abc", "size": 5}},
        "models": [{"gguf": "m.gguf", "files": ["m.gguf"], "projector": "", "default": True}],
        "blobs": [{"name": "m.gguf", "tag": "abc", "modified_ns": 10**18}],
    }
    folder = gemlet_home / "models" / REPO.lower()
    write_atomically(folder / ".gemlet.json", json.dumps(record).encode())
    (folder / "m.gguf").symlink_to(blob)
    assert hub.remove(REPO) == 5 and not blob.exists()


def test_ollamas_models_and_the_users_files_are_refused(ollama, tiny, run):
    blob = add(ollama, "gemma3:1b", tiny.gguf("gemma3"))
    before = state(ollama)
    for name in ("gemma3:1b", "gemma-3-1b"):
        assert "`ollama rm gemma3:1b`" in run("rm", name, status=1).err
    assert "is a path" in run("rm", str(blob), status=1).err
    assert "No download is called" in run("rm", "gemma-3-4b", status=1).err
    assert state(ollama) == before


def test_a_download_in_progress_is_left_alone(files, run):
    path = hub.resolve(REPO)
    with FileLock(path.with_name(".lock")):
        assert "being downloaded" in run("rm", REPO, status=1).err
    assert path.exists()

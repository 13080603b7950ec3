"""huggingface_hub's shared cache, with that library as the other program that uses it, and the folders of 0.1.0."""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

from gemlet import hub
from gemlet.cli import main
from gemlet.formats import open_checkpoint
from gemlet.formats.fingerprint import fingerprint
from gemlet.hub import store
from tests.formats.helpers import refused, rewrite
from tests.hub.test_hub import REPO, SIZE, made_up, visible


@pytest.fixture
def hf_download(server):
    """Fetches files of REPO as transformers and `hf download` do, and returns the path of the first."""

    def download(*names: str, **options) -> Path:
        options |= {"cache_dir": os.environ["HF_HUB_CACHE"], "endpoint": server.url}
        paths = [huggingface_hub.hf_hub_download(REPO, name, **options) for name in names]
        server.requests.clear()
        return Path(paths[0])

    return download


@pytest.fixture
def files(server, tiny) -> dict[str, bytes]:
    models = {"m-Q4_K_M.gguf": tiny.gguf("gemma3").read_bytes(), "m-Q8_0.gguf": tiny.gguf("llama").read_bytes()}
    server.repositories[REPO] = models | made_up("mmproj-m-F16.gguf")
    return server.repositories[REPO]


@pytest.fixture
def shards(server, tiny) -> dict[str, bytes]:
    folder = tiny.save(tiny.reference("llama"), "llama-cached-shards", max_shard_size="300KB")
    server.repositories[REPO] = visible(folder) | made_up("tokenizer.json", "tokenizer_config.json")
    return server.repositories[REPO]


def state(folder: Path | str) -> dict[Path, int]:
    return {path: path.lstat().st_ctime_ns for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME"])
def test_the_cache_is_where_the_library_has_it(monkeypatch, tmp_path, variable):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    script = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(store.shared_cache())


def test_a_download_is_found_by_the_library_and_removed_by_it(server, files, shared_cache, hf_download):
    path = hub.resolve(REPO)
    assert hf_download(path.name, local_files_only=True).samefile(path)
    assert [model.path for model in hub.stored_models()] == [path]
    scan = huggingface_hub.scan_cache_dir(shared_cache)
    ((revision,),) = [repository.revisions for repository in scan.repos]
    assert scan.warnings == [] and revision.refs == {"main"}
    scan.delete_revisions(revision.commit_hash).execute()
    assert hub.stored_models() == []
    assert hub.resolve(REPO).read_bytes() == files[path.name]


def test_with_a_home_the_cache_is_not_made_and_files_are_not_links(server, files):
    assert not hub.resolve(REPO).is_symlink() and not store.shared_cache().exists()


def test_a_cut_download_into_the_cache_goes_on_later(server, files, shared_cache):
    server.budget = 20_000
    with refused("broke off at 20.0 kB"):
        hub.resolve(REPO)
    assert hub.stored_models() == [] and huggingface_hub.scan_cache_dir(shared_cache).warnings == []
    server.budget = None
    assert hub.resolve(REPO).read_bytes() == files["m-Q4_K_M.gguf"]
    assert server.sent == len(files["m-Q4_K_M.gguf"]) and not list(shared_cache.rglob("*.incomplete"))


def test_a_damaged_blob_is_fetched_again(server, files, shared_cache):
    hub.resolve(REPO).write_bytes(b"short")
    assert hub.resolve(REPO).read_bytes() == files["m-Q4_K_M.gguf"]


def test_downloads_into_the_cache_at_the_same_time_fetch_each_file_once(server, shared_cache):
    server.repositories[REPO] = made_up("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: hub.resolve(name, progress=False), [REPO, f"{REPO}:Q8_0"] * 2))
    assert server.sent == 2 * SIZE and len(hub.stored_models()) == 2


def test_a_quant_that_gemlet_fetched_does_not_become_the_default(server, files, shared_cache):
    hub.resolve(f"{REPO}:Q8_0")
    assert hub.resolve(REPO).name == "m-Q4_K_M.gguf"


def test_an_update_keeps_the_path_and_deletes_nothing_from_the_cache(server, shards, shared_cache, hf_download):
    hf_download(*shards)
    folder, before = hub.resolve(REPO, refresh=True), state(shared_cache)
    shards[changed := max(name for name in shards if name.endswith(".safetensors"))] = bytes(SIZE)
    assert hub.resolve(REPO, refresh=True) == folder and visible(folder) == shards
    assert server.fetched() == [changed] and before.keys() <= state(shared_cache).keys()
    assert visible(hf_download("config.json", local_files_only=True).parent) == shards


@pytest.mark.parametrize("has_home", [False, True])
class TestWhatAnotherProgramFetched:
    @pytest.fixture(autouse=True)
    def _home(self, request, has_home):
        if not has_home:
            request.getfixturevalue("shared_cache")

    def test_one_quant_needs_no_request(self, server, files, hf_download):
        path = hf_download("m-Q8_0.gguf")
        assert hub.resolve(REPO.upper()) == hub.resolve(f"{REPO}:q8_0") == path
        assert [(m.name, m.path, m.size) for m in hub.stored_models()] == [(f"{REPO}:Q8_0", path, path.stat().st_size)]
        assert server.requests == []

    def test_pull_fetches_and_changes_nothing(self, server, files, hf_download, capsys):
        path = hf_download("m-Q4_K_M.gguf", "mmproj-m-F16.gguf")
        before = state(store.shared_cache())
        assert main(["pull", REPO, "--shortlist", "skip"]) == 0
        pulled = Path(capsys.readouterr().out.strip())
        assert fingerprint(open_checkpoint(pulled)) == fingerprint(open_checkpoint(path))
        assert server.fetched() == [] and state(store.shared_cache()) == before
        assert len(hub.stored_models()) == 1

    def test_the_projector_comes_when_it_is_needed(self, server, files, hf_download, monkeypatch):
        path = hf_download("m-Q4_K_M.gguf")
        files["README.md"] = b"A later commit."
        projector = hub.projector_for(path)
        assert projector.read_bytes() == files[projector.name] and server.fetched() == [projector.name]
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert hub.resolve(REPO) == path and hub.projector_for(path) == projector

    def test_only_what_is_missing_is_fetched(self, server, shards, hf_download):
        late = max(name for name in shards if name.endswith(".safetensors"))
        hf_download(*shards.keys() - {late})
        assert hub.on_disk(REPO) is None
        assert visible(hub.resolve(REPO)) == shards and server.fetched() == [late]


def test_weights_without_their_tokenizer_are_not_yet_a_model(server, shards, hf_download, tiny):
    hf_download(*shards.keys() - {"tokenizer.json"})
    assert hub.on_disk(REPO) is None
    hf_download("tokenizer.json")
    assert open_checkpoint(hub.resolve(REPO)).spec == open_checkpoint(tiny.folder("llama")).spec
    assert server.requests == []


def test_a_split_model_is_read_through_its_links_once_it_is_whole(server, tiny, tmp_path, hf_download):
    rewrite(tiny.gguf("gemma3"), tmp_path / "m-F32.gguf", split_max_tensors=40)
    parts = server.repositories[REPO] = {f"F32/{p.name}": p.read_bytes() for p in sorted(tmp_path.glob("*.gguf"))}
    hf_download(*list(parts)[:-1])
    assert hub.on_disk(REPO) is None
    hf_download(*parts)
    assert open_checkpoint(hub.resolve(REPO)).spec == open_checkpoint(tiny.gguf("gemma3")).spec


def test_convert_reads_through_links(server, files, hf_download, tmp_path):
    path = hf_download("m-Q8_0.gguf")
    before = state(store.shared_cache())
    assert main(["convert", REPO, str(tmp_path / "out.gguf"), "--type", "f32"]) == 0
    assert open_checkpoint(tmp_path / "out.gguf").spec == open_checkpoint(path).spec
    assert state(store.shared_cache()) == before


def test_other_branches_and_models_that_cannot_run_are_not_listed(server, files, hf_download):
    files["m-Q8_0.gguf"] = b"something else"
    refs = hf_download("m-Q4_K_M.gguf", "m-Q8_0.gguf").parents[2] / "refs"
    assert [model.name for model in hub.stored_models()] == [f"{REPO}:Q4_K_M"]
    (refs / "main").rename(refs / "experiment")
    assert hub.stored_models() == []


def test_a_cached_model_imports_no_network_library(server, files, hf_download):
    path = hf_download("m-Q4_K_M.gguf")
    script = f"""
import sys
from gemlet import hub
print(hub.resolve({REPO!r}), *{{"huggingface_hub", "httpx2", "rich", "filelock"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(path)


def test_a_download_of_0_1_0_is_used_where_it_lies(server, files, shared_cache, gemlet_home):
    (folder := gemlet_home / "models/some-one/model-gguf").mkdir(parents=True)
    model, projector = folder / "m-Q4_K_M.gguf", folder / "mmproj-m-F16.gguf"
    versions = {}
    for path in (model, projector):
        size = path.write_bytes(files[path.name])
        versions[path.name] = {"tag": hashlib.sha256(files[path.name]).hexdigest(), "size": size}
    choice = {"gguf": model.name, "files": [model.name], "projector": projector.name, "default": True}
    manifest = {"version": 1, "repository": REPO, "files": versions, "models": [choice]}
    (folder / ".gemlet.json").write_text(json.dumps(manifest))
    key = fingerprint(open_checkpoint(model))

    assert hub.resolve(REPO) == model and hub.projector_for(model) == projector
    assert [(m.name, m.projector) for m in hub.stored_models()] == [(f"{REPO}:Q4_K_M", projector)]
    assert server.requests == []

    assert main(["pull", REPO, "--shortlist", "skip"]) == 0
    assert server.fetched() == [] and fingerprint(open_checkpoint(model)) == key
    assert json.loads((folder / ".gemlet.json").read_text()) == manifest

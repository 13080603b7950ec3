"""Names, downloads and the store of models, against a hub on loopback."""

import json
import random
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gemlet
from gemlet import hub
from gemlet.errors import CheckpointError, HubError
from gemlet.formats import open_checkpoint
from tests import downloads
from tests.formats.helpers import refused, rewrite

REPO = "Some-One/model-GGUF"
SIZE = 50_000


def made_up(*names: str) -> dict[str, bytes]:
    return {name: random.Random(name).randbytes(SIZE) for name in names}


def visible(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.startswith(".")}


@pytest.fixture
def files(server) -> dict[str, bytes]:
    names = ("README.md", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-m-F16.gguf", "mtp-m-Q4_K_M.gguf")
    server.repositories[REPO] = made_up(*names)
    return server.repositories[REPO]


def test_only_the_model_is_fetched_and_it_goes_under_the_home(server, files, gemlet_home):
    path = hub.resolve(REPO)
    assert path.is_relative_to(gemlet_home)
    assert visible(path.parent) == {"m-Q4_K_M.gguf": files["m-Q4_K_M.gguf"]}
    assert server.fetched() == [path.name]


def test_an_alias_names_its_repository_and_takes_a_quant(server):
    server.repositories[hub.ALIASES[hub.DEFAULT_MODEL]] = made_up("g_q4_0-it.gguf", "g-it-mmproj.gguf", "g-Q8_0.gguf")
    assert hub.resolve("Gemma-4-E2B").name == "g_q4_0-it.gguf"
    assert hub.resolve("gemma-4-e2b:q8_0").name == "g-Q8_0.gguf"


def test_every_spelling_of_a_stored_model_needs_no_request(server, files):
    path = hub.resolve(REPO)
    server.requests.clear()
    for name in (REPO.upper(), f"{REPO}:q4_k_m", f"{REPO}:{path.name}", f"hf.co/{REPO}", str(path), path):
        assert hub.resolve(name) == path
    assert server.requests == []


def test_a_stored_model_imports_no_network_library(server, files):
    path = hub.resolve(REPO)
    script = f"""
import sys
from gemlet import hub
print(hub.resolve({REPO!r}), *[name for name in ("huggingface_hub", "httpx2", "rich") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(path)


def test_a_bare_name_means_the_same_file_whatever_else_is_stored(server, files):
    assert hub.resolve(f"{REPO}:Q8_0").name == "m-Q8_0.gguf"
    assert hub.resolve(REPO).name == "m-Q4_K_M.gguf"
    stored = hub.stored_models()
    assert [(m.name, m.size, m.default) for m in stored] == [
        (f"{REPO}:Q4_K_M", SIZE, True),
        (f"{REPO}:Q8_0", SIZE, False),
    ]
    assert [hub.on_disk(model.name) for model in stored] == [model.path for model in stored]


def test_offline_uses_the_disk_and_sends_nothing(server, files, monkeypatch):
    path = hub.resolve(REPO)
    server.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert hub.resolve(REPO, refresh=True) == path
    with refused("Q8_0 is not on disk.*HF_HUB_OFFLINE", HubError):
        hub.resolve(f"{REPO}:Q8_0")
    with refused("projector.*HF_HUB_OFFLINE", HubError):
        hub.projector_for(path)
    assert server.requests == []


def test_progress_goes_to_stderr_and_only_if_wanted(server, files, capsys):
    hub.resolve(REPO, progress=False)
    assert tuple(capsys.readouterr()) == ("", "")
    hub.resolve(f"{REPO}:Q8_0", progress=True)
    out, err = capsys.readouterr()
    assert out == "" and REPO in err and "50.0/50.0 kB" in err


def test_a_split_model_in_a_subfolder_is_fetched_whole(server, tiny, tmp_path):
    rewrite(tiny.gguf("gemma3"), tmp_path / "m-F32.gguf", split_max_tensors=40)
    parts = {f"F32/{part.name}": part.read_bytes() for part in sorted(tmp_path.glob("*.gguf"))}
    server.repositories[REPO] = parts | made_up("m-Q4_0.gguf")
    spec = open_checkpoint(tiny.gguf("gemma3")).spec
    assert hub.fetch_config(f"{REPO}:F32").spec == spec
    server.requests.clear()
    assert open_checkpoint(hub.resolve(f"{REPO}:F32")).spec == spec
    assert sorted(server.fetched()) == list(parts) and len(parts) == 3


def test_sharded_safetensors_come_with_their_settings_and_nothing_else(server, tiny):
    wanted = visible(tiny.save(tiny.reference("llama"), "llama-hub-shards", max_shard_size="300KB"))
    wanted |= made_up("tokenizer.json", "chat_template.jinja")
    server.repositories[REPO] = wanted | made_up("m.gguf", "pytorch_model.bin", "onnx/model.safetensors", "run.py")
    folder = hub.resolve(REPO)
    assert visible(folder) == wanted
    assert open_checkpoint(folder).spec == open_checkpoint(tiny.folder("llama")).spec
    assert hub.projector_for(folder) is None


def test_the_projector_is_fetched_once_when_first_asked_for(server, files):
    path = hub.resolve(REPO)
    assert hub.projector_for(path).read_bytes() == files["mmproj-m-F16.gguf"]
    server.requests.clear()
    assert hub.projector_for(path) == hub.stored_models()[0].projector == path.with_name("mmproj-m-F16.gguf")
    assert server.requests == []


def test_a_repository_without_a_projector_is_not_asked_again(server, files):
    del files["mmproj-m-F16.gguf"]
    path = hub.resolve(REPO)
    server.requests.clear()
    assert hub.projector_for(path) is None and server.requests == []


def test_a_local_model_finds_the_projector_beside_it(tmp_path):
    (model := tmp_path / "mine.gguf").touch()
    assert hub.projector_for(model) is None
    (projector := tmp_path / "mmproj-model-f16-4B.gguf").touch()
    assert hub.projector_for(model) == hub.projector_for(tmp_path) == projector


def test_dropped_connections_are_resumed_at_once(server, files):
    server.most_per_reply = SIZE // 7
    assert hub.resolve(REPO).read_bytes() == files["m-Q4_K_M.gguf"]
    assert server.sent == SIZE


@pytest.mark.parametrize("ignore_ranges", [False, True])
def test_a_broken_download_is_not_a_model_and_goes_on_later(server, files, ignore_ranges):
    server.budget = 20_000
    with refused("broke off at 20.0 kB of 50.0 kB"):
        hub.resolve(REPO)
    assert hub.stored_models() == [] and hub.on_disk(REPO) is None
    server.budget, server.ignore_ranges = None, ignore_ranges
    assert hub.resolve(REPO).read_bytes() == files["m-Q4_K_M.gguf"]
    assert server.sent == SIZE + 20_000 * ignore_ranges


def test_part_of_an_older_version_is_thrown_away(server, files, gemlet_home):
    server.budget = 20_000
    with refused("broke off"):
        hub.resolve(REPO)
    server.budget, files["m-Q4_K_M.gguf"] = None, bytes(SIZE)
    assert hub.resolve(REPO).read_bytes() == bytes(SIZE)
    assert list(gemlet_home.rglob(".partial/*")) == []


def test_a_wrong_checksum_is_refused_and_the_next_try_starts_again(server, files):
    server.corrupt = True
    with refused("checksum"):
        hub.resolve(REPO)
    server.corrupt = False
    assert hub.resolve(REPO).read_bytes() == files["m-Q4_K_M.gguf"]


def test_an_update_replaces_all_files_or_none(server):
    old = made_up("config.json", "chat_template.jinja", "a.safetensors", "b.safetensors", "c.safetensors")
    server.repositories[REPO] = old
    folder = hub.resolve(REPO)
    new = server.repositories[REPO] = old | {"a.safetensors": bytes(SIZE), "b.safetensors": bytes(SIZE)}
    del new["chat_template.jinja"]
    server.budget = SIZE + 100
    with refused("broke off"):
        hub.resolve(REPO, refresh=True)
    assert visible(hub.resolve(REPO)) == old
    server.budget = None
    server.requests.clear()
    assert visible(hub.resolve(REPO, refresh=True)) == new
    assert hub.on_disk(REPO) == folder and server.fetched() == ["b.safetensors"]


def test_a_download_that_breaks_between_two_files_is_not_a_refusal(server):
    server.repositories[REPO] = made_up("config.json", "a.safetensors", "b.safetensors")
    server.budget = SIZE
    with refused("b.safetensors broke off"):
        hub.resolve(REPO)


def test_a_hub_that_lists_a_model_but_sends_none_of_it_has_refused(server, files):
    server.budget = 0
    with refused("cannot be reached", HubError):
        hub.resolve(REPO)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"short")])
def test_a_stored_file_that_was_lost_is_fetched_again(server, files, damage):
    damage(hub.resolve(REPO))
    assert hub.stored_models() == []
    assert hub.resolve(REPO).read_bytes() == files["m-Q4_K_M.gguf"]


def test_downloads_at_the_same_time_fetch_each_file_once(server, files):
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda name: hub.resolve(name, progress=False), [REPO, f"{REPO}:Q8_0"] * 2))
    assert all(path.read_bytes() == files[path.name] for path in paths)
    assert server.sent == 2 * SIZE and len(hub.stored_models()) == 2


MANIFEST = {
    "version": 1,
    "repository": "Owner/Name",
    "files": {"m-Q4_0.gguf": {"tag": "abc", "size": 5}},
    "models": [{"gguf": "m-Q4_0.gguf", "files": ["m-Q4_0.gguf"], "projector": "mmproj.gguf", "default": True}],
}


@pytest.mark.parametrize(
    ("manifest", "names"),
    [
        (MANIFEST, ["Owner/Name:Q4_0"]),
        (MANIFEST | {"version": 2}, []),
        (MANIFEST | {"models": [MANIFEST["models"][0] | {"projector": "../x.gguf"}]}, []),
        *[(MANIFEST | {key: odd}, []) for key in MANIFEST for odd in (None, 7, "x", [1], {"a": 1})],
    ],
)
def test_the_manifest_format(gemlet_home, manifest, names):
    (folder := gemlet_home / "models/owner/name").mkdir(parents=True)
    (folder / "m-Q4_0.gguf").write_bytes(b"12345")
    (folder / ".gemlet.json").write_text(json.dumps(manifest))
    assert [model.name for model in hub.stored_models()] == names


def test_a_gated_repository_needs_a_token_that_only_the_hub_sees(server, files, monkeypatch):
    server.gated.add(REPO)
    with refused(f"{REPO} is gated.*HF_TOKEN", HubError):
        hub.resolve(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with refused("did not accept your token", HubError):
        hub.resolve(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_密码")
    with refused("HF_TOKEN has characters", HubError):
        hub.resolve(REPO)
    monkeypatch.setenv("HF_TOKEN", server.token)
    assert hub.resolve(REPO).read_bytes() == files["m-Q4_K_M.gguf"]
    assert {request.authorization for request in server.requests if request.server == "storage"} == {None}


@pytest.mark.parametrize("has_token", [False, True])
def test_a_missing_repository_leaves_nothing_behind(server, monkeypatch, gemlet_home, has_token):
    monkeypatch.setenv("HF_TOKEN", server.token if has_token else "")
    with refused("has no repository no/such", HubError):
        hub.resolve("no/such")
    assert list(gemlet_home.iterdir()) == []


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((403, b"Not on this mirror"), r"refused .*HTTP 403 Forbidden"),
        ((429, b""), "HTTP 429.*try again later"),
        ((503, b""), "HTTP 503.*try again later"),
        ((200, b"<html>Please sign in</html>"), "did not answer with a list"),
        ((200, b'{"siblings": [1]}'), "did not answer with a list"),
        ((200, b"[]"), "did not answer with a list"),
    ],
)
def test_other_answers_get_a_sentence_after_one_request(server, answer, words):
    server.answer = answer
    with refused(words, HubError):
        hub.resolve(REPO)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("listening", "words"), [(False, "refused"), (True, "timed out")])
def test_a_hub_that_is_down_or_silent(server, monkeypatch, listening, words):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        monkeypatch.setenv("HF_ENDPOINT", f"http://me:secret@127.0.0.1:{port.getsockname()[1]}/")
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
        with refused(f"^The hub at 127.0.0.1:\\d+ cannot be reached for {REPO} .*{words}", HubError):
            hub.resolve(REPO)


def test_an_endpoint_without_a_scheme(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url.removeprefix("http://"))
    with refused("HF_ENDPOINT must", HubError):
        hub.resolve(REPO)


def test_listed_names_that_would_leave_the_folder_are_ignored(server):
    server.repositories[REPO] = made_up("../up.gguf", "/top.gguf", "a/../../b.gguf", "\x1b[2J.gguf", "模型 (1).gguf")
    assert hub.resolve(REPO).name == "模型 (1).gguf"


def test_a_full_disk_is_found_before_the_download(server, files, monkeypatch, gemlet_home):
    usage = shutil.disk_usage(gemlet_home)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with refused("needs 50.0 kB, but .* has 1.0 kB free"):
        hub.resolve(REPO)
    assert server.sent == 0


def test_a_home_that_is_not_a_folder(server, files, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMLET_HOME", str(tmp_path / "file"))
    with refused("cannot be stored in .*GEMLET_HOME"):
        hub.resolve(REPO)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *[(path, "no such file or folder") for path in ("m.gguf", "a/m.gguf", "./a", "../a", "~/no-such", "a/b/c")],
        ("models/typo", "no such file or folder: models/typo .*hf.co/models/typo"),
        (Path("owner/name"), "no such file or folder"),
        ("gemma4-e2b", "did you mean gemma-4-e2b"),
        ("gemma3:27b-pt", r"only Ollama can download it; did you mean gemma-3-27b\?"),
        ("gemma4-e2b:Q8_0", r"did you mean gemma-4-e2b\?"),
        ("gemma-3n", r"did you mean gemma-3n-e2b or gemma-3n-e4b\?"),
        ("gemma", "gemlet models"),
        ("zzz", "gemlet models"),
        ("x" * 5000, "no file, folder or alias"),
        ("a/b\0\n", "no such file or folder"),
        ("hf.co/owner/name/blob/main/m.gguf", "write OWNER/NAME"),
        (" ", "empty"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_mistyped_name_never_reaches_the_hub(server, name, words):
    Path("models").mkdir()
    with refused(words, CheckpointError):
        hub.resolve(name)
    assert server.requests == []


def test_a_shape_is_learnt_from_the_header_of_a_real_model(server, gemma_270m, gemlet_home):
    server.repositories[REPO] = {"m.gguf": gemma_270m.read_bytes()}
    outline, local = hub.fetch_config(REPO), open_checkpoint(gemma_270m)
    assert outline.spec == local.spec
    assert outline.tensor_bytes == {name: tensor.nbytes for name, tensor in local.tensors.items()}
    assert server.sent < gemma_270m.stat().st_size / 20 and list(gemlet_home.iterdir()) == []


def test_a_shape_is_learnt_from_a_config_alone(server, tiny, tmp_path):
    folder = tiny.folder("gemma4-e")
    server.repositories[REPO] = visible(folder)
    shutil.copy(folder / "config.json", tmp_path)
    whole = hub.fetch_config(folder)
    assert whole.spec == open_checkpoint(folder).spec
    assert hub.fetch_config(REPO) == hub.fetch_config("config.json") == hub.fetch_config(".") == whole
    assert server.sent == 0


def test_a_real_download_answers_offline(smollm, monkeypatch):
    folder = hub.resolve(hub.FALLBACK_MODEL, progress=False)
    assert all((folder / name).read_bytes() == (smollm / name).read_bytes() for name in downloads.SMOLLM_FILES)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = gemlet.load("smollm2-135m", threads=1, device="cpu", exact_head=True)
    reply = model.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0, max_tokens=8)
    assert "Paris" in reply.text
    shutil.rmtree(folder)

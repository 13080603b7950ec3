"""The models on disk and the names that mean them: Ollama's folder, `gemlet list` and the default model."""

import hashlib
import json
import shutil
from pathlib import Path

import gguf
import pytest

from gemlet import hub
from gemlet.errors import CheckpointError, GemletError
from gemlet.formats.gguf.metadata import stated_file_type
from tests.formats.helpers import refused
from tests.hub.ollama_folder import add
from tests.hub.test_hub import REPO
from tests.hub.test_store import files, hf_download, state  # noqa: F401 (fixtures)

pytestmark = pytest.mark.usefixtures("server", "ollama")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("GEMMA-4-31B", "gemma-4-31b"),
        ("gemma-3-1b:latest", "gemma-3-1b"),
        ("gemma3:1b", "gemma-3-1b"),
        ("Gemma3:Latest", "gemma-3-4b"),
        ("gemma3", "gemma-3-4b"),
        ("gemma3:4b-it-qat", "gemma-3-4b"),
        ("gemma3:27b-it-q4_K_M", "gemma-3-27b:Q4_K_M"),
        ("gemma3:1b-it-fp16", "gemma-3-1b:F16"),
        ("gemma3n:e2b", "gemma-3n-e2b"),
        ("gemma4:e2b", "gemma-4-e2b"),
        ("gemma4:26b", "gemma-4-26b-a4b"),
        ("gemma4:26b-a4b-it-q8_0", "gemma-4-26b-a4b:Q8_0"),
        ("gemma:2b-instruct", "gemma-1-2b"),
        ("codegemma:2b", "codegemma-2b"),
        ("embeddinggemma:latest", "embeddinggemma-300m"),
        ("ggml-org/GEMMA-3-1b-it-gguf", "gemma-3-1b"),
        ("HF.co/owner/name:Q8_0", "hf.co/owner/name:Q8_0"),
        # These are other weights than any alias has, so they stand for none.
        *[(name, name) for name in ("gemma3:1b-it-qat", "gemma2:2b-text-q4_0", "gemma4:31b-cloud", "gemma3:99b")],
    ],
)
def test_a_known_name_that_is_not_on_disk(server, text, name):
    assert hub.find_model(text) == hub.KnownModel(name, None)
    assert server.requests == []


def test_no_other_name_is_known_and_none_is_a_path(server, ollama, tiny):
    blob = add(ollama, "mine:latest", tiny.gguf("gemma3"))
    Path("a").mkdir()
    paths = [str(shutil.copy(blob, path)) for path in ("m.gguf", "a/b", "gemma-3-1b")]
    assert hub.find_model(paths.pop()).local is None
    others = ["gpt-4o", "openai/gpt-4o", "gemma", "", ":", "..", "../..", "~", "a/b\0", "\ud800", "x" * 100_000]
    for text in (*paths, *others, str(blob), "library/../library/mine", "hf.co/../a", "mi*"):
        assert hub.find_model(text) is None
        with pytest.raises(GemletError):
            hub.remove(text)
    with refused("alias called", CheckpointError):
        hub.pull("m.gguf")
    assert server.requests == [] and all(map(Path.exists, map(Path, paths)))


def test_every_owner_is_listed_and_each_name_finds_its_model(server, ollama, files, hf_download, tiny, run):  # noqa: F811
    server.repositories[hub.ALIASES["gemma-3-1b"]] = {"g-Q8_0.gguf": files["m-Q4_K_M.gguf"]}
    ours, theirs = hub.resolve("gemma3:1b"), hf_download("m-Q8_0.gguf")
    blob = add(ollama, "me/Helper:v1", tiny.gguf("gemma3"), projector=b"12345")
    add(ollama, "other:7b", None, tensor=b"for MLX")
    add(ollama, "broken:7b", Path(__file__))
    hub.set_default_model("ME/helper:v1")
    server.requests.clear()

    models = hub.local_models()
    assert [(m.name, m.path, m.owner, m.role, m.family) for m in models] == [
        ("gemma-3-1b", ours, "gemlet", "chat", "gemma3"),
        ("me/Helper:v1", blob, "ollama", "chat", "gemma3"),
        (f"{REPO}:Q8_0", theirs, "huggingface", "chat", "llama"),
    ]
    assert all(hub.find_model(m.name.upper()).local == m == hub.model_at(m.path) for m in models)
    assert models[1].size == blob.stat().st_size + 5
    assert models[1].digest == hashlib.sha256(next(ollama.rglob("v1")).read_bytes()).hexdigest()
    assert models[0].parameters == sum(weight.numel() for weight in tiny.reference("gemma3").parameters())
    assert hub.model_at(tiny.folder("gemma3")).parameters == models[0].parameters

    assert [entry["name"] for entry in json.loads(run("list", "--json").out)] == [m.name for m in models]
    assert ["default" in line for line in run("list").out.splitlines()] == [False, False, True, False]
    assert "is not a GGUF file" in run("list", "--all").out
    assert "is not a GGUF file" in hub.find_model("broken:7b").local.problem
    assert server.requests == []


def test_an_embedder_is_told_from_a_chat_model(tiny_embedder):
    embedder = tiny_embedder("embeddinggemma")
    model = hub.model_at(embedder.folder)
    assert (model.role, model.owner, model.width) == ("embedder", "user", len(embedder.vector([2, 1])))


def test_a_files_type_is_the_one_that_it_states(tiny, gemma_270m):
    assert hub.model_at(gemma_270m).quantization == "Q4_K_M"  # most of its weights are Q8_0
    assert hub.model_at(tiny.folder("gemma3")).quantization == "F32"
    for kind in gguf.LlamaFileType:
        assert stated_file_type({"general.file_type": kind.value}) in (None, kind.name.partition("_")[2])


def test_a_plan_needs_no_network_under_ollamas_names(ollama, tiny, run, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def plan(name):
        return json.loads(run("plan", name, "--memory", "16G", "--json").out) | {"model": ""}

    assert plan("gemma3:1b") == plan("gemma-3-1b") != plan("gemma3:1b-it-fp16") == plan("gemma-3-1b:F16")
    blob = add(ollama, "gemma3:1b", tiny.gguf("gemma3"))
    assert plan("gemma3:1b") == plan("gemma-3-1b") == plan(str(blob))


def test_ollamas_model_is_used_where_it_lies_under_any_of_its_names(server, ollama, tiny, run):
    blob = add(ollama, "gemma3:latest", tiny.gguf("gemma3"), projector=b"projector")
    before = state(ollama)
    for name in ("gemma3", "gemma3:4b", "gemma-3-4b", "registry.ollama.ai/library/gemma3:latest"):
        assert hub.resolve(name) == blob and hub.find_model(name).name == "gemma3:latest"
    assert hub.on_disk("gemma3:1b") is hub.on_disk("gemma-3-4b:Q8_0") is hub.on_disk(hub.ALIASES["gemma-3-4b"]) is None
    assert hub.name_of(blob) == "gemma3:latest" and hub.projector_for(blob).read_bytes() == b"projector"
    assert run("pull", "gemma3", "--shortlist", "skip").out.strip() == str(blob) == str(hub.pull("gemma3").path)
    assert "Ollama's gemma3:latest" in run("models").out
    assert server.requests == [] and state(ollama) == before

    server.repositories[hub.ALIASES["gemma-3-4b"]] = {"g-Q4_0.gguf": blob.read_bytes()}
    ours = hub.pull("gemma-3-4b").path
    assert hub.resolve("gemma-3-4b") == ours != blob == hub.resolve("gemma3")


def test_a_modelfiles_additions_are_never_dropped_in_silence(ollama, tiny):
    add(ollama, "gemma3:1b", tiny.gguf("gemma3"), system=b"You are Mario.", params=b'{"top_k":1}')
    mario = hub.find_model("gemma3:1b").local
    assert (mario.system, mario.defaults) == ("You are Mario.", '{"top_k":1}')
    add(ollama, "gemma3:4b", tiny.gguf("gemma3"), adapter=b"a LoRA")
    with pytest.warns(UserWarning, match="without the SYSTEM"):
        hub.resolve("gemma3:1b")
    with refused("has an adapter"):
        hub.resolve("gemma3:4b")
    assert hub.find_model("gemma3:4b").local.role is None
    assert hub.on_disk("gemma-3-1b") is hub.on_disk("gemma-3-4b") is None


@pytest.mark.parametrize("layer", ['"x"', "{}", '{"digest": 1}', '{"mediaType": "model", "digest": "../../m.gguf"}'])
def test_a_damaged_manifest_or_a_missing_blob_is_no_model(ollama, tiny, layer):
    shutil.move(add(ollama, "gone:latest", tiny.gguf("gemma3")), "m.gguf")
    add(ollama, "damaged:latest", None)
    next(ollama.rglob("damaged/latest")).write_text(f'{{"layers": [{layer}]}}')
    assert hub.local_models(runnable_only=False) == []


def test_ollamas_folders_are_the_users_and_the_services(monkeypatch, tmp_path, tiny):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("gemlet.hub.ollama._SERVICE_FOLDER", tmp_path / "service")
    add(tmp_path / "service", "a:1", tiny.gguf("llama"))
    blobs = [
        add(tmp_path / ".ollama/models", "a:1", tiny.gguf("gemma3")),
        add(tmp_path / "service", "b:1", tiny.gguf("llama")),
    ]
    assert [model.path for model in hub.local_models()] == blobs


def test_a_download_reports_its_bytes_and_can_be_stopped(files):  # noqa: F811
    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hub.pull(REPO, stop)
    reports = []
    model = hub.pull(REPO, lambda *report: reports.append(report))
    sizes = [len(files[name]) for name in ("m-Q4_K_M.gguf", "mmproj-m-F16.gguf")]
    assert [done for done, total in reports if done == total] == sizes and model.size == sum(sizes)


class TestDefault:
    def test_it_is_set_and_reset(self, run):
        assert run("default").out == f"{hub.DEFAULT_MODEL}\n"
        assert "not on disk yet" in run("default", "gemma3:1b").err
        assert hub.default_model() == json.loads(run("models", "--json").out)["default"] == "gemma3:1b"
        assert run("default", "--reset").out == f"{hub.DEFAULT_MODEL}\n"

    def test_a_path_holds_from_any_folder(self, tiny, tmp_path):
        shutil.copy(tiny.gguf("gemma3"), "m.gguf")
        hub.set_default_model("m.gguf")
        assert hub.default_model() == str(tmp_path / "m.gguf")

    def test_what_cannot_be_a_model_changes_nothing(self, run, tiny_embedder):
        run("default", "gemma-3-1b")
        for name in ("gemma-3-1", "none.gguf", __file__, str(tiny_embedder("embeddinggemma").folder), ""):
            run("default", name, status=1)
        assert hub.default_model() == "gemma-3-1b"

    def test_version_1_is_read(self, gemlet_home):
        (gemlet_home / "default-model.json").write_text('{"version": 1, "model": "gemma-3-4b:Q4_0"}')
        assert hub.default_model() == "gemma-3-4b:Q4_0"

    @pytest.mark.parametrize("text", ["", "[]", '{"version": 2, "model": "a"}', '{"version": 1, "model": 1}'])
    def test_a_damaged_one_is_an_error_and_can_be_set_again(self, gemlet_home, run, text):
        (gemlet_home / "default-model.json").write_text(text)
        assert "set it again" in run("default", status=1).err
        assert run("default", "gemma-3-1b").out == "gemma-3-1b\n"

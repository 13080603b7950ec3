"""A Gemma 4 alias brings its assistant, and runs without one that cannot be had."""

import json
from bisect import bisect
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import gemlet
from gemlet import hub
from gemlet.backends.assistant import Assistant
from gemlet.cli import main
from gemlet.cli.options import Loading
from gemlet.errors import GemletError
from tests.tiny import build_assistant

ALIAS = "gemma-4-e2b"
ASSISTANT = "google/gemma-4-E2B-it-qat-q4_0-unquantized-assistant"


def files_of(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def assistant(tiny) -> Path:
    return tiny.save(build_assistant("gemma4-e"), "hub-assistant")


@pytest.fixture(autouse=True)
def _published(server, tiny, assistant):
    server.repositories[hub.ALIASES[ALIAS]] = {"g-Q4_0.gguf": tiny.gguf("gemma4-e").read_bytes()}
    server.repositories[ASSISTANT] = files_of(assistant)


def load(name=ALIAS, **options):
    return gemlet.load(name, threads=1, device="cpu", progress=False, **options)


def drafts(model) -> bool:
    return model.description.endswith("draft model")


def reply(model) -> list[int]:
    return model.generate([2, 40, 41], max_tokens=24, temperature=0, ignore_eos=True).token_ids


def asked_for_it(server) -> bool:
    return any(ASSISTANT in request.path for request in server.requests)


@pytest.fixture
def plan(capsys):
    def plan(*arguments: object) -> dict:
        capsys.readouterr()
        assert main(["plan", ALIAS, "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_only_gemma_4_has_one(tiny):
    assert {alias: name for alias in hub.ALIASES if (name := hub.assistant_of(alias))} == {
        f"gemma-4-{size.lower()}": f"hf.co/google/gemma-4-{size}-it-qat-q4_0-unquantized-assistant"
        for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")
    }
    assert hub.assistant_of(hub.ALIASES[ALIAS].upper() + ":Q4_0") == hub.assistant_of(ALIAS)
    assert hub.assistant_of(tiny.gguf("gemma4-e")) is None


def test_it_comes_with_the_model_and_drafts_without_the_network_afterwards(server, monkeypatch):
    calls, original = [], Assistant.drafts
    monkeypatch.setattr(Assistant, "drafts", lambda *arguments: calls.append(1) or original(*arguments))
    assert drafts(load()) and server.fetched() == ["g-Q4_0.gguf", "model.safetensors"]
    server.requests.clear()
    plain = reply(load(draft=False))
    assert not calls
    assert reply(load()) == plain and calls
    assert not server.requests


def test_it_comes_with_the_commands_default_model(server):
    assert drafts(Loading(threads=1, device="cpu").load(None, fallback=True))


@pytest.mark.parametrize("how", ["python", "command", "pull", "another"])
def test_it_is_not_fetched_unless_it_would_draft(server, assistant, how):
    if how == "python":
        load(draft=False)
    elif how == "command":
        Loading(threads=1, no_draft=True).load(None, fallback=True)
    elif how == "pull":
        assert main(["pull", "--no-draft"]) == 0
    else:
        load(draft=assistant)
    assert hub.on_disk(ALIAS) and not asked_for_it(server)


@pytest.mark.parametrize("fault", ["missing", "gated", "cut", "damaged", "of another model", "no assistant"])
def test_the_model_runs_quietly_without_it_and_does_not_ask_again(server, tiny, capsys, recwarn, fault):
    if fault == "missing":
        del server.repositories[ASSISTANT]
    elif fault == "gated":
        server.gated.add(ASSISTANT)
    elif fault == "cut":
        server.budget = tiny.gguf("gemma4-e").stat().st_size + 1000
    elif fault == "damaged":
        server.repositories[ASSISTANT]["model.safetensors"] = b"something else"
    elif fault == "of another model":
        other = build_assistant("gemma4-e", backbone_hidden_size=32)
        server.repositories[ASSISTANT] = files_of(tiny.save(other, "hub-other-assistant"))
    else:
        server.repositories[ASSISTANT] = files_of(tiny.folder("gemma3"))
    capsys.readouterr()
    recwarn.clear()
    model = load()
    assert not drafts(model) and len(reply(model)) == 24 and asked_for_it(server)
    server.requests.clear()
    assert not drafts(load()) and not server.requests
    assert capsys.readouterr() == ("", "") and not recwarn.list


def test_pull_adds_it_to_a_stored_model_and_says_when_it_cannot(server, capsys, monkeypatch):
    load(draft=False)
    assert not drafts(load()) and not asked_for_it(server)
    server.gated.add(ASSISTANT)
    assert main(["pull"]) == 0 and "Going without the assistant" in capsys.readouterr().err
    server.gated.clear()
    assert main(["pull"]) == 0 and capsys.readouterr().out == f"{hub.on_disk(ALIAS)}\n"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert drafts(load())


def test_it_is_counted_and_gives_way_when_memory_is_short(assistant, plan, monkeypatch):
    load()
    size = sum(tensor.nbytes for tensor in load_file(assistant / "model.safetensors").values())
    both, alone = plan(), plan("--no-draft")
    assert (both["assistant_bytes"], alone["assistant_bytes"]) == (size, 0)
    assert both["total_bytes"] - alone["total_bytes"] == size

    least = bisect(range(1 << 16), False, key=lambda kib: plan("--no-draft", "--memory", f"{kib}K")["fits"], lo=1)
    monkeypatch.setenv("GEMLET_MEMORY", f"{least + 2 * size // 1024}K")
    assert drafts(load()) and plan()["assistant_bytes"] == size
    monkeypatch.setenv("GEMLET_MEMORY", f"{least}K")
    model = load()
    assert not drafts(model) and model.context == alone["model_context"]
    assert plan()["fits"] and not plan()["assistant_bytes"]
    with pytest.raises(GemletError, match="memory"):
        load(draft=assistant, context=model.context)

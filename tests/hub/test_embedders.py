import json

import pytest

import gemlet
from gemlet import hub
from gemlet.api.embedder import choose_embedder
from gemlet.cli import main
from gemlet.documents import search
from gemlet.hub import download

DEFAULT = hub.ALIASES[hub.DEFAULT_EMBEDDER]


@pytest.fixture(autouse=True)
def _default_embedder(monkeypatch):
    monkeypatch.delenv("GEMLET_EMBEDDER")
    monkeypatch.setattr(download, "_CHECK_FIRST_BYTES", 0)


def test_the_default_comes_with_its_dense_layers_and_then_needs_no_network(server, tiny_embedder):
    model = tiny_embedder("embeddinggemma")
    server.repositories[DEFAULT] = model.files()
    expected = gemlet.load_embedder(model.folder).embed("rent").tobytes()
    assert choose_embedder(None).embed("rent").tobytes() == expected
    del server.repositories[DEFAULT]
    assert gemlet.load_embedder().name == DEFAULT and gemlet.load_embedder().embed("rent").tobytes() == expected


def test_a_refused_default_is_replaced_aloud(server, tiny_embedder, capsys):
    server.repositories[hub.FALLBACK_EMBEDDER] = tiny_embedder("bert").files()
    assert main(["embed", "rent", "--json"]) == 0
    out, err = capsys.readouterr()
    assert f"Using {hub.FALLBACK_EMBEDDER} instead" in err and json.loads(out)["model"] == hub.FALLBACK_EMBEDDER
    with pytest.warns(UserWarning, match=f"Using {hub.FALLBACK_EMBEDDER} instead"):
        assert choose_embedder(None).name == hub.FALLBACK_EMBEDDER
    with pytest.raises(gemlet.HubError):
        gemlet.load_embedder()


@pytest.mark.parametrize("offline", ["1", ""])
def test_with_no_embedder_a_search_uses_words_and_says_so(server, tmp_path, monkeypatch, offline):
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    (file := tmp_path / "a.txt").write_text("Rent is due.")
    with pytest.warns(UserWarning, match="Searching by words alone"):
        assert [hit.text for hit in search("rent", file)] == ["Rent is due."]
    with pytest.raises(gemlet.HubError):
        search("rent", file, embedder="embeddinggemma-2")


def test_pull_takes_an_embedder_and_other_commands_refuse_it_before_its_weights(server, tiny_embedder, capsys):
    server.repositories["owner/embedder"] = tiny_embedder("bert").files()
    assert main(["bench", "-m", "owner/embedder"]) == 1 and "gemlet embed" in capsys.readouterr().err
    assert not any(name.endswith("safetensors") for name in server.fetched())
    assert main(["pull", "owner/embedder"]) == 0
    assert [model.name for model in hub.stored_models()] == ["owner/embedder"]


def test_a_chat_model_is_refused_as_an_embedder_before_its_weights(server, tiny):
    server.repositories["owner/chat"] = {file.name: file.read_bytes() for file in tiny.folder("gemma3").iterdir()}
    with pytest.raises(gemlet.CheckpointError, match="not an embedding model"):
        gemlet.load_embedder("owner/chat")
    assert not any(name.endswith("safetensors") for name in server.fetched())

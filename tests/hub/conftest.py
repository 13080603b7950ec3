import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from gemlet.cli import main
from tests.hub.mock_hub import MockHub


@pytest.fixture
def server(monkeypatch, tmp_path) -> Iterator[MockHub]:
    """The hub for this test, which runs in an empty folder and without the user's token."""
    from huggingface_hub import close_session

    hub = MockHub()
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("gemlet.hub.remote._PAUSE_SECONDS", (0, 0))
    monkeypatch.chdir(tmp_path)
    close_session()  # it holds the proxies that were set when it was made
    yield hub
    close_session()
    hub.close()


@pytest.fixture
def shared_cache(monkeypatch, gemlet_home) -> Path:
    """GEMLET_HOME is not set, so downloads go to the folder that is returned."""
    monkeypatch.delenv("GEMLET_HOME")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *arguments, **options: gemlet_home)
    return Path(os.environ["HF_HUB_CACHE"])


@pytest.fixture
def ollama(monkeypatch, tmp_path) -> Path:
    """Ollama's folder of models, which does not exist yet."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return tmp_path / "ollama"


@pytest.fixture
def run(capsys):
    def run(*arguments: str, status: int = 0):
        capsys.readouterr()
        assert main(arguments) == status
        return capsys.readouterr()

    return run

from collections.abc import Iterator

import pytest

from tests.hub.mock_hub import MockHub


@pytest.fixture
def server(monkeypatch, tmp_path) -> Iterator[MockHub]:
    """The hub for this test, which runs in an empty folder and without the user's token."""
    hub = MockHub()
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("gemlet.hub.download._PAUSE_SECONDS", (0, 0))
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.close()

import json

import pytest

from tests.cli.conftest import cli  # noqa: F401 (a fixture)

# Five local layers and one global.
CONFIG = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 1024,
    "vocab_size": 32_000,
    "max_position_embeddings": 131_072,
}


@pytest.fixture(autouse=True)
def _fixed_machine(monkeypatch):
    monkeypatch.setenv("GEMLET_MEMORY", "64G")


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (path := tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return path

    return write

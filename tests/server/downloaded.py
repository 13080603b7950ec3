"""Tiny chat models that have been downloaded from a mock hub, and servers that load them on demand."""

import json
import math

import pytest

import gemlet
from fuzz.models import tokenizer_files
from gemlet import hub
from gemlet.api.loader import LoadOptions
from gemlet.server import Settings
from gemlet.server.app import loading_app
from gemlet.server.catalog import offers_of
from gemlet.server.model_source import Source
from tests.hub.conftest import ollama as ollama_folder
from tests.hub.conftest import server as mock_hub
from tests.server.serving import app_in_thread

__all__ = ["downloaded", "mock_hub", "ollama_folder"]

LAYOUTS = {"gemma-3-1b": "gemma3", "gemma-2-2b": "gemma2", "me/mine": "gemma1"}  # the first is the default
EMBEDDER = "embeddinggemma-2"
ASK = [{"role": "user", "content": "hello"}]
GREEDY = {"temperature": 0, "regex": "[a-z]{16}"}  # random weights may choose tokens that spell nothing


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def downloaded(mock_hub, ollama_folder, tiny, tiny_embedder):
    """Their paths by name. The hub has gemma-4-31b as well, and has so far had no request."""
    tokenizer = {name: json.dumps(contents).encode() for name, contents in tokenizer_files().items()}
    for name, layout in (LAYOUTS | {"gemma-4-31b": "llama"}).items():
        mock_hub.repositories[hub.ALIASES.get(name, name)] = files_of(tiny.folder(layout)) | tokenizer
    mock_hub.repositories[hub.ALIASES[EMBEDDER]] = files_of(tiny_embedder("embeddinggemma2").folder)
    paths = {name: hub.pull(name).path for name in (*LAYOUTS, EMBEDDER)}
    mock_hub.requests.clear()
    return paths


def source_of(path, name="gemma-3-1b"):
    return Source(name, hub.model_at(path), LoadOptions(threads=1, device="cpu", cache="memory", auto_shortlist=False))


def on_demand(downloaded, idle_seconds=math.inf, **settings):
    named = offers_of(source_of(downloaded["gemma-3-1b"]))
    return app_in_thread(loading_app(named, Settings(**settings), "none", idle_seconds))


def reply_alone(path):
    with gemlet.load(path, threads=1, device="cpu", cache=False) as model:
        return model.chat(ASK, **GREEDY).text

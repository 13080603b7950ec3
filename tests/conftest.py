"""Fixtures for all tests. One that needs a download fails if it cannot be had: it never skips."""

import functools
import os
import signal
import tempfile
from pathlib import Path

import pytest

from gemlet.backends.devices import _gpu_is_possible
from gemlet.engine.draft_costs import Clock
from tests import downloads
from tests.draft_costs import SimulatedClock
from tests.tiny import Tiny

# huggingface_hub reads these once, when it is imported. No test may see or change the user's own models.
_SHARED_CACHE = tempfile.TemporaryDirectory(prefix="gemlet-tests-")
os.environ["HF_HUB_CACHE"] = _SHARED_CACHE.name
os.environ["OLLAMA_MODELS"] = f"{_SHARED_CACHE.name}/no-ollama"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GEMLET_AUTO_SHORTLIST"] = "off"  # a build would outlive its test
os.environ["GEMLET_EMBEDDER"] = "none"  # or each test's empty home would fetch the default one

# Triton does the same, and other libraries import it long before the tests of the cuda back end are collected.
if not _gpu_is_possible():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts background jobs with SIGINT ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# The quick set: most of the engine, the formats and the readers, without the tests that start many processes.
QUICK = (
    "api/test_embedder.py",
    "api/test_model.py",
    "backends/native",
    "backends/test_candidates.py",
    "chat/test_families.py",
    "chat/test_reply_parser.py",
    "cli/test_run.py",
    "datasets/test_reading.py",
    "documents/readers/office",
    "documents/readers/pdf/test_layout.py",
    "documents/readers/test_html.py",
    "documents/readers/test_tables.py",
    "documents/readers/test_text.py",
    "documents/retrieval",
    "engine/test_drafts.py",
    "engine/test_sampler.py",
    "engine/test_scheduler.py",
    "formats",
    "grammar/test_schemas.py",
    "hub/test_selection.py",
    "manual/test_pages.py",
    "model/test_layouts.py",
    "planning/test_plan.py",
    "server/test_protocols.py",
    "test_storage.py",
    "test_system.py",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run the quick set, which takes about two minutes")


def pytest_configure(config):
    if config.getoption("--quick"):
        config.args = [str(Path(__file__).parent / name) for name in QUICK]


@pytest.fixture(autouse=True)
def gemlet_home(tmp_path_factory, monkeypatch) -> Path:
    """Every test has its own, empty, and a cache of huggingface_hub's that does not exist yet."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("GEMLET_HOME", str(home))
    monkeypatch.setenv("HF_HUB_CACHE", f"{home}-shared-cache")
    return home


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Keeps fixtures that outlive a test away from the user's own files too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMLET_HOME", str(tmp_path_factory.mktemp("session-home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _simulated_draft_costs():
    """What an engine drafts would otherwise depend on how busy the machine is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Clock, "since", SimulatedClock().since)
        yield


@pytest.fixture(scope="session")
def gemma_270m() -> Path:
    return downloads.gemma_270m()


@pytest.fixture(scope="session")
def smollm() -> Path:
    return downloads.smollm()


@pytest.fixture(scope="session")
def minilm() -> Path:
    return downloads.minilm()


@pytest.fixture(scope="session")
def llama_cpp_source() -> Path:
    return downloads.llama_cpp_source()


@pytest.fixture(scope="session")
def gemma4_vocab(llama_cpp_source) -> Path:
    """A GGUF file with no tensors. Its test cases lie beside it, with `.inp` and `.out` added to its name."""
    return llama_cpp_source / "models" / "ggml-vocab-gemma-4.gguf"


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """From a layout's name to its `TinyEmbedder`, which tests must not change."""
    from tests.embedders import TinyEmbedder

    return functools.cache(lambda layout: TinyEmbedder(layout, tmp_path_factory.mktemp(layout)))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory) -> Tiny:
    return Tiny(tmp_path_factory.mktemp("tiny"))

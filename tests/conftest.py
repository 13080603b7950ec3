"""Fixtures for all tests. One that needs a download fails if it cannot be had: it never skips."""

import os
import signal
from pathlib import Path

import pytest

from gemlet.backends.devices import _gpu_is_possible
from tests import downloads
from tests.tiny import Tiny

# huggingface_hub reads this once, when it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# So does Triton, which other libraries import long before the tests of the cuda back end are collected.
if not _gpu_is_possible():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts background jobs with SIGINT ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def gemlet_home(tmp_path_factory, monkeypatch) -> Path:
    """Every test has its own, empty."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("GEMLET_HOME", str(home))
    return home


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Keeps fixtures that outlive a test away from the user's own files too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GEMLET_HOME", str(tmp_path_factory.mktemp("session-home")))
        yield


@pytest.fixture(scope="session")
def gemma_270m() -> Path:
    return downloads.gemma_270m()


@pytest.fixture(scope="session")
def smollm() -> Path:
    return downloads.smollm()


@pytest.fixture(scope="session")
def llama_cpp_source() -> Path:
    return downloads.llama_cpp_source()


@pytest.fixture(scope="session")
def gemma4_vocab(llama_cpp_source) -> Path:
    """A GGUF file with no tensors. Its test cases lie beside it, with `.inp` and `.out` added to its name."""
    return llama_cpp_source / "models" / "ggml-vocab-gemma-4.gguf"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory) -> Tiny:
    return Tiny(tmp_path_factory.mktemp("tiny"))

"""A model that leaves a small GPU for the CPU meets the same memory check as one that starts there."""

import sys
from types import SimpleNamespace

import pytest

import gemlet
from gemlet.api import loader
from gemlet.backends import devices
from gemlet.errors import GemletError


@pytest.fixture(autouse=True)
def small_gpu(monkeypatch):
    def refuse(*arguments, **options):
        raise devices.TooLargeError("The GPU is too small.")

    for module in (devices, loader):
        monkeypatch.setattr(module, "choose_device", lambda device, **options: "cuda" if device == "auto" else device)
    monkeypatch.setitem(sys.modules, "gemlet.backends.torch", SimpleNamespace(TorchBackend=refuse))


def test_a_model_too_large_for_both_is_refused(gemma_270m, monkeypatch):
    monkeypatch.setenv("GEMLET_MEMORY", "100MiB")
    with pytest.raises(GemletError, match="needs at least"):
        gemlet.load(gemma_270m)


def test_a_context_too_long_for_the_cpu_is_refused(gemma_270m, monkeypatch):
    monkeypatch.setenv("GEMLET_MEMORY", "360MiB")
    with pytest.raises(GemletError, match="does not fit in memory"):
        gemlet.load(gemma_270m, context=32768)

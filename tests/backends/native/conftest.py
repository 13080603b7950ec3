"""Every test that takes `rig` runs on each kernel set of this CPU, or of the one that GEMLET_TEST_DRIVER emulates."""

import os

import pytest

from gemlet.backends.native import _core
from tests.backends.native import remote
from tests.backends.native.rig import Rig

EMULATED = bool(os.environ.get("GEMLET_TEST_DRIVER"))


def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        metafunc.parametrize("kernels", remote.supported_kernels() if EMULATED else _core.supported_kernels())


@pytest.fixture
def rig(kernels, tmp_path, monkeypatch):
    if EMULATED:
        remote.stand_in(monkeypatch.setattr)
    return Rig(kernels, tmp_path)

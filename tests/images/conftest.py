from pathlib import Path

import pytest

from gemlet.backends.native import NativeBackend
from gemlet.checkpoint import open_checkpoint
from gemlet.images import Vision
from tests.images.models import Seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory) -> Seeing:
    return Seeing(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def vision_of():
    def make(path: Path, tokenizer=None) -> Vision:
        checkpoint = open_checkpoint(path)
        return Vision(checkpoint, NativeBackend(checkpoint.spec, checkpoint.tensors, 1), tokenizer, False)

    return make

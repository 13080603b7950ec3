from pathlib import Path

import pytest

from gemlet.checkpoint import open_checkpoint
from gemlet.images import Vision
from tests.images.models import Seeing
from tests.models.steps import backend_for, exact


@pytest.fixture(scope="session")
def seeing(tmp_path_factory) -> Seeing:
    return Seeing(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def vision_of():
    def make(path: Path, tokenizer=None, device="cpu") -> Vision:
        return Vision(open_checkpoint(path), backend_for(path, **exact(device)), tokenizer, False)

    return make

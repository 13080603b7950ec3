from pathlib import Path

import pytest

from gemlet.formats import open_checkpoint
from gemlet.media import Vision
from tests.backends.steps import backend_for, exact
from tests.media.models import Seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory) -> Seeing:
    return Seeing(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def vision_of():
    def make(path: Path, tokenizer=None, device="cpu") -> Vision:
        return Vision(open_checkpoint(path), backend_for(path, **exact(device)), tokenizer, False)

    return make

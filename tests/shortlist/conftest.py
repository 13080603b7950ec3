from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from gemlet.backends.native import NativeBackend
from gemlet.backends.native.shortlist import Shortlist
from gemlet.engine import Engine, EngineConfig
from gemlet.formats import open_checkpoint
from gemlet.shortlist.build import ensure_shortlist
from gemlet.shortlist.store import find_sketch
from tests.tiny import build

# Large enough to get a shortlist and for its lists to leave most rows out; its last strip and tile are partial.
VOCAB = 33_003


class Loaded(NamedTuple):
    backend: NativeBackend
    shortlist: Shortlist
    hidden: np.ndarray


class Built:
    """A model whose shortlist lies in a home of its own. Tests must change neither."""

    def __init__(self, path: Path, home: Path) -> None:
        self.path, self.home, self.checkpoint = path, home, open_checkpoint(path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GEMLET_HOME", str(home))
            self.outcome = ensure_shortlist(path, threads=2)

    def load(self, threads: int = 2) -> Loaded:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GEMLET_HOME", str(self.home))
            sketch = find_sketch(self.checkpoint)
        backend = NativeBackend(self.checkpoint.spec, self.checkpoint.tensors, threads, sketch=sketch)
        assert backend.shortlist is not None, self.outcome
        ids = np.random.default_rng(5).integers(VOCAB, size=12).tolist()
        return Loaded(backend, backend.shortlist, Engine(backend, EngineConfig()).hidden_states(ids))


@pytest.fixture(scope="session")
def capped(tiny, tmp_path_factory) -> Built:
    """Float weights, a head of its own and a soft cap."""
    model = build("gemma2", vocab_size=VOCAB, num_hidden_layers=2, tie_word_embeddings=False)
    return Built(tiny.save(model, "shortlist-capped"), tmp_path_factory.mktemp("capped"))


@pytest.fixture(scope="session")
def quantised(tiny, tmp_path_factory) -> Built:
    model = build("gemma1", vocab_size=VOCAB, num_hidden_layers=2, hidden_size=352)
    path = tiny.convert(tiny.save(model, "shortlist-quantised"), "shortlist-quantised", "MOSTLY_Q8_0")
    return Built(path, tmp_path_factory.mktemp("quantised"))


@pytest.fixture(scope="session", params=["capped", "quantised"])
def built(request) -> Built:
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def loaded(built) -> Loaded:
    return built.load()

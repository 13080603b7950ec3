"""The kernels run on the first GPU if there is one, and otherwise in Triton's interpreter."""

import os
from types import SimpleNamespace

import pytest
import torch

# For a machine that has a driver but no GPU to use. On others, tests/conftest.py has done this already.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import gemlet
from gemlet.api import loader
from gemlet.backends.cuda.backend import CudaBackend
from gemlet.backends.cuda.plans import Planner
from tests.backends.cuda.models import SHALLOW
from tests.backends.cuda.rig import Rig, new_card
from tests.tiny import Tiny, build


@pytest.fixture(scope="session")
def card():
    return new_card(shared=True)


@pytest.fixture
def plans(monkeypatch):
    """Every plan that is made during the test."""
    made, plan = [], Planner.plan

    def watched(*arguments, **options):
        made.append(plan(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(Planner, "plan", watched)
    return made


@pytest.fixture
def rig(card, tmp_path):
    return Rig(card, tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory) -> Tiny:
    return Tiny(tmp_path_factory.mktemp("shallow"), lambda layout: build(layout, **SHALLOW[layout]))


@pytest.fixture
def steps(monkeypatch) -> list[SimpleNamespace]:
    """Every step of every cuda back end."""
    seen, choose = [], CudaBackend.choose

    def watched(self, batch, choices):
        hidden, candidates = choose(self, batch, choices)
        rows, sequences = len(batch.tokens), len(batch.tables)
        seen.append(SimpleNamespace(batch=batch, rows=rows, sequences=sequences, candidates=candidates))
        return hidden, candidates

    monkeypatch.setattr(CudaBackend, "choose", watched)
    return seen


@pytest.fixture
def load(card):
    def load(path, adapters=None, *, cards=None, dtype=None, **options):
        """One model, or one for each adapter."""

        def open_backend(spec, tensors, kv_type, **_):
            return CudaBackend(spec, tensors, cards or [card] * (1 + len(spec.layers)), kv_type=kv_type, dtype=dtype)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loader, "open_backend", open_backend)
            options = {"device": "cpu", "cache": False, "draft": False} | options
            return (
                loader.load_each(path, adapters, loader.LoadOptions(**options))
                if adapters
                else gemlet.load(path, **options)
            )

    return load

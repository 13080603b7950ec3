"""The kernels run on the first GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

# For a machine that has a driver but no GPU to use. On others, tests/conftest.py has done this already.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from gemlet.backends.cuda.plans import Planner
from tests.cuda.rig import Rig, new_card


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

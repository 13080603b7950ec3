"""What a step costs besides its arithmetic: launches, waits and memory."""

from collections import Counter
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gemlet.backends.base import Choice, Penalties
from gemlet.backends.cuda import memory
from gemlet.backends.cuda.backend import CudaBackend
from gemlet.formats import open_checkpoint
from gemlet.planning.released import RELEASED, released
from tests.backends.cuda.planning import CHIPS, decoding, reading, unfilled
from tests.backends.cuda.rig import ON_GPU, launches_of, new_card
from tests.backends.steps import TOLERANCE, Reader, batch_of, error_of, token_ids
from tests.tiny import VOCAB

pytestmark = pytest.mark.gpu_kernels

MOST_LAUNCHES = 12  # for each layer


class Watch(TorchDispatchMode):
    """Notes in order what is asked of a card and of PyTorch, but for views."""

    def __init__(self, card) -> None:
        super().__init__()
        self.events, self._replaying = [], False
        for name in ("allocate", "staging", "prepare", "release_unused", "free_bytes"):
            setattr(card, name, self._noting(name, getattr(card, name)))
        launcher, capture, synchronize = card.launcher, card.capture, card.synchronize
        card.launcher = lambda *arguments: self._noting("launch", launcher(*arguments))
        card.capture = self._noting("capture", lambda launch_all: self._noting("replay", capture(launch_all)))
        card.synchronize = self._noting("synchronize", synchronize)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default:
            self.events.append("copy" if args[2:] == (True,) else "blocking copy")
        elif not function.is_view:
            self.events.append(str(function))
        return function(*args, **kwargs or {})

    def _noting(self, name, function):
        def noted(*arguments):
            if self._replaying:  # an interpreted graph is its launches
                return function(*arguments)
            self.events.append(name)
            self._replaying = name == "replay"
            try:
                with waits_are("default" if name == "synchronize" else None):
                    return function(*arguments)
            finally:
                self._replaying = False

        return noted


@contextmanager
def waits_are(mode: str | None):
    """On a GPU, PyTorch itself can report every wait for the card."""
    if not (ON_GPU and mode):
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def allocations() -> int:
    return torch.cuda.memory_stats()["allocation.all.allocated"] if ON_GPU else 0


def backend_on(card, path) -> CudaBackend:
    checkpoint = open_checkpoint(path)
    return CudaBackend(checkpoint.spec, checkpoint.tensors, [card] * (1 + len(checkpoint.spec.layers)))


@pytest.mark.parametrize(("layout", "sequences"), [("gemma4-e", 1), ("gemma4-moe", 1), ("gemma4-moe", 2)])
def test_a_decode_step_is_one_graph_and_one_wait(tiny, layout, sequences):
    watch = Watch(card := new_card())
    backend, ids = backend_on(card, tiny.folder(layout)), token_ids(3)
    readers = [Reader(backend) for _ in range(sequences)]
    penalties = Penalties(np.int32([4]), *np.float32([[1.5], [0.5], [0]]))
    choices = [Choice(8, np.arange(VOCAB) % 2 == 0, penalties)] * sequences
    for token in ids[:2]:
        backend.choose(batch_of([(reader, [token]) for reader in readers]), choices)
    assert Counter(watch.events)["capture"] == 1

    batch, before = batch_of([(reader, ids[2:]) for reader in readers]), allocations()
    watch.events.clear()
    with watch, waits_are("error"):
        hidden, candidates = backend.choose(batch, choices)
    assert watch.events == ["copy", "replay", "copy", "copy", "synchronize"]
    assert allocations() == before

    expected = tiny.logits(layout, ids)[-1:].repeat(sequences, 0)
    assert error_of(backend.logits(hidden), expected) < TOLERANCE
    assert error_of(np.stack([each.logits for each in candidates]), expected[:, candidates[0].ids]) < TOLERANCE


def test_graphs_are_made_anew_when_the_workspace_has_grown(tiny, monkeypatch):
    monkeypatch.setattr(memory, "workspace_bytes", lambda spec: 0)
    backend, ids = backend_on(new_card(), tiny.folder("gemma1")), token_ids(15)
    reader = Reader(backend)
    hidden = np.concatenate([reader.read(part) for part in np.split(ids, [1, 2, 3, 12, 13, 14])])
    assert error_of(backend.logits(hidden), tiny.logits("gemma1", ids)) < TOLERANCE


@pytest.fixture(scope="module")
def planner_of():
    @cache
    def make(alias: str, chip: str):
        return unfilled(*released(alias), CHIPS[chip]).decoder.planner

    return make


@pytest.mark.parametrize("chip", ["sm_86", "sm_90"])
@pytest.mark.parametrize("alias", RELEASED)
def test_released_models_decode_with_few_launches(planner_of, alias, chip):
    """The embedding, the head and the ranking are counted too."""
    spec = released(alias)[0]
    plan = planner_of(alias, chip).plan(decoding(spec))
    assert len(plan.segments) == 1
    assert len(launches_of(plan)) / len(spec.layers) <= MOST_LAUNCHES


@pytest.mark.parametrize("chip", ["sm_86", "sm_90"])
@pytest.mark.parametrize("alias", RELEASED)
def test_released_models_stay_within_their_workspace(planner_of, alias, chip):
    spec, chosen = released(alias)[0], memory.MOST_CHOSEN_ROWS
    shapes = {
        "a full step": reading(spec, memory.step_rows(spec)),
        "the most chosen rows": decoding(spec, chosen, memory.MOST_TOP_K),
        "both": reading(spec, memory.step_rows(spec), chosen, memory.MOST_TOP_K)._replace(runs=chosen),
    }
    sizes = {name: max(planner_of(alias, chip).plan(shape).sizes.values()) for name, shape in shapes.items()}
    room = memory.workspace_bytes(spec)
    assert {name: round(size / room, 4) for name, size in sizes.items() if size > room} == {}

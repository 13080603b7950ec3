"""When pools are taken from a card, and when they go back."""

import pytest
import torch

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, OutOfMemoryError
from gemlet.backends.cuda import memory
from gemlet.backends.cuda.backend import CudaBackend
from gemlet.formats import open_checkpoint

pytestmark = pytest.mark.gpu_kernels


@pytest.fixture
def backend(tiny, card):
    checkpoint = open_checkpoint(tiny.folder("gemma3"))
    return CudaBackend(checkpoint.spec, checkpoint.tensors, [card] * (1 + len(checkpoint.spec.layers)))


def test_a_long_prompt_reuses_its_local_pools_and_cuts_no_pool_from_a_cached_block(backend, card, monkeypatch):
    calls, allocate = [], card.allocate
    monkeypatch.setattr(card, "release_unused", lambda: calls.append("release"))
    monkeypatch.setattr(card, "allocate", lambda size: calls.append("allocate") or allocate(size))
    counts = []
    for _ in range(3):
        step = [backend.new_page(LOCAL) for _ in range(backend.step_rows // PAGE_TOKENS)]
        del step
        backend.new_page(GLOBAL)
        counts.append(len(calls))
    assert counts[0] == counts[2] > 0 and calls == ["release", "allocate"] * (counts[0] // 2)


def test_spare_pools_go_before_a_page_is_refused(backend, card, monkeypatch):
    backend.new_page(LOCAL)
    allocate = card.allocate

    def one_pool(size):
        if any(pages._pools for pages in backend._pages):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return allocate(size)

    monkeypatch.setattr(card, "allocate", one_pool)
    held = [backend.new_page(GLOBAL) for _ in range(memory.pool_pages(backend.page_bytes[GLOBAL]))]
    with pytest.raises(OutOfMemoryError):
        backend.new_page(GLOBAL)
    held.pop()
    assert not backend.export_page(GLOBAL, backend.new_page(GLOBAL)).any()

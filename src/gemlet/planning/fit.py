"""The check that loading makes, so that a model too large is refused and not killed halfway."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemlet.backends.base import KvType, PageRoom, halves_adapters, stored_kv
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.hub import name_of
from gemlet.model.adapter import Adapter, wording_of
from gemlet.planning.footprint import MOST_TOKENS, Footprint, store_budget
from gemlet.planning.sizes import available_memory, format_size
from gemlet.planning.weights import adapter_bytes, resident_bytes, stored_sizes

MINIMAL_CONTEXT = 256


class Fit(NamedTuple):
    store_bytes: int  # the budget for the prefix store in memory that `longest_context` allows for
    longest_context: int  # of one stream, by memory alone: it may exceed the model's own limit
    page_bytes: int | None = None  # for the pages of all running replies; None if it is not known
    store_rooms: Sequence[PageRoom] = ()  # the prefix store gives way when all pages together would exceed one of these


def check_fits(
    checkpoint: Checkpoint,
    *,
    kv_type: KvType,
    device: str,
    dtype: str | None = None,
    adapters: Sequence[Adapter | None] = (None,),
    assistant_bytes: int = 0,
) -> Fit:
    """Call before reading any weight. `device` is the one chosen; `dtype` matters only to torch-cpu."""
    memory = available_memory()
    if device.startswith(("cuda", "mps", "torch-cuda")):
        return Fit(store_budget(memory), MOST_TOKENS)  # a GPU's memory is checked as its back end opens
    if device == "torch-cpu":
        each = 2 if dtype == "bfloat16" else 4
        sizes = {name: each * math.prod(tensor.shape) for name, tensor in checkpoint.tensors.items()}
    else:
        sizes = dict(stored_sizes(checkpoint.tensors))
    stored = stored_kv(kv_type, (tensor.type for tensor in checkpoint.tensors.values()))
    half = device == "cpu" and halves_adapters(tensor.type for tensor in checkpoint.tensors.values())
    weights = resident_bytes(sizes) + adapter_bytes([adapter for adapter in adapters if adapter], half=half)
    weights += assistant_bytes
    tokenizers = len(set(map(wording_of, adapters)))
    footprint = Footprint(checkpoint.spec, weights, memory, stored, is_gguf=checkpoint.is_gguf, tokenizers=tokenizers)
    if (needed := footprint.total(min(MINIMAL_CONTEXT, checkpoint.spec.context))) > memory:
        raise GemletError(
            f"{name_of(checkpoint.path)} needs at least {format_size(needed)} of memory but {format_size(memory)} is "
            "available; use a smaller model or quantisation, or set GEMLET_MEMORY if there is more."
        )
    store = store_budget(footprint.spare)
    return Fit(store, footprint.longest_context(), footprint.spare - store)

"""Putting a model on the cards, once the kernels have proved themselves there."""

import contextlib
import hashlib
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch
import triton

from gemlet.backends.base import Backend, KvType
from gemlet.backends.cuda import memory
from gemlet.backends.cuda.backend import CudaBackend
from gemlet.backends.cuda.cards import Card, open_card
from gemlet.backends.cuda.self_check import fault_of
from gemlet.backends.devices import TooLargeError, UnusableError
from gemlet.backends.torch import TorchBackend
from gemlet.backends.torch.placement import place_parts
from gemlet.formats.tensors import StoredTensor
from gemlet.model.spec import ModelSpec
from gemlet.storage import atomic_writer, home


def open_on_cards(
    spec: ModelSpec,
    tensors: Mapping[str, StoredTensor],
    device: str,
    kv_type: KvType,
    dtype: str | None,
    *,
    or_torch: bool = True,
) -> Backend:
    """The cuda back end or, with `or_torch`, the torch back end where only that fits or passes its check."""
    types = {name: tensor.type for name, tensor in tensors.items()}
    products = memory.product_type(dtype, types.values())
    costs = memory.part_bytes(spec, types, memory.kv_on_card(kv_type, products))
    try:
        cards = list(map(open_card, place_parts(costs, memory.working_bytes(spec), device, "in its own types")))
    except TooLargeError:
        if not or_torch:
            raise
        # The torch back end leaves per-layer embeddings in the file and narrows float32, so it may need less.
        with contextlib.suppress(TooLargeError):
            backend = TorchBackend(spec, tensors, device, kv_type=kv_type, dtype=dtype)
            words = "This file is too large for gemlet's kernels. Using PyTorch's, which are slower; a quantised file"
            warnings.warn(f"{words} would not need them.", stacklevel=1)
            return backend
        raise
    for card in dict.fromkeys(cards):
        if fault := _fault_on(card, kv_type, products):
            problem = f"gemlet's kernels fail their check on {card.name} ({card.device}): {fault}"
            if not or_torch:
                raise UnusableError(f"{problem}.")
            if other := _torch_fault_on(card, kv_type, products):
                raise UnusableError(f"{problem}; and with PyTorch's, {other}.")
            warnings.warn(f"{problem}. Using PyTorch's, which are slower and need more memory.", stacklevel=1)
            return TorchBackend(spec, tensors, device, kv_type=kv_type, dtype=dtype)
    return CudaBackend(spec, tensors, cards, kv_type=kv_type, dtype=dtype)


@cache
def _fault_on(card: Card, kv_type: KvType, dtype: str) -> str | None:
    """The check compiles some forty kernels, so a pass is remembered for this code, these libraries and this chip."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    code = hashlib.sha256(sources).hexdigest()[:32]
    passed = f"1 {code} torch {torch.__version__} triton {triton.__version__} {card.name}\n".encode()
    record = home() / f"cuda-{hashlib.sha256(card.name.encode()).hexdigest()[:8]}-{dtype}-{kv_type}.checked"
    with contextlib.suppress(OSError):
        if record.read_bytes() == passed:
            return None
    fault = fault_of(
        lambda spec, tensors: CudaBackend(spec, tensors, [card, card], kv_type=kv_type, dtype=dtype), kv_type
    )
    card.release_unused()
    if not fault:
        with contextlib.suppress(OSError), atomic_writer(record, durable=False) as file:
            file.write(passed)
    return fault


def _torch_fault_on(card: Card, kv_type: KvType, dtype: str) -> str | None:
    device = str(card.device)
    return fault_of(lambda spec, tensors: TorchBackend(spec, tensors, device, kv_type=kv_type, dtype=dtype), kv_type)

"""A model on torch's devices."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gemlet.backends.base import (
    GLOBAL,
    LOCAL,
    PAGE_TOKENS,
    Attached,
    Batch,
    Block,
    Bytes,
    Candidates,
    Choice,
    Floats,
    KvType,
    PageRoom,
    kind_of,
    open_batch,
)
from gemlet.backends.candidates import always_listed, not_finite, rank
from gemlet.backends.torch.attention import OpenAttention
from gemlet.backends.torch.ops import Attention, Factors, TorchOps
from gemlet.backends.torch.paged_attention import PagedAttention
from gemlet.backends.torch.pages import LayerStore, Page, PagePool, token_bytes
from gemlet.backends.torch.placement import memory_checked, place, release_unused
from gemlet.backends.torch.weights import ON_DISK, Weights
from gemlet.formats.tensors import StoredTensor
from gemlet.model.adapter import LowRank
from gemlet.model.decoder import decode, head
from gemlet.model.spec import ModelSpec
from gemlet.system import usable_cores

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}

# Not cuDNN's, which plans anew for each number of keys: that is every step.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchBackend:
    survives_fork = False  # neither a GPU's context nor OpenMP's threads do
    shortlisted = False
    run_ahead = None

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, StoredTensor],
        device: str,
        *,
        threads: int | None = None,
        kv_type: KvType = "f16",
        dtype: str | None = None,
    ) -> None:
        """`device` is one that `choose_device` accepts: cuda, cuda:N, mps or torch-cpu."""
        dtype = dtype or default_dtype(device)
        compute = DTYPES[dtype]
        home, *devices = place(spec, device, compute, kv_type)
        if home.type == "cpu":
            torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
        self.spec, self._home = spec, home
        self.description = f"torch {dtype}, {_describe(home, devices)}"
        self.numerics = f"torch {home.type} {dtype} {kv_type}"
        self.step_rows = 1024 if home.type == "cuda" else 256
        self.kv_type: str = kv_type

        self.weights = Weights(tensors, compute, home, devices)
        with memory_checked():
            for name, tensor in tensors.items():
                if len(tensor.shape) == 2 and name not in ON_DISK:
                    self.weights.matrix(name)

        self._stores = {i: LayerStore(spec.layers[i], devices[i], compute, kv_type) for i in spec.kv_owners}
        kinds = [[i for i in spec.kv_owners if kind_of(spec.layers[i]) == kind] for kind in (GLOBAL, LOCAL)]
        self.pools = [PagePool([self._stores[i] for i in owners]) for owners in kinds]
        self.page_bytes = [
            PAGE_TOKENS * sum(token_bytes(spec.layers[i], compute, kv_type) for i in owners) for owners in kinds
        ]

    def close(self) -> None:
        del self.weights, self.pools, self._stores
        release_unused(self._home)

    def page_rooms(self) -> list[PageRoom]:
        return []

    def new_page(self, kind: int) -> Page:
        return self.pools[kind].new()

    def copy_page(self, kind: int, page: Page) -> Page:
        with memory_checked():
            return self.pools[kind].copy(page)

    def export_page(self, kind: int, page: Page) -> Bytes:
        with memory_checked():
            return self.pools[kind].export(page)

    def import_page(self, kind: int, data: Bytes) -> Page:
        with memory_checked():
            return self.pools[kind].restore(data)

    def adapt(self, matrices: Mapping[str, LowRank]) -> Factors:
        """In float32 whatever the weights' type, each pair on the device of its matrix."""
        factors = {}
        with memory_checked():
            for name, change in matrices.items():
                device = self.weights.matrix(name).device
                a, b = torch.tensor(change.a, device=device), torch.tensor(change.b, device=device)
                factors[name] = a, b * change.scale
        return factors

    def step(self, batch: Batch, choices: Sequence[Choice]) -> list[Candidates]:
        hidden = self._decode(batch)
        if not choices:
            return []
        attention = OpenAttention(self.weights.dtype)
        logits = _run(lambda ops: head(ops, self.spec, hidden), self.weights, open_batch(len(hidden)), attention, [])
        with memory_checked():
            rows = zip(hidden.isfinite().all(dim=1).tolist(), hidden, logits, choices, strict=True)
            return [_candidates(state, row, choice) if finite else not_finite() for finite, state, row, choice in rows]

    def forward(self, batch: Batch) -> Floats:
        return _to_host(self._decode(batch))

    def logits(self, hidden: Floats) -> Floats:
        return TorchBlockRunner(self.weights).run(lambda ops, x: head(ops, self.spec, x), hidden)

    def block_runner(self, tensors: Mapping[str, StoredTensor], roundable: Container[str] = ()) -> "TorchBlockRunner":
        return TorchBlockRunner(Weights(tensors, self.weights.dtype, self.weights.home))

    def attach(self, block: Block, tensors: Mapping[str, StoredTensor], widths: Sequence[int]) -> Attached:
        weights = Weights(tensors, self.weights.dtype, self.weights.home)
        weights.matrices["embedding"] = self.weights.matrix("embedding")
        return lambda batch, inputs: _to_host(_run(block, weights, batch, self._attention(batch), inputs))

    def _decode(self, batch: Batch) -> Tensor:
        # On a GPU an index out of range is no exception: it ends the use of that GPU by this process.
        if not ((batch.tokens >= 0) & (batch.tokens < self.spec.vocab_size)).all():
            raise ValueError("A step has a token outside the vocabulary.")
        return _run(lambda ops: decode(ops, self.spec), self.weights, batch, self._attention(batch), [])

    def _attention(self, batch: Batch) -> PagedAttention:
        with memory_checked():
            for pool in self.pools:
                pool.prepare()
        return PagedAttention(self.spec, self._stores, batch)


class TorchBlockRunner:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def run(self, block: Block, *inputs: Floats) -> Floats:
        return _to_host(
            _run(block, self.weights, open_batch(len(inputs[0])), OpenAttention(self.weights.dtype), inputs)
        )


def _run(block: Block, weights: Weights, batch: Batch, attention: Attention, inputs: Sequence[Floats]) -> Tensor:
    with memory_checked(), sdpa_kernel(_KERNELS):
        values = [torch.tensor(np.ascontiguousarray(x, np.float32), device=weights.home) for x in inputs]
        result: Tensor = block(TorchOps(weights, batch, attention), *values)
        return result


def _to_host(values: Tensor) -> Floats:
    with memory_checked():
        return values.contiguous().cpu().numpy()


def _candidates(hidden: Tensor, logits: Tensor, choice: Choice) -> Candidates:
    """Of one row. Only the tokens that could be among the best leave the device, and the host puts them in order."""
    ids = None
    if choice.top_k:
        also = torch.tensor(always_listed(choice), dtype=torch.long, device=logits.device)
        others = logits.index_fill(0, also, -torch.inf)
        allowed = torch.ones_like(logits, dtype=torch.bool)
        if choice.allowed is not None:
            allowed = torch.tensor(choice.allowed, device=logits.device)
        least = others.masked_fill(~allowed, -torch.inf).topk(min(choice.top_k, len(logits))).values[-1]
        listed = (~(others < least)).index_fill(0, also, True)  # a NaN stays listed
        places = (listed & allowed).nonzero()[:, 0]
        ids, logits = places.to(torch.int32).cpu().numpy(), logits[places]
    return rank(Candidates(ids, _to_host(logits), lambda: _to_host(hidden)), choice)


def default_dtype(device: str) -> str:
    """bfloat16 where the hardware multiplies it: from NVIDIA's Ampere on, and from macOS 14."""
    if device.startswith("cuda"):
        indices = range(torch.cuda.device_count()) if device == "cuda" else [torch.device(device).index]
        return "bfloat16" if all(torch.cuda.get_device_capability(i)[0] >= 8 for i in indices) else "float32"
    return "bfloat16" if device == "mps" and torch.backends.mps.is_macos_or_newer(14, 0) else "float32"


def _describe(home: torch.device, devices: Sequence[torch.device]) -> str:
    if home.type == "cpu":
        threads = torch.get_num_threads()
        return f"{threads} {'thread' if threads == 1 else 'threads'}"
    if set(devices) == {home}:
        return str(home)
    return " + ".join(
        f"{count} {'layer' if count == 1 else 'layers'} on {device}" for device, count in Counter(devices).items()
    )

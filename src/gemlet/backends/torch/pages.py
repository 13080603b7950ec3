"""Paged keys and values. A layer keeps all its pages in one tensor, so that one indexing op reaches any of them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gemlet.backends.base import PAGE_TOKENS, Bytes, KvType
from gemlet.model.spec import LayerSpec

_Q8_BLOCK = 32


def token_bytes(layer: LayerSpec, dtype: torch.dtype, kv_type: KvType) -> int:
    return sum(math.prod(shape) * kind.itemsize for shape, kind in _planes(layer, dtype, kv_type))


def _planes(layer: LayerSpec, dtype: torch.dtype, kv_type: KvType) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and types of what is stored for one token: its key and value, and for q8 their scales."""
    if kv_type == "f16":
        return [((2, layer.kv_heads, layer.head_dim), dtype)]
    block = math.gcd(layer.head_dim, _Q8_BLOCK)
    blocks = (2, layer.kv_heads, layer.head_dim // block)
    # bfloat16 scales have float32's range.
    return [((*blocks, block), torch.int8), ((*blocks, 1), torch.bfloat16)]


class LayerStore:
    """One layer's keys and values. A token's place is its page's slot times `PAGE_TOKENS`, plus its offset there."""

    def __init__(self, layer: LayerSpec, device: torch.device, dtype: torch.dtype, kv_type: KvType) -> None:
        self.device, self._dtype, self._quantised = device, dtype, kv_type == "q8"
        self.planes = [
            torch.zeros((0, *shape), dtype=kind, device=device) for shape, kind in _planes(layer, dtype, kv_type)
        ]

    def write(self, places: Tensor, k: Tensor, v: Tensor) -> None:
        both = torch.stack([k, v], dim=1)
        if self._quantised:
            blocks = both.reshape(len(both), *self.planes[0].shape[1:])
            scales = (blocks.abs().amax(-1, keepdim=True) / 127).bfloat16()
            # A NaN is lost from its block's integers, but stays in the scale.
            steps = (blocks / scales.float()).nan_to_num(0).round().clamp(-127, 127)
            self.planes[0][places], self.planes[1][places] = steps.to(torch.int8), scales
        else:
            self.planes[0][places] = both.to(self._dtype)

    def read(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, keys] to keys and values of [batch, keys, KV heads, head size]."""
        both, *scales = (plane.index_select(0, places.flatten()) for plane in self.planes)
        if self._quantised:
            both = (both.to(self._dtype) * scales[0].to(self._dtype)).flatten(3)
        k, v = torch.unflatten(both, 0, places.shape).unbind(2)
        return k, v


class Page:
    __slots__ = ("__weakref__", "_free", "slot")

    def __init__(self, slot: int, free: list[int]) -> None:
        self.slot, self._free = slot, free

    def __del__(self) -> None:
        # This may run on any thread, in the middle of anything, so it does only what is atomic.
        self._free.append(self.slot)


class PagePool:
    """The pages of one kind of layer. Its tensors grow when every slot is taken, and start afresh when none is."""

    def __init__(self, stores: Sequence[LayerStore]) -> None:
        self._stores = stores
        self._free: list[int] = []
        self._fresh: list[int] = []  # slots that still hold what their last page left
        self.slots = 0

    def new(self) -> Page:
        if self.slots and len(self._free) == self.slots:
            self.slots, self._free, self._fresh = 0, [], []
            for store in self._stores:
                store.planes = [plane[:0].clone() for plane in store.planes]
        if not self._free:
            self._free.append(self.slots)
            self.slots += 1
        page = Page(self._free.pop(), self._free)
        self._fresh.append(page.slot)
        return page

    def prepare(self) -> None:
        """Give every page its memory, zeroed: an exported page must carry nothing of another sequence."""
        if not self._fresh:
            return
        places = (np.unique(self._fresh)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
        on_device = {device: torch.tensor(places, device=device) for device in {store.device for store in self._stores}}
        for store in self._stores:
            for index, plane in enumerate(store.planes):
                if len(plane) < self.slots * PAGE_TOKENS:
                    # One tensor at a time, so that growing needs room for one layer twice, not for all.
                    grown = plane.new_empty(((self.slots + self.slots // 4) * PAGE_TOKENS, *plane.shape[1:]))
                    grown[: len(plane)].copy_(plane)
                    store.planes[index] = grown
                store.planes[index].index_fill_(0, on_device[store.device], 0)
        self._fresh.clear()

    def copy(self, page: Page) -> Page:
        new = self.new()
        for to, source in zip(self._parts(new), self._parts(page), strict=True):
            to.copy_(source)
        return new

    def export(self, page: Page) -> Bytes:
        return np.concatenate([part.flatten().view(torch.uint8).cpu().numpy() for part in self._parts(page)])

    def restore(self, data: Bytes) -> Page:
        page = self.new()
        parts = self._parts(page)
        sizes = [part.numel() * part.element_size() for part in parts]
        if len(data) != sum(sizes):
            raise ValueError(f"A page has {sum(sizes)} bytes, not {len(data)}.")
        for part, raw in zip(parts, np.split(data, np.cumsum(sizes)[:-1]), strict=True):
            part.copy_(torch.tensor(raw).view(part.dtype).view(part.shape))
        return page

    def _parts(self, page: Page) -> list[Tensor]:
        self.prepare()
        start = page.slot * PAGE_TOKENS
        return [plane[start : start + PAGE_TOKENS] for store in self._stores for plane in store.planes]

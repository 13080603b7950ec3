"""KV pages, cut from pools that never move, so that graphs and page tables can hold their addresses.

Within a page, each KV head of each layer has its keys and then its values, as [64 tokens, head size padded to 32].
In 8 bits each of those two is followed by its scales, a float32 for each 32 values.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gemlet.backends.base import PAGE_TOKENS, Bytes, StoredKv, token_bytes
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.memory import pool_bytes, pool_pages


class KvPlace(NamedTuple):
    card: Card
    kind: int
    offset: int  # in the card's part of a page
    heads: int
    dim: int
    type: StoredKv
    window: int | None

    @property
    def padded(self) -> int:
        return -(-self.dim // 32) * 32

    @property
    def head_bytes(self) -> int:
        return PAGE_TOKENS * token_bytes(1, self.dim, self.type)


class _Pool(NamedTuple):
    memory: dict[Card, Tensor]  # [pages, that card's bytes of a page]
    free: list[int]


class Page:
    __slots__ = ("__weakref__", "_pool", "_slot", "entries")

    def __init__(self, pool: _Pool) -> None:
        self._pool, self._slot = pool, pool.free.pop()
        self.entries = {card: part.data_ptr() for card, part in self.parts().items()}  # for page tables

    def parts(self) -> dict[Card, Tensor]:
        return {card: memory[self._slot] for card, memory in self._pool.memory.items()}

    def __del__(self) -> None:
        # This may run on any thread, in the middle of anything, so it does only what is atomic.
        self._pool.free.append(self._slot)


class Pages:
    """Of one kind of layer. A pool is added when all are full."""

    def __init__(self, kind: int, kv_type: StoredKv, spare: int = 1) -> None:
        """Empty pools are kept for `spare` pages."""
        self._kind, self._type, self._spare = kind, kv_type, spare
        self._sizes: dict[Card, int] = {}
        self._pools: list[_Pool] = []

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values())

    def place(self, card: Card, heads: int, dim: int, window: int | None) -> KvPlace:
        """Make room for one more layer, before any page exists."""
        place = KvPlace(card, self._kind, self._sizes.get(card, 0), heads, dim, self._type, window)
        self._sizes[card] = place.offset + heads * place.head_bytes
        return place

    def new(self) -> Page:
        """Zeroed, since attention reads whole blocks, and an exported page must carry nothing of another sequence."""
        page = self._take()
        for part in page.parts().values():
            part.zero_()
        return page

    def copy(self, page: Page) -> Page:
        new = self._take()
        for to, source in zip(new.parts().values(), page.parts().values(), strict=True):
            to.copy_(source)
        return new

    def export(self, page: Page) -> Bytes:
        data = torch.empty(self.bytes, dtype=torch.uint8, device="cpu")
        for to, source in zip(data.split_with_sizes(list(self._sizes.values())), page.parts().values(), strict=True):
            to.copy_(source)
        return data.numpy()

    def restore(self, data: Bytes) -> Page:
        if len(data) != self.bytes:
            raise ValueError(f"A page has {self.bytes} bytes, not {len(data)}.")
        page, sources = self._take(), torch.from_numpy(np.require(data, requirements="W"))
        for to, source in zip(page.parts().values(), sources.split_with_sizes(list(self._sizes.values())), strict=True):
            to.copy_(source)
        return page

    def drop_empty_pools(self, *, spare_too: bool = False) -> None:
        count = pool_pages(self.bytes) if self._pools else 1
        keep = 0 if spare_too else -(-self._spare // count)
        empty = [id(pool) for pool in self._pools if len(pool.free) == count][keep:]
        self._pools = [pool for pool in self._pools if id(pool) not in empty]

    def _take(self) -> Page:
        pool = next((pool for pool in self._pools if pool.free), None)
        if pool is None:
            count = pool_pages(self.bytes)
            for card in self._sizes:
                card.release_unused()  # cut from a larger cached block, a pool would keep the rest of that from use
            memory = {
                card: card.allocate(pool_bytes(count, size))[: count * size].view(count, size)
                for card, size in self._sizes.items()
            }
            pool = _Pool(memory, list(reversed(range(count))))
            self._pools.append(pool)
        return Page(pool)

"""What the engine asks of a back end."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import GemletError
from gemlet.formats.tensors import StoredTensor
from gemlet.model.adapter import LowRank
from gemlet.model.spec import LayerSpec, ModelSpec

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Bytes = NDArray[np.uint8]
Mask = NDArray[np.bool_]  # over the vocabulary: the tokens that are allowed
Hidden = Callable[[], Floats]  # brings a row's final hidden state to the host, for the few callers that need it

KvType = Literal["f16", "q8"]  # 16 bits a value (the back end's own float type on torch), or 8 with a scale per 32
StoredKv = Literal["f32", "f16", "q8"]

PAGE_TOKENS = 64

# Enough rows to make unpacking the weights negligible, few enough that a step is short and stays in cache.
NATIVE_STEP_ROWS = 192

# A model fits a GPU only if there is also room for the keys and values of this many tokens.
LEAST_CONTEXT = 4096

# The two kinds of layer. Each has its own pages, because local ones can let go of theirs.
GLOBAL, LOCAL = 0, 1

# Keys and values of PAGE_TOKENS positions, for all layers of one kind. Opaque; freed with its last reference.
Page = Any

# What an adapter changes in the matrices, in a back end's own form. Opaque.
Changes = Any

# A definition `block(ops, *inputs) -> value` that needs no tokens, such as one layer of a vision tower.
Block = Callable[..., Any]


class OutOfMemoryError(GemletError):
    """A device has no room just now, and stays usable."""


def stored_kv(kv_type: KvType, weight_types: Iterable[str]) -> StoredKv:
    """What the native back end stores. A float32 model is rounded nowhere else, so its keys and values are not."""
    return "f32" if kv_type == "f16" and set(weight_types) == {"F32"} else kv_type


def token_bytes(kv_heads: int, head_dim: int, kv_type: StoredKv) -> int:
    """One position's keys and values in one layer, on the native and cuda back ends.

    Heads are padded to 32 values, which in 8 bits share a float32 scale.
    """
    return 2 * kv_heads * -(-head_dim // 32) * {"f32": 128, "f16": 64, "q8": 36}[kv_type]


def kv_bytes_per_token(spec: ModelSpec, kv_type: StoredKv) -> list[int]:
    """By kind. Layers that read another's keys and values add nothing."""
    sizes = [0, 0]
    for layer in (spec.layers[index] for index in spec.kv_owners):
        sizes[kind_of(layer)] += token_bytes(layer.kv_heads, layer.head_dim, kv_type)
    return sizes


def halves_adapters(weight_types: Iterable[str]) -> bool:
    """Whether the native back end keeps an adapter's factors in float16. As above, a float32 model stays exact."""
    return set(weight_types) != {"F32"}


def kind_of(layer: LayerSpec) -> int:
    return LOCAL if layer.window else GLOBAL


class PageRun(NamedTuple):
    """Consecutive pages of one sequence: `pages[i]` starts at position `(first + i) * PAGE_TOKENS`."""

    first: int
    pages: Sequence[Page]


@dataclass(frozen=True)
class Batch:
    """The rows of one step, from any number of sequences, those that go deepest first."""

    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    owners: Ints  # [rows], indices into `tables`
    key_ranges: Ints  # [kind, 2, rows]: in layers of that kind a row sees the positions [low, high)
    tables: Sequence[Sequence[PageRun]]  # [sequence][kind]; no pages for a kind that the model lacks
    survivors: Sequence[int]  # [layers]: the leading rows that need each layer's output; never increases
    supplied_rows: Ints | None = None  # [rows]: the row of `supplied` that replaces a token's embedding, or -1
    supplied: Floats | None = None  # [any, width]
    changes: Sequence[Changes | None] = ()  # [sequence]; may be empty if none has an adapter


def open_batch(rows: int) -> Batch:
    """For a definition that takes arrays instead of tokens: one sequence, in which every row sees every row."""
    zeros, ranges = np.zeros(rows, np.int32), np.full((2, 2, rows), [[0], [rows]], np.int32)
    return Batch(zeros, np.arange(rows, dtype=np.int32), zeros, ranges, tables=(), survivors=())


class Penalties(NamedTuple):
    """A logit is divided by its factor if positive, else multiplied; then it loses its penalty and gains its bias."""

    ids: Ints  # no two the same
    factors: Floats
    penalties: Floats
    biases: Floats


class HeadRows(NamedTuple):
    """Rows of a tied head that an adapter replaces. A back end's own head still has the old ones."""

    ids: Ints  # rising
    rows: Floats
    logit_cap: float

    def correct(self, hidden: Floats, logits: Floats, ids: Ints | None = None) -> None:
        """Put right one row of the head's `logits`, which are those of `ids` or else of all tokens."""
        # Not `@`: a BLAS might wake threads of its own, which would fight the back end's.
        own = np.einsum("tw,w->t", self.rows, hidden)
        if cap := self.logit_cap:
            own = np.tanh(own / cap) * cap
        if ids is None:
            logits[self.ids] = own
        else:
            listed = np.isin(ids, self.ids)
            logits[listed] = own[self.ids.searchsorted(ids[listed])]


class Choice(NamedTuple):
    """What the sampler needs of one row: the `top_k` best allowed tokens, after penalties."""

    top_k: int  # 0 asks for every logit, before the mask and the penalties
    allowed: Mask | None = None
    penalties: Penalties | None = None
    head_rows: HeadRows | None = None


class Candidates(NamedTuple):
    """The best first, and the lower id first in a tie. A row that is not finite has a logit that is not."""

    ids: Ints | None  # None for the whole vocabulary, in its own order
    logits: Floats
    hidden: Hidden | None = None


class PageRoom(NamedTuple):
    """One card's memory for pages."""

    card: str
    free: int
    page_costs: Sequence[int]  # by kind: the bytes that one more page takes on this card

    def cost(self, pages: Sequence[int]) -> int:
        """Of so many pages of each kind."""
        return sum(count * cost for count, cost in zip(pages, self.page_costs, strict=True))


class StoredSketch(NamedTuple):
    """Where a shortlist's copy of the head lies on disk. Only the native back end has a use for one."""

    path: Path
    offset: int
    checksum: int


# A block that `Backend.attach` has prepared. It takes a step and the block's inputs, and returns all rows.
Attached = Callable[[Batch, Sequence[Floats]], Floats]


class BlockRunner(Protocol):
    def run(self, block: Block, *inputs: Floats) -> Floats:
        """Apply `block` to arrays of `[rows, width]`. In its attention, every row sees every row."""


class Backend(Protocol):
    """Not thread-safe: the engine makes one call at a time."""

    spec: ModelSpec
    description: str  # for people, such as "native avx2, 2 threads"
    numerics: str  # equal for two back ends only if one may go on from the other's pages
    step_rows: int  # how many rows in a step use this back end well
    survives_fork: bool
    kv_type: str  # as stored
    page_bytes: list[int]  # by kind; 0 for a kind that the model lacks

    @property
    def shortlisted(self) -> bool:
        """Whether its candidates come from a shortlist."""

    @property
    def run_ahead(self) -> Callable[[Sequence[int]], None] | None:
        """Takes a hint that the next step is the last one again, a position further on and with these tokens."""

    def close(self) -> None:
        """Give back its memory, though others may still refer to it. Only what describes it may be used afterwards."""

    def page_rooms(self) -> list[PageRoom]:
        """What is free now on each card that limits its pages. The first is the one that block runners use."""

    def new_page(self, kind: int) -> Page: ...

    def copy_page(self, kind: int, page: Page) -> Page: ...

    def export_page(self, kind: int, page: Page) -> Bytes:
        """`page_bytes[kind]` bytes, which may be a view of the page."""

    def import_page(self, kind: int, data: Bytes) -> Page:
        """A copy of `data`, which the caller may overwrite as soon as this returns."""

    def adapt(self, matrices: Mapping[str, LowRank]) -> Changes:
        """Prepare an adapter's matrices, for `Batch.changes`."""

    def step(self, batch: Batch, choices: Sequence[Choice]) -> list[Candidates]:
        """Write the rows' keys and values, and answer a choice for each of the `survivors[-1]` leading rows."""

    def forward(self, batch: Batch) -> Floats:
        """A step that returns the final hidden states instead. With `logits` it scores text; replies never use it."""

    def logits(self, hidden: Floats) -> Floats: ...

    def block_runner(self, tensors: Mapping[str, StoredTensor], roundable: Container[str] = ()) -> BlockRunner:
        """Run other definitions on the same device. Each weight is read when a block first uses it, and kept.

        The matrices named in `roundable` may be multiplied a little less exactly, if that is faster.
        """

    def attach(self, block: Block, tensors: Mapping[str, StoredTensor], widths: Sequence[int]) -> Attached:
        """Prepare a block with weights of its own and inputs of `widths`, as part of a draft model.

        It may also `embed` with this model's table and `attend` over this model's layers, counted from the end (-1).
        """

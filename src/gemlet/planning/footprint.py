"""Peak memory on the native back end as a function of context, from the engine's own layout of pages."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gemlet.backends.base import GLOBAL, LOCAL, NATIVE_STEP_ROWS, PAGE_TOKENS, StoredKv, kv_bytes_per_token
from gemlet.engine.cache.pages import held_pages
from gemlet.engine.snapshot_policy import REWIND, pinned_pages
from gemlet.model.spec import ModelSpec
from gemlet.planning.sizes import GIB, MIB

MOST_TOKENS = 1 << 30

# Measured: the interpreter with its libraries, and the tokenizer for each entry of the vocabulary. The library that
# reads a tokenizer.json keeps every merge. Gemma's is read without it, and its figure is the peak while reading.
_INTERPRETER = 38 * MIB
_GGUF_ENTRY, _JSON_ENTRY, _GEMMA_JSON_ENTRY = 120, 680, 500


def store_budget(spare: int) -> int:
    """The memory that the prefix store may hold."""
    return min(GIB, max(0, spare) // 4)


class Parts(NamedTuple):
    """Bytes that add up to the peak."""

    weights: int
    global_pages: int
    local_pages: int
    prefix_store: int
    workspace: int
    runtime: int


@dataclass(frozen=True)
class Footprint:
    spec: ModelSpec
    weights: int  # resident bytes
    memory: int  # what the process may use; the prefix store sizes itself by it
    kv_type: StoredKv = "f16"
    streams: int = 1  # each at the full context, sharing nothing
    is_gguf: bool = True
    step_rows: int = NATIVE_STEP_ROWS
    image_workspace: int = 0
    tokenizers: int = 1  # an adapter with terms or a template has its own

    @cached_property
    def bytes_per_token(self) -> list[int]:
        return kv_bytes_per_token(self.spec, self.kv_type)

    @cached_property
    def _window(self) -> int:
        return self.spec.window or 0

    def kv(self, context: int) -> list[int]:
        """By kind, the keys and values that the next token can see, before any rounding to pages."""
        tokens = {GLOBAL: context, LOCAL: min(context, self._window)}
        return [self.streams * size * tokens[kind] for kind, size in enumerate(self.bytes_per_token)]

    def kv_without_windows(self, context: int) -> int:
        return self.streams * sum(self.bytes_per_token) * context

    @cached_property
    def runtime(self) -> int:
        entry = (
            _GGUF_ENTRY if self.is_gguf else _GEMMA_JSON_ENTRY if self.spec.family.vocabulary.is_gemma else _JSON_ENTRY
        )
        return _INTERPRETER + self.tokenizers * entry * self.spec.vocab_size

    @cached_property
    def workspace(self) -> int:
        """A step's activations and logits. Layers of one shape reuse each other's slots."""
        spec = self.spec
        shapes = {(layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim) for layer in spec.layers}
        floats = 5 * spec.width + sum(3 * queries + 4 * keys for queries, keys in shapes)
        floats += sum({layer.ffn for layer in spec.layers})
        if spec.altup:
            floats += 3 * spec.altup.streams * spec.width
        if spec.experts:
            floats += spec.experts.chosen * (2 * spec.width + spec.experts.ffn)
        return 4 * (self.step_rows * floats + (self.streams + 2) * spec.vocab_size) + self.image_workspace

    @cached_property
    def spare(self) -> int:
        """What the weights and the fixed costs leave for keys and values; negative if they do not fit."""
        return self.memory - self.weights - self.workspace - self.runtime

    @cached_property
    def store_budget(self) -> int:
        return store_budget(self.spare)

    def parts(self, context: int) -> Parts:
        global_page, local_page = (self.streams * PAGE_TOKENS * self.bytes_per_token[kind] for kind in (GLOBAL, LOCAL))
        whole, held = held_pages(self.spec.window, context, REWIND, self.step_rows)
        pinned = local_page * pinned_pages(context, held, NATIVE_STEP_ROWS)  # an image does not change the intervals
        # Snapshots hold the global pages too, which use up the store's budget but are already counted. The last
        # one that fits the budget stays.
        budget = self.store_budget
        room = max(budget - whole * global_page, min(budget, held * local_page))
        return Parts(
            weights=self.weights,
            global_pages=whole * global_page,
            local_pages=held * local_page,
            prefix_store=min(pinned, room),
            workspace=self.workspace,
            runtime=self.runtime,
        )

    def total(self, context: int) -> int:
        return sum(self.parts(context))

    def fits(self, context: int) -> bool:
        return self.total(context) <= self.memory

    def longest_context(self, most: int = MOST_TOKENS) -> int:
        """The most tokens a stream, up to `most`, that fit in `memory`; 0 if none do."""
        return bisect_right(range(1, most + 1), False, key=lambda context: not self.fits(context))

"""The arithmetic: peak memory as a function of context. It mirrors the engine and the native back end."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, StoredKv, kind_of, token_bytes
from gemlet.engine.snapshot_policy import MOST_INTERVALS, REWIND, interval_for
from gemlet.model.spec import LayerSpec, ModelSpec
from gemlet.planning.sizes import GIB, MIB

STEP_ROWS = 192  # the native back end's, which planning does not load
MOST_TOKENS = 1 << 30

# Measured: the interpreter with its libraries, and the tokenizer for each entry of the vocabulary. The library that
# reads a tokenizer.json keeps every merge. Gemma's is read without it, and its figure is the peak while reading.
_INTERPRETER = 38 * MIB
_GGUF_ENTRY, _JSON_ENTRY, _GEMMA_JSON_ENTRY = 120, 680, 500


def layer_bytes(layer: LayerSpec, kv_type: StoredKv) -> int:
    """One position's keys and values."""
    return token_bytes(layer.kv_heads, layer.head_dim, kv_type)


def store_budget(spare: int) -> int:
    """The memory that the prefix store may hold."""
    return min(GIB, max(0, spare) // 4)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def held_pages(spec: ModelSpec, context: int, step_rows: int) -> tuple[int, int]:
    """By kind, the most pages that one sequence holds on its way to `context`."""
    # A sequence keeps room to rewind, writes a step before the window moves, and need not start at a page's edge.
    return _pages(context), min(_pages(context), _pages((spec.window or 0) + REWIND + step_rows) + 1)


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
    step_rows: int = STEP_ROWS
    image_workspace: int = 0
    tokenizers: int = 1  # an adapter with terms or a template has its own

    @cached_property
    def bytes_per_token(self) -> list[int]:
        """By kind. Layers that read another's keys and values add nothing."""
        sizes = [0, 0]
        for index in self.spec.kv_owners:
            sizes[kind_of(self.spec.layers[index])] += layer_bytes(self.spec.layers[index], self.kv_type)
        return sizes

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
        whole, held = held_pages(self.spec, context, self.step_rows)
        # The snapshot at each interval pins as much again. Once they are thinned out, the latest is an extra one.
        interval = interval_for(STEP_ROWS)  # by the back end's own steps, which an image does not change
        passed = (context - 1) // interval
        points = min(passed, MOST_INTERVALS + (passed > 2 * MOST_INTERVALS))
        since = whole - _pages(points * interval)
        pinned = local_page * (min(whole, points * held + min(held, since)) - held)
        # Points hold the global pages too, which use up the store's budget but are already counted. The last point
        # that fits the budget stays.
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

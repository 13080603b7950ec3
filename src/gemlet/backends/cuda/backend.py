"""A model on NVIDIA's GPUs."""

import gc
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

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
    OutOfMemoryError,
    PageRoom,
    PageRun,
    StoredKv,
    kind_of,
    open_batch,
)
from gemlet.backends.candidates import rank_rows
from gemlet.backends.cuda import memory
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.inputs import check_step
from gemlet.backends.cuda.pages import KvPlace, Page, Pages
from gemlet.backends.cuda.program import Program
from gemlet.backends.cuda.run_ahead import Ahead
from gemlet.backends.cuda.steps import Results
from gemlet.backends.cuda.weights import Weights
from gemlet.backends.cuda.workspace import Workspace
from gemlet.backends.recorder import PlaceKv, Recorder, Traced
from gemlet.backends.torch.placement import memory_checked
from gemlet.formats.tensors import StoredTensor
from gemlet.model.adapter import LowRank
from gemlet.model.decoder import decode, head
from gemlet.model.spec import ModelSpec

# Part of `numerics`. It changes with the layout of a page, or with what the kernels write there.
_PAGE_VERSION = 1


class CudaBackend:
    survives_fork = False
    shortlisted = False

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, StoredTensor],
        cards: Sequence[Card],
        *,
        kv_type: KvType = "f16",
        dtype: str | None = None,
    ) -> None:
        """`cards` are that of what belongs to no layer, and then that of each layer."""
        dtype = memory.product_type(dtype, (tensor.type for tensor in tensors.values()))
        home, *self._cards = cards
        stored = memory.kv_on_card(kv_type, dtype)
        self.spec, self.step_rows = spec, memory.step_rows(spec)
        self.description = f"cuda {dtype}, {_describe(home, self._cards)}"
        self.kv_type: str = stored
        self.numerics = f"cuda {_PAGE_VERSION} {dtype} {stored}"
        # Each step of a long prompt lets go of as many local pages as it takes.
        self._pages = [Pages(GLOBAL, stored), Pages(LOCAL, stored, spare=self.step_rows // PAGE_TOKENS)]
        self._places = {index: self._place(index) for index in spec.kv_owners}
        self.page_bytes = [pages.bytes for pages in self._pages]
        self._kinds = [kind for kind, size in enumerate(self.page_bytes) if size]
        self.weights = Weights(tensors, getattr(torch, dtype), home, self._cards)
        with memory_checked():
            self.weights.load_all()
            home.release_unused()
            self._workspaces = {card: Workspace(card, memory.workspace_bytes(spec)) for card in dict.fromkeys(cards)}
        self._ahead: Ahead | None = None
        self.decoder = self._record(Recorder(self.weights, self._place_of))
        recorder = Recorder(self.weights)
        self._head = Program(recorder, head(recorder, spec, recorder.input(spec.width)).node, self._workspaces)

    def close(self) -> None:
        cards = list(self._workspaces)
        for card in cards:
            card.synchronize()  # a step that ran ahead may still be using the memory
        del self.weights, self.decoder, self._head, self._ahead, self._pages, self._places, self._workspaces
        gc.collect()  # programs and their graphs may refer to each other
        cards[0].release_unused()

    def new_page(self, kind: int) -> Page:
        return self._made(self._pages[kind].new)

    def copy_page(self, kind: int, page: Page) -> Page:
        return self._made(lambda: self._pages[kind].copy(page))

    def export_page(self, kind: int, page: Page) -> Bytes:
        return self._pages[kind].export(page)

    def import_page(self, kind: int, data: Bytes) -> Page:
        return self._made(lambda: self._pages[kind].restore(data))

    def page_rooms(self) -> list[PageRoom]:
        shares = {card: [0, 0] for card in self._workspaces}
        for place in self._places.values():
            shares[place.card][place.kind] += place.heads * place.head_bytes
        return [
            PageRoom(str(card.device), card.free_bytes(), memory.page_costs(share, self.page_bytes))
            for card, share in shares.items()
        ]

    def adapt(self, matrices: Mapping[str, LowRank]) -> Program:
        """An adapter is a program of its own over the same weights, so that its products are fused like any others."""
        with memory_checked():
            recorder = _AdaptingRecorder(self.weights, matrices, self._place_of)
        return self._record(recorder)

    def step(self, batch: Batch, choices: Sequence[Choice]) -> list[Candidates]:
        # The head on the card does not have the rows that an adapter replaces.
        asked = [each if 0 < each.top_k <= memory.MOST_TOP_K and not each.head_rows else None for each in choices]
        hidden, found = self.choose(batch, asked if len(asked) <= memory.MOST_CHOSEN_ROWS else ())
        return rank_rows(hidden, choices, self.logits, {}, {row: each for row, each in enumerate(found) if each})

    def forward(self, batch: Batch) -> Floats:
        return self.choose(batch, ())[0]

    def choose(self, batch: Batch, choices: Sequence[Choice | None]) -> Results:
        """One graph, and one copy back: the hidden states, and the candidates of the rows that have a choice."""
        programs = [changes or self.decoder for changes in batch.changes] or [self.decoder]
        program = programs[0] if len(set(programs)) == 1 else None
        ahead, self._ahead = self._ahead, None
        if ahead and program and (results := ahead.results_for(program, batch, choices)):
            self._ahead = ahead
            return results
        check_step(batch, self.spec.vocab_size, self._kinds)
        with memory_checked():
            if not program:
                return self._run_apart(batch, choices, programs)
            step = program.start(batch, [len(batch.tokens), *batch.survivors], (), choices)
        ahead = Ahead(step, program, batch, choices, self.spec.window)
        hidden, found = step.wait()
        self._ahead = ahead
        return hidden, found or [None] * len(choices)

    def run_ahead(self, tokens: Sequence[int]) -> None:
        # An adapter's own terms lie beyond the table, and their embeddings come with a step.
        if self._ahead and max(tokens) < self.spec.vocab_size:
            self._ahead.start(tokens)

    def logits(self, hidden: Floats) -> Floats:
        logits = np.empty((len(hidden), self.spec.vocab_size), np.float32)
        with memory_checked():
            for first in range(0, len(hidden), memory.MOST_CHOSEN_ROWS):
                part = hidden[first : first + memory.MOST_CHOSEN_ROWS]
                logits[first : first + len(part)] = self._head.run(open_batch(len(part)), [len(part)], [part])[0]
        return logits

    def block_runner(self, tensors: Mapping[str, StoredTensor], roundable: Container[str] = ()) -> "CudaBlockRunner":
        weights = Weights(tensors, self.weights.dtype, self.weights.home)
        return CudaBlockRunner(
            weights, self._workspaces[weights.home], "f32" if weights.dtype is torch.float32 else "f16"
        )

    def attach(self, block: Block, tensors: Mapping[str, StoredTensor], widths: Sequence[int]) -> Attached:
        weights, layers = Weights(tensors, self.weights.dtype, self.weights.home), self.spec.layers
        weights.matrices["embedding"] = self.weights.matrix("embedding")
        recorder = Recorder(weights)
        recorder.places = {index - len(layers): self._places[layer.kv_source] for index, layer in enumerate(layers)}
        with memory_checked():
            program = Program(recorder, block(recorder, *map(recorder.input, widths)).node, self._workspaces)

        def run(batch: Batch, inputs: Sequence[Floats]) -> Floats:
            check_step(batch, self.spec.vocab_size, self._kinds)
            with memory_checked():
                return program.run(batch, [len(batch.tokens)], inputs)[0]

        return run

    def _place(self, index: int) -> KvPlace:
        layer = self.spec.layers[index]
        return self._pages[kind_of(layer)].place(self._cards[index], layer.kv_heads, layer.head_dim, layer.window)

    def _place_of(self, layer: int, heads: int, dim: int) -> KvPlace:
        return self._places[layer]

    def _made(self, make: Callable[[], Page]) -> Page:
        for pages in self._pages:
            pages.drop_empty_pools()
        with suppress(OutOfMemoryError), memory_checked():
            return make()
        for pages in self._pages:
            pages.drop_empty_pools(spare_too=True)
        with memory_checked():
            return make()

    def _record(self, recorder: Recorder) -> Program:
        hidden = decode(recorder, self.spec)
        logits = head(recorder, self.spec, hidden)
        return Program(recorder, hidden.node, self._workspaces, len(self.spec.layers) + 1, logits.node)

    def _run_apart(self, batch: Batch, choices: Sequence[Choice | None], programs: Sequence[Program]) -> Results:
        """The rows of each adapter make a step of their own. `programs` go with the sequences."""
        hidden = np.empty((batch.survivors[-1], self.spec.width), np.float32)
        found: dict[int, Candidates | None] = {}
        for program in dict.fromkeys(programs):
            rows = np.flatnonzero(np.array([each is program for each in programs])[batch.owners])
            part = replace(
                batch,
                tokens=batch.tokens[rows],
                positions=batch.positions[rows],
                owners=batch.owners[rows],
                key_ranges=batch.key_ranges[:, :, rows],
                survivors=rows.searchsorted(batch.survivors).tolist(),
            )
            if batch.supplied is not None and batch.supplied_rows is not None:
                sources = batch.supplied_rows[rows]
                renumbered = np.where(sources >= 0, (sources >= 0).cumsum() - 1, -1).astype(np.int32)
                part = replace(part, supplied_rows=renumbered, supplied=batch.supplied[sources[sources >= 0]])
            wanted = rows[: part.survivors[-1]].tolist()
            own = [choices[row] for row in wanted] if choices else ()
            hidden[wanted], candidates = program.run(part, [len(rows), *part.survivors], (), own)
            found.update(zip(wanted, candidates, strict=False))
        return hidden, [found.get(row) for row in range(len(choices))]


class _AdaptingRecorder(Recorder):
    def __init__(self, weights: Weights, changes: Mapping[str, LowRank], place_kv: PlaceKv) -> None:
        super().__init__(weights, place_kv)
        self._factors = {name: weights.factors(name, change) for name, change in changes.items()}

    def linear(self, x: Traced, weight: str) -> Traced:
        product = super().linear(x, weight)
        if weight not in self._factors:
            return product
        a, b = self._factors[weight]
        return self.add(product, self.product(self.product(x, a), b))


class CudaBlockRunner:
    def __init__(self, weights: Weights, workspace: Workspace, kv_type: StoredKv) -> None:
        self.weights, self._workspace, self._kv_type = weights, workspace, kv_type

    def run(self, block: Block, *inputs: Floats) -> Floats:
        card, pages, rows = self._workspace.card, Pages(GLOBAL, self._kv_type), len(inputs[0])
        recorder = Recorder(self.weights, lambda layer, heads, dim: pages.place(card, heads, dim, None))
        with memory_checked():
            result = block(recorder, *(recorder.input(x.shape[1]) for x in inputs))
            run = PageRun(0, [pages.new() for _ in range(0, rows, PAGE_TOKENS)] if pages.bytes else [])
            batch = replace(open_batch(rows), tables=[[run]])
            return Program(recorder, result.node, {card: self._workspace}).run(batch, [rows], inputs)[0]


def _describe(home: Card, cards: Sequence[Card]) -> str:
    if set(cards) == {home}:
        return f"{home.name} ({home.device})"
    return " + ".join(f"{count} of the layers on {card.device}" for card, count in Counter(cards).items())

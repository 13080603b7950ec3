"""A model on the native executor."""

from collections.abc import Container, Mapping, Sequence
from functools import partial

import numpy as np

from gemlet.backends.base import (
    NATIVE_STEP_ROWS,
    Attached,
    Batch,
    Block,
    Bytes,
    Candidates,
    Choice,
    Floats,
    KvType,
    PageRoom,
    StoredSketch,
    halves_adapters,
    kind_of,
    stored_kv,
)
from gemlet.backends.candidates import rank_rows
from gemlet.backends.native import _core
from gemlet.backends.native.adapter import pack_adapter
from gemlet.backends.native.blocks import NativeBlockRunner
from gemlet.backends.native.graph import NativeRecorder
from gemlet.backends.native.shortlist import Shortlist
from gemlet.backends.native.targets import choose_kernels, kv_layout
from gemlet.backends.native.weights import Weights, reading_weights
from gemlet.errors import CheckpointError
from gemlet.formats.tensors import StoredTensor
from gemlet.model.adapter import LowRank
from gemlet.model.decoder import decode, head
from gemlet.model.spec import ModelSpec
from gemlet.system import usable_cores


class NativeBackend:
    step_rows = NATIVE_STEP_ROWS
    survives_fork = True
    run_ahead = None

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, StoredTensor],
        threads: int | None = None,
        kv_type: KvType = "f16",
        sketch: StoredSketch | None = None,
    ) -> None:
        kernels, threads = choose_kernels(), threads or usable_cores()
        self.spec, self._kernels = spec, kernels
        self.description = f"native {kernels}, {threads} {'thread' if threads == 1 else 'threads'}"
        stored = stored_kv(kv_type, (tensor.type for tensor in tensors.values()))
        self.kv_type: str = stored
        self._kv_type = kv_layout(kernels, stored)
        self.numerics = f"native {kernels} {self._kv_type.name.lower()}"
        self.page_bytes = [0, 0]
        self._halves = halves_adapters(tensor.type for tensor in tensors.values())
        self._executor = _core.Executor(kernels, threads)
        self.weights = Weights(tensors, self._executor)
        try:
            recorder = NativeRecorder(self.weights, self._place_kv)
            self._decoder = recorder.program(decode(recorder, spec), levels=len(spec.layers) + 1)
            self._places = recorder.places
            recorder = NativeRecorder(self.weights)
            program = recorder.program(head(recorder, spec, recorder.input(spec.width)))
        except ValueError as error:
            raise CheckpointError(f"The native back end cannot run this model: {error}.") from None
        self._head = partial(
            _run_head, self._executor, program
        )  # not a method: a cycle would delay freeing the weights
        self.shortlist = self.read_shortlist(sketch) if sketch else None

    @property
    def shortlisted(self) -> bool:
        return self.shortlist is not None

    def read_shortlist(self, sketch: StoredSketch) -> Shortlist | None:
        """None if the file is damaged or has gone."""
        shortlist = Shortlist(self.spec, self.weights, self._head)
        return shortlist if shortlist.read(sketch) else None

    def close(self) -> None:
        self.shortlist = None
        del self.weights, self._decoder, self._head, self._executor

    def page_rooms(self) -> list[PageRoom]:
        return []

    def new_page(self, kind: int) -> _core.Buffer:
        return _core.Buffer(self.page_bytes[kind])

    def copy_page(self, kind: int, page: _core.Buffer) -> _core.Buffer:
        return self.import_page(kind, page.bytes())

    def export_page(self, kind: int, page: _core.Buffer) -> Bytes:
        return page.bytes()

    def import_page(self, kind: int, data: Bytes) -> _core.Buffer:
        page = self.new_page(kind)
        page.bytes()[:] = data
        return page

    def adapt(self, matrices: Mapping[str, LowRank]) -> _core.Adapter:
        return pack_adapter(matrices, self.weights, half=self._halves)

    def step(self, batch: Batch, choices: Sequence[Choice]) -> list[Candidates]:
        hidden = self.forward(batch)
        listed = self.shortlist.lists(hidden, choices) if self.shortlist else {}
        return rank_rows(hidden, choices, self.logits, listed, {})

    def forward(self, batch: Batch) -> Floats:
        hidden = np.empty((batch.survivors[-1], self.spec.width), np.float32)
        with reading_weights():
            self._executor.run(
                self._decoder,
                hidden,
                [len(batch.tokens), *batch.survivors],
                [],
                batch.tokens,
                batch.positions,
                batch.owners,
                batch.key_ranges,
                batch.tables,
                batch.supplied_rows,
                batch.supplied,
                batch.changes,
            )
        return hidden

    def logits(self, hidden: Floats) -> Floats:
        return self._head(hidden)

    def block_runner(self, tensors: Mapping[str, StoredTensor], roundable: Container[str] = ()) -> NativeBlockRunner:
        return NativeBlockRunner(tensors, self._executor, roundable, kv_layout(self._kernels, "f16"))

    def attach(self, block: Block, tensors: Mapping[str, StoredTensor], widths: Sequence[int]) -> Attached:
        weights, layers = Weights(tensors, self._executor), self.spec.layers
        weights.matrices["embedding"] = self.weights.matrix("embedding")
        recorder = NativeRecorder(weights)
        recorder.places = {index - len(layers): self._places[layer.kv_source] for index, layer in enumerate(layers)}
        program = recorder.program(block(recorder, *map(recorder.input, widths)))

        def run(batch: Batch, inputs: Sequence[Floats]) -> Floats:
            result = np.empty((len(batch.tokens), program.result_width), np.float32)
            step = (batch.tokens, batch.positions, batch.owners, batch.key_ranges, batch.tables)
            self._executor.run(program, result, [len(result)], inputs, *step)
            return result

        return run

    def _place_kv(self, layer: int, heads: int, dim: int) -> _core.KvPlace:
        kind = kind_of(self.spec.layers[layer])
        place = _core.KvPlace(kind, self.page_bytes[kind], heads, dim, self._kv_type)
        self.page_bytes[kind] += heads * _core.kv_head_bytes(self._kv_type, dim)
        return place


def _run_head(executor: _core.Executor, program: _core.Program, hidden: Floats) -> Floats:
    logits = np.empty((len(hidden), program.result_width), np.float32)
    executor.run(program, logits, [len(hidden)], [hidden])
    return logits

"""A model on the native executor."""

from collections.abc import Mapping, Sequence

import numpy as np

from gemlet.backends.base import Attached, Batch, Block, Bytes, Floats, KvType, halves_adapters, kind_of, stored_kv
from gemlet.backends.native import _core
from gemlet.backends.native.adapter import pack_adapter
from gemlet.backends.native.blocks import NativeBlockRunner
from gemlet.backends.native.graph import NativeRecorder
from gemlet.backends.native.targets import choose_kernels
from gemlet.backends.native.weights import Weights, reading_weights
from gemlet.errors import CheckpointError
from gemlet.formats.tensors import StoredTensor
from gemlet.model.adapter import LowRank
from gemlet.model.decoder import decode, head
from gemlet.model.spec import ModelSpec
from gemlet.system import usable_cores


class NativeBackend:
    # Enough rows to make unpacking the weights negligible, few enough that a step is short and stays in cache.
    step_rows = 192
    survives_fork = True

    def __init__(
        self, spec: ModelSpec, tensors: Mapping[str, StoredTensor], threads: int | None = None, kv_type: KvType = "f16"
    ) -> None:
        kernels, threads = choose_kernels(), threads or usable_cores()
        self.spec = spec
        self.description = f"native {kernels}, {threads} thread{'s' * (threads > 1)}"
        stored = stored_kv(kv_type, (tensor.type for tensor in tensors.values()))
        self.numerics = f"native {kernels} {stored}"
        self.page_bytes = [0, 0]
        self._halves = halves_adapters(tensor.type for tensor in tensors.values())
        self._kv_type = _core.KvType[stored.upper()]
        self._executor = _core.Executor(kernels, threads)
        self.weights = Weights(tensors, self._executor)
        try:
            recorder = NativeRecorder(self.weights, self._place_kv)
            self._decoder = recorder.program(decode(recorder, spec), levels=len(spec.layers) + 1)
            self._places = recorder.places
            recorder = NativeRecorder(self.weights)
            self._head = recorder.program(head(recorder, spec, recorder.input(spec.width)))
        except ValueError as error:
            raise CheckpointError(f"The native back end cannot run this model: {error}.") from None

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
        logits = np.empty((len(hidden), self.spec.vocab_size), np.float32)
        self._executor.run(self._head, logits, [len(hidden)], [hidden])
        return logits

    def block_runner(self, tensors: Mapping[str, StoredTensor]) -> NativeBlockRunner:
        return NativeBlockRunner(tensors, self._executor)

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

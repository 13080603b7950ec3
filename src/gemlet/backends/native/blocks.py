"""Running definitions that take arrays instead of tokens."""

from collections.abc import Container, Mapping
from typing import cast

import numpy as np

from gemlet.backends.base import GLOBAL, PAGE_TOKENS, Block, Floats
from gemlet.backends.native import _core
from gemlet.backends.native.graph import NativeRecorder
from gemlet.backends.native.weights import Weights, reading_weights
from gemlet.backends.recorder import Function, Matrix, Traced
from gemlet.formats.tensors import StoredTensor


class _BlockRecorder(NativeRecorder):
    def product(self, x: Traced, matrix: Matrix) -> Traced:
        if cast(_core.Matrix, matrix).int16:
            x = self._rounded(Function.RoundToInt16, x)
        return super().product(x, matrix)


class NativeBlockRunner:
    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        executor: _core.Executor,
        roundable: Container[str] = (),
        kv_type: _core.KvType = _core.KvType.F16,
    ) -> None:
        """`roundable` is as for `Weights`."""
        self._executor, self._kv_type = executor, kv_type
        self.weights = Weights(tensors, executor, roundable)

    def run(self, block: Block, *inputs: Floats, kv_type: _core.KvType | None = None, fuse: bool = True) -> Floats:
        page_bytes, kv_type = 0, kv_type or self._kv_type

        def place_kv(layer: int, heads: int, dim: int) -> _core.KvPlace:
            nonlocal page_bytes
            offset, page_bytes = page_bytes, page_bytes + heads * _core.kv_head_bytes(kv_type, dim)
            return _core.KvPlace(GLOBAL, offset, heads, dim, kv_type)

        # Recording a block costs microseconds, so nothing but the weights is kept between runs.
        recorder = _BlockRecorder(self.weights, place_kv)
        program = recorder.program(block(recorder, *(recorder.input(x.shape[1]) for x in inputs)), fuse=fuse)

        rows = len(inputs[0])
        pages = [_core.Buffer(page_bytes) for _ in range(0, rows, PAGE_TOKENS)]
        key_ranges = np.zeros((2, 2, rows), np.int32)
        key_ranges[:, 1] = rows
        result = np.empty((rows, program.result_width), np.float32)
        with reading_weights():
            self._executor.run(
                program,
                result,
                [rows],
                [np.ascontiguousarray(x, np.float32) for x in inputs],
                positions=np.arange(rows, dtype=np.int32),
                owners=np.zeros(rows, np.int32),
                key_ranges=key_ranges,
                tables=[[(0, pages), (0, [])]],
            )
        return result

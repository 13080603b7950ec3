"""Tensors in a scratch folder, and one kernel set to run on them."""

import functools
from pathlib import Path

import numpy as np

from gemlet.backends.native import _core
from gemlet.backends.native.blocks import NativeBlockRunner
from gemlet.backends.native.graph import NativeRecorder
from gemlet.backends.native.weights import Weights
from gemlet.formats.tensors import OpenFile, StoredTensor
from tests.backends.native import oracles


class Rig:
    def __init__(self, kernels: str, folder: Path) -> None:
        self.rng = np.random.default_rng(0)
        self.tensors: dict[str, StoredTensor] = {}
        self.executor = functools.cache(lambda threads=1: _core.Executor(kernels, threads))
        self._folder = folder

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def store(self, name: str, kind: str, shape: tuple[int, ...], stored: np.ndarray, **details) -> None:
        path = self._folder / name
        path.unlink(missing_ok=True)
        path.write_bytes(b"odd" + stored.tobytes())
        self.tensors[name] = StoredTensor(OpenFile(path), 3, kind, shape, **details)

    def vector(self, name: str, width: int) -> np.ndarray:
        values = self.normal(width)
        self.store(name, "F32", (width,), values)
        return values

    def matrix(self, name: str, kind: str, *shape: int, **options) -> np.ndarray:
        """Store a random matrix, or a stack of them, and return what the gguf package reads it as."""
        stored = oracles.random_bytes(self.rng, kind, int(np.prod(shape[:-1])), shape[-1], **options)
        self.store(name, kind, shape, stored)
        return oracles.decoded(kind, stored).reshape(shape)

    def runner(self, threads: int = 1) -> NativeBlockRunner:
        return NativeBlockRunner(self.tensors, self.executor(threads))

    def run(self, block, *inputs: np.ndarray, threads: int = 1, **options) -> np.ndarray:
        return self.runner(threads).run(block, *inputs, **options)

    def recorder(self, place_kv=None) -> NativeRecorder:
        return NativeRecorder(Weights(self.tensors, self.executor()), place_kv)

    def step(self, program, rows: int, inputs=(), threads: int = 1, **step) -> np.ndarray:
        """For what a block cannot express: tokens, key ranges and pages that last."""
        result = np.empty((rows, program.result_width), np.float32)
        self.executor(threads).run(program, result, [rows], list(inputs), **step)
        return result

"""Choosing the kernels for this CPU."""

import functools
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np

from gemlet.backends.base import Floats
from gemlet.backends.native import _core
from gemlet.backends.native.blocks import NativeBlockRunner
from gemlet.backends.native.recorder import Recorder, Traced
from gemlet.checkpoint.stored import BLOCKS, OpenFile, StoredTensor
from gemlet.errors import GemletError

# These are compared with independent references on every run of the tests. Others prove themselves at load.
_ALWAYS_TESTED = ("avx2", "portable")


def choose_kernels() -> str:
    supported = _core.supported_kernels()
    if forced := os.environ.get("GEMLET_KERNELS"):
        if forced not in supported:
            raise GemletError(f"GEMLET_KERNELS is {forced!r}, but this CPU runs only {', '.join(supported)}.")
        return forced
    return next(name for name in supported if name in _ALWAYS_TESTED or passes_self_check(name))


@functools.cache
def passes_self_check(kernels: str) -> bool:
    """Whether `kernels` agree with the portable ones on every tensor type, tile and KV type."""
    try:
        tensors = _sample_tensors()
    except OSError:
        return False
    for ours, theirs in zip(_exercise(kernels, tensors), _exercise("portable", tensors), strict=True):
        if not np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max():
            warnings.warn(f"gemlet's {kernels} kernels fail their check on this CPU and are not used.", stacklevel=1)
            return False
    return True


def _noise(count: int) -> Floats:
    """Evenly spread over [-1, 1), without the start-up cost of importing numpy's generators."""
    return (np.arange(count) ** 2 * 0.6180339887 % 2 - 1).astype(np.float32)


def _sample_tensors() -> dict[str, StoredTensor]:
    # With bit 6 of every byte clear, any run of these bytes is a finite number in any float type.
    data = (_noise(64 * 256 * 4) * 128 + 128).astype(np.uint8) & 0xBF
    with tempfile.NamedTemporaryFile() as file:
        file.write(data.tobytes())
        file.flush()
        opened = OpenFile(Path(file.name))
    return {kind: StoredTensor(opened, 0, kind, (64, 256)) for kind in BLOCKS}


def _exercise(kernels: str, tensors: dict[str, StoredTensor]) -> list[Floats]:
    def attention(ops: Recorder, x: Traced) -> Traced:
        ops.kv_write(x, x, 0, 64)
        return ops.activate(ops.attend(ops.rope(ops.rms_norm(x, None, 1e-6), x, 64), 0, 0.5, 20.0), "gelu")

    runner = NativeBlockRunner(tensors, _core.Executor(kernels, 1))
    x = _noise(70 * 256).reshape(70, 256)
    results = [runner.run(attention, x, kv_type=kv_type) for kv_type in _core.KvType]
    for kind in tensors:
        results += [runner.run(functools.partial(Recorder.linear, weight=kind), x[:rows]) for rows in (1, 7, 17)]
    return results

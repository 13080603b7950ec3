"""Choosing the kernels for this CPU."""

import contextlib
import functools
import os
import warnings
from pathlib import Path

import numpy as np

from gemlet.backends.base import Floats, StoredKv
from gemlet.backends.native import _core
from gemlet.backends.native.blocks import NativeBlockRunner
from gemlet.backends.recorder import Recorder, Traced
from gemlet.errors import GemletError
from gemlet.formats.tensors import BLOCKS, OpenFile, StoredTensor
from gemlet.storage import atomic_writer, home
from gemlet.system import cpu_model

# The tests run the first on a real CPU, and the second is the reference. Others prove themselves at load.
_TRUSTED = ("avx2", "portable")


def choose_kernels() -> str:
    supported = _core.supported_kernels()
    if forced := os.environ.get("GEMLET_KERNELS"):
        if forced not in supported:
            raise GemletError(f"GEMLET_KERNELS is {forced!r}, but this CPU runs only {', '.join(supported)}.")
        return forced
    return next(name for name in supported if name in _TRUSTED or _proven(name))


def kv_layout(kernels: str, stored: StoredKv) -> _core.KvType:
    """With AVX, 16 bits a value are integers, which multiply twice as fast as floats. Elsewhere they would not."""
    return _core.KvType.I16 if stored == "f16" and kernels.startswith("avx") else _core.KvType[stored.upper()]


@functools.cache
def _proven(kernels: str) -> bool:
    """The check lies on the way to the first token, so a pass is remembered for this build on this CPU."""
    build = Path(_core.__file__).stat()
    record = home() / f"{kernels}.checked"
    passed = f"1 {build.st_size} {build.st_mtime_ns} {cpu_model()}\n".encode()
    with contextlib.suppress(OSError):
        if record.read_bytes() == passed:
            return True
    if not passes_self_check(kernels):
        return False
    with contextlib.suppress(OSError), atomic_writer(record, durable=False) as file:
        file.write(passed)
    return True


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
    import tempfile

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

    executor = _core.Executor(kernels, 1)
    runner = NativeBlockRunner(tensors, executor)
    x = _noise(70 * 256).reshape(70, 256)
    results = [runner.run(attention, x, kv_type=kv_type) for kv_type in _core.KvType]
    for kind in tensors:
        results += [runner.run(functools.partial(Recorder.linear, weight=kind), x[:rows]) for rows in (1, 7, 17)]
    rounding = NativeBlockRunner(tensors, executor, roundable=tensors)
    return [*results, rounding.run(functools.partial(Recorder.linear, weight="F16"), x[:17])]

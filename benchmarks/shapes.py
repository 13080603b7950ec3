"""GGUF files with the shapes of released models and seeded random weights, for timing without a download.

python benchmarks/shapes.py NAME FILE [--kind Q4_0] [--layers N]

They have no tokenizer, so prompts are token ids.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.formats.gguf.container import write_gguf
from gemlet.formats.gguf.metadata import general_keys, model_keys
from gemlet.formats.tensors import BLOCKS, NARROW_TYPES, StoredTensor, in_memory
from gemlet.formats.weights import PlannedTensor, plan_tensors
from gemlet.model.family import GEMMA4
from gemlet.model.spec import ModelSpec
from gemlet.planning.released import RELEASED, released

VOCABULARY = 262_144
KINDS = ("Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0")

_SLICE_BYTES = 2 << 20
_TABLES = ("embedding", "head", "per_layer_embedding")
# Published files leave these small matrices unquantised, as `gemlet convert` does.
_FLOAT32_ROLES = ("router", "altup_predict", "altup_correct")
_BFLOAT16_ROLES = ("per_layer_in", "altup_in", "altup_out", "altup_router", "laurel_in", "laurel_out")


class _Scale(NamedTuple):
    offset: int  # of a block's float16 scale
    deviation: float  # of the weights, when that scale is 1 and the other bytes are random
    centring: float = 0.0  # where a second float16 shifts the weights: the multiple of the scale that centres them


_SCALES = {
    "Q4_0": _Scale(0, 4.64),
    "Q5_0": _Scale(0, 9.25),
    "Q5_1": _Scale(0, 9.23, -15.5),
    "Q8_0": _Scale(0, 73.9),
    "Q4_K": _Scale(0, 258, 7.5),
    "Q5_K": _Scale(0, 527, 15.5),
    "Q6_K": _Scale(208, 1366),
}


def write_shape(name: str, path: Path, kind: str = "Q4_0", layers: int | None = None) -> Path:
    """`name` is a key of `RELEASED`, `kind` the type of the layers' matrices; `layers` keeps only the first so many."""
    if kind not in KINDS:
        raise ValueError(f"The kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    if layers is not None and layers < 1:
        raise ValueError("A model needs at least one layer.")
    spec = released(name)[0]
    # `released` gives only sizes, and Gemma 4's cap on the logits is work that a timing should include.
    cap = 30.0 if spec.family == GEMMA4 else spec.logit_cap
    spec = replace(spec, vocab_size=VOCABULARY, layers=spec.layers[:layers], logit_cap=cap)
    # Planning looks at the tensors' types, but never reads them.
    empty = {weight: StoredTensor(in_memory(b""), 0, kind, shape) for weight, shape in spec.shapes().items()}

    weights, entries = _Weights(spec), []
    for tensor in plan_tensors(spec, empty, (), gguf=True):
        stored = _type_of(tensor, kind)
        entries.append((tensor.name, stored, tensor.shape, partial(weights.chunks, tensor, stored)))
    keys, divisors = model_keys(spec)
    if divisors is not None:
        entries.append(("rope_freqs.weight", "F32", divisors.shape, lambda: [divisors.tobytes()]))
    write_gguf(path, entries, general_keys(spec, f"{name} shape, random weights", None, {}, {}) | keys)
    return path


def _type_of(tensor: PlannedTensor, kind: str) -> str:
    if len(tensor.shape) == 1 or tensor.role in _FLOAT32_ROLES:
        return "F32"
    if tensor.role in _BFLOAT16_ROLES:
        return "BF16"
    wanted = "Q6_K" if tensor.role in _TABLES else kind
    return NARROW_TYPES[wanted] if tensor.shape[-1] % BLOCKS[wanted][0] else wanted


class _Weights:
    """Drawing gigabytes would take far longer than writing them, so matrices are cut from small pools of blocks."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._random = spec, np.random.default_rng(0)
        self._pools: dict[tuple[str, int], NDArray[np.uint8]] = {}

    def chunks(self, tensor: PlannedTensor, kind: str) -> Iterator[bytes | memoryview]:
        if len(tensor.shape) == 1:
            yield np.full(tensor.shape, self._gain(tensor), "<f4").tobytes()
            return
        if (key := (kind, tensor.shape[-1])) not in self._pools:
            self._pools[key] = self._draw(*key)
        pool = self._pools[key]
        blocks, most = math.prod(tensor.shape) // BLOCKS[kind][0], len(pool) // 2
        for done in range(0, blocks, most):
            count = min(most, blocks - done)
            if tensor.role in ("embedding", "head"):
                # Slices would repeat whole rows, whose tokens would then tie for the greatest logit.
                yield pool.take(self._random.integers(len(pool), size=count), axis=0).data
            else:
                first = self._random.integers(len(pool) - count)
                yield pool[first : first + count].data

    def _gain(self, tensor: PlannedTensor) -> float:
        """Attention scores get a deviation of 1, also in the families that do not scale them."""
        if tensor.role != "q_norm":
            return 1.0
        return tensor.shape[0] ** -0.5 / self._spec.query_scale

    def _draw(self, kind: str, columns: int) -> NDArray[np.uint8]:
        """`[blocks, bytes]`, of weights that keep the magnitude of an input of `columns` values."""
        size, deviation = BLOCKS[kind][1], columns**-0.5
        count = 2 * _SLICE_BYTES // size
        if kind not in _SCALES:
            values = (self._random.standard_normal(count, np.float32) * deviation).astype("<f4")
            # A bfloat16 is the high half of a float32.
            return np.ascontiguousarray(values.view(np.uint8).reshape(count, 4)[:, -size:])
        pool, scale = self._random.integers(256, size=(count, size), dtype=np.uint8), _SCALES[kind]
        signed = self._random.choice([-1.0, 1.0], (count, 1)) * deviation / scale.deviation
        halves = (signed * ([1, scale.centring] if scale.centring else [1])).astype("<f2").view(np.uint8)
        pool[:, scale.offset : scale.offset + halves.shape[1]] = halves
        return pool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=RELEASED, metavar="NAME", help="one of %(choices)s")
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--kind", choices=KINDS, default="Q4_0", help="of the layers' matrices; default: %(default)s")
    parser.add_argument("--layers", type=int, help="keep only the first so many")
    arguments = parser.parse_args()
    try:
        write_shape(arguments.name, arguments.file, arguments.kind, arguments.layers)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

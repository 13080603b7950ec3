"""Comparing a back end with the native one, on a small random model that has every type and every kind of kernel."""

import math
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from gemlet.backends.base import PAGE_TOKENS, Backend, Batch, Choice, Floats, KvType, PageRun
from gemlet.backends.native import NativeBackend
from gemlet.formats.tensors import BLOCKS, OpenFile, StoredTensor
from gemlet.model.family import GEMMA4
from gemlet.model.spec import ExpertSpec, LayerSpec, ModelSpec

# A prompt, a few drafts, and then single tokens, of which the last two are replayed from a graph.
STEPS = (1100, 5, 1, 1, 1)

# Of a row's logits. The native back end's own rounding of activations accounts for up to a third of this.
_MOST_ERROR = 0.06

_LAYER = LayerSpec(4, 2, 256, 512, None, tuple(1e4 ** (-pair / 128) for pair in range(128)), 0)
# Every expert is chosen, since a near tie may fall either way.
_SPEC = ModelSpec(
    GEMMA4, 1024, 256, 2048, (_LAYER,), 1e-6, 16.0, 1 / 16,
    logit_cap=30.0, post_norms=True, qk_norm=True, experts=ExpertSpec(4, 4, 64),
)  # fmt: skip
_TYPES = {"embedding": "Q6_K", "k": "Q5_0", "v": "Q8_0", "o": "Q4_K", "gate": "Q5_K", "down": "F16", "router": "F32"}

# Type -> where a block has its float16 factors, and their multiples that give random levels a deviation near 1.
_FACTORS = {
    "Q4_0": {0: 1 / 5},
    "Q5_0": {0: 1 / 9},
    "Q8_0": {0: 1 / 74},
    "Q4_K": {0: 1 / 260, 2: 7.5 / 260},
    "Q5_K": {0: 1 / 530, 2: 15.5 / 530},
    "Q6_K": {208: 1 / 1400},
}

Opener = Callable[[ModelSpec, Mapping[str, StoredTensor]], Backend]


def fault_of(open_backend: Opener, kv_type: KvType) -> str | None:
    """What is wrong with the back end that `open_backend` gives, as a clause; None if it passes."""
    tensors = _random_tensors()
    expected, _ = _exercise(NativeBackend(_SPEC, tensors, kv_type=kv_type))
    try:
        found, ranks = _exercise(open_backend(_SPEC, tensors))
    except Exception as error:  # a missing C compiler, an old driver, or anything else below us
        return f"it fails with {type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200].rstrip('.')}"
    error_of_rows = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if not error_of_rows.max() <= _MOST_ERROR:
        return f"its logits differ from the CPU's by {error_of_rows.max():.0%}"
    return None if ranks else "it does not find the best tokens"


def _exercise(backend: Backend) -> tuple[Floats, bool]:
    """The logits of the last rows of each step, and whether the candidates were the best of those."""
    pages = [backend.new_page(0) for _ in range(0, sum(STEPS), PAGE_TOKENS)]
    logits, ranks, done = [], True, 0
    for rows in STEPS:
        positions = np.arange(done, done := done + rows, dtype=np.int32)
        ranges = np.stack([[0 * positions, positions + 1]] * 2)
        tables = [[PageRun(0, pages), PageRun(0, [])]]
        batch = Batch(positions * 37 % _SPEC.vocab_size, positions, 0 * positions, ranges, tables, [rows])
        if rows == 1:
            (best,) = backend.step(batch, [Choice(64)])
            logits.append(row := backend.logits(best.hidden()[None]) if best.hidden else best.logits[None])
            ranks &= best.ids is not None and np.array_equal(best.ids, np.argsort(-row[0], kind="stable")[:64])
        else:
            logits.append(backend.logits(backend.forward(batch)[-16:]))
    return np.concatenate(logits), ranks


def _random_tensors() -> dict[str, StoredTensor]:
    random, places = np.random.default_rng(0), {}
    with tempfile.NamedTemporaryFile() as file:
        for name, shape in _SPEC.shapes().items():
            kind = _TYPES.get(name.rpartition(".")[2], "Q4_0") if len(shape) > 1 else "F32"
            places[name] = file.tell(), kind, shape
            deviation, count = shape[-1] ** -0.5, math.prod(shape)
            if kind in _FACTORS:
                blocks = random.integers(256, size=(count // BLOCKS[kind][0], BLOCKS[kind][1]), dtype=np.uint8)
                sizes = random.uniform(0.5, 1.5, len(blocks)) * random.choice([-deviation, deviation], len(blocks))
                for offset, factor in _FACTORS[kind].items():
                    blocks.view("<f2")[:, offset // 2] = sizes * factor
                file.write(blocks.data)
            else:
                values = random.normal(0, deviation, count) if len(shape) > 1 else random.uniform(0.7, 1.3, count)
                file.write(values.astype(f"<f{BLOCKS[kind][1]}").data)
        file.flush()
        opened = OpenFile(Path(file.name))
    return {name: StoredTensor(opened, *place) for name, place in places.items()}

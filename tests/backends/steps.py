"""Driving a back end by hand, with no engine between it and the test."""

from collections.abc import Sequence

import numpy as np

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, Batch, PageRun
from gemlet.backends.devices import open_backend
from gemlet.formats import open_checkpoint
from tests.tiny import IMAGE_START

DEVICES = ("cpu", "torch-cpu")
TOLERANCE = 1e-3  # of `error_of`, between computations in float32


def token_ids(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(0, IMAGE_START, count).tolist()


def error_of(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the range of `expected`. NaN fails every bound."""
    assert found.shape == expected.shape
    return float(np.abs(found - expected).max() / np.ptp(expected))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)).astype(np.float32)


def mean_kl(found: np.ndarray, expected: np.ndarray) -> float:
    """Of the distributions that two sets of logits give."""
    true = log_softmax(expected)
    return float((np.exp(true) * (true - log_softmax(found))).sum(-1, dtype=np.float64).mean())


def exact(device: str) -> dict:
    """The options under which a device computes in float32."""
    return {"device": device} if device == "cpu" else {"device": device, "dtype": "float32"}


def backend_for(path, **options):
    checkpoint = open_checkpoint(path)
    return open_backend(checkpoint.spec, checkpoint.tensors, threads=1, **options)


class Reader:
    """One sequence. Like the engine, it lets go of the local pages behind the window."""

    def __init__(self, backend) -> None:
        self.backend, self.length = backend, 0
        self.tables = [PageRun(0, []), PageRun(0, [])]

    def read(self, ids: Sequence[int]) -> np.ndarray:
        """The final hidden state of each token."""
        return step([(self, ids)])[0]

    def reserve(self, count: int) -> None:
        first, pages = self.tables[LOCAL]
        needed = max(0, self.length + 1 - (self.backend.spec.window or self.length + 1)) // PAGE_TOKENS
        self.tables[LOCAL] = PageRun(needed, pages[needed - first :])
        for kind, (first, pages) in enumerate(self.tables):
            while self.backend.page_bytes[kind] and (first + len(pages)) * PAGE_TOKENS < self.length + count:
                pages.append(self.backend.new_page(kind))


def batch_of(parts: Sequence[tuple[Reader, Sequence[int]]]) -> Batch:
    """Every row of every part, in order and wanted."""
    spec = parts[0][0].backend.spec
    positions = []
    for reader, ids in parts:
        reader.reserve(len(ids))
        positions += range(reader.length, reader.length + len(ids))
        reader.length += len(ids)
    positions = np.array(positions, np.int32)
    ranges = np.zeros((2, 2, len(positions)), np.int32)
    ranges[[GLOBAL, LOCAL], 1] = positions + 1
    ranges[LOCAL, 0] = np.maximum(0, positions + 1 - (spec.window or spec.context))
    return Batch(
        tokens=np.array([token for _, ids in parts for token in ids], np.int32),
        positions=positions,
        owners=np.repeat(np.arange(len(parts), dtype=np.int32), [len(ids) for _, ids in parts]),
        key_ranges=ranges,
        tables=[list(reader.tables) for reader, _ in parts],
        survivors=[len(positions)] * len(spec.layers),
    )


def step(parts: Sequence[tuple[Reader, Sequence[int]]]) -> list[np.ndarray]:
    hidden = parts[0][0].backend.forward(batch_of(parts))
    return np.split(hidden, np.cumsum([len(ids) for _, ids in parts])[:-1])


def logits(backend, ids: Sequence[int], chunk: int = 90) -> np.ndarray:
    reader = Reader(backend)
    return backend.logits(np.concatenate([reader.read(ids[at : at + chunk]) for at in range(0, len(ids), chunk)]))

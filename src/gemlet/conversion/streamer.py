"""A tensor's bytes, made piece by piece on several threads."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from gemlet.backends.base import Bytes, Floats
from gemlet.conversion.quantisers import encode, on_grid
from gemlet.conversion.source import Source
from gemlet.errors import NumericalError
from gemlet.formats.tensors import byte_count
from gemlet.formats.weights import PlannedTensor, head_rows

T = TypeVar("T")

_PIECE = 1 << 17  # values; the few arrays of a quantiser then stay in a core's cache
_MOST_THREADS = 8  # more would only wait for the interpreter


class Streamer:
    def __init__(self, source: Source, threads: int) -> None:
        self._source, self._threads = source, min(threads, _MOST_THREADS)

    def on_grid(self, tensor: PlannedTensor, kind: str) -> bool:
        """Whether Q4_0, in place of `kind`, loses nothing. The first piece settles that for an ordinary model."""

        def fits(weight: str | None, rows: range) -> bool:
            return weight is None or on_grid(self._values(tensor, weight, rows, kind))

        weight, rows = next(self._pieces(tensor))
        if weight is None or not fits(weight, rows) or not self._source.values(weight, rows).any():
            return False
        return all(self._map(fits, tensor))

    def chunks(self, tensor: PlannedTensor, kind: str) -> Iterator[bytes]:
        return self._map(lambda weight, rows: self._encoded(tensor, kind, weight, rows).tobytes(), tensor)

    def _encoded(self, tensor: PlannedTensor, kind: str, weight: str | None, rows: range) -> Bytes:
        if weight is None:
            return np.zeros((len(rows), byte_count(kind, tensor.shape[-1:])), np.uint8)
        source, stored = self._source, self._source.tensors[weight]
        if source.changed(weight) or (stored.type, stored.shift) != (kind, tensor.shift):
            data = encode(self._values(tensor, weight, rows, kind), kind)
        else:
            data = source.stored(weight, rows)
            if replaced := [token - rows.start for token in source.replaced_rows(weight, rows)]:
                data = data.copy()
                data[replaced] = encode(self._values(tensor, weight, rows, kind)[replaced], kind)
        if tensor.interleaved:
            return data.reshape(-1, 2, head_rows(source.spec, weight) // 2, data.shape[1]).swapaxes(1, 2)
        return data

    def _values(self, tensor: PlannedTensor, weight: str, rows: range, kind: str) -> Floats:
        values = self._source.values(weight, rows, tensor.shift)
        largest = max(values.max(), -values.min())
        if not np.isfinite(largest):
            raise NumericalError(f"{tensor.name} holds NaN or infinity, so the model or its adapter is damaged.")
        if kind not in ("F32", "BF16") and largest > np.finfo(np.float16).max:
            raise NumericalError(f"{tensor.name} holds {largest:.3g}, which is too large for {kind}; use bf16.")
        return values

    def _pieces(self, tensor: PlannedTensor) -> Iterator[tuple[str | None, range]]:
        for weight, first, count in tensor.runs:
            unit = head_rows(self._source.spec, weight) if weight else 1
            step = max(_PIECE // tensor.shape[-1] // unit, 1) * unit
            for start in range(first, first + count, step):
                yield weight, range(start, min(start + step, first + count))

    def _map(self, work: Callable[[str | None, range], T], tensor: PlannedTensor) -> Iterator[T]:
        """In order, and only a few pieces ahead of the caller."""
        with ThreadPoolExecutor(self._threads) as pool:
            waiting: deque[Future[T]] = deque()
            for piece in self._pieces(tensor):
                waiting.append(pool.submit(work, *piece))
                if len(waiting) > 2 * self._threads:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()

"""`Extractor`s in Ray's actors, which end with the process that made them.

They are sent each file's own bytes and not its text, since Ray may keep a large argument in a file.
"""

import queue
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from gemlet.cluster.connection import Share, ignore_signals, last_line
from gemlet.documents.loader import read_bytes
from gemlet.documents.parse_pool import Pool
from gemlet.documents.qa.batch import ExtractedRow, Extractor, Identity
from gemlet.documents.qa.journal import Row
from gemlet.errors import GemletError

T = TypeVar("T")
R = TypeVar("R")
Build = Callable[[int], Extractor]  # from the number of threads

_ATTEMPTS = 3  # the file itself may be what ends its workers


class _Worker:
    def __init__(self, share: Share, build: Build) -> None:
        self._share, self._build = share, build
        self._extractor: Extractor | None = None
        self._pool = Pool(spare=1)

    def call(self, method: str, *arguments: object) -> tuple[object, list[str]]:
        """The result, and the warnings that the user would otherwise not see."""
        with warnings.catch_warnings(record=True) as caught:
            self._extractor = self._extractor or self._share.load(self._build)
            result = getattr(self, f"_{method}")(self._extractor, *arguments)
            return result, [str(warning.message) for warning in caught]

    def _identity(self, extractor: Extractor) -> Identity:
        return extractor.identity()

    def _row(self, extractor: Extractor, path: str, older: Row | None, *file: Any) -> ExtractedRow:
        return extractor.row(replace(self._pool.run(read_bytes, *file), path=path), older)


class Workers:
    """An `Extractor` for several threads at once, and those threads."""

    def __init__(self, count: int, share: Share, build: Build) -> None:
        actor: Any = ray.remote(_Worker)
        self._create: Callable[[], Any] = lambda: actor.options(**share.reserved).remote(share, build)
        self._actors = [self._create() for _ in range(count)]
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(count):
            self._free.put(number)
        self._threads = ThreadPoolExecutor(count, "gemlet-extract")
        self._lock, self._closed = threading.Lock(), False

    def identity(self) -> Identity:
        """Waits until all have loaded the model. Each node's copy of it has a fingerprint of its own."""
        found = list(self.map(lambda number: self._call(number, "identity"), range(len(self._actors))))
        weights, adapter = ("+".join(sorted(set(column))) for column in zip(*found, strict=True))
        return Identity(weights, adapter)

    def row(self, path: str, older: Row | None, *file: object) -> ExtractedRow:
        """`file` is the arguments of `read_bytes`."""
        number = self._free.get()
        try:
            made: ExtractedRow = self._call(number, "row", path, older, *file)
            return made
        finally:
            self._free.put(number)

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return self._threads.map(work, items)

    def close(self) -> None:
        """No thread may still be waiting for Ray when that shuts down."""
        ignore_signals()
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for actor in self._actors:
            ray.kill(actor)
        self._threads.shutdown()

    def _call(self, number: int, method: str, *arguments: object) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                result, notes = ray.get(self._actors[number].call.remote(method, *arguments))
            except RayError as error:
                if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                    raise error.cause from None
                reason = last_line(error)
                with self._lock:
                    if self._closed:
                        break
                    self._actors[number] = self._create()
                warnings.warn("A worker has ended, so another takes its place.", stacklevel=1)
            else:
                for note in notes:
                    warnings.warn(note, stacklevel=1)
                return result
        raise GemletError(f"{_ATTEMPTS} workers ended one after another: {reason}")

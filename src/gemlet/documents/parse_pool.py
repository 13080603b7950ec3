"""Parsing in worker processes, which can be ended at any moment and whose crash costs only one file.

A worker is a fresh interpreter, so nothing is forked and the user's script is not imported again. Contents go to it,
and results come back, through a socket; it writes no file.
"""

import os
import signal
import stat
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from gemlet.documents.document import Document, on_disk
from gemlet.documents.loader import label, load, read_bytes
from gemlet.errors import GemletError
from gemlet.system import KILLED_STATUS, resident_memory, start_python, usable_cores

T = TypeVar("T")

MOST_MEMORY = 4 << 30  # resident in one worker
MOST_SECONDS = 600
MOST_SECONDS_A_MIB = 300  # on top of those: a MiB can hold 50 scanned pages, and OCR takes seconds for each

# A worker takes a tenth of a second to start, and about as long to be handed a tiny text as to parse it.
_TINY_BYTES = 4 << 10
_SMALL_JOB_BYTES = 256 << 10
_PLAIN = (".txt", ".md", ".markdown", ".csv", ".tsv")
_AHEAD = 8  # files for each worker, past the one whose result is awaited
_POLL_SECONDS = 0.05


class Cancelled(Exception):
    pass


class Run(Protocol):
    """Calls `function(data, name, *more)`, here or in a worker."""

    def __call__(self, function: Callable[..., T], data: bytes, name: str, /, *more: object) -> T: ...


def here(function: Callable[..., T], data: bytes, name: str, /, *more: object) -> T:
    return function(data, name, *more)


class Pool:
    """A worker for each thread that is in `run`. Up to `spare` of them then wait for the next call."""

    def __init__(self, spare: int, niceness: int = 0) -> None:
        self._spare, self._niceness = spare, niceness
        self._idle: list[_Worker] = []
        self._lock, self._closed = threading.Lock(), False

    def run(
        self,
        function: Callable[..., T],
        data: bytes,
        name: str,
        /,
        *more: object,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> T:
        """Raises `Cancelled` soon after `cancelled()` is true or the pool is closed."""
        with self._lock:
            self._idle = [worker for worker in self._idle if worker.process.poll() is None]
            worker = self._idle.pop() if self._idle else None
        worker = worker or _Worker(self._niceness)
        try:
            outcome = worker.call(function, data, name, more, lambda: self._closed or cancelled())
        except BaseException:
            worker.end()
            raise
        with self._lock:
            if kept := len(self._idle) < self._spare and not self._closed:
                self._idle.append(worker)
        if not kept:
            worker.end()
        if isinstance(outcome, GemletError):
            raise outcome
        result: T = outcome
        return result

    def close(self) -> None:
        with self._lock:
            idle, self._idle, self._closed = self._idle, [], True
        for worker in idle:
            worker.end()


class _Worker:
    def __init__(self, niceness: int) -> None:
        from multiprocessing.connection import Pipe

        self._connection, theirs = Pipe()
        with theirs:
            call = f"serve({theirs.fileno()}, {os.getpid()}, {niceness})"
            self.process = start_python(
                f"from gemlet.documents.parse_worker import serve; {call}",
                quiet=True,  # a library's complaints may quote the file
                keep_open=(theirs.fileno(),),
                OPENBLAS_NUM_THREADS="1",
            )
        self.end = weakref.finalize(self, _end, self.process, self._connection.close)

    def call(
        self, function: Callable[..., Any], data: bytes, name: str, more: Sequence[object], stop: Callable[[], bool]
    ) -> Any:
        """The function's result or its `GemletError`. After an exception the worker is of no more use."""
        seconds = MOST_SECONDS + MOST_SECONDS_A_MIB * len(data) / (1 << 20)
        deadline, name = time.monotonic() + seconds, label(name)
        try:
            self._connection.send((function, data, name, *more))
            while not self._connection.poll(_POLL_SECONDS):
                if stop():
                    raise Cancelled
                if time.monotonic() > deadline:
                    raise GemletError(f"{name} was not read within its limit of {seconds:,.0f} seconds.")
                # Memory is watched from outside: under a limit of its own, a library would call the file damaged.
                if resident_memory(self.process.pid) > MOST_MEMORY:
                    raise GemletError(f"{name} needs more memory to read than the limit of {MOST_MEMORY >> 20:,} MiB.")
            return self._connection.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            cause = f"crashed ({signal.strsignal(-status) if status < 0 else f'status {status}'})"
            if status == KILLED_STATUS:
                cause = "was killed, perhaps for lack of memory"
            raise GemletError(f"{name} could not be read: the process that was parsing it {cause}.") from None


def _end(process: "subprocess.Popen[bytes]", hang_up: Callable[[], None]) -> None:
    with process:
        process.kill()
    hang_up()


@contextmanager
def each_file(
    files: Sequence[Path], work: Callable[[Path, Run], T], isolated: bool = False
) -> Iterator[Iterator[T | GemletError | OSError]]:
    """What `work` returns or raises for each file, in order. It runs ahead, on as many threads as there are cores.

    With `isolated`, even a small file is parsed in a worker.
    """
    apart, cores = deque(range(len(files)) if isolated else _worth_a_worker(files)), usable_cores()
    pool, threads = Pool(cores), ThreadPoolExecutor(cores, "gemlet-parsing")

    def outcomes() -> Iterator[T | GemletError | OSError]:
        begun: dict[int, Future[T]] = {}
        for number, file in enumerate(files):
            while apart and len(begun) < _AHEAD * cores:
                coming = apart.popleft()
                begun[coming] = threads.submit(work, files[coming], pool.run)
            try:
                yield begun.pop(number).result() if number in begun else work(file, here)
            except (GemletError, OSError) as error:
                yield error

    try:
        yield outcomes()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        pool.close()
        threads.shutdown()


def read_file(path: Path, run: Run, password: str | None, encoding: str | None) -> Document:
    return on_disk(run(read_bytes, load(path), os.fspath(path), password, encoding), path)


def _worth_a_worker(files: Sequence[Path]) -> list[int]:
    """Not tiny texts, and none if the rest is one small file or a little text."""
    sizes = {}
    for number, file in enumerate(files):
        with suppress(OSError):
            status = file.stat()
            if not stat.S_ISREG(status.st_mode):  # Ctrl-C could not reach a thread that waits for a pipe
                continue
            size = status.st_size
            if file.suffix.lower() not in _PLAIN:
                sizes[number] = max(size, _SMALL_JOB_BYTES)
            elif size > _TINY_BYTES:
                sizes[number] = size
    return list(sizes) if sum(sizes.values()) > _SMALL_JOB_BYTES else []

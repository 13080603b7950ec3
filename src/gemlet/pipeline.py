"""Work that releases the GIL, spread over threads, between two stages that must stay on the calling thread."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def run_pipeline(
    items: Iterable[T], work: Callable[[T], R], take: Callable[[R], None], *, threads: int, in_flight: int
) -> None:
    """`take(work(item))` for every item, in any order. Only `work` leaves the calling thread.

    At most `in_flight` items have been drawn and not yet taken. The first error is raised, and no work goes on after
    this returns or raises. A `ThreadPoolExecutor` cannot promise that: Ctrl-C can make it lose track of a thread that
    it is starting, and it refuses work once the main thread has ended.
    """
    inbox: SimpleQueue[tuple[T] | None] = SimpleQueue()
    outbox: SimpleQueue[tuple[R] | BaseException] = SimpleQueue()
    stopped = False

    def serve() -> None:
        while (given := inbox.get()) and not stopped:
            try:
                outbox.put((work(given[0]),))
            except BaseException as error:
                outbox.put(error)

    def take_one() -> None:
        result = outbox.get()
        try:
            if isinstance(result, BaseException):
                raise result
            take(result[0])
        finally:
            del result  # an error's traceback holds this frame, and the cycle would keep the caller's pages alive

    workers: list[threading.Thread] = []
    try:
        with suppress(RuntimeError):  # the system allows no more threads
            for _ in range(threads if threads > 1 and not sys.is_finalizing() else 0):
                worker = threading.Thread(target=serve, name="gemlet-pipeline")
                worker.start()
                workers.append(worker)
        pending = 0
        for item in items:
            if not workers:
                take(work(item))
                continue
            inbox.put((item,))
            pending += 1
            if pending >= in_flight:
                take_one()
                pending -= 1
        for _ in range(pending):
            take_one()
    finally:
        stopped = True
        for _ in range(threads):
            inbox.put(None)
        for worker in workers:
            worker.join()
        while not outbox.empty():
            outbox.get()


def meanwhile(work: Callable[[], R]) -> Callable[[], R]:
    """Start `work` on another thread. The function returned waits for its result."""
    results: list[R] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    def wait() -> R:
        thread.join()
        if errors:
            raise errors[0]
        return results[0]

    thread = threading.Thread(target=run)
    thread.start()
    return wait

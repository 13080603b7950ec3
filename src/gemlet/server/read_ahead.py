"""Reading long documents in the background after a first answer, so that later questions see all of them."""

import threading
from collections.abc import Callable
from contextlib import suppress

from gemlet.errors import GemletError
from gemlet.server.errors import ApiError

Key = tuple[object, ...]  # a set of documents' ids, and all else that their prompt depends on

_REMEMBERED = 1024


class ReadAhead:
    """One set of documents at a time, so that this takes a bounded share of the engine."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[Key, threading.Thread, threading.Event] | None = None
        self._done: dict[Key, None] = {}  # even if the store has since let go of them, which it would do again
        self._stopped = False

    def start(self, key: Key, warm: Callable[[threading.Event], bool]) -> None:
        """`warm` reads until it has finished, which it then returns, or until its event is set."""

        def read() -> None:
            finished = True
            with suppress(ApiError, GemletError, MemoryError):  # questions go on being answered from a search
                finished = warm(stop)
            with self._lock:
                self._running = None
                if finished and not stop.is_set():
                    self._done = dict.fromkeys([*self._done, key][-_REMEMBERED:])

        stop = threading.Event()
        with self._lock:
            if not (self._running or self._stopped or key in self._done):
                self._running = key, threading.Thread(target=read, name="gemlet-read-ahead"), stop
                self._running[1].start()

    def pause(self, key: Key) -> None:
        """A question about the same documents would otherwise wait behind their reading. That loses nothing."""
        if (running := self._running) and running[0] == key:
            running[2].set()
            running[1].join()

    def forget(self, upload: str) -> None:
        """Stops reading any set whose key holds this id."""
        if (running := self._running) and upload in running[0]:
            running[2].set()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._running:
                self._running[2].set()

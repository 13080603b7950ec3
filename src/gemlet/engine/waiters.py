"""Waiting for an engine without blocking. One thread runs the steps for all who wait so, however many they are."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

Ready = Callable[[], object]


class Waiters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Future[None], Ready] = {}  # replaced and never changed, so that it can be read unlocked
        self._driving = False

    def add(self, ready: Ready, run_until: Callable[[Ready], None]) -> Future[None]:
        """The thread lives only while somebody waits, so it never keeps an idle engine alive."""
        future: Future[None] = Future()
        with self._lock:
            if not self._driving:
                threading.Thread(target=self._drive, args=(run_until,), name="gemlet-waiters").start()
                self._driving = True
            self._waiting = self._waiting | {future: ready}
        return future

    def _drive(self, run_until: Callable[[Ready], None]) -> None:
        while self._goes_on():
            try:
                run_until(lambda: any(ready() for ready in self._waiting.values()))
            except BaseException as error:  # or they would wait for ever
                self._settle(error)
            else:
                self._settle(None)

    def _goes_on(self) -> bool:
        with self._lock:
            self._driving = bool(self._waiting)
            return self._driving

    def _settle(self, error: BaseException | None) -> None:
        with self._lock:
            settled = {future for future, ready in self._waiting.items() if error or ready()}
            self._waiting = {future: ready for future, ready in self._waiting.items() if future not in settled}
        for future in settled:
            if not future.set_running_or_notify_cancel():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(None)

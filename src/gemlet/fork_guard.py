"""Keeps `fork` from copying a process while another thread is in the middle of gemlet's work.

A child has only the thread that forked. Whatever the others had locked or half changed would stay so for ever.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from gemlet.errors import GemletError
from gemlet.system import on_fork

PATIENCE_SECONDS = 10  # then the fork goes ahead, since the work may be waiting for the thread that forks

_changed = threading.Condition()
_working: set[int] = set()  # the threads that are inside `unforked`
_forking: set[int] = set()  # the threads that are about to fork
_torn = False  # whether this process was forked while a thread was working


@contextmanager
def unforked() -> Iterator[None]:
    """A fork waits for this block to end, so it should be short and must not wait for another such block."""
    if _torn:
        raise GemletError(
            "This process was forked in the middle of gemlet's work, so it cannot use gemlet; "
            "start it with multiprocessing's spawn method instead."
        )
    if (me := threading.get_ident()) in _working:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: not _forking)
            _working.add(me)
        yield
    finally:
        with _changed:
            _working.discard(me)
            _changed.notify_all()


@cache
def wait_before(library: str) -> None:
    """Call after importing a library that holds up its own users before a fork, as work in progress may be one.

    The hook that was registered last runs first, so this makes a fork wait for the work before the library does that.
    """
    on_fork(before=_before_fork)


def _before_fork() -> None:
    me = threading.get_ident()
    with _changed:
        if me not in _forking:
            _forking.add(me)
            _changed.wait_for(lambda: _working <= {me}, PATIENCE_SECONDS)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed, _torn
    _changed, _torn = threading.Condition(), _torn or bool(_working)
    _working.clear()
    _forking.clear()


on_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)

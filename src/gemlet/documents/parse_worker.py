"""What runs in a worker of `parsing.Pool`."""

import fcntl
import os
import resource
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from gemlet.errors import GemletError


def serve(descriptor: int, parent: int, niceness: int) -> None:
    _end_with(parent)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not write the file's text to the disk
    os.nice(niceness)
    with suppress(OSError):  # when memory runs out, Linux is to kill this process and not the model's
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection = Connection(descriptor)
    while True:
        connection.send(_outcome(*connection.recv()))


def _outcome(function: Callable[..., object], data: bytes, name: str, *more: object) -> object:
    try:
        return function(data, name, *more)
    except GemletError as error:
        return error
    except MemoryError:
        return GemletError(f"{name} needs more memory to read than this machine has free.")
    except Exception as error:  # its own message is left out, since that may quote the file
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{type(error).__name__} in {Path(frame.filename).name}, line {frame.lineno}"
        return GemletError(f"{name} could not be read: its reader failed ({where}).")


def _end_with(parent: int) -> None:
    """Even if that is killed.

    Its end closes this process's stdin, which sends SIGIO. On Linux that is fatal, also while a library holds the
    interpreter's lock. The thread is for other systems, and for a pipe that a fork of the parent keeps open.
    """
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

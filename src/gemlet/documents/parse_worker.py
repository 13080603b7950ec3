"""What runs in a worker of `parse_pool.Pool`."""

import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from gemlet.errors import GemletError
from gemlet.system import become_expendable, end_with_parent


def serve(descriptor: int, parent: int, niceness: int) -> None:
    end_with_parent(parent)
    become_expendable(niceness)  # the model's process comes first, and a crash must not write the file to the disk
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

"""All that gemlet keeps on disk about documents: the index, extractions' progress, and stored prompts."""

import os
from collections.abc import Container
from functools import cache
from pathlib import Path

from gemlet.documents.qa import journal
from gemlet.documents.retrieval import index
from gemlet.storage import home


def forget_deleted(present: Container[str] = ()) -> None:
    """Deletes what was stored about files that are gone. Those that were just found to be `present` are not checked."""
    checked = cache(is_gone)

    def gone(file: str) -> bool:
        return file not in present and checked(file)

    index.sweep(gone)
    for batch in journal.journals():
        batch.drop(lambda file: Path(file).is_absolute() and gone(file))  # version 1 has names as they were given
    if os.path.isdir(home() / "prefixes"):  # noqa: PTH112 (never raises). A search need not wait for the engine's import.
        from gemlet.engine.cache.disk_format import Folder

        Folder().forget_files(gone)


def is_gone(file: str) -> bool:
    try:
        os.stat(file)  # noqa: PTH116 (a Path would treble the cost, for each file in the index)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return True
    except OSError:  # it may be there, behind a folder that is closed or a disk that does not answer
        pass
    return False


def empty(folder: Path) -> None:
    for file in folder.glob("*"):
        file.unlink(missing_ok=True)

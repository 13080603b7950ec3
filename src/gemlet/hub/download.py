"""Bringing files from a repository to its shelf, so that an interruption at any moment loses little and breaks nothing.

Files grow in `.partial/`, under names that change with their contents. Only when all are whole do they move into
place, and the manifest names a file only while it is whole.
"""

import fcntl
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gemlet.errors import CheckpointError, HubError
from gemlet.hub.remote import RemoteFile, Repository
from gemlet.hub.selection import Choice
from gemlet.hub.shelf import Shelf
from gemlet.storage import private_folder

# Before each further try. A try that brings new bytes starts the list again.
_PAUSE_SECONDS = (0.2, 1, 3)

Advance = Callable[[int], None]


def download(
    repository: Repository, shelf: Shelf, names: Sequence[str], *, progress: bool, choice: Choice | None = None
) -> None:
    """Make the shelf's copies of `names` those of the hub, and record `choice` as stored."""
    files = [repository.describe(name) for name in names]
    try:
        with _locked(shelf, progress):
            shelf.read()  # another process may have done the work
            files = [f for f in files if not (shelf.has([f.name]) and shelf.files[f.name] == f.version)]
            partials = {file: _partial(shelf, file) for file in files}
            total, done = sum(f.version.size for f in files), sum(path.stat().st_size for path in partials.values())
            if total - done > (free := shutil.disk_usage(shelf.folder).free):
                raise CheckpointError(
                    f"{repository.name} needs {_size(total - done)}, but {shelf.folder} has {_size(free)} free; "
                    "make room, or set GEMLET_HOME to another disk."
                )
            with _bar(repository.name, done, total, progress and bool(files)) as advance:
                # Largest first: a mirror that serves only small files then fails as a refusal.
                for index, file in enumerate(sorted(files, key=lambda file: -file.version.size)):
                    _complete(repository, file, partials[file], advance, begun=index > 0)
            _install(shelf, partials, choice)
    except OSError as error:
        raise CheckpointError(
            f"{repository.name} cannot be stored in {shelf.folder} ({error.strerror}); GEMLET_HOME moves that folder."
        ) from None


@contextmanager
def _locked(shelf: Shelf, progress: bool) -> Iterator[None]:
    with (private_folder(shelf.folder) / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if progress:
                print(f"Waiting for another download of {shelf.repository}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing would leave it held by a child forked meanwhile


def _partial(shelf: Shelf, file: RemoteFile) -> Path:
    """The file to add to. What was fetched of another version of it is deleted."""
    stem, version = (hashlib.sha256(ascii(key).encode()).hexdigest()[:16] for key in (file.name, file.version))
    partial = private_folder(shelf.folder / ".partial") / f"{stem}.{version}"
    for other in partial.parent.glob(stem + ".*"):
        if other != partial or other.stat().st_size > file.version.size:
            other.unlink()
    partial.touch(0o600)
    return partial


def _complete(repository: Repository, file: RemoteFile, partial: Path, advance: Advance, *, begun: bool) -> None:
    """Once any weights have come, a failure is no HubError: the hub has not refused, so nothing should stand in."""
    size, pauses = file.version.size, iter(_PAUSE_SECONDS)
    with partial.open("r+b") as output:
        digest = hashlib.file_digest(output, "sha256")
        while (start := output.tell()) < size:
            try:
                for chunk in repository.stream(file, start, size):
                    output.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
            except HubError as error:
                pauses = iter(_PAUSE_SECONDS) if output.tell() > start else pauses
                if (pause := next(pauses, None)) is None:
                    if not begun and not output.tell():
                        raise
                    raise CheckpointError(
                        f"The download of {file.name} broke off at {_size(output.tell())} of {_size(size)}; "
                        "run the command again to go on from there."
                    ) from error
                time.sleep(pause)
        output.flush()
        os.fsync(output.fileno())
    if file.sha256 and digest.hexdigest() != file.sha256:
        partial.unlink()
        raise CheckpointError(f"{file.name} arrived damaged (its checksum is wrong); run the command again.")


def _install(shelf: Shelf, partials: dict[RemoteFile, Path], choice: Choice | None) -> None:
    choices, stale = shelf.choices, set()
    if choice:
        # A file that the model has dropped, such as an older template, would otherwise still be read.
        stale = {name for old in choices if old.gguf == choice.gguf for name in old.files} - set(choice.files)
        others = [old for old in choices if old.gguf != choice.gguf]
        choices = [*(replace(old, default=False) if choice.default else old for old in others), choice]
    changing = stale | {file.name for file in partials}
    shelf.write({name: version for name, version in shelf.files.items() if name not in changing}, shelf.choices)
    for name in stale:
        (shelf.folder / name).unlink(missing_ok=True)
    for file, partial in partials.items():
        private_folder((shelf.folder / file.name).parent)
        partial.replace(shelf.folder / file.name)
    shelf.write(shelf.files | {file.name: file.version for file in partials}, choices)


@contextmanager
def _bar(name: str, done: int, total: int, shown: bool) -> Iterator[Advance]:
    if not shown:
        yield lambda count: None
        return
    from rich import progress
    from rich.console import Console

    print(f"Downloading {name} ({_size(total)})", file=sys.stderr, flush=True)
    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    console = Console(stderr=True)
    with progress.Progress(progress.BarColumn(), *columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda count: bar.advance(task, count)


def _size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)

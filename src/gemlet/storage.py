"""Where gemlet keeps what it stores, how it writes there atomically, and how it locks a folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from gemlet.errors import GemletError
from gemlet.fork_guard import wait_before


def home() -> Path:
    """`GEMLET_HOME`, or else the user's cache folder. It may not exist yet."""
    if given := os.environ.get("GEMLET_HOME"):
        return Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (Path's own raises for an unknown user)
    import platformdirs

    return platformdirs.user_cache_path("gemlet", appauthor=False)


def cache_mode(asked: object) -> bool | Literal["memory"]:
    """The stricter of what the caller and the environment allow."""
    modes: dict[str, bool | Literal["memory"]] = {"off": False, "memory": "memory", "on": True}
    if (allowed := os.environ.get("GEMLET_CACHE") or "on") not in modes:
        raise GemletError(f"GEMLET_CACHE must be on, memory or off, not {allowed!r:.40}.")
    order = list(modes.values())
    if asked not in order:
        raise GemletError(f'cache must be True, "memory" or False, not {asked!r:.40}.')
    return order[min(order.index(modes[allowed]), order.index(asked))]


def private_folder(folder: Path) -> Path:
    """Create `folder` and its missing parents for the owner only. Those that exist keep their permissions."""
    if not folder.is_dir():
        if folder.parent != folder:
            private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@contextmanager
def atomic_writer(path: Path, *, durable: bool = True, private: bool = True) -> Iterator[BinaryIO]:
    """A file that replaces `path` when the block ends without an exception.

    Until then it is `.NAME.RANDOM.tmp` beside `path`. It is for the owner only, or without `private` for whoever the
    umask allows. Without `durable` it is not flushed to the disk first, so a power cut may leave it damaged: that suits
    only files with a checksum. Failures are plain `OSError`s, since most callers can carry on without their file.
    """
    if private:
        private_folder(path.parent)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    temporary, mode = _beside(path), 0o600 if private else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, *, private: bool = True) -> None:
    with atomic_writer(path, private=private) as file:
        file.write(data)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """An empty folder, open to whoever the umask allows, that takes the place of `path` when the block ends well.

    A folder that was there is deleted with all that it holds, so the caller must know that it may be. It is first
    moved to `.NAME.RANDOM.old`, where a crash between the two moves would leave it. Failures are plain `OSError`s.
    """
    path = Path(os.path.realpath(path))  # a link stays, and leads to the new folder
    temporary = _beside(path)
    old = temporary.with_suffix(".old")
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in filter(Path.is_file, temporary.rglob("*")):
            with written.open("rb") as file:
                os.fsync(file.fileno())
        try:
            if path.is_dir():
                path.rename(old)
            temporary.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def folder_lock(folder: Path, seconds: float) -> Iterator[None]:
    """Excludes other processes and threads from a private folder. Raises `TimeoutError` after waiting `seconds`.

    A child that is forked meanwhile does not inherit the lock, and a process that is killed releases it.
    """
    import filelock

    wait_before("filelock")
    try:
        held = filelock.FileLock(private_folder(folder) / "lock", mode=0o600).acquire(seconds, poll_interval=0.02)
    except filelock.Timeout:
        raise TimeoutError(f"another process has held {folder} for {seconds} s") from None
    with held:
        yield


def size_of(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with suppress(OSError):
            total += file.stat().st_size
    return total


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")

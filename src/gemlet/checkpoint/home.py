"""Where gemlet keeps what it stores, and the one way in which it writes there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def home() -> Path:
    """`GEMLET_HOME`, or else the user's cache folder. It may not exist yet."""
    if given := os.environ.get("GEMLET_HOME"):
        return Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (Path's own raises for an unknown user)
    import platformdirs

    return platformdirs.user_cache_path("gemlet", appauthor=False)


def private_folder(folder: Path) -> Path:
    """Create `folder` and its missing parents for the owner only. Those that exist keep their permissions."""
    if not folder.is_dir():
        if folder.parent != folder:
            private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@contextmanager
def atomic_writer(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file, for the owner only, that replaces `path` when the block ends without an exception.

    Until then it is `.NAME.RANDOM.tmp` beside `path`. Without `durable` it is not flushed to the disk first, so a
    power cut may leave it damaged: that suits only files with a checksum. Failures are plain `OSError`s, since most
    callers can carry on without their file.
    """
    temporary = private_folder(path.parent) / f".{path.name}.{os.urandom(6).hex()}.tmp"
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(data)

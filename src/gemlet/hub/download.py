"""Bringing files from the hub, so that an interruption at any moment loses little and breaks nothing.

`hf_hub_download` deletes what it has when it is interrupted, so a cut download of gigabytes would start again from
zero, and it does not check the checksum. So the bytes are gathered here, and the library then finds the finished blob
in its cache and links it into a snapshot. With GEMLET_HOME set, the files go to the repository's folder instead.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from gemlet.errors import CheckpointError, HubError
from gemlet.formats.file_names import MODULES
from gemlet.formats.spec_rules import AssistantError, EmbedderError
from gemlet.hub import store
from gemlet.hub.outline import remote_outline
from gemlet.hub.remote import RemoteFile, Repository
from gemlet.hub.selection import Choice, Role
from gemlet.hub.store import Blob, Manifest
from gemlet.storage import private_folder

# A header may have 16 MB, so reading it first would save little on a download smaller than this.
_CHECK_FIRST_BYTES = 64_000_000
_ALSO_TAKEN = {"model": (), "draft": (AssistantError,), "embedder": (EmbedderError,), "any": (EmbedderError,)}

# Whether to draw a bar, or a function of the bytes done and their total, which may raise to stop the download.
Reporting = bool | Callable[[int, int | None], None]


def download_model(repository: Repository, choice: Choice, *, progress: Reporting, role: Role) -> Path:
    """A model that gemlet cannot run is refused from its header or config, before its weights come."""
    files = [repository.describe(name) for name in choice.files]
    manifest = Manifest.read(repository.name)
    sizes = [file.version.size for file in files if not (_is_current(manifest, file) or _cached(repository, file))]
    if None in sizes or sum(filter(None, sizes)) > _CHECK_FIRST_BYTES:
        with suppress(*_ALSO_TAKEN[role]):
            remote_outline(repository, choice)
            if role == "embedder" and not choice.gguf and MODULES not in choice.files:
                raise CheckpointError(f"{repository.name} is not an embedding model: it has no {MODULES}.")
    return _download(repository, files, choice, progress) / choice.gguf


def download_projector(repository: Repository, name: str, *, progress: Reporting) -> Path:
    return _download(repository, [repository.describe(name)], None, progress) / name


def _download(repository: Repository, files: Sequence[RemoteFile], choice: Choice | None, progress: Reporting) -> Path:
    """Make the files in the repository's folder those of the hub, and return that folder."""
    folder = Manifest(repository.name).folder
    try:
        with _locked(private_folder(folder) / store.LOCK, repository.name, progress):
            manifest = Manifest.read(repository.name)  # another process may have done the work
            changed = [file for file in files if not _is_current(manifest, file)]
            if os.environ.get("GEMLET_HOME"):
                fetched = _fetch(repository, changed, private_folder(folder / ".partial"), "", progress)
            else:
                fetched = {}
                _fill_shared_cache(repository, manifest, files, changed, progress)
            _install(repository, manifest, changed, fetched, choice)
    except OSError as error:
        place = Path(error.filename).parent if error.filename else "the cache"
        raise CheckpointError(
            f"{repository.name} cannot be stored in {place} ({error.strerror}); set GEMLET_HOME to another folder."
        ) from None
    return folder


def _is_current(manifest: Manifest, file: RemoteFile) -> bool:
    if not manifest.has([file.name]):
        return False
    stored = manifest.files[file.name]
    return stored.tag == file.version.tag and file.version.size in (None, stored.size)


def _cached(repository: Repository, file: RemoteFile) -> Path | None:
    """This version of the file in the shared cache. A cache that was made without links has it only in a snapshot."""
    for folder in map(store.cache_folder, store.cached_spellings(repository.name)):
        for path in (folder / "blobs" / file.version.tag, folder / "snapshots" / repository.commit / file.name):
            with suppress(OSError):
                if path.is_file() and file.version.size in (None, path.stat().st_size):
                    return path.resolve()
    return None


def _fill_shared_cache(
    repository: Repository,
    manifest: Manifest,
    files: Sequence[RemoteFile],
    changed: Sequence[RemoteFile],
    progress: Reporting,
) -> None:
    """The cache may be read-only, so nothing is written if its snapshot has all that has `changed`."""
    spelling = next(iter(store.cached_spellings(repository.name)), repository.name)
    folder = store.cache_folder(spelling)
    blobs, snapshot = folder / "blobs", folder / "snapshots" / repository.commit
    if all(_cached(repository, file) and (snapshot / file.name).exists() for file in changed):
        return
    lock = folder.parent / ".locks" / folder.name / "gemlet.lock"  # users with homes of their own may share one cache
    for needed in (blobs, snapshot.parent, lock.parent):
        needed.mkdir(parents=True, exist_ok=True)
    with _locked(lock, repository.name, progress):
        # The ending is the one by which `hf cache` knows an unfinished download.
        for file, partial in _fetch(repository, changed, blobs, ".incomplete", progress).items():
            blob = partial.replace(blobs / file.version.tag)
            manifest.blobs.append(Blob(file.name, blob.name, blob.stat().st_mtime_ns))
            manifest.write()
        repository.add_to_snapshot(spelling, [file.name for file in files if (blobs / file.version.tag).exists()])


@contextmanager
def _locked(path: Path, repository: str, progress: Reporting) -> Iterator[None]:
    lock = FileLock(path)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        if progress is True:
            print(f"Waiting for another download of {repository}.", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def _fetch(
    repository: Repository, files: Sequence[RemoteFile], folder: Path, ending: str, progress: Reporting
) -> dict[RemoteFile, Path]:
    """Gather in `folder` those of `files` that the shared cache lacks, and return where each is."""
    # Weights first: a mirror that serves only small files then fails as a refusal.
    files = sorted(files, key=lambda file: (not file.sha256, -(file.version.size or 0)))
    partials = {file: _partial(folder, file, ending) for file in files if not _cached(repository, file)}
    sizes = [file.version.size for file in partials]
    total, done = sum(filter(None, sizes)), sum(path.stat().st_size for path in partials.values())
    if total - done > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(
            f"{repository.name} needs {decimal(total - done)}, but {folder.parent} has {decimal(free)} free; "
            "make room, or set GEMLET_HOME to another disk."
        )
    with _bar(repository.name, done, None if None in sizes else total, bool(partials) and progress) as advance:
        for index, (file, partial) in enumerate(partials.items()):
            try:
                _complete(repository, file, partial, advance)
            except HubError as error:
                if not (size := partial.stat().st_size) and index == 0:
                    raise
                # Once weights have come the hub has not refused, and a HubError would let another model stand in.
                whole = f" of {decimal(file.version.size)}" if file.version.size else ""
                raise CheckpointError(
                    f"The download of {file.name} broke off at {decimal(size)}{whole}; "
                    "run the command again to go on from there."
                ) from error
    return partials


def _partial(folder: Path, file: RemoteFile, ending: str) -> Path:
    """The file to add to. What gemlet fetched of another version of it is deleted."""
    stem, version = (hashlib.sha256(ascii(key).encode()).hexdigest()[:16] for key in (file.name, file.version))
    partial = folder / f"{stem}.{version}{ending}"
    for other in folder.glob(stem + ".*"):
        if other != partial or (file.version.size is not None and other.stat().st_size > file.version.size):
            other.unlink()
    partial.touch()
    return partial


def _complete(repository: Repository, file: RemoteFile, partial: Path, advance: Callable[[int], None]) -> None:
    with partial.open("r+b") as output:
        digest = hashlib.file_digest(output, "sha256")
        while True:
            start = output.tell()
            for chunk in repository.read(file, start, file.version.size):
                output.write(chunk)
                digest.update(chunk)
                advance(len(chunk))
            # Without a size, only the checksum tells a cut connection from the end of the file.
            sound = file.sha256 in ("", digest.hexdigest())
            if sound or output.tell() == start:
                break
        output.flush()
        os.fsync(output.fileno())
    if not sound:
        partial.unlink()
        raise CheckpointError(f"{file.name} arrived damaged (its checksum is wrong); run the command again.")


def _install(
    repository: Repository,
    manifest: Manifest,
    changed: Sequence[RemoteFile],
    fetched: dict[RemoteFile, Path],
    choice: Choice | None,
) -> None:
    """Move the `fetched` files into place and link the rest. The manifest names a file only while it is whole."""
    outdated = {file.name for file in changed}
    if choice:
        # A file that the model has dropped, such as an older template, would otherwise still be read.
        outdated |= {name for old in manifest.choices if old.gguf == choice.gguf for name in old.files} - {
            *choice.files
        }
    manifest.files = {name: version for name, version in manifest.files.items() if name not in outdated}
    manifest.write()
    for name in outdated:
        (manifest.folder / name).unlink(missing_ok=True)
    for file in changed:
        path = manifest.folder / file.name
        private_folder(path.parent)
        if file in fetched:
            fetched[file].replace(path)
        elif blob := _cached(repository, file):
            path.symlink_to(blob)
        manifest.files[file.name] = replace(file.version, size=path.stat().st_size)
    if choice:
        others = [old for old in manifest.choices if old.gguf != choice.gguf]
        manifest.choices = [*(replace(old, default=False) if choice.default else old for old in others), choice]
    manifest.write()


@contextmanager
def _bar(name: str, done: int, total: int | None, progress: Reporting) -> Iterator[Callable[[int], None]]:
    def report(count: int) -> None:
        nonlocal done
        done += count
        if callable(progress):
            progress(done, total)

    if progress is not True:
        yield report
        return
    print(f"Downloading {name} ({decimal(total) if total else 'size unknown'})", file=sys.stderr, flush=True)
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda count: bar.advance(task, count)

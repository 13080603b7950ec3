"""Building a model's shortlist, once."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock, Timeout

from gemlet.backends.base import Floats, StoredSketch
from gemlet.backends.native import NativeBackend
from gemlet.backends.native.shortlist import SketchLayout
from gemlet.engine import Engine, EngineConfig
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint, open_checkpoint
from gemlet.shortlist import store
from gemlet.shortlist.background import reason_to_decline
from gemlet.shortlist.check import measure, passes
from gemlet.shortlist.passages import LONGEST, prompts
from gemlet.shortlist.sketch import sketch_parts
from gemlet.shortlist.store import Accuracy, Header
from gemlet.storage import atomic_writer, private_folder
from gemlet.tokenizer import load_tokenizer

_PROGRESS_TOTAL = 1000

Advance = Callable[[float], None]


@dataclass(frozen=True)
class Outcome:
    kept: bool  # whether the model now has a shortlist
    message: str  # one sentence for the user
    accuracy: Accuracy | None = None  # the check's figures; None if the model was declined without a build
    built: bool = False  # by this call, rather than an earlier one


def ensure_shortlist(
    path: Path,
    *,
    threads: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    on_wait: Callable[[], None] | None = None,
    force: bool = False,
) -> Outcome:
    """Build and check the shortlist of the model at `path`, unless that has been done.

    `on_progress(done, total)` is called only during a build, and `on_wait()` before waiting for another process's.
    `force` keeps one that fails its check or cannot pay.
    """
    checkpoint = open_checkpoint(path)
    target = store.path_for(checkpoint)
    if header := _stored_header(checkpoint, target, force):
        return _outcome(header, built=False)
    if reason := reason_to_decline(checkpoint, force):
        return Outcome(False, f"This model gets no shortlisted head: {reason}.")
    try:
        with _only_build(target, on_wait):
            if header := _stored_header(checkpoint, target, force):  # another process has done the work
                return _outcome(header, built=False)
            with atomic_writer(target, durable=False) as file:
                header = _build(checkpoint, file, threads, _Progress(on_progress), force)
            store.attempts_path(target).unlink(missing_ok=True)
    except OSError as error:
        raise GemletError(f"The shortlisted head cannot be stored in {target.parent}: {error.strerror}.") from None
    store.remove_others(target, header.source)
    return _outcome(header, built=True)


def build_in_background(path: str, threads: int) -> None:
    """The whole work of a process that `AutoShortlist` starts."""
    ensure_shortlist(Path(path), threads=threads, on_wait=sys.exit)


def _stored_header(checkpoint: Checkpoint, target: Path, force: bool) -> Header | None:
    """None if there has to be a build."""
    header = store.read_sound_header(target, SketchLayout(checkpoint.spec.vocab_size, checkpoint.spec.width).bytes)
    return header if header and (header.kept or not force) else None


@contextmanager
def _only_build(target: Path, on_wait: Callable[[], None] | None) -> Iterator[None]:
    path = store.lock_path(target)
    private_folder(path.parent)
    lock = FileLock(path, mode=0o600)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        if on_wait:
            on_wait()
        held = lock.acquire()
    with held:
        for unfinished in target.parent.glob(f".{target.name}.*.tmp"):  # of a build that was killed
            unfinished.unlink(missing_ok=True)
        yield


def _outcome(header: Header, *, built: bool) -> Outcome:
    accuracy = header.accuracy
    if passes(accuracy):
        verdict = "passed its check"
    else:
        verdict = "failed its check " + ("but was kept" if header.kept else "and is not used")
    message = (
        f"The shortlisted head {verdict}: the same top token at {accuracy.same_top:,} of {accuracy.positions:,} "
        f"positions, and {accuracy.lost:.1g} of the top-64 probability lost."
    )
    return Outcome(header.kept, message, accuracy, built)


class _Progress:
    def __init__(self, report: Callable[[int, int], None] | None) -> None:
        self._report, self._done = report, 0.0

    def stage(self, weight: float) -> Advance:
        """For a stage that is `weight` of the build: a function to call with each further share of that stage."""

        def advance(share: float) -> None:
            self._done += weight * share
            if self._report:
                self._report(round(self._done * _PROGRESS_TOTAL), _PROGRESS_TOTAL)

        return advance


def _build(checkpoint: Checkpoint, file: BinaryIO, threads: int | None, progress: _Progress, force: bool) -> Header:
    progress.stage(0)(0)
    backend, tokenizer = NativeBackend(checkpoint.spec, checkpoint.tensors, threads), load_tokenizer(checkpoint)
    fit = _hidden_states(backend, prompts(checkpoint, tokenizer, "fit"), progress.stage(0.4))
    other = _hidden_states(backend, prompts(checkpoint, tokenizer, "check"), progress.stage(0.1))

    checksum = 0
    for offset, part in sketch_parts(checkpoint.tensors[checkpoint.spec.head], fit, progress.stage(0.35)):
        file.seek(store.HEADER_BYTES + offset)
        file.write(part.data)
        checksum = (checksum + store.checksum(part, offset)) % 2**64
    file.flush()

    # What is checked is the file itself, through the code that will use it.
    shortlist = backend.read_shortlist(StoredSketch(Path(file.name), store.HEADER_BYTES, checksum))
    if shortlist is None:
        raise OSError(0, "the file does not read back as it was written")
    accuracy = measure(shortlist, backend, other, progress.stage(0.15))

    kept = force or passes(accuracy)
    source = hashlib.sha256(os.fsencode(checkpoint.path.absolute())).hexdigest()[:32]
    header = Header(kept, accuracy, checksum if kept else 0, source)
    store.write_header(file, header)
    if not kept:
        file.truncate(store.HEADER_BYTES)
    return header


def _hidden_states(backend: NativeBackend, texts: list[list[int]], advance: Advance) -> Floats:
    engine, total, states = Engine(backend, EngineConfig(context=LONGEST + 1)), sum(map(len, texts)), []
    for ids in texts:
        states.append(engine.hidden_states(ids))
        advance(len(ids) / total)
    return np.concatenate(states)

"""Getting a shortlist without being asked: another process builds it, and a loaded model takes it up."""

import os
import time
from contextlib import suppress
from pathlib import Path

from gemlet.backends.native import NativeBackend
from gemlet.backends.native.shortlist import SketchLayout
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.shortlist import store
from gemlet.storage import home, private_folder
from gemlet.system import free_memory, start_detached, usable_cores

# A build may be killed, as when its container ends, so one failure proves little.
MOST_ATTEMPTS = 3
MOST_SECONDS = 3600  # of one build; the next starts no sooner

# Below these, a shortlist saves too little to be worth its build and its memory.
_LEAST_VOCABULARY = 32_768
_LEAST_SHARE = 0.1  # of the bytes read for a token

_BUILD_OVERHEAD = 400 << 20  # the interpreter, the tokenizer, pages and logits

# It gives way before it imports anything large.
_CHILD = """
from gemlet.system import become_idle
become_idle({seconds})
from gemlet.shortlist.build import build_in_background
build_in_background({path!a}, {threads})
"""


def is_enabled() -> bool:
    if (value := os.environ.get("GEMLET_AUTO_SHORTLIST") or "on") not in ("on", "off"):
        raise GemletError(f"GEMLET_AUTO_SHORTLIST must be on or off, not {value!r:.40}.")
    return value == "on"


def reason_to_decline(checkpoint: Checkpoint, force: bool = False) -> str | None:
    spec, head = checkpoint.spec, checkpoint.spec.head
    if not SketchLayout.suits(spec.width):
        return f"its width of {spec.width} is not supported"
    if force:
        return None
    if spec.vocab_size < _LEAST_VOCABULARY:
        return "its vocabulary is too small to gain from one"
    read = 0.0
    for name, tensor in checkpoint.tensors.items():
        if name == head or name not in ("embedding", "per_layer_embedding"):
            used = spec.experts.chosen / spec.experts.count if spec.experts and len(tensor.shape) == 3 else 1
            read += tensor.nbytes * used
    return "its head is too small a part of it" if checkpoint.tensors[head].nbytes < _LEAST_SHARE * read else None


def build_bytes(checkpoint: Checkpoint) -> int:
    """An upper estimate of a build's memory. Fitting holds thousands of hidden states and several square matrices."""
    spec = checkpoint.spec
    weights = sum(tensor.nbytes for name, tensor in checkpoint.tensors.items() if name != "per_layer_embedding")
    fitting = spec.width * (128 * 1024 + 64 * spec.width)
    return weights + SketchLayout(spec.vocab_size, spec.width).bytes + fitting + _BUILD_OVERHEAD


class AutoShortlist:
    """An engine's `Upkeep`, for a back end that was opened without a shortlist. It never raises and never prints.

    `spare` is the memory that the loaded model leaves. A build must fit in that even if this process is about to end,
    since the next command will load the model again while the build is running.
    """

    def __init__(self, checkpoint: Checkpoint, backend: NativeBackend, threads: int | None, spare: int) -> None:
        self._checkpoint, self._backend, self._spare = checkpoint, backend, spare
        self._model_path = checkpoint.path.absolute()
        self._threads = max(1, (threads or usable_cores()) // 2)  # priorities do not share out memory's bandwidth
        self._target: Path | None = None  # the shortlist's file; not worked out before the first reply has ended
        self._seen: tuple[int, int] | None = None  # the version of that file that was last read
        self._settled = False

    def before_replies(self) -> None:
        if self._settled or not self._target:
            return
        with suppress(OSError, MemoryError):
            status = self._target.stat()
            if (version := (status.st_ino, status.st_mtime_ns)) != self._seen:
                self._seen = version
                if status.st_size <= self._spare and (sketch := store.find_sketch(self._checkpoint)):
                    self._backend.shortlist = self._backend.read_shortlist(sketch)
                    self._settled = self._backend.shortlisted

    def after_replies(self) -> None:
        if self._settled or self._target:
            return
        with suppress(OSError, GemletError):
            self._target = store.path_for(self._checkpoint)
            self._settled = store.is_rejected(self._target)
            self.before_replies()  # another process may have built it since this model was loaded
            if not self._settled and self._can_build() and _count_attempt(store.attempts_path(self._target)):
                threads = str(self._threads)
                start_detached(
                    _CHILD.format(seconds=MOST_SECONDS, path=str(self._model_path), threads=threads),
                    GEMLET_HOME=str(home()),
                    OMP_NUM_THREADS=threads,
                    OPENBLAS_NUM_THREADS=threads,
                    VECLIB_MAXIMUM_THREADS=threads,
                )

    def _can_build(self) -> bool:
        checkpoint = self._checkpoint
        return not reason_to_decline(checkpoint) and build_bytes(checkpoint) <= min(self._spare, free_memory())


def _count_attempt(record: Path) -> bool:
    """Adds a byte to `record`, unless it is too soon or too late for another. In a read-only home this raises."""
    with suppress(FileNotFoundError):
        status = record.stat()
        if status.st_size >= MOST_ATTEMPTS or abs(time.time() - status.st_mtime) < MOST_SECONDS:
            return False
    private_folder(record.parent)
    with record.open("ab") as file:
        file.write(b".")
    return True

"""The embedding model that Python users hold, and the choice of one for searching documents."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gemlet import hub
from gemlet.api.options import MOST_THREADS, whole_number
from gemlet.backends.native.encoder import NativeEncoder
from gemlet.errors import CheckpointError, ClosedError, GemletError, HubError, UnreachableError
from gemlet.fork_guard import unforked
from gemlet.formats.embedder import EmbedderCheckpoint, open_embedder_checkpoint
from gemlet.formats.fingerprint import fingerprint
from gemlet.storage import home
from gemlet.system import return_freed_memory
from gemlet.tokenizer.embedder import EmbedderTokenizer, load_embedder_tokenizer

Name = str | os.PathLike[str]

NONE = "none"
_STEP_ROWS = 384  # a longer text has a step to itself
_VERSION = 1  # of the arithmetic. Stored vectors are keyed by it
_RETRY_SECONDS = 600

_choosing = threading.Lock()
_kept: dict[tuple[str, int | None], "Embedder"] = {}  # the one that a search last used
_refusals: dict[object, tuple[float, Path | None]] = {}  # when to ask the hub again, and what stands in until then


class _Parts(NamedTuple):
    """All that holds memory or files."""

    checkpoint: EmbedderCheckpoint
    tokenizer: EmbedderTokenizer
    encoder: NativeEncoder


class Embedder:
    """Made by `gemlet.load_embedder`. Several threads may use one at once."""

    def __init__(self, checkpoint: EmbedderCheckpoint, threads: int | None, quantise: bool) -> None:
        self._path, self._spec, self._quantise = checkpoint.path, checkpoint.spec, quantise
        self._held: _Parts | None = _Parts(
            checkpoint,
            load_embedder_tokenizer(checkpoint),
            NativeEncoder(checkpoint.spec, checkpoint.tensors, threads, quantise),
        )
        self.step_lock: AbstractContextManager[object] = threading.Lock()  # may be one that engines share
        self.dimensions, self.max_tokens = self._spec.dimensions, self._spec.max_tokens
        self.prompts = {"query": "", "document": "", **self._spec.prompts}

    def __repr__(self) -> str:
        return f"<gemlet.Embedder {self.name}: {self.dimensions} dimensions>"

    def close(self) -> None:
        """Give back the memory, once the current step has ended. Calls that are under way raise `ClosedError`."""
        self._held = None
        with self.step_lock:
            return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def closed(self) -> bool:
        return self._held is None

    @property
    def _parts(self) -> _Parts:
        if (parts := self._held) is None:
            raise ClosedError
        return parts

    @property
    def checkpoint(self) -> EmbedderCheckpoint:
        return self._parts.checkpoint

    @property
    def _tokenizer(self) -> EmbedderTokenizer:
        return self._parts.tokenizer

    @cached_property
    def name(self) -> str:
        return hub.name_of(self._path)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two embedders only if their vectors may be compared."""
        return f"{fingerprint(self.checkpoint)} {_VERSION} {'q8' if self._quantise else 'stored'}"

    def count_tokens(self, text: str, kind: str | None = "document") -> int:
        """All that the model reads for `text`, with its prompt and control tokens."""
        return sum(map(len, self._pieces(text, self._prompt(kind))))

    def embed(
        self,
        texts: str | Iterable[str],
        kind: str | None = "document",
        dimensions: int | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> NDArray[np.float32]:
        """`[texts, dimensions]`, each row of length 1; or one vector for one string. See docs/reference/python.md."""
        if isinstance(texts, str):
            vector: NDArray[np.float32] = self.embed([texts], kind, dimensions, on_progress)[0]
            return vector
        if not isinstance(texts, Iterable):
            raise GemletError(f"Texts must be a string or a list of strings, not {type(texts).__name__}.")
        prompt, size, listed = self._prompt(kind), self._size(dimensions), list(texts)
        unpooled = 0 if self._spec.pools_prompt or not prompt else len(self._opening(prompt))
        sums = np.zeros((len(listed), self.dimensions), np.float32)
        for owners, pieces in self._steps(listed, prompt):
            with unforked(), self.step_lock:
                vectors = self._parts.encoder.encode(pieces, unpooled)
            lengths = np.array([[len(piece)] for piece in pieces], np.float32)
            np.add.at(sums, owners, _normalised(vectors) * lengths)
            if on_progress:
                on_progress(owners[-1], len(listed))
        if on_progress:
            on_progress(len(listed), len(listed))
        return _normalised(sums[:, :size])

    async def aembed(
        self, texts: str | Iterable[str], kind: str | None = "document", dimensions: int | None = None
    ) -> NDArray[np.float32]:
        """`embed` on another thread. Cancelling the task stops it after the current step."""
        import asyncio

        abandoned = threading.Event()

        def check(done: int, total: int) -> None:
            if abandoned.is_set():
                raise asyncio.CancelledError

        try:
            return await asyncio.to_thread(self.embed, texts, kind, dimensions, check)
        finally:
            abandoned.set()

    def _prompt(self, kind: str | None) -> str:
        if kind is not None and (not isinstance(kind, str) or kind not in self.prompts):
            raise GemletError(f"This model has no prompt called {kind!r:.40}; it has {', '.join(self.prompts)}.")
        return "" if kind is None else self.prompts[kind]

    def _size(self, dimensions: int | None) -> int:
        size = whole_number("dimensions", dimensions, 1, self.dimensions) or self.dimensions
        if size < self.dimensions and not self._spec.matryoshka:
            raise GemletError(f"{self.name} was not trained for fewer than its {self.dimensions} dimensions.")
        return size

    def _opening(self, prompt: str) -> list[int]:
        """A prompt's last space belongs to the first word of the text."""
        return self._tokenizer.before + self._tokenizer.encode(prompt.rstrip(" "))

    @unforked()
    def _pieces(self, text: str, prompt: str) -> list[list[int]]:
        """A text that is too long becomes pieces of equal length, each with the prompt."""
        encode, before, after = self._tokenizer
        if isinstance(text, str) and not text.startswith(tuple(filter(None, self.prompts.values()))):
            text = prompt + text  # many clients add the prompt themselves
        else:
            prompt = ""
        ids = before + encode(text)
        if not ids and not after:
            raise GemletError("This model cannot embed an empty text.")
        if len(ids) + len(after) <= self.max_tokens:
            return [ids + after]
        opening = ids[: len(self._opening(prompt))]
        own, room = ids[len(opening) :], self.max_tokens - len(opening) - len(after)
        if room < 1:
            raise CheckpointError(f"The prompt of {self.name} fills all of its {self.max_tokens} tokens.")
        count = -(-len(own) // room)
        return [[*opening, *own[len(own) * at // count : len(own) * (at + 1) // count], *after] for at in range(count)]

    def _steps(self, texts: list[str], prompt: str) -> Iterator[tuple[list[int], list[list[int]]]]:
        """The pieces of each step, with the number of the text that each is from."""
        owners: list[int] = []
        pieces: list[list[int]] = []
        rows = 0
        for owner, text in enumerate(texts):
            for piece in self._pieces(text, prompt):
                if pieces and rows + len(piece) > _STEP_ROWS:
                    yield owners, pieces
                    owners, pieces, rows = [], [], 0
                owners.append(owner)
                pieces.append(piece)
                rows += len(piece)
        if pieces:
            yield owners, pieces


def _normalised(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    normalised: NDArray[np.float32] = (vectors / np.maximum(lengths, 1e-30)).astype(np.float32)
    return normalised


def load_embedder(
    model: Name = hub.DEFAULT_EMBEDDER, threads: int | None = None, *, quantise: bool = True, progress: bool = True
) -> Embedder:
    """Load an embedding model by alias, hub repository, folder or GGUF file. See docs/reference/python.md."""
    threads = whole_number("threads", threads, 1, MOST_THREADS)
    return Embedder(open_embedder_checkpoint(hub.resolve(model, progress=progress, role="embedder")), threads, quantise)


def default_embedder() -> Path:
    """Its files; or if the hub refuses those, with a warning, a stand-in's."""
    try:
        return hub.resolve(hub.DEFAULT_EMBEDDER, role="embedder")
    except HubError as refusal:
        if isinstance(refusal, UnreachableError) and not hub.on_disk(hub.FALLBACK_EMBEDDER, "embedder"):
            raise
        path = hub.resolve(hub.FALLBACK_EMBEDDER, role="embedder")
        warnings.warn(
            f"The default embedder, {hub.DEFAULT_EMBEDDER}, is not available. {refusal} "
            f"Using {hub.FALLBACK_EMBEDDER} instead, which is much smaller and is not a Gemma model.",
            stacklevel=2,
        )
        return path


def choose_embedder(choice: Name | None, threads: int | None = None) -> Embedder | None:
    """For searching: the one named, or else in $GEMLET_EMBEDDER, or else the default. None means words alone."""
    if choice is None:
        choice = os.environ.get("GEMLET_EMBEDDER") or None
    if choice == NONE:
        return None
    with _choosing:
        path = _default_for_search() if choice is None else hub.resolve(choice, role="embedder")
        if path is None:
            return None
        checkpoint = open_embedder_checkpoint(path)
        if (key := (fingerprint(checkpoint), threads)) not in _kept or _kept[key].closed:
            _kept.clear()
            _kept[key] = Embedder(checkpoint, whole_number("threads", threads, 1, MOST_THREADS), quantise=True)
        return _kept[key]


def _default_for_search() -> Path | None:
    """A refusal is remembered for a while, or a batch would wait for the hub, and be told so, once for each file."""
    if stored := hub.on_disk(hub.DEFAULT_EMBEDDER, "embedder"):
        return stored
    place = home(), os.environ.get("HF_ENDPOINT"), os.environ.get("HF_HUB_OFFLINE")
    if place not in _refusals or time.monotonic() > _refusals[place][0]:
        path = None
        try:
            path = default_embedder()
        except HubError as error:
            warnings.warn(
                f"Searching by words alone, since no embedder is available. {error} "
                "With GEMLET_EMBEDDER=none, gemlet does not look for one.",
                stacklevel=3,
            )
        _refusals[place] = time.monotonic() + _RETRY_SECONDS, path
    return _refusals[place][1]

"""An embedding model on the native executor. Each step reads some texts whole, and nothing outlives it."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, Floats, Ints, kind_of
from gemlet.backends.native import _core
from gemlet.backends.native.blocks import NativeBlockRunner
from gemlet.backends.native.graph import NativeRecorder
from gemlet.backends.native.targets import choose_kernels, kv_layout
from gemlet.backends.native.weights import Weights, dequantise, reading_weights
from gemlet.backends.recorder import Traced
from gemlet.errors import CheckpointError, NumericalError
from gemlet.formats.tensors import StoredTensor
from gemlet.model.embedding import BertSpec, EmbedderSpec, bert_states, decoder_states, project
from gemlet.system import usable_cores

_KEPT_PAGES = 64  # of each kind, between steps


class _Recorder(NativeRecorder):
    def take_rows(self, x: Traced, layer: int) -> Traced:
        return x  # every row needs every layer


class NativeEncoder:
    """Not thread-safe. A text has pages of its own, so its bits do not depend on the others in its step."""

    def __init__(
        self, spec: EmbedderSpec, tensors: Mapping[str, StoredTensor], threads: int | None, quantise: bool
    ) -> None:
        kernels, body = choose_kernels(), spec.body
        self._spec, self._executor = spec, _core.Executor(kernels, threads or usable_cores())
        self._kv_type = kv_layout(kernels, "f16" if quantise else "f32")
        self._page_bytes = [0, 0]
        self._places: dict[tuple[int, ...], _core.KvPlace] = {}
        self._pages: list[list[_core.Buffer]] = [[], []]
        self._placed: Floats | None = None
        layers = {name for name in tensors if quantise and name.startswith("layers.")}
        self._weights = Weights(tensors, self._executor, quantisable=layers)
        self._head = NativeBlockRunner(tensors, self._executor)
        try:
            recorder = _Recorder(self._weights, self._place_kv)
            if isinstance(body, BertSpec):
                positions, types = (dequantise(tensors[name], self._executor) for name in ("positions", "token_types"))
                self._placed = positions + types
                self._program = recorder.program(bert_states(recorder, body, recorder.input(body.width)))
            else:
                self._program = recorder.program(decoder_states(recorder, body))
        except ValueError as error:
            raise CheckpointError(f"The native back end cannot run this model: {error}.") from None

    def encode(self, texts: Sequence[Sequence[int]], unpooled: int = 0) -> Floats:
        """A vector for each text, not normalised. A mean leaves out the first `unpooled` tokens of each."""
        lengths = np.array([len(text) for text in texts], np.int32)
        states, ends = self._states(texts, lengths), np.cumsum(lengths)
        if not np.isfinite(states).all():
            self._pages = [[], []]
            raise NumericalError("The embedding model computed NaN or infinity; its weights may be damaged.")
        if self._spec.pooling == "mean":
            each = np.split(states, ends[:-1])
            pooled = np.stack([rows[min(unpooled, len(rows) - 1) :].mean(axis=0, dtype=np.float64) for rows in each])
        else:
            pooled = states[ends - 1 if self._spec.pooling == "last" else ends - lengths]
        pooled = pooled.astype(np.float32)
        return self._head.run(partial(project, dense=self._spec.dense), pooled) if self._spec.dense else pooled

    def _states(self, texts: Sequence[Sequence[int]], lengths: Ints) -> Floats:
        owners = np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        states = np.empty((len(owners), self._spec.body.width), np.float32)
        with reading_weights():
            self._executor.run(
                self._program,
                states,
                [len(owners)],
                [] if self._placed is None else [self._placed[positions]],
                np.fromiter(chain.from_iterable(texts), np.int32),
                positions,
                owners,
                self._key_ranges(positions, lengths[owners]),
                self._tables([-(-int(length) // PAGE_TOKENS) for length in lengths]),
            )
        return states

    def _key_ranges(self, positions: Ints, ends: Ints) -> Ints:
        spec = self._spec
        ranges = np.zeros((2, 2, len(positions)), np.int32)
        ranges[:, 1] = positions + 1 if spec.causal else ends
        if spec.radius is not None:
            ranges[LOCAL] = np.maximum(positions - spec.radius, 0), np.minimum(positions + spec.radius + 1, ends)
        elif not isinstance(spec.body, BertSpec) and spec.body.window:
            ranges[LOCAL, 0] = np.maximum(positions + 1 - spec.body.window, 0)
        return ranges

    def _tables(self, counts: list[int]) -> list[list[tuple[int, list[_core.Buffer]]]]:
        supplies = []
        for pages, size in zip(self._pages, self._page_bytes, strict=True):
            pages += [_core.Buffer(size) for _ in range(sum(counts) - len(pages) if size else 0)]
            supplies.append(iter(pages.copy()))
            del pages[_KEPT_PAGES:]
        return [[(0, list(islice(supply, count))) for supply in supplies] for count in counts]

    def _place_kv(self, layer: int, heads: int, dim: int) -> _core.KvPlace:
        """Keys and values are dead once their layer has attended, so layers of one shape take turns in one place."""
        body = self._spec.body
        kind = GLOBAL if isinstance(body, BertSpec) else kind_of(body.layers[layer])
        # Those that later layers share are the last of their kind to be written, so they too stay long enough.
        if (key := (kind, heads, dim)) not in self._places:
            self._places[key] = _core.KvPlace(kind, self._page_bytes[kind], heads, dim, self._kv_type)
            self._page_bytes[kind] += heads * _core.kv_head_bytes(self._kv_type, dim)
        return self._places[key]

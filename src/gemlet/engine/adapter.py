"""An adapter inside the engine. Each sequence has its own or none, and they all share steps."""

import numpy as np

from gemlet.backends.base import Backend, Floats, HeadRows, Ints
from gemlet.engine.cache.snapshots import Tokens
from gemlet.model.adapter import Adapter


class LoadedAdapter:
    """The back end holds the changed matrices. Replaced rows of the embedding go to it with each step."""

    def __init__(self, backend: Backend, adapter: Adapter, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.changes = backend.adapt(adapter.matrices)
        self._spec = spec = backend.spec
        self._ids = np.array(sorted(adapter.rows), np.int32)
        self._rows = np.array([adapter.rows[token] for token in self._ids.tolist()], np.float32).reshape(-1, spec.width)
        self.head_rows = HeadRows(self._ids, self._rows, spec.logit_cap) if spec.tied_head and adapter.rows else None

    def embeddings(self, tokens: Tokens) -> tuple[Ints, Floats]:
        """The places in `tokens` of those that have a row here, and what the first layer gets for them."""
        places = np.flatnonzero(np.isin(tokens, self._ids)) if len(self._ids) else self._ids
        with np.errstate(over="ignore"):  # an infinity is reported once, when it reaches the logits
            return places.astype(np.int32), self._rows[self._ids.searchsorted(tokens[places])] * self._spec.embed_scale

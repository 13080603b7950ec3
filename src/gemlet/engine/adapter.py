"""An adapter inside the engine. Each sequence has its own or none, and they all share steps."""

import numpy as np

from gemlet.backends.base import Backend, Floats, Ints
from gemlet.engine.cache.snapshots import Keys
from gemlet.model.adapter import Adapter


class LoadedAdapter:
    """The back end changes the matrices. Replaced rows of the embedding are put in here, on the way in and out."""

    def __init__(self, backend: Backend, adapter: Adapter, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.changes = backend.adapt(adapter.matrices)
        self._spec = spec = backend.spec
        self._ids = np.array(sorted(adapter.rows), np.int32)
        self._rows = np.array([adapter.rows[token] for token in self._ids.tolist()], np.float32).reshape(-1, spec.width)
        self.head_ids = self._ids if spec.tied_head else self._ids[:0]  # tokens whose logits the head gets wrong

    def embeddings(self, keys: Keys) -> tuple[Ints, Floats]:
        """The places in `keys` of the tokens that have a row here, and what the first layer gets for them."""
        places = np.flatnonzero(np.isin(keys, self._ids)) if len(self._ids) else self._ids
        with np.errstate(over="ignore"):  # an infinity is reported once, when it reaches the logits
            return places.astype(np.int32), self._rows[self._ids.searchsorted(keys[places])] * self._spec.embed_scale

    def correct(self, hidden: Floats, logits: Floats, ids: Ints | None = None) -> None:
        """Put right one row of the head's `logits`, which are those of `ids` or else of all tokens."""
        if not len(self.head_ids):
            return
        # Not `@`: a BLAS might wake threads of its own, which would fight the back end's.
        own = np.einsum("tw,w->t", self._rows, hidden)
        if cap := self._spec.logit_cap:
            own = np.tanh(own / cap) * cap
        if ids is None:
            logits[self._ids] = own
        else:
            listed = np.isin(ids, self._ids)
            logits[listed] = own[self._ids.searchsorted(ids[listed])]

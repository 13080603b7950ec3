"""Drafting with a Gemma 4 assistant, on the back end of its target."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gemlet.backends.base import LOCAL, PAGE_TOKENS, Backend, Batch, Floats, PageRun
from gemlet.backends.native.weights import dequantise_rows
from gemlet.errors import CheckpointError
from gemlet.formats.assistant import AssistantCheckpoint, open_assistant_checkpoint
from gemlet.model.assistant import as_target, assist, scores


def open_assistant(path: Path, backend: Backend) -> "Assistant":
    checkpoint = open_assistant_checkpoint(path, backend.spec)
    try:
        return Assistant(checkpoint, backend)
    except ValueError as error:
        raise CheckpointError(f"The assistant {path} cannot run on this back end: {error}.") from None


class Assistant:
    """It keeps nothing about any sequence. Calls count as calls of the back end: make one at a time."""

    def __init__(self, checkpoint: AssistantCheckpoint, backend: Backend) -> None:
        spec, tensors, target = checkpoint.spec, checkpoint.tensors, backend.spec
        self._checkpoint, self._spec = checkpoint, spec.decoder
        self._ropes = [np.array(rope, np.float32) for rope in spec.decoder.ropes]
        self._cluster_heads: dict[int, Floats] = {}

        widths = [2 * target.width, *(2 * len(rope) for rope in self._ropes)]
        self._embed = backend.attach(lambda ops: ops.embed(target.embed_scale), {}, [])
        self._assist = backend.attach(lambda ops, *inputs: assist(ops, spec, *inputs), tensors, widths)
        self._scores = backend.attach(lambda ops, state: scores(ops, spec, state), tensors, [spec.decoder.width])
        self._as_target = backend.attach(as_target, tensors, [spec.decoder.width])

    def drafts(
        self,
        tables: Sequence[PageRun],
        length: int,
        token: int,
        hidden: Floats,
        pick: Callable[[Floats], int] = lambda logits: int(logits.argmax()),
    ) -> Iterator[tuple[int, Floats]]:
        """Without end: each token after `token`, and the logits it was picked from (-inf outside the chosen clusters).

        The target's pages, `tables[kind]`, hold `length` positions. `token` is the next, which the target chose from
        its final hidden state `hidden`.
        """
        ranges = np.array([[[0], [length]]] * 2, np.int32)
        # As in transformers, local layers see one key more than their window, unless the target has let go of it.
        ranges[LOCAL, 0] = max(length - 1 - (self._spec.window or 0), tables[LOCAL].first * PAGE_TOKENS)
        # A step's position only has to lie among its keys: the query is turned by `turns`.
        last, owner, survivors = np.array([length - 1], np.int32), np.zeros(1, np.int32), [1] * len(self._spec.layers)
        angles = [np.float32(length) * rope for rope in self._ropes]
        turns = [np.concatenate([np.cos(angle), np.sin(angle)])[None] for angle in angles]
        hidden = np.asarray(hidden, np.float32).reshape(1, -1)
        while True:
            batch = Batch(np.array([token], np.int32), last, owner, ranges, [tables], survivors)
            state = self._assist(batch, [np.concatenate([self._embed(batch, []), hidden], axis=1), *turns])
            logits = self._logits(self._scores(batch, [state])[0], state[0])
            token = pick(logits)
            yield token, logits
            hidden = self._as_target(batch, [state])

    def _logits(self, scored: Floats, state: Floats) -> Floats:
        """Of a clustered head, only the rows in the best clusters are read, and kept for the next time."""
        members, chosen = self._checkpoint.members, self._checkpoint.spec.chosen_clusters
        if members is None:
            return scored
        logits = np.full(members.size, -np.inf, np.float32)
        for cluster in np.argpartition(scored, -chosen)[-chosen:].tolist():
            if cluster not in self._cluster_heads:
                head = self._checkpoint.tensors["head"]
                self._cluster_heads[cluster] = dequantise_rows(head, members[cluster].tolist())
            # Not `@`: a BLAS might wake threads of its own, which would fight the back end's.
            logits[members[cluster]] = np.einsum("tw,w->t", self._cluster_heads[cluster], state)
        return logits

"""From hidden states to the tokens that sampling could pick."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from gemlet.shortlist.store import HEADER_BYTES

if TYPE_CHECKING:
    from gemlet.backends.base import Backend, Floats, Ints
    from gemlet.backends.native import NativeBackend
    from gemlet.backends.native.shortlist import SketchedHead
    from gemlet.engine.sampler import Want

# Added to a row's first score, in units of its step times the query's length. That score's error is 1.2 of these.
_BENEFIT = 2.4

# Penalties and masks can take away a model's first choices, and the tokens behind those lie closer together than the
# sketch can tell. So such a list is longer, and is trusted only if its best logit stands clear of the one at a fixed
# rank: a rank that grew with the list would trust flatter logits the more tokens are wanted. On the 270M, a list clear
# by 2.7 has missed one of the best 8 tokens; under 1% of the lists that nothing narrows are clear by less than 3.
_LEAST_CLEARANCE = 3.0
_CLEARANCE_RANK = 86
_NARROWED_TOP_K_CAP = 160  # bounds the cost: a list of this size refines 17,408 rows


def list_sizes(top_k: int) -> tuple[int, int]:
    """How many rows the scan keeps, and how many of those are scored exactly."""
    return 2048 + 96 * top_k, 44 + 4 * top_k


class Shortlist:
    """Which tokens it lists is approximate. Their logits are exact."""

    max_top_k = 128

    def __init__(self, head: SketchedHead, backend: Backend) -> None:
        self._head, self._backend = head, backend

    @classmethod
    def read(cls, backend: NativeBackend, file: BinaryIO, checksum: int) -> Shortlist | None:
        from gemlet.backends.native.shortlist import SketchedHead

        head = SketchedHead(backend, _BENEFIT)
        return cls(head, backend) if head.read(file.fileno(), HEADER_BYTES) == checksum else None

    def candidates(self, hidden: Floats, wants: Sequence[Want]) -> list[tuple[Ints, Floats]]:
        """For each row, rising token ids and the logits that `Backend.logits` gives them.

        They hold every allowed token of `also`, almost surely the `top_k` best of the other allowed tokens, and none
        that is not allowed. A row that is not finite gets NaN. No row's result depends on another row.
        """
        found = self._head.search(hidden, [(*_sizes(want), want.also, want.allowed) for want in wants])
        if unsure := [row for row, want in enumerate(wants) if _is_narrowed(want) and _is_flat(want, *found[row])]:
            for row, logits in zip(unsure, self._backend.logits(hidden[unsure]), strict=True):
                found[row] = _from_whole_head(wants[row], logits)
        return found


def _is_narrowed(want: Want) -> bool:
    return len(want.also) > 0 or want.allowed is not None


def _sizes(want: Want) -> tuple[int, int]:
    return list_sizes(min(32 + 4 * want.top_k, _NARROWED_TOP_K_CAP) if _is_narrowed(want) else want.top_k)


def _is_flat(want: Want, ids: Ints, logits: Floats) -> bool:
    others = np.sort(logits[~np.isin(ids, want.also)])
    # A list with places to spare has left nothing out.
    return len(others) == _sizes(want)[1] and bool(others[-1] - others[-_CLEARANCE_RANK] < _LEAST_CLEARANCE)


def _from_whole_head(want: Want, logits: Floats) -> tuple[Ints, Floats]:
    listed = np.zeros(len(logits), bool)
    listed[want.also] = True
    allowed = True if want.allowed is None else want.allowed
    others, count = np.flatnonzero(allowed & ~listed), _sizes(want)[1]
    listed[others[np.argpartition(logits[others], -count)[-count:]]] = True
    ids = np.flatnonzero(allowed & listed).astype(np.int32)
    return ids, logits[ids]

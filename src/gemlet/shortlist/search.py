"""From hidden states to the tokens that sampling could pick."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO

from gemlet.shortlist.store import HEADER_BYTES

if TYPE_CHECKING:
    from gemlet.backends.base import Floats, Ints
    from gemlet.backends.native import NativeBackend
    from gemlet.backends.native.shortlist import SketchedHead
    from gemlet.engine.sampling import Want

# Added to a row's first score, in units of its step times the query's length. That score's error is 1.2 of these.
_BENEFIT = 2.4


def list_sizes(top_k: int) -> tuple[int, int]:
    """How many rows the scan keeps, and how many of those are scored exactly."""
    return 2048 + 96 * top_k, 44 + 4 * top_k


class Shortlist:
    """Which tokens it lists is approximate. Their logits are exact."""

    max_top_k = 128

    def __init__(self, head: SketchedHead) -> None:
        self._head = head

    @classmethod
    def read(cls, backend: NativeBackend, file: BinaryIO, checksum: int) -> Shortlist | None:
        from gemlet.backends.native.shortlist import SketchedHead

        head = SketchedHead(backend, _BENEFIT)
        return cls(head) if head.read(file.fileno(), HEADER_BYTES) == checksum else None

    def candidates(self, hidden: Floats, wants: Sequence[Want]) -> list[tuple[Ints, Floats]]:
        """For each row, rising token ids and the logits that `Backend.logits` gives them.

        They hold every allowed token of `also`, almost surely the `top_k` best of the other allowed tokens, and none
        that is not allowed. A row that is not finite gets NaN. No row's result depends on another row.
        """
        return self._head.search(hidden, [(*list_sizes(want.top_k), want.also, want.allowed) for want in wants])

"""The shortlisted head: a coarse sketch of the head (laid out in csrc/layout.h) finds the rows worth reading."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Bytes, Candidates, Choice, Floats, Ints, Mask, StoredSketch
from gemlet.backends.candidates import always_listed
from gemlet.backends.native import _core
from gemlet.backends.native.weights import Weights
from gemlet.model.spec import ModelSpec

LEAD = 32  # columns kept at 8 bits
TILE_ROWS = 64
_STRIP = 16

# Bytes, and their offset in the sketch.
Part = tuple[int, Bytes]

# Added to a row's first score, in units of its step times the query's length. That score's error is 1.2 of these.
_BENEFIT = 2.4

# Penalties and masks can take away a model's first choices, and the tokens behind those lie closer together than the
# sketch can tell. So such a list is longer, and is trusted only if its best logit stands clear of the one at a fixed
# rank: a rank that grew with the list would trust flatter logits the more tokens are wanted. On the 270M, a list clear
# by 2.7 has missed one of the best 8 tokens; under 1% of the lists that nothing narrows are clear by less than 3.
_LEAST_CLEARANCE = 3.0
_CLEARANCE_RANK = 86
_NARROWED_TOP_K_CAP = 160  # bounds the cost: a list of this size refines 17,408 rows

# Rescoring scattered rows reads far more than their own bytes, so past this many the whole head is no slower.
_MOST_PENALISED = 4096


class SketchRows(NamedTuple):
    """A row's score for the query x is `bias + lead_scale * lead @ x[:LEAD] + step * (codes - 3.5) @ x[LEAD:]`."""

    bias: Floats  # [rows]
    lead_scale: NDArray[np.float16]  # [rows]
    lead: NDArray[np.int8]  # [rows, LEAD], never -128
    step: NDArray[np.float16]  # [rows]
    codes: Bytes  # [rows, width - LEAD], below 8


class SketchLayout:
    """The mean hidden state, the projection that makes a query, the tiles, and the records."""

    def __init__(self, rows: int, width: int) -> None:
        self._tile_bytes = TILE_ROWS * ((width - LEAD) // 8 + LEAD + 8)
        self._record_bytes = 4 + (width - LEAD) // 4
        tiles = -(-rows // TILE_ROWS)
        self._tiles_at = 4 * width + 2 * width * width
        self._records_at = self._tiles_at + tiles * self._tile_bytes
        self.bytes = self._records_at + tiles * TILE_ROWS * self._record_bytes

    @staticmethod
    def suits(width: int) -> bool:
        return width % 32 == 0 and LEAD < width <= 8192  # beyond which the scan's 16-bit sums could overflow

    def pack_basis(self, mean: Floats, projection: NDArray[np.float16]) -> Part:
        """The query for a hidden state is `projection @ (hidden - mean)`."""
        return 0, _joined(1, mean, projection.reshape(-1, _STRIP, len(mean)).mT)

    def pack_rows(self, first: int, rows: SketchRows) -> Iterator[Part]:
        """`first` is a multiple of TILE_ROWS."""
        tiles = -(-len(rows.bias) // TILE_ROWS)
        count = tiles * TILE_ROWS
        padded: Iterator[Any] = (np.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in rows)
        bias, lead_scale, lead, step, codes = padded

        signs = np.packbits(codes >= 4, axis=1, bitorder="little")
        planes = signs.reshape(tiles, 4, 16, -1).transpose(0, 3, 2, 1)
        quads = lead.reshape(tiles, TILE_ROWS, -1, 4).transpose(0, 2, 1, 3)
        tiles_at = self._tiles_at + first // TILE_ROWS * self._tile_bytes
        yield tiles_at, _joined(tiles, planes, quads, bias, lead_scale, step)

        quarters = (codes & 3).reshape(count, 4, -1)
        levels = quarters[:, 0] + quarters[:, 1] * 4 + quarters[:, 2] * 16 + quarters[:, 3] * 64
        yield self._records_at + first * self._record_bytes, _joined(count, step.astype(np.float32), levels)


def _joined(count: int, *fields: NDArray[Any]) -> Bytes:
    """`count` structures, each with its share of every field."""
    return np.hstack([np.ascontiguousarray(field).reshape(count, -1).view(np.uint8) for field in fields]).ravel()


def list_sizes(top_k: int) -> tuple[int, int]:
    """How many rows the scan keeps, and how many of those are scored exactly."""
    return 2048 + 96 * top_k, 44 + 4 * top_k


class Search(NamedTuple):
    """What a list must hold: the `top_k` best allowed tokens outside `also`, and the allowed ones of `also`."""

    top_k: int
    also: Ints
    allowed: Mask | None = None


class Shortlist:
    """Which tokens it lists is approximate. Their logits are exact, and computed on the back end's threads."""

    max_top_k = 128

    def __init__(self, spec: ModelSpec, weights: Weights, whole_head: Callable[[Floats], Floats]) -> None:
        self._weights, self._whole_head, cap = weights, whole_head, spec.logit_cap
        self._core = _core.Shortlist(weights.matrix(spec.head), cap, 1 / cap if cap else 0.0, _BENEFIT)

    def read(self, sketch: StoredSketch) -> bool:
        """Load the sketch, and say whether it is whole."""
        try:
            with sketch.path.open("rb", buffering=0) as file:
                return self._core.read(self._weights.executor, file.fileno(), sketch.offset) == sketch.checksum
        except OSError:
            return False

    def lists(self, hidden: Floats, choices: Sequence[Choice]) -> dict[int, Candidates]:
        """Unranked, by row, for the rows on which it is quicker than the whole head."""
        searches = {
            row: Search(choice.top_k, also, choice.allowed)
            for row, choice in enumerate(choices)
            if 0 < choice.top_k <= self.max_top_k and len(also := always_listed(choice)) <= _MOST_PENALISED
        }
        found = self.candidates(hidden[list(searches)], list(searches.values())) if searches else []
        return {row: Candidates(*pair) for row, pair in zip(searches, found, strict=True)}

    def candidates(self, hidden: Floats, searches: Sequence[Search]) -> list[tuple[Ints, Floats]]:
        """For each row, rising token ids and the logits that `Backend.logits` gives them.

        They hold every allowed token of `also`, almost surely the `top_k` best of the other allowed tokens, and none
        that is not allowed. A row that is not finite gets NaN. No row's result depends on another row.
        """
        found = self._core.search(
            self._weights.executor, hidden, [(*_sizes(search), search.also, search.allowed) for search in searches]
        )
        if unsure := [
            row for row, search in enumerate(searches) if _is_narrowed(search) and _is_flat(search, *found[row])
        ]:
            for row, logits in zip(unsure, self._whole_head(hidden[unsure]), strict=True):
                found[row] = _from_whole_head(searches[row], logits)
        return found


def _is_narrowed(search: Search) -> bool:
    return len(search.also) > 0 or search.allowed is not None


def _sizes(search: Search) -> tuple[int, int]:
    return list_sizes(min(32 + 4 * search.top_k, _NARROWED_TOP_K_CAP) if _is_narrowed(search) else search.top_k)


def _is_flat(search: Search, ids: Ints, logits: Floats) -> bool:
    others = np.sort(logits[~np.isin(ids, search.also)])
    # A list with places to spare has left nothing out.
    return len(others) == _sizes(search)[1] and bool(others[-1] - others[-_CLEARANCE_RANK] < _LEAST_CLEARANCE)


def _from_whole_head(search: Search, logits: Floats) -> tuple[Ints, Floats]:
    listed = np.zeros(len(logits), bool)
    listed[search.also] = True
    allowed = True if search.allowed is None else search.allowed
    others, count = np.flatnonzero(allowed & ~listed), _sizes(search)[1]
    listed[others[np.argpartition(logits[others], -count)[-count:]]] = True
    ids = np.flatnonzero(allowed & listed).astype(np.int32)
    return ids, logits[ids]

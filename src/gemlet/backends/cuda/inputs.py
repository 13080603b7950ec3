"""A step's description, as one array of 32-bit words that reaches a card in one copy.

counts            [levels]     the rows at each level
tokens, positions [rows]
supplied rows     [rows]       as in `Batch`
low, high         [rows]       for each kind, the row's key range
tables            [rows]       for each kind, where in `pages` the row's sequence would have its first page
tiles             [tiles, 2]   for each tile size, the first row and the length of runs within one sequence
choices           [wanted, 3]  where in `lists` the mask is (or -1) and the penalties are, and how many those are
pages, lists                   two names for the rest: page tables in 64-bit entries, and then masks and penalties
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

import numpy as np

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, Batch, Choice, Ints
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.source import Shape
from gemlet.backends.cuda.tiling import power_of_two

_KINDS = (GLOBAL, LOCAL)
_BY_ROW = ("tokens", "positions", "supplied rows", *((name, kind) for kind in _KINDS for name in ("low", "high")))


def bucket(rows: int) -> int:
    """Steps whose counts fall in the same buckets share their launches. Above 1,024 a power of two would waste much."""
    return -(-rows // 256) * 256 if rows > 1024 else rows and power_of_two(rows)


def shape_of(batch: Batch, counts: Sequence[int], best: int) -> Shape:
    rows = len(batch.tokens)
    runs = len(_run_starts(batch)) if rows > 1 else 1
    decoding = counts[-1] == rows == runs and (rows == 1 or len(set(batch.owners.tolist())) == rows)
    buckets = {count: bucket(count) for count in set(counts)}
    return Shape(tuple(map(buckets.__getitem__, counts)), power_of_two(runs), decoding, best)


def _run_starts(batch: Batch) -> Ints:
    breaks = (np.diff(batch.owners) != 0) | (np.diff(batch.positions) != 1)
    return np.flatnonzero(np.concatenate([[True], breaks])).astype(np.int32)


class Layout:
    """Where each array starts, for the steps of one shape."""

    def __init__(self, shape: Shape, fields: Iterable[Hashable], kinds: Iterable[int]) -> None:
        """`fields` are those that the launches name; `kinds` have pages on this card."""
        rows, self._kinds = shape.rows[0], list(kinds)
        tile_rows = [name[1] for name in fields if isinstance(name, tuple) and name[0] == "tiles"]
        self._tiles = {each: min(rows, rows // each + shape.runs) for each in tile_rows}
        sizes: dict[Hashable, int] = {"counts": len(shape.rows)} | dict.fromkeys(_BY_ROW, rows)
        sizes |= {("tables", kind): rows for kind in _KINDS}
        sizes |= {("tiles", each): 2 * tiles for each, tiles in self._tiles.items()}
        sizes["choices"] = 3 * shape.rows[-1] if shape.best else 0
        starts = [0, *accumulate(sizes.values())]
        self.starts: dict[Hashable, int] = dict(zip(sizes, starts, strict=False))
        self.starts["pages"] = self.starts["lists"] = self._fixed = starts[-1] + starts[-1] % 2
        self._rows = rows

    def words(self, batch: Batch, choices: Sequence[Choice | None]) -> int:
        """At most."""
        entries = sum(len(table[kind].pages) for table in batch.tables for kind in self._kinds)
        return self._fixed + 2 * entries + sum(_list_words(choice) for choice in choices if choice)

    def fill(self, out: Ints, card: Card, batch: Batch, counts: Sequence[int], choices: Sequence[Choice | None]) -> int:
        """Returns the words used."""
        rows, starts = len(batch.tokens), self.starts
        out[: len(counts)] = counts
        self.move(out, batch.tokens, batch.positions, batch.key_ranges)
        by_row = self._by_row(out, rows)
        by_row[2] = -1 if batch.supplied_rows is None else batch.supplied_rows
        entries: list[int] = []
        for kind in self._kinds:
            firsts = []
            for table in batch.tables:
                firsts.append(len(entries) - table[kind].first)
                entries += [page.entries[card] for page in table[kind].pages]
            by_row[7 + kind] = firsts[0] if len(firsts) == 1 else np.array(firsts)[batch.owners]
        end = self._fixed + 2 * len(entries)
        out[self._fixed : end].view(np.int64)[:] = entries
        for each, most in self._tiles.items():
            self._fill_tiles(out[starts["tiles", each] :][: 2 * most].reshape(most, 2), batch, each)
        for row, choice in enumerate(choices):
            end = self._fill_choice(out, starts["choices"] + 3 * row, end, choice)
        return end

    def move(self, out: Ints, tokens: Ints, positions: Ints, key_ranges: Ints) -> int:
        """Change only these. Returns the words as far as the last that changed."""
        by_row = self._by_row(out, len(tokens))
        by_row[0], by_row[1], by_row[3:7] = tokens, positions, key_ranges.reshape(4, -1)
        return self.starts["tables", GLOBAL]

    def _by_row(self, out: Ints, rows: int) -> Ints:
        start = self.starts["tokens"]
        return out[start : start + (len(_BY_ROW) + len(_KINDS)) * self._rows].reshape(-1, self._rows)[:, :rows]

    def _fill_tiles(self, tiles: Ints, batch: Batch, each: int) -> None:
        starts = _run_starts(batch).tolist()
        runs = zip(starts, [*starts[1:], len(batch.tokens)], strict=True)
        found = [(first, min(each, end - first)) for start, end in runs for first in range(start, end, each)]
        tiles[: len(found)], tiles[len(found) :] = found, 0

    def _fill_choice(self, out: Ints, at: int, end: int, choice: Choice | None) -> int:
        mask, penalties = -1, choice and choice.penalties
        if choice and choice.allowed is not None:
            bits = np.packbits(choice.allowed, bitorder="little")
            out[end:].view(np.uint8)[: len(bits)] = bits
            mask, end = end - self._fixed, end + -(-len(bits) // 4)
        count = len(penalties.ids) if penalties else 0
        out[at : at + 3] = mask, end - self._fixed, count
        if penalties:
            out[end : end + count] = penalties.ids
            out[end + count : end + 4 * count].view(np.float32).reshape(3, count)[:] = penalties[1:]
        return end + 4 * count


def _list_words(choice: Choice) -> int:
    mask = 0 if choice.allowed is None else -(-len(choice.allowed) // 32)
    return mask + (4 * len(choice.penalties.ids) if choice.penalties else 0)


def check_step(batch: Batch, vocabulary: int, kinds: Iterable[int]) -> None:
    """On a GPU a wrong address is no exception: it reads another sequence's keys, or ends the use of the card."""
    if not 0 <= batch.tokens.min() <= batch.tokens.max() < vocabulary:
        raise ValueError("A step has a token outside the vocabulary.")
    for kind in kinds:
        held = np.array([(table[kind].first, table[kind].first + len(table[kind].pages)) for table in batch.tables])
        (start, end), (low, high) = PAGE_TOKENS * held[batch.owners].T, batch.key_ranges[kind]
        if not ((start <= low) & (low <= batch.positions) & (batch.positions < high) & (high <= end)).all():
            raise ValueError("A step has keys without a page.")

"""A vocabulary's names in one buffer. A Python object for each of Gemma's 262,144 would delay the first token."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gemlet.formats.gguf.container import StringArray

_GAP = 8


class TokenNames:
    """Name i is `lengths[i]` bytes of `data` from `starts[i]`.

    Eight zero bytes follow each name. So `data` is UTF-8 only if every name is, and a word can be read at any start.
    """

    def __init__(self, data: bytes, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
        self.data, self.starts, self.lengths = data, starts, lengths

    @classmethod
    def of(cls, names: Iterable[bytes]) -> TokenNames:
        listed = list(names)
        lengths = np.fromiter(map(len, listed), np.int64, len(listed))
        return cls(bytes(_GAP).join([*listed, b""]), np.cumsum(lengths + _GAP) - lengths - _GAP, lengths)

    @classmethod
    def from_gguf(cls, strings: StringArray) -> TokenNames:
        packed, bounds = strings.packed()
        data = bytearray(packed)
        data += bytes(_GAP)
        words(data)[bounds[:-1]] = 0  # each string's length, which becomes the gap after the one before
        return cls(bytes(data), bounds[:-1] + _GAP, np.diff(bounds) - _GAP)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, token: int) -> bytes:
        start = self.starts.item(token)
        return self.data[start : start + self.lengths.item(token)]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.pick(np.arange(len(self))))

    def pick(self, tokens: NDArray[np.intp]) -> list[bytes]:
        data, starts, lengths = self.data, self.starts[tokens].tolist(), self.lengths[tokens].tolist()
        return [data[start : start + length] for start, length in zip(starts, lengths, strict=True)]

    def first_bytes(self) -> NDArray[np.uint8]:
        """Zero for an empty name."""
        return np.frombuffer(self.data, np.uint8)[self.starts]

    def find(self, name: bytes) -> int | None:
        alike = np.flatnonzero((self.lengths == len(name)) & (self.first_bytes() == (name or b"\0")[0]))
        return next((token for token in alike.tolist() if self[token] == name), None)

    def renamed(self, names: Mapping[int, bytes]) -> TokenNames:
        tokens, added = list(names), TokenNames.of(names.values())
        starts, lengths = self.starts.copy(), self.lengths.copy()
        starts[tokens], lengths[tokens] = added.starts + len(self.data), added.lengths
        return TokenNames(self.data + added.data, starts, lengths)


def words(data: bytes | bytearray) -> NDArray[np.uint64]:
    """A view whose element i is the eight bytes from offset i."""
    return np.ndarray((len(data) - 7,), "<u8", data, strides=(1,))

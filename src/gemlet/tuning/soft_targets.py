"""A teacher's soft targets: how they are sampled, and their format on disk (docs/reference/stored-formats.md)."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gemlet.backends.base import Floats, Ints
from gemlet.errors import GemletError
from gemlet.storage import atomic_writer

# A teacher's token ids and their probabilities, each [targets, choices], for one example.
SoftTargets = tuple[Ints, Floats]

CHOICES = 256

_SURVEYED = 16_384  # logits that are looked at to tell the likely tokens from the rest

VERSION = 1
RECORD = np.dtype([("ids", "<i4", CHOICES), ("probabilities", "<f4", CHOICES)])  # one for each position

_MAGIC = b"GEMLETTT"
_HEADER = struct.Struct("<8sII32s")  # magic, version, the number of records and their SHA-256


def draw(logits: Floats, random: np.random.Generator) -> tuple[Ints, Floats]:
    """`CHOICES` tokens without replacement, and their probabilities renormalised. Spare places have probability 0."""
    chosen = _gumbel_top_k(logits, random) if len(logits) > CHOICES else np.arange(len(logits), dtype=np.int32)
    ids, probabilities = np.zeros(CHOICES, np.int32), np.zeros(CHOICES, np.float32)
    shares = np.exp(logits[chosen].astype(np.float64) - logits[chosen].max())
    ids[: len(chosen)], probabilities[: len(chosen)] = chosen, shares / shares.sum()
    return ids, probabilities


def _gumbel_top_k(logits: Floats, random: np.random.Generator) -> Ints:
    """Samples without replacement, and without a random number for each token of the vocabulary.

    Each token has a Poisson process whose rate is its probability, and the tokens with the earliest arrivals are taken.
    The first arrivals of the likely tokens are drawn directly, which sets a deadline. Those of the others are drawn by
    thinning: at the rate of the bound between the two groups, keeping each in proportion to its token's real rate.
    """
    bound = float(np.partition(logits[:: max(1, len(logits) // _SURVEYED)], -CHOICES)[-CHOICES])
    likely = np.flatnonzero(logits >= bound)
    # Logarithms, in units of the time that a token at the bound takes on average.
    times = bound - logits[likely].astype(np.float64) - random.gumbel(size=len(likely))
    deadline = np.partition(times, CHOICES - 1)[CHOICES - 1]

    arrivals = random.integers(len(logits), size=random.poisson(len(logits) * np.exp(deadline)))
    gaps = bound - logits[arrivals]
    arrivals = arrivals[(gaps > 0) & (gaps < random.exponential(size=len(arrivals)))]
    in_time = times <= deadline
    times = np.concatenate([times[in_time], deadline - random.exponential(size=len(arrivals))])
    tokens = np.concatenate([likely[in_time], arrivals])[np.argsort(times)]
    _, firsts = np.unique(tokens, return_index=True)
    return tokens[np.sort(firsts)[:CHOICES]].astype(np.int32)


class Span(NamedTuple):
    """The records of one example."""

    path: Path
    first: int
    positions: int


class StoredTargets:
    """For each example, token ids and their probabilities: both `[positions with a weight, CHOICES]`."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> SoftTargets:
        # Mapped only for the moment: a map holds a descriptor, and there may be thousands of files.
        path, first, positions = self._spans[index]
        try:
            records = np.memmap(path, RECORD, "r", _HEADER.size + first * RECORD.itemsize, positions)
        except (OSError, ValueError):
            raise GemletError(f"The teacher's targets in {path} were removed or changed; run this again.") from None
        return np.array(records["ids"], np.int32), np.array(records["probabilities"], np.float32)


def write_shard(path: Path, records: Iterable[tuple[Ints, Floats]]) -> None:
    digest, count = hashlib.sha256(), 0
    with atomic_writer(path, private=False) as file:
        file.seek(_HEADER.size)
        for record in records:
            data = np.array(record, RECORD).tobytes()
            file.write(data)
            digest.update(data)
            count += 1
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, VERSION, count, digest.digest()))


def is_valid_shard(path: Path, positions: int, vocab_size: int) -> bool:
    """The ids are checked too, since training indexes with them."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size != _HEADER.size + positions * RECORD.itemsize:
                return False
            header, digest = file.read(_HEADER.size), hashlib.sha256()
            while data := file.read(1024 * RECORD.itemsize):
                digest.update(data)
                ids, shares = (np.frombuffer(data, RECORD)[field] for field in ("ids", "probabilities"))
                if not ((ids >= 0) & (ids < vocab_size) & (shares >= 0) & (shares <= 1)).all():
                    return False
    except FileNotFoundError:
        return False
    return header == _HEADER.pack(_MAGIC, VERSION, positions, digest.digest())

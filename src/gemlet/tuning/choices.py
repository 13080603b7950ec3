"""Distinct tokens, drawn by a teacher's probabilities."""

import numpy as np

from gemlet.backends.base import Floats, Ints

CHOICES = 256

_SURVEYED = 16_384  # logits that are looked at to tell the likely tokens from the rest


def draw(logits: Floats, random: np.random.Generator) -> tuple[Ints, Floats]:
    """`CHOICES` tokens without replacement, and their probabilities renormalised. Spare places have probability 0."""
    chosen = _race(logits, random) if len(logits) > CHOICES else np.arange(len(logits), dtype=np.int32)
    ids, probabilities = np.zeros(CHOICES, np.int32), np.zeros(CHOICES, np.float32)
    shares = np.exp(logits[chosen].astype(np.float64) - logits[chosen].max())
    ids[: len(chosen)], probabilities[: len(chosen)] = chosen, shares / shares.sum()
    return ids, probabilities


def _race(logits: Floats, random: np.random.Generator) -> Ints:
    """Gumbel top-k, without a random number for each token of the vocabulary.

    Every token rings at the times of a Poisson process whose rate is its probability, and the first to ring win. The
    likely ones get their first times outright, which sets a deadline. The others all ring at the rate of the bound
    between the two groups, up to that deadline, and each ring is kept in proportion to its token's real rate.
    """
    bound = float(np.partition(logits[:: max(1, len(logits) // _SURVEYED)], -CHOICES)[-CHOICES])
    likely = np.flatnonzero(logits >= bound)
    # Logarithms, in units of the time that a token at the bound takes on average.
    times = bound - logits[likely].astype(np.float64) - random.gumbel(size=len(likely))
    deadline = np.partition(times, CHOICES - 1)[CHOICES - 1]

    rung = random.integers(len(logits), size=random.poisson(len(logits) * np.exp(deadline)))
    gaps = bound - logits[rung]
    rung = rung[(gaps > 0) & (gaps < random.exponential(size=len(rung)))]
    in_time = times <= deadline
    times = np.concatenate([times[in_time], deadline - random.exponential(size=len(rung))])
    tokens = np.concatenate([likely[in_time], rung])[np.argsort(times)]
    _, firsts = np.unique(tokens, return_index=True)
    return tokens[np.sort(firsts)[:CHOICES]].astype(np.int32)

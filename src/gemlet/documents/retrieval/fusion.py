"""Joins the evidence of words and of vectors into one score.

Ranks cannot be joined, because across languages a stray word takes the first rank among words. Raw scores cannot be
either, because each embedder spreads its cosines in its own way. So a cosine is counted in standard deviations among
the passages searched, and BM25 as a share of what the whole query could score, which is small for a stray word.
That share is squared, or a few common words would lift every passage in the query's language over those in the other.
"""

import numpy as np
from numpy.typing import NDArray

# The standard deviations that all of a query's words are worth. `benchmarks/retrieval.py --tune` chooses it.
WORDS_WEIGHT = 8.0


def join(shares: NDArray[np.float64], cosines: NDArray[np.float64]) -> NDArray[np.float64]:
    """No score is negative. A passage with no sentence has a cosine of -inf, and counts as the least alike."""
    known = cosines[np.isfinite(cosines)]
    if not len(known) or known.min() == known.max():
        return WORDS_WEIGHT * shares**2
    deviations: NDArray[np.float64] = np.maximum(cosines - known.min(), 0) / known.std()
    return deviations + WORDS_WEIGHT * shares**2

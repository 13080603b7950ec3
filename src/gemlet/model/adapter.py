"""What tuning changed in a model, apart from the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * b @ a` to a matrix."""

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    matrices: Mapping[str, LowRank]  # by the names of `ModelSpec.shapes`; not the tables, the head or experts
    # Token id -> [width]: replaces that row of the embedding, and so of a tied head.
    rows: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)
    # Token id -> text: new vocabulary, each term in the place of a token that the model reserves but never uses.
    terms: Mapping[int, str] = field(default_factory=dict)
    template: str | None = None  # the chat template that it was tuned with, if the model has none of its own


def wording_of(adapter: Adapter | None) -> object:
    """Equal for adapters, or the lack of one, that can share a tokenizer."""
    return (frozenset(adapter.terms.items()), adapter.template) if adapter else (frozenset(), None)

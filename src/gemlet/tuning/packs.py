"""Examples as the rows of one pass, without padding and without work that no target needs.

Examples that begin alike share the rows of that beginning, and a row goes only as deep as some target can see it.
Both are exact: gradients of a shared row simply add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Batch, Floats
from gemlet.datasets.rows import Example
from gemlet.engine.batch import reaches
from gemlet.model.spec import ModelSpec

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Strand:
    """One example's way through the rows."""

    rows: Indices  # [length], by position
    own_from: int  # the rows before this position belong to an earlier strand


@dataclass(frozen=True)
class Pack:
    batch: Batch  # only its tokens, positions and survivors mean anything
    strands: Sequence[Strand]
    target_rows: Indices  # [targets], in the examples' order; a shared row may be there twice
    weights: Floats  # [targets]


def pack(examples: Sequence[Example], spec: ModelSpec) -> Pack:
    strands = _strands(examples)
    count, layers = sum(len(strand.rows) - strand.own_from for strand in strands), len(spec.layers)
    tokens, positions, depths = np.zeros((3, count), np.int32)
    reach = np.array(reaches(spec))
    for example, strand in zip(examples, strands, strict=True):
        places, wanted = np.arange(len(example.tokens)), np.flatnonzero(example.weights)
        to_next_target = wanted[np.searchsorted(wanted, places)] - places
        tokens[strand.rows], positions[strand.rows] = example.tokens, places
        depths[strand.rows] = np.maximum(depths[strand.rows], np.searchsorted(-reach, -to_next_target, side="right"))

    order = np.argsort(-depths, kind="stable")
    moved = np.argsort(order)
    strands = [Strand(moved[strand.rows], strand.own_from) for strand in strands]
    survivors = [int((depths > layer).sum()) for layer in range(layers)]
    unused = np.zeros(0, np.int32)
    return Pack(
        Batch(tokens[order], positions[order], unused, unused, (), survivors),
        strands,
        np.concatenate([strand.rows[example.weights > 0] for example, strand in zip(examples, strands, strict=True)]),
        np.concatenate([example.weights[example.weights > 0] for example in examples]),
    )


def _strands(examples: Sequence[Example]) -> list[Strand]:
    following: dict[tuple[int, int], int] = {}  # (row, next token) -> row
    strands = []
    for example in examples:
        known, row, rows = len(following), -1, []
        for token in example.tokens.tolist():
            rows.append(row := following.setdefault((row, token), len(following)))
        strands.append(Strand(np.array(rows), len(rows) - (len(following) - known)))
    return strands

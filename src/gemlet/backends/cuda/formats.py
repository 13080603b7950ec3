"""How a matrix lies on a card: row after row, in as many bytes as in its file, but arranged for wide loads.

A quantised row is its low bits, its high bits and its scales, one after the other.

- Low bits: each block of 32 levels has four words. Level `16 * half + 8 * nibble + 2 * word + second` is in that
  nibble of byte `2 * half + second`. A word so holds the very columns that a tensor core wants from one thread.
- High bits: the same, but with fields of `high` bits, so that `4 // high` blocks share four words.
- Scales, "plain": a float16 for each block.
- Scales, "halves": a byte (plus 128) for each 16 levels, and after all of them a float32 factor for each 256.
- Scales, "with minima": for each 256 levels two float16 factors, a byte for each block with its 6-bit scale and the
  two low bits of its minimum, and a nibble for each block with the other four.
"""

from typing import Literal, NamedTuple

from gemlet.formats.tensors import BLOCKS, FLOAT_TYPES

# Before its first row a quantised matrix has the 32-bit numbers from 0 up. `kernels/blocks.py` says why.
HEADER_BYTES = 128


class Format(NamedTuple):
    high: int  # bits of a level besides its four low ones
    scales: Literal["plain", "halves", "with minima"]


FORMATS = {
    "Q4_0": Format(0, "plain"),
    "Q5_0": Format(1, "plain"),
    "Q8_0": Format(4, "plain"),
    "Q4_K": Format(0, "with minima"),
    "Q5_K": Format(1, "with minima"),
    "Q6_K": Format(2, "halves"),
}


def type_on_card(kind: str) -> str:
    return kind if kind in FORMATS or kind in FLOAT_TYPES else "Q8_0"


def row_bytes(kind: str, columns: int) -> int:
    """For a matrix of the type `kind` in its file. Rows start at multiples of 16 bytes."""
    if kind in FLOAT_TYPES:
        size = columns * BLOCKS[kind][1]
    else:
        (high, scales), blocks = FORMATS[type_on_card(kind)], columns // 32
        size = 16 * (blocks + -(-blocks * high // 4)) + 2 * blocks + (blocks // 2 if scales == "halves" else 0)
    return -(-size // 16) * 16


def matrix_bytes(kind: str, rows: int, columns: int) -> int:
    return -(-(HEADER_BYTES + rows * row_bytes(kind, columns)) // 256) * 256

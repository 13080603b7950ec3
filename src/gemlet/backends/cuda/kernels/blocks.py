"""Reading quantised rows, as `formats.py` lays them out. `rows` are pointers to each row's first 32-bit word.

`rows` and `blocks` broadcast against each other, and so decide the shape of what is loaded. `places` are
`blocks % 8`.
"""

import triton
import triton.language as tl

from gemlet.backends.cuda.formats import HEADER_BYTES

HEADER_WORDS = tl.constexpr(HEADER_BYTES // 4)

# Converting an integer to a float is slow on a GPU, so `unpack` converts no level. Its bits, masked where they lie in
# their word, already are a tiny float32. The scale makes up for most of that, and the values come out exactly this
# many times too small, which the caller puts right once, at the end.
SHRUNK = tl.constexpr(2.0**-49)


@triton.jit
def load_levels(
    rows: tl.tensor, blocks: tl.tensor, places: tl.tensor, BLOCKS: tl.constexpr, HIGH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high bits of each block, with a last axis for its four words."""
    words = tl.expand_dims(rows + 4 * blocks, -1) + tl.arange(0, 4)
    low = tl.load(words).to(tl.uint32, bitcast=True)
    high = low
    if HIGH:
        words = tl.expand_dims(rows + 4 * BLOCKS + 4 * (blocks // (4 // HIGH)), -1) + tl.arange(0, 4)
        high = tl.load(words).to(tl.uint32, bitcast=True)
        if HIGH < 4:
            high >>= tl.expand_dims(2 * HIGH * places & 7, -1).to(tl.uint32)
    return low, high


@triton.jit
def level_bytes(low: tl.tensor, high: tl.tensor, NIBBLE: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Words of four whole levels, from the lower (0) or upper (1) nibbles of `low`."""
    levels = (low >> (4 * NIBBLE)) & 0x0F0F0F0F
    if HIGH:
        levels |= (high << (4 - HIGH * NIBBLE)) & (0x10101010 * (2**HIGH - 1))
    return levels


@triton.jit
def load_scales(
    rows: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    BLOCKS: tl.constexpr,
    HIGH: tl.constexpr,
    SCALES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scales of each block's two halves, and its minimum. A value is `scale * (level - zero) - minimum`."""
    start = rows + 4 * (BLOCKS + (BLOCKS * HIGH + 3) // 4)
    if SCALES == "with minima":
        start += 4 * (blocks // 8)
        factors = tl.load(start)
        byte = tl.load(start + 1 + blocks % 8 // 4) >> (8 * (places & 3))
        minimum = ((byte >> 6) & 3) | (((tl.load(start + 3) >> (4 * places)) & 15) << 2)
        scale = _half(factors) * _small(byte & 63)
        return scale, scale, _half(factors >> 16) * _small(minimum)
    elif SCALES == "halves":
        pair = tl.load(start + blocks // 2) >> (16 * (places & 1))
        factor = tl.load(start + BLOCKS // 2 + blocks // 8).to(tl.float32, bitcast=True)
        return factor * (_small(pair & 255) - 128), factor * (_small((pair >> 8) & 255) - 128), 0.0
    else:
        scale = _half(tl.load(start + blocks // 2) >> (16 * (places & 1)))
        return scale, scale, 0.0


@triton.jit
def unpack(
    matrix: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    HIGH: tl.constexpr,
    SCALES: tl.constexpr,
    TO: tl.constexpr,
) -> tl.tensor:
    """From vectors of `rows` and `blocks`, the values times `SHRUNK`, as [rows, 32 * blocks]."""
    # Triton unpacks straight into the tensor cores' registers only if all that goes in is a constant or a 32-bit load.
    # Otherwise the values take a turn through shared memory. So the places are read from the matrix's header.
    places = tl.load(matrix - HEADER_WORDS + (blocks & 7)[None, :])
    low, high = load_levels(rows[:, None], blocks[None, :], places, BLOCKS, HIGH)
    first, second, minimum = load_scales(rows[:, None], blocks[None, :], places, BLOCKS, HIGH, SCALES)
    first, second = first[:, :, None], second[:, :, None]
    if SCALES == "with minima":
        early = minimum[:, :, None] * -SHRUNK
        late = early
    else:
        early, late = first * (-SHRUNK * 2 ** (3 + HIGH)), second * (-SHRUNK * 2 ** (3 + HIGH))
    even, odd = level_bytes(low, high, 0, HIGH), level_bytes(low, high, 1, HIGH)
    # Joins, unlike broadcasts, keep a word's values in the thread that holds the word.
    values = tl.join(
        tl.join(_pair(even, 0, first, early, TO), _pair(odd, 0, first, early, TO)),
        tl.join(_pair(even, 1, second, late, TO), _pair(odd, 1, second, late, TO)),
    )  # [row, block, word, pair, nibble, half]
    return tl.reshape(tl.permute(values, (0, 1, 5, 4, 2, 3)), (rows.shape[0], 32 * blocks.shape[0]))


@triton.jit
def values_at(
    row: tl.tensor, columns: tl.tensor, BLOCKS: tl.constexpr, HIGH: tl.constexpr, SCALES: tl.constexpr
) -> tl.tensor:
    """Any columns of one row, each loaded by itself."""
    blocks, word, half, nibble = columns >> 5, (columns >> 1) & 3, (columns >> 4) & 1, (columns >> 3) & 1
    byte = 16 * half + 8 * (columns & 1)
    levels = (tl.load(row + 4 * blocks + word) >> (byte + 4 * nibble)) & 15
    if HIGH:
        high = tl.load(row + 4 * BLOCKS + 4 * (blocks // (4 // HIGH)) + word)
        levels |= ((high >> (byte + (2 * HIGH * blocks & 7) + HIGH * nibble)) & (2**HIGH - 1)) << 4
    if SCALES != "with minima":
        levels -= 2 ** (3 + HIGH)
    first, second, minimum = load_scales(row, blocks, blocks & 7, BLOCKS, HIGH, SCALES)
    return tl.where(half == 0, first, second) * levels.to(tl.float32) - minimum


@triton.jit
def _pair(levels: tl.tensor, HALF: tl.constexpr, scale: tl.tensor, offset: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """The two neighbouring values in one half of a word."""
    moved = levels >> (16 * HALF)
    first = (moved & 0xFF).to(tl.float32, bitcast=True) * (scale * 2.0**100) + offset
    second = (moved & 0xFF00).to(tl.float32, bitcast=True) * (scale * 2.0**92) + offset
    return tl.join(first, second).to(TO)


@triton.jit
def _half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _small(number: tl.tensor) -> tl.tensor:
    """As a float, for a number from 0 to 2**23."""
    return (number | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23

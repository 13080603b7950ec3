"""A tile of a matrix's rows times one vector, or times many on the tensor cores.

`matrix` points to the first row, and rows lie `STRIDE` elements apart. A tile starts at row `first`, and repeats row
`last` if it overhangs that. Several programs may share a tile's sum: each takes the `SPAN` columns of its `term`.
"""

import triton
import triton.language as tl

from gemlet.backends.cuda.kernels.blocks import SHRUNK, level_bytes, load_levels, load_scales, unpack
from gemlet.backends.cuda.kernels.instructions import dot2, low_halves


@triton.jit
def blocks_times_vector(
    matrix: tl.tensor,
    x: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    term: tl.tensor,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    HIGH: tl.constexpr,
    SCALES: tl.constexpr,
    SPAN: tl.constexpr,
    UNROLL: tl.constexpr,
    ACROSS: tl.constexpr,
    DOWN: tl.constexpr,
    EACH: tl.constexpr,
) -> tl.tensor:
    """`DOWN * EACH` rows from `first`, times a vector of bfloat16.

    The threads form a grid of `DOWN` by `ACROSS`. Each takes a block of `x` as 16-bit integers, and multiplies it with
    that block of `EACH` rows. Every tensor has one entry for each thread, so nothing moves between threads until the
    last sum.
    """
    BLOCKS: tl.constexpr = COLUMNS // 32
    ZERO: tl.constexpr = 2 ** (3 + HIGH)
    thread = tl.arange(0, DOWN * ACROSS)
    top = matrix + first.to(tl.int64) * STRIDE
    totals = (tl.zeros((DOWN * ACROSS,), tl.float32),) * EACH
    for start in tl.range(0, SPAN // 32, ACROSS, loop_unroll_factor=UNROLL):
        blocks = term * (SPAN // 32) + start + thread % ACROSS
        inside = blocks < BLOCKS
        if COLUMNS % SPAN:
            blocks = tl.minimum(blocks, BLOCKS - 1)
        pairs, step = _as_integers(x, blocks)
        if COLUMNS % SPAN:
            step = tl.where(inside, step, 0.0)
        ones = tl.full(pairs[0].shape, 0x01010101, tl.uint32)
        early_sum, late_sum = _half_dot(pairs, ones, ones, 0), _half_dot(pairs, ones, ones, 1)
        updated = ()
        for each in tl.static_range(EACH):
            rows = top + tl.minimum(thread // ACROSS * EACH + each, last - first) * STRIDE
            low, high = load_levels(rows, blocks, blocks & 7, BLOCKS, HIGH)
            early_scale, late_scale, minimum = load_scales(rows, blocks, blocks & 7, BLOCKS, HIGH, SCALES)
            even, odd = level_bytes(low, high, 0, HIGH), level_bytes(low, high, 1, HIGH)
            early, late = _half_dot(pairs, even, odd, 0), _half_dot(pairs, even, odd, 1)
            if SCALES == "with minima":
                block = early_scale * (early + late).to(tl.float32) - minimum * (early_sum + late_sum).to(tl.float32)
            elif SCALES == "halves":
                block = early_scale * (early - ZERO * early_sum).to(tl.float32)
                block += late_scale * (late - ZERO * late_sum).to(tl.float32)
            else:
                block = early_scale * (early + late - ZERO * (early_sum + late_sum)).to(tl.float32)
            updated += (totals[each] + step * block,)
        totals = updated
    return tl.reshape(tl.sum(tl.reshape(_side_by_side(totals, 0, 1), (DOWN, ACROSS, EACH)), 1), (DOWN * EACH,))


@triton.jit
def floats_times_vector(
    matrix: tl.tensor,
    x: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    term: tl.tensor,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    rows = matrix + tl.minimum(first + tl.arange(0, OUTPUTS), last).to(tl.int64)[:, None] * STRIDE
    total = tl.zeros((OUTPUTS, DEPTH), tl.float32)
    for start in tl.range(0, SPAN, DEPTH):
        columns = (term * SPAN + start + tl.arange(0, DEPTH))[None, :]
        weights = _load_columns(rows, columns, COLUMNS, SPAN).to(tl.float32)
        total += weights * _load_columns(x, columns, COLUMNS, SPAN).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def times_rows(
    matrix: tl.tensor,
    xs: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    term: tl.tensor,
    COLUMNS: tl.constexpr,
    STRIDE: tl.constexpr,
    HIGH: tl.constexpr,
    SCALES: tl.constexpr,
    SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[OUTPUTS, len(xs)], where `xs` point to the vectors. A matrix of floats has no `SCALES`.

    The weights are the left operand, because that is the one which tensor cores take from registers.
    """
    TYPE: tl.constexpr = xs.dtype.element_ty
    rows = matrix + tl.minimum(first + tl.arange(0, OUTPUTS), last).to(tl.int64) * STRIDE
    total = tl.zeros((OUTPUTS, xs.shape[0]), tl.float32)
    for index in tl.range(0, SPAN // DEPTH):
        start = term * (SPAN // DEPTH) + index
        columns = (start * DEPTH + tl.arange(0, DEPTH))[None, :]
        if SCALES != "":
            blocks = start * (DEPTH // 32) + tl.arange(0, DEPTH // 32)
            if COLUMNS % SPAN:
                blocks = tl.minimum(blocks, COLUMNS // 32 - 1)
            weights = unpack(matrix, rows, blocks, COLUMNS // 32, HIGH, SCALES, TYPE)
        else:
            weights = _load_columns(rows[:, None], columns, COLUMNS, SPAN).to(tl.float32).to(TYPE)
        x = _load_columns(xs[:, None], columns, COLUMNS, SPAN)
        total = tl.dot(weights, tl.trans(x), total, input_precision="tf32x3")
    if SCALES != "":
        total *= 1 / SHRUNK
    return total


@triton.jit
def list_entries(
    routes: tl.tensor,
    lists: tl.tensor,
    rows: tl.tensor,
    CHOSEN: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each expert. An entry is one choice of one row.

    `lists` is [1 + rows, EXPERTS]: how many entries chose each expert, and then those entries in order.
    """
    expert, found = tl.program_id(0), tl.full((), 0, tl.int32)
    for start in tl.range(0, rows * CHOSEN, CHUNK):
        entry = start + tl.arange(0, CHUNK)
        mine = tl.load(routes + entry // CHOSEN * STRIDE + entry % CHOSEN * 2, entry < rows * CHOSEN, -1.0) == expert
        tl.store(lists + (found + tl.cumsum(mine.to(tl.int32), 0)) * EXPERTS + expert, entry, mine)
        found += tl.sum(mine.to(tl.int32), 0)
    tl.store(lists + expert, found)


@triton.jit
def _load_columns(rows: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    if COLUMNS % SPAN:
        return tl.load(rows + columns, columns < COLUMNS, 0.0)
    else:
        return tl.load(rows + columns)


@triton.jit
def _as_integers(x: tl.tensor, blocks: tl.tensor) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """For each quarter of the blocks its four pairs of 16-bit integers, and what one step of them is worth."""
    words = (x.to(tl.pointer_type(tl.int32)) + 16 * blocks)[:, None] + tl.arange(0, 4)[None, :]
    firsts, seconds = (), ()
    peak = tl.zeros(words.shape, tl.float32)
    for quarter in tl.static_range(4):
        both = tl.load(words + 4 * quarter)
        firsts += ((both << 16).to(tl.float32, bitcast=True),)
        seconds += ((both & -0x10000).to(tl.float32, bitcast=True),)
        peak = tl.maximum(peak, tl.abs(firsts[quarter]), tl.PropagateNan.ALL)
        peak = tl.maximum(peak, tl.abs(seconds[quarter]), tl.PropagateNan.ALL)
    # Compared as integers, a NaN is the greatest, and so reaches the result through the step.
    step = tl.maximum(tl.max(peak.to(tl.int32, bitcast=True), 1), 0x0A000000).to(tl.float32, bitcast=True) / 32767
    inverse = (1 / step)[:, None]
    ROUNDING: tl.constexpr = 1.5 * 2**23  # a sum with this has the nearest integer in its lowest bits
    pairs = ()
    for quarter in tl.static_range(4):
        first = (firsts[quarter] * inverse + ROUNDING).to(tl.int32, bitcast=True)
        pairs += (low_halves(first, (seconds[quarter] * inverse + ROUNDING).to(tl.int32, bitcast=True)),)
    return pairs, step


@triton.jit
def _half_dot(pairs: tl.tuple, even: tl.tensor, odd: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    total = dot2(pairs[2 * HALF], even.to(tl.int32, bitcast=True), tl.zeros(even.shape, tl.int32), HALF)
    return tl.sum(dot2(pairs[2 * HALF + 1], odd.to(tl.int32, bitcast=True), total, HALF), 1)


@triton.jit
def _side_by_side(vectors: tl.tuple, START: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`vectors[START::STEP]` as the columns of one tensor."""
    if len(vectors) <= STEP:
        return tl.reshape(vectors[START], (vectors[0].shape[0], 1))
    else:
        joined = tl.join(_side_by_side(vectors, START, 2 * STEP), _side_by_side(vectors, START + STEP, 2 * STEP))
        return tl.reshape(joined, (vectors[0].shape[0], len(vectors) // STEP))

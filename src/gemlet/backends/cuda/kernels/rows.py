"""Functions of one row, in float32.

A row is a tile of [groups, size], each side padded to a power of two. `inside` marks what is not padding; the padding
may hold anything. A NaN must reach the result, where the engine looks for it.
"""

import triton
import triton.language as tl

from gemlet.backends.base import PAGE_TOKENS
from gemlet.backends.cuda.kernels.instructions import pointer

PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (1 + tl.exp(2 * x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def mean(x: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(inside, x, 0.0), 1, keep_dims=True) / SIZE


@triton.jit
def rms_norm(x: tl.tensor, gain: tl.tensor, eps: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    square = mean(x * x, inside, SIZE)
    return x * (tl.rsqrt(square + eps) + square * 0) * gain  # an overflow gives NaN, and not a row of zeros


@triton.jit
def sparsify(x: tl.tensor, cutoff: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    centred = x - mean(x, inside, SIZE)
    excess = centred - cutoff * tl.sqrt(mean(centred * centred, inside, SIZE))
    return tl.where(excess < 0, 0.0, excess)


@triton.jit
def match_magnitude(
    x: tl.tensor, like: tl.tensor, floor: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return x * tl.sqrt(mean(like * like, inside, SIZE) / tl.maximum(mean(x * x, inside, SIZE), floor))


@triton.jit
def turns(position: tl.tensor, frequencies: tl.tensor, columns: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    angles = position.to(tl.float32) * tl.load(frequencies + columns % PAIRS)
    return tl.where(columns < PAIRS, tl.cos(angles), tl.sin(angles))


@triton.jit
def load_turns(
    row: tl.tensor, columns: tl.tensor, inside: tl.tensor, RUN: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each column, the factors of its own value and of its partner's."""
    cosines = row + columns % WIDTH // RUN * RUN + columns % (RUN // 2)
    sines = tl.load(cosines + RUN // 2, inside)
    return tl.load(cosines, inside), tl.where(columns % RUN < RUN // 2, -sines, sines)


@triton.jit
def rope(x: tl.tensor, own: tl.tensor, other: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Each group is a whole number of runs."""
    places = tl.arange(0, x.shape[1])
    partners = tl.minimum(places // RUN * RUN + (places + RUN // 2) % RUN, x.shape[1] - 1)
    return x * own + tl.gather(x, tl.broadcast_to(partners[None, :], x.shape), 1) * other


@triton.jit
def route(
    scores: tl.tensor, gains: tl.tensor, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, OUT: tl.constexpr
) -> tl.tensor:
    """[1, OUT], which starts with the pairs (expert, share). Whatever the scores, the experts exist and differ."""
    experts, places = tl.arange(0, scores.shape[1])[None, :], tl.arange(0, OUT)[None, :]
    left, poison = experts < EXPERTS, tl.sum(tl.where(experts < EXPERTS, scores * 0, 0.0))
    scores = tl.where(tl.abs(scores) < float("inf"), scores, 0.0)
    chosen, best = tl.zeros((1, OUT), tl.int32), tl.full((1, OUT), float("-inf"), tl.float32)
    for choice in tl.static_range(CHOSEN):
        score = tl.max(tl.where(left, scores, float("-inf")))
        expert = tl.min(tl.where(left & (scores == score), experts, EXPERTS))
        left &= experts != expert
        chosen, best = tl.where(places // 2 == choice, expert, chosen), tl.where(places // 2 == choice, score, best)
    weights = tl.exp(best - tl.max(best))
    shares = 2 * weights / tl.sum(weights) * tl.load(gains + chosen) + poison  # each weight stands twice
    return tl.where(places % 2 == 0, chosen.to(tl.float32), shares)


@triton.jit
def store_heads(
    x: tl.tensor,
    start: tl.tensor,
    token: tl.tensor,
    inside: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_BYTES: tl.constexpr,
    TYPE: tl.constexpr,
) -> None:
    """The keys or the values of one token, [heads, head size]. `pages.py` describes where they go."""
    heads = tl.arange(0, x.shape[0])[:, None]
    if tl.int8 == TYPE:
        BLOCK: tl.constexpr = 32 if x.shape[1] > 32 else x.shape[1]
        blocks = tl.reshape(tl.where(inside, x, 0.0), (x.shape[0], x.shape[1] // BLOCK, BLOCK))
        # Compared as integers, a NaN is the greatest, and so stays in the scale.
        peaks = tl.max(tl.abs(blocks).to(tl.int32, bitcast=True), 2).to(tl.float32, bitcast=True)
        x = tl.reshape(tl.floor(blocks * tl.where(peaks > 1e-30, 127 / peaks, 0.0)[:, :, None] + 0.5), x.shape)
        numbers = tl.arange(0, peaks.shape[1])[None, :]
        scales = pointer(start + PAGE * PADDED, tl.float32, 16) + heads * (HEAD_BYTES // 4) + token * (PADDED // 32)
        tl.store(scales + numbers, peaks / 127, live & (heads < HEADS) & (numbers < PADDED // 32))
    starts = pointer(start, TYPE, 16) + heads * (HEAD_BYTES * 8 // TYPE.primitive_bitwidth) + token * PADDED
    tl.store(starts + tl.arange(0, x.shape[1])[None, :], x.to(TYPE), live & inside)

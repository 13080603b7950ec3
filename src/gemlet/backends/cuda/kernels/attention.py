"""Attention over pages, in place. A program has a tile of rows of one sequence, one KV head and a share of its keys."""

import triton
import triton.language as tl

from gemlet.backends.cuda.kernels.instructions import pointer, prefetch
from gemlet.backends.cuda.kernels.rows import PAGE, tanh

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def page_start(table: tl.tensor, position: tl.tensor) -> tl.tensor:
    return tl.load(table + position // PAGE)


@triton.jit
def share_of_keys(
    low: tl.tensor, high: tl.tensor, split: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The blocks of `KEYS` positions that `split` takes, of those that any row sees. The first always has some."""
    first, end = tl.min(low) // KEYS, tl.cdiv(tl.max(high), KEYS)
    each = tl.cdiv(end - first, splits)
    return first + split * each, tl.minimum(first + (split + 1) * each, end)


@triton.jit
def prefetch_head(table: tl.tensor, offset: tl.tensor, position: tl.tensor, HEAD_BYTES: tl.constexpr) -> None:
    prefetch(page_start(table, position) + offset, tl.full((), HEAD_BYTES, tl.int32))


@triton.jit
def attend(
    queries: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    table: tl.tensor,
    offset: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    first_value: tl.tensor,
    CAP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD_BYTES: tl.constexpr,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    VALUES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`VALUES` columns of each query's result over the blocks [first, end), and the log2 of its total weight there.

    `queries` point to each one's head. Pages are zeroed when they are new, so keys outside a range need no mask
    before they are scored.
    """
    OPERAND: tl.constexpr = tl.float32 if tl.float32 == TYPE else tl.float16
    columns = tl.arange(0, COLUMNS)[None, :]
    q = tl.load(queries[:, None] + columns, columns < DIM, 0.0).to(OPERAND)
    peak, total = tl.full(low.shape, -1e30, tl.float32), tl.zeros(low.shape, tl.float32)
    result = tl.zeros((low.shape[0], VALUES), tl.float32)
    for block in tl.range(first, end):
        start, keys = page_start(table, block * KEYS) + offset, block * KEYS + tl.arange(0, KEYS)
        tokens = keys & (PAGE - 1)
        k = _load_tokens(start, tokens, 0, PADDED, TYPE, COLUMNS)
        scores = tl.dot(q, tl.trans(k), input_precision="tf32x3") * scale
        if CAP > 0:
            scores = CAP * tanh(scores * (1 / CAP))
        seen = (keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None])
        scores = tl.where(seen, scores * LOG2_E, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = _load_tokens(start + HEAD_BYTES // 2, tokens, first_value, PADDED, TYPE, VALUES)
        result = tl.dot(weights.to(OPERAND), v, result * kept[:, None], input_precision="tf32x3")
        peak, total = higher, total * kept + tl.sum(weights, 1)
    return result * tl.where(total == 0, 0.0, 1 / total)[:, None], peak + tl.log2(total)


@triton.jit
def merge_splits(
    results: tl.tensor, weights: tl.tensor, columns: tl.tensor, DIM: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    """Of one query: `results` is [SPLITS, DIM], and `weights` are their logarithms. An idle split writes no result."""
    splits = tl.arange(0, SPLITS)[:, None]
    logs, parts = tl.load(weights + splits), tl.load(results + splits * DIM + columns[None, :], columns[None, :] < DIM)
    shares = tl.exp2(logs - tl.max(logs))
    return tl.sum(tl.where(logs == float("-inf"), 0.0, parts * shares), 0) / tl.sum(shares)


@triton.jit
def _load_tokens(
    start: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    PADDED: tl.constexpr,
    TYPE: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    columns = first + tl.arange(0, COUNT)[None, :]
    places = pointer(start, TYPE, 16) + tokens[:, None] * PADDED + columns
    x = tl.load(places, columns < PADDED, 0.0) if PADDED % COUNT else tl.load(places)
    if tl.int8 == TYPE:
        numbers = tl.minimum(first // 32 + tl.arange(0, COUNT // 32), PADDED // 32 - 1)[None, :]
        scales = pointer(start + PAGE * PADDED, tl.float32, 16) + tokens[:, None] * (PADDED // 32) + numbers
        # With these bits above it, a byte plus 128 is the float16 1024 greater, which spares a slow conversion.
        levels = (x.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - 1152
        blocks = tl.reshape(levels, (tokens.shape[0], COUNT // 32, 32)) * tl.load(scales).to(tl.float16)[:, :, None]
        x = tl.reshape(blocks, (tokens.shape[0], COUNT))
    return x

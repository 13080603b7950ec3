"""The best tokens of a row of logits, exactly and in order, without sorting them all.

A token's key is one integer that orders by logit and then by the lower id. The best `k` tokens lie in the `k` groups
of neighbouring ids whose best keys are greatest, and a key's rank is the number of greater ones.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(128)
FORBIDDEN = tl.constexpr(-(2**31))  # the upper half of the key of a token that may not be chosen


@triton.jit
def penalise(logits: tl.tensor, table: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr) -> None:
    """`table` has the ids, the factors, the penalties and the biases of `count` tokens, one list after the other."""
    for start in tl.range(tl.program_id(1) * CHUNK, count, tl.num_programs(1) * CHUNK):
        at = start + tl.arange(0, CHUNK)
        listed, floats = at < count, table.to(tl.pointer_type(tl.float32)) + at
        places = logits + tl.load(table + at, listed, 0)
        values, factors = tl.load(places), tl.load(floats + count, listed, 1.0)
        values = tl.where(values > 0, tl.div_rn(values, factors), values * factors)
        tl.store(places, values - tl.load(floats + 2 * count, listed) + tl.load(floats + 3 * count, listed), listed)


@triton.jit
def keys_of(logits: tl.tensor, mask: tl.tensor, masked: tl.tensor, groups: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """[groups, GROUP]. A NaN counts as infinity, so that it is listed and found. `mask` has a bit for each token."""
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(logits + ids, ids < VOCAB, 0.0)
    bits = tl.where(values == values, values, float("inf")).to(tl.int32, bitcast=True)
    allowed = ids < VOCAB
    if masked:
        allowed &= ((tl.load(mask + (ids >> 5), allowed, 0) >> (ids & 31)) & 1) != 0
    ordered = tl.where(allowed, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), FORBIDDEN)
    return (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - ids).to(tl.int64)


@triton.jit
def choose_groups(
    peaks: tl.tensor,
    chosen: tl.tensor,
    best: tl.tensor,
    GROUPS: tl.constexpr,
    PADDED: tl.constexpr,
    EACH: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Each program ranks `EACH` groups. Those among the best `COUNT` put their numbers at their ranks in `chosen`."""
    own, every = tl.program_id(1) * EACH + tl.arange(0, EACH), tl.arange(0, PADDED)
    mine, others = tl.load(peaks + own, own < GROUPS), tl.load(peaks + every, every < GROUPS, -(2**63))
    ranks = tl.sum((others[None, :] > mine[:, None]).to(tl.int32), 1)
    tl.store(chosen + ranks, own, (own < GROUPS) & (ranks < COUNT))
    if tl.program_id(1) == 0:
        tl.store(best + tl.arange(0, COUNT), tl.full((COUNT,), -(2**63), tl.int64))


@triton.jit
def rank_group(
    logits: tl.tensor,
    mask: tl.tensor,
    masked: tl.tensor,
    chosen: tl.tensor,
    best: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Each program puts the keys of one chosen group at their ranks in `best`, until one ranks too low."""
    places = tl.arange(0, COUNT)
    others = keys_of(logits, mask, masked, tl.load(chosen + places, places < GROUPS, GROUPS), VOCAB)
    own = keys_of(logits, mask, masked, tl.load(chosen + tl.program_id(1) + tl.arange(0, 1)), VOCAB)
    key = tl.max(own)
    rank = tl.sum((others > key).to(tl.int32))
    while (rank < COUNT) & ((key >> 32) != FORBIDDEN):
        tl.store(best + rank, key)
        key = tl.max(tl.where(own < key, own, -(2**63)))
        rank = tl.sum((others > key).to(tl.int32))

"""What a model takes on a card, from its spec and its tensors' types. Loading and `gemlet plan` both go by this."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from gemlet.backends.base import LEAST_CONTEXT, KvType, StoredKv, token_bytes
from gemlet.backends.cuda.formats import matrix_bytes
from gemlet.model.spec import ModelSpec, layer_of

POOL_BYTES = 32 << 20  # KV pages are allocated at most this many bytes at a time, unless one is larger
_GRAIN = 2 << 20  # what a card rounds allocations up to

CONTEXT_BYTES = 550 << 20  # the CUDA context, which is taken before a card's free memory can be asked for
GRAPH_BYTES = 100 << 20  # kernels, graphs and what the allocator rounds up

MOST_CHOSEN_ROWS = 64  # whose logits exist at once
MOST_TOP_K = 128

_STEP_BYTES = 200 << 20


def product_type(dtype: str | None, weight_types: Iterable[str]) -> str:
    """What the inputs of products are rounded to. As on the native back end, a float32 model is rounded nowhere."""
    return dtype or ("float32" if set(weight_types) == {"F32"} else "bfloat16")


def kv_on_card(kv_type: KvType, dtype: str) -> StoredKv:
    return "f32" if kv_type == "f16" and dtype == "float32" else kv_type


def weight_bytes(spec: ModelSpec, types: Mapping[str, str]) -> dict[str, int]:
    """By name. `types` are those in the file."""
    return {name: tensor_bytes(types[name], shape) for name, shape in spec.shapes().items()}


def tensor_bytes(kind: str, shape: tuple[int, ...]) -> int:
    return matrix_bytes(kind, math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else 4 * shape[0]


def part_bytes(spec: ModelSpec, types: Mapping[str, str], kv_type: StoredKv) -> list[int]:
    return part_costs(spec, weight_bytes(spec, types), kv_type)


def part_costs(spec: ModelSpec, sizes: Mapping[str, int], kv_type: StoredKv) -> list[int]:
    """The bytes of what belongs to no layer, and then of each layer with its share of the least context."""
    costs = [0] * (1 + len(spec.layers))
    for name, size in sizes.items():
        costs[0 if (layer := layer_of(name)) is None else 1 + layer] += size
    for index in spec.kv_owners:
        owner = spec.layers[index]
        costs[1 + index] += min(LEAST_CONTEXT, spec.context) * token_bytes(owner.kv_heads, owner.head_dim, kv_type)
    return costs


@cache
def pool_pages(page_bytes: int) -> int:
    """Of the counts that fill over half a pool, the greatest that loses the least to rounding."""
    most = max(1, POOL_BYTES // page_bytes)
    return min(range(most, most // 2, -1), key=lambda count: pool_bytes(count, page_bytes) / count)


def pool_bytes(pages: int, share: int) -> int:
    """On a card that holds `share` bytes of each page."""
    return -(-pages * share // _GRAIN) * _GRAIN


def page_costs(shares: Sequence[int], page_bytes: Sequence[int]) -> list[int]:
    """By kind, what a page takes on a card that holds `shares` of its bytes."""
    counts = [pool_pages(size) if size else 1 for size in page_bytes]
    return [-(-pool_bytes(count, share) // count) for share, count in zip(shares, counts, strict=True)]


def working_bytes(spec: ModelSpec) -> int:
    """What a model takes on each of its cards besides the context, its weights and its live pages."""
    return workspace_bytes(spec) + later_bytes()


def later_bytes() -> int:
    """The part of `working_bytes` that a model has not yet taken when it has just been loaded."""
    return GRAPH_BYTES + 2 * POOL_BYTES


def step_rows(spec: ModelSpec) -> int:
    """Large steps fill a card better, as far as their activations stay small beside the weights."""
    return next((rows for rows in (4096, 2048, 1024) if rows * _row_bytes(spec) <= _STEP_BYTES), 512)


def workspace_bytes(spec: ModelSpec) -> int:
    """Enough for a full step with bfloat16 inputs to its products. It grows if a step needs more."""
    return max(step_rows(spec) * _row_bytes(spec), MOST_CHOSEN_ROWS * 4 * (spec.vocab_size + 4 * spec.width))


def _row_bytes(spec: ModelSpec) -> int:
    """The values of one row that are alive at once, with the gaps between them."""
    attention = max(
        (8 + 2) * layer.heads * layer.head_dim + 8 * layer.kv_heads * layer.head_dim for layer in spec.layers
    )
    mlp = max((10 if layer.gate_cutoff else 2) * layer.ffn for layer in spec.layers)
    if experts := spec.experts:
        mlp += experts.chosen * (4 * spec.width + 2 * experts.ffn)
    streams = 2 * spec.altup.streams + 2 if spec.altup else 3 if spec.per_layer_width or spec.experts else 2
    turns = sum(8 * len(rope) for rope in spec.ropes)
    return ((4 * streams + 2) * spec.width + turns + max(attention, mlp + 4 * spec.width)) * 11 // 10

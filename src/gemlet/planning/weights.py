"""The size of a model's weights: counted, read from headers, or estimated for a type."""

import math
from collections.abc import Callable, Mapping, Sequence

from gemlet.errors import GemletError
from gemlet.formats.assistant import AssistantCheckpoint
from gemlet.formats.tensors import BLOCKS, NARROW_TYPES, StoredTensor, byte_count
from gemlet.model.adapter import Adapter
from gemlet.model.spec import ModelSpec
from gemlet.model.vision import VisionSpec

# Read a row at a time, and so never in memory.
PER_LAYER_TABLE = "per_layer_embedding"

_TABLES = ("embedding", "head", PER_LAYER_TABLE)


Sizes = Mapping[str, int]  # bytes, by the names of `ModelSpec.shapes`


def stored_sizes(tensors: Mapping[str, StoredTensor]) -> Sizes:
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def estimated_sizes(
    spec: ModelSpec, weight_type: str, measure: Callable[[str, tuple[int, ...]], int] = byte_count
) -> Sizes:
    """Matrices in `weight_type`, and the tables at no less than 6 bits, as in published GGUF files.

    `measure` gives the bytes of a matrix from its type and shape.
    """
    kind = weight_type.upper()
    # These mixes put about half of the V and down matrices in Q6_K.
    mixed = kind in ("Q4_K_M", "Q5_K_M")
    kind = kind.removesuffix("_M") if mixed else kind
    if kind not in BLOCKS:
        raise GemletError(f"The weight type {weight_type[:40]!r} is not one of {', '.join(BLOCKS)}, Q4_K_M and Q5_K_M.")

    def matrix(shape: tuple[int, ...], wanted: str) -> int:
        choices = (wanted, NARROW_TYPES.get(wanted, wanted), "F16")
        return measure(next(each for each in choices if shape[-1] % BLOCKS[each][0] == 0), shape)

    def size(name: str, shape: tuple[int, ...]) -> int:
        if len(shape) == 1:
            return 4 * shape[0]
        if name in _TABLES:
            return max(matrix(shape, kind), matrix(shape, "Q6_K"))
        if mixed and name.endswith((".v", "down")):
            return (matrix(shape, kind) + matrix(shape, "Q6_K")) // 2
        return matrix(shape, kind)

    return {name: size(name, shape) for name, shape in spec.shapes().items()}


def tower_bytes(tower: VisionSpec, tokens: int) -> tuple[int, int]:
    """An image encoder's weights, in 16 bits as it is published, and its workspace for an image of `tokens`."""
    patches = tokens * tower.pool**2
    counts = {name: math.prod(shape) for name, shape in tower.shapes().items()}
    scales = sum(counts[name] for name in tower.roundable()) // 128  # as integers, that many values share a float32
    return 2 * sum(counts.values()) + 4 * scales, 4 * patches * (8 * tower.width + 2 * tower.ffn)


def resident_bytes(sizes: Sizes) -> int:
    """All experts count: each loads when it is first chosen, but a page of text chooses nearly all of them."""
    return sum(sizes.values()) - sizes.get(PER_LAYER_TABLE, 0)


def parameters(spec: ModelSpec) -> tuple[int, int]:
    """The text decoder's total and active parameters. Per-layer tables and unchosen experts are not active."""
    counts = {name: math.prod(shape) for name, shape in spec.shapes().items()}
    idle = counts.get(PER_LAYER_TABLE, 0)
    if experts := spec.experts:
        pooled = sum(count for name, count in counts.items() if name.endswith(("s_gate", "s_up", "s_down")))
        idle += pooled // experts.count * (experts.count - experts.chosen)
    return sum(counts.values()), sum(counts.values()) - idle


def assistant_bytes(assistant: AssistantCheckpoint) -> int:
    """It has no pages of its own. The rows of a clustered head are kept in float32, once they have been needed."""
    sizes = dict(stored_sizes(assistant.tensors))
    if assistant.spec.clusters:
        sizes["head"] = 4 * math.prod(assistant.tensors["head"].shape)
    return sum(sizes.values())


def adapter_bytes(adapters: Sequence[Adapter], *, half: bool) -> int:
    factors = sum(change.a.size + change.b.size for adapter in adapters for change in adapter.matrices.values())
    return (2 if half else 4) * factors + sum(row.nbytes for adapter in adapters for row in adapter.rows.values())

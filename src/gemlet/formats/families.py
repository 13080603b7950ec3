"""What each generation fixes whatever its files say, and the rules that specs from both formats obey."""

from collections.abc import Sequence
from typing import Any

from gemlet.errors import CheckpointError
from gemlet.formats.fields import Fields
from gemlet.model.spec import Family, ModelSpec

MAX_LAYERS = 1024
MAX_HEAD_DIM = 2048
MAX_STREAMS = 16

SUPPORTED = "gemlet runs Gemma 1, 2, 3, 3n and 4, and Llama"
ASSISTANT = "is an assistant (a draft model), which cannot run alone; use the model that it drafts for."

# Fields of `ModelSpec`.
TRAITS: dict[Family, dict[str, Any]] = {
    "llama": {},
    "gemma1": {},
    "gemma2": {"post_norms": True},
    "gemma3": {"post_norms": True, "qk_norm": True},
    "gemma3n": {"post_norms": True, "qk_norm": True, "v_norm": True},
    "gemma4": {"post_norms": True, "qk_norm": True, "v_norm": True},
}

# Every this many layers one is global, where a file does not list the kinds.
PERIODS: dict[Family, int] = {"llama": 1, "gemma1": 1, "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 6}

# Gemma 3n zeroes 95% of the gates in its first ten layers.
SPARSE_LAYERS = 10


def local_layers(count: int, period: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(count)]


def kv_sources(local: Sequence[bool], shared: int, fields: Fields) -> list[int]:
    """Each of the last `shared` layers reads the last layer of its own kind that comes before them."""
    owners = len(local) - shared
    if owners == 0:
        raise CheckpointError(f"{fields.source} {ASSISTANT}")
    last = {kind: index for index, kind in enumerate(local[:owners])}
    if set(local) - set(last):
        raise CheckpointError(f"{fields.source} has layers that share keys and values with no earlier layer.")
    return [index if index < owners else last[kind] for index, kind in enumerate(local)]


def checked(spec: ModelSpec, fields: Fields) -> ModelSpec:
    """Refuse sizes that are each possible, but not together."""
    for layer in spec.layers:
        source = spec.layers[layer.kv_source]
        if layer.heads % layer.kv_heads:
            fields.unsupported(f"{layer.heads} query heads over {layer.kv_heads} key heads")
        if layer.head_dim % 2:
            fields.unsupported(f"heads of the odd size {layer.head_dim}")
        if (layer.kv_heads, layer.head_dim) != (source.kv_heads, source.head_dim):
            fields.unsupported("layers that share keys and values but differ in their heads")
    return spec

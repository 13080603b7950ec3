"""The limits and rules that a spec obeys, whichever format it is read from."""

from collections.abc import Sequence

from gemlet.errors import CheckpointError
from gemlet.formats.fields import Fields
from gemlet.formats.files import quoted
from gemlet.model.family import FAMILIES, Family, Feature
from gemlet.model.spec import ModelSpec

MAX_LAYERS = 1024
MAX_HEAD_DIM = 2048
MAX_STREAMS = 16

BERT_TYPES = ("bert", "roberta", "xlm-roberta")

# Gemma 3n zeroes 95% of the gates in its first ten layers.
SPARSE_LAYERS = 10


class AssistantError(CheckpointError):
    """A file is a Gemma 4 assistant, which serves only as a draft model."""


class EmbedderError(CheckpointError):
    """A file is an embedding model, which writes no text."""


def embedder_alone(source: str) -> CheckpointError:
    return EmbedderError(
        f"{source} is an embedding model with bidirectional attention, which writes no text; "
        "give it to `gemlet embed` or --embedder."
    )


def unknown_architecture(source: str, name: str) -> CheckpointError:
    if name in BERT_TYPES or name.startswith(("embedding_gemma2", "gemma-embedding")):
        return embedder_alone(source)
    if name.startswith("gemma") and name.endswith("assistant"):
        return _assistant_alone(source)
    *others, last = (family.title for family in FAMILIES.values())
    supported = f"{', '.join(others)} and {last}"
    if "moe" in name or name == "mixtral":
        supported += f", with experts only in {_with_experts()}"
    return CheckpointError(f"{source} has the architecture {quoted(name)}; gemlet runs {supported}.")


def periodic_local_layers(count: int, period: int) -> list[bool]:
    return [(index + 1) % period != 0 for index in range(count)]


def kv_sources(local: Sequence[bool], shared: int, fields: Fields) -> list[int]:
    """Each of the last `shared` layers reads the last layer of its own kind that comes before them."""
    owners = len(local) - shared
    if owners == 0:
        raise _assistant_alone(fields.source)
    last = {kind: index for index, kind in enumerate(local[:owners])}
    if set(local) - set(last):
        raise CheckpointError(f"{fields.source} has layers that share keys and values with no earlier layer.")
    return [index if index < owners else last[kind] for index, kind in enumerate(local)]


def takes_yarn(family: Family) -> bool:
    """YaRN's factor on the scores goes into `query_scale`, so it must hold for all layers and have no rival there."""
    return family.architecture.query_scaling == "head size" and not family.has(Feature.LOCAL_ROPE)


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


def _with_experts() -> str:
    return " and ".join(family.title for family in FAMILIES.values() if family.has(Feature.EXPERTS))


def _assistant_alone(source: str) -> CheckpointError:
    return AssistantError(
        f"{source} is an assistant (a draft model), which cannot run alone; use the model that it drafts for."
    )

"""Which matrices an adapter may change, and what PEFT calls the modules and files that hold them."""

from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.fields import Fields
from gemlet.formats.weights import LAYER_NAMES, MODEL_NAMES
from gemlet.model.spec import ModelSpec

CONFIG, WEIGHTS, TERMS = "adapter_config.json", "adapter_model.safetensors", "gemlet_adapter.json"
VERSION = 1  # of TERMS

WRAPPER = "base_model.model."  # begins every tensor's name
ROWS = ".token_adapter.trainable_tokens_delta"  # whole rows, despite the name


def adaptable(spec: ModelSpec) -> list[str]:
    """The matrices of `spec.shapes()` that an adapter may change: all but the tables, the head and the experts."""
    tables = ("embedding", "head", "per_layer_embedding")
    return [name for name, shape in spec.shapes().items() if len(shape) == 2 and name not in tables]


def modules(spec: ModelSpec) -> dict[str, list[str]]:
    """A module's name inside transformers' decoder -> our matrices that make up its rows, in order."""
    found: dict[str, list[str]] = {}
    for name in adaptable(spec):
        match name.split("."):
            case ["layers", _, "per_layer_in"]:
                module = MODEL_NAMES["per_layer_in"][0]
            case ["layers", index, part]:
                module = f"layers.{index}.{LAYER_NAMES[part][0]}"
            case [part, stream]:
                module = f"{MODEL_NAMES[part][0]}.{int(stream) - 1}"
        found.setdefault(module, []).append(name)
    return found


def decoder_prefix(checkpoint: Checkpoint) -> str:
    """Where the decoder is in the model that transformers makes of this checkpoint, or of a GGUF file's source."""
    family = checkpoint.spec.family
    if not checkpoint.is_gguf:
        multimodal = "text_config" in checkpoint.metadata
    elif family.images and family.images.text_only_widths:
        # The sizes of Gemma 3 that read images, 4B and up, are those that stretch their positions.
        keys = Fields(checkpoint.metadata, str(checkpoint.path), family.gguf.architecture + ".")
        multimodal = keys.get("rope.scaling.factor", 1) > 1
    else:
        multimodal = family.images is not None
    return "model.language_model." if multimodal else "model."

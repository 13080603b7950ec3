"""From the tensors in a file to the weights of `VisionSpec.shapes`. Nothing is copied."""

from collections.abc import Mapping
from dataclasses import replace

from gemlet.errors import CheckpointError
from gemlet.formats.files import quoted
from gemlet.formats.tensors import FLOAT_TYPES, StoredTensor
from gemlet.model.family import VisionKind
from gemlet.model.vision_spec import VisionSpec

Shape = tuple[int, ...]
Names = dict[str, tuple[str, str]]

# Our name -> (transformers' name as `_plain` leaves it, GGUF's name), each without ".weight".
_NAMES: dict[VisionKind, Names] = {
    "siglip": {
        "patch": ("vision_tower.embeddings.patch_embedding", "v.patch_embd"),
        "positions": ("vision_tower.embeddings.position_embedding", "v.position_embd"),
        "final_norm": ("vision_tower.post_layernorm", "v.post_ln"),
        "projection_norm": ("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"),
        "projection": ("multi_modal_projector.mm_input_projection_weight", "mm.input_projection"),
    },
    "gemma4": {
        "patch": ("vision_tower.patch_embedder.input_proj", "v.patch_embd"),
        "positions": ("vision_tower.patch_embedder.position_embedding_table", "v.position_embd"),
        "pooled_mean": ("vision_tower.std_bias", "v.std_bias"),
        "pooled_gain": ("vision_tower.std_scale", "v.std_scale"),
        "projection": ("embed_vision.embedding_projection", "mm.input_projection"),
    },
    "direct": {
        "pixel_norm": ("embed_vision.patch_ln1", "v.patch_norm.1"),
        "patch": ("embed_vision.patch_dense", "v.patch_embd"),
        "patch_norm": ("embed_vision.patch_ln2", "v.patch_norm.2"),
        "positions": ("embed_vision.pos_embedding", "v.position_embd"),
        "final_norm": ("embed_vision.pos_norm", "v.patch_norm.3"),
        "projection": ("embed_vision.embedding_projection", "mm.input_projection"),
    },
}
_LAYERS = ("vision_tower.encoder.layers.", "v.blk.")
_QKV = {name: (f"self_attn.{name}_proj", f"attn_{name}") for name in "qkv"}
_LAYER_NAMES: dict[VisionKind, Names] = {
    "siglip": {
        "attention_norm": ("layer_norm1", "ln1"),
        **_QKV,
        "o": ("self_attn.out_proj", "attn_out"),
        "mlp_norm": ("layer_norm2", "ln2"),
        "up": ("mlp.fc1", "ffn_up"),
        "down": ("mlp.fc2", "ffn_down"),
    },
    "gemma4": {
        "attention_norm": ("input_layernorm", "ln1"),
        **_QKV,
        "q_norm": ("self_attn.q_norm", "attn_q_norm"),
        "k_norm": ("self_attn.k_norm", "attn_k_norm"),
        "o": ("self_attn.o_proj", "attn_out"),
        "post_attention_norm": ("post_attention_layernorm", "attn_post_norm"),
        "mlp_norm": ("pre_feedforward_layernorm", "ln2"),
        "gate": ("mlp.gate_proj", "ffn_gate"),
        "up": ("mlp.up_proj", "ffn_up"),
        "down": ("mlp.down_proj", "ffn_down"),
        "post_mlp_norm": ("post_feedforward_layernorm", "ffn_post_norm"),
    },
}

# The hub's files and those of each version of transformers nest the same modules differently.
_SPELLINGS = {
    ".vision_model.": ".",
    ".linear.": ".",
    ".multimodal_embedder.": ".",
    "vision_embedder.": "embed_vision.",
}


def has_vision_weights(tensors: Mapping[str, StoredTensor]) -> bool:
    """Of safetensors. Many fine-tunes drop the tower and keep its settings."""
    return any(_plain(name).startswith(("vision_tower.", "embed_vision.")) for name in tensors)


def vision_weights(
    spec: VisionSpec, tensors: Mapping[str, StoredTensor], source: str, *, is_gguf: bool
) -> dict[str, StoredTensor]:
    unused = {_plain(name): tensor for name, tensor in tensors.items()}
    # Early converters, which made Google's own Gemma 3 projectors, named the MLP's two matrices the wrong way round.
    down = unused.get("v.blk.0.ffn_down")
    swapped = spec.kind == "siglip" and down is not None and down.shape[-1] == spec.width != spec.ffn
    weights = {}
    for name, shape in spec.shapes().items():
        stored = stored_name(spec.kind, name, is_gguf, swapped)
        if (tensor := unused.pop(stored, None)) is None:
            raise CheckpointError(f"{source} lacks the image encoder's tensor {stored}.")
        if tensor.shape != (wanted := stored_shape(spec, name, shape)):
            raise CheckpointError(
                f"{source} has {stored} of shape {list(tensor.shape)}, but its settings call for {list(wanted)}."
            )
        if len(shape) == 1 and tensor.type not in FLOAT_TYPES:
            raise CheckpointError(f"{source} stores the vector {stored} as {tensor.type}, not as floats.")
        # GGUF's converter has already added the 1. SigLIP's own norms never had it taken off.
        weights[name] = replace(tensor, shape=shape, shift=float(name == "projection_norm" and not is_gguf))
    for name, tensor in unused.items():
        if name.startswith(_LAYERS[is_gguf]) and not _is_unit_scale(name, tensor):
            raise CheckpointError(
                f"{source} has the tensor {quoted(name)}, which is no part of the image encoder that its settings "
                "describe."
            )
    return weights


def _plain(name: str) -> str:
    for spelling, plain in _SPELLINGS.items():
        name = name.replace(spelling, plain)
    return name.removeprefix("model.").removesuffix(".weight")


def stored_name(kind: VisionKind, name: str, is_gguf: bool, swapped: bool) -> str:
    if not name.startswith("layers."):
        part, *suffix = name.split(".")
        return ".".join([_NAMES[kind][part][is_gguf], *suffix])
    _, index, part, *suffix = name.split(".")
    if swapped:
        part = {"up": "down", "down": "up"}.get(part, part)
    return ".".join([_LAYERS[is_gguf] + index, _LAYER_NAMES[kind][part][is_gguf], *suffix])


def stored_shape(spec: VisionSpec, name: str, shape: Shape) -> Shape:
    """Two of our matrices have more axes in the files."""
    if name == "patch" and spec.channels_first and spec.kind != "direct":
        return (spec.width, 3, spec.patch, spec.patch)
    if name == "positions" and spec.kind != "siglip":
        return (spec.positions, 2, spec.width) if spec.axes_interleaved else (2, spec.positions, spec.width)
    return shape


def _is_unit_scale(name: str, tensor: StoredTensor) -> bool:
    """llama.cpp multiplies a layer's output by such a scalar and transformers does not, so they agree only on 1."""
    return name.endswith((".layer_scalar", ".out_scale")) and tensor.shape == (1,) and tensor.floats().item() == 1

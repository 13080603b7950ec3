"""A checkpoint's image encoder: among its safetensors, in its GGUF file, or in the projector (mmproj) for that.

This module also gives the contents of such a projector file, for writing one.
"""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.fields import Fields
from gemlet.formats.files import quoted
from gemlet.formats.gguf.container import GgufFile
from gemlet.formats.gguf.ollama import has_encoder, read_model_gguf
from gemlet.formats.spec_rules import MAX_HEAD_DIM, MAX_LAYERS
from gemlet.formats.tensors import FLOAT_TYPES, Entry, StoredTensor
from gemlet.formats.weights import Shape, name_in_format
from gemlet.model.family import ImageTraits, VisionKind
from gemlet.model.spec import ModelSpec
from gemlet.model.vision import BOUNDS, VisionSpec

_IMAGE_MODELS = "images need Gemma 4, or Gemma 3 of 4B or more"
_TEXT_ONLY = f"This model reads only text; {_IMAGE_MODELS}."

_PROJECTORS: dict[str, VisionKind] = {"gemma3": "siglip", "gemma4v": "gemma4", "gemma4uv": "direct"}  # by GGUF's names
_MAX_PATCH = 256
_MAX_POOL = 64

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

_FLOAT32 = ("patch", "positions", "projection")  # llama.cpp does more with these than multiply by them
_WITHOUT_SUFFIX = (".bias", ".std_bias", ".std_scale", *BOUNDS)


@dataclass(frozen=True)
class VisionCheckpoint:
    spec: VisionSpec
    tensors: dict[str, StoredTensor] = field(repr=False)  # exactly the names and shapes of `spec.shapes()`

    def identity(self) -> bytes:
        """Changes when the settings do, or a file is replaced or written to. No weight is read."""
        stats = [os.fstat(file.descriptor) for file in dict.fromkeys(tensor.file for tensor in self.tensors.values())]
        files = [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
        return hashlib.sha256(repr((self.spec, files)).encode()).digest()


def image_traits(text: ModelSpec) -> ImageTraits:
    """Refuses a family whose images gemlet cannot read."""
    if (images := text.family.images) is None:
        raise GemletError(_TEXT_ONLY)
    if not images.encoders:
        raise GemletError(f"gemlet runs {text.family.title} on text only; {_IMAGE_MODELS}.")
    return images


def read_vision(checkpoint: Checkpoint, find_projector: Callable[[Path], Path | None]) -> VisionCheckpoint:
    """Only headers are read, but the projector of a GGUF model from the hub is downloaded if need be."""
    text, images = checkpoint.spec, image_traits(checkpoint.spec)
    if not checkpoint.is_gguf:
        return _open_safetensors(checkpoint)
    if text.width in images.text_only_widths:
        raise GemletError(_TEXT_ONLY)
    if has_encoder(checkpoint.raw_tensors):
        return open_projector(checkpoint.path, text)
    if (path := find_projector(checkpoint.path)) is None:
        raise CheckpointError(
            f"Images need the model's projector, a GGUF file with mmproj in its name, beside {checkpoint.path}."
        )
    return open_projector(path, text)


def open_projector(path: Path, text: ModelSpec) -> VisionCheckpoint:
    file = read_model_gguf(path)
    spec = _spec_from_gguf(file, text, str(path))
    return VisionCheckpoint(spec, _vision_weights(spec, file.tensors, str(path), is_gguf=True))


def marker_ids(checkpoint: Checkpoint) -> tuple[int, int]:
    """The tokens before and after an image's, by the config or else as in Google's vocabularies."""
    config = Fields({} if checkpoint.is_gguf else checkpoint.metadata, str(checkpoint.path / "config.json"))
    defaults = image_traits(checkpoint.spec).marker_ids
    start, end = (config.integer(key, default, low=0) for key, default in defaults.items())
    return start, end


def _open_safetensors(checkpoint: Checkpoint) -> VisionCheckpoint:
    config = Fields(checkpoint.metadata, str(checkpoint.path / "config.json"))
    if not config.has("vision_config"):
        raise GemletError(_TEXT_ONLY)
    if not has_vision_weights(checkpoint.raw_tensors):
        raise CheckpointError(f"{checkpoint.path} was saved without its image encoder, so it reads only text.")
    spec = spec_from_vision_config(config, checkpoint.spec)
    return VisionCheckpoint(spec, _vision_weights(spec, checkpoint.raw_tensors, str(checkpoint.path), is_gguf=False))


def spec_from_vision_config(config: Fields, text: ModelSpec) -> VisionSpec:
    """The defaults are transformers', on which hub configs rely."""
    vision = config.section("vision_config")
    patch = vision.integer("patch_size", 16, high=_MAX_PATCH)
    pool, eps = vision.integer("pooling_kernel_size", 3, high=_MAX_POOL), vision.number("rms_norm_eps", 1e-6)
    if config.get("model_type") == "gemma4_unified":
        width, positions = vision.integer("mm_embed_dim", 3840), vision.integer("mm_posemb_size", 1120)
        spec = VisionSpec("direct", width, text.width, patch * pool, 1, positions, eps)
        return replace(spec, channels_first=False, axes_interleaved=True)

    is_siglip = "siglip" in image_traits(text).encoders
    activation = vision.text("hidden_act" if is_siglip else "hidden_activation", "gelu_pytorch_tanh")
    if activation not in ("gelu_pytorch_tanh", "gelu_new"):
        vision.unsupported(f"an image encoder with the activation {quoted(activation)}")
    width, heads = vision.integer("hidden_size", 768), vision.integer("num_attention_heads", 12)
    layers = vision.integer("num_hidden_layers", 12 if is_siglip else 16, high=MAX_LAYERS)
    spec = VisionSpec("gemma4", width, text.width, patch, pool, 0, eps, layers, heads)
    spec = replace(spec, ffn=vision.integer("intermediate_size", 3072))
    if is_siglip:
        side, tokens = vision.integer("image_size", 224), config.integer("mm_tokens_per_image", 256)
        spec = replace(spec, pool=side // patch // math.isqrt(tokens), eps=vision.number("layer_norm_eps", 1e-6))
        return _as_siglip(spec, side, vision)
    spec = replace(
        spec,
        positions=vision.integer("position_embedding_size", 10_240),
        kv_heads=vision.integer("num_key_value_heads", 12),
        head_dim=vision.integer("head_dim", 64),
        rope_base=vision.section("rope_parameters").number("rope_theta", 100.0, low=1),
        clipped=vision.flag("use_clipped_linears"),
        standardised=vision.flag("standardize"),
        channels_first=False,
    )
    return _checked(spec, vision)


def _spec_from_gguf(file: GgufFile, text: ModelSpec, source: str) -> VisionSpec:
    keys = Fields(file.metadata, source, "clip.vision.")
    name = keys.get("projector_type", file.metadata.get("clip.projector_type"))
    if not isinstance(name, str):
        raise CheckpointError(f"{source} is not an image projector (mmproj).")
    if text.family.images is None or _PROJECTORS.get(name) not in text.family.images.encoders:
        raise CheckpointError(
            f"{source} is the projector of another model: its type is {quoted(name)}, and this model is "
            f"{text.family.title}."
        )
    kind = _PROJECTORS[name]

    def shape(tensor: str, axes: int) -> tuple[int, ...]:
        if tensor not in file.tensors or len(file.tensors[tensor].shape) != axes:
            raise CheckpointError(f"{source} lacks the image encoder's tensor {tensor}, or has it in a wrong shape.")
        return file.tensors[tensor].shape

    rows, columns = shape("mm.input_projection.weight", 2)
    text_width = columns if kind == "siglip" else rows  # SigLIP's is stored transposed
    if text_width != text.width:
        raise CheckpointError(
            f"{source} is the projector of another model: it makes embeddings of {text_width:,} values, and this "
            f"model takes {text.width:,}."
        )
    width, patch = keys.integer("embedding_length"), keys.integer("patch_size", high=_MAX_PATCH)
    pool = keys.integer("projector.scale_factor", 4 if kind == "siglip" else 3, high=_MAX_POOL)
    spec = VisionSpec(kind, width, text_width, patch, pool, 0, keys.number("attention.layer_norm_epsilon", 1e-6))
    if kind == "direct":
        return replace(spec, patch=patch * pool, pool=1, positions=shape("v.position_embd.weight", 3)[1])
    spec = replace(
        spec,
        layers=keys.integer("block_count", high=MAX_LAYERS),
        heads=keys.integer("attention.head_count"),
        ffn=keys.integer("feed_forward_length"),
    )
    if kind == "siglip":
        return _as_siglip(spec, keys.integer("image_size"), keys)
    # No key holds any of these.
    (head_dim,) = shape("v.blk.0.attn_q_norm.weight", 1)
    spec = replace(
        spec,
        positions=shape("v.position_embd.weight", 3)[1],
        kv_heads=shape("v.blk.0.attn_k.weight", 2)[0] // head_dim,
        head_dim=head_dim,
        clipped="v.blk.0.attn_q.input_min" in file.tensors,
        standardised="v.std_bias" in file.tensors or "v.std_scale" in file.tensors,
    )
    return _checked(spec, keys)


def _as_siglip(spec: VisionSpec, side: int, fields: Fields) -> VisionSpec:
    if not spec.pool or side % spec.token_side:
        fields.unsupported(f"images of {side} pixels that do not divide into whole patches and tokens")
    head_dim = spec.width // spec.heads
    spec = replace(spec, kind="siglip", positions=side // spec.patch, kv_heads=spec.heads, head_dim=head_dim)
    return _checked(spec, fields)


def _checked(spec: VisionSpec, fields: Fields) -> VisionSpec:
    if not spec.kv_heads or spec.heads % spec.kv_heads:
        fields.unsupported(f"an image encoder with {spec.heads} query heads over {spec.kv_heads} key heads")
    if not 0 < spec.head_dim <= MAX_HEAD_DIM or (spec.kind == "gemma4" and spec.head_dim % 4):
        fields.unsupported(f"an image encoder with heads of size {spec.head_dim}")
    return spec


def has_vision_weights(tensors: Mapping[str, StoredTensor]) -> bool:
    """Whether safetensors hold an image encoder. Many fine-tunes drop the tower and keep its settings."""
    return any(_plain(name).startswith(("vision_tower.", "embed_vision.")) for name in tensors)


def _vision_weights(
    spec: VisionSpec, tensors: Mapping[str, StoredTensor], source: str, *, is_gguf: bool
) -> dict[str, StoredTensor]:
    unused = {_plain(name): tensor for name, tensor in tensors.items()}
    # Early converters, which made Google's own Gemma 3 projectors, named the MLP's two matrices the wrong way round.
    down = unused.get("v.blk.0.ffn_down")
    swapped = spec.kind == "siglip" and down is not None and down.shape[-1] == spec.width != spec.ffn
    weights = {}
    for name, shape in spec.shapes().items():
        stored = _stored_name(spec.kind, name, is_gguf, swapped)
        if (tensor := unused.pop(stored, None)) is None:
            raise CheckpointError(f"{source} lacks the image encoder's tensor {stored}.")
        if tensor.shape != (wanted := _stored_shape(spec, name, shape)):
            raise CheckpointError(
                f"{source} has {stored} of shape {list(tensor.shape)}, but its settings call for {list(wanted)}."
            )
        if len(shape) == 1 and tensor.type not in FLOAT_TYPES:
            raise CheckpointError(f"{source} stores the vector {stored} as {tensor.type}, not as floats.")
        # GGUF's converter has already added the 1. SigLIP's own norms are stored whole in both formats.
        shift = 1.0 if name == "projection_norm" and not is_gguf else 0.0
        weights[name] = replace(tensor, shape=shape, shift=shift)
    for name, tensor in unused.items():
        if name.startswith(name_in_format(_LAYERS, is_gguf)) and not _is_unit_scale(name, tensor):
            raise CheckpointError(
                f"{source} has the tensor {quoted(name)}, which is no part of the image encoder that its settings "
                "describe."
            )
    return weights


def _plain(name: str) -> str:
    for spelling, plain in _SPELLINGS.items():
        name = name.replace(spelling, plain)
    return name.removeprefix("model.").removesuffix(".weight")


def _stored_name(kind: VisionKind, name: str, is_gguf: bool, swapped: bool) -> str:
    if not name.startswith("layers."):
        part, *suffix = name.split(".")
        return ".".join([name_in_format(_NAMES[kind][part], is_gguf), *suffix])
    _, index, part, *suffix = name.split(".")
    if swapped:
        part = {"up": "down", "down": "up"}.get(part, part)
    return ".".join(
        [name_in_format(_LAYERS, is_gguf) + index, name_in_format(_LAYER_NAMES[kind][part], is_gguf), *suffix]
    )


def _stored_shape(spec: VisionSpec, name: str, shape: Shape) -> Shape:
    """The patch matrix and the table of positions have more axes in the files than in `VisionSpec.shapes`."""
    if name == "patch" and spec.channels_first and spec.kind != "direct":
        return (spec.width, 3, spec.patch, spec.patch)
    if name == "positions" and spec.kind != "siglip":
        return (spec.positions, 2, spec.width) if spec.axes_interleaved else (2, spec.positions, spec.width)
    return shape


def _is_unit_scale(name: str, tensor: StoredTensor) -> bool:
    """llama.cpp multiplies a layer's output by such a scalar and transformers does not, so they agree only on 1."""
    return name.endswith((".layer_scalar", ".out_scale")) and tensor.shape == (1,) and tensor.floats().item() == 1


def projector_contents(vision: VisionCheckpoint) -> tuple[list[Entry], dict[str, Any]]:
    """The tensors and the metadata of a projector file for this encoder."""
    if vision.spec.rope_base != VisionSpec.rope_base:
        raise GemletError("GGUF has no key for its RoPE base.")
    entries: list[Entry] = []
    as_written = replace(vision.spec, channels_first=True, axes_interleaved=False)
    for name, tensor in vision.tensors.items():
        stored = _stored_name(vision.spec.kind, name, is_gguf=True, swapped=False)
        if not stored.endswith(_WITHOUT_SUFFIX):
            stored += ".weight"
        kind = "F32" if len(tensor.shape) == 1 or name in _FLOAT32 else tensor.type
        entries.append(
            (stored, kind, _stored_shape(as_written, name, tensor.shape), partial(_projector_bytes, vision, name))
        )
    return entries, _projector_keys(vision.spec)


def _projector_bytes(vision: VisionCheckpoint, name: str) -> list[bytes]:
    spec, tensor = vision.spec, vision.tensors[name]
    if len(tensor.shape) > 1 and name not in _FLOAT32:
        return [tensor.file.read(tensor.offset, tensor.nbytes)]
    values = tensor.floats()
    if name in ("patch", "pixel_norm", "pixel_norm.bias") and not spec.channels_first:
        values = values.reshape(-1, spec.patch**2, 3).swapaxes(1, 2)
    elif name == "positions" and spec.axes_interleaved:
        values = values.reshape(-1, 2, spec.width).swapaxes(0, 1)
    return [values.tobytes()]


def _projector_keys(spec: VisionSpec) -> dict[str, Any]:
    name = next(name for name, kind in _PROJECTORS.items() if kind == spec.kind)
    siglip = spec.kind == "siglip"
    # Readers multiply the patch of a model without a tower by its pooling, which they take to be 3.
    patch, pool = (spec.patch // 3, 3) if spec.kind == "direct" and spec.patch % 3 == 0 else (spec.patch, spec.pool)
    vision = {
        "projection_dim": spec.text_width,
        "image_size": spec.positions * spec.patch if siglip else 224,  # required, but unused by Gemma 4
        "patch_size": patch,
        "embedding_length": spec.width,
        "feed_forward_length": spec.ffn,
        "block_count": spec.layers,
        "attention.head_count": spec.heads,
        "attention.layer_norm_epsilon": spec.eps,
        "image_mean": np.full(3, 0.5 if siglip else 0, np.float32),
        "image_std": np.full(3, 0.5 if siglip else 1, np.float32),
        "projector.scale_factor": pool,
    }
    if spec.heads and spec.heads * spec.head_dim != spec.width:
        vision["attention.head_dim"] = spec.head_dim
    if spec.kv_heads != spec.heads:
        vision["attention.head_count_kv"] = spec.kv_heads
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        **({"clip.projector_type": name, "clip.use_gelu": True} if siglip else {"clip.vision.projector_type": name}),
        **{"clip.vision." + key: value for key, value in vision.items()},
    }

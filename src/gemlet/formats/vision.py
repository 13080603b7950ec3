"""A checkpoint's image encoder: among its safetensors, or in the projector (mmproj) file that goes with its GGUF."""

import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.fields import Fields
from gemlet.formats.files import quoted
from gemlet.formats.gguf.container import GgufFile, read_gguf
from gemlet.formats.spec_rules import MAX_HEAD_DIM, MAX_LAYERS
from gemlet.formats.tensors import StoredTensor
from gemlet.formats.vision_weights import has_vision_weights, vision_weights
from gemlet.model.family import ImageTraits, VisionKind
from gemlet.model.spec import ModelSpec
from gemlet.model.vision_spec import VisionSpec

_IMAGE_MODELS = "images need Gemma 4, or Gemma 3 of 4B or more"
_TEXT_ONLY = f"This model reads only text; {_IMAGE_MODELS}."

PROJECTORS: dict[str, VisionKind] = {"gemma3": "siglip", "gemma4v": "gemma4", "gemma4uv": "direct"}  # by GGUF's names
_MAX_PATCH = 256
_MAX_POOL = 64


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
    if (path := find_projector(checkpoint.path)) is None:
        raise CheckpointError(
            f"Images need the model's projector, a GGUF file with mmproj in its name, beside {checkpoint.path}."
        )
    return open_projector(path, text)


def open_projector(path: Path, text: ModelSpec) -> VisionCheckpoint:
    file = read_gguf(path)
    spec = _spec_from_gguf(file, text, str(path))
    return VisionCheckpoint(spec, vision_weights(spec, file.tensors, str(path), is_gguf=True))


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
    return VisionCheckpoint(spec, vision_weights(spec, checkpoint.raw_tensors, str(checkpoint.path), is_gguf=False))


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
    if text.family.images is None or PROJECTORS.get(name) not in text.family.images.encoders:
        raise CheckpointError(
            f"{source} is the projector of another model: its type is {quoted(name)}, and this model is "
            f"{text.family.title}."
        )
    kind = PROJECTORS[name]

    def shape(tensor: str, axes: int) -> tuple[int, ...]:
        if tensor not in file.tensors or len(file.tensors[tensor].shape) != axes:
            raise CheckpointError(f"{source} lacks the image encoder's tensor {tensor}, or has it in a wrong shape.")
        return file.tensors[tensor].shape

    if (text_width := shape("mm.input_projection.weight", 2)[kind == "siglip"]) != text.width:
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

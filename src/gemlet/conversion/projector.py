"""The image encoder of a model that is written as GGUF, which goes into a projector (mmproj) file of its own."""

import shutil
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.file_names import projector_name
from gemlet.formats.files import names_in
from gemlet.formats.gguf.container import write_gguf
from gemlet.formats.tensors import Entry, byte_count
from gemlet.formats.vision import PROJECTORS, VisionCheckpoint, open_projector
from gemlet.formats.vision_weights import has_vision_weights, stored_name, stored_shape
from gemlet.hub import projector_for, stored_at
from gemlet.hub.selection import projector_beside
from gemlet.media.encoder import open_vision
from gemlet.model.vision_spec import BOUNDS, VisionSpec
from gemlet.storage import atomic_writer

_FLOAT32 = ("patch", "positions", "projection")  # llama.cpp does more with these than multiply by them
_WITHOUT_SUFFIX = (".bias", ".std_bias", ".std_scale", *BOUNDS)


class Projector(NamedTuple):
    size: int
    write: Callable[[], None]


def projector_path(out: Path) -> Path:
    return out.with_name(projector_name(out.name))


def plan_projector(checkpoint: Checkpoint, out: Path, *, gguf: bool) -> Projector | None:
    """What `out` needs beside it to read images. Warns of any encoder that is left out."""
    if checkpoint.spec.family.images is None:
        return None
    try:
        if checkpoint.is_gguf:
            return _copied(checkpoint, out, gguf)
        if gguf and any("audio" in name for name in checkpoint.raw_tensors):
            warnings.warn(f"The audio encoder is left out of {out}.", stacklevel=2)
        if gguf and has_vision_weights(checkpoint.raw_tensors):
            return _converted(open_vision(checkpoint, progress=False), projector_path(out))
    except GemletError as error:
        warnings.warn(f"The image encoder is left out, so {out} reads only text. {error}", stacklevel=2)
    return None


def _copied(checkpoint: Checkpoint, out: Path, gguf: bool) -> Projector | None:
    refusal = GemletError("gemlet cannot turn a projector (mmproj) into safetensors.")
    if not gguf and (stored := stored_at(checkpoint.path)) and stored.choice.projector:
        raise refusal  # without downloading it first
    if (path := projector_for(checkpoint.path)) is None or not _belongs(path, checkpoint):
        return None
    if not gguf:
        raise refusal
    if out.parent.resolve() == path.parent.resolve():
        names = sorted({*names_in(path.parent), out.name})
        if projector_beside(out.name, names, str(path.parent)) == path.name:
            return None

    def copy() -> None:
        with path.open("rb") as source, atomic_writer(projector_path(out), private=False) as target:
            shutil.copyfileobj(source, target)

    return Projector(path.stat().st_size, copy)


def _belongs(projector: Path, checkpoint: Checkpoint) -> bool:
    """A folder may hold that of another model. gemlet does not read Gemma 3n's, but llama.cpp does."""
    images = checkpoint.spec.family.images
    if images and not images.encoders:
        return True
    try:
        return bool(open_projector(projector, checkpoint.spec))
    except CheckpointError:
        return False


def _converted(vision: VisionCheckpoint, path: Path) -> Projector:
    if vision.spec.rope_base != VisionSpec.rope_base:
        raise GemletError("GGUF has no key for its RoPE base.")
    entries: list[Entry] = []
    as_written = replace(vision.spec, channels_first=True, axes_interleaved=False)
    for name, tensor in vision.tensors.items():
        stored = stored_name(vision.spec.kind, name, is_gguf=True, swapped=False)
        stored += "" if stored.endswith(_WITHOUT_SUFFIX) else ".weight"
        kind = "F32" if len(tensor.shape) == 1 or name in _FLOAT32 else tensor.type
        entries.append((stored, kind, stored_shape(as_written, name, tensor.shape), partial(_data, vision, name)))
    size = sum(byte_count(kind, shape) for _, kind, shape, _ in entries)
    return Projector(size, partial(write_gguf, path, entries, _keys(vision.spec)))


def _data(vision: VisionCheckpoint, name: str) -> list[bytes]:
    spec, tensor = vision.spec, vision.tensors[name]
    if len(tensor.shape) > 1 and name not in _FLOAT32:
        return [tensor.file.read(tensor.offset, tensor.nbytes)]
    values = tensor.floats()
    if name in ("patch", "pixel_norm", "pixel_norm.bias") and not spec.channels_first:
        values = values.reshape(-1, spec.patch**2, 3).swapaxes(1, 2)
    elif name == "positions" and spec.axes_interleaved:
        values = values.reshape(-1, 2, spec.width).swapaxes(0, 1)
    return [values.tobytes()]


def _keys(spec: VisionSpec) -> dict[str, Any]:
    name = next(name for name, kind in PROJECTORS.items() if kind == spec.kind)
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

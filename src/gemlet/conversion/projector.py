"""The image encoder of a model that is written as GGUF, which goes into a projector (mmproj) file of its own."""

import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.file_names import projector_name
from gemlet.formats.files import names_in
from gemlet.formats.gguf.container import write_gguf
from gemlet.formats.gguf.ollama import has_encoder
from gemlet.formats.tensors import byte_count
from gemlet.formats.vision import has_vision_weights, open_projector, projector_contents
from gemlet.hub import projector_for, stored_at
from gemlet.hub.selection import projector_beside
from gemlet.media.encoder import open_vision
from gemlet.storage import atomic_writer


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
        inside = checkpoint.is_gguf and has_encoder(checkpoint.raw_tensors)  # as in Ollama's files
        if checkpoint.is_gguf and not inside:
            return _copied(checkpoint, out, gguf)
        if inside and not gguf:
            raise GemletError("gemlet cannot turn an encoder in a GGUF file into safetensors.")
        if gguf and any("audio" in name or name.startswith("a.") for name in checkpoint.raw_tensors):
            warnings.warn(f"The audio encoder is left out of {out}.", stacklevel=2)
        if gguf and (inside or has_vision_weights(checkpoint.raw_tensors)):
            entries, keys = projector_contents(open_vision(checkpoint, progress=False))
            size = sum(byte_count(kind, shape) for _, kind, shape, _ in entries)
            return Projector(size, partial(write_gguf, projector_path(out), entries, keys))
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

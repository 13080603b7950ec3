"""An image encoder bound to its weights and to a back end."""

import hashlib
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from gemlet.backends.base import Backend, Floats
from gemlet.engine.request import ImageSpan
from gemlet.errors import CheckpointError, NumericalError
from gemlet.formats import Checkpoint
from gemlet.formats.tensors import FLOAT_TYPES
from gemlet.formats.vision import VisionCheckpoint, read_vision
from gemlet.hub import projector_for, stored_at
from gemlet.model.vision import Pixels, Report, Tower

# Part of an image's key. It changes when an encoder's arithmetic does, so that no stored prompt holds the old bits.
_VERSION = 2


def open_vision(checkpoint: Checkpoint, *, progress: bool, download: bool = True) -> VisionCheckpoint:
    """With `download`, a GGUF model's projector is downloaded if it is not there yet."""

    def find_projector(path: Path) -> Path | None:
        if not download and (model := stored_at(path)) and not model.projector:
            raise CheckpointError(f"Images need the model's projector, which is not on disk: gemlet pull {model.name}")
        return projector_for(path, progress=progress)

    return read_vision(checkpoint, find_projector)


class Encoder:
    def __init__(self, checkpoint: VisionCheckpoint, backend: Backend) -> None:
        self.spec = checkpoint.spec
        self._tensors, self._identity, self._backend = checkpoint.tensors, checkpoint.identity(), backend

    def span(self, pixels: Pixels) -> ImageSpan:
        """Nothing is computed, and no weight is read, unless the span's `encode` is called."""
        spec, (height, width, _) = self.spec, pixels.shape
        if max(height, width) > spec.positions * spec.patch:
            raise CheckpointError(
                f"The model's image encoder takes sides of up to {spec.positions * spec.patch:,} pixels, not "
                f"{width:,} by {height:,}; use fewer image tokens."
            )
        key = hashlib.sha256(self._identity + f"v{_VERSION} {width} {height} ".encode() + pixels.tobytes()).digest()
        return ImageSpan(key, height * width // spec.token_side**2, partial(self._encode, pixels))

    @cached_property
    def _tower(self) -> Tower:
        return Tower(self.spec, self._backend.block_runner(self._tensors, self.spec.roundable()).run, self._read)

    def _encode(self, pixels: Pixels, report: Report) -> Floats:
        with np.errstate(all="ignore"):
            embeddings = self._tower.encode(pixels, report)
        if not np.isfinite(embeddings).all():
            raise NumericalError("The image encoder computed NaN or infinity; its weights may be damaged.")
        return embeddings

    def _read(self, weight: str, first: int = 0, count: int | None = None) -> Floats:
        tensor = self._tensors[weight]
        if count is not None:
            tensor = tensor.from_row(first, (count, tensor.shape[1]))
        if tensor.type in FLOAT_TYPES:
            return tensor.floats()

        from gemlet.backends.native.weights import dequantise

        return dequantise(tensor)

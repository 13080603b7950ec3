"""A training checkpoint: one safetensors file with the trained weights, Adam's moments and the run so far.

Format 1. For each trained tensor NAME: `value/NAME`, `mean/NAME` and `square/NAME`, all float32. The metadata has
`gemlet_training` (the version), `run` (JSON: `identity` and `history`) and `crc32`, of `run` and then the tensors in
the order of their names.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gemlet.errors import CheckpointError, GemletError
from gemlet.formats import Checkpoint
from gemlet.formats.hf.safetensors import read_safetensors_file, write_safetensors
from gemlet.tuning.settings import Job, Recipe, flag
from gemlet.tuning.training_set import TrainingSet

VERSION = "1"

_CHUNK_VALUES = 1 << 22
_SAMPLE_BYTES = 256


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # one for each step that is done
    validation: list[tuple[int, float]] = field(default_factory=list)  # after so many steps


def identity(job: Job, recipe: Recipe, dataset: TrainingSet) -> dict[str, Any]:
    """What must be the same for a run to go on. Files may have moved, even to another machine."""
    model = _model_digest(dataset.checkpoint)
    return {"model": model, "recipe": asdict(recipe), "teacher": job.teacher, "data": dataset.digest()}


def save_state(path: Path, run: Mapping[str, Any], history: History, tensors: Mapping[str, Tensor]) -> None:
    text = json.dumps({"identity": run, "history": asdict(history)})
    entries = [(name, "F32", tensor.shape, partial(_chunks, tensor)) for name, tensor in tensors.items()]
    write_safetensors(path, entries, {"gemlet_training": VERSION, "run": text, "crc32": _checksum(text, tensors)})


def read_history(path: Path, run: Mapping[str, Any]) -> History:
    """Needs no weights, so another run's checkpoint is refused before any work."""
    file = read_safetensors_file(path)
    if (version := file.metadata.get("gemlet_training")) != VERSION:
        cause = "is not a training checkpoint" if version is None else "was written by a later gemlet"
        raise CheckpointError(f"{path} {cause}.")
    try:
        saved = json.loads(file.metadata["run"])
        _check_same(saved["identity"], run, path)
        losses, validation = saved["history"]["losses"], saved["history"]["validation"]
        if not all(0 <= step <= len(losses) for step, _ in validation):
            raise _damaged(path)
        return History([*map(float, losses)], [(int(step), float(loss)) for step, loss in validation])
    except (KeyError, TypeError, ValueError, RecursionError, OverflowError):
        raise _damaged(path) from None


@torch.no_grad()
def restore_state(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fills `tensors` in place. Its checksum covers the history too."""
    file = read_safetensors_file(path)
    for name, tensor in tensors.items():
        if not (stored := file.tensors.get(name)) or (stored.type, stored.shape) != ("F32", tuple(tensor.shape)):
            raise _damaged(path)
        for number, part in enumerate(torch.split(tensor.view(-1), _CHUNK_VALUES)):
            data = stored.file.read(stored.offset + 4 * _CHUNK_VALUES * number, 4 * len(part))
            part.copy_(torch.tensor(np.frombuffer(data, "<f4")))
    if file.metadata.get("crc32") != _checksum(file.metadata.get("run", ""), tensors):
        raise _damaged(path)


def _damaged(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is damaged; start again with --overwrite.")


def _check_same(saved: Mapping[str, Any], now: Mapping[str, Any], path: Path) -> None:
    for name, value in (asdict(Recipe()) | saved["recipe"]).items():
        if value != now["recipe"][name]:
            then = "left out" if value is None or value is False else "given" if value is True else f"{value!r:.200}"
            raise GemletError(f"To resume from {path}, {flag(name)} must be {then}, as it was.")
    for name in ("model", "teacher", "data"):
        if saved[name] != now[name]:
            raise GemletError(f"The {name} is not the same as when {path} was saved, so the run cannot resume.")


def _model_digest(checkpoint: Checkpoint) -> str:
    """Hashes some bytes from the middle of every tensor, which any tuning or requantising changes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(checkpoint.tensors.items()):
        tensor = tensor.expert(0) if len(tensor.shape) == 3 else tensor
        count = min(tensor.nbytes, _SAMPLE_BYTES)
        digest.update(name.encode() + tensor.file.read(tensor.offset + (tensor.nbytes - count) // 2, count))
    return digest.hexdigest()


def _chunks(tensor: Tensor) -> Iterator[bytes]:
    return (part.cpu().numpy().tobytes() for part in torch.split(tensor.detach().view(-1), _CHUNK_VALUES))


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    value = zlib.crc32(text.encode(errors="replace"))
    for name in sorted(tensors):
        for chunk in _chunks(tensors[name]):
            value = zlib.crc32(chunk, value)
    return f"{value:08x}"

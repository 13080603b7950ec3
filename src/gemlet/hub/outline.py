"""A model's shape and size, learnt from its settings and headers alone, on disk or on the hub."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gemlet.errors import CheckpointError
from gemlet.formats.checkpoint import open_checkpoint
from gemlet.formats.file_names import gguf_models, safetensors_files
from gemlet.formats.files import MAX_JSON_BYTES, names_in, parse_json, read_json
from gemlet.formats.gguf.metadata import spec_from_gguf
from gemlet.formats.gguf.ollama import read_model_gguf
from gemlet.formats.hf.config import spec_from_config
from gemlet.formats.tensors import OpenFile, StoredTensor
from gemlet.formats.weights import gguf_weights
from gemlet.hub.selection import Choice
from gemlet.model.spec import ModelSpec

if TYPE_CHECKING:
    from gemlet.hub.remote import Repository

_BLOCK_BYTES = 1 << 21


@dataclass(frozen=True)
class Outline:
    spec: ModelSpec
    # By the names of `spec.shapes()`: its type, such as Q4_0. With only a config, that is the config's for all.
    types: dict[str, str]
    tensor_bytes: dict[str, int]
    is_gguf: bool = False


def local_outline(path: Path) -> Outline:
    if path.is_dir():
        names = names_in(path)
        if "config.json" in names and not safetensors_files(names) and not gguf_models(names):
            path = path / "config.json"
    if path.suffix == ".json" and not path.name.endswith(".index.json") and not path.is_dir():
        return _from_config(read_json(path), str(path))
    checkpoint = open_checkpoint(path)
    return _from_tensors(checkpoint.spec, checkpoint.tensors, is_gguf=checkpoint.is_gguf)


def remote_outline(repository: "Repository", choice: Choice) -> Outline:
    source = f"{repository.name}/{choice.gguf or 'config.json'}"
    if choice.gguf:
        file = read_model_gguf(Path(source), lambda path: _RemoteBytes(repository, path))
        spec = spec_from_gguf(file, source)
        return _from_tensors(spec, gguf_weights(spec, file.tensors, source), is_gguf=True)
    config = _RemoteBytes(repository, Path(source))
    return _from_config(parse_json(config.read(0, min(config.size, MAX_JSON_BYTES)), source), source)


def _from_tensors(spec: ModelSpec, tensors: dict[str, StoredTensor], *, is_gguf: bool) -> Outline:
    types = {name: tensor.type for name, tensor in tensors.items()}
    return Outline(spec, types, {name: tensor.nbytes for name, tensor in tensors.items()}, is_gguf)


def _from_config(config: dict[str, object], source: str) -> Outline:
    spec = spec_from_config(config, source)
    stated = config.get("dtype") or config.get("torch_dtype")
    kind, size = ("F32", 4) if stated == "float32" else ("F16" if stated == "float16" else "BF16", 2)
    shapes = spec.shapes()
    return Outline(spec, dict.fromkeys(shapes, kind), {name: math.prod(shape) * size for name, shape in shapes.items()})


class _RemoteBytes(OpenFile):
    """A file on the hub, at `owner/name/file`, fetched in blocks as they are read. It has no descriptor."""

    def __init__(self, repository: "Repository", path: Path) -> None:
        self._repository, self._file = repository, repository.describe("/".join(path.parts[2:]))
        self.path, self.size = path, self._file.version.size or sys.maxsize
        self._blocks: dict[int, bytes] = {}
        self._block(0)  # which shows the size of a small file, if a mirror has not given it

    def read(self, offset: int, count: int) -> bytes:
        starts = range(offset - offset % _BLOCK_BYTES, min(offset + count, self.size), _BLOCK_BYTES)
        data = b"".join(self._block(start)[max(offset - start, 0) : offset + count - start] for start in starts)
        if len(data) != count:
            raise CheckpointError(f"{self.path} is truncated: it ends before byte {offset + count:,}.")
        return data

    def _block(self, start: int) -> bytes:
        if start not in self._blocks:
            end = min(start + _BLOCK_BYTES, self.size)
            block = self._blocks[start] = b"".join(self._repository.read(self._file, start, end))
            if start + len(block) < end:
                self.size = start + len(block)
        return self._blocks[start]

"""From a path to a checked `Checkpoint`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gemlet.errors import CheckpointError, join_some
from gemlet.formats import file_names
from gemlet.formats.fields import Fields
from gemlet.formats.files import names_in, read_json
from gemlet.formats.gguf.metadata import SAMPLING_KEYS, SUPPRESS_KEY, spec_from_gguf
from gemlet.formats.gguf.ollama import read_model_gguf
from gemlet.formats.hf.config import spec_from_config, text_config
from gemlet.formats.hf.safetensors import read_safetensors
from gemlet.formats.tensors import StoredTensor
from gemlet.formats.weights import gguf_weights, safetensors_weights
from gemlet.model.spec import ModelSpec

# By their names in generation_config.json: the least and the most.
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 1 << 24),
    "top_p": (1e-6, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-2, 100),
}


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the GGUF file (its first part, if it is split), or the folder of safetensors
    spec: ModelSpec = field(repr=False)
    tensors: dict[str, StoredTensor] = field(repr=False)  # exactly the names and shapes of `spec.shapes()`
    raw_tensors: dict[str, StoredTensor] = field(repr=False)  # all that are floats or quantised, by name in the format
    metadata: Mapping[str, Any] = field(repr=False)  # GGUF's, or config.json
    is_gguf: bool
    sampling: dict[str, float]  # those of temperature, top_k (an int), top_p, min_p and repetition_penalty it gives
    eos_ids: tuple[int, ...]
    suppressed_ids: tuple[int, ...] = ()  # never to be generated; distinct, in the vocabulary and not all of it


def open_checkpoint(path: Path) -> Checkpoint:
    """Open a GGUF file or any part of one, a folder of safetensors, or a folder that holds one GGUF model.

    Only headers are read. Every tensor is known to lie inside its file.
    """
    path = model_path(Path(path))
    return _open_safetensors(path) if path.is_dir() else _open_gguf(path)


def model_path(path: Path) -> Path:
    """The GGUF file, or the folder of safetensors, that `path` stands for."""
    try:
        if path.is_file() and (
            path.suffix == ".safetensors" or path.name in ("config.json", file_names.SAFETENSORS_INDEX)
        ):
            path = path.parent
        elif not path.is_dir():
            return path
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from None

    names = names_in(path)
    has_safetensors = bool(file_names.safetensors_files(names)) or file_names.SAFETENSORS_INDEX in names
    if has_safetensors and "config.json" in names:
        return path
    models = file_names.gguf_models(names)
    if len(models) == 1:
        return path / models[0]
    if models:
        raise CheckpointError(f"{path} holds several models, so name one of them: {join_some(models)}.")
    if has_safetensors:
        raise CheckpointError(f"{path} has safetensors but no config.json to describe them.")
    if "adapter_config.json" in names:
        raise CheckpointError(f"{path} holds a LoRA adapter, not a model; give it with --adapter.")
    if any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        raise CheckpointError(f"{path} has only pickled PyTorch weights; save them as safetensors or convert to GGUF.")
    raise CheckpointError(f"{path} holds no model: no GGUF file of one, and no safetensors.")


def _open_gguf(path: Path) -> Checkpoint:
    file = read_model_gguf(path)
    if "split.count" in file.metadata:
        path = path.with_name(file_names.split_parts(path.name)[0])
    spec = spec_from_gguf(file, str(path))
    keys = Fields(file.metadata, str(path))
    stops = ["eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id"]
    return Checkpoint(
        path=path,
        spec=spec,
        tensors=gguf_weights(spec, file.tensors, str(path)),
        raw_tensors=file.tensors,
        metadata=file.metadata,
        is_gguf=True,
        sampling=_sampling(keys, is_gguf=True),
        eos_ids=_token_ids([(keys, "tokenizer.ggml." + key) for key in stops], spec),
        suppressed_ids=_suppressed_ids(keys, SUPPRESS_KEY, spec),
    )


def _open_safetensors(folder: Path) -> Checkpoint:
    source, generation_file = folder / "config.json", folder / "generation_config.json"
    config = read_json(source)
    spec = spec_from_config(config, str(source))
    files = read_safetensors(folder)
    spec, tensors = safetensors_weights(spec, files, str(folder))
    generation = Fields(read_json(generation_file) if generation_file.exists() else {}, str(generation_file))
    outer = Fields(config, str(source))
    return Checkpoint(
        path=folder,
        spec=spec,
        tensors=tensors,
        raw_tensors=files.tensors,
        metadata=config,
        is_gguf=False,
        sampling=_sampling(generation, is_gguf=False),
        eos_ids=_token_ids([(fields, "eos_token_id") for fields in (outer, text_config(outer), generation)], spec),
        suppressed_ids=_suppressed_ids(generation, "suppress_tokens", spec),
    )


def _sampling(fields: Fields, *, is_gguf: bool) -> dict[str, float]:
    """These are only advice, so a number out of range (top_k of -1 means "off" to some tools) is left out."""
    sampling = {}
    for name, (least, most) in _SAMPLING_RANGES.items():
        key = SAMPLING_KEYS[name] if is_gguf else name
        if (value := fields.get(key)) is None:
            continue
        if type(value) not in (int, float):
            fields.invalid(key, "a number")
        if least <= value <= most:
            sampling[name] = int(value) if name == "top_k" else fields.number(key, low=least, high=most)
    return sampling


def _suppressed_ids(fields: Fields, key: str, spec: ModelSpec) -> tuple[int, ...]:
    ids = _token_ids([(fields, key)], spec)
    if len(ids) == spec.vocab_size:
        fields.invalid(key, "a list that leaves some token to generate")
    return ids


def _token_ids(places: Iterable[tuple[Fields, str]], spec: ModelSpec) -> tuple[int, ...]:
    """Each key holds an id or a list of them. Ids outside the vocabulary, such as -1 for "none", are left out."""
    ids = []
    for fields, key in places:
        value = fields.get(key, [])
        for item in value if isinstance(value, list) else [value]:
            if type(item) not in (int, float) or item % 1:
                fields.invalid(key, "a token id or a list of them")
            ids.append(int(item))
    return tuple(dict.fromkeys(item for item in ids if 0 <= item < spec.vocab_size))

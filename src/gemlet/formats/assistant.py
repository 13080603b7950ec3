"""Gemma 4's assistant checkpoints, from safetensors or llama.cpp's `mtp` GGUF files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from gemlet.errors import CheckpointError
from gemlet.formats.checkpoint import model_path
from gemlet.formats.fields import Fields
from gemlet.formats.files import read_json
from gemlet.formats.gguf.container import GgufFile, read_gguf
from gemlet.formats.gguf.metadata import spec_from_gguf
from gemlet.formats.hf.config import spec_from_config
from gemlet.formats.hf.safetensors import Safetensors, read_safetensors
from gemlet.formats.tensors import StoredTensor
from gemlet.formats.weights import gguf_weights, name_in_format, safetensors_weights
from gemlet.model.assistant import AssistantSpec
from gemlet.model.family import GEMMA4
from gemlet.model.spec import ModelSpec

_ARCHITECTURE = "gemma4-assistant"
_TEXT_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}

# Our name -> (transformers' name, GGUF's name). The converter drops the clusters, so its files score every token.
_NAMES = {
    "from_target": ("pre_projection.weight", "nextn.pre_projection.weight"),
    "to_target": ("post_projection.weight", "nextn.post_projection.weight"),
    "centroids": ("masked_embedding.centroids.weight", ""),
}
_ORDERING = "masked_embedding.token_ordering"
_INTEGERS = {"I64": "<i8", "I32": "<i4"}


@dataclass(frozen=True)
class AssistantCheckpoint:
    spec: AssistantSpec
    tensors: dict[str, StoredTensor]  # exactly the names and shapes of `spec.shapes()`
    members: NDArray[np.int64] | None  # [clusters, tokens in each]


def is_assistant(path: Path) -> bool:
    path = model_path(Path(path))
    if path.is_dir():
        return str(read_json(path / "config.json").get("model_type")) in _TEXT_TYPES
    return str(read_gguf(path).metadata.get("general.architecture")) == _ARCHITECTURE


def open_assistant_checkpoint(path: Path, target: ModelSpec) -> AssistantCheckpoint:
    """Open an assistant, and bind each of its layers to the last layer of the same kind in `target`."""
    if not is_assistant(path):
        raise CheckpointError(f"{path} is not a Gemma 4 assistant.")
    path = model_path(Path(path))
    return _open_safetensors(path, target) if path.is_dir() else _open_gguf(path, target)


def _open_safetensors(folder: Path, target: ModelSpec) -> AssistantCheckpoint:
    source = str(folder / "config.json")
    config = Fields(read_json(folder / "config.json"), source)
    # Read as an ordinary decoder whose layers own their keys; `_bind_to_target` then points them at the target's.
    text = {**config.section("text_config").values, "num_kv_shared_layers": 0}
    plain = {"model_type": _TEXT_TYPES[config.text("model_type")], "tie_word_embeddings": True, "text_config": text}
    plain |= {key: config.values[key] for key in ("tie_word_embeddings", "quantization_config") if config.has(key)}
    width = config.integer("backbone_hidden_size")
    decoder = _bind_to_target(spec_from_config(plain, source), width, target, folder)
    files = read_safetensors(folder)
    decoder, tensors = safetensors_weights(decoder, files, str(folder))

    spec, members = AssistantSpec(replace(decoder, tied_head=False), width), None
    if config.flag("use_ordered_embeddings"):
        clusters = config.integer("num_centroids", 2048)
        if decoder.vocab_size % clusters:
            config.invalid("num_centroids", "a divisor of the vocabulary's size")
        chosen = config.integer("centroid_intermediate_top_k", 32, high=clusters)
        spec = replace(spec, clusters=clusters, chosen_clusters=chosen)
        members = _ordering(files, decoder.vocab_size, folder).reshape(clusters, -1)
    return AssistantCheckpoint(spec, _all_tensors(spec, tensors, files.tensors, folder), members)


def _open_gguf(path: Path, target: ModelSpec) -> AssistantCheckpoint:
    file = read_gguf(path)
    width = Fields(file.metadata, str(path), _ARCHITECTURE + ".").integer("embedding_length_out")
    metadata = {key.replace(_ARCHITECTURE, "gemma4", 1): value for key, value in file.metadata.items()}
    metadata |= {"general.architecture": "gemma4", "gemma4.attention.shared_kv_layers": 0}
    decoder = _bind_to_target(spec_from_gguf(GgufFile(metadata, file.tensors), str(path)), width, target, path)
    tensors = gguf_weights(decoder, file.tensors, str(path))
    spec = AssistantSpec(replace(decoder, tied_head=False), width)
    return AssistantCheckpoint(spec, _all_tensors(spec, tensors, file.tensors, path), None)


def _bind_to_target(own: ModelSpec, target_width: int, target: ModelSpec, path: Path) -> ModelSpec:
    def refuse(reason: str) -> NoReturn:
        raise CheckpointError(f"{path} is the assistant of another model: {reason}.")

    if own.per_layer_width or own.experts:
        raise CheckpointError(f"{path} describes experts or per-layer embeddings, which no assistant has.")
    if target.family != GEMMA4:
        refuse("it drafts only for Gemma 4")
    if target_width != target.width:
        refuse(f"it needs a width of {target_width:,}, not {target.width:,}")
    if own.vocab_size != target.vocab_size:
        refuse(f"it needs a vocabulary of {own.vocab_size:,} tokens, not {target.vocab_size:,}")
    last = {layer.window is None: index - len(target.layers) for index, layer in enumerate(target.layers)}
    layers = []
    for layer in own.layers:
        kind = "local" if layer.window else "global"
        if (source := last.get(layer.window is None)) is None:
            refuse(f"it needs {kind} layers")
        theirs = target.layers[source]
        if (layer.kv_heads, layer.head_dim) != (theirs.kv_heads, theirs.head_dim):
            needed, found = (f"{one.kv_heads} x {one.head_dim}" for one in (layer, theirs))
            refuse(f"it needs {kind} keys of {needed}, not {found}")
        layers.append(replace(layer, kv_source=source))
    return replace(own, layers=tuple(layers))


def _all_tensors(
    spec: AssistantSpec, decoder: Mapping[str, StoredTensor], stored: Mapping[str, StoredTensor], path: Path
) -> dict[str, StoredTensor]:
    """The decoder's tensors and the assistant's own."""
    tensors = dict(decoder)
    tensors.setdefault("head", tensors.pop("embedding"))
    for name, shape in spec.shapes().items():
        if name in _NAMES:
            stored_name = name_in_format(_NAMES[name], is_gguf=not path.is_dir())
            if stored_name not in stored or stored[stored_name].shape != shape:
                raise CheckpointError(f"{path} lacks a tensor {stored_name} of shape {list(shape)}.")
            tensors[name] = stored[stored_name]
    return tensors


def _ordering(files: Safetensors, count: int, folder: Path) -> NDArray[np.int64]:
    if kind := _INTEGERS.get(files.other_types.get(_ORDERING, "")):
        file, begin, end = files.other_places[_ORDERING]
        if end - begin == count * np.dtype(kind).itemsize:
            tokens = np.frombuffer(file.read(begin, end - begin), kind).astype(np.int64)
            if np.array_equal(np.sort(tokens), np.arange(count)):
                return tokens
    raise CheckpointError(f"{folder} lacks a tensor {_ORDERING} of integers that lists each token once.")

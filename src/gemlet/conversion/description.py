"""Everything about a model that is to be written, apart from its decoder's weights."""

import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import numpy as np

from gemlet.errors import CheckpointError
from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.file_names import OTHER_SETTINGS, TOKENIZER_FILES
from gemlet.formats.files import names_in, read_small
from gemlet.formats.gguf.container import GgufFile
from gemlet.formats.gguf.metadata import SUPPRESS_KEY, general_keys, model_keys, spec_from_gguf
from gemlet.formats.hf.config import config_from_spec, spec_from_config
from gemlet.formats.hf.safetensors import copied_entries
from gemlet.formats.tensors import Entry, StoredTensor, in_memory
from gemlet.formats.weights import HEADS, PlannedTensor
from gemlet.model.adapter import Adapter
from gemlet.model.spec import ModelSpec
from gemlet.tokenizer.gguf import tokenizer_keys
from gemlet.tokenizer.hf import tokenizer_files
from gemlet.tokenizer.loader import read_vocabulary
from gemlet.tokenizer.vocabulary import Vocabulary

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_OTHER_STARTS = ("LICENSE", "NOTICE", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Description:
    metadata: dict[str, Any]  # for the file of tensors
    tensors: list[Entry]  # besides the decoder's
    files: dict[str, bytes]  # beside safetensors


def describe_gguf(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    tensors: Sequence[PlannedTensor],
    name: str,
    file_type: str | None,
) -> Description:
    spec = checkpoint.spec
    if not spec.tied_head and not spec.family.gguf.allows_untied_head:
        raise CheckpointError(
            f"{checkpoint.path} has a head of its own, which llama.cpp refuses in {spec.family.title}."
        )
    keys, divisors = model_keys(spec)
    keys = (
        general_keys(spec, name, file_type, checkpoint.sampling, checkpoint.metadata if checkpoint.is_gguf else {})
        | keys
    )
    # Reading the settings back needs every tensor's shape, but the values of `rope_freqs` only.
    values = in_memory(b"" if divisors is None else divisors.tobytes())
    extra: list[Entry] = []
    if divisors is not None:
        extra.append(("rope_freqs.weight", "F32", divisors.shape, lambda: [divisors.tobytes()]))
    shapes = {tensor.name: tensor.shape for tensor in tensors} | {entry[0]: tuple(entry[2]) for entry in extra}
    file = GgufFile(keys, {name: StoredTensor(values, 0, "F32", shape) for name, shape in shapes.items()})
    _check_read_back(checkpoint, spec_from_gguf(file, str(checkpoint.path)), "GGUF")
    if spec.window and spec.window < spec.context and spec.family.architecture.local_layers != "periodic":
        warnings.warn(
            f"gemlet keeps this model's window of {spec.window:,} tokens, but llama.cpp ignores it in "
            f"{spec.family.title}, and will answer longer prompts differently.",
            stacklevel=2,
        )
    keys |= tokenizer_keys(checkpoint, read_vocabulary(checkpoint, adapter))
    if checkpoint.suppressed_ids:
        keys[SUPPRESS_KEY] = np.array(checkpoint.suppressed_ids, np.int32)  # llama.cpp refuses any other type
    return Description(keys, extra, {})


def describe_folder(checkpoint: Checkpoint, adapter: Adapter | None, float_type: str) -> Description:
    """A folder keeps its own settings, and its other tensors, such as those of an image encoder."""
    retokenized = checkpoint.is_gguf or bool(adapter and adapter.terms)
    vocabulary = read_vocabulary(checkpoint, adapter) if retokenized else None
    if checkpoint.is_gguf:
        tensors, tokens = [], _special_ids(checkpoint, vocabulary)
        config = config_from_spec(checkpoint.spec) | tokens
        _check_read_back(checkpoint, spec_from_config(config, str(checkpoint.path)), "config.json")
        generation = tokens | checkpoint.sampling
        if checkpoint.sampling:
            generation["do_sample"] = True
        if checkpoint.suppressed_ids:
            generation["suppress_tokens"] = checkpoint.suppressed_ids
        files = {"generation_config.json": _json(generation)}
    else:
        tensors, config = list(_other_tensors(checkpoint)), json.loads(json.dumps(checkpoint.metadata))
        wanted = OTHER_SETTINGS if retokenized else (*OTHER_SETTINGS, *TOKENIZER_FILES, "vocab.json", "merges.txt")
        paths = [checkpoint.path / name for name in names_in(checkpoint.path)]
        paths = [path for path in paths if path.name in wanted or path.name.startswith(_OTHER_STARTS)]
        files = {path.name: read_small(path) for path in paths if path.is_file() and path.stat().st_size}
        if adapter and adapter.template:
            files.pop("chat_template.json", None)
            files["chat_template.jinja"] = adapter.template.encode()
    for section in filter(None, (config, config.get("text_config"))):
        section |= {"dtype": _DTYPES[float_type], "tie_word_embeddings": checkpoint.spec.tied_head}
        if "torch_dtype" in section:  # its name in earlier releases of transformers
            section["torch_dtype"] = section["dtype"]
    files |= {"config.json": _json(config)} | (tokenizer_files(vocabulary) if vocabulary else {})
    return Description({"format": "pt"}, tensors, files)


def _special_ids(checkpoint: Checkpoint, vocabulary: Vocabulary | None) -> dict[str, Any]:
    """transformers stops only at the ids that it is given, where GGUF's readers also go by names."""
    if vocabulary is None:
        return {"eos_token_id": list(checkpoint.eos_ids) or None}
    stops = [token for token in vocabulary.stop_ids(checkpoint.eos_ids) if token < checkpoint.spec.vocab_size]
    pad = vocabulary.controls.get("<pad>")
    return {"bos_token_id": vocabulary.bos_id, "eos_token_id": stops or None, "pad_token_id": pad}


def _other_tensors(checkpoint: Checkpoint) -> Iterator[Entry]:
    """The tensors that are not the decoder's. A copy of a tied head is left out, since it could go stale."""
    starts = {(tensor.file, tensor.offset) for tensor in checkpoint.tensors.values()}
    for file in dict.fromkeys(tensor.file for tensor in checkpoint.raw_tensors.values()):
        yield from copied_entries(file, lambda name, place: name not in HEADS and place not in starts)


def _check_read_back(checkpoint: Checkpoint, found: ModelSpec, where: str) -> None:
    """Refuse a model whose settings do not survive being written: it would load, and give wrong answers."""
    spec = checkpoint.spec
    # GGUF holds neither of these, and text depends on neither: a Mistral without a window is read back as a Llama.
    found = replace(found, family=spec.family, image_attention=spec.image_attention)
    for ours, theirs in [*zip(spec.layers, found.layers, strict=True), (spec, found)]:
        for field in fields(cast(Any, ours)):
            a, b = getattr(ours, field.name), getattr(theirs, field.name)
            inexact = isinstance(a, float) or (field.name == "rope" and len(a) == len(b))
            if field.name != "layers" and not (np.allclose(a, b, rtol=2e-5, atol=0) if inexact else a == b):
                setting = field.name.replace("_", " ")
                raise CheckpointError(f"{checkpoint.path} has a setting that {where} cannot hold: its {setting}.")


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()

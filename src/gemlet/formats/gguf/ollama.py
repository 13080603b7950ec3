"""Reads the Gemma files that Ollama's own converter wrote as if llama.cpp's had. The files are never changed.

The differences are those of Ollama's `convert/` and `llama/compat/`, and of the models in the engine that it had
before. Those of its sentencepiece vocabularies, which older llama.cpp files share, are in `tokenizer/gguf.py`.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from gemlet.formats.fields import Fields
from gemlet.formats.files import open_file
from gemlet.formats.gguf import ollama_templates
from gemlet.formats.gguf.container import GgufFile, StringArray, read_gguf
from gemlet.formats.tensors import OpenFile
from gemlet.model.vision import BOUNDS

_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_TEMPLATE, _TOKENIZER = "tokenizer.chat_template", "tokenizer.ggml.model"
_ONLY_IN_OLLAMA = ("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token")
_GEMMA3_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_STRETCHED_DEPTHS = (34, 48, 62)  # of Gemma 3 4B, 12B and 27B, whose first files gave too short a context

# A pattern in Ollama's name for a tensor -> what llama.cpp has there.
_SIGLIP_TENSORS = {
    r"^v\.(patch|position)_embedding": r"v.\1_embd",
    r"^v\.post_layernorm": "v.post_ln",
    r"^(v\.blk\.\d+)\.layer_norm": r"\1.ln",
    r"^(v\.blk\.\d+)\.attn_output": r"\1.attn_out",
    r"^(v\.blk\.\d+)\.mlp\.fc1": r"\1.ffn_up",
    r"^(v\.blk\.\d+)\.mlp\.fc2": r"\1.ffn_down",
    r"^mm\.mm_": "mm.",
}
_EMBEDDER_TENSORS = {r"^dense\.0": "dense_2", r"^dense\.1": "dense_3", r"^norm\.": "output_norm."}
_CLAMPED = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")  # in the order of v.clamp_data


def read_model_gguf(path: Path, opener: Callable[[Path], OpenFile] = open_file) -> GgufFile:
    """Any other converter's file comes back as it is."""
    file = read_gguf(path, opener)
    architecture = file.metadata.get("general.architecture")
    if not isinstance(architecture, str) or not file.tensors:
        return file
    keys = Fields(file.metadata, str(path), architecture + ".")
    if architecture == "gemma3" and _is_ollamas_gemma3(file):
        _mend_gemma3(file, keys)
    elif architecture == "gemma3n" and keys.has("head_dim"):
        _mend_gemma3n(file)
    elif architecture == "gemma4" and (has_encoder(file.tensors) or _scores_are_ids(file)):
        _mend_gemma4(file, keys)
    else:
        return file
    if _scores_are_ids(file):
        file.metadata[_TOKENIZER] = "gemma4"  # which means: Gemma's vocabulary, split by its merges
    for key in _ONLY_IN_OLLAMA:  # or a converted copy would be taken for Ollama's too
        file.metadata.pop(key, None)
    return file


def has_encoder(tensors: Mapping[str, object]) -> bool:
    """Whether a model's own GGUF file holds its image encoder, which llama.cpp keeps in a projector file."""
    return any(name.startswith("v.") for name in tensors)


def _is_ollamas_gemma3(file: GgufFile) -> bool:
    marked = any(key in file.metadata for key in (*_ONLY_IN_OLLAMA, *_GEMMA3_KEYS, "gemma3.mm.tokens_per_image"))
    return marked or _EPSILON not in file.metadata or has_encoder(file.tensors) or "dense.0.weight" in file.tensors


def _scores_are_ids(file: GgufFile) -> bool:
    """A vocabulary from a tokenizer.json gets these, and may still be labelled as sentencepiece's."""
    scores = file.metadata.get("tokenizer.ggml.scores")
    labelled = str(file.metadata.get(_TOKENIZER)) == "llama"
    return labelled and isinstance(scores, np.ndarray) and scores[:3].tolist() == [0, 1, 2]


def _mend_gemma3(file: GgufFile, keys: Fields) -> None:
    metadata = file.metadata
    _copy_keys(file, _GEMMA3_KEYS)
    metadata.setdefault(_EPSILON, 1e-6)
    context = keys.integer("context_length")
    if 0 < keys.integer("attention.sliding_window", 0, low=0) < context:  # Google's own, and not another maker's
        metadata.pop("gemma3.final_logit_softcapping", None)  # the 1B's file gives 30, but no Gemma 3 has a cap
        if context >= 131_072 or keys.integer("block_count") in _STRETCHED_DEPTHS:
            metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if "dense.0.weight" in file.tensors:
        _copy_prefix(file, "gemma3.", "gemma-embedding.")
        metadata["general.architecture"] = "gemma-embedding"
        metadata.pop("gemma-embedding.attention.sliding_window_pattern", None)
        metadata.setdefault("gemma-embedding.pooling_type", 1)
        _rename_tensors(file, _EMBEDDER_TENSORS)
        return
    tokens = metadata.get("tokenizer.ggml.tokens")
    calls_functions = isinstance(tokens, StringArray) and "<start_function_call>" in tokens[:128]
    metadata.setdefault(_TEMPLATE, ollama_templates.FUNCTION_GEMMA if calls_functions else ollama_templates.GEMMA3)
    if has_encoder(file.tensors):
        _copy_prefix(file, "gemma3.vision.", "clip.vision.")
        patches = keys.integer("vision.image_size") // keys.integer("vision.patch_size")
        pool = patches // math.isqrt(keys.integer("mm.tokens_per_image", 256))
        metadata.update({"clip.vision.projector_type": "gemma3", "clip.vision.projector.scale_factor": pool})
        _rename_tensors(file, _SIGLIP_TENSORS)


def _mend_gemma3n(file: GgufFile) -> None:
    _copy_keys(file, {"gemma3n.head_dim": "gemma3n.attention.key_length"})
    _copy_keys(file, {"gemma3n.rope.freq_base_local": "gemma3n.rope.freq_base_swa"})
    file.metadata.setdefault(_TEMPLATE, ollama_templates.GEMMA3)


def _mend_gemma4(file: GgufFile, keys: Fields) -> None:
    is_small = keys.integer("embedding_length_per_layer_input", 0, low=0) > 0  # E2B and E4B
    file.metadata.setdefault(_TEMPLATE, ollama_templates.GEMMA4 if is_small else ollama_templates.GEMMA4_LARGE)
    _rename_tensors(file, {r"ffn_gate_inp\.per_expert_scale$": "ffn_down_exps.scale"})
    if has_encoder(file.tensors):
        _copy_prefix(file, "gemma4.vision.", "clip.vision.")
        file.metadata["clip.vision.projector_type"] = "gemma4v"
    # Early files pack the bounds of all clipped linears into one vector, which ends with four for the projection.
    if (packed := file.tensors.get("v.clamp_data")) and packed.type == "F32":
        layers = min(keys.integer("vision.block_count"), packed.nbytes // (4 * len(_CLAMPED) * len(BOUNDS)), 1024)
        names = [
            f"v.blk.{layer}.{linear}.{bound}" for layer in range(layers) for linear in _CLAMPED for bound in BOUNDS
        ]
        for index, name in enumerate(names):
            file.tensors[name] = replace(packed, offset=packed.offset + 4 * index, shape=(1,))


def _copy_keys(file: GgufFile, names: Mapping[str, str]) -> None:
    for theirs, ours in names.items():
        if theirs in file.metadata:
            file.metadata.setdefault(ours, file.metadata[theirs])


def _copy_prefix(file: GgufFile, theirs: str, ours: str) -> None:
    _copy_keys(file, {key: ours + key.removeprefix(theirs) for key in file.metadata if key.startswith(theirs)})


def _rename_tensors(file: GgufFile, patterns: Mapping[str, str]) -> None:
    for pattern, replacement in patterns.items():
        for name in list(filter(re.compile(pattern).search, file.tensors)):
            file.tensors[re.sub(pattern, replacement, name)] = file.tensors.pop(name)

"""GGUF metadata from a spec: the inverse of `../gguf_spec.py`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gemlet.formats import families
from gemlet.formats.checkpoint import SAMPLING, Checkpoint
from gemlet.formats.gguf.metadata import ARCHITECTURES, SCALED_BY_WIDTH
from gemlet.formats.rope import Frequencies, rope_parts
from gemlet.model.spec import LayerSpec, ModelSpec

Keys = dict[str, Any]

_FILE_TYPES = {"f32": 0, "q4_0": 2, "q8_0": 7, "q4_k_m": 15, "bf16": 32}
_STILL = 1e30  # the divisor of a pair that does not rotate
# These describe the source's file, not its model.
_NOT_CARRIED = ("general.alignment", "general.uuid", "general.quantized_by", "general.sampling.")


def general_keys(checkpoint: Checkpoint, name: str, file_type: str | None) -> Keys:
    """A GGUF source keeps its name, licence and so on, and without `file_type` that too."""
    own = checkpoint.metadata if checkpoint.is_gguf else {}
    carried = {key: own[key] for key in own if key.startswith("general.") and not key.startswith(_NOT_CARRIED)}
    sampling = {
        "general.sampling." + SAMPLING[key][0]: np.int32(value) if key == "top_k" else float(value)
        for key, value in checkpoint.sampling.items()
    }
    return {
        "general.architecture": _architecture(checkpoint.spec),
        "general.type": "model",
        "general.name": name.encode(errors="replace").decode(),
        **carried,
        **sampling,
        **({"general.file_type": _FILE_TYPES[file_type]} if file_type else {}),
        "general.quantization_version": 2,
    }


def with_gguf_queries(spec: ModelSpec) -> tuple[ModelSpec, dict[str, float]]:
    """No key holds the query scalar: the spec with the one that readers assume, and the factors that make up for it."""
    if spec.family not in ("gemma2", "gemma3"):
        return spec, {}
    first, count = spec.layers[0], len(spec.layers)
    scale = (spec.width / first.heads if (spec.family, count) in SCALED_BY_WIDTH else first.head_dim) ** -0.5
    if math.isclose(scale, spec.query_scale, rel_tol=1e-6):
        return spec, {}
    weights = [f"layers.{index}.{'q_norm' if spec.qk_norm else 'q'}" for index in range(count)]
    return replace(spec, query_scale=scale), dict.fromkeys(weights, spec.query_scale / scale)


def model_keys(spec: ModelSpec) -> tuple[Keys, Frequencies | None]:
    """The keys, and the tensor `rope_freqs` if one is needed. The caller reads them back: not every spec has keys."""
    family, layers = spec.family, spec.layers
    local = next((layer for layer in layers if layer.window), layers[0])
    full = next((layer for layer in layers if not layer.window), layers[0])
    base, factor, divisors = rope_parts(full.rope)
    keys: Keys = {
        "block_count": len(layers),
        "context_length": spec.context,
        "embedding_length": spec.width,
        "vocab_size": spec.vocab_size,
        "feed_forward_length": _each([layer.ffn for layer in layers]),
        "attention.head_count": _each([layer.heads for layer in layers]),
        "attention.head_count_kv": _each([layer.kv_heads for layer in layers]),
        "attention.layer_norm_rms_epsilon": spec.eps,
        "attention.key_length": full.head_dim,
        "attention.value_length": full.head_dim,
        "rope.freq_base": base,
    }
    if factor != 1:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
    if spec.logit_cap:
        keys["final_logit_softcapping"] = spec.logit_cap
    if spec.attention_cap:
        keys["attn_logit_softcapping"] = spec.attention_cap
    if family in ("llama", "gemma4"):
        keys["rope.dimension_count"] = full.head_dim
    if spec.window:
        keys |= _window_keys(spec, local)
    if family in ("gemma3n", "gemma4"):
        keys["attention.shared_kv_layers"] = len(layers) - len(spec.kv_owners)
        keys["embedding_length_per_layer_input"] = spec.per_layer_width
    if spec.altup:
        cutoffs = np.array([layer.gate_cutoff or -np.inf for layer in layers], np.float32)
        keys |= {"altup.active_idx": 0, "altup.num_inputs": spec.altup.streams, "activation_sparsity_scale": cutoffs}
    if experts := spec.experts:
        keys["expert_count"], keys["expert_used_count"] = experts.count, experts.chosen
        keys["expert_feed_forward_length"] = experts.ffn
    # llama.cpp reads the divisors of no other family.
    divided = family == "gemma4" or (family == "llama" and (divisors != 1).any())
    named = {f"{_architecture(spec)}.{key}": value for key, value in keys.items()}
    return named, np.minimum(divisors, np.float32(_STILL)) if divided else None


def _window_keys(spec: ModelSpec, local: LayerSpec) -> Keys:
    keys: Keys = {"attention.sliding_window": spec.window}
    pattern = [bool(layer.window) for layer in spec.layers]
    usual = families.local_layers(len(pattern), families.PERIODS[spec.family])
    if spec.family in ("gemma3n", "gemma4") or pattern != usual:
        keys["attention.sliding_window_pattern"] = np.array(pattern)
    if spec.family != "gemma2":
        keys["rope.freq_base_swa"] = rope_parts(local.rope)[0]
    if spec.family == "gemma4":
        sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
        keys |= dict.fromkeys(sizes, local.head_dim)
    return keys


def _architecture(spec: ModelSpec) -> str:
    return next(name for name, family in ARCHITECTURES.items() if family == spec.family)


def _each(values: list[int]) -> object:
    return values[0] if len(set(values)) == 1 else np.array(values, np.int32)

"""transformers' config.json from a spec: the inverse of `../config_spec.py`, for a text decoder."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from gemlet.formats.rope import plain_rope, rope_parts
from gemlet.model.spec import Family, LayerSpec, ModelSpec

Json = dict[str, Any]

_CLASSES: dict[Family, tuple[str, str]] = {
    "llama": ("llama", "LlamaForCausalLM"),
    "gemma1": ("gemma", "GemmaForCausalLM"),
    "gemma2": ("gemma2", "Gemma2ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "gemma3n": ("gemma3n_text", "Gemma3nForCausalLM"),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM"),
}


def config_from_spec(spec: ModelSpec) -> Json:
    """The caller reads it back, since not every spec has a config."""
    family, layers = spec.family, spec.layers
    local = next((layer for layer in layers if layer.window), layers[0])
    full = next((layer for layer in layers if not layer.window), layers[0])
    config: Json = {
        "architectures": [_CLASSES[family][1]],
        "model_type": _CLASSES[family][0],
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.width,
        "intermediate_size": layers[0].ffn,
        "num_hidden_layers": len(layers),
        "num_attention_heads": local.heads,
        "num_key_value_heads": local.kv_heads,
        "head_dim": local.head_dim,
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.eps,
        "tie_word_embeddings": spec.tied_head,
        "rope_parameters": _rope(full, spec.context),
    }
    activation = "silu" if spec.activation == "silu" else "gelu_pytorch_tanh"
    if family in ("llama", "gemma1"):
        return config | {"hidden_act": activation}
    config |= {
        "hidden_activation": activation,
        "layer_types": ["sliding_attention" if layer.window else "full_attention" for layer in layers],
        "sliding_window": spec.window or spec.context,
        "final_logit_softcapping": spec.logit_cap or None,
    }
    if family != "gemma2":
        ropes = {"sliding_attention": _rope(local, spec.context), "full_attention": config["rope_parameters"]}
        config["rope_parameters"] = ropes
    if family in ("gemma2", "gemma3"):
        scalar = round(spec.query_scale**-2)
        return config | {"query_pre_attn_scalar": scalar, "attn_logit_softcapping": spec.attention_cap or None}
    config |= {
        "num_kv_shared_layers": len(layers) - len(spec.kv_owners),
        "hidden_size_per_layer_input": spec.per_layer_width,
        "vocab_size_per_layer_input": spec.per_layer_vocab or spec.vocab_size,
    }
    if altup := spec.altup:
        shares = [round(NormalDist().cdf(layer.gate_cutoff), 6) if layer.gate_cutoff else 0.0 for layer in layers]
        return config | {
            "intermediate_size": [layer.ffn for layer in layers],
            "activation_sparsity_pattern": shares,
            "altup_num_inputs": altup.streams,
            "laurel_rank": altup.laurel_rank,
        }
    return config | _gemma4(spec, full)


def _gemma4(spec: ModelSpec, full: LayerSpec) -> Json:
    config: Json = {
        "global_head_dim": full.head_dim,
        "attention_k_eq_v": full.k_as_v,
        "num_global_key_value_heads": full.kv_heads if full.k_as_v else None,
        "use_double_wide_mlp": spec.layers[-1].ffn != spec.layers[0].ffn,
        "use_bidirectional_attention": "vision" if spec.image_attention == "local" else None,
        "enable_moe_block": spec.experts is not None,
    }
    if experts := spec.experts:
        config |= {"num_experts": experts.count, "top_k_experts": experts.chosen, "moe_intermediate_size": experts.ffn}
    return config


def _rope(layer: LayerSpec, context: int) -> Json:
    base, factor, divisors = rope_parts(layer.rope)
    rope: Json = {"rope_type": "default", "rope_theta": base}
    if factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    if np.isinf(divisors).any():
        return rope | {"rope_type": "proportional", "partial_rotary_factor": float(np.isfinite(divisors).mean())}
    if (slowest := float(divisors.max())) == 1:
        return rope
    # Llama 3 blends between the two speeds along a line in the pair's turns, so two points give both its ends.
    original = max(context // 16, 1)
    turns = original * plain_rope(base, layer.head_dim).astype(np.float64) / (2 * math.pi)
    blend = (slowest / divisors.astype(np.float64) - 1) / (slowest - 1)
    fast, slow = int(np.sum(divisors == 1)), int(np.sum(blend > 1e-5))
    first, last = (fast, slow - 1) if slow - fast > 1 else (max(fast - 1, 0), fast)
    slope = (turns[first] - turns[last]) / (blend[first] - blend[last])
    low = turns[last] - slope * blend[last]
    numbers = {"factor": slowest, "low_freq_factor": low, "high_freq_factor": low + slope}
    rope |= {key: float(f"{value:.6g}") for key, value in numbers.items()}
    return rope | {"rope_type": "llama3", "original_max_position_embeddings": original}

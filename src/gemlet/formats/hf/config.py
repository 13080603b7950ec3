"""A spec from transformers' config.json, in the forms that the hub and every release of transformers write."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal

from gemlet.errors import CheckpointError
from gemlet.formats import families
from gemlet.formats.fields import Fields
from gemlet.formats.files import quoted
from gemlet.formats.rope import configured_rope
from gemlet.model.spec import Activation, AltUpSpec, ExpertSpec, Family, LayerSpec, ModelSpec

_GEMMA = {
    "vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": True,
}  # fmt: skip
_GEMMA4 = _GEMMA | {"vocab_size": 262_144, "num_hidden_layers": 30, "vocab_size_per_layer_input": 262_144}

# Model type -> its family, and what transformers takes for a key that is left out. Hub configs rely on these.
_MODEL_TYPES: dict[str, tuple[Family, Mapping[str, Any]]] = {
    "llama": ("llama", {
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048,
    }),
    "gemma": ("gemma1", _GEMMA | {
        "hidden_size": 3072, "intermediate_size": 24_576, "num_hidden_layers": 28, "num_attention_heads": 16,
        "num_key_value_heads": 16,
    }),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}),
    "gemma3": ("gemma3", _GEMMA | {"vocab_size": 262_208, "max_position_embeddings": 131_072}),
    "gemma3n": ("gemma3n", _GEMMA | {
        "vocab_size": 262_400, "hidden_size": 2048, "intermediate_size": 16_384, "num_hidden_layers": 35,
        "num_key_value_heads": 2, "max_position_embeddings": 32_768, "sliding_window": 512,
        "final_logit_softcapping": 30, "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 15,
    }),
    "gemma4": ("gemma4", _GEMMA4 | {
        "max_position_embeddings": 131_072, "sliding_window": 512, "hidden_size_per_layer_input": 256,
    }),
    "gemma4_unified": ("gemma4", _GEMMA4 | {
        "max_position_embeddings": 262_144, "sliding_window": 1024, "use_bidirectional_attention": "vision",
    }),
}  # fmt: skip

_LAYER_KEYS = {"head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size"}


def spec_from_config(config: Mapping[str, Any], source: str = "config.json") -> ModelSpec:
    """The text decoder that `config` describes. `source` names it in errors."""
    if not isinstance(config, Mapping):
        raise CheckpointError(f"{source} is not a JSON object.")
    outer = Fields(config, source)
    family, defaults = _model_type(outer)
    text = Fields({**defaults, **text_config(outer).values}, source)
    _refuse_unsupported(outer, text)

    width, layers = text.integer("hidden_size"), _layers(family, text)
    per_layer_width = 0
    if family in ("gemma3n", "gemma4"):
        per_layer_width = text.integer("hidden_size_per_layer_input", 0, low=int(family == "gemma3n"))
        query_scalar = 1.0
    else:
        query_scalar = text.number("query_pre_attn_scalar") if family in ("gemma2", "gemma3") else layers[0].head_dim
    capped = family not in ("llama", "gemma1")
    spec = ModelSpec(
        family=family,
        vocab_size=text.integer("vocab_size"),
        width=width,
        context=text.integer("max_position_embeddings"),
        layers=layers,
        eps=text.number("rms_norm_eps", 1e-6, low=1e-30, high=1),
        embed_scale=1.0 if family == "llama" else math.sqrt(width),
        query_scale=query_scalar**-0.5,
        activation=_activation(family, text),
        # Gemma 3's config has this key too, but nothing reads it.
        attention_cap=text.number("attn_logit_softcapping", 0, low=0) if family == "gemma2" else 0.0,
        logit_cap=text.number("final_logit_softcapping", 0, low=0) if capped else 0.0,
        layer_scale=family == "gemma4",
        tied_head=outer.flag("tie_word_embeddings", text.flag("tie_word_embeddings")),
        per_layer_width=per_layer_width,
        per_layer_vocab=text.integer("vocab_size_per_layer_input") if per_layer_width else 0,
        experts=_experts(text) if family == "gemma4" and text.flag("enable_moe_block") else None,
        altup=_altup(text) if family == "gemma3n" else None,
        image_attention=_image_attention(family, text),
        **families.TRAITS[family],
    )
    return families.checked(spec, text)


def text_config(config: Fields) -> Fields:
    return config.section("text_config") if config.has("text_config") else config


def _model_type(config: Fields) -> tuple[Family, Mapping[str, Any]]:
    name = config.text("model_type")
    if name.startswith("gemma") and name.endswith("_assistant"):
        raise CheckpointError(f"{config.source} {families.ASSISTANT}")
    if name.removesuffix("_text") not in _MODEL_TYPES:
        raise CheckpointError(f"{config.source} has the architecture {quoted(name)}; {families.SUPPORTED}.")
    return _MODEL_TYPES[name.removesuffix("_text")]


def _refuse_unsupported(outer: Fields, text: Fields) -> None:
    for config in (outer, text):
        # The second key is MLX's.
        if config.get("quantization_config") or config.get("quantization"):
            method = config.section("quantization_config").get("quant_method", "MLX")
            raise CheckpointError(
                f"{config.source} describes safetensors quantised by {quoted(method)}, which gemlet does not read; "
                "use a GGUF file or the unquantised weights."
            )
    match outer.get("architectures"):
        case [str(name), *_] if name.endswith(("Classification", "QuestionAnswering")):
            outer.unsupported(f"a {quoted(name)} model that writes no text")
    for key in ("attention_bias", "mlp_bias"):
        if text.flag(key):
            text.unsupported(f"a model with biases ({key})")
    if text.get("use_bidirectional_attention") in (True, "all") or not text.flag("is_causal", True):
        text.unsupported("an embedding model with bidirectional attention")


def _layers(family: Family, text: Fields) -> tuple[LayerSpec, ...]:
    count = text.integer("num_hidden_layers", high=families.MAX_LAYERS)
    local = _local_layers(family, text, count)
    shares = family in ("gemma3n", "gemma4")
    shared = text.integer("num_kv_shared_layers", 0, low=0, high=count) if shares else 0
    sources = families.kv_sources(local, shared, text)
    ffns = text.each("intermediate_size", count, Fields.integer)
    cutoffs = _gate_cutoffs(text, count) if family == "gemma3n" else [0.0] * count
    overrides = _layer_overrides(family, text, local)

    @cache
    def rope(is_local: bool, head_dim: int) -> tuple[float, ...]:
        return tuple(configured_rope(_rope_parameters(family, text, is_local), head_dim).tolist())

    def layer(index: int) -> LayerSpec:
        sizes = {key: text.get(key) for key in _LAYER_KEYS} | {"intermediate_size": ffns[index]}
        own = Fields({**sizes, **overrides.get(index, {})}, text.source)
        heads = own.integer("num_attention_heads")
        head_dim = own.integer("head_dim", text.integer("hidden_size") // heads, high=families.MAX_HEAD_DIM)
        doubled = family == "gemma4" and sources[index] != index and text.flag("use_double_wide_mlp")
        return LayerSpec(
            heads=heads,
            kv_heads=own.integer("num_key_value_heads", heads),
            head_dim=head_dim,
            ffn=own.integer("intermediate_size") * (2 if doubled else 1),
            window=text.integer("sliding_window") if local[index] else None,
            rope=rope(local[index], head_dim),
            kv_source=sources[index],
            k_as_v=family == "gemma4" and not local[index] and text.flag("attention_k_eq_v"),
            gate_cutoff=cutoffs[index],
        )

    return tuple(layer(index) for index in range(count))


def _local_layers(family: Family, text: Fields, count: int) -> list[bool]:
    period = families.PERIODS[family]
    if text.has("layer_types") and period > 1:
        kinds = text.each("layer_types", count, Fields.text)
        if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
            text.unsupported(f"layers of type {quoted(min(unknown))}")
        local = [kind == "sliding_attention" for kind in kinds]
    else:
        period = text.integer("sliding_window_pattern", period) if family == "gemma3" else period
        local = families.local_layers(count, period)
    if family == "gemma4":
        local[-1] = False  # transformers makes it global whatever the config says
    return local


def _layer_overrides(family: Family, text: Fields, local: list[bool]) -> dict[int, Mapping[str, Any]]:
    """The hub's Gemma 4 configs have keys for the global layers; transformers saves them layer by layer."""
    if text.has("per_layer_config"):
        overrides: dict[int, Mapping[str, Any]] = {}
        for key, sizes in text.section("per_layer_config").values.items():
            if not (re.fullmatch(r"[0-9]{1,4}", str(key)) and int(key) < len(local) and isinstance(sizes, dict)):
                text.invalid("per_layer_config", "settings by layer number")
            if unknown := set(sizes) - _LAYER_KEYS:
                text.unsupported(f"layers that differ in {quoted(min(unknown))}")
            overrides[int(key)] = sizes
        return overrides
    if family != "gemma4":
        return {}
    wide = {"head_dim": text.integer("global_head_dim", 512, high=families.MAX_HEAD_DIM)}
    if text.flag("attention_k_eq_v") and text.has("num_global_key_value_heads"):
        wide["num_key_value_heads"] = text.integer("num_global_key_value_heads")
    return {index: wide for index, is_local in enumerate(local) if not is_local}


def _rope_parameters(family: Family, text: Fields, local: bool) -> Fields:
    """Gather one kind of layer's parameters from `rope_parameters` and from the separate keys that preceded it."""
    given, scaling = text.section("rope_parameters"), text.section("rope_scaling").values
    rope = {
        "partial_rotary_factor": text.get("partial_rotary_factor"),
        "original_max_position_embeddings": text.get("max_position_embeddings"),
    }
    if family in ("llama", "gemma1", "gemma2"):
        rope |= {"rope_theta": text.get("rope_theta", 1e4), **(scaling or given.values)}
    elif local:
        rope |= {"rope_theta": text.get("rope_local_base_freq", 1e4), **given.section("sliding_attention").values}
    elif family == "gemma4" and not given.values:
        rope |= {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25}
    else:
        rope |= {"rope_theta": text.get("rope_theta", 1e6), **given.section("full_attention").values, **scaling}
    return Fields(rope, text.source)


def _gate_cutoffs(text: Fields, count: int) -> list[float]:
    from statistics import NormalDist  # 5 ms that only Gemma 3n needs to spend

    def cutoff(layer: Fields, key: str) -> float:
        share = layer.number(key, low=0, high=0.9999)
        if 0 < share <= 0.5:
            layer.invalid(key, "0 or more than 0.5")
        return NormalDist().inv_cdf(share) if share else 0.0

    sparse = families.SPARSE_LAYERS if count > families.SPARSE_LAYERS else 0
    return text.each("activation_sparsity_pattern", count, cutoff, [0.95] * sparse + [0.0] * (count - sparse))


def _activation(family: Family, text: Fields) -> Activation:
    key = "hidden_act" if family in ("llama", "gemma1") else "hidden_activation"
    name = text.text(key, "silu" if family == "llama" else "gelu_pytorch_tanh")
    if name in ("silu", "swish"):
        return "silu"
    # Gemma 1's official configs say "gelu" and mean the tanh form.
    if name not in ("gelu_pytorch_tanh", "gelu_new") and (family, name) != ("gemma1", "gelu"):
        text.unsupported(f"the activation {quoted(name)}")
    return "gelu"


def _experts(text: Fields) -> ExpertSpec:
    count = text.integer("num_experts")
    ffn = text.integer("moe_intermediate_size", text.get("expert_intermediate_size"))
    return ExpertSpec(count, text.integer("top_k_experts", high=count), ffn)


def _altup(text: Fields) -> AltUpSpec:
    if text.integer("altup_active_idx", 0, low=0) or not text.flag("altup_correct_scale", True):
        text.unsupported("AltUp with altup_active_idx or altup_correct_scale changed")
    return AltUpSpec(
        text.integer("altup_num_inputs", 4, low=2, high=families.MAX_STREAMS), text.integer("laurel_rank", 64)
    )


def _image_attention(family: Family, text: Fields) -> Literal["causal", "local", "all"]:
    if family == "gemma3":
        return "all"
    return "local" if family == "gemma4" and text.get("use_bidirectional_attention") == "vision" else "causal"

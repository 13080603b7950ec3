"""transformers' config.json to a spec and back. It is read in every form that the hub and transformers write."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

from gemlet.errors import CheckpointError
from gemlet.formats import spec_rules
from gemlet.formats.fields import Fields
from gemlet.formats.files import quoted
from gemlet.formats.rope import configured_rope, configured_yarn, plain_rope, rope_parts, rope_type, yarn_rope
from gemlet.model.family import FAMILIES, Activation, Family, Feature, ImageAttention
from gemlet.model.spec import AltUpSpec, ExpertSpec, LayerSpec, ModelSpec, YarnSpec

Json = dict[str, Any]

_ACTIVATION_NAMES = {"silu": "silu", "gelu": "gelu_pytorch_tanh"}
_LAYER_KEYS = {"head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size"}


def spec_from_config(config: Mapping[str, Any], source: str = "config.json", family: Family | None = None) -> ModelSpec:
    """The text decoder that `config` describes. `source` names it in errors, and `family` is an embedder's."""
    if not isinstance(config, Mapping):
        raise CheckpointError(f"{source} is not a JSON object.")
    outer = Fields(config, source)
    family, defaults = _model_type(outer, [family] if family else FAMILIES.values())
    text = Fields({**defaults, **text_config(outer).values}, source)
    _refuse_unsupported(family, outer, text)

    yarn = _yarn(family, text)
    width, layers = text.integer("hidden_size"), _layers(family, text, yarn)
    context, query_scale = text.integer("max_position_embeddings"), _query_scalar(family, text, layers[0]) ** -0.5
    if yarn:
        context, query_scale = max(context, yarn.context), query_scale * yarn.score_factor
    per_layer_width = 0
    if family.has(Feature.PER_LAYER_EMBEDDINGS):
        per_layer_width = text.integer("hidden_size_per_layer_input", 0, low=1 if family.has(Feature.ALTUP) else 0)
    has_table = per_layer_width and not family.has(Feature.NO_PER_LAYER_TABLE)
    spec = ModelSpec(
        family=family,
        vocab_size=text.integer("vocab_size"),
        width=width,
        context=context,
        layers=layers,
        eps=text.number("rms_norm_eps", 1e-6, low=1e-30, high=1),
        embed_scale=math.sqrt(width) if family.has(Feature.SCALED_EMBEDDING) else 1.0,
        query_scale=query_scale,
        activation=_activation(family, text),
        # Gemma 3's config has this key too, but nothing reads it.
        attention_cap=text.number("attn_logit_softcapping", 0, low=0) if family.has(Feature.ATTENTION_CAP) else 0.0,
        logit_cap=text.number("final_logit_softcapping", 0, low=0) if family.has(Feature.LOGIT_CAP) else 0.0,
        post_norms=family.has(Feature.POST_NORMS),
        qk_norm=family.has(Feature.QK_NORM),
        v_norm=family.has(Feature.V_NORM),
        qkv_bias=family.has(Feature.QKV_BIAS),
        layer_scale=family.has(Feature.LAYER_SCALE),
        tied_head=outer.flag("tie_word_embeddings", text.flag("tie_word_embeddings")),
        per_layer_width=per_layer_width,
        per_layer_vocab=text.integer("vocab_size_per_layer_input") if has_table else 0,
        experts=_experts(text) if family.has(Feature.EXPERTS) and text.flag("enable_moe_block") else None,
        altup=_altup(text) if family.has(Feature.ALTUP) else None,
        image_attention=_image_attention(family, text),
        yarn=yarn,
    )
    return spec_rules.checked(spec, text)


def text_config(config: Fields) -> Fields:
    return config.section("text_config") if config.has("text_config") else config


def _model_type(config: Fields, families: Iterable[Family]) -> tuple[Family, Mapping[str, Any]]:
    """A multimodal model's type is that of its decoder without "_text"."""
    name = config.text("model_type")
    for family in families:
        for model_type, defaults in family.hf.model_types.items():
            if name.removesuffix("_text") == model_type.removesuffix("_text"):
                return family, defaults
    raise spec_rules.unknown_architecture(config.source, name)


def _refuse_unsupported(family: Family, outer: Fields, text: Fields) -> None:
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
    for key in ("mlp_bias",) if family.has(Feature.QKV_BIAS) else ("attention_bias", "mlp_bias"):
        if text.flag(key):
            text.unsupported(f"a model with biases ({key})")
    if is_bidirectional(text) and not family.has(Feature.BIDIRECTIONAL):
        raise spec_rules.embedder_alone(text.source)


def is_bidirectional(text: Fields) -> bool:
    return text.get("use_bidirectional_attention") in (True, "all") or not text.flag("is_causal", True)


def _layers(family: Family, text: Fields, yarn: YarnSpec | None) -> tuple[LayerSpec, ...]:
    count = text.integer("num_hidden_layers", high=spec_rules.MAX_LAYERS)
    local = _local_layers(family, text, count)
    shared = text.integer("num_kv_shared_layers", 0, low=0, high=count) if family.has(Feature.SHARED_KV) else 0
    sources = spec_rules.kv_sources(local, shared, text)
    ffns = text.each("intermediate_size", count, Fields.integer)
    cutoffs = _gate_cutoffs(text, count) if family.has(Feature.SPARSE_GATES) else [0.0] * count
    overrides = _layer_overrides(family, text, local)

    @cache
    def rope(is_local: bool, head_dim: int) -> tuple[float, ...]:
        if yarn:
            return tuple(yarn_rope(yarn, head_dim).tolist())
        return tuple(configured_rope(_rope_parameters(family, text, is_local), head_dim).tolist())

    def layer(index: int) -> LayerSpec:
        sizes = {key: text.get(key) for key in _LAYER_KEYS} | {"intermediate_size": ffns[index]}
        own = Fields({**sizes, **overrides.get(index, {})}, text.source)
        heads = own.integer("num_attention_heads")
        head_dim = own.integer("head_dim", text.integer("hidden_size") // heads, high=spec_rules.MAX_HEAD_DIM)
        doubled = family.has(Feature.DOUBLE_WIDE_MLP) and sources[index] != index and text.flag("use_double_wide_mlp")
        return LayerSpec(
            heads=heads,
            kv_heads=own.integer("num_key_value_heads", heads),
            head_dim=head_dim,
            ffn=own.integer("intermediate_size") * (2 if doubled else 1),
            window=text.integer("sliding_window") if local[index] else None,
            rope=rope(local[index], head_dim),
            kv_source=sources[index],
            k_as_v=family.has(Feature.WIDE_GLOBAL_HEADS) and not local[index] and text.flag("attention_k_eq_v"),
            gate_cutoff=cutoffs[index],
        )

    return tuple(layer(index) for index in range(count))


def _local_layers(family: Family, text: Fields, count: int) -> list[bool]:
    rule = family.architecture.local_layers
    # A null window turns off Mistral's. Qwen's configs nearly all give a window, and say not to use it.
    unused = rule == "upper" and not text.flag("use_sliding_window")
    if rule == "none" or unused or (rule != "periodic" and not text.has("sliding_window")):
        return [False] * count
    if text.has("layer_types"):
        kinds = text.each("layer_types", count, Fields.text)
        if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
            text.unsupported(f"layers of type {quoted(min(unknown))}")
        local = [kind == "sliding_attention" for kind in kinds]
    elif rule == "periodic":
        period, key = family.architecture.global_period, family.hf.period_key
        local = spec_rules.periodic_local_layers(count, text.integer(key, period) if key else period)
    else:
        first = text.integer("max_window_layers", low=0) if rule == "upper" else 0
        local = [index >= first for index in range(count)]
    if family.has(Feature.WIDE_GLOBAL_HEADS):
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
    if not family.has(Feature.WIDE_GLOBAL_HEADS):
        return {}
    wide = {"head_dim": text.integer("global_head_dim", 512, high=spec_rules.MAX_HEAD_DIM)}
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
    if not family.has(Feature.LOCAL_ROPE):
        rope |= {"rope_theta": text.get("rope_theta", 1e4), **(scaling or given.values)}
    elif local:
        rope |= {"rope_theta": text.get("rope_local_base_freq", 1e4), **given.section("sliding_attention").values}
    elif family.has(Feature.WIDE_GLOBAL_HEADS) and not given.values:
        rope |= {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25}
    else:
        rope |= {"rope_theta": text.get("rope_theta", 1e6), **given.section("full_attention").values, **scaling}
    return Fields(rope, text.source)


def _yarn(family: Family, text: Fields) -> YarnSpec | None:
    if spec_rules.takes_yarn(family) and rope_type(rope := _rope_parameters(family, text, local=False)) == "yarn":
        return configured_yarn(rope)
    return None


def _query_scalar(family: Family, text: Fields, layer: LayerSpec) -> float:
    if family.architecture.query_scaling == "configured":
        return text.number("query_pre_attn_scalar")
    return layer.head_dim if family.architecture.query_scaling == "head size" else 1.0


def _gate_cutoffs(text: Fields, count: int) -> list[float]:
    from statistics import NormalDist  # 5 ms that only Gemma 3n needs to spend

    def cutoff(layer: Fields, key: str) -> float:
        share = layer.number(key, low=0, high=0.9999)
        if 0 < share <= 0.5:
            layer.invalid(key, "0 or more than 0.5")
        return NormalDist().inv_cdf(share) if share else 0.0

    sparse = spec_rules.SPARSE_LAYERS if count > spec_rules.SPARSE_LAYERS else 0
    return text.each("activation_sparsity_pattern", count, cutoff, [0.95] * sparse + [0.0] * (count - sparse))


def _activation(family: Family, text: Fields) -> Activation:
    name = text.text(family.hf.activation_key, _ACTIVATION_NAMES[family.architecture.activation])
    if name in ("silu", "swish"):
        return "silu"
    if family.hf.activation_aliases.get(name, name) not in ("gelu_pytorch_tanh", "gelu_new"):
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
        text.integer("altup_num_inputs", 4, low=2, high=spec_rules.MAX_STREAMS), text.integer("laurel_rank", 64)
    )


def _image_attention(family: Family, text: Fields) -> ImageAttention:
    attention = family.images.attention if family.images else "causal"
    if attention == "local" and text.get("use_bidirectional_attention") != "vision":
        return "causal"
    return attention


def config_from_spec(spec: ModelSpec) -> Json:
    """The config of a text decoder. The caller reads it back, since not every spec has one."""
    family, layers, local = spec.family, spec.layers, spec.local_layer
    config: Json = {
        "architectures": [family.hf.model_class],
        "model_type": next(iter(family.hf.model_types)),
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
        "rope_parameters": _rope_settings(spec, spec.global_layer),
        family.hf.activation_key: _ACTIVATION_NAMES[spec.activation],
        **_window_settings(spec),
    }
    if family.has(Feature.LOGIT_CAP):
        config["final_logit_softcapping"] = spec.logit_cap or None
    if family.has(Feature.LOCAL_ROPE):
        ropes = {"sliding_attention": _rope_settings(spec, local), "full_attention": config["rope_parameters"]}
        config["rope_parameters"] = ropes
    if family.architecture.query_scaling == "configured":
        config["query_pre_attn_scalar"] = round(spec.query_scale**-2)
        config["attn_logit_softcapping"] = spec.attention_cap or None
    if family.has(Feature.SHARED_KV):
        config["num_kv_shared_layers"] = len(layers) - len(spec.kv_owners)
    if family.has(Feature.PER_LAYER_EMBEDDINGS):
        config["hidden_size_per_layer_input"] = spec.per_layer_width
        config["vocab_size_per_layer_input"] = spec.per_layer_vocab or spec.vocab_size
    if family.has(Feature.SPARSE_GATES):
        config["intermediate_size"] = [layer.ffn for layer in layers]
        config["activation_sparsity_pattern"] = [_zeroed_share(layer.gate_cutoff) for layer in layers]
    if altup := spec.altup:
        config |= {"altup_num_inputs": altup.streams, "laurel_rank": altup.laurel_rank}
    if family.has(Feature.WIDE_GLOBAL_HEADS):
        full = spec.global_layer
        config |= {"global_head_dim": full.head_dim, "attention_k_eq_v": full.k_as_v}
        config["num_global_key_value_heads"] = full.kv_heads if full.k_as_v else None
    if family.has(Feature.DOUBLE_WIDE_MLP):
        config["use_double_wide_mlp"] = layers[-1].ffn != layers[0].ffn
    if family.images and family.images.attention == "local":
        config["use_bidirectional_attention"] = "vision" if spec.image_attention == "local" else None
    if family.has(Feature.EXPERTS):
        config["enable_moe_block"] = spec.experts is not None
    if experts := spec.experts:
        config |= {"num_experts": experts.count, "top_k_experts": experts.chosen, "moe_intermediate_size": experts.ffn}
    return config


def _window_settings(spec: ModelSpec) -> Json:
    rule = spec.family.architecture.local_layers
    kinds = ["sliding_attention" if layer.window else "full_attention" for layer in spec.layers]
    if rule == "none":
        return {}
    if rule == "periodic":
        return {"layer_types": kinds, "sliding_window": spec.window or spec.context}
    if rule == "upper":
        return {"layer_types": kinds, "sliding_window": spec.window, "use_sliding_window": bool(spec.window)}
    if len(set(kinds)) == 1:
        return {"sliding_window": spec.window}
    return {"layer_types": kinds, "sliding_window": spec.window}  # which transformers loads as Ministral


def _zeroed_share(cutoff: float) -> float:
    """The normal distribution's share below `cutoff`; 0 for a dense layer."""
    return round(math.erfc(-cutoff / math.sqrt(2)) / 2, 6) if cutoff else 0.0


def _rope_settings(spec: ModelSpec, layer: LayerSpec) -> Json:
    if yarn := spec.yarn:
        stretch = {"factor": yarn.factor, "original_max_position_embeddings": yarn.original_context}
        return {"rope_type": "yarn", "rope_theta": yarn.base, **stretch}
    base, factor, divisors = rope_parts(layer.rope)
    rope: Json = {"rope_type": "default", "rope_theta": base}
    if factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    if np.isinf(divisors).any():
        return rope | {"rope_type": "proportional", "partial_rotary_factor": float(np.isfinite(divisors).mean())}
    if (slowest := float(divisors.max())) == 1:
        return rope
    # Llama 3 blends between the two speeds along a line in the pair's turns, so two points give both its ends.
    original = max(spec.context // 16, 1)
    turns = original * plain_rope(base, layer.head_dim).astype(np.float64) / (2 * math.pi)
    blend = (slowest / divisors.astype(np.float64) - 1) / (slowest - 1)
    fast, slow = int(np.sum(divisors == 1)), int(np.sum(blend > 1e-5))
    first, last = (fast, slow - 1) if slow - fast > 1 else (max(fast - 1, 0), fast)
    slope = (turns[first] - turns[last]) / (blend[first] - blend[last])
    low = turns[last] - slope * blend[last]
    numbers = {"factor": slowest, "low_freq_factor": low, "high_freq_factor": low + slope}
    rope |= {key: float(f"{value:.6g}") for key, value in numbers.items()}
    return rope | {"rope_type": "llama3", "original_max_position_embeddings": original}

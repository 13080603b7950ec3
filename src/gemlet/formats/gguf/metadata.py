"""GGUF metadata to a spec and back. What the format has no key for follows llama.cpp, or the tensors present."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from gemlet.errors import CheckpointError
from gemlet.formats import spec_rules
from gemlet.formats.fields import MAX_SIZE, Fields
from gemlet.formats.files import quoted
from gemlet.formats.gguf.container import GgufFile
from gemlet.formats.rope import (
    YARN_FAST_TURNS,
    YARN_SLOW_TURNS,
    Frequencies,
    plain_rope,
    refuse_tuned_yarn,
    rope_parts,
    yarn_rope,
)
from gemlet.formats.tensors import FLOAT_TYPES
from gemlet.model.family import FAMILIES, Family, Feature, ImageAttention
from gemlet.model.spec import AltUpSpec, ExpertSpec, LayerSpec, ModelSpec, YarnSpec

Keys = dict[str, Any]

# Our name for a sampling default, which is also generation_config.json's -> GGUF's key.
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
SUPPRESS_KEY = "tokenizer.ggml.suppress_tokens"

_WINDOW, _WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_DEFAULT_CUTOFF = 1.6448535  # the normal quantile of 0.95
# A RoPE pair that never turns is written with the first divisor, and any past the second is read as one.
_UNROTATED_DIVISOR, _LARGEST_DIVISOR = 1e30, 1e20

# llama.cpp's numbers for `general.file_type`.
_FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q8_0": 7, "q5_0": 8, "q5_1": 9, "q2_k": 10, "q3_k_s": 11, "q3_k_m": 12,
    "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15, "q5_k_s": 16, "q5_k_m": 17, "q6_k": 18, "q2_k_s": 21, "iq4_nl": 25,
    "iq4_xs": 30, "bf16": 32,
}  # fmt: skip
# These describe the source's file, not its model.
_NOT_CARRIED = ("general.alignment", "general.uuid", "general.quantized_by", "general.sampling.")


def spec_from_gguf(file: GgufFile, source: str, family: Family | None = None) -> ModelSpec:
    """`family` is an embedder's."""
    return _Reader(file, source, family or _family(file, source)).spec()


class _Reader:
    def __init__(self, file: GgufFile, source: str, family: Family) -> None:
        self.family, self.tensors = family, file.tensors
        prefix = self.family.gguf.architecture + "."
        defaults = {prefix + key: value for key, value in self.family.gguf.defaults.items()}
        self.keys = Fields(defaults | file.metadata, source, prefix)
        self.count = self.keys.integer("block_count", high=spec_rules.MAX_LAYERS)
        self.width = self.keys.integer("embedding_length")
        self.yarn = self.read_yarn()

    def spec(self) -> ModelSpec:
        family, keys, layers = self.family, self.keys, self.layers()
        if not keys.flag("attention.causal", True) and not family.has(Feature.BIDIRECTIONAL):
            raise spec_rules.embedder_alone(keys.source)
        context, query_scale = keys.integer("context_length"), _implied_query_scale(family, layers, self.width)
        if self.yarn:
            context, query_scale = max(context, self.yarn.context), query_scale * self.yarn.score_factor
        per_layer_width = per_layer_vocab = 0
        if family.has(Feature.PER_LAYER_EMBEDDINGS):
            least = 1 if family.has(Feature.ALTUP) else 0
            per_layer_width = keys.integer("embedding_length_per_layer_input", 0, low=least)
        if per_layer_width and not family.has(Feature.NO_PER_LAYER_TABLE):
            # The tokens whose rows are only padding must read row 0.
            per_layer_vocab = min(self.rows("per_layer_token_embd.weight"), family.gguf.per_layer_rows or MAX_SIZE)
        spec = ModelSpec(
            family=family,
            vocab_size=self.rows("token_embd.weight"),
            width=self.width,
            context=context,
            layers=layers,
            eps=keys.number("attention.layer_norm_rms_epsilon", low=1e-30, high=1),
            embed_scale=math.sqrt(self.width) if family.has(Feature.SCALED_EMBEDDING) else 1.0,
            query_scale=query_scale,
            activation=family.architecture.activation,
            attention_cap=keys.number("attn_logit_softcapping", 0, low=0) if family.has(Feature.ATTENTION_CAP) else 0.0,
            logit_cap=keys.number("final_logit_softcapping", 0, low=0),
            post_norms=family.has(Feature.POST_NORMS),
            qk_norm=family.has(Feature.QK_NORM),
            v_norm=family.has(Feature.V_NORM),
            qkv_bias=family.has(Feature.QKV_BIAS),
            layer_scale=family.has(Feature.LAYER_SCALE) and "blk.0.layer_output_scale.weight" in self.tensors,
            tied_head="output.weight" not in self.tensors,
            per_layer_width=per_layer_width,
            per_layer_vocab=per_layer_vocab,
            experts=self.experts(),
            altup=self.altup() if family.has(Feature.ALTUP) else None,
            image_attention=self.image_attention(per_layer_width),
            yarn=self.yarn,
        )
        return spec_rules.checked(spec, keys)

    def layers(self) -> tuple[LayerSpec, ...]:
        keys, count, rope = self.keys, self.count, cache(self.rope)
        window = self.window()
        local = self.local_layers() if window else [False] * count
        sources = spec_rules.kv_sources(local, self.shared_layers(), keys)
        heads = keys.each("attention.head_count", count, Fields.integer)
        kv_heads = keys.each("attention.head_count_kv", count, Fields.integer, heads)
        ffns = keys.each("feed_forward_length", count, Fields.integer)
        cutoffs = self.gate_cutoffs() if self.family.has(Feature.SPARSE_GATES) else [0.0] * count
        global_dim = self.head_dim("", self.width // heads[0])
        head_dims = {False: global_dim, True: self.head_dim("_swa", global_dim)}
        may_lack_values = self.family.has(Feature.WIDE_GLOBAL_HEADS)
        return tuple(
            LayerSpec(
                heads=heads[index],
                kv_heads=kv_heads[index],
                head_dim=head_dims[is_local],
                ffn=ffns[index],
                window=window if is_local else None,
                rope=rope(is_local, head_dims[is_local]),
                kv_source=sources[index],
                k_as_v=may_lack_values and not is_local and not self.has_values(sources[index]),
                gate_cutoff=cutoffs[index],
            )
            for index, is_local in enumerate(local)
        )

    def window(self) -> int:
        """0 for none. Where llama.cpp ignores the key, it counts only in files that list their local layers."""
        if self.family.architecture.local_layers == "periodic" or _lists_local_layers(self.family, self.keys.values):
            return self.keys.integer(_WINDOW, low=0)
        return 0

    def local_layers(self) -> list[bool]:
        if isinstance(self.keys.get(_WINDOW_PATTERN), list):
            return self.keys.each(_WINDOW_PATTERN, self.count, Fields.flag)
        period = self.keys.integer(_WINDOW_PATTERN, self.family.architecture.global_period)
        return spec_rules.periodic_local_layers(self.count, period)

    def shared_layers(self) -> int:
        if not self.family.has(Feature.SHARED_KV):
            return 0
        default = max(self.count - (self.family.gguf.kv_owners or self.count), 0)
        return self.keys.integer("attention.shared_kv_layers", default, low=0, high=self.count)

    def head_dim(self, suffix: str, default: int) -> int:
        size = self.keys.integer("attention.key_length" + suffix, default, high=spec_rules.MAX_HEAD_DIM)
        if self.keys.integer("attention.value_length" + suffix, size) != size:
            self.keys.unsupported("keys and values of different sizes")
        if self.keys.integer("rope.dimension_count" + suffix, size) != size:
            self.keys.unsupported("RoPE over part of each head (rope.dimension_count)")
        return size

    def has_values(self, index: int) -> bool:
        return any(f"blk.{index}.{name}.weight" in self.tensors for name in ("attn_v", "attn_qkv"))

    def read_yarn(self) -> YarnSpec | None:
        keys = self.keys
        if keys.get("rope.scaling.type") != "yarn" or not spec_rules.takes_yarn(self.family):
            return None
        scaling = Fields(keys.values, keys.source, keys.prefix + "rope.scaling.")
        usual = {"yarn_beta_fast": YARN_FAST_TURNS, "yarn_beta_slow": YARN_SLOW_TURNS, "yarn_log_multiplier": 0}
        refuse_tuned_yarn(scaling, {"yarn_attn_factor": None, "yarn_ext_factor": 1, "attn_factor": 1, **usual})
        if "rope_freqs.weight" in self.tensors:
            keys.unsupported("YaRN together with the tensor rope_freqs")
        factor = scaling.number("factor", low=1, high=1024)
        original = scaling.integer("original_context_length", keys.get("context_length"), high=int(MAX_SIZE / factor))
        return YarnSpec(keys.number("rope.freq_base", 1e4, low=2), factor, original)

    def rope(self, local: bool, head_dim: int) -> tuple[float, ...]:
        keys, two_bases = self.keys, self.family.has(Feature.LOCAL_ROPE)
        if self.yarn:
            return tuple(yarn_rope(self.yarn, head_dim).tolist())
        if local and two_bases:
            return tuple(plain_rope(keys.number("rope.freq_base_swa", 1e4, low=1), head_dim).tolist())
        frequencies = plain_rope(keys.number("rope.freq_base", 1e6 if two_bases else 1e4, low=1), head_dim)
        kind = keys.text("rope.scaling.type", "linear")
        if kind not in ("linear", "none"):
            keys.unsupported(f"RoPE scaling of type {quoted(kind)}")
        if kind == "linear" and (keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")):
            frequencies /= np.float32(keys.number("rope.scaling.factor", keys.get("rope.scale_linear")))
        if stored := self.tensors.get("rope_freqs.weight"):
            readable = stored.type in FLOAT_TYPES and stored.shape == frequencies.shape
            with np.errstate(invalid="ignore"):
                if not readable or not ((divisors := stored.floats()) > 1e-12).all():
                    raise CheckpointError(f"{keys.source} is damaged: rope_freqs is not a divisor for each RoPE pair.")
            frequencies = np.where(divisors < _LARGEST_DIVISOR, frequencies / divisors, np.float32(0))
        elif self.family.gguf.rope_divisors == "required":
            raise CheckpointError(f"{keys.source} lacks the tensor rope_freqs.weight.")
        return tuple(frequencies.tolist())

    def gate_cutoffs(self) -> list[float]:
        def cutoff(layer: Fields, key: str) -> float:
            # A dense layer has the normal quantile of 0.
            return 0.0 if layer.get(key) == -math.inf else layer.number(key, low=0, high=10)

        default = [_DEFAULT_CUTOFF if index < spec_rules.SPARSE_LAYERS else 0.0 for index in range(self.count)]
        return self.keys.each("activation_sparsity_scale", self.count, cutoff, default)

    def experts(self) -> ExpertSpec | None:
        keys = self.keys
        if not (count := keys.integer("expert_count", 0, low=0)):
            return None
        if not self.family.has(Feature.EXPERTS):
            keys.unsupported(f"a {self.family.gguf.architecture} model with experts")
        sizes = keys.each("expert_feed_forward_length", self.count, Fields.integer)
        return ExpertSpec(count, keys.integer("expert_used_count", high=count), sizes[0])

    def altup(self) -> AltUpSpec:
        if self.keys.integer("altup.active_idx", 0, low=0):
            self.keys.unsupported("AltUp with altup.active_idx changed")
        streams = self.keys.integer("altup.num_inputs", 4, low=2, high=spec_rules.MAX_STREAMS)
        return AltUpSpec(streams, self.rows("blk.0.laurel_l.weight"))

    def image_attention(self, per_layer_width: int) -> ImageAttention:
        """No key says. Gemma 4's causal models, E2B and E4B, are also the only ones with per-layer embeddings."""
        return self.family.images.attention if self.family.images and not per_layer_width else "causal"

    def rows(self, name: str) -> int:
        if name not in self.tensors:
            raise CheckpointError(f"{self.keys.source} lacks the tensor {name}.")
        if (rows := self.tensors[name].shape[0]) > MAX_SIZE:
            self.keys.unsupported(f"a table of {rows:,} rows")
        return rows


def _family(file: GgufFile, source: str) -> Family:
    general = Fields(file.metadata, source, "general.")
    name, kind = general.text("architecture"), general.text("type", "model")
    if name == "clip" or kind == "mmproj":
        raise CheckpointError(f"{source} is an image projector (mmproj), not a model; use the GGUF file it goes with.")
    if kind == "adapter":
        raise CheckpointError(f"{source} is a LoRA adapter, not a model; use the GGUF file it goes with.")
    families = [family for family in FAMILIES.values() if family.gguf.architecture == name]
    if not families:
        raise spec_rules.unknown_architecture(source, name)
    if not file.tensors:
        raise CheckpointError(f"{source} holds only a vocabulary, with no weights.")
    # Mistral shares Llama's architecture, and differs from it only by having a window.
    return next((family for family in families if _lists_local_layers(family, file.metadata)), families[0])


def _lists_local_layers(family: Family, metadata: Mapping[str, Any]) -> bool:
    pattern = metadata.get(f"{family.gguf.architecture}.{_WINDOW_PATTERN}")
    return family.architecture.local_layers != "none" and isinstance(pattern, np.ndarray)


def _implied_query_scale(family: Family, layers: tuple[LayerSpec, ...], width: int) -> float:
    """No key holds it. Gemma's two 27B models, known by their numbers of layers, do not go by the head size."""
    if family.architecture.query_scaling == "none":
        return 1.0
    scalar = width / layers[0].heads if len(layers) == family.gguf.width_scaled_depth else layers[0].head_dim
    return float(scalar**-0.5)


def general_keys(
    spec: ModelSpec, name: str, file_type: str | None, sampling: Mapping[str, float], source: Mapping[str, Any]
) -> Keys:
    """`source` is the metadata of a GGUF source, which keeps its name, licence and, without `file_type`, its type."""
    keys: Keys = {
        "general.architecture": spec.family.gguf.architecture,
        "general.type": "model",
        "general.name": name.encode(errors="replace").decode(),
    }
    keys |= {key: source[key] for key in source if key.startswith("general.") and not key.startswith(_NOT_CARRIED)}
    for key, value in sampling.items():
        keys[SAMPLING_KEYS[key]] = np.int32(value) if key == "top_k" else float(value)
    if file_type:
        keys["general.file_type"] = _FILE_TYPES[file_type]
    return keys | {"general.quantization_version": 2}


def stated_file_type(metadata: Mapping[str, Any]) -> str | None:
    """Such as Q4_K_M, which names a mix of types. A narrow model's may have none of the type in its name."""
    stated = metadata.get("general.file_type")
    names = {number: name.upper() for name, number in _FILE_TYPES.items()}
    return names.get(stated) if isinstance(stated, int) else None


def with_implied_query_scale(spec: ModelSpec) -> tuple[ModelSpec, dict[str, float]]:
    """The spec with the scale that GGUF's readers assume, and the factors on its weights that make up for that."""
    scale = _implied_query_scale(spec.family, spec.layers, spec.width)
    if spec.family.architecture.query_scaling != "configured" or math.isclose(scale, spec.query_scale, rel_tol=1e-6):
        return spec, {}
    weights = [f"layers.{index}.{'q_norm' if spec.qk_norm else 'q'}" for index in range(len(spec.layers))]
    return replace(spec, query_scale=scale), dict.fromkeys(weights, spec.query_scale / scale)


def model_keys(spec: ModelSpec) -> tuple[Keys, Frequencies | None]:
    """The keys, and the tensor `rope_freqs` if one is needed. The caller reads them back: not every spec has keys."""
    family, layers, full = spec.family, spec.layers, spec.global_layer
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
    if yarn := spec.yarn:
        keys |= {"rope.freq_base": yarn.base, "rope.scaling.type": "yarn", "rope.scaling.factor": yarn.factor}
        keys["rope.scaling.original_context_length"] = yarn.original_context
    elif factor != 1:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": factor}
    if spec.logit_cap:
        keys["final_logit_softcapping"] = spec.logit_cap
    if spec.attention_cap:
        keys["attn_logit_softcapping"] = spec.attention_cap
    if family.gguf.rope_divisors != "unread":
        keys["rope.dimension_count"] = full.head_dim
    if spec.window:
        keys |= _window_keys(spec)
    if family.has(Feature.SHARED_KV):
        keys["attention.shared_kv_layers"] = len(layers) - len(spec.kv_owners)
    if family.has(Feature.PER_LAYER_EMBEDDINGS):
        keys["embedding_length_per_layer_input"] = spec.per_layer_width
    if spec.altup:
        cutoffs = np.array([layer.gate_cutoff or -np.inf for layer in layers], np.float32)
        keys |= {"altup.active_idx": 0, "altup.num_inputs": spec.altup.streams, "activation_sparsity_scale": cutoffs}
    if experts := spec.experts:
        keys["expert_count"], keys["expert_used_count"] = experts.count, experts.chosen
        keys["expert_feed_forward_length"] = experts.ffn
    named = {f"{family.gguf.architecture}.{key}": value for key, value in keys.items()}
    scaled = not spec.yarn and (divisors != 1).any()
    if family.gguf.rope_divisors == "required" or (family.gguf.rope_divisors == "optional" and scaled):
        return named, np.minimum(divisors, np.float32(_UNROTATED_DIVISOR))
    return named, None


def _window_keys(spec: ModelSpec) -> Keys:
    family, local = spec.family, spec.local_layer
    keys: Keys = {_WINDOW: spec.window}
    pattern = [bool(layer.window) for layer in spec.layers]
    usual = spec_rules.periodic_local_layers(len(pattern), family.architecture.global_period)
    if family.gguf.needs_window_pattern or pattern != usual:
        keys[_WINDOW_PATTERN] = np.array(pattern)
    if family.has(Feature.LOCAL_ROPE):
        keys["rope.freq_base_swa"] = rope_parts(local.rope)[0]
    if family.has(Feature.WIDE_GLOBAL_HEADS):
        sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
        keys |= dict.fromkeys(sizes, local.head_dim)
    return keys


def _each(values: list[int]) -> object:
    return values[0] if len(set(values)) == 1 else np.array(values, np.int32)

"""A spec from GGUF metadata. What the format has no key for follows llama.cpp, or the tensors that are present."""

import math
from functools import cache
from typing import Literal

import numpy as np

from gemlet.errors import CheckpointError
from gemlet.formats import families
from gemlet.formats.fields import MAX_SIZE, Fields
from gemlet.formats.files import quoted
from gemlet.formats.gguf.container import GgufFile
from gemlet.formats.rope import plain_rope
from gemlet.formats.tensors import FLOAT_TYPES
from gemlet.model.spec import AltUpSpec, ExpertSpec, Family, LayerSpec, ModelSpec

ARCHITECTURES: dict[str, Family] = {
    "gemma": "gemma1",
    "gemma2": "gemma2",
    "gemma3": "gemma3",
    "gemma3n": "gemma3n",
    "gemma4": "gemma4",
    "llama": "llama",
}

# No key holds the query scalar. It is the head size, except in the two 27B models, known by their layer counts.
SCALED_BY_WIDTH = {("gemma2", 46), ("gemma3", 62)}

# The converter pads Gemma 3n's per-layer table past this with zeros, but those tokens should read row 0.
_GEMMA3N_TEXT_TOKENS = 262_144
_GEMMA3N_KV_OWNERS = 20
_GEMMA3N_CUTOFF = 1.6448535

# Gemma 4 marks a pair that does not rotate with a divisor of 1e30.
_UNROTATED = 1e20


def spec_from_gguf(file: GgufFile, source: str) -> ModelSpec:
    return _Reader(file, source).spec()


class _Reader:
    def __init__(self, file: GgufFile, source: str) -> None:
        name = _architecture(file, source)
        self.family, self.tensors = ARCHITECTURES[name], file.tensors
        self.keys = Fields(file.metadata, source, name + ".")
        self.count = self.keys.integer("block_count", high=families.MAX_LAYERS)
        self.width = self.keys.integer("embedding_length")

    def spec(self) -> ModelSpec:
        family, keys, layers = self.family, self.keys, self.layers()
        if not keys.flag("attention.causal", True):
            keys.unsupported("an embedding model with bidirectional attention")
        per_layer_width = per_layer_vocab = 0
        if family == "gemma3n":
            per_layer_width = keys.integer("embedding_length_per_layer_input", 256)
            per_layer_vocab = min(self.rows("per_layer_token_embd.weight"), _GEMMA3N_TEXT_TOKENS)
        elif family == "gemma4" and (per_layer_width := keys.integer("embedding_length_per_layer_input", 0, low=0)):
            per_layer_vocab = self.rows("per_layer_token_embd.weight")
        spec = ModelSpec(
            family=family,
            vocab_size=self.rows("token_embd.weight"),
            width=self.width,
            context=keys.integer("context_length"),
            layers=layers,
            eps=keys.number("attention.layer_norm_rms_epsilon", low=1e-30, high=1),
            embed_scale=1.0 if family == "llama" else math.sqrt(self.width),
            query_scale=self.query_scalar(layers[0]) ** -0.5,
            activation="silu" if family == "llama" else "gelu",
            attention_cap=keys.number("attn_logit_softcapping", 50, low=0) if family == "gemma2" else 0.0,
            logit_cap=keys.number("final_logit_softcapping", 30 if family in ("gemma2", "gemma3n") else 0, low=0),
            layer_scale=family == "gemma4" and "blk.0.layer_output_scale.weight" in self.tensors,
            tied_head="output.weight" not in self.tensors,
            per_layer_width=per_layer_width,
            per_layer_vocab=per_layer_vocab,
            experts=self.experts(),
            altup=self.altup() if family == "gemma3n" else None,
            image_attention=self.image_attention(per_layer_width),
            **families.TRAITS[family],
        )
        return families.checked(spec, keys)

    def layers(self) -> tuple[LayerSpec, ...]:
        keys, count, rope = self.keys, self.count, cache(self.rope)
        window = 0
        if families.PERIODS[self.family] > 1:
            default = {"gemma2": 4096, "gemma3": 0}.get(self.family)
            window = keys.integer("attention.sliding_window", default, low=0)
        local = self.local_layers() if window else [False] * count
        sources = families.kv_sources(local, self.shared_layers(), keys)
        heads = keys.each("attention.head_count", count, Fields.integer)
        kv_heads = keys.each("attention.head_count_kv", count, Fields.integer, heads)
        ffns = keys.each("feed_forward_length", count, Fields.integer)
        cutoffs = self.gate_cutoffs() if self.family == "gemma3n" else [0.0] * count
        global_dim = self.head_dim("", self.width // heads[0])
        head_dims = {False: global_dim, True: self.head_dim("_swa", global_dim)}
        return tuple(
            LayerSpec(
                heads=heads[index],
                kv_heads=kv_heads[index],
                head_dim=head_dims[is_local],
                ffn=ffns[index],
                window=window if is_local else None,
                rope=rope(is_local, head_dims[is_local]),
                kv_source=sources[index],
                k_as_v=self.family == "gemma4" and not is_local and not self.has_values(sources[index]),
                gate_cutoff=cutoffs[index],
            )
            for index, is_local in enumerate(local)
        )

    def local_layers(self) -> list[bool]:
        key = "attention.sliding_window_pattern"
        if isinstance(self.keys.get(key), list):
            return self.keys.each(key, self.count, Fields.flag)
        return families.local_layers(self.count, self.keys.integer(key, families.PERIODS[self.family]))

    def shared_layers(self) -> int:
        if self.family not in ("gemma3n", "gemma4"):
            return 0
        default = max(self.count - _GEMMA3N_KV_OWNERS, 0) if self.family == "gemma3n" else 0
        return self.keys.integer("attention.shared_kv_layers", default, low=0, high=self.count)

    def head_dim(self, suffix: str, default: int) -> int:
        size = self.keys.integer("attention.key_length" + suffix, default, high=families.MAX_HEAD_DIM)
        if self.keys.integer("attention.value_length" + suffix, size) != size:
            self.keys.unsupported("keys and values of different sizes")
        if self.keys.integer("rope.dimension_count" + suffix, size) != size:
            self.keys.unsupported("RoPE over part of each head (rope.dimension_count)")
        return size

    def has_values(self, index: int) -> bool:
        return any(f"blk.{index}.{name}.weight" in self.tensors for name in ("attn_v", "attn_qkv"))

    def rope(self, local: bool, head_dim: int) -> tuple[float, ...]:
        keys, two_bases = self.keys, self.family in ("gemma3", "gemma3n", "gemma4")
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
            frequencies = np.where(divisors < _UNROTATED, frequencies / divisors, np.float32(0))
        elif self.family == "gemma4":
            raise CheckpointError(f"{keys.source} lacks the tensor rope_freqs.weight.")
        return tuple(frequencies.tolist())

    def gate_cutoffs(self) -> list[float]:
        def cutoff(layer: Fields, key: str) -> float:
            # A dense layer has the normal quantile of 0.
            return 0.0 if layer.get(key) == -math.inf else layer.number(key, low=0, high=10)

        default = [_GEMMA3N_CUTOFF if index < families.SPARSE_LAYERS else 0.0 for index in range(self.count)]
        return self.keys.each("activation_sparsity_scale", self.count, cutoff, default)

    def query_scalar(self, layer: LayerSpec) -> float:
        if self.family in ("gemma3n", "gemma4"):
            return 1.0
        return self.width / layer.heads if (self.family, self.count) in SCALED_BY_WIDTH else layer.head_dim

    def experts(self) -> ExpertSpec | None:
        keys = self.keys
        if not (count := keys.integer("expert_count", 0, low=0)):
            return None
        if self.family != "gemma4":
            keys.unsupported(f"a {self.family} model with experts")
        sizes = keys.each("expert_feed_forward_length", self.count, Fields.integer)
        return ExpertSpec(count, keys.integer("expert_used_count", high=count), sizes[0])

    def altup(self) -> AltUpSpec:
        if self.keys.integer("altup.active_idx", 0, low=0):
            self.keys.unsupported("AltUp with altup.active_idx changed")
        streams = self.keys.integer("altup.num_inputs", 4, low=2, high=families.MAX_STREAMS)
        return AltUpSpec(streams, self.rows("blk.0.laurel_l.weight"))

    def image_attention(self, per_layer_width: int) -> Literal["causal", "local", "all"]:
        """No key says. Gemma 4's causal models, E2B and E4B, are also the only ones with per-layer embeddings."""
        if self.family == "gemma3":
            return "all"
        return "local" if self.family == "gemma4" and not per_layer_width else "causal"

    def rows(self, name: str) -> int:
        if name not in self.tensors:
            raise CheckpointError(f"{self.keys.source} lacks the tensor {name}.")
        if (rows := self.tensors[name].shape[0]) > MAX_SIZE:
            self.keys.unsupported(f"a table of {rows:,} rows")
        return rows


def _architecture(file: GgufFile, source: str) -> str:
    general = Fields(file.metadata, source, "general.")
    name, kind = general.text("architecture"), general.text("type", "model")
    if name == "clip" or kind == "mmproj":
        raise CheckpointError(f"{source} is an image projector (mmproj), not a model; use the GGUF file it goes with.")
    if kind == "adapter":
        raise CheckpointError(f"{source} is a LoRA adapter, not a model; use the GGUF file it goes with.")
    if name.startswith("gemma") and name.endswith("assistant"):
        raise CheckpointError(f"{source} {families.ASSISTANT}")
    if name not in ARCHITECTURES:
        raise CheckpointError(f"{source} has the architecture {quoted(name)}; {families.SUPPORTED}.")
    if not file.tensors:
        raise CheckpointError(f"{source} holds only a vocabulary, with no weights.")
    return name

"""One model's decoder as data, and the weights that follow from it."""

import math
from dataclasses import dataclass

from gemlet.model.family import Activation, Family, ImageAttention

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class LayerSpec:
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    window: int | None  # keys that a query sees, its own included; None in a global layer
    rope: tuple[float, ...]  # radians per position of each pair (i, i + head_dim / 2), scaling already applied
    kv_source: int  # the layer whose keys and values this one reads: itself, or an earlier one of its kind
    k_as_v: bool = False  # no V projection: values are made from the raw K projection
    gate_cutoff: float = 0.0  # Gemma 3n: gates less than this many deviations above their mean are zeroed


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    chosen: int
    ffn: int


@dataclass(frozen=True)
class AltUpSpec:
    streams: int
    laurel_rank: int


@dataclass(frozen=True)
class YarnSpec:
    """Stretches a model's context by slowing its slow RoPE pairs and sharpening its attention."""

    base: float
    factor: float
    original_context: int

    @property
    def context(self) -> int:
        return round(self.original_context * self.factor)

    @property
    def score_factor(self) -> float:
        """Queries and keys are each multiplied by the root of this."""
        return (1 + 0.1 * math.log(self.factor)) ** 2


@dataclass(frozen=True)
class ModelSpec:
    """A new field needs a default that keeps earlier models as they were, or their fingerprints change."""

    family: Family
    vocab_size: int  # rows of the embedding table
    width: int
    context: int
    layers: tuple[LayerSpec, ...]  # all local layers have the same window
    eps: float
    embed_scale: float
    query_scale: float  # multiplies attention scores
    activation: Activation = "gelu"
    attention_cap: float = 0.0  # 0 for none
    logit_cap: float = 0.0
    post_norms: bool = False  # attention and MLP outputs are normed before they join the residual
    qk_norm: bool = False
    v_norm: bool = False
    layer_scale: bool = False
    tied_head: bool = True
    per_layer_width: int = 0  # of each layer's own embedding; 0 for none
    per_layer_vocab: int = 0  # rows of their table; 0 if they are only projected
    experts: ExpertSpec | None = None
    altup: AltUpSpec | None = None
    image_attention: ImageAttention = "causal"
    qkv_bias: bool = False
    yarn: YarnSpec | None = None  # for the writers: `rope` and `query_scale` already include it

    @property
    def window(self) -> int | None:
        return next((layer.window for layer in self.layers if layer.window), None)

    @property
    def local_layer(self) -> LayerSpec:
        """The first that has a window, or the first of all if none has."""
        return next((layer for layer in self.layers if layer.window), self.layers[0])

    @property
    def global_layer(self) -> LayerSpec:
        """The first that has no window, or the first of all if each has one."""
        return next((layer for layer in self.layers if not layer.window), self.layers[0])

    @property
    def head(self) -> str:
        """The name of the matrix that gives the logits."""
        return "embedding" if self.tied_head else "head"

    @property
    def ropes(self) -> list[tuple[float, ...]]:
        return list(dict.fromkeys(layer.rope for layer in self.layers))

    @property
    def kv_owners(self) -> list[int]:
        """The layers that write keys and values."""
        return [index for index, layer in enumerate(self.layers) if layer.kv_source == index]

    def shapes(self) -> Shapes:
        """Every weight the decoder reads. Matrices are [outputs, inputs]; norms hold the whole factor (1 + w)."""
        shapes: Shapes = {"embedding": (self.vocab_size, self.width), "final_norm": (self.width,)}
        if not self.tied_head:
            shapes["head"] = (self.vocab_size, self.width)
        if self.per_layer_vocab:
            shapes["per_layer_embedding"] = (self.per_layer_vocab, len(self.layers) * self.per_layer_width)
        if self.per_layer_width:
            shapes["per_layer_norm"] = (self.per_layer_width,)
        for stream in range(1, self.altup.streams if self.altup else 0):
            shapes[f"altup_in.{stream}"] = shapes[f"altup_out.{stream}"] = (self.width, self.width)
        for index in range(len(self.layers)):
            block = self._attention_shapes(index) | self._mlp_shapes(index) | self._extra_shapes()
            shapes |= {f"layers.{index}.{name}": shape for name, shape in block.items()}
        return shapes

    def _attention_shapes(self, index: int) -> Shapes:
        layer, width = self.layers[index], self.width
        queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
        shapes: Shapes = {"attention_norm": (width,), "q": (queries, width), "o": (width, queries)}
        if self.qk_norm:
            shapes["q_norm"] = (layer.head_dim,)
        if self.post_norms:
            shapes["post_attention_norm"] = (width,)
        if layer.kv_source == index:
            shapes["k"] = (keys, width)
            if not layer.k_as_v:
                shapes["v"] = (keys, width)
            if self.qk_norm:
                shapes["k_norm"] = (layer.head_dim,)
        if self.qkv_bias:
            shapes |= {f"{name}_bias": shapes[name][:1] for name in ("q", "k", "v") if name in shapes}
        return shapes

    def _mlp_shapes(self, index: int) -> Shapes:
        ffn, width = self.layers[index].ffn, self.width
        shapes: Shapes = {"mlp_norm": (width,), "gate": (ffn, width), "up": (ffn, width), "down": (width, ffn)}
        if self.post_norms:
            shapes["post_mlp_norm"] = (width,)
        if experts := self.experts:
            shapes |= {
                "post_dense_norm": (width,),
                "router_gain": (width,),
                "router": (experts.count, width),
                "expert_gain": (experts.count,),
                "experts_norm": (width,),
                "experts_gate": (experts.count, experts.ffn, width),
                "experts_up": (experts.count, experts.ffn, width),
                "experts_down": (experts.count, width, experts.ffn),
                "post_experts_norm": (width,),
            }
        return shapes

    def _extra_shapes(self) -> Shapes:
        width = self.width
        shapes: Shapes = {"scale": (1,)} if self.layer_scale else {}
        if self.per_layer_width:
            shapes |= {
                "per_layer_in": (self.per_layer_width, width),  # this layer's rows of the model-wide projection
                "per_layer_gate": (self.per_layer_width, width),
                "per_layer_out": (width, self.per_layer_width),
                "post_per_layer_norm": (width,),
            }
        if altup := self.altup:
            shapes |= {
                "altup_router_norm": (width,),
                "altup_router": (altup.streams, width),
                "altup_predict": (altup.streams**2, altup.streams),
                "altup_correct": (altup.streams, altup.streams),
                "altup_gain": (width,),
                "laurel_in": (altup.laurel_rank, width),
                "laurel_out": (width, altup.laurel_rank),
                "laurel_norm": (width,),
            }
        return shapes


def layer_of(weight: str) -> int | None:
    """For a name of `ModelSpec.shapes`; None if the weight belongs to no layer."""
    return int(weight.split(".")[1]) if weight.startswith("layers.") else None

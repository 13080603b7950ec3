"""Embedding models: a decoder or a BERT gives each token a state, and those are pooled and projected to one vector."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gemlet.model.decoder import Decoder
from gemlet.model.family import Feature
from gemlet.model.ops import Ops, T, affine, biased_norm
from gemlet.model.spec import ModelSpec, Shapes

Pooling = Literal["mean", "first", "last"]


@dataclass(frozen=True)
class BertSpec:
    vocab_size: int
    width: int
    context: int
    layers: int
    heads: int
    ffn: int
    eps: float

    def shapes(self) -> Shapes:
        """Of `token_types`, only the first row is read: a text that is embedded has one segment."""
        width = self.width
        layer: Shapes = dict.fromkeys("qkvo", (width, width))
        layer |= {"up": (self.ffn, width), "down": (width, self.ffn), "attention_norm": (width,), "mlp_norm": (width,)}
        shapes: Shapes = {"embedding_norm": (width,)}
        shapes |= {f"layers.{index}.{name}": shape for index in range(self.layers) for name, shape in layer.items()}
        shapes |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
        tables = {"embedding": self.vocab_size, "positions": self.context, "token_types": 1}
        return shapes | {name: (rows, width) for name, rows in tables.items()}


@dataclass(frozen=True)
class DenseSpec:
    """A layer after pooling. Its weights are `dense.N` and `dense.N.bias`."""

    outputs: int
    bias: bool = False
    tanh: bool = False


@dataclass(frozen=True)
class EmbedderSpec:
    body: ModelSpec | BertSpec
    pooling: Pooling
    max_tokens: int  # with the prompt and the control tokens
    dense: tuple[DenseSpec, ...] = ()
    radius: int | None = None  # of a bidirectional local layer: a token sees so many on each side
    prompts: Mapping[str, str] = field(default_factory=dict)  # by the kind of text
    pools_prompt: bool = True
    lower_case: bool = False
    matryoshka: bool = False  # it was trained so that the leading part of a vector is an embedding too

    @property
    def dimensions(self) -> int:
        return self.dense[-1].outputs if self.dense else self.body.width

    @property
    def causal(self) -> bool:
        return isinstance(self.body, ModelSpec) and not self.body.family.has(Feature.BIDIRECTIONAL)


def decoder_states(ops: Ops[T], spec: ModelSpec) -> T:
    """The table is most of such a model and no head needs it, so it stays on disk."""
    embedded = ops.scale(ops.lookup("embedding", 0, spec.width), spec.embed_scale)
    return Decoder(ops, spec, embedded, {rope: ops.turns(rope) for rope in spec.ropes}).run()


def bert_states(ops: Ops[T], spec: BertSpec, placed: T) -> T:
    """`placed` is the embedding of each row's position plus that of its token type.

    BERT's GELU is the exact one. The tanh form that stands in for it differs by at most 0.0005.
    """
    x = biased_norm(ops, ops.add(ops.lookup("embedding", 0, spec.width), placed), "embedding_norm", spec.eps)
    head_dim = spec.width // spec.heads
    for index in range(spec.layers):
        at = f"layers.{index}."
        q, k, v = (affine(ops, x, at + name) for name in "qkv")
        ops.kv_write(k, v, index, head_dim)
        attended = affine(ops, ops.attend(q, index, head_dim**-0.5), at + "o")
        x = biased_norm(ops, ops.add(x, attended), at + "attention_norm", spec.eps)
        mlp = affine(ops, ops.activate(affine(ops, x, at + "up"), "gelu"), at + "down")
        x = biased_norm(ops, ops.add(x, mlp), at + "mlp_norm", spec.eps)
    return x


def project(ops: Ops[T], pooled: T, *, dense: tuple[DenseSpec, ...]) -> T:
    for index, layer in enumerate(dense):
        pooled = affine(ops, pooled, f"dense.{index}") if layer.bias else ops.linear(pooled, f"dense.{index}")
        if layer.tanh:
            pooled = ops.tanh(pooled)
    return pooled

"""The decoder of every family."""

import math
from collections.abc import Mapping
from typing import Generic

from gemlet.model.altup import AltUp
from gemlet.model.ops import Ops, T
from gemlet.model.spec import ExpertSpec, ModelSpec


def head(ops: Ops[T], spec: ModelSpec, hidden: T) -> T:
    """Logits from final hidden states. Kept apart from the decoder because one row of logits is 1 MiB."""
    logits = ops.linear(hidden, spec.head)
    if spec.logit_cap:
        logits = ops.scale(ops.tanh(ops.scale(logits, 1 / spec.logit_cap)), spec.logit_cap)
    return logits


class Decoder(Generic[T]):
    def __init__(self, ops: Ops[T], spec: ModelSpec, embedded: T, turns: Mapping[tuple[float, ...], T]) -> None:
        self.ops, self.spec, self.embedded, self.turns = ops, spec, embedded, turns

    def run(self) -> T:
        layers = range(len(self.spec.layers))
        x = self.embedded
        if self.spec.altup:
            altup = AltUp(self.ops, self.spec, self.spec.altup, x)
            for index in layers:
                self.altup_layer(altup, index)
            x = altup.merge()
        else:
            for index in layers:
                x = self.layer(x, index)
        return self.norm(x, "final_norm")

    def layer(self, x: T, index: int) -> T:
        ops, at = self.ops, f"layers.{index}."
        attended = self.attention(self.norm(x, at + "attention_norm"), index)
        x = ops.add(ops.take_rows(x, index), attended)
        x = ops.add(x, self.mlp(x, index))
        if self.spec.per_layer_width:
            x = ops.add(x, self.per_layer(x, index))
        return ops.gain(x, at + "scale") if self.spec.layer_scale else x

    def altup_layer(self, altup: AltUp[T], index: int) -> None:
        ops, at = self.ops, f"layers.{index}."
        x = altup.predict(index)
        normed = self.norm(x, at + "attention_norm")
        attended = self.attention(normed, index)
        x = ops.add(ops.take_rows(x, index), attended)
        x = ops.scale(ops.add(x, altup.laurel(ops.take_rows(normed, index), index)), math.sqrt(0.5))
        x = altup.correct(ops.add(x, self.mlp(x, index)), index)
        altup.add_to_others(self.per_layer(ops.gain(x, at + "altup_gain"), index))

    def attention(self, x: T, index: int) -> T:
        """Every row of `x` writes its key and value; only those that need this layer's output ask a query."""
        ops, spec, layer, at = self.ops, self.spec, self.spec.layers[index], f"layers.{index}."
        turns = self.turns[layer.rope]

        def project(rows: T, weight: str) -> T:
            projected = ops.linear(rows, at + weight)
            return ops.bias(projected, f"{at}{weight}_bias") if spec.qkv_bias else projected

        def place(heads: T, turns: T, norm: str) -> T:
            if spec.qk_norm:
                heads = self.norm(heads, at + norm, layer.head_dim)
            return ops.rope(heads, turns, layer.head_dim)

        q = project(ops.take_rows(x, index), "q")
        if layer.kv_source == index:
            k = project(x, "k")
            v = k if layer.k_as_v else project(x, "v")
            if spec.v_norm:
                v = self.norm(v, None, layer.head_dim)
            k = place(k, ops.take_rows(turns, index - 1) if index else turns, "k_norm")
            ops.kv_write(k, v, index, layer.head_dim)
        q = place(q, ops.take_rows(turns, index), "q_norm")
        out = ops.linear(ops.attend(q, layer.kv_source, spec.query_scale, spec.attention_cap), at + "o")
        return self.norm(out, at + "post_attention_norm") if spec.post_norms else out

    def mlp(self, x: T, index: int) -> T:
        ops, spec, at = self.ops, self.spec, f"layers.{index}."
        normed = self.norm(x, at + "mlp_norm")
        gate, up = ops.linear(normed, at + "gate"), ops.linear(normed, at + "up")
        if cutoff := spec.layers[index].gate_cutoff:
            gate = ops.sparsify(gate, cutoff)
        out = ops.linear(ops.mul(ops.activate(gate, spec.activation), up), at + "down")
        if spec.experts:
            out = ops.add(self.norm(out, at + "post_dense_norm"), self.mixture(x, spec.experts, at))
        return self.norm(out, at + "post_mlp_norm") if spec.post_norms else out

    def mixture(self, x: T, experts: ExpertSpec, at: str) -> T:
        ops, spec = self.ops, self.spec
        scores = ops.linear(ops.scale(self.norm(x, at + "router_gain"), spec.width**-0.5), at + "router")
        routes = ops.route(scores, experts.chosen, at + "expert_gain")
        normed = self.norm(x, at + "experts_norm")
        out = ops.experts(normed, routes, at + "experts_gate", at + "experts_up", at + "experts_down", spec.activation)
        return self.norm(out, at + "post_experts_norm")

    def per_layer(self, x: T, index: int) -> T:
        """What the token's own embedding for this layer adds. Made here, so that dropped rows never pay for it."""
        ops, spec, at, width = self.ops, self.spec, f"layers.{index}.", self.spec.per_layer_width
        gate = ops.linear(x, at + "per_layer_gate")
        projected = ops.linear(ops.take_rows(self.embedded, index), at + "per_layer_in")
        own = self.norm(ops.scale(projected, spec.width**-0.5), "per_layer_norm")
        if spec.per_layer_vocab:
            stored = ops.take_rows(ops.lookup("per_layer_embedding", index * width, width), index)
            own = ops.scale(ops.add(own, ops.scale(stored, math.sqrt(width))), math.sqrt(0.5))
        out = ops.linear(ops.mul(ops.activate(gate, spec.activation), own), at + "per_layer_out")
        return self.norm(out, at + "post_per_layer_norm")

    def norm(self, x: T, weight: str | None, group: int | None = None) -> T:
        return self.ops.rms_norm(x, weight, self.spec.eps, group)


def decode(ops: Ops[T], spec: ModelSpec, decoder: type[Decoder[T]] = Decoder) -> T:
    """Write the step's keys and values, and return the final hidden states of its wanted rows."""
    embedded = ops.embed(spec.embed_scale)
    return decoder(ops, spec, embedded, {rope: ops.turns(rope) for rope in spec.ropes}).run()

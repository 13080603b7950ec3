"""Which tensors a file of each format holds, and which rows of the model's weights fill them.

This is the inverse of `../weights.py`. A weight counts as rows of its last axis, so a vector is one row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemlet.formats.checkpoint import Checkpoint
from gemlet.formats.tensor_names import HEADS, LAYER_NAMES, MODEL_NAMES, PREFIXES
from gemlet.model.spec import ModelSpec

# transformers holds these as bare parameters, not as the `weight` of a module.
_BARE = ("scale", "router_gain", "expert_gain", "experts_gate_up", "experts_down", "altup_gain")


class Run(NamedTuple):
    weight: str | None  # a name of `ModelSpec.shapes`, or None for zeros
    first: int
    rows: int


@dataclass(frozen=True)
class Placed:
    name: str  # in the file
    role: str  # a key of MODEL_NAMES or LAYER_NAMES
    layer: int | None
    shape: tuple[int, ...]
    runs: tuple[Run, ...]
    shift: float = 0.0  # the file holds each value less this
    interleaved: bool = False  # the file keeps the two rows of each RoPE pair side by side


def arrange(checkpoint: Checkpoint, *, gguf: bool) -> list[Placed]:
    """Safetensors that come from safetensors keep their names, which may be those of a multimodal model."""
    return list(_Arranger(checkpoint, gguf).tensors())


def head_rows(spec: ModelSpec, weight: str) -> int:
    """How many rows of `weight` a format may reorder among themselves."""
    *_, index, role = ["", *weight.split(".")]
    return spec.layers[int(index)].head_dim if spec.family == "llama" and role in ("q", "k") else 1


class _Arranger:
    def __init__(self, checkpoint: Checkpoint, gguf: bool) -> None:
        self.spec, self.gguf, self.stored = checkpoint.spec, gguf, checkpoint.tensors
        self.shapes = self.spec.shapes()
        names = checkpoint.raw_tensors
        prefix = next((prefix for prefix in PREFIXES if prefix + "embed_tokens.weight" in names), "model.")
        self.prefix = "" if gguf else prefix
        self.head = "output.weight" if gguf else next((name for name in HEADS if name in names), HEADS[0])

    def tensors(self) -> Iterator[Placed]:
        spec = self.spec
        for name in self.shapes:
            if name in MODEL_NAMES:
                yield self.model_tensor(name)
        if spec.per_layer_width:
            parts = [f"layers.{index}.per_layer_in" for index in range(len(spec.layers))]
            yield self.placed("per_layer_in", None, (len(parts) * spec.per_layer_width, spec.width), self.whole(*parts))
        for role in ("altup_in", "altup_out"):
            yield from self.streams(role)
        for index in range(len(spec.layers)):
            yield from self.layer(index)

    def model_tensor(self, name: str) -> Placed:
        shape, runs = self.shapes[name], self.whole(name)
        # llama.cpp wants a row for every token, also for Gemma 3n's media tokens.
        if name == "per_layer_embedding" and self.gguf and (missing := self.spec.vocab_size - shape[0]) > 0:
            shape, runs = (self.spec.vocab_size, shape[1]), (*runs, Run(None, 0, missing))
        return self.placed(name, None, shape, runs)

    def streams(self, role: str) -> Iterator[Placed]:
        parts, square = [name for name in self.shapes if name.startswith(role + ".")], (self.spec.width,) * 2
        if not self.gguf:
            for index, part in enumerate(parts):
                name = f"{self.prefix}{MODEL_NAMES[role][0]}.{index}.weight"
                yield Placed(name, role, None, square, self.whole(part))
        elif parts:
            yield self.placed(role, None, (len(parts), *square), self.whole(*parts))

    def layer(self, index: int) -> Iterator[Placed]:
        prefix = f"layers.{index}."
        roles = {name.removeprefix(prefix): shape for name, shape in self.shapes.items() if name.startswith(prefix)}
        roles.pop("per_layer_in", None)
        halves = prefix + "experts_gate", prefix + "experts_up"
        # GGUF also allows them apart, which spares requantising one to the other's type.
        if self.spec.experts and (not self.gguf or len({self.stored[half].type for half in halves}) == 1):
            count, ffn, width = roles.pop("experts_gate")
            del roles["experts_up"]
            runs = tuple(Run(half, expert * ffn, ffn) for expert in range(count) for half in halves)
            yield self.placed("experts_gate_up", index, (count, 2 * ffn, width), runs)
        for role, shape in roles.items():
            yield self.placed(role, index, shape, self.whole(prefix + role))
        source = self.spec.layers[index].kv_source
        if self.gguf and self.spec.family == "gemma3n" and source != index:
            for role in ("k", "v", "k_norm"):  # llama.cpp never reads these, but refuses a file without them
                shape = self.shapes[f"layers.{source}.{role}"]
                yield self.placed(role, index, shape, (Run(None, 0, math.prod(shape[:-1])),))

    def whole(self, *weights: str) -> tuple[Run, ...]:
        return tuple(Run(weight, 0, math.prod(self.shapes[weight][:-1])) for weight in weights)

    def placed(self, role: str, layer: int | None, shape: tuple[int, ...], runs: tuple[Run, ...]) -> Placed:
        family = self.spec.family
        shifted = not self.gguf and family in ("gemma1", "gemma2", "gemma3") and role.endswith("norm")
        interleaved = self.gguf and family == "llama" and role in ("q", "k")
        return Placed(self.name(role, layer), role, layer, shape, runs, float(shifted), interleaved)

    def name(self, role: str, layer: int | None) -> str:
        if layer is None:
            return self.head if role == "head" else f"{self.prefix}{MODEL_NAMES[role][self.gguf]}.weight"
        if self.gguf:
            stem = LAYER_NAMES[role][1]
            return f"blk.{layer}.{stem}" + ("" if stem.endswith(".scale") else ".weight")
        if role == "mlp_norm" and not self.spec.post_norms:
            role = "post_attention_norm"
        return f"{self.prefix}layers.{layer}.{LAYER_NAMES[role][0]}" + ("" if role in _BARE else ".weight")

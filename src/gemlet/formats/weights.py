"""The tensors in a file to the weights of `ModelSpec.shapes`, and back.

Reading names, slices and shifts them, but never copies. Writing plans which rows of the weights fill each tensor,
where a weight counts as rows of its last axis, so that a vector is one row.
"""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemlet.errors import CheckpointError
from gemlet.formats.files import quoted
from gemlet.formats.hf.safetensors import Safetensors
from gemlet.formats.tensors import FLOAT_TYPES, StoredTensor, byte_count
from gemlet.model.spec import ModelSpec, layer_of

Shape = tuple[int, ...]

# Our name -> (transformers' name, GGUF's name), each without ".weight".
MODEL_NAMES = {
    "embedding": ("embed_tokens", "token_embd"),
    "final_norm": ("norm", "output_norm"),
    "head": ("lm_head", "output"),
    "per_layer_embedding": ("embed_tokens_per_layer", "per_layer_token_embd"),
    "per_layer_norm": ("per_layer_projection_norm", "per_layer_proj_norm"),
    "per_layer_in": ("per_layer_model_projection", "per_layer_model_proj"),
    "altup_in": ("altup_projections", "altup_proj"),
    "altup_out": ("altup_unembed_projections", "altup_unembd_proj"),
}
LAYER_NAMES = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "qkv": ("self_attn.qkv_proj", "attn_qkv"),
    "q_bias": ("self_attn.q_proj.bias", "attn_q.bias"),
    "k_bias": ("self_attn.k_proj.bias", "attn_k.bias"),
    "v_bias": ("self_attn.v_proj.bias", "attn_v.bias"),
    "qkv_bias": ("self_attn.qkv_proj.bias", "attn_qkv.bias"),
    "o": ("self_attn.o_proj", "attn_output"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "post_attention_norm": ("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "post_mlp_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
    "scale": ("layer_scalar", "layer_output_scale"),
    "post_dense_norm": ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "router_gain": ("router.scale", "ffn_gate_inp.scale"),
    "router": ("router.proj", "ffn_gate_inp"),
    "expert_gain": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "experts_norm": ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    "experts_gate": ("experts.gate_proj", "ffn_gate_exps"),
    "experts_up": ("experts.up_proj", "ffn_up_exps"),
    "experts_gate_up": ("experts.gate_up_proj", "ffn_gate_up_exps"),
    "experts_down": ("experts.down_proj", "ffn_down_exps"),
    "post_experts_norm": ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "per_layer_gate": ("per_layer_input_gate", "inp_gate"),
    "per_layer_out": ("per_layer_projection", "proj"),
    "post_per_layer_norm": ("post_per_layer_input_norm", "post_norm"),
    "altup_router_norm": ("altup.router_norm", "altup_router_norm"),
    "altup_router": ("altup.modality_router", "altup_router"),
    "altup_predict": ("altup.prediction_coefs", "altup_predict_coef"),
    "altup_correct": ("altup.correction_coefs", "altup_correct_coef"),
    "altup_gain": ("altup.correct_output_scale", "altup_correct_scale"),
    "laurel_in": ("laurel.linear_left", "laurel_l"),
    "laurel_out": ("laurel.linear_right", "laurel_r"),
    "laurel_norm": ("laurel.post_laurel_norm", "laurel_post_norm"),
}

# The text decoder's place in plain models, in the hub's multimodal ones and in those that transformers saved.
PREFIXES = (
    "model.",
    "language_model.model.",
    "model.language_model.",
    "model.language_model.model.",
    "language_model.",
    "",
)
HEADS = ("lm_head.weight", "language_model.lm_head.weight", "model.language_model.lm_head.weight")
# transformers holds these as bare parameters, not as the `weight` of a module.
_BARE_PARAMETERS = ("scale", "router_gain", "expert_gain", "experts_gate_up", "experts_down", "altup_gain")


def gguf_weights(spec: ModelSpec, tensors: Mapping[str, StoredTensor], source: str) -> dict[str, StoredTensor]:
    return _Reader(spec, tensors, {}, source, None).read()


def safetensors_weights(spec: ModelSpec, files: Safetensors, source: str) -> tuple[ModelSpec, dict[str, StoredTensor]]:
    """The spec comes back untied if the files hold a head of their own, as after a fine-tune that trained it."""
    names = files.tensors.keys() | files.other_types.keys()
    prefix = _decoder_prefix(names)
    embedding = files.tensors.get(prefix + "embed_tokens.weight")
    head = next((files.tensors[name] for name in HEADS if name in files.tensors), None)
    if embedding and head and not _look_equal(embedding, head):
        spec = replace(spec, tied_head=False)
    return spec, _Reader(spec, files.tensors, files.other_types, source, prefix).read()


def name_in_format(names: tuple[str, str], is_gguf: bool) -> str:
    hf_name, gguf_name = names
    return gguf_name if is_gguf else hf_name


def _decoder_prefix(names: Container[str]) -> str:
    return next((prefix for prefix in PREFIXES if prefix + "embed_tokens.weight" in names), "model.")


def _shift(spec: ModelSpec, name: str, is_gguf: bool) -> float:
    """What to add to a weight's stored values. GGUF's converter has already added it."""
    return spec.family.hf.norm_offset if name.endswith("norm") and not is_gguf else 0.0


def _is_interleaved(spec: ModelSpec, role: str, is_gguf: bool) -> bool:
    return is_gguf and spec.family.gguf.interleaved_rope and role in ("q", "k")


def _layer_stem(spec: ModelSpec, role: str, is_gguf: bool) -> str:
    if role == "mlp_norm" and not is_gguf and not spec.post_norms:
        role = "post_attention_norm"  # with two norms a layer, transformers calls the MLP's this
    return name_in_format(LAYER_NAMES[role], is_gguf)


def _look_equal(a: StoredTensor, b: StoredTensor) -> bool:
    """Compares 4 KB at each of 64 places, which is enough because training a head changes every row of it."""
    if (a.type, a.shape) != (b.type, b.shape):
        return False
    count = min(a.nbytes, 4096)
    starts = [(a.nbytes - count) * place // 63 for place in range(64)]
    return all(a.file.read(a.offset + at, count) == b.file.read(b.offset + at, count) for at in starts)


class _Reader:
    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, StoredTensor],
        other_types: Mapping[str, str],
        source: str,
        prefix: str | None,  # of the decoder in safetensors; None for GGUF
    ) -> None:
        self.spec, self.tensors, self.other_types, self.source = spec, tensors, other_types, source
        self.is_gguf, self.prefix = prefix is None, prefix or ""
        self.layer_prefix = "blk." if self.is_gguf else self.prefix + "layers."
        self.used: set[str] = set()

    def read(self) -> dict[str, StoredTensor]:
        weights = {}
        for name, shape in self.spec.shapes().items():
            if name.startswith("layers."):
                _, index, part = name.split(".")
                tensor = self.layer_weight(int(index), part, shape)
            else:
                tensor = self.model_weight(name, shape)
            weights[name] = replace(tensor, shift=_shift(self.spec, name, self.is_gguf))
        self.refuse_leftovers()
        return weights

    def model_weight(self, name: str, shape: Shape) -> StoredTensor:
        name, _, stream = name.partition(".")
        stored = self.model_name(name)
        if stream and self.spec.altup:
            if not self.is_gguf:
                return self.take(f"{stored}.{int(stream) - 1}", shape)
            stacked = self.take(stored, (self.spec.altup.streams - 1, *shape))
            return stacked.from_row((int(stream) - 1) * shape[0], shape)
        if name == "head" and not self.is_gguf:
            return self.take(next((head for head in HEADS if self.find(head)), "lm_head"), shape)
        if name == "per_layer_embedding" and self.is_gguf:
            return self.take(stored, (self.tensors[stored + ".weight"].shape[0], shape[1])).from_row(0, shape)
        return self.take(stored, shape)

    def layer_weight(self, index: int, name: str, shape: Shape) -> StoredTensor:
        if name == "per_layer_in":
            whole = self.take(self.model_name(name), (len(self.spec.layers) * shape[0], shape[1]))
            return whole.from_row(index * shape[0], shape)
        if name in ("experts_gate", "experts_up") and self.find(fused := self.layer_name(index, "experts_gate_up")):
            count, ffn, width = shape
            both = self.take(fused, (count, 2 * ffn, width))
            half = both.from_row(ffn if name == "experts_up" else 0, shape)
            return replace(half, expert_stride=2 * ffn * both.row_bytes)
        if name.removesuffix("_bias") in ("q", "k", "v"):
            return self.projection(index, name, shape)
        return self.take(self.layer_name(index, name), shape)

    def projection(self, index: int, name: str, shape: Shape) -> StoredTensor:
        """Q, K or V, or the bias of one. A file may hold all three as one tensor."""
        layer = self.spec.layers[index]
        if self.find(fused := self.layer_name(index, "qkv_bias" if name.endswith("_bias") else "qkv")):
            queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
            whole = self.take(fused, (queries + 2 * keys, *shape[1:]))
            before = {"q": 0, "k": queries, "v": queries + keys}[name[0]]
            tensor = replace(whole, offset=whole.offset + byte_count(whole.type, (before, *shape[1:])), shape=shape)
        else:
            tensor = self.take(self.layer_name(index, name), shape)
        if _is_interleaved(self.spec, name, self.is_gguf):
            return replace(tensor, interleaved_heads=shape[0] // layer.head_dim)
        return tensor

    def model_name(self, name: str) -> str:
        return self.prefix + name_in_format(MODEL_NAMES[name], self.is_gguf)

    def layer_name(self, index: int, name: str) -> str:
        return f"{self.layer_prefix}{index}.{_layer_stem(self.spec, name, self.is_gguf)}"

    def find(self, stem: str) -> str | None:
        return next(
            (name for name in (stem + ".weight", stem) if name in self.tensors or name in self.other_types), None
        )

    def take(self, stem: str, shape: Shape) -> StoredTensor:
        if not (name := self.find(stem)):
            raise CheckpointError(f"{self.source} lacks the tensor {stem}.")
        if name in self.other_types:
            raise CheckpointError(
                f"{self.source} stores {name} in tensor type {quoted(self.other_types[name])}, but safetensors must be "
                "F32, F16 or BF16; for a quantised model use a GGUF file."
            )
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self.source} has {name} of shape {list(tensor.shape)}, but its settings call for {list(shape)}."
            )
        if len(shape) == 1 and tensor.type not in FLOAT_TYPES:
            raise CheckpointError(f"{self.source} stores the vector {name} as {tensor.type}, not as floats.")
        self.used.add(name)
        return tensor

    def refuse_leftovers(self) -> None:
        """A tensor in a layer that the decoder never reads, such as a bias, would mean wrong answers in silence."""
        for index, layer in enumerate(self.spec.layers):
            if layer.kv_source != index:
                self.used |= {self.layer_name(index, name) + ".weight" for name in ("k", "v", "k_norm")}
        for name in [*self.tensors, *self.other_types]:
            if name.startswith(self.layer_prefix) and name not in self.used and not name.endswith("inv_freq"):
                raise CheckpointError(
                    f"{self.source} has the tensor {quoted(name)}, which is no part of the model that its settings "
                    "describe, such as an added bias or layer."
                )


class RowRange(NamedTuple):
    weight: str | None  # a name of `ModelSpec.shapes`, or None for zeros
    first: int
    rows: int


@dataclass(frozen=True)
class PlannedTensor:
    name: str  # in the file
    role: str  # a key of MODEL_NAMES or LAYER_NAMES
    layer: int | None
    shape: tuple[int, ...]
    runs: tuple[RowRange, ...]  # what fills it, in order
    shift: float = 0.0  # the file holds each value less this
    interleaved: bool = False  # the file keeps the two rows of each RoPE pair side by side


def plan_tensors(
    spec: ModelSpec, stored: Mapping[str, StoredTensor], source_names: Container[str], *, gguf: bool
) -> list[PlannedTensor]:
    """Safetensors keep the place that the decoder has among `source_names`, which may be a multimodal model's."""
    return list(_Planner(spec, stored, source_names, gguf).tensors())


def head_rows(spec: ModelSpec, weight: str) -> int:
    """How many rows of `weight` a format may reorder among themselves."""
    layer = layer_of(weight)
    if layer is not None and _is_interleaved(spec, weight.rpartition(".")[2], is_gguf=True):
        return spec.layers[layer].head_dim
    return 1


class _Planner:
    def __init__(self, spec: ModelSpec, stored: Mapping[str, StoredTensor], names: Container[str], gguf: bool) -> None:
        self.spec, self.gguf, self.stored, self.shapes = spec, gguf, stored, spec.shapes()
        self.prefix = "" if gguf else _decoder_prefix(names)
        self.head = "output.weight" if gguf else next((name for name in HEADS if name in names), HEADS[0])

    def tensors(self) -> Iterator[PlannedTensor]:
        spec = self.spec
        for name in self.shapes:
            if name in MODEL_NAMES:
                yield self.model_tensor(name)
        if spec.per_layer_width:
            parts = [f"layers.{index}.per_layer_in" for index in range(len(spec.layers))]
            yield self.planned(
                "per_layer_in", None, (len(parts) * spec.per_layer_width, spec.width), self.whole(*parts)
            )
        for role in ("altup_in", "altup_out"):
            yield from self.streams(role)
        for index in range(len(spec.layers)):
            yield from self.layer(index)

    def model_tensor(self, name: str) -> PlannedTensor:
        shape, runs = self.shapes[name], self.whole(name)
        # llama.cpp wants a row for every token, also for Gemma 3n's media tokens.
        if name == "per_layer_embedding" and self.gguf and (missing := self.spec.vocab_size - shape[0]) > 0:
            shape, runs = (self.spec.vocab_size, shape[1]), (*runs, RowRange(None, 0, missing))
        return self.planned(name, None, shape, runs)

    def streams(self, role: str) -> Iterator[PlannedTensor]:
        parts, square = [name for name in self.shapes if name.startswith(role + ".")], (self.spec.width,) * 2
        if not self.gguf:
            for index, part in enumerate(parts):
                name = f"{self.prefix}{MODEL_NAMES[role][0]}.{index}.weight"
                yield PlannedTensor(name, role, None, square, self.whole(part))
        elif parts:
            yield self.planned(role, None, (len(parts), *square), self.whole(*parts))

    def layer(self, index: int) -> Iterator[PlannedTensor]:
        prefix = f"layers.{index}."
        roles = {name.removeprefix(prefix): shape for name, shape in self.shapes.items() if name.startswith(prefix)}
        roles.pop("per_layer_in", None)
        halves = prefix + "experts_gate", prefix + "experts_up"
        # GGUF also allows them apart, which spares requantising one to the other's type.
        if self.spec.experts and (not self.gguf or len({self.stored[half].type for half in halves}) == 1):
            count, ffn, width = roles.pop("experts_gate")
            del roles["experts_up"]
            runs = tuple(RowRange(half, expert * ffn, ffn) for expert in range(count) for half in halves)
            yield self.planned("experts_gate_up", index, (count, 2 * ffn, width), runs)
        for role, shape in roles.items():
            yield self.planned(role, index, shape, self.whole(prefix + role))
        source = self.spec.layers[index].kv_source
        if self.gguf and self.spec.family.gguf.needs_unread_kv and source != index:
            for role in ("k", "v", "k_norm"):  # llama.cpp never reads these, but refuses a file without them
                shape = self.shapes[f"layers.{source}.{role}"]
                yield self.planned(role, index, shape, (RowRange(None, 0, math.prod(shape[:-1])),))

    def whole(self, *weights: str) -> tuple[RowRange, ...]:
        return tuple(RowRange(weight, 0, math.prod(self.shapes[weight][:-1])) for weight in weights)

    def planned(
        self, role: str, layer: int | None, shape: tuple[int, ...], runs: tuple[RowRange, ...]
    ) -> PlannedTensor:
        shift, interleaved = _shift(self.spec, role, self.gguf), _is_interleaved(self.spec, role, self.gguf)
        return PlannedTensor(self.name(role, layer), role, layer, shape, runs, shift, interleaved)

    def name(self, role: str, layer: int | None) -> str:
        if layer is None:
            if role == "head":
                return self.head
            return f"{self.prefix}{name_in_format(MODEL_NAMES[role], self.gguf)}.weight"
        stem = _layer_stem(self.spec, role, self.gguf)
        bare = stem.endswith((".bias", ".scale")) or (not self.gguf and role in _BARE_PARAMETERS)
        name = f"blk.{layer}.{stem}" if self.gguf else f"{self.prefix}layers.{layer}.{stem}"
        return name if bare else name + ".weight"

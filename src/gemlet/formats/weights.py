"""From the tensors in a file to the weights of `ModelSpec.shapes`: names, slices and shifts, but never a copy."""

from collections.abc import Mapping
from dataclasses import replace

from gemlet.errors import CheckpointError
from gemlet.formats.files import quoted
from gemlet.formats.hf.safetensors import Safetensors
from gemlet.formats.tensor_names import HEADS, LAYER_NAMES, MODEL_NAMES, PREFIXES
from gemlet.formats.tensors import FLOAT_TYPES, StoredTensor
from gemlet.model.spec import ModelSpec

Shape = tuple[int, ...]


def gguf_weights(spec: ModelSpec, tensors: Mapping[str, StoredTensor], source: str) -> dict[str, StoredTensor]:
    return _Binder(spec, tensors, {}, source, None).bind()


def safetensors_weights(spec: ModelSpec, files: Safetensors, source: str) -> tuple[ModelSpec, dict[str, StoredTensor]]:
    """The spec comes back untied if the files hold a head of their own, as after a fine-tune that trained it."""
    names = files.tensors.keys() | files.other_types.keys()
    prefix = next((prefix for prefix in PREFIXES if prefix + "embed_tokens.weight" in names), "model.")
    embedding = files.tensors.get(prefix + "embed_tokens.weight")
    head = next((files.tensors[name] for name in HEADS if name in files.tensors), None)
    if embedding and head and not _look_equal(embedding, head):
        spec = replace(spec, tied_head=False)
    return spec, _Binder(spec, files.tensors, files.other_types, source, prefix).bind()


def _look_equal(a: StoredTensor, b: StoredTensor) -> bool:
    """Judged by 4 KB at 64 places, to leave gigabytes unread: training a head moves every row of it."""
    if (a.type, a.shape) != (b.type, b.shape):
        return False
    count = min(a.nbytes, 4096)
    starts = [(a.nbytes - count) * place // 63 for place in range(64)]
    return all(a.file.read(a.offset + at, count) == b.file.read(b.offset + at, count) for at in starts)


class _Binder:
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

    def bind(self) -> dict[str, StoredTensor]:
        weights = {}
        # GGUF's converter has already added the 1.
        shifted = not self.is_gguf and self.spec.family in ("gemma1", "gemma2", "gemma3")
        for name, shape in self.spec.shapes().items():
            if name.startswith("layers."):
                _, index, part = name.split(".")
                tensor = self.layer_weight(int(index), part, shape)
            else:
                tensor = self.model_weight(name, shape)
            weights[name] = replace(tensor, shift=1.0) if shifted and name.endswith("norm") else tensor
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
        if name in ("q", "k", "v"):
            return self.projection(index, name, shape)
        if name == "mlp_norm" and not self.is_gguf and not self.spec.post_norms:
            name = "post_attention_norm"  # with two norms a layer, transformers calls the MLP's this
        return self.take(self.layer_name(index, name), shape)

    def projection(self, index: int, name: str, shape: Shape) -> StoredTensor:
        layer = self.spec.layers[index]
        if self.find(fused := self.layer_name(index, "qkv")):
            queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
            whole = self.take(fused, (queries + 2 * keys, shape[1]))
            tensor = whole.from_row({"q": 0, "k": queries, "v": queries + keys}[name], shape)
        else:
            tensor = self.take(self.layer_name(index, name), shape)
        if self.is_gguf and self.spec.family == "llama" and name != "v":
            return replace(tensor, interleaved_heads=shape[0] // layer.head_dim)
        return tensor

    def model_name(self, name: str) -> str:
        return self.prefix + MODEL_NAMES[name][self.is_gguf]

    def layer_name(self, index: int, name: str) -> str:
        return f"{self.layer_prefix}{index}.{LAYER_NAMES[name][self.is_gguf]}"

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
                    "describe (gemlet runs no biases or added layers)."
                )

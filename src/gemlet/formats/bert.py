"""BERT's settings and tensors, from safetensors or GGUF. RoBERTa differs only in where its positions start."""

from collections.abc import Mapping

from gemlet.errors import CheckpointError
from gemlet.formats import spec_rules
from gemlet.formats.fields import Fields
from gemlet.formats.files import quoted
from gemlet.formats.tensors import FLOAT_TYPES, StoredTensor
from gemlet.formats.weights import name_in_format
from gemlet.model.embedding import BertSpec

Tensors = Mapping[str, StoredTensor]

# Our name -> (transformers' name, GGUF's name), each without ".weight" or ".bias".
_NAMES = {
    "embedding": ("embeddings.word_embeddings", "token_embd"),
    "positions": ("embeddings.position_embeddings", "position_embd"),
    "token_types": ("embeddings.token_type_embeddings", "token_types"),
    "embedding_norm": ("embeddings.LayerNorm", "token_embd_norm"),
    "layers": ("encoder.layer", "blk"),
    "q": ("attention.self.query", "attn_q"),
    "k": ("attention.self.key", "attn_k"),
    "v": ("attention.self.value", "attn_v"),
    "o": ("attention.output.dense", "attn_output"),
    "attention_norm": ("attention.output.LayerNorm", "attn_output_norm"),
    "up": ("intermediate.dense", "ffn_up"),
    "down": ("output.dense", "ffn_down"),
    "mlp_norm": ("output.LayerNorm", "layer_output_norm"),
}


def bert_from_config(config: Fields, stored: Tensors) -> tuple[BertSpec, dict[str, StoredTensor]]:
    if (activation := config.text("hidden_act", "gelu")) not in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
        config.unsupported(f"the activation {quoted(activation)}")
    if config.text("position_embedding_type", "absolute") != "absolute" or config.flag("is_decoder"):
        config.unsupported("a BERT with relative positions or causal attention")
    if config.has("auto_map"):
        config.unsupported("a model with code of its own (auto_map)")
    unused = 0 if config.text("model_type") == "bert" else config.integer("pad_token_id", 1, low=0) + 1
    spec = BertSpec(
        vocab_size=config.integer("vocab_size"),
        width=config.integer("hidden_size"),
        context=config.integer("max_position_embeddings", low=unused + 1) - unused,
        layers=config.integer("num_hidden_layers", high=spec_rules.MAX_LAYERS),
        heads=config.integer("num_attention_heads"),
        ffn=config.integer("intermediate_size"),
        eps=config.number("layer_norm_eps", 1e-12, low=1e-30, high=1),
    )
    bare = {name.removeprefix("bert.").removeprefix("roberta."): tensor for name, tensor in stored.items()}
    return spec, _weights(spec, bare, config, unused, is_gguf=False)


def bert_from_gguf(keys: Fields, stored: Tensors) -> tuple[BertSpec, dict[str, StoredTensor]]:
    """The converter has dropped the positions that RoBERTa leaves unused."""
    table = stored.get("token_embd.weight")
    spec = BertSpec(
        vocab_size=table.shape[0] if table else 0,
        width=keys.integer("embedding_length"),
        context=keys.integer("context_length"),
        layers=keys.integer("block_count", high=spec_rules.MAX_LAYERS),
        heads=keys.integer("attention.head_count"),
        ffn=keys.integer("feed_forward_length"),
        eps=keys.number("attention.layer_norm_epsilon", low=1e-30, high=1),
    )
    return spec, _weights(spec, stored, keys, 0, is_gguf=True)


def _weights(spec: BertSpec, stored: Tensors, fields: Fields, unused: int, *, is_gguf: bool) -> dict[str, StoredTensor]:
    if spec.width % (2 * spec.heads) or spec.width > spec.heads * spec_rules.MAX_HEAD_DIM:
        fields.unsupported(f"{spec.heads} heads over a width of {spec.width}")
    weights = {}
    for name, shape in spec.shapes().items():
        parts = (name_in_format(_NAMES[part], is_gguf) if part in _NAMES else part for part in name.split("."))
        wanted = ".".join(parts) + ("" if name.endswith(".bias") else ".weight")
        tensor, first = stored.get(wanted), unused if name == "positions" else 0
        if tensor and name == "token_types" and len(tensor.shape) == 1:  # GGUF drops an axis of one row
            tensor = tensor.from_row(0, (1, *tensor.shape))
        if tensor and name in ("positions", "token_types") and tensor.shape[0] >= first + shape[0]:
            tensor = tensor.from_row(first, (shape[0], *tensor.shape[1:]))
        if not tensor or tensor.shape != shape or (len(shape) == 1 and tensor.type not in FLOAT_TYPES):
            raise CheckpointError(f"{fields.source} calls for a tensor {wanted} of shape {list(shape)}, and has none.")
        weights[name] = tensor
    return weights

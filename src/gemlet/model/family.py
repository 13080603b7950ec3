"""One record for each family of models: all that its files leave unsaid.

A `ModelSpec` describes one model, and is all that the decoder reads. A `Family` tells the readers and writers how to
get between that spec and the files, and tells the tokenizer and the chat format what the family's models expect.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, Literal

Activation = Literal["gelu", "silu"]  # GELU is always the tanh form
ImageAttention = Literal["causal", "local", "all"]  # the layers in which an image's tokens see ahead
# Gemma 3's tower, Gemma 4's, and Gemma 4 12B's projection of patches with no tower between.
VisionKind = Literal["siglip", "gemma4", "direct"]


class Feature(Flag):
    """What a family adds to Llama's decoder. A reader looks for a feature's settings only if the family has it."""

    NONE = 0

    # Every model of the family has these.
    SCALED_EMBEDDING = auto()  # embeddings are multiplied by the root of the width
    POST_NORMS = auto()  # attention and MLP outputs are normed before they join the residual
    QK_NORM = auto()
    V_NORM = auto()
    QKV_BIAS = auto()
    LOCAL_ROPE = auto()  # local layers have a RoPE base of their own, and are never stretched
    LAYER_SCALE = auto()  # a stored scalar multiplies each layer's output
    ALTUP = auto()  # several residual streams, and a low-rank path beside attention
    # Global layers have larger heads, rotate only a part of each and may use keys as values. The last layer is one.
    WIDE_GLOBAL_HEADS = auto()
    NO_PER_LAYER_TABLE = auto()  # per-layer embeddings are only a projection of the token's embedding
    BIDIRECTIONAL = auto()  # a token sees ahead too, so the model embeds text and cannot write any

    # A model's files say whether it uses these.
    ATTENTION_CAP = auto()
    LOGIT_CAP = auto()
    SPARSE_GATES = auto()  # some MLPs zero all but their largest gates
    SHARED_KV = auto()  # the last layers read the keys and values of earlier ones
    DOUBLE_WIDE_MLP = auto()  # in the layers that share keys and values
    PER_LAYER_EMBEDDINGS = auto()
    EXPERTS = auto()


@dataclass(frozen=True)
class Architecture:
    """The decoder's maths."""

    features: Feature = Feature.NONE
    activation: Activation = "silu"
    # Attention scores are divided by the root of the head size, by that of a number in the config, or not at all.
    query_scaling: Literal["head size", "configured", "none"] = "head size"
    # Which layers have a sliding window, where a file does not list them.
    local_layers: Literal["none", "periodic", "upper", "all"] = "none"
    global_period: int = 1  # of "periodic": every this many layers, one is global


@dataclass(frozen=True)
class HfTraits:
    """How transformers saves the family."""

    model_class: str
    # `model_type` -> what transformers takes for a key that is left out, as hub configs often do. The first is written.
    model_types: Mapping[str, Mapping[str, Any]]
    activation_key: str = "hidden_act"
    activation_aliases: Mapping[str, str] = field(default_factory=dict)
    period_key: str | None = None  # a key that overrides `global_period`
    norm_offset: float = 0.0  # 1 if norms are stored as w and multiply by 1 + w


@dataclass(frozen=True)
class GgufTraits:
    """How llama.cpp's converter writes the family, and what llama.cpp demands of a file."""

    architecture: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys left out, named without the architecture
    interleaved_rope: bool = False  # the rows of Q and K are reordered so that each RoPE pair lies side by side
    rope_divisors: Literal["unread", "optional", "required"] = "unread"  # the tensor `rope_freqs`
    allows_untied_head: bool = True
    needs_window_pattern: bool = False  # the local layers are listed even when they follow `global_period`
    needs_unread_kv: bool = False  # layers that share keys and values still have tensors for them
    # No key holds these three.
    width_scaled_depth: int | None = None  # the model with so many layers divides scores by the root of width / heads
    kv_owners: int | None = None  # layers that write keys and values, if the file does not say how many share them
    per_layer_rows: int | None = None  # past this, the converter pads the per-layer table with zeros


@dataclass(frozen=True)
class VocabularyTraits:
    """The rules for splitting text are in a model's own files. This is what they get wrong or leave out."""

    # Google's vocabulary, whatever a file calls it: no space goes before the text, and a BOS always does.
    is_gemma: bool = False
    gguf_merges: bool = False  # llama.cpp reads it as a list of merges, not as sentencepiece scores
    reserved_as_text: bool = False  # the model never uses its <unusedN> tokens, so GGUF need not mark them as controls


@dataclass(frozen=True)
class ChatTraits:
    """The family's turns, from which a template is made for a model that has none."""

    turn_markers: tuple[str, str]  # before a turn's role, and after its text
    assistant_role: str = "assistant"
    system_role: str = "system"  # "user" if the system prompt opens the first user turn
    markers_optional: bool = False  # only some of the family's vocabularies have the markers
    thinking_token: str | None = None  # at the start of the system turn, it turns thinking on
    tool_dialect: Literal["json", "functiongemma", "gemma4"] = "json"  # of the family's models that have tool tokens


@dataclass(frozen=True)
class ImageTraits:
    """Of a family that was released with image encoders."""

    encoders: tuple[VisionKind, ...]  # those that gemlet runs
    markers: tuple[str, str]  # the tokens before and after an image's
    marker_ids: Mapping[str, int] = field(default_factory=dict)  # their keys in config.json, with the defaults
    attention: ImageAttention = "causal"  # "local" holds only for the models whose files ask for it
    text_only_widths: tuple[int, ...] = ()  # of the sizes that were released without an encoder


@dataclass(frozen=True)
class Family:
    name: str  # part of every fingerprint, so it can never change
    title: str = field(compare=False, repr=False)  # for messages
    architecture: Architecture = field(compare=False, repr=False)
    hf: HfTraits = field(compare=False, repr=False)
    gguf: GgufTraits = field(compare=False, repr=False)
    vocabulary: VocabularyTraits = field(compare=False, repr=False)
    chat: ChatTraits = field(compare=False, repr=False)
    images: ImageTraits | None = field(default=None, compare=False, repr=False)

    def has(self, feature: Feature) -> bool:
        return feature in self.architecture.features


# fmt: off
_GEMMA_DEFAULTS = {
    "vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": True,
}
_GEMMA1_DEFAULTS = _GEMMA_DEFAULTS | {
    "hidden_size": 3072, "intermediate_size": 24_576, "num_hidden_layers": 28, "num_attention_heads": 16,
    "num_key_value_heads": 16,
}
_GEMMA2_DEFAULTS = _GEMMA_DEFAULTS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_GEMMA3_DEFAULTS = _GEMMA_DEFAULTS | {"vocab_size": 262_208, "max_position_embeddings": 131_072}
_GEMMA3N_DEFAULTS = _GEMMA_DEFAULTS | {
    "vocab_size": 262_400, "hidden_size": 2048, "intermediate_size": 16_384, "num_hidden_layers": 35,
    "num_key_value_heads": 2, "max_position_embeddings": 32_768, "sliding_window": 512, "final_logit_softcapping": 30,
    "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 15,
}
_GEMMA4_DEFAULTS = _GEMMA_DEFAULTS | {
    "vocab_size": 262_144, "num_hidden_layers": 30, "max_position_embeddings": 131_072, "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
}
_GEMMA4_UNIFIED_DEFAULTS = _GEMMA4_DEFAULTS | {
    "max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_EMBEDDING_GEMMA2_DEFAULTS = _GEMMA4_DEFAULTS | {
    "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 262_144, "hidden_size_per_layer_input": 512,
    "rope_parameters": {"full_attention": {"rope_theta": 1e6}},
}
_LLAMA_DEFAULTS = {
    "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048,
}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32, "max_position_embeddings": 32_768,
    "sliding_window": 4096, "max_window_layers": 28,
}
# fmt: on

_GEMMA_VOCABULARY = VocabularyTraits(is_gemma=True)
_GEMMA_CHAT = ChatTraits(
    ("<start_of_turn>", "<end_of_turn>"), assistant_role="model", system_role="user", tool_dialect="functiongemma"
)
_CHATML = ChatTraits(("<|im_start|>", "<|im_end|>"), markers_optional=True)
_SINCE_GEMMA2 = Feature.SCALED_EMBEDDING | Feature.POST_NORMS | Feature.LOGIT_CAP
_SINCE_GEMMA3 = _SINCE_GEMMA2 | Feature.QK_NORM | Feature.LOCAL_ROPE
_SINCE_GEMMA3N = _SINCE_GEMMA3 | Feature.V_NORM | Feature.SHARED_KV | Feature.PER_LAYER_EMBEDDINGS

GEMMA1 = Family(
    name="gemma1",
    title="Gemma 1",
    architecture=Architecture(Feature.SCALED_EMBEDDING, activation="gelu"),
    hf=HfTraits(
        "GemmaForCausalLM",
        {"gemma": _GEMMA1_DEFAULTS},
        activation_aliases={"gelu": "gelu_pytorch_tanh"},  # the official configs say one and mean the other
        norm_offset=1.0,
    ),
    gguf=GgufTraits("gemma", allows_untied_head=False),
    vocabulary=_GEMMA_VOCABULARY,
    chat=_GEMMA_CHAT,
)

GEMMA2 = Family(
    name="gemma2",
    title="Gemma 2",
    architecture=Architecture(
        _SINCE_GEMMA2 | Feature.ATTENTION_CAP,
        activation="gelu",
        query_scaling="configured",
        local_layers="periodic",
        global_period=2,
    ),
    hf=HfTraits("Gemma2ForCausalLM", {"gemma2": _GEMMA2_DEFAULTS}, activation_key="hidden_activation", norm_offset=1.0),
    gguf=GgufTraits(
        "gemma2",
        {"attention.sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        allows_untied_head=False,
        width_scaled_depth=46,
    ),
    vocabulary=_GEMMA_VOCABULARY,
    chat=_GEMMA_CHAT,
)

GEMMA3 = Family(
    name="gemma3",
    title="Gemma 3",
    architecture=Architecture(
        _SINCE_GEMMA3, activation="gelu", query_scaling="configured", local_layers="periodic", global_period=6
    ),
    hf=HfTraits(
        "Gemma3ForCausalLM",
        {"gemma3_text": _GEMMA3_DEFAULTS},
        activation_key="hidden_activation",
        period_key="sliding_window_pattern",
        norm_offset=1.0,
    ),
    gguf=GgufTraits("gemma3", {"attention.sliding_window": 0}, width_scaled_depth=62),
    vocabulary=_GEMMA_VOCABULARY,
    chat=_GEMMA_CHAT,
    images=ImageTraits(
        encoders=("siglip",),
        markers=("<start_of_image>", "<end_of_image>"),
        marker_ids={"boi_token_index": 255_999, "eoi_token_index": 256_000},
        attention="all",
        text_only_widths=(640, 1152),  # 270M and 1B
    ),
)

GEMMA3N = Family(
    name="gemma3n",
    title="Gemma 3n",
    architecture=Architecture(
        _SINCE_GEMMA3N | Feature.ALTUP | Feature.SPARSE_GATES,
        activation="gelu",
        query_scaling="none",
        local_layers="periodic",
        global_period=5,
    ),
    hf=HfTraits("Gemma3nForCausalLM", {"gemma3n_text": _GEMMA3N_DEFAULTS}, activation_key="hidden_activation"),
    gguf=GgufTraits(
        "gemma3n",
        {"final_logit_softcapping": 30, "embedding_length_per_layer_input": 256},
        needs_window_pattern=True,
        needs_unread_kv=True,
        kv_owners=20,
        per_layer_rows=262_144,
    ),
    vocabulary=_GEMMA_VOCABULARY,
    chat=_GEMMA_CHAT,
    images=ImageTraits(encoders=(), markers=("<start_of_image>", "<end_of_image>")),
)

GEMMA4 = Family(
    name="gemma4",
    title="Gemma 4",
    architecture=Architecture(
        _SINCE_GEMMA3N | Feature.WIDE_GLOBAL_HEADS | Feature.LAYER_SCALE | Feature.DOUBLE_WIDE_MLP | Feature.EXPERTS,
        activation="gelu",
        query_scaling="none",
        local_layers="periodic",
        global_period=6,
    ),
    hf=HfTraits(
        "Gemma4ForCausalLM",
        {"gemma4_text": _GEMMA4_DEFAULTS, "gemma4_unified_text": _GEMMA4_UNIFIED_DEFAULTS},
        activation_key="hidden_activation",
    ),
    gguf=GgufTraits("gemma4", rope_divisors="required", needs_window_pattern=True),
    vocabulary=VocabularyTraits(is_gemma=True, gguf_merges=True, reserved_as_text=True),
    chat=ChatTraits(("<|turn>", "<turn|>"), assistant_role="model", thinking_token="<|think|>", tool_dialect="gemma4"),
    images=ImageTraits(
        encoders=("gemma4", "direct"),
        markers=("<|image>", "<image|>"),
        marker_ids={"boi_token_id": 255_999, "eoi_token_id": 258_882},
        attention="local",
    ),
)

LLAMA = Family(
    name="llama",
    title="Llama",
    architecture=Architecture(),
    hf=HfTraits("LlamaForCausalLM", {"llama": _LLAMA_DEFAULTS}),
    gguf=GgufTraits("llama", interleaved_rope=True, rope_divisors="optional"),
    vocabulary=VocabularyTraits(),
    chat=_CHATML,
)

# llama.cpp's converter writes Mistral as Llama, so such a file is read as one, and the two must chat alike.
MISTRAL = replace(
    LLAMA,
    name="mistral",
    title="Mistral",
    architecture=Architecture(local_layers="all"),
    hf=HfTraits("MistralForCausalLM", {"mistral": _MISTRAL_DEFAULTS, "ministral": _MISTRAL_DEFAULTS}),
)

QWEN2 = Family(
    name="qwen2",
    title="Qwen2",
    architecture=Architecture(Feature.QKV_BIAS, local_layers="upper"),
    hf=HfTraits("Qwen2ForCausalLM", {"qwen2": _QWEN_DEFAULTS}),
    gguf=GgufTraits("qwen2"),
    vocabulary=VocabularyTraits(),
    chat=_CHATML,
)

QWEN3 = Family(
    name="qwen3",
    title="Qwen3",
    architecture=Architecture(Feature.QK_NORM, local_layers="upper"),
    hf=HfTraits("Qwen3ForCausalLM", {"qwen3": _QWEN_DEFAULTS | {"head_dim": 128}}),
    gguf=GgufTraits("qwen3"),
    vocabulary=VocabularyTraits(),
    chat=_CHATML,
)

FAMILIES = {family.name: family for family in (GEMMA1, GEMMA2, GEMMA3, GEMMA3N, GEMMA4, LLAMA, MISTRAL, QWEN2, QWEN3)}

EMBEDDING_GEMMA = replace(
    GEMMA3,
    name="embeddinggemma",
    title="EmbeddingGemma",
    architecture=replace(GEMMA3.architecture, features=_SINCE_GEMMA3 | Feature.BIDIRECTIONAL),
    gguf=GgufTraits("gemma-embedding"),
    images=None,
)

_EMBEDDING_GEMMA2_FEATURES = Feature.BIDIRECTIONAL | Feature.NO_PER_LAYER_TABLE | Feature.WIDE_GLOBAL_HEADS
EMBEDDING_GEMMA2 = replace(
    GEMMA4,
    name="embeddinggemma2",
    title="EmbeddingGemma 2",
    architecture=replace(
        GEMMA4.architecture, features=_SINCE_GEMMA3N | Feature.LAYER_SCALE | _EMBEDDING_GEMMA2_FEATURES
    ),
    hf=HfTraits(
        "EmbeddingGemma2TextModel",
        {"embedding_gemma2_text": _EMBEDDING_GEMMA2_DEFAULTS},
        activation_key="hidden_activation",
    ),
    gguf=GgufTraits("gemma-embedding2"),
    images=None,
)

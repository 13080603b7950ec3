"""The shapes of Google's releases, for planning when neither their files nor the hub are at hand."""

from typing import Any

from gemlet.formats import spec_from_config
from gemlet.model.spec import ModelSpec
from gemlet.model.vision import VisionSpec

_KEYS = (
    "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "sliding_window", "max_position_embeddings",
)  # fmt: skip


def _every(period: int, layers: int) -> list[str]:
    return ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(layers)]


def _large(global_kv_heads: int) -> dict[str, Any]:
    return {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": global_kv_heads,
        "use_bidirectional_attention": "vision",
    }


_E2B = {"layer_types": _every(5, 35), "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_SMALL = {"vocab_size": 262_144}

# Alias -> the weight type of the file that it names, the values of `_KEYS`, and other settings that change a size.
RELEASED: dict[str, tuple[str, tuple[Any, ...], dict[str, Any]]] = {
    "gemma-4-e2b": ("Q4_0", ("gemma4", 35, 1536, 6144, 8, 1, 256, 512, 131_072), _E2B),
    "gemma-4-e4b": ("Q4_0", ("gemma4", 42, 2560, 10_240, 8, 2, 256, 512, 131_072), {"num_kv_shared_layers": 18}),
    "gemma-4-12b": ("Q4_0", ("gemma4", 48, 3840, 15_360, 16, 8, 256, 1024, 262_144), _large(1)),
    "gemma-4-26b-a4b": ("Q4_0", ("gemma4", 30, 2816, 2112, 16, 8, 256, 1024, 262_144), _large(2) | _EXPERTS),
    "gemma-4-31b": ("Q4_0", ("gemma4", 60, 5376, 21_504, 32, 16, 256, 1024, 262_144), _large(4)),
    "gemma-3n-e2b": ("Q8_0", ("gemma3n", 30, 2048, 8192, 8, 2, 256, 512, 32_768), {"num_kv_shared_layers": 10}),
    "gemma-3n-e4b": ("Q8_0", ("gemma3n", 35, 2048, 16_384, 8, 2, 256, 512, 32_768), {"num_kv_shared_layers": 15}),
    "gemma-3-270m": ("Q8_0", ("gemma3", 18, 640, 2048, 4, 1, 256, 512, 32_768), _SMALL),
    "gemma-3-1b": ("Q4_K_M", ("gemma3", 26, 1152, 6912, 4, 1, 256, 512, 32_768), _SMALL),
    "gemma-3-4b": ("Q4_0", ("gemma3", 34, 2560, 10_240, 8, 4, 256, 1024, 131_072), {}),
    "gemma-3-12b": ("Q4_0", ("gemma3", 48, 3840, 15_360, 16, 8, 256, 1024, 131_072), {}),
    "gemma-3-27b": ("Q4_K_M", ("gemma3", 62, 5376, 21_504, 32, 16, 128, 1024, 131_072), {}),
    "functiongemma-270m": ("BF16", ("gemma3", 18, 640, 2048, 4, 1, 256, 512, 32_768), _SMALL),
    "gemma-2-2b": ("BF16", ("gemma2", 26, 2304, 9216, 8, 4, 256, 4096, 8192), {}),
    "gemma-2-9b": ("BF16", ("gemma2", 42, 3584, 14_336, 16, 8, 256, 4096, 8192), {}),
    "gemma-2-27b": ("BF16", ("gemma2", 46, 4608, 36_864, 32, 16, 128, 4096, 8192), {}),
    "gemma-1-2b": ("BF16", ("gemma", 18, 2048, 16_384, 8, 1, 256, None, 8192), {}),
    "gemma-1-7b": ("BF16", ("gemma", 28, 3072, 24_576, 16, 16, 256, None, 8192), {}),
    "codegemma-2b": ("Q4_K_M", ("gemma", 18, 2048, 16_384, 8, 1, 256, None, 8192), {}),
    "codegemma-7b": ("Q4_K_M", ("gemma", 28, 3072, 24_576, 16, 16, 256, None, 8192), {}),
    "smollm2-135m": (
        "BF16",
        ("llama", 30, 576, 1536, 9, 3, 64, None, 8192),
        {"vocab_size": 49_152, "tie_word_embeddings": True},
    ),
}


def released(alias: str) -> tuple[ModelSpec, str]:
    """A spec that is right in its sizes only, and the usual weight type."""
    weight_type, values, others = RELEASED[alias]
    return spec_from_config(dict(zip(_KEYS, values, strict=True)) | others, alias), weight_type


def released_tower(text: ModelSpec) -> tuple[VisionSpec, int] | None:
    """The image encoder published with a decoder of this kind, and the tokens of an image by default."""
    encoders = text.family.images.encoders if text.family.images else ()
    if "siglip" in encoders and text.width >= 2560:
        return VisionSpec("siglip", 1152, text.width, 14, 4, 64, 1e-6, 27, 16, 16, 72, 4304), 256
    if "gemma4" not in encoders:
        return None
    if text.per_layer_width:
        return VisionSpec("gemma4", 768, text.width, 16, 3, 10_240, 1e-6, 16, 12, 12, 64, 3072), 280
    if text.width == 3840:
        return VisionSpec("direct", 3840, text.width, 48, 1, 1120, 1e-6), 280
    return VisionSpec("gemma4", 1152, text.width, 16, 3, 10_240, 1e-6, 27, 16, 16, 72, 4304), 280

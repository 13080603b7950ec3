"""Tiny random models of every layout, made by transformers and converted by llama.cpp's own converter.

Widths are multiples of 32, so that the matrices can be quantised, and differ from each other, so that a swapped axis
shows. There are no tokenizers: token ids are below `VOCAB`.
"""

import json
import logging
import sys
import zlib
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np

from tests import downloads

VOCAB = 320
WINDOW = 16
CONTEXT = 2048

# The media markers of the multimodal layouts. Text for them should keep below the first.
IMAGE_START, IMAGE_END, IMAGE_TOKEN = VOCAB - 3, VOCAB - 2, VOCAB - 1

_L, _G = "sliding_attention", "full_attention"
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
}
# GGUF has no key for the query scalar, nor for Gemma 2's and 3's pattern, so these keep the real ones.
_GEMMA2 = _COMMON | {"sliding_window": WINDOW, "query_pre_attn_scalar": 32}
_GEMMA3 = _GEMMA2 | {"num_hidden_layers": 8}
_GEMMA4 = _COMMON | {"sliding_window": WINDOW, "global_head_dim": 64, "final_logit_softcapping": 30.0}
_GEMMA4_LARGE = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [_L, _G, _L, _G],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_QWEN = _COMMON | {"num_hidden_layers": 2, "rope_theta": 1e6, "eos_token_id": 1}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

# Layout -> (transformers' class, the text decoder's config).
_LAYOUTS = {
    "gemma1": ("GemmaForCausalLM", _COMMON | {"num_hidden_layers": 3, "num_key_value_heads": 1}),
    # Caps this low bite on small scores.
    "gemma2": (
        "Gemma2ForCausalLM",
        _GEMMA2 | {"num_hidden_layers": 4, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 10.0},
    ),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA3 | {"num_key_value_heads": 1}),
    "gemma3-multimodal": (
        "Gemma3ForConditionalGeneration",
        _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3n": (
        "Gemma3nForCausalLM",
        _COMMON
        | {
            "num_hidden_layers": 6,
            "layer_types": [_L, _L, _G, _L, _L, _G],
            "sliding_window": WINDOW,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": VOCAB,
            "hidden_size_per_layer_input": 32,
            "laurel_rank": 8,
            "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0, 0.0, 0.0],
        },
    ),
    "gemma4-e": (
        "Gemma4ForCausalLM",
        _GEMMA4
        | {
            "num_hidden_layers": 7,
            "layer_types": [_L, _L, _G, _L, _L, _L, _G],
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": VOCAB,
            "hidden_size_per_layer_input": 32,
        },
    ),
    "gemma4-dense": ("Gemma4ForCausalLM", _GEMMA4_LARGE | {"hidden_size_per_layer_input": 0}),
    # The converter insists on a key that this model has no use for.
    "gemma4-unified": ("Gemma4UnifiedForConditionalGeneration", _GEMMA4_LARGE | {"moe_intermediate_size": None}),
    "gemma4-moe": (
        "Gemma4ForCausalLM",
        _GEMMA4_LARGE
        | {
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "llama": ("LlamaForCausalLM", _COMMON | {"num_hidden_layers": 3, "rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("MistralForCausalLM", _COMMON | {"num_hidden_layers": 2, "sliding_window": WINDOW}),
    # llama.cpp needs Qwen2's heads to make up its width.
    "qwen2": ("Qwen2ForCausalLM", _QWEN | {"num_attention_heads": 3, "num_key_value_heads": 1}),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"tie_word_embeddings": True}),
}
LAYOUTS = tuple(_LAYOUTS)


def build(layout: str, **changes):
    """A new float32 model with eager attention and seeded weights. `changes` go into the text decoder's config."""
    import transformers

    class_name, text = _LAYOUTS[layout]
    # A copy, because configs change the lists and dicts that they are given.
    settings = _wrapped(layout, json.loads(json.dumps(text | changes)))
    return seeded(getattr(transformers, class_name), settings, zlib.crc32(layout.encode()))


def seeded(model_class, settings: dict, seed: int, adjust=lambda model: None):
    """`adjust` may change the random weights, and draws from the same seed."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class._from_config(model_class.config_class(**settings), attn_implementation="eager")
        _randomise(model)
        adjust(model)
    return model.float().eval().requires_grad_(False)


def build_smooth(layout: str):
    """For measuring rounding: every expert is chosen, since one changed choice would outweigh all else."""
    experts = _LAYOUTS[layout][1].get("num_experts")
    return build(layout, **({"top_k_experts": experts} if experts else {}))


def build_assistant(target: str, **changes):
    """A seeded assistant for the Gemma 4 layout `target`. `changes` go into its outer config."""
    import torch
    import transformers

    theirs = _LAYOUTS[target][1]
    keys = ("num_key_value_heads", "num_global_key_value_heads", "attention_k_eq_v")
    text = _GEMMA4 | {key: theirs[key] for key in keys if key in theirs}
    text |= {"hidden_size": 64, "num_hidden_layers": 3, "num_kv_shared_layers": 3, "layer_types": [_L, _L, _G]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    text |= {"moe_intermediate_size": None, "enable_moe_block": False, "use_bidirectional_attention": None}
    name = "Gemma4UnifiedAssistantForCausalLM" if target == "gemma4-unified" else "Gemma4AssistantForCausalLM"
    settings = {"text_config": text, "backbone_hidden_size": theirs["hidden_size"]} | changes

    def shuffle_clusters(model) -> None:
        if model.masked_embedding is not None:
            model.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB))

    return seeded(getattr(transformers, name), settings, zlib.crc32(target.encode()) + 1, shuffle_clusters)


def _wrapped(layout: str, text: dict) -> dict:
    if layout == "gemma3-multimodal":
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        return {
            "text_config": text,
            "vision_config": sizes | {"image_size": 56, "patch_size": 7, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "boi_token_index": IMAGE_START,
            "eoi_token_index": IMAGE_END,
            "image_token_index": IMAGE_TOKEN,
        }
    if layout == "gemma4-unified":
        return {
            "text_config": text,
            "vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 4},
            "boi_token_id": IMAGE_START,
            "eoi_token_id": IMAGE_END,
            "image_token_id": IMAGE_TOKEN,
        }
    return text


def _randomise(model) -> None:
    """With transformers' own small weights and unit norms, attention is near uniform and many mistakes cancel."""
    family = model.config.model_type.removesuffix("_text")
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("bias"):
            tensor.normal_(0, 0.1)
        elif tensor.ndim > 1:
            inputs = tensor[0].numel() if tensor.ndim == 4 else tensor.shape[-1]
            tensor.normal_(0, inputs**-0.5)
            if "modality_router" in name:
                tensor.mul_(inputs)  # its input is divided by the width
            elif name.endswith("_coefs.weight"):
                tensor.mul_(0.3)
        elif tensor.ndim == 1:
            tensor.uniform_(0.6, 1.4)
            if family in ("gemma", "gemma2", "gemma3") and "vision_tower" not in name:
                tensor.sub_(1)  # these norms multiply by 1 + w
            elif name.endswith(("q_norm.weight", "k_norm.weight")):
                tensor.mul_(0.55)  # scores are not scaled, and one key would take all the attention


class Tiny:
    """Makes each model and file once, when it is first asked for. Tests must not change them."""

    def __init__(self, root: Path, build=build) -> None:
        self._root, self._build, self._models = root, build, {}

    def reference(self, layout: str):
        if layout not in self._models:
            self._models[layout] = self._build(layout)
        return self._models[layout]

    def folder(self, layout: str) -> Path:
        folder = self._root / layout
        return folder if folder.exists() else self.save(self.reference(layout), layout)

    def half(self, layout: str) -> Path:
        """In float16. Unlike the float32 `folder`, it gets 16-bit keys and values on the native back end."""
        folder = self._root / f"{layout}-half"
        return folder if folder.exists() else self.save(deepcopy(self.reference(layout)).half(), folder.name)

    def gguf(self, layout: str) -> Path:
        path = self._root / f"{layout}.gguf"
        return path if path.exists() else self.convert(self.folder(layout), layout)

    def logits(self, layout: str, ids: Sequence[int]) -> np.ndarray:
        """transformers' float32 `[len(ids), VOCAB]`."""
        return logits_of(self.reference(layout), ids)

    def save(self, model, name: str, **options) -> Path:
        """Save a model, such as one from `build`, as safetensors. `options` go to `save_pretrained`."""
        import transformers

        transformers.logging.disable_progress_bar()
        model.save_pretrained(self._root / name, **options)
        return self._root / name

    def convert(self, folder: Path, name: str, file_type: str = "ALL_F32", windows: bool = True, **options) -> Path:
        """Convert a saved model to `name`.gguf. `options` go to the converter's class, as `fuse_qkv=True` does."""
        path = self._root / f"{name}.gguf"
        _convert(folder, path, file_type, windows, options)
        return path


def logits_of(model, ids: Sequence[int]) -> np.ndarray:
    import torch

    with torch.inference_mode():
        return model(input_ids=torch.tensor([[int(token) for token in ids]])).logits[0].float().numpy()


def _convert(folder: Path, path: Path, file_type: str, windows: bool, options: dict) -> None:
    conversion = _import_converter()
    config = json.loads((folder / "config.json").read_text())
    base = conversion.get_model_class(config["architectures"][0])

    class WithoutVocabulary(base):
        model_arch = base.model_arch
        module_paths, dense_features_dims = [], {}  # the converter's own would keep an earlier model's dense layers

        def set_vocab(self):
            self.gguf_writer.add_tokenizer_model("none")
            self.gguf_writer.add_eos_token_id(self.hparams["eos_token_id"] or 0)
            # The converter drops Mistral's and Qwen's windows. These are the keys that it gives Gemma's.
            if windows and not config["model_type"].startswith("gemma") and config.get("sliding_window"):
                kinds = config.get("layer_types", [_L] * config["num_hidden_layers"])
                self.gguf_writer.add_sliding_window(config["sliding_window"])
                self.gguf_writer.add_sliding_window_pattern([kind == _L for kind in kinds])

    # The converter cuts Gemma 3's embedding to the size of the tokenizer that it finds beside the weights.
    view = path.with_suffix(".source")
    view.mkdir()
    for file in folder.iterdir():
        (view / file.name).symlink_to(file)
    tokens = {str(token): token for token in range(config.get("text_config", config)["vocab_size"])}
    (view / "tokenizer.json").unlink(missing_ok=True)
    (view / "tokenizer.json").write_text(json.dumps({"model": {"vocab": tokens}, "added_tokens": []}))
    WithoutVocabulary(view, conversion.base.gguf.LlamaFileType[file_type], path, eager=True, **options).write()


def _import_converter():
    """The converter needs llama.cpp's own `gguf`, newer than PyPI's; other tests keep the installed one."""
    if "conversion" not in sys.modules:
        source, path = downloads.llama_cpp_source(), list(sys.path)
        installed = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "gguf"}
        sys.path[:0] = [str(source), str(source / "gguf-py")]
        try:
            __import__("conversion.bert")
            __import__("conversion.gemma")
            __import__("conversion.llama")
            __import__("conversion.qwen")
        finally:
            sys.path[:] = path
            for name in [name for name in sys.modules if name.split(".")[0] == "gguf"]:
                del sys.modules[name]
            sys.modules.update(installed)
        for name in ("hf-to-gguf", "gguf.gguf_writer"):
            logging.getLogger(name).setLevel(logging.ERROR)
    return sys.modules["conversion"]

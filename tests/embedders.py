"""Tiny random embedding models in the layout of sentence-transformers, and their vectors by transformers."""

import json
import zlib
from pathlib import Path

import numpy as np

from fuzz.models import tokenizer_files
from tests.tiny import VOCAB, WINDOW, seeded

_GEMMA = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "num_hidden_layers": 6,
    "sliding_window": WINDOW,
}
_GEMMA3 = _GEMMA | {"query_pre_attn_scalar": 32}
_BERT = {"vocab_size": VOCAB, "hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 3}
_BERT |= {"num_hidden_layers": 2, "max_position_embeddings": 256, "pad_token_id": 0}
_GEMMA_PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
_IDENTITY, _TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"

# Layout -> transformers' class, its config, the pooling, dense layers (outputs, bias, activation), and prompts.
_LAYOUTS = {
    "embeddinggemma": (
        "Gemma3TextModel",
        _GEMMA3 | {"use_bidirectional_attention": True},
        {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False},
        [(128, False, _IDENTITY), (96, False, _IDENTITY)],
        _GEMMA_PROMPTS,
    ),
    "embeddinggemma2": (
        "EmbeddingGemma2TextModel",
        _GEMMA | {"hidden_size_per_layer_input": 32, "embedding_dim": 64, "global_head_dim": 64},
        {"pooling_mode": "mean"},
        [],
        _GEMMA_PROMPTS,
    ),
    "causal": ("Gemma3TextModel", _GEMMA3, {"pooling_mode_lasttoken": True}, [], {"web_search_query": "find: "}),
    "bert": ("BertModel", _BERT, {"pooling_mode_cls_token": True}, [(40, True, _TANH)], {}),
    "roberta": ("XLMRobertaModel", _BERT, {"pooling_mode": "mean", "include_prompt": False}, [], {"query": "ask: "}),
}
LAYOUTS = tuple(_LAYOUTS)


class TinyEmbedder:
    def __init__(self, layout: str, folder: Path) -> None:
        import safetensors.torch
        import tokenizers
        import torch
        import transformers

        class_name, config, self._pooling, dense, prompts = _LAYOUTS[layout]
        self.folder, self._dense = folder, []
        self.prompts = {"query": prompts.get("web_search_query", ""), "document": ""} | prompts
        self._model = seeded(getattr(transformers, class_name), dict(config), zlib.crc32(layout.encode()))
        transformers.logging.disable_progress_bar()
        self._model.save_pretrained(folder)

        files = tokenizer_files()
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(files["tokenizer.json"]))
        self._tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<bos> $A <eos>", special_tokens=[("<bos>", 2), ("<eos>", 1)]
        )
        files["tokenizer.json"] = json.loads(self._tokenizer.to_str())
        files["config_sentence_transformers.json"] = {"prompts": prompts}
        files["1_Pooling/config.json"] = self._pooling
        modules, width = [("", "Transformer"), ("1_Pooling", "Pooling")], 96
        for outputs, bias, activation in dense:
            name, generator = f"{len(modules)}_Dense", torch.Generator().manual_seed(outputs)
            weights = {"linear.weight": torch.randn(outputs, width, generator=generator) * width**-0.5}
            weights |= {"linear.bias": torch.randn(outputs, generator=generator)} if bias else {}
            (folder / name).mkdir()
            safetensors.torch.save_file(weights, folder / name / "model.safetensors")
            sizes = {"in_features": width, "out_features": outputs, "bias": bias}
            files[f"{name}/config.json"] = sizes | {"activation_function": activation}
            self._dense.append((weights, activation == _TANH))
            modules, width = [*modules, (name, "Dense")], outputs
        files["modules.json"] = [{"path": at, "type": f"sentence_transformers.models.{kind}"} for at, kind in modules]
        for name, value in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(value))

    def files(self) -> dict[str, bytes]:
        return {str(at.relative_to(self.folder)): at.read_bytes() for at in self.folder.rglob("*") if at.is_file()}

    def ids(self, text: str, kind: str = "document") -> list[int]:
        return self._tokenizer.encode(self.prompts[kind] + text).ids

    def vector(self, ids: list[int], kind: str = "document") -> np.ndarray:
        import torch

        with torch.inference_mode():
            states = self._model(input_ids=torch.tensor([ids])).last_hidden_state[0]
            if not self._pooling.get("include_prompt", True) and self.prompts[kind]:
                states = states[len(self._tokenizer.encode(self.prompts[kind].strip()).ids) - 1 :]
            x = states.mean(0)
            x = states[0] if self._pooling.get("pooling_mode_cls_token") else x
            x = states[-1] if self._pooling.get("pooling_mode_lasttoken") else x
            for weights, tanh in self._dense:
                x = torch.nn.functional.linear(x, weights["linear.weight"], weights.get("linear.bias"))
                x = x.tanh() if tanh else x
            return (x / x.norm()).numpy()

"""A real checkpoint whose replies are known: each token has one successor, and the template picks the first."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers

GREETING = "Hello 世界."
THOUGHT, CONCLUSION = "Let me see", "Done"

_CONTROLS = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>"]

# Text is spelled letter by letter, so a prompt never holds the longer tokens.
_SCRIPTS = (
    ("\n", "Hello", "▁世界", ".", "<turn|>"),
    ("<|think|>", "<|channel>", "thought\n", "Let", "▁me", "▁see", "<channel|>", "Done", "<turn|>"),
    ("@", "▁again", "▁again"),
    ("!", "\x1b[2J\x9b", "<turn|>"),
    (":", "▁raw", "<eos>"),
)

# A message that ends with @ is answered for ever, and one that ends with ! by an escape sequence.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role ~ '\\n' ~ m.content }}<turn|>{% endfor %}<|turn>assistant"
    "{% set last = messages[-1].content[-1:] %}"
    "{{ '<|think|>' if enable_thinking else last if last in ('@', '!') else '\\n' }}"
)
CONTEXT = 1 << 17


def write(folder: Path, *, template: bool = True) -> Path:
    names = list(dict.fromkeys([*_CONTROLS, "▁", *string.printable[:94], *(n for line in _SCRIPTS for n in line)]))
    ids, width, narrow = {name: index for index, name in enumerate(names)}, 128, 32
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": _TEMPLATE if template else None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    head = np.zeros((width, width))
    for line in _SCRIPTS:
        head[[ids[name] for name in line[1:]], [ids[name] for name in line[:-1]]] = 10
    tensors = {"model.embed_tokens": np.eye(width), "model.norm": np.ones(width), "lm_head": head}
    layer = {"input_layernorm": np.ones(width), "post_attention_layernorm": np.ones(width)}
    layer |= {f"{name}_proj": np.zeros((width, narrow)) for name in ("self_attn.o", "mlp.down")}
    inputs = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    layer |= {f"{name}_proj": np.eye(narrow, width) for name in inputs}
    tensors |= {f"model.layers.0.{name}": values for name, values in layer.items()}
    save_file({f"{name}.weight": x.astype(np.float32) for name, x in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": width,
        "hidden_size": width,
        "intermediate_size": narrow,
        "head_dim": narrow,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "eos_token_id": ids["<eos>"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder

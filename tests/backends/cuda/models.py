"""Tiny models that are shallow enough for the interpreter."""

import gemlet
from tests.backends.cuda.rig import ON_GPU
from tests.tiny import VOCAB

WINDOW, LENGTH = (16, 150) if ON_GPU else (4, 11)
GREEDY = {"temperature": 0, "ignore_eos": True}
SCORED = {"temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": VOCAB}

_L, _G = "sliding_attention", "full_attention"


def layers(*kinds: str, **others) -> dict:
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds), "sliding_window": WINDOW, **others}


# The fewest layers that leave each layout every kind that it has.
SHALLOW = {
    "gemma1": {"num_hidden_layers": 2},
    "gemma2": layers(_L, _G),
    "gemma3": layers(_G, _L, _L),
    "gemma3-multimodal": layers(_L, _G),
    "gemma3n": layers(_L, _G, _L, _G, activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0]),
    "gemma4-e": layers(_L, _G, _L, _G, num_kv_shared_layers=2),
    "gemma4-dense": layers(_L, _G),
    "gemma4-unified": layers(_L, _G),
    "gemma4-moe": layers(_L, _G),
    "llama": {"num_hidden_layers": 2},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
}


def native(path, **options):
    return gemlet.load(path, **{"threads": 1, "device": "cpu", "cache": False, "draft": False} | options)


def together(*streams) -> list:
    """Their replies. All were started before any is read, so they share their steps."""
    for stream in streams:
        list(stream)
    return [stream.reply for stream in streams]

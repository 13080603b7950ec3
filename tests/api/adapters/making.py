"""Adapters with random values: made by PEFT, or written by gemlet for a model that transformers does not hold."""

import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np

from gemlet.adapters import adaptable, write_adapter
from gemlet.formats import open_checkpoint
from gemlet.model.adapter import Adapter, LowRank


def tuned_by_peft(model, folder: Path, tokens=None):
    """Saves an adapter for every linear layer of the decoder, and returns PEFT's model."""
    import peft
    import torch

    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    names = [name for name in linear if "vision" not in name and "audio" not in name and name != "lm_head"]
    config = peft.LoraConfig(
        r=6, lora_alpha=9, rank_pattern={"up_proj": 17}, target_modules=names, trainable_token_indices=tokens
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(deepcopy(model), config).eval()
        for name, values in tuned.named_parameters():
            if "lora_B" in name or "trainable_tokens" in name:
                values.normal_(0, 0.1)
        tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def random_adapter(model: Path, folder: Path, seed: int, *, size=0.1, only="", **others) -> Path:
    """Changes the matrices whose names contain `only`. `others` are further fields of the `Adapter`."""
    checkpoint, rng = open_checkpoint(model), np.random.default_rng(seed)
    shapes, matrices = checkpoint.spec.shapes(), {}
    for name in adaptable(checkpoint.spec):
        if only in name:
            outputs, inputs = shapes[name]
            a, b = rng.normal(0, inputs**-0.5, (4, inputs)), rng.normal(0, size, (outputs, 4))
            matrices[name] = LowRank(a.astype(np.float32), b.astype(np.float32), 2.0)
    write_adapter(Adapter(matrices, **others), folder, checkpoint, str(model))
    return folder

"""How a run fits its device's memory: whether the base stays packed, and when layers are computed twice."""

import math
from dataclasses import dataclass

import torch

from gemlet.backends.torch.placement import free_bytes
from gemlet.backends.torch.weights import ON_DISK
from gemlet.errors import GemletError
from gemlet.formats import Checkpoint
from gemlet.model.spec import LayerSpec, ModelSpec
from gemlet.planning.sizes import available_memory, format_size
from gemlet.tuning.loss import LOGIT_BYTES
from gemlet.tuning.settings import Machine, Recipe
from gemlet.tuning.weights import trained_shapes

# A step is split into passes of this many tokens. More would gain no speed and cost memory. It does not follow the
# free memory, because it sets the order of sums, which must be the same when a run resumes.
_PASS_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 4096}

# The share of free memory that is planned for. The rest is for the system and for what the estimates miss.
_USABLE = 0.85


@dataclass(frozen=True)
class Budget:
    packed: bool
    pass_tokens: int
    kept_rows: int  # the largest pass that keeps all its activations


def plan_budget(
    checkpoint: Checkpoint,
    recipe: Recipe,
    machine: Machine,
    device: torch.device,
    dtype: torch.dtype,
    *,
    longest: int,
    local_processes: int = 1,
) -> Budget:
    """`longest` is the longest example, and `local_processes` share this machine's memory."""
    spec, pass_tokens = checkpoint.spec, _PASS_TOKENS[device.type]
    free = available_memory() // local_processes if device.type == "cpu" else free_bytes(device)
    trained = trained_shapes(spec, recipe)
    frozen = [tensor for name, tensor in checkpoint.tensors.items() if name not in trained and name not in ON_DISK]
    rows = max(longest, pass_tokens)
    layers = [_row_bytes(spec, layer, rows) for layer in spec.layers]
    # Each trained value has a gradient and Adam's two moments. Then come the logits, what checkpointing keeps, and
    # one layer's forward and backward pass.
    least = 16 * sum(map(math.prod, trained.values())) + 2 * LOGIT_BYTES
    least += rows * (_checkpointed_row_bytes(spec, dtype) + 2 * max(layers))
    sizes = {
        False: sum(math.prod(tensor.shape) for tensor in frozen) * dtype.itemsize,
        True: sum(tensor.nbytes for tensor in frozen),
    }

    packed = {"packed": True, "unpacked": False}.get(machine.base_weights, least + sizes[False] > _USABLE * free)
    if recipe.full and machine.base_weights == "packed":
        raise GemletError("--full changes every weight, so the weights cannot stay packed.")
    packed = packed and not recipe.full
    if (needed := least + sizes[packed]) > free:
        advice = "an adapter instead of --full" if recipe.full else "a smaller or more quantised model"
        advice = "--base-weights packed" if not recipe.full and least + sizes[True] <= free else advice
        if longest > pass_tokens:
            advice += " or a lower --max-length"
        raise GemletError(
            f"Training needs about {format_size(needed)} on {device}, where {format_size(free)} is free; use {advice}."
        )
    kept = {"on": 0, "off": rows}.get(machine.checkpointing, int(max(0, _USABLE * free - needed) // sum(layers)))
    return Budget(packed, pass_tokens, kept)


def _checkpointed_row_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    """Each layer's input, and the keys and values that it writes."""
    inputs = len(spec.layers) * spec.width * (spec.altup.streams if spec.altup else 1)
    keys = sum(spec.layers[index].kv_heads * spec.layers[index].head_dim for index in spec.kv_owners)
    return 4 * inputs + 2 * dtype.itemsize * keys


def _row_bytes(spec: ModelSpec, layer: LayerSpec, rows: int) -> int:
    """What autograd keeps of one row in one layer, counted from the decoder's values, all taken as float32."""
    ffn = layer.ffn + (spec.experts.chosen * spec.experts.ffn if spec.experts else 0)
    keys = min(rows, 2 * layer.window if layer.window else rows) // 2
    # Each query keeps its mask, or its scores if they are capped.
    scores = keys * (3 * layer.heads if spec.attention_cap else layer.heads // layer.kv_heads)
    residuals = spec.width * (12 + (4 * spec.altup.streams if spec.altup else 0))
    return 4 * (4 * ffn + residuals + 5 * (layer.heads + layer.kv_heads) * layer.head_dim + scores)

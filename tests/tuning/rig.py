"""Tiny networks in training, and the same in transformers with PEFT."""

from copy import deepcopy
from dataclasses import astuple

import numpy as np
import torch

from gemlet.adapters import write_adapter
from gemlet.datasets import Example
from gemlet.formats import open_checkpoint
from gemlet.model.adapter import Adapter
from gemlet.tuning.network import Network
from gemlet.tuning.settings import Launch, Recipe
from gemlet.tuning.trainer import ProcessGroup, Trainer
from gemlet.tuning.weights import TrainingWeights
from tests.tiny import IMAGE_START

CPU = torch.device("cpu")
LORA = Recipe(rank="4,mlp=6,k=2", clip=0)


def example(seed, prompt, reply, start=()):
    """Random tokens after `start`, of which the last `reply` are targets."""
    ids = np.array([2, *start, *np.random.default_rng(seed).integers(3, IMAGE_START, prompt + reply)], np.int32)
    return Example(ids[:-1], ids[1:], (np.arange(len(ids) - 1) >= len(ids) - 1 - reply).astype(np.float32))


def mixed_examples():
    """Past the window, with shared beginnings, a repeat, uneven weights, and targets in the middle."""
    examples = [example(1, 70, 4, (5, 6, 7)), example(2, 3, 30, (5, 6, 9)), example(3, 0, 1), example(4, 40, 9, (5,))]
    examples[3].weights[10:14] = 2.5
    head = Example(*(array[:12].copy() for array in astuple(examples[0])[:3]))
    head.weights[8:] = 1
    return [*examples, head, examples[1]]


def network(path, recipe=LORA, *, checkpointed=False, device=CPU, dtype=torch.float32, **options):
    """With both factors of the adapter random: while one is 0, the other has no gradient."""
    checkpoint = open_checkpoint(path)
    weights = TrainingWeights(checkpoint, recipe, device, dtype, **options)
    random = torch.Generator().manual_seed(1)
    for name, tensor in weights.trained.items():
        if name.endswith(".b"):
            tensor.detach().copy_(0.05 * torch.randn(tensor.shape, generator=random))
    return Network(checkpoint.spec, weights, 0 if checkpointed else 1 << 30)


def trainer(net, recipe=LORA, pass_tokens=1 << 30):
    return Trainer(net, recipe, ProcessGroup(Launch(), net.weights.home), pass_tokens)


def gradients(net, examples, recipe=LORA, **options):
    loss = trainer(net, recipe, **options).compute_gradients(examples, range(len(examples)), None)
    return loss, {name: tensor.grad.clone() for name, tensor in net.weights.trained.items()}


def in_peft(net, reference, path, folder):
    import peft

    adapter = Adapter(net.weights.low_ranks(), net.weights.term_rows())
    write_adapter(adapter, folder, open_checkpoint(path), "base")
    return peft.PeftModel.from_pretrained(deepcopy(reference), folder, is_trainable=True)


def reference_loss(model, examples):
    """One example at a time, with all its logits."""
    total = 0
    for one in examples:
        logits = model(input_ids=torch.tensor(one.tokens)[None].long()).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(one.targets).long(), reduction="none")
        total = total + losses @ torch.tensor(one.weights)
    return total / sum(float(one.weights.sum()) for one in examples)


def peft_factors(model):
    """PEFT's trained tensors, by gemlet's names."""
    found = {}
    for name, tensor in model.named_parameters():
        if "trainable_tokens_delta" in name:
            found["embedding.rows"] = tensor
        elif tensor.requires_grad:
            layer, _, kind, factor, *_ = name.partition(".layers.")[2].split(".")
            found[f"layers.{layer}.{kind.removesuffix('_proj')}.{factor[-1].lower()}"] = tensor
    return found


def assert_close(found, wanted, tolerance=1e-3):
    """Each tensor's error, as a share of its own norm."""
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert tensor.norm() > 0, name
        assert (found[name] - tensor).norm() <= tolerance * tensor.norm(), name

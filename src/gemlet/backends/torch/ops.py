"""The ops protocol, run eagerly.

Values are float32; only the inputs of products are rounded to the weights' type. Nothing is written in place, and
where keys and values are kept is the `Attention`'s business, so autograd can run through these ops as they are.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gemlet.backends.base import Batch
from gemlet.backends.torch.weights import Weights
from gemlet.model.family import Activation

# An adapter adds `b @ a` to each of these matrices.
Factors = Mapping[str, tuple[Tensor, Tensor]]


class Attention(Protocol):
    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        """`k` and `v` are [rows, KV heads, head size]."""

    def attend(self, q: Tensor, layer: int, scale: float, cap: float) -> Tensor:
        """`q` and the result are [rows, heads * head size]."""


class TorchOps:
    """One pass over `batch`. In a model that is split over devices, values follow the matrix that was used last."""

    def __init__(self, weights: Weights, batch: Batch, attention: Attention) -> None:
        self._weights, self._batch, self._attention = weights, batch, attention
        self._device = weights.home
        self._looked_up: dict[str, Tensor] = {}
        self._adapted = [_AdaptedRows(batch, one) for one in {id(one): one for one in batch.changes if one}.values()]

    def embed(self, scale: float) -> Tensor:
        batch, table = self._batch, self._weights.matrix("embedding")
        x = table.index_select(0, torch.tensor(batch.tokens, device=table.device)).float() * scale
        if batch.supplied_rows is None or batch.supplied is None:
            return x
        rows = np.flatnonzero(batch.supplied_rows >= 0)
        if not len(rows):
            return x
        supplied = torch.tensor(batch.supplied[batch.supplied_rows[rows]], device=x.device)
        return x.index_put((torch.tensor(rows, device=x.device),), supplied)

    def lookup(self, table: str, start: int, count: int) -> Tensor:
        if table not in self._looked_up:
            self._looked_up[table] = self._weights.rows(table, self._batch.tokens)
        self._looked_up[table] = self._here(self._looked_up[table])
        return self._looked_up[table][:, start : start + count]

    def take_rows(self, x: Tensor, layer: int) -> Tensor:
        return x[: self._batch.survivors[layer]]

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        return x[:, start : start + count]

    def linear(self, x: Tensor, weight: str) -> Tensor:
        y = self._product(x, self._weights.matrix(weight))
        for rows in self._adapted:
            y = rows.add_change(y, x, weight)
        return y

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._here(x) + self._here(y)

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return self._here(x) * self._here(y)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def gain(self, x: Tensor, weight: str) -> Tensor:
        return x * self._weights.vector(weight, x.device)

    def bias(self, x: Tensor, weight: str) -> Tensor:
        return x + self._weights.vector(weight, x.device)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        return functional.gelu(x, approximate="tanh") if kind == "gelu" else functional.silu(x)

    def sparsify(self, x: Tensor, cutoff: float) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return functional.relu(centred - cutoff * _mean_square(centred).sqrt())

    def rms_norm(self, x: Tensor, weight: str | None, eps: float, group: int | None = None) -> Tensor:
        group = group or x.shape[1]
        gain = self._weights.vector(weight, x.device) if weight else None
        return functional.rms_norm(torch.unflatten(x, 1, (-1, group)), [group], gain, eps).flatten(1)

    def layer_norm(self, x: Tensor, weight: str, eps: float) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], self._weights.vector(weight, x.device), None, eps)

    def match_magnitude(self, x: Tensor, like: Tensor, floor: float) -> Tensor:
        return x * (_mean_square(like).to(x.device) / _mean_square(x).clamp(min=floor)).sqrt()

    def turns(self, frequencies: tuple[float, ...]) -> Tensor:
        positions = torch.tensor(self._batch.positions, dtype=torch.float32, device=self._device)
        angles = positions[:, None] * torch.tensor(frequencies, dtype=torch.float32, device=self._device)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def rope(self, x: Tensor, turns: Tensor, group: int) -> Tensor:
        runs = turns.shape[1] // group
        a, b = torch.unflatten(x, 1, (-1, runs, 2, group // 2)).unbind(3)
        cos, sin = torch.unflatten(turns.to(x.device), 1, (1, runs, 2, group // 2)).unbind(3)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(1)

    def kv_write(self, k: Tensor, v: Tensor, layer: int, head_dim: int) -> None:
        if len(k):
            self._attention.write(torch.unflatten(k, 1, (-1, head_dim)), torch.unflatten(v, 1, (-1, head_dim)), layer)

    def attend(self, q: Tensor, layer: int, scale: float, cap: float = 0.0) -> Tensor:
        return self._attention.attend(q, layer, scale, cap) if len(q) else q

    def route(self, scores: Tensor, chosen: int, gain: str) -> Tensor:
        """The chosen experts' numbers, which are exact in float32, and then their shares."""
        best, experts = scores.topk(chosen)
        shares = best.softmax(-1) * self._weights.vector(gain, scores.device)[experts]
        return torch.cat([experts.float(), shares], dim=1)

    def experts(self, x: Tensor, routes: Tensor, gate: str, up: str, down: str, kind: Activation) -> Tensor:
        if not len(x):
            return x
        numbers, shares = routes.chunk(2, dim=1)
        # The host has to know which experts to run, so this waits for the device once in a layer.
        choices = numbers.detach().cpu().numpy().astype(np.int64).ravel()
        order = np.argsort(choices, kind="stable")
        experts, counts = np.unique(choices, return_counts=True)
        inputs = x.index_select(0, torch.tensor(order // shares.shape[1], device=x.device))
        outputs = []
        for expert, rows in zip(experts.tolist(), torch.split(inputs, counts.tolist()), strict=True):
            gated = self.activate(self._expert(rows, gate, expert), kind) * self._expert(rows, up, expert)
            outputs.append(self._expert(gated, down, expert))
        by_row = torch.cat(outputs).index_select(0, torch.tensor(np.argsort(order), device=self._device))
        return (torch.unflatten(by_row, 0, shares.shape) * self._here(shares)[:, :, None]).sum(1)

    def _expert(self, x: Tensor, weight: str, expert: int) -> Tensor:
        return self._product(x, self._weights.expert(weight, expert))

    def _product(self, x: Tensor, matrix: Tensor) -> Tensor:
        self._device = matrix.device
        if not len(x):
            return torch.zeros((0, len(matrix)), dtype=torch.float32, device=self._device)
        return functional.linear(x.to(matrix.device, matrix.dtype), matrix).float()

    def _here(self, x: Tensor) -> Tensor:
        return x.to(self._device)


class _AdaptedRows:
    """The rows of a step that use one adapter."""

    def __init__(self, batch: Batch, factors: Factors) -> None:
        self._factors = factors
        self._rows = np.flatnonzero(np.array([one is factors for one in batch.changes])[batch.owners])
        self._placed: dict[torch.device, Tensor] = {}

    def add_change(self, y: Tensor, x: Tensor, weight: str) -> Tensor:
        """`y` is the product of `x` and the matrix itself."""
        if weight not in self._factors or not (count := int(self._rows.searchsorted(len(x)))):
            return y
        (a, b), x = self._factors[weight], x.to(y.device)
        if count == len(x):
            return torch.addmm(y, functional.linear(x, a), b.T)
        if y.device not in self._placed:
            self._placed[y.device] = torch.tensor(self._rows, device=y.device)
        rows = self._placed[y.device][:count]
        return y.index_add(0, rows, functional.linear(functional.linear(x.index_select(0, rows), a), b))


def _mean_square(x: Tensor) -> Tensor:
    return x.square().mean(-1, keepdim=True)

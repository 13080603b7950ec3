"""The one decoder definition, run so that gradients flow back through it."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gemlet.backends.torch.ops import TorchOps
from gemlet.datasets.rows import Example
from gemlet.model.altup import AltUp
from gemlet.model.decoder import Decoder, decode
from gemlet.model.spec import ModelSpec
from gemlet.tuning.loss import Targets, cross_entropy
from gemlet.tuning.packs import Pack, PackedAttention, pack
from gemlet.tuning.soft_targets import SoftTargets
from gemlet.tuning.weights import TrainingWeights


class Network:
    def __init__(self, spec: ModelSpec, weights: TrainingWeights, kept_rows: int) -> None:
        """A pass of more than `kept_rows` rows keeps only each layer's input, and computes the layer again later."""
        self.spec, self.weights, self._kept_rows = spec, weights, kept_rows

    def hidden_states(self, rows: Pack) -> Tensor:
        """[targets, width]"""
        ops = _Ops(self.weights, rows, self.spec)
        recompute = torch.is_grad_enabled() and len(rows.batch.tokens) > self._kept_rows
        hidden = decode(ops, self.spec, _Checkpointed if recompute else Decoder)
        return hidden.index_select(0, self._tensor(rows.target_rows))

    def loss(
        self, examples: Sequence[Example], total_weight: float, soft_targets: Sequence[SoftTargets] = ()
    ) -> Tensor:
        """These examples' share of a mean over `total_weight`. If gradients are on, theirs are accumulated."""
        rows = pack(examples, self.spec)
        if soft_targets:
            ids, probabilities = (np.concatenate(part) for part in zip(*soft_targets, strict=True))
        else:
            ids = np.concatenate([example.targets[example.weights > 0] for example in examples])[:, None]
            probabilities = np.ones(ids.shape, np.float32)
        targets = Targets(
            self._tensor(ids).long(), self._tensor(probabilities), self._tensor(rows.weights) / total_weight
        )
        hidden = self.hidden_states(rows)
        learn = torch.is_grad_enabled()
        loss, gradient = cross_entropy(hidden, self.weights.head, self.spec.logit_cap, targets, learn=learn)
        if learn:
            hidden.backward(gradient)  # type: ignore[no-untyped-call]
        return loss

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=self.weights.home)


class _Ops(TorchOps):
    _weights: TrainingWeights

    def __init__(self, weights: TrainingWeights, rows: Pack, spec: ModelSpec) -> None:
        super().__init__(weights, rows.batch, PackedAttention(spec, rows, weights.compute))

    def embed(self, scale: float) -> Tensor:
        return self._weights.embedding.take(self._batch.tokens) * scale

    def linear(self, x: Tensor, weight: str) -> Tensor:
        return self._weights.apply(x, weight)

    def _expert(self, x: Tensor, weight: str, expert: int) -> Tensor:
        return self._weights.apply(x, weight, expert)


class _Checkpointed(Decoder[Tensor]):
    """The non-reentrant form builds the usual graph, so keys that a later layer shares still get gradients."""

    def layer(self, x: Tensor, index: int) -> Tensor:
        result: Tensor = checkpoint(super().layer, x, index, use_reentrant=False, preserve_rng_state=False)
        return result

    def altup_layer(self, altup: AltUp[Tensor], index: int) -> None:
        def run(*streams: Tensor) -> list[Tensor]:
            own = copy.copy(altup)
            own.streams = list(streams)
            Decoder.altup_layer(self, own, index)
            return own.streams

        altup.streams = checkpoint(run, *altup.streams, use_reentrant=False, preserve_rng_state=False)

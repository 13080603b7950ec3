"""One step of training, and one validation."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from gemlet.datasets.rows import Example
from gemlet.errors import NumericalError
from gemlet.tuning.network import Network, Taught
from gemlet.tuning.order import runs_of, share_of
from gemlet.tuning.process_group import ProcessGroup
from gemlet.tuning.settings import Recipe


class Lessons(Protocol):
    def __getitem__(self, example: int, /) -> Taught: ...


class Trainer:
    def __init__(self, network: Network, recipe: Recipe, team: ProcessGroup, pass_tokens: int) -> None:
        self._network, self._recipe, self._team, self._pass_tokens = network, recipe, team, pass_tokens
        self._trained, self._gradients = network.weights.trained, network.weights.gradients
        # Norms and gains hold whole factors near 1, which decay would pull to 0.
        groups = [
            {"params": [x for x in self._trained.values() if x.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [x for x in self._trained.values() if x.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimiser = torch.optim.AdamW(groups, fused=True)
        for x in self._trained.values():
            moments = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
            self._optimiser.state[x] = moments | {"step": x.new_zeros(())}

    def state(self) -> dict[str, Tensor]:
        """All that a step changes, but for its number. These are the live tensors."""
        state: dict[str, Tensor] = {}
        for name, x in self._trained.items():
            own = self._optimiser.state[x]
            state |= {f"value/{name}": x, f"mean/{name}": own["exp_avg"], f"square/{name}": own["exp_avg_sq"]}
        return state

    def go_on_from(self, steps: int) -> None:
        for own in self._optimiser.state.values():
            own["step"].fill_(steps)

    def find_gradients(self, examples: Sequence[Example], chosen: Sequence[int], teacher: Lessons | None) -> float:
        """Of the mean loss over the chosen examples, which is returned."""
        self._gradients.zero_()
        loss = self._mean_loss(examples, chosen, teacher)
        self._team.add_up(self._gradients)
        # By tensor first: one float32 sum over millions of squares would lose the small ones.
        norm = float(torch.nn.utils.get_total_norm([x.grad for x in self._trained.values() if x.grad is not None]))
        if not math.isfinite(loss + norm):
            raise NumericalError("The loss or its gradient is no longer a number; use a lower --learning-rate.")
        if 0 < self._recipe.clip < norm:
            self._gradients *= self._recipe.clip / norm
        return loss

    def update(self, rate: float) -> None:
        for group in self._optimiser.param_groups:
            group["lr"] = rate
        self._optimiser.step()

    @torch.no_grad()
    def validate(self, examples: Sequence[Example]) -> float:
        return self._mean_loss(examples, range(len(examples)), None)

    def _mean_loss(self, examples: Sequence[Example], chosen: Sequence[int], teacher: Lessons | None) -> float:
        """Every target counts by its own weight, however the examples fall to passes and processes."""
        total = sum(float(examples[index].weights.sum()) for index in chosen)
        lengths, launch = {index: len(examples[index].tokens) for index in chosen}, self._team.launch
        loss = torch.zeros((), device=self._team.device)
        for run in runs_of(share_of(chosen, lengths, launch.rank, launch.size), lengths, self._pass_tokens):
            taught = [] if teacher is None else [teacher[index] for index in run]
            loss += self._network.loss([examples[index] for index in run], total, taught)
        return float(self._team.add_up(loss))

"""One step of training or validation, shared among the processes of a run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from gemlet.backends.devices import choose_device
from gemlet.datasets.rows import Example
from gemlet.errors import GemletError, NumericalError
from gemlet.formats.files import one_line
from gemlet.tuning.network import Network
from gemlet.tuning.settings import Launch, Recipe
from gemlet.tuning.soft_targets import StoredTargets
from gemlet.tuning.training_set import fill_batches, shard_for_process

# The others wait this long for the first process, which may be running a teacher.
_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a data-parallel run, as torchrun or accelerate started them. There may be only one."""

    launch: Launch
    device: torch.device

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place. Every process gets the same bits, so their weights never drift apart."""
        if self.launch.size > 1:
            with _peer_errors():
                distributed.all_reduce(tensor)
        return tensor

    def wait(self) -> None:
        self.all_reduce(torch.zeros(1, device=self.device)).item()

    def agrees_on(self, value: int) -> bool:
        values = torch.zeros(self.launch.size, dtype=torch.int64, device=self.device)
        values[self.launch.rank] = value
        return bool((self.all_reduce(values) == value).all())


@contextmanager
def process_group(launch: Launch, device: str) -> Iterator[ProcessGroup]:
    chosen = choose_device(device, any_gpu=True)
    if chosen in ("cuda", "torch-cuda"):
        chosen = choose_device(f"cuda:{launch.local_rank}")
    elif launch.local_size > 1 and chosen not in ("cpu", "torch-cpu"):
        raise GemletError(f"Several processes cannot share the device {chosen}; use --device cuda or cpu.")
    group = ProcessGroup(launch, torch.device(chosen.removeprefix("torch-")))
    if group.device.type == "cuda":
        torch.cuda.set_device(group.device)
    if launch.size == 1:
        yield group
        return
    with _peer_errors():
        backend = "nccl" if group.device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_TIMEOUT, world_size=launch.size, rank=launch.rank)
    try:
        yield group
    finally:
        distributed.destroy_process_group()


@contextmanager
def _peer_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GemletError(f"Another training process stopped or cannot be reached: {one_line(error)}.") from None


class Trainer:
    def __init__(self, network: Network, recipe: Recipe, group: ProcessGroup, pass_tokens: int) -> None:
        self._network, self._recipe, self._group, self._pass_tokens = network, recipe, group, pass_tokens
        self._trained, self._gradients = network.weights.trained, network.weights.gradients
        # Vectors (norms and gains) are factors near 1, which weight decay would pull towards 0.
        groups = [
            {"params": [x for x in self._trained.values() if x.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [x for x in self._trained.values() if x.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimiser = torch.optim.AdamW(groups, fused=True)
        for x in self._trained.values():
            moments = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
            self._optimiser.state[x] = moments | {"step": x.new_zeros(())}

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a step changes: the trained weights and Adam's moments."""
        state: dict[str, Tensor] = {}
        for name, x in self._trained.items():
            own = self._optimiser.state[x]
            state |= {f"value/{name}": x, f"mean/{name}": own["exp_avg"], f"square/{name}": own["exp_avg_sq"]}
        return state

    def set_step(self, steps: int) -> None:
        for own in self._optimiser.state.values():
            own["step"].fill_(steps)

    def compute_gradients(
        self, examples: Sequence[Example], chosen: Sequence[int], teacher: StoredTargets | None
    ) -> float:
        """Leaves the gradients of the chosen examples' mean loss in place, and returns that loss."""
        self._gradients.zero_()
        loss = self._mean_loss(examples, chosen, teacher)
        self._group.all_reduce(self._gradients)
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

    def _mean_loss(self, examples: Sequence[Example], chosen: Sequence[int], teacher: StoredTargets | None) -> float:
        """Every target counts by its own weight, however the examples are split among passes and processes."""
        total = sum(float(examples[index].weights.sum()) for index in chosen)
        lengths, launch = {index: len(examples[index].tokens) for index in chosen}, self._group.launch
        loss = torch.zeros((), device=self._group.device)
        for run in fill_batches(
            shard_for_process(chosen, lengths, launch.rank, launch.size), lengths, self._pass_tokens
        ):
            soft_targets = [] if teacher is None else [teacher[index] for index in run]
            loss += self._network.loss([examples[index] for index in run], total, soft_targets)
        return float(self._group.all_reduce(loss))

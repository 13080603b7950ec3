"""The processes of a data-parallel run, as torchrun or accelerate started them. One process is a team of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from gemlet.backends.devices import choose_device
from gemlet.errors import GemletError
from gemlet.formats.files import one_line
from gemlet.tuning.launch import Launch

# The others wait this long for the first process, which may be running a teacher.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    launch: Launch
    device: torch.device

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place. Every process gets the same bits, so their weights never drift apart."""
        if self.launch.size > 1:
            with _together():
                distributed.all_reduce(tensor)
        return tensor

    def wait(self) -> None:
        self.add_up(torch.zeros(1, device=self.device)).item()

    def agrees_on(self, value: int) -> bool:
        values = torch.zeros(self.launch.size, dtype=torch.int64, device=self.device)
        values[self.launch.rank] = value
        return bool((self.add_up(values) == value).all())


@contextmanager
def join(launch: Launch, device: str) -> Iterator[ProcessGroup]:
    chosen = choose_device(device)
    if chosen in ("cuda", "torch-cuda"):
        chosen = choose_device(f"cuda:{launch.local_rank}")
    elif launch.local_size > 1 and chosen not in ("cpu", "torch-cpu"):
        raise GemletError(f"Several processes cannot share the device {chosen}; use --device cuda or cpu.")
    team = ProcessGroup(launch, torch.device(chosen.removeprefix("torch-")))
    if team.device.type == "cuda":
        torch.cuda.set_device(team.device)
    if launch.size == 1:
        yield team
        return
    with _together():
        backend = "nccl" if team.device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_PATIENCE, world_size=launch.size, rank=launch.rank)
    try:
        yield team
    finally:
        distributed.destroy_process_group()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GemletError(f"Another training process stopped or cannot be reached: {one_line(error)}.") from None

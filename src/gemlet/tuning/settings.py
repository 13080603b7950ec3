"""What a run is asked to do. Nothing here needs PyTorch, so mistakes are reported before it loads."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gemlet.datasets.rows import Columns
from gemlet.errors import GemletError

Schedule = Literal["linear", "cosine", "constant"]
BaseWeights = Literal["auto", "packed", "unpacked"]
Switch = Literal["auto", "on", "off"]

MOST_RANK = 1024
DEFAULT_RANK = 16
_GROUPS = {"attention": ("q", "k", "v", "o"), "mlp": ("gate", "up", "down")}

# Setting -> (least, most). Those that may be None are checked when they are not.
_RANGES: dict[str, tuple[float, float]] = {
    "alpha": (1e-6, 1_000_000),
    "learning_rate": (1e-12, 1),
    "warmup": (0, 1),
    "clip": (0, 1_000_000),
    "weight_decay": (0, 1),
    "epochs": (1, 10_000),
    "batch_size": (1, 1 << 20),
    "pack": (1, 1 << 26),
    "accumulate": (1, 1 << 20),
    "max_length": (2, 1 << 24),
    "digit_weight": (1e-3, 1000),
    "holdout": (0, 0.5),
    "seed": (0, (1 << 32) - 1),
}

# Rank, size, local rank and local size: from torchrun, and from the two kinds of MPI that accelerate uses on CPUs.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)


@dataclass(frozen=True)
class Recipe:
    """All that decides the result, and so must be the same when a run resumes.

    Checkpoints store these fields. A new one needs a default that means "as before".
    """

    full: bool = False
    rank: str = str(DEFAULT_RANK)
    alpha: float | None = None  # twice each matrix's rank
    learning_rate: float | None = None
    schedule: Schedule = "linear"
    warmup: float = 0.05  # of all steps
    clip: float = 1.0  # 0 for none
    weight_decay: float = 0.0
    epochs: int = 3
    batch_size: int = 8
    pack: int | None = None  # tokens in a batch, instead of `batch_size` examples
    accumulate: int = 1
    stages: bool = False
    max_length: int | None = None
    long_rows: Literal["error", "skip", "cut"] = "error"
    digit_weight: float = 1.0
    holdout: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise GemletError(f"{flag(name)} must be from {least:,} to {most:,}, not {value}.")
        if self.full and (self.ranks != Recipe().ranks or self.alpha):
            raise GemletError("--rank and --alpha describe an adapter, so they cannot go with --full.")
        if not any(self.ranks.values()):
            raise GemletError("--rank is 0 for every kind of matrix, which leaves nothing to train.")

    @property
    def ranks(self) -> dict[str, int]:
        """By kind of matrix. A bare number is for attention and the MLP; then come groups, and then single kinds."""
        given: dict[str, int] = {}
        for part in self.rank.split(","):
            found = re.fullmatch(r"\s*(?:([a-z_]+)\s*=\s*)?([0-9]{1,9})\s*", part)
            if not found or int(found[2]) > MOST_RANK:
                raise GemletError(f"--rank takes numbers up to {MOST_RANK}, as in 16,mlp=8,k=0, not {part!r:.40}.")
            given[found[1] or ""] = int(found[2])
        usual = given.pop("", DEFAULT_RANK)
        by_group = {group: given.pop(group, usual) for group in _GROUPS}
        return {kind: by_group[group] for group, kinds in _GROUPS.items() for kind in kinds} | given

    def rate_at(self, step: int, steps: int) -> float:
        """For `step` of `steps`, from 0. Neither the first step nor the last is wasted at a rate of 0."""
        peak = self.learning_rate or (2e-5 if self.full else 2e-4)
        warm = round(self.warmup * steps)
        if step < warm:
            return peak * (step + 1) / warm
        done = (step - warm) / (steps - warm)
        return peak * {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}[self.schedule]


@dataclass(frozen=True)
class Machine:
    """How a run uses the hardware. These change a result by rounding at most."""

    device: str = "auto"
    threads: int | None = None
    dtype: str | None = None
    base_weights: BaseWeights = "auto"
    checkpointing: Switch = "auto"


@dataclass(frozen=True)
class Job:
    """What a run reads and where it writes."""

    data: Sequence[Path]
    out: Path
    model: str
    columns: Columns = field(default_factory=Columns)
    validation: Path | None = None
    terms: Path | None = None
    teacher: str | None = None
    resume: bool = False
    overwrite: bool = False
    save_every: int | None = None  # steps; by default it goes by the clock
    validate_every: int | None = None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the process that reports and writes."""
        return self.rank == 0


def this_launch() -> Launch:
    for names in _VARIABLES:
        if names[0] in os.environ and os.environ.get(names[1], "1") != "1":
            values = [os.environ.get(name, default) for name, default in zip(names, "0101", strict=True)]
            meets = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
            if not meets or not all(value.isdecimal() for value in values) or int(values[0]) >= int(values[1]):
                raise GemletError(
                    f"{names[1]} asks for several processes, but the launcher's other variables are missing or wrong; "
                    "start them with torchrun or accelerate launch."
                )
            return Launch(*map(int, values))
    return Launch()

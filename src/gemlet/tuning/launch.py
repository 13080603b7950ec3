"""This process's place among those that a launcher started."""

import os
from dataclasses import dataclass

from gemlet.errors import GemletError

# Rank, size, local rank and local size: from torchrun, and from the two kinds of MPI that accelerate uses on CPUs.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1

    @property
    def leads(self) -> bool:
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

"""Plans for models of the released sizes, on a card that has no memory and runs nothing."""

import pytest
import torch

from gemlet.backends.cuda import weights
from gemlet.backends.cuda.backend import CudaBackend
from gemlet.backends.cuda.cards import Card, Chip
from gemlet.backends.cuda.inputs import bucket
from gemlet.backends.cuda.source import Shape
from gemlet.formats.tensors import BLOCKS, StoredTensor, in_memory

CHIPS = {
    "sm_80": Chip(80, 108, 166_912),  # A100
    "sm_86": Chip(86, 82, 101_376),  # RTX 3090
    "sm_89": Chip(89, 128, 101_376),  # RTX 4090
    "sm_90": Chip(90, 132, 232_448),  # H100
}

_ZEROS = in_memory(bytes(1 << 20))


class PlanningCard(Card):
    def __init__(self, chip: Chip) -> None:
        self.device, self.name, self.chip = torch.device("meta"), "Planning", chip

    def allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def staging(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def release_unused(self):
        pass


def unfilled(spec, weight_type: str, chip: Chip, **options) -> CudaBackend:
    """As in published files, routers and AltUp's coefficients are floats, and narrow matrices have small blocks."""

    def type_of(name: str, shape: tuple[int, ...]) -> str:
        if len(shape) == 1 or shape[-2] <= 16 or name.endswith("router"):
            return "F32"
        choices = (weight_type.removesuffix("_M"), "Q5_0", "F16")
        return next(kind for kind in choices if shape[-1] % BLOCKS[kind][0] == 0)

    tensors = {name: StoredTensor(_ZEROS, 0, type_of(name, shape), shape) for name, shape in spec.shapes().items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_fill", lambda *_: None)
        return CudaBackend(spec, tensors, [PlanningCard(chip)] * (1 + len(spec.layers)), **options)


def decoding(spec, sequences: int = 1, best: int = 64) -> Shape:
    return Shape((sequences,) * (1 + len(spec.layers)), sequences, True, best)


def reading(spec, rows: int, wanted: int = 1, best: int = 64) -> Shape:
    """Every row goes through all layers but the last."""
    return Shape((bucket(rows),) * len(spec.layers) + (bucket(wanted),), 1, False, best)

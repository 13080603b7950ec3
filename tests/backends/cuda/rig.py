"""Tensors in a scratch folder, and a card to run definitions on."""

from dataclasses import replace

import numpy as np
import torch

from gemlet.backends.base import open_batch
from gemlet.backends.cuda.backend import CudaBlockRunner
from gemlet.backends.cuda.cards import Card, open_card
from gemlet.backends.cuda.program import Program
from gemlet.backends.cuda.weights import Weights
from gemlet.backends.cuda.workspace import Workspace
from gemlet.backends.recorder import Recorder
from tests.backends.native import rig

ON_GPU = torch.cuda.is_available()


def new_card(*, shared: bool = False, multiprocessors: int = 1) -> Card:
    """An interpreted card with more multiprocessors splits more work, and is slower for it."""
    if ON_GPU:
        return (open_card if shared else Card)(torch.device("cuda", 0))
    from tests.backends.cuda.interpreter import SMALL_CHIP, InterpretedCard

    return InterpretedCard(SMALL_CHIP._replace(multiprocessors=multiprocessors))


def on_gpu(*cases) -> list:
    """Cases that would take the interpreter too long."""
    return list(cases) if ON_GPU else []


def launches_of(plan) -> list:
    return [launch for segment in plan.segments for launch in segment.launches]


def kernel_names(plan) -> list[str]:
    return [launch.kernel.name for launch in launches_of(plan)]


class Rig(rig.Rig):
    def __init__(self, card: Card, folder) -> None:
        super().__init__("", folder)
        self.card, self.dtype = card, torch.bfloat16

    def widen(self, multiprocessors: int = 16) -> None:
        """Go on with a card that small work does not fill, so that sums and keys are split."""
        self.card = new_card(shared=True, multiprocessors=multiprocessors)

    def weights(self) -> Weights:
        return Weights(self.tensors, self.dtype, self.card)

    def run(self, block, *inputs: np.ndarray, kv_type: str = "f16") -> np.ndarray:
        return CudaBlockRunner(self.weights(), Workspace(self.card), kv_type).run(block, *inputs)

    def recorder(self, place_kv=None) -> Recorder:
        return Recorder(self.weights(), place_kv)

    def program(self, recorder: Recorder, result, logits=None) -> Program:
        return Program(
            recorder, result.node, {self.card: Workspace(self.card)}, logits=None if logits is None else logits.node
        )

    def step(self, program: Program, rows: int, inputs=(), **step) -> np.ndarray:
        return program.run(replace(open_batch(rows), **step), [rows], inputs)[0]

    def table_rows(self, name: str, tokens, start: int, count: int) -> np.ndarray:
        ops = self.recorder()
        return self.step(self.program(ops, ops.lookup(name, start, count)), len(tokens), tokens=np.int32(tokens))

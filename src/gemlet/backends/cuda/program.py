"""A recorded definition on the cards, with a prepared step for each shape that it has met lately."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gemlet.backends.base import Batch, Choice, Floats
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.inputs import Layout, shape_of
from gemlet.backends.cuda.plans import SUPPLIED, Planner
from gemlet.backends.cuda.source import Buffer, Field, Shape, stride_of
from gemlet.backends.cuda.steps import Results, Step
from gemlet.backends.cuda.tiling import power_of_two
from gemlet.backends.cuda.workspace import Workspace
from gemlet.backends.recorder import Node, Recorder

_MOST_SHAPES = 48  # that keep their graphs


class Program:
    def __init__(
        self,
        recorder: Recorder,
        result: Node,
        workspaces: Mapping[Card, Workspace],
        levels: int = 1,
        logits: Node | None = None,
    ) -> None:
        """The first workspace is on the card that gets the inputs."""
        nodes = recorder.needed(logits or result, levels)
        self.planner = Planner(nodes, result, next(iter(workspaces)), logits)
        self._workspaces = workspaces
        self._places = {place for node in nodes if (place := node.settings.get("kv"))}
        self._constants = cache(_upload_constants)
        self._steps: dict[tuple[Shape, bool], Step] = {}  # the least recently used first

    def run(
        self, batch: Batch, counts: Sequence[int], inputs: Sequence[Floats] = (), choices: Sequence[Choice | None] = ()
    ) -> Results:
        return self.start(batch, counts, inputs, choices).wait()

    def start(
        self, batch: Batch, counts: Sequence[int], inputs: Sequence[Floats] = (), choices: Sequence[Choice | None] = ()
    ) -> Step:
        """`counts` are the rows at each level. `choices` has one for each row of the last level, or is empty."""
        best = max((power_of_two(choice.top_k) for choice in choices if choice), default=0)
        key = shape_of(batch, counts, best), batch.supplied is not None
        step = self._steps[key] = self._steps.pop(key) if key in self._steps else self._prepare(*key)
        if len(self._steps) > _MOST_SHAPES:
            del self._steps[next(iter(self._steps))]
        given = {
            Buffer(node): np.pad(values, [(0, 0), (0, stride_of(node) - node.width)])
            for node, values in zip(self.planner.inputs, inputs, strict=True)
        }
        if batch.supplied is not None and len(batch.supplied):
            given[SUPPLIED] = batch.supplied
        step.start(batch, counts, given, choices if best else ())
        return step

    def _prepare(self, shape: Shape, supplied: bool) -> Step:
        plan, layouts = self.planner.plan(shape, supplied), {}
        for card in plan.sizes:
            launches = [launch for segment in plan.segments if segment.card is card for launch in segment.launches]
            card.prepare(launch.kernel for launch in launches)
            fields = {x.name for launch in launches for x in launch.arguments if isinstance(x, Field)}
            layouts[card] = Layout(shape, fields, {place.kind for place in self._places if place.card is card})
        return Step(plan, shape, self.planner.result, layouts, self._workspaces, self._constants)


def _upload_constants(card: Card, node: Node) -> Tensor:
    values = torch.tensor(node.constants).view(torch.uint8)
    return card.allocate(len(values)).copy_(values)

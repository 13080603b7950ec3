"""Carrying out a plan: a step is one copy to the card, one graph, and one wait for its results."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gemlet.backends.base import Batch, Candidates, Choice, Floats, Ints
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.inputs import Layout
from gemlet.backends.cuda.plans import Plan, Segment, Span
from gemlet.backends.cuda.source import Argument, Buffer, Constants, Field, Shape, stride_of
from gemlet.backends.cuda.top_k_kernels import BEST, candidates_from
from gemlet.backends.cuda.workspace import Workspace
from gemlet.backends.recorder import Node

Results = tuple[Floats, list[Candidates | None]]


class _Output(NamedTuple):
    span: Span
    staged: Tensor | None = None  # None if it is too large for that
    rows: NDArray[Any] | None = None  # a view of `staged`


class Step:
    """For all steps of one shape. It is launched kernel by kernel once, and is a graph from then on.

    It keeps no view of a workspace's buffers, so that growing them frees the old ones.
    """

    def __init__(
        self,
        plan: Plan,
        shape: Shape,
        result: Node,
        layouts: Mapping[Card, Layout],
        workspaces: Mapping[Card, Workspace],
        constants: Callable[[Card, Node], Tensor],
    ) -> None:
        """`constants` keeps what it gives."""
        self.plan, self.shape, self._result, self._constants = plan, shape, result, constants
        self._places = [(workspaces[card], layout) for card, layout in layouts.items()]
        self._layouts, self._workspaces = layouts, workspaces
        self._generations: list[int] = []
        self._claims: list[int] = []
        self._segments: list[Callable[[], None]] = []
        self._outputs: list[_Output] = []
        self._runs, self._wanted = 0, 0
        self._top_ks: list[int] = []

    @property
    def is_latest(self) -> bool:
        """Whether no other step has used its workspaces since it started."""
        return self._claims == [workspace.claims for workspace, _ in self._places]

    @property
    def is_graph(self) -> bool:
        return self._runs > 1

    def start(
        self, batch: Batch, counts: Sequence[int], given: Mapping[Buffer, Floats], choices: Sequence[Choice | None]
    ) -> None:
        self._claim()
        self._bind(batch, choices)
        for workspace, layout in self._places:
            _send(workspace, layout.fill(workspace.words, workspace.card, batch, counts, choices))
        for buffer, values in given.items():
            data = torch.from_numpy(np.array(values, np.float32).ravel().view(np.uint8))
            self._view(self.plan.spans[self.plan.homes[buffer], buffer])[: len(data)].copy_(data)
        self._wanted, self._top_ks = counts[-1], [choice.top_k if choice else 0 for choice in choices]
        self._launch()

    def restart(self, tokens: Ints, positions: Ints, key_ranges: Ints) -> None:
        """The latest step again, over the same pages."""
        self._claim()
        for workspace, layout in self._places:
            _send(workspace, layout.move(workspace.words, tokens, positions, key_ranges))
        self._launch()

    def wait(self) -> Results:
        for workspace, _ in self._places:
            workspace.settle()
        width, wanted = self._result.width, self._wanted
        if not wanted:
            return np.empty((0, width), np.float32), []
        if (rows := self._outputs[0].rows) is None:
            on_card = self._view(self._outputs[0].span).view(torch.float32).view(-1, stride_of(self._result))
            values = on_card[:wanted, :width].to("cpu", copy=True).contiguous().numpy()
        else:
            values = rows[:wanted, :width].copy()
        keys: Any = self._outputs[-1].rows
        return values, [candidates_from(keys[row, :k]) if k else None for row, k in enumerate(self._top_ks)]

    def _claim(self) -> None:
        for workspace, _ in self._places:
            workspace.claim()
        self._claims = [workspace.claims for workspace, _ in self._places]

    def _bind(self, batch: Batch, choices: Sequence[Choice | None]) -> None:
        for workspace, layout in self._places:
            workspace.reserve(self.plan.sizes[workspace.card], layout.words(batch, choices))
        generations = [workspace.generation for workspace, _ in self._places]
        if generations != self._generations:
            self._segments, self._runs = list(map(self._launches, self.plan.segments)), 0
            self._outputs, self._generations = self._place_outputs(), generations
        if self._runs == 1:
            self._segments = [segment.card.capture(self._launches(segment)) for segment in self.plan.segments]

    def _launch(self) -> None:
        for segment, launch_all in zip(self.plan.segments, self._segments, strict=True):
            for to, source in segment.copies:
                self._view(to).copy_(self._view(source), non_blocking=True)
            launch_all()
        self._runs += 1
        for output in self._outputs:
            if output.staged is not None:
                output.staged.copy_(self._view(output.span), non_blocking=True)

    def _launches(self, segment: Segment) -> Callable[[], None]:
        card, workspace = segment.card, self._workspaces[segment.card]
        buffers, description = workspace.buffers.data_ptr(), workspace.description.data_ptr()

        def address(argument: Argument) -> int:
            match argument:
                case int():
                    return argument
                case Buffer():
                    return buffers + self.plan.spans[card, argument].offset
                case Field(name, index):
                    return description + 4 * (self._layouts[card].starts[name] + index)
                case Constants(node):
                    return self._constants(card, node).data_ptr()

        with card.current():
            calls = [
                partial(card.launcher(kernel, grid), *map(address, values)) for kernel, grid, values in segment.launches
            ]

        def launch_all() -> None:
            with card.current():
                for call in calls:
                    call()

        return launch_all

    def _place_outputs(self) -> list[_Output]:
        outputs, used, rows = [], 0, self.shape.rows[-1]
        for buffer, kind in [(Buffer(self._result), np.float32), (BEST, np.int64)]:
            if rows and (card := self.plan.homes.get(buffer)):
                span, staging = self.plan.spans[card, buffer], self._workspaces[card].results
                if buffer is not BEST and span.size > len(staging) // 2:
                    outputs.append(_Output(span))
                    continue
                staged, used = staging[used : used + span.size], used + span.size
                outputs.append(_Output(span, staged, staged.numpy().view(kind).reshape(rows, -1)))
        return outputs

    def _view(self, span: Span) -> Tensor:
        return self._workspaces[span.card].view(span)


def _send(workspace: Workspace, words: int) -> None:
    workspace.description[: 4 * words].copy_(workspace.staged[: 4 * words], non_blocking=True)

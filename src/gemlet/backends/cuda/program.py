"""Running a recorded definition: a step is one copy to the card, one graph, and one wait for its results."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gemlet.backends.base import Batch, Candidates, Choice, Floats
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.inputs import Layout, shape_of
from gemlet.backends.cuda.plans import SUPPLIED, Plan, Planner, Segment, Span
from gemlet.backends.cuda.ranking_kernels import BEST, candidates_from
from gemlet.backends.cuda.source import Argument, Buffer, Constants, Field, Shape, stride_of
from gemlet.backends.cuda.tiling import power_of_two
from gemlet.backends.recorder import Node, Recorder

_MOST_SHAPES = 48  # of one program, that keep their graphs
_DESCRIPTION_BYTES = 1 << 20  # at first
_STAGED_BYTES = 2 << 20  # larger results come back through ordinary memory


class Workspace:
    """A card's memory for the programs of one model, which never run at once. Growing it voids their graphs."""

    def __init__(self, card: Card, size: int = 0) -> None:
        self.card, self.generation = card, 0
        self.buffers = card.allocate(size)
        self.results = card.staging(_STAGED_BYTES)
        self._make_description(_DESCRIPTION_BYTES)

    def reserve(self, size: int, words: int) -> None:
        if size > len(self.buffers):
            self.generation += 1
            self.buffers = self.card.allocate(0)
            self.card.release_unused()
            self.buffers = self.card.allocate(size)
        if words > len(self.words):
            self.generation += 1
            self._make_description(8 * words)

    def view(self, span: Span, size: int | None = None) -> Tensor:
        return self.buffers[span.offset : span.offset + (span.size if size is None else size)]

    def _make_description(self, size: int) -> None:
        self.description, self.staged = self.card.allocate(size), self.card.staging(size)
        self.words = self.staged.numpy().view(np.int32)


class _Result(NamedTuple):
    on_card: Tensor
    staged: Tensor | None  # None if it is too large for that
    rows: NDArray[Any] | None  # a view of `staged`


class _Bound:
    """A plan with its addresses filled in. It is launched kernel by kernel once, and is a graph from then on."""

    def __init__(self, plan: Plan, layouts: dict[Card, Layout]) -> None:
        self.plan, self.layouts = plan, layouts
        self.generations: list[int] = []
        self.segments: list[Callable[[], None]] = []
        self.results: list[_Result] = []
        self.runs = 0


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
        self._constants: dict[tuple[Card, Node], Tensor] = {}
        self._bound: dict[tuple[Shape, bool], _Bound] = {}  # the least recently used first

    def run(
        self, batch: Batch, counts: Sequence[int], inputs: Sequence[Floats] = (), choices: Sequence[Choice | None] = ()
    ) -> tuple[Floats, list[Candidates | None]]:
        """`counts` are the rows at each level. `choices` has one for each row of the last level, or is empty."""
        best = max((power_of_two(choice.top_k) for choice in choices if choice), default=0)
        choices, supplied = choices if best else (), batch.supplied is not None
        bound = self._prepare(shape_of(batch, counts, best), supplied, batch, choices)
        try:
            self._upload(bound, batch, counts, inputs, choices)
            for segment, run in zip(bound.plan.segments, bound.segments, strict=True):
                for to, source in segment.copies:
                    self._view(to).copy_(self._view(source), non_blocking=True)
                run()
            for result in bound.results:
                if result.staged is not None:
                    result.staged.copy_(result.on_card, non_blocking=True)
        finally:
            # Also after Ctrl-C: the next step writes to the host memory that this one's copies read.
            for card in bound.layouts:
                card.synchronize()
        node, wanted = self.planner.result, counts[-1]
        if not wanted:
            return np.empty((0, node.width), np.float32), []
        if (rows := bound.results[0].rows) is None:
            values = bound.results[0].on_card.view(torch.float32).view(-1, stride_of(node))[:wanted, : node.width]
            values = values.to("cpu", copy=True).contiguous().numpy()
        else:
            values = rows[:wanted, : node.width].copy()
        keys: Any = bound.results[-1].rows
        return values, [choice and candidates_from(keys[row, : choice.top_k]) for row, choice in enumerate(choices)]

    def _prepare(self, shape: Shape, supplied: bool, batch: Batch, choices: Sequence[Choice | None]) -> _Bound:
        bound = self._bound.pop((shape, supplied), None) or self._plan(shape, supplied)
        self._bound[shape, supplied] = bound
        if len(self._bound) > _MOST_SHAPES:
            del self._bound[next(iter(self._bound))]
        for card, layout in bound.layouts.items():
            self._workspaces[card].reserve(bound.plan.sizes[card], layout.words(batch, choices))
        generations = [self._workspaces[card].generation for card in bound.layouts]
        if generations != bound.generations:
            bound.segments, bound.runs = [self._launches(bound, segment) for segment in bound.plan.segments], 0
            bound.results = self._results(bound.plan, shape)
            bound.generations = generations
        if bound.runs == 1:
            pairs = zip(bound.plan.segments, bound.segments, strict=True)
            bound.segments = [segment.card.capture(launch_all) for segment, launch_all in pairs]
        bound.runs += 1
        return bound

    def _plan(self, shape: Shape, supplied: bool) -> _Bound:
        plan, layouts = self.planner.plan(shape, supplied), {}
        for card in plan.sizes:
            launches = [launch for segment in plan.segments if segment.card is card for launch in segment.launches]
            card.prepare(launch.kernel for launch in launches)
            fields = {x.name for launch in launches for x in launch.arguments if isinstance(x, Field)}
            layouts[card] = Layout(shape, fields, {place.kind for place in self._places if place.card is card})
        return _Bound(plan, layouts)

    def _launches(self, bound: _Bound, segment: Segment) -> Callable[[], None]:
        card, workspace = segment.card, self._workspaces[segment.card]
        buffers, description = workspace.buffers.data_ptr(), workspace.description.data_ptr()

        def address(argument: Argument) -> int:
            match argument:
                case Buffer():
                    return buffers + bound.plan.spans[card, argument].offset
                case Field(name, index):
                    return description + 4 * (bound.layouts[card].starts[name] + index)
                case Constants(node):
                    if (card, node) not in self._constants:
                        values = torch.tensor(node.constants).view(torch.uint8)
                        self._constants[card, node] = card.allocate(len(values)).copy_(values)
                    return self._constants[card, node].data_ptr()
            return argument

        with card.current():
            calls = [
                partial(card.launcher(kernel, grid), *map(address, values)) for kernel, grid, values in segment.launches
            ]

        def launch_all() -> None:
            with card.current():
                for call in calls:
                    call()

        return launch_all

    def _results(self, plan: Plan, shape: Shape) -> list[_Result]:
        results, used = [], 0
        for buffer, kind in [(Buffer(self.planner.result), np.float32), (BEST, np.int64)]:
            if shape.rows[-1] and (card := plan.homes.get(buffer)):
                span, staging = plan.spans[card, buffer], self._workspaces[card].results
                if buffer is not BEST and span.size > len(staging) // 2:
                    results.append(_Result(self._view(span), None, None))
                    continue
                staged, used = staging[used : used + span.size], used + span.size
                results.append(_Result(self._view(span), staged, staged.numpy().view(kind).reshape(shape.rows[-1], -1)))
        return results

    def _upload(
        self,
        bound: _Bound,
        batch: Batch,
        counts: Sequence[int],
        inputs: Sequence[Floats],
        choices: Sequence[Choice | None],
    ) -> None:
        for card, layout in bound.layouts.items():
            workspace = self._workspaces[card]
            size = 4 * layout.fill(workspace.words, card, batch, counts, choices)
            workspace.description[:size].copy_(workspace.staged[:size], non_blocking=True)
        given = {
            Buffer(node): np.pad(values, [(0, 0), (0, stride_of(node) - node.width)])
            for node, values in zip(self.planner.inputs, inputs, strict=True)
        }
        if batch.supplied is not None and len(batch.supplied):
            given[SUPPLIED] = batch.supplied
        for buffer, values in given.items():
            data = torch.from_numpy(np.array(values, np.float32).ravel().view(np.uint8))
            self._view(bound.plan.spans[bound.plan.homes[buffer], buffer])[: len(data)].copy_(data)

    def _view(self, span: Span) -> Tensor:
        return self._workspaces[span.card].view(span)

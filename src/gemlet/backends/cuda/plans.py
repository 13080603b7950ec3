"""A program's launches for one shape of step, with each buffer given its place in a card's workspace."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gemlet.backends.cuda.attention_kernels import lower_attention
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.product_kernels import lower_experts, lower_products
from gemlet.backends.cuda.row_kernels import lower_rows
from gemlet.backends.cuda.source import Buffer, Context, Launch, Lowered, Shape, bytes_of
from gemlet.backends.cuda.stages import Attention, Experts, Products, Rows, Stage, group, is_product, nodes_of
from gemlet.backends.cuda.top_k_kernels import BEST, lower_ranking
from gemlet.backends.recorder import Code, Node

SUPPLIED = Buffer("supplied")  # [any, width], the embeddings that a step brings

_ALIGNMENT = 256


class Span(NamedTuple):
    card: Card
    offset: int
    size: int


@dataclass
class Segment:
    """Work for one card: first the copies of what it needs from others, and then the launches."""

    card: Card
    copies: list[tuple[Span, Span]] = field(default_factory=list)  # to, from
    launches: list[Launch] = field(default_factory=list)


class Plan(NamedTuple):
    segments: list[Segment]
    spans: dict[tuple[Card, Buffer], Span]
    homes: dict[Buffer, Card]  # where each is written
    sizes: dict[Card, int]  # of the workspace


class Planner:
    def __init__(self, nodes: Sequence[Node], result: Node, home: Card, logits: Node | None = None) -> None:
        """`logits` come from `result`, and are computed only for shapes that ask for the best tokens."""
        self.result, self._logits, self._home = result, logits, home
        self.inputs = [node for node in nodes if node.code is Code.Input]
        self._embedding = next((node for node in nodes if node.code is Code.Embed), None)
        results = [result, logits] if logits else [result]
        self._stages = group(nodes, results, home)
        self._members = {stage: nodes_of(stage) for stage in self._stages}
        stage_of = {node: stage for stage, members in self._members.items() for node in members}
        read, whole = set(results), set(results)
        for node in nodes:
            read.update(source for source in node.inputs if stage_of.get(source) is not stage_of.get(node))
            if is_product(node) or node.code in (Code.Attend, Code.Experts) or "y_width" in node.settings:
                whole.update(node.inputs[-1:] if node.code is Code.Function else node.inputs)
        self._stored, self._summable = frozenset(read), frozenset(read - whole)
        self._head = stage_of[logits] if logits else None
        self._lowered: dict[Hashable, Lowered] = {}

    def plan(self, shape: Shape, supplied: bool = False) -> Plan:
        """With `supplied`, there is room for as many supplied embeddings as the step has rows."""
        given = {Buffer(node): bytes_of(node, shape.rows[0]) for node in self.inputs}
        work = [(self._home, Lowered([], given, {}))]
        if self._embedding:
            size = bytes_of(self._embedding, shape.rows[0] * supplied)
            work.append((self._embedding.matrices[0].card, Lowered([], {SUPPLIED: size}, {})))
        terms: dict[Node, int] = {}
        for stage in self._stages:
            if (shape.best or stage is not self._head) and any(shape.rows[x.level] for x in self._members[stage]):
                work.append((stage.card, self._lower(stage, shape, terms)))
                terms |= work[-1][1].terms
        if shape.best and self._logits and self._head:
            context = Context(self._head.card, shape, {}, frozenset(), frozenset())
            work.append((self._head.card, lower_ranking(self._logits, context)))
        return _place(work, kept={Buffer(self.result), BEST})

    def _lower(self, stage: Stage, shape: Shape, terms: dict[Node, int]) -> Lowered:
        """Writing source takes longer than a step, so shapes share what they can of it."""
        members = self._members[stage]
        own = {source: terms[source] for node in members for source in node.inputs if source in terms}
        key: Hashable = (stage, *(shape.rows[node.level] for node in members), *own.items())
        if isinstance(stage, Attention):
            key = (key, shape.runs, shape.decoding)
        if key not in self._lowered:
            context = Context(stage.card, shape, own, self._stored, self._summable)
            match stage:
                case Rows():
                    self._lowered[key] = lower_rows(stage, context)
                case Products():
                    self._lowered[key] = lower_products(stage, context)
                case Attention():
                    self._lowered[key] = lower_attention(stage, context)
                case Experts():
                    self._lowered[key] = lower_experts(stage, context)
        return self._lowered[key]


def _place(work: Sequence[tuple[Card, Lowered]], kept: set[Buffer]) -> Plan:
    """A buffer lives from the stage that writes it to the last one that names it."""
    named = [
        dict.fromkeys(x for launch in lowered.launches for x in launch.arguments if isinstance(x, Buffer))
        for _, lowered in work
    ]
    last = {buffer: index for index, buffers in enumerate(named) for buffer in buffers}
    plan = Plan([], {}, {}, defaultdict(int))
    live: dict[Card, dict[Buffer, Span]] = defaultdict(dict)

    def allocate(card: Card, buffer: Buffer, size: int) -> Span:
        offset = 0
        for other in sorted(live[card].values(), key=lambda span: span.offset):
            if other.offset - offset >= size:
                break
            offset = max(offset, -(-(other.offset + other.size) // _ALIGNMENT) * _ALIGNMENT)
        span = live[card][buffer] = plan.spans[card, buffer] = Span(card, offset, size)
        plan.sizes[card] = max(plan.sizes[card], offset + size)
        return span

    for index, (card, lowered) in enumerate(work):
        for buffer, size in lowered.buffers.items():
            allocate(card, buffer, size)
            plan.homes[buffer] = card
        copies = []
        for buffer in named[index]:
            if buffer not in plan.homes:  # no row needs it, so nothing is read from it
                plan.spans[card, buffer] = Span(card, 0, 0)
            elif (card, buffer) not in plan.spans:
                source = plan.spans[plan.homes[buffer], buffer]
                copies.append((allocate(card, buffer, source.size), source))
        if lowered.launches:
            if copies or not plan.segments or plan.segments[-1].card is not card:
                plan.segments.append(Segment(card, copies))
            plan.segments[-1].launches += lowered.launches
            for spans in live.values():
                for buffer in [buffer for buffer in spans if last.get(buffer, -1) <= index and buffer not in kept]:
                    del spans[buffer]
    return plan

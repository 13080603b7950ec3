"""Grouping recorded ops into stages, each of which is one launch or a few."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gemlet.backends.cuda.cards import Card
from gemlet.backends.recorder import ELEMENTWISE, Code, Function, Node


@dataclass(eq=False)
class Rows:
    """Row-local ops. A program takes one row through all of them, in registers."""

    card: Card
    nodes: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Products:
    """Products that do not depend on each other.

    Each part is a list of nodes, which ends with the one that is stored. It has one product or several of one width,
    and the elementwise ops that join them: `activation(gate x) * up x`, say.
    """

    card: Card
    parts: list[list[Node]] = field(default_factory=list)


@dataclass(eq=False)
class Attention:
    card: Card
    before: Rows | None  # turns the queries and writes the keys
    node: Node
    result: Node  # `node`, or its rounding for the next product


@dataclass(eq=False)
class Experts:
    card: Card
    node: Node


Stage = Rows | Products | Attention | Experts


def nodes_of(stage: Stage) -> list[Node]:
    match stage:
        case Rows():
            return stage.nodes
        case Products():
            return [node for part in stage.parts for node in part]
        case Attention():
            return list(dict.fromkeys([*(stage.before.nodes if stage.before else ()), stage.node, stage.result]))
        case Experts():
            return [stage.node]


def is_product(node: Node) -> bool:
    return node.code is Code.Linear and not node.matrices[0].small


def group(nodes: Sequence[Node], results: Sequence[Node], home: Card) -> list[Stage]:
    """A node joins the earliest stage of its sort that its inputs allow, but none more than a layer back.

    What waits for nothing recent, such as a layer's own embedding, so costs no launch, and is not kept for long.
    """
    uses = Counter([*results, *(source for node in nodes for source in node.inputs)])
    parts = {node: part for node in nodes if (part := _part_ending_in(node, uses, node in results))}
    absorbed = {node for part in parts.values() for node in part[:-1]}
    rounded = {node.inputs[0]: node for node in nodes if node.applies(Function.Quantise) and uses[node.inputs[0]] == 1}
    stages: list[Stage] = []
    index_of = {node: -1 for node in nodes if node.code is Code.Input}
    attentions = [0, 0]  # the indices of the last two

    def join(sort: type[Rows | Products], members: list[Node]) -> None:
        card = next((card for card in map(_card_of, members) if card), None)
        # Within a row stage a row meets the ops in order, so there an input may share the stage.
        ready = [index_of[source] + (sort is Products) for x in members for source in x.inputs if source in index_of]
        floor = len(stages) - 1 if members[0].code is Code.KvWrite else attentions[-2]
        for index in range(max(0, floor, *ready), len(stages) + 1):
            if index == len(stages):
                stages.append(sort(card or (stages[-1].card if stages else home)))
            if isinstance(stage := stages[index], sort) and card in (None, stage.card):
                stage.nodes.extend(members) if isinstance(stage, Rows) else stage.parts.append(members)
                index_of.update(dict.fromkeys(members, index))
                return

    for node in nodes:
        if node in absorbed or node in index_of:
            continue
        if node.code is Code.Attend:
            card, last = node.settings["kv"].card, stages[-1] if stages else None
            before = last if isinstance(last, Rows) and last.card is card else None
            stages[len(stages) - bool(before) :] = [Attention(card, before, node, rounded.get(node, node))]
            attentions.append(len(stages) - 1)
            index_of.update(dict.fromkeys(nodes_of(stages[-1]), len(stages) - 1))
        elif node.code is Code.Experts:
            stages.append(Experts(node.matrices[0].card, node))
            index_of[node] = len(stages) - 1
        elif node in parts or is_product(node):
            join(Products, parts.get(node, [node]))
        else:
            join(Rows, [node])
    return stages


def _part_ending_in(last: Node, uses: Counter[Node], is_result: bool) -> list[Node]:
    """The products and elementwise ops that only `last` needs, if no row stage would follow them otherwise."""

    def tree(node: Node) -> list[Node]:
        if is_product(node):
            return [node]
        if not node.applies(*ELEMENTWISE, Function.Quantise):
            return []
        below = [member for source in node.inputs if uses[source] == 1 for member in tree(source)]
        return [*below, node] if below else []

    return tree(last) if is_result or last.applies(Function.Quantise) else []


def _card_of(node: Node) -> Card | None:
    """None if it can run anywhere."""
    holder = node.matrices[0] if node.matrices else node.settings.get("kv")
    card: Card | None = holder and holder.card
    return card

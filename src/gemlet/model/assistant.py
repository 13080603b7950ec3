"""Gemma 4's assistant: a few narrow decoder layers that guess a larger model's next tokens.

It writes no keys or values. It reads its target's, and asks every query of a draft from the same position.
"""

from dataclasses import dataclass

from gemlet.model.decoder import Decoder
from gemlet.model.ops import Ops, T
from gemlet.model.spec import ModelSpec, Shapes


@dataclass(frozen=True)
class AssistantSpec:
    decoder: ModelSpec  # each `kv_source` is negative: a layer of the target, counted from its end
    target_width: int
    clusters: int = 0  # of equally many tokens each; 0 if the head scores every token
    chosen_clusters: int = 0

    def shapes(self) -> Shapes:
        """It has a `head` but no `embedding`, since tokens come in through the target's table."""
        width = self.decoder.width
        shapes = {name: shape for name, shape in self.decoder.shapes().items() if name != "embedding"}
        shapes |= {"from_target": (width, 2 * self.target_width), "to_target": (self.target_width, width)}
        return shapes | ({"centroids": (self.clusters, width)} if self.clusters else {})


def assist(ops: Ops[T], spec: AssistantSpec, joined: T, *turns: T) -> T:
    """The assistant's final state, from a token's embedding joined with the target-sized state that chose the token.

    `turns` go with `spec.decoder.ropes`. They are given because the query's position lies past the last key.
    """
    by_rope = dict(zip(spec.decoder.ropes, turns, strict=True))
    return Decoder(ops, spec.decoder, ops.linear(joined, "from_target"), by_rope).run()


def scores(ops: Ops[T], spec: AssistantSpec, state: T) -> T:
    """Of each cluster or, if there are none, of each token."""
    return ops.linear(state, "centroids" if spec.clusters else "head")


def as_target(ops: Ops[T], state: T) -> T:
    """What stands in for the target's hidden state in the next round."""
    return ops.linear(state, "to_target")

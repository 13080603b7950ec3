"""Gemma 3n's residual: several streams, of which a layer computes the first and predicts the rest."""

from functools import reduce
from typing import Generic

from gemlet.model.ops import Ops, T
from gemlet.model.spec import AltUpSpec, ModelSpec

_MAGNITUDE_FLOOR = 1e-5


class AltUp(Generic[T]):
    def __init__(self, ops: Ops[T], model: ModelSpec, spec: AltUpSpec, embedded: T) -> None:
        self.ops, self.model = ops, model
        self.streams = self._project([embedded] * spec.streams, "altup_in")

    def predict(self, index: int) -> T:
        """Mix the streams into a guess of the layer's output, and return the one that the layer computes."""
        ops, count = self.ops, len(self.streams)
        weights = self._coefficients(self.streams[0], index, "altup_predict")

        def guess(target: int) -> T:
            terms = [ops.mul(x, ops.columns(weights, target * count + i, 1)) for i, x in enumerate(self.streams)]
            return reduce(ops.add, [*terms, self.streams[target]])

        self.streams = [guess(target) for target in range(count)]
        return self.streams[0]

    def correct(self, computed: T, index: int) -> T:
        """Move every stream by its share of the first one's error, and return the first."""
        ops = self.ops
        guesses = [ops.take_rows(x, index) for x in self.streams]
        weights = self._coefficients(computed, index, "altup_correct")
        error = ops.add(computed, ops.scale(guesses[0], -1.0))
        self.streams = [
            ops.add(x, ops.add(error, ops.mul(error, ops.columns(weights, i, 1)))) for i, x in enumerate(guesses)
        ]
        return self.streams[0]

    def add_to_others(self, y: T) -> None:
        self.streams[1:] = [self.ops.add(x, y) for x in self.streams[1:]]

    def laurel(self, x: T, index: int) -> T:
        """The learned low-rank path that runs beside attention."""
        ops, at = self.ops, f"layers.{index}."
        low_rank = ops.linear(ops.linear(x, at + "laurel_in"), at + "laurel_out")
        return ops.add(x, ops.rms_norm(low_rank, at + "laurel_norm", self.model.eps))

    def merge(self) -> T:
        streams = self._project(self.streams, "altup_out")
        return self.ops.scale(reduce(self.ops.add, streams), 1 / len(streams))

    def _project(self, streams: list[T], weight: str) -> list[T]:
        first, *others = streams
        projected = [self.ops.linear(x, f"{weight}.{i}") for i, x in enumerate(others, start=1)]
        return [first, *(self.ops.match_magnitude(x, first, _MAGNITUDE_FLOOR) for x in projected)]

    def _coefficients(self, x: T, index: int, weight: str) -> T:
        ops, at = self.ops, f"layers.{index}."
        normed = ops.scale(ops.rms_norm(x, at + "altup_router_norm", self.model.eps), 1 / self.model.width)
        return ops.linear(ops.tanh(ops.linear(normed, at + "altup_router")), at + weight)

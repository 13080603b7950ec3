"""The operations that model definitions are written in.

A value `T` is `[rows, width]`: the rows of all sequences in a step, packed, with no batch axis and no padding.
Weights are named as in `ModelSpec.shapes`. A definition may not look at a value, since the native back end only
records it.
"""

from typing import Protocol, TypeVar

from gemlet.model.family import Activation

T = TypeVar("T")


class Ops(Protocol[T]):
    def embed(self, scale: float) -> T:
        """Each token's row of `embedding` times `scale`; a supplied row (an image's) replaces it, unscaled."""

    def lookup(self, table: str, start: int, count: int) -> T:
        """Columns `[start, start + count)` of each token's row. A token that has no row reads row 0."""

    def take_rows(self, x: T, layer: int) -> T:
        """Keep the rows that need the output of `layer`. They always come first."""

    def columns(self, x: T, start: int, count: int) -> T: ...

    def linear(self, x: T, weight: str) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def mul(self, x: T, y: T) -> T:
        """`y` has the width of `x`, or width 1."""

    def scale(self, x: T, factor: float) -> T: ...

    def gain(self, x: T, weight: str) -> T:
        """Multiply by a stored vector, or a stored scalar."""

    def bias(self, x: T, weight: str) -> T: ...

    def clamp(self, x: T, low: float, high: float) -> T: ...

    def tanh(self, x: T) -> T: ...

    def activate(self, x: T, kind: Activation) -> T: ...

    def sparsify(self, x: T, cutoff: float) -> T:
        """`max(0, x - mean - cutoff * deviation)`, with each row's own mean and population deviation."""

    def rms_norm(self, x: T, weight: str | None, eps: float, group: int | None = None) -> T:
        """Norm each run of `group` columns (by default the whole row), then multiply it by `weight`."""

    def layer_norm(self, x: T, weight: str, eps: float) -> T:
        """Centre each row, then `rms_norm` it."""

    def match_magnitude(self, x: T, like: T, floor: float) -> T:
        """`x * sqrt(mean(like²) / max(mean(x²), floor))`, by row."""

    def turns(self, frequencies: tuple[float, ...]) -> T:
        """The cosines and then the sines of each row's position times `frequencies`, multiplied in float32."""

    def rope(self, x: T, turns: T, group: int) -> T:
        """In each run of `group` columns, rotate the pairs `(i, i + group / 2)`.

        `turns` holds one or more runs of `group` columns (cosines, sines), which the runs of `x` use in rotation.
        """

    def kv_write(self, k: T, v: T, layer: int, head_dim: int) -> None: ...

    def attend(self, q: T, layer: int, scale: float, cap: float = 0.0) -> T:
        """Attend over what `layer` wrote, each row within its own key range. Scores are `cap * tanh(s / cap)`."""

    def route(self, scores: T, chosen: int, gain: str) -> T:
        """Pick each row's best experts, weighted by a softmax over those alone times the expert's `gain`.

        Only `experts` can read the result.
        """

    def experts(self, x: T, routes: T, gate: str, up: str, down: str, kind: Activation) -> T:
        """The weighted sum of each row's chosen gated MLPs."""


def affine(ops: Ops[T], x: T, weight: str) -> T:
    return ops.bias(ops.linear(x, weight), weight + ".bias")


def biased_norm(ops: Ops[T], x: T, weight: str, eps: float) -> T:
    """PyTorch's LayerNorm."""
    return ops.bias(ops.layer_norm(x, weight, eps), weight + ".bias")

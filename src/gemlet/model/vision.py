"""The image encoders: from pixels to rows that take the place of token embeddings.

A row is a patch, in reading order. Whatever works on rows alone is a block of ops, which a back end runs; whatever
needs to know where a patch lies (cutting, position embeddings, pooling) is numpy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gemlet.model.family import VisionKind
from gemlet.model.ops import Ops, T, affine, biased_norm
from gemlet.model.spec import Shapes

Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]  # [height, width, RGB]
Report = Callable[[int, int], None]  # (layers done, layers)
Grid = tuple[int, int]  # patches down, patches across

# Gemma 4 12B's layer norms keep PyTorch's default, whatever the config says.
_DIRECT_EPS = 1e-5
BOUNDS = ("input_min", "input_max", "output_min", "output_max")  # of a clipped matrix


@dataclass(frozen=True)
class VisionSpec:
    """An image encoder as data, and the weights that follow from it."""

    kind: VisionKind
    width: int
    text_width: int
    patch: int  # pixels along a patch's side
    pool: int  # patches along a token's side
    positions: int  # patches along the longest side that has embeddings; for SigLIP, along every side
    eps: float
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    ffn: int = 0
    rope_base: float = 100.0
    clipped: bool = False  # the layers' matrices have stored bounds on their inputs and outputs
    standardised: bool = False  # pooled states are shifted and scaled by stored vectors
    channels_first: bool = True  # a patch's values run (channel, y, x), not (y, x, channel)
    axes_interleaved: bool = False  # rows of `positions` run x0, y0, x1, ..., not x0, x1, ..., y0, ...

    @property
    def token_side(self) -> int:
        """Pixels along the side of the square that becomes one token."""
        return self.patch * self.pool

    def shapes(self) -> Shapes:
        """Every weight the encoder reads. Matrices are [outputs, inputs], except SigLIP's `projection`."""
        width, values = self.width, 3 * self.patch**2
        shapes: Shapes = {"patch": (width, values), "positions": (2 * self.positions, width)}
        if self.kind == "siglip":
            shapes |= {"positions": (self.positions**2, width), "final_norm": (width,)}
            shapes = _with_biases(shapes) | {"projection_norm": (width,), "projection": (width, self.text_width)}
        elif self.kind == "direct":
            shapes |= {"pixel_norm": (values,), "patch_norm": (width,), "final_norm": (width,)}
            shapes = _with_biases(shapes) | {"projection": (self.text_width, width)}
        else:
            shapes["projection"] = (self.text_width, width)
            if self.standardised:
                shapes |= {"pooled_mean": (width,), "pooled_gain": (width,)}
        layer = self._layer_shapes()
        return shapes | {f"layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}

    def roundable(self) -> set[str]:
        """The weights that a back end may round to 16-bit integers: those of every layer but the first.

        A trained tower magnifies an error a thousandfold in a few patches, and the more the earlier it is made. So 8
        bits are too few, and the patch embedding and the first layer need floats.
        """
        return {f"layers.{i}.{name}" for i in range(1, self.layers) for name in self._layer_shapes()}

    def _layer_shapes(self) -> Shapes:
        width, queries, keys = self.width, self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices: Shapes = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
        matrices |= {"up": (self.ffn, width), "down": (width, self.ffn)}
        norms: Shapes = {"attention_norm": (width,), "mlp_norm": (width,)}
        if self.kind == "siglip":
            return _with_biases(matrices | norms)
        matrices["gate"] = (self.ffn, width)
        norms |= {"post_attention_norm": (width,), "post_mlp_norm": (width,)}
        norms |= {"q_norm": (self.head_dim,), "k_norm": (self.head_dim,)}
        bounds: Shapes = {f"{name}.{bound}": (1,) for name in matrices for bound in BOUNDS if self.clipped}
        return matrices | norms | bounds


def _with_biases(shapes: Shapes) -> Shapes:
    return shapes | {f"{name}.bias": shape[:1] for name, shape in shapes.items() if name != "positions"}


class Read(Protocol):
    def __call__(self, weight: str, first: int = 0, count: int | None = None) -> Floats:
        """The values of a weight, or of `count` of its rows."""


class Tower:
    def __init__(self, spec: VisionSpec, run: Callable[..., Floats], read: Read) -> None:
        """`run(block, *arrays)` applies `block(ops, *values)`."""
        self.spec, self.run, self.read = spec, run, read

    def encode(self, pixels: Pixels, report: Report) -> Floats:
        """`[tokens, text width]`, for an image whose sides are multiples of `spec.token_side`."""
        grid = (pixels.shape[0] // self.spec.patch, pixels.shape[1] // self.spec.patch)
        encode = {"siglip": self.siglip, "gemma4": self.gemma4, "direct": self.direct}[self.spec.kind]
        return encode(self.patches(pixels, grid), grid, report)

    def siglip(self, patches: Floats, grid: Grid, report: Report) -> Floats:
        spec = self.spec
        x = self.run(lambda ops, x: affine(ops, x, "patch"), 2 * patches - 1) + self.read("positions")
        for index in range(spec.layers):
            x = self.run(partial(self.siglip_layer, at=f"layers.{index}."), x)
            report(index + 1, spec.layers)
        x = self.run(lambda ops, x: biased_norm(ops, x, "final_norm", spec.eps), x)
        x = self.run(lambda ops, x: ops.rms_norm(x, "projection_norm", spec.eps), self.pooled(x, grid))
        # Files hold this one matrix transposed, and it is a three-thousandth of the work.
        return x @ self.read("projection")

    def siglip_layer(self, ops: Ops[T], x: T, *, at: str) -> T:
        spec = self.spec
        normed = biased_norm(ops, x, at + "attention_norm", spec.eps)
        q, k, v = (affine(ops, normed, at + name) for name in "qkv")
        ops.kv_write(k, v, 0, spec.head_dim)
        x = ops.add(x, affine(ops, ops.attend(q, 0, spec.head_dim**-0.5), at + "o"))
        up = affine(ops, biased_norm(ops, x, at + "mlp_norm", spec.eps), at + "up")
        return ops.add(x, affine(ops, ops.activate(up, "gelu"), at + "down"))

    def gemma4(self, patches: Floats, grid: Grid, report: Report) -> Floats:
        spec, turns = self.spec, self.turns(grid)
        x = self.run(lambda ops, x: ops.linear(x, "patch"), 2 * patches - 1) + self.positions(grid)
        for index in range(spec.layers):
            x = self.run(partial(self.gemma4_layer, at=f"layers.{index}."), x, turns)
            report(index + 1, spec.layers)
        x = self.pooled(x, grid) * np.float32(math.sqrt(spec.width))
        if spec.standardised:
            x = (x - self.read("pooled_mean")) * self.read("pooled_gain")
        return self.run(self.project, x)

    def gemma4_layer(self, ops: Ops[T], x: T, turns: T, *, at: str) -> T:
        spec = self.spec

        def norm(x: T, weight: str) -> T:
            return ops.rms_norm(x, at + weight, spec.eps)

        def linear(x: T, weight: str) -> T:
            if not spec.clipped:
                return ops.linear(x, at + weight)
            bounds = [self.read(f"{at}{weight}.{bound}").item() for bound in BOUNDS]
            return ops.clamp(ops.linear(ops.clamp(x, *bounds[:2]), at + weight), *bounds[2:])

        def place(heads: T, weight: str) -> T:
            """The first half of a head turns with the patch's column, and the second with its row."""
            return ops.rope(ops.rms_norm(heads, at + weight, spec.eps, spec.head_dim), turns, spec.head_dim // 2)

        normed = norm(x, "attention_norm")
        q, k, v = (linear(normed, name) for name in "qkv")
        ops.kv_write(place(k, "k_norm"), ops.rms_norm(v, None, spec.eps, spec.head_dim), 0, spec.head_dim)
        x = ops.add(x, norm(linear(ops.attend(place(q, "q_norm"), 0, 1.0), "o"), "post_attention_norm"))
        normed = norm(x, "mlp_norm")
        gate, up = linear(normed, "gate"), linear(normed, "up")
        return ops.add(x, norm(linear(ops.mul(ops.activate(gate, "gelu"), up), "down"), "post_mlp_norm"))

    def direct(self, patches: Floats, grid: Grid, report: Report) -> Floats:
        def block(ops: Ops[T], x: T, positions: T) -> T:
            x = affine(ops, biased_norm(ops, x, "pixel_norm", _DIRECT_EPS), "patch")
            x = ops.add(biased_norm(ops, x, "patch_norm", _DIRECT_EPS), positions)
            return self.project(ops, biased_norm(ops, x, "final_norm", _DIRECT_EPS))

        x = self.run(block, patches, self.positions(grid))
        report(1, 1)
        return x

    def project(self, ops: Ops[T], x: T) -> T:
        return ops.linear(ops.rms_norm(x, None, self.spec.eps), "projection")

    def patches(self, pixels: Pixels, grid: Grid) -> Floats:
        """`[patches, 3 * patch²]`, from 0 to 1."""
        cut = pixels.reshape(grid[0], self.spec.patch, grid[1], self.spec.patch, 3)
        cut = cut.transpose((0, 2, 4, 1, 3) if self.spec.channels_first else (0, 2, 1, 3, 4))
        return cut.reshape(grid[0] * grid[1], -1).astype(np.float32) / np.float32(255)

    def positions(self, grid: Grid) -> Floats:
        """Each patch's embedding of its column plus that of its row. Nearly all of the table stays unread."""
        step, first_y = (2, 1) if self.spec.axes_interleaved else (1, self.spec.positions)
        down = self.read("positions", first_y, (grid[0] - 1) * step + 1)[::step]
        across = self.read("positions", 0, (grid[1] - 1) * step + 1)[::step]
        return (down[:, None] + across).reshape(-1, self.spec.width)

    def turns(self, grid: Grid) -> Floats:
        """`[patches, head_dim]`: the cosines and sines for the column, then those for the row."""
        pairs = self.spec.head_dim // 4
        frequencies = (self.spec.rope_base ** (-np.arange(pairs) / pairs)).astype(np.float32)
        y, x = np.indices(grid, np.float32).reshape(2, -1, 1) * frequencies
        return np.concatenate([np.cos(x), np.sin(x), np.cos(y), np.sin(y)], axis=1)

    def pooled(self, x: Floats, grid: Grid) -> Floats:
        pool = self.spec.pool
        means: Floats = x.reshape(grid[0] // pool, pool, grid[1] // pool, pool, -1).mean(axis=(1, 3))
        return means.reshape(-1, self.spec.width)

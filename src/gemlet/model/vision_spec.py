"""An image encoder as data, and the weights that follow from it."""

from dataclasses import dataclass

from gemlet.model.family import VisionKind
from gemlet.model.spec import Shapes

BOUNDS = ("input_min", "input_max", "output_min", "output_max")


@dataclass(frozen=True)
class VisionSpec:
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

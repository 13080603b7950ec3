"""Attention within key ranges. Nothing here writes in place, so gradients pass through it."""

import torch
from torch import Tensor
from torch.nn import functional

# The most scores, or entries of a mask, that exist at once: 256 MiB as float32.
MAX_SCORES = 1 << 26


def attend(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor | None, scale: float, cap: float) -> Tensor:
    """`q` and the result are [batch, queries, heads * size]; `k` and `v` are [batch, keys, KV heads, size].

    `ranges` is [2, batch, queries]: a query sees the keys [low, high). Without it, every query sees every key.
    """
    batch, keys, kv_heads, size = k.shape
    queries, group = q.shape[1], q.shape[2] // (kv_heads * size)
    # The heads that share a KV head become more queries of that one head, so no kernel has to repeat its keys.
    q = q.to(k.dtype).reshape(batch, queries, kv_heads, group, size).transpose(1, 2).flatten(2, 3)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if ranges is not None:
        ranges = ranges.repeat_interleave(group, dim=2)[:, :, None, :, None]

    # Fused kernels hold only the mask, which the heads share. Apple's may hold every score.
    tile = max(1, MAX_SCORES // (batch * keys * (kv_heads if cap or k.is_mps else 1)))
    parts = []
    for start in range(0, queries * group, tile):
        some, visible = q[:, :, start : start + tile], None
        if ranges is not None:
            low, high = ranges[:, :, :, start : start + tile]
            places = torch.arange(keys, dtype=ranges.dtype, device=ranges.device)
            visible = (places >= low) & (places < high)
        if cap:
            parts.append(_capped(some, k, v, visible, scale, cap))
        else:
            parts.append(functional.scaled_dot_product_attention(some, k, v, visible, scale=scale))
    out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
    return torch.unflatten(out, 2, (queries, group)).transpose(1, 2).flatten(2).float()


def _capped(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, cap: float) -> Tensor:
    """No fused kernel that needs no compiler can cap its scores."""
    scores = torch.tanh((q @ k.mT).float() * (scale / cap)) * cap
    if visible is not None:
        scores = torch.where(visible, scores, -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


class OpenAttention:
    """Keys and values kept as plain tensors for one pass, in which every row sees every row."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._written: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        self._written[layer] = k.to(self._dtype)[None], v.to(self._dtype)[None]

    def attend(self, q: Tensor, layer: int, scale: float, cap: float) -> Tensor:
        return attend(q[None], *self._written[layer], None, scale, cap)[0]

"""RoPE frequencies, rounded to float32 at each step as transformers rounds them.

The rounding matters: at position 100,000 one unit in a frequency's last place turns a key by 0.01 radians.
"""

import math

import numpy as np
from numpy.typing import NDArray

from gemlet.checkpoint.fields import Fields
from gemlet.checkpoint.files import quoted

Frequencies = NDArray[np.float32]


def plain_rope(base: float, head_dim: int) -> Frequencies:
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    # The power is taken in float64 because numpy's float32 one differs in the last place between CPUs.
    return np.float32(1) / (base ** exponents.astype(np.float64)).astype(np.float32)


def configured_rope(rope: Fields, head_dim: int) -> Frequencies:
    """From one set of transformers' `rope_parameters`."""
    kind = rope.text("rope_type", rope.text("type", "default"))
    frequencies = plain_rope(rope.number("rope_theta", low=1), head_dim)
    share = rope.number("partial_rotary_factor", 1.0, low=0, high=1)
    if kind == "proportional":
        frequencies[int(share * head_dim // 2) :] = 0
        return frequencies / np.float32(rope.number("factor", 1.0))
    if share != 1:
        rope.unsupported("RoPE over part of each head (partial_rotary_factor)")
    if kind == "linear":
        return frequencies / np.float32(rope.number("factor"))
    if kind == "llama3":
        return _llama3(frequencies, rope)
    if kind != "default":
        rope.unsupported(f"RoPE scaling of type {quoted(kind)}")
    return frequencies


def _llama3(frequencies: Frequencies, rope: Fields) -> Frequencies:
    """Slow pairs are slowed by the whole factor, fast ones not at all, and those between by a blend."""
    factor, low, high = rope.number("factor"), rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.invalid("high_freq_factor", "more than low_freq_factor")
    turns = rope.integer("original_max_position_embeddings") / (2 * math.pi / frequencies)
    blend = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray((1 - blend) * frequencies / factor + blend * frequencies, np.float32)

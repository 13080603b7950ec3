"""RoPE frequencies, rounded to float32 at each step as transformers rounds them.

The rounding matters: at position 100,000 one unit in a frequency's last place turns a key by 0.01 radians.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gemlet.formats.fields import MAX_SIZE, Fields
from gemlet.formats.files import quoted
from gemlet.model.spec import YarnSpec

Frequencies = NDArray[np.float32]

# YaRN leaves alone the pairs that turn this often in the original context, and fully slows those that turn this rarely.
YARN_FAST_TURNS, YARN_SLOW_TURNS = 32, 1


def plain_rope(base: float, head_dim: int) -> Frequencies:
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    # The power is taken in float64 because numpy's float32 one differs in the last place between CPUs.
    return np.float32(1) / (base ** exponents.astype(np.float64)).astype(np.float32)


def yarn_rope(yarn: YarnSpec, head_dim: int) -> Frequencies:
    def pair_with(turns: float) -> float:
        return head_dim / 2 * math.log(yarn.original_context / (2 * math.pi * turns), yarn.base)

    first = max(math.floor(pair_with(YARN_FAST_TURNS)), 0)
    last = min(math.ceil(pair_with(YARN_SLOW_TURNS)), head_dim - 1)
    slowed = np.clip((np.arange(head_dim // 2, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)
    frequencies = plain_rope(yarn.base, head_dim)
    return np.asarray(frequencies / yarn.factor * slowed + frequencies * (1 - slowed), np.float32)


def refuse_tuned_yarn(fields: Fields, usual: dict[str, object]) -> None:
    """llama.cpp and transformers agree on YaRN only with its usual settings."""
    for key, value in usual.items():
        if fields.get(key, value) != value:
            fields.unsupported(f"YaRN with its own {key}")


def rope_type(rope: Fields) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def configured_yarn(rope: Fields) -> YarnSpec:
    """From one set of transformers' `rope_parameters`."""
    usual = {"beta_fast": YARN_FAST_TURNS, "beta_slow": YARN_SLOW_TURNS, "truncate": True, "partial_rotary_factor": 1}
    refuse_tuned_yarn(rope, dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim")) | usual)
    base, factor = rope.number("rope_theta", low=2), rope.number("factor", low=1, high=1024)
    return YarnSpec(base, factor, rope.integer("original_max_position_embeddings", high=int(MAX_SIZE / factor)))


def configured_rope(rope: Fields, head_dim: int) -> Frequencies:
    """From one set of transformers' `rope_parameters`."""
    kind = rope_type(rope)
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


def rope_parts(rope: Sequence[float]) -> tuple[float, float, Frequencies]:
    """The base, the linear factor and a further divisor for each pair (infinite if it never turns) that give `rope`."""
    frequencies, head_dim = np.array(rope, np.float32), 2 * len(rope)
    factor = float(f"{1 / rope[0]:.6g}") if rope[0] else 1.0
    base, divisors = 1e4, np.full(len(rope), np.inf, np.float32)
    turning = np.flatnonzero(frequencies)
    # Of the bases that the second and the last turning pair suggest, the roundest that gives most pairs exactly.
    guesses = [(rope[0] / rope[pair]) ** (len(rope) / pair) for pair in {*turning[1:2], *turning[1:][-1:]}]
    if bases := [float(f"{guess:.{digits}g}") for digits in range(1, 9) for guess in guesses]:
        base = max(bases, key=lambda base: np.sum(plain_rope(base, head_dim) / np.float32(factor) == frequencies))
    divisors[turning] = (plain_rope(base, head_dim) / np.float32(factor))[turning] / frequencies[turning]
    divisors[abs(divisors - 1) < 1e-6] = 1
    return base, factor, divisors

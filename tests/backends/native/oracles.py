"""Random tensors of every type, and what the kernels should make of them, in numpy."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

# Type -> (where a block keeps its float16 factors, the bytes of its smaller scales). The rest are levels.
QUANTISED = {
    "Q4_0": ([0], range(0)),
    "Q4_1": ([0, 2], range(0)),
    "Q5_0": ([0], range(0)),
    "Q5_1": ([0, 2], range(0)),
    "Q8_0": ([0], range(0)),
    "IQ4_NL": ([0], range(0)),
    "Q2_K": ([80, 82], range(16)),
    "Q3_K": ([108], range(96, 108)),
    "Q4_K": ([0, 2], range(4, 16)),
    "Q5_K": ([0, 2], range(4, 16)),
    "Q6_K": ([208], range(192, 208)),
    "IQ4_XS": ([0], range(2, 8)),
}
TYPES = ["F32", "F16", "BF16", *QUANTISED]


def block_values(kind: str) -> int:
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]


def random_bytes(rng, kind: str, rows: int, columns: int, *, levels: int | None = None, octaves: int = 2) -> np.ndarray:
    """A stored matrix as [rows][bytes]. Its factors span `octaves`; `levels` fills every byte of levels."""
    if kind not in QUANTISED:
        stored = quants.quantize(rng.standard_normal((rows, columns), np.float32), GGMLQuantizationType[kind])
        return stored.view(np.uint8)
    values, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    factors, scales = QUANTISED[kind]
    blocks = rng.integers(0, 256, (rows * columns // values, size), np.uint8)
    if levels is not None:
        blocks[:, [at for at in range(size) if at not in scales]] = levels
    for at in factors:
        sizes = 2.0 ** (rng.uniform(-octaves / 2, octaves / 2, (len(blocks), 1)) - 7)
        blocks[:, at : at + 2] = (sizes * rng.choice([-1, 1], sizes.shape)).astype("<f2").view(np.uint8)
    return blocks.reshape(rows, -1)


def decoded(kind: str, stored: np.ndarray) -> np.ndarray:
    return quants.dequantize(stored, GGMLQuantizationType[kind])


def rounded_to_bytes(x: np.ndarray) -> np.ndarray:
    """As float64, after rounding each 32 values of the last axis to 255 levels under one float32 scale."""
    width = x.shape[-1]
    padded = np.pad(x.astype(np.float32), [(0, 0)] * (x.ndim - 1) + [(0, -width % 32)])
    blocks = padded.reshape(*x.shape[:-1], -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    levels = np.rint(blocks * np.divide(np.float32(127), peak, out=np.zeros_like(peak), where=peak > 0))
    return (levels.astype(np.float64) * (peak / np.float32(127))).reshape(padded.shape)[..., :width]


def as_input(kind: str, x: np.ndarray) -> np.ndarray:
    """What a matrix of this type is multiplied with."""
    return rounded_to_bytes(x) if kind in QUANTISED else x.astype(np.float64)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return x / 2 * (1 + np.tanh(x / 2))


ACTIVATIONS = {"gelu": gelu, "silu": silu}


def as_stored(kv_type: str, x: np.ndarray) -> np.ndarray:
    if kv_type == "Q8":
        return rounded_to_bytes(x)
    return x.astype({"F16": np.float16, "F32": np.float32, "I16": np.float32}[kv_type]).astype(np.float64)


def attention(q, k, v, low, high, *, dim: int, kv_type: str, scale: float, cap: float) -> np.ndarray:
    """Row `i` of `q` over rows `[low[i], high[i])` of `k` and `v`, as those are after storage."""
    q, k, v = (x.reshape(len(x), -1, dim) for x in (q, k, v))
    k, v = (as_stored(kv_type, x) for x in (k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.mT * scale
    if cap:
        scores = cap * np.tanh(scores / cap)
    keys = np.arange(k.shape[1])
    scores = np.where((keys >= low[:, None]) & (keys < high[:, None]), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(len(q), -1)


def assert_same_bits(actual: np.ndarray, expected: np.ndarray, note: object = "") -> None:
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), str(note))

"""The values of GGUF's common types, by PyTorch operations that run on any device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gemlet.formats.tensors import BLOCKS

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def unpack(data: Tensor, kind: str) -> Tensor:
    """From contiguous [rows, bytes] to [rows, values]: a view for floats, and float32 for the other types."""
    if kind in FLOAT_DTYPES:
        return data.view(FLOAT_DTYPES[kind])
    blocks = data.view(-1, BLOCKS[kind][1])
    return _VALUES[kind](blocks, LEVELS[kind](blocks)).view(len(data), -1)


# All below take [blocks, bytes].
def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks.view(torch.float16)[:, at // 2, None].float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Numbers of `bits` bits. Each `run` of bytes holds the first `run` of them in its lowest bits, and so on up."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (torch.unflatten(data, 1, (-1, 1, run)) >> shifts[:, None]).flatten(1) & (1 << bits) - 1


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def six_bit_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the minimum of each 32 levels of Q4_K or Q5_K. The last four borrow bits from the first four."""
    early, late = blocks[:, 4:12], blocks[:, 12:16]
    low, high = early & 63, _fields(late, 4, 4) | early >> 6 << 4
    return torch.cat([low[:, :4], high[:, :4]], 1), torch.cat([low[:, 4:], high[:, 4:]], 1)


def _centred(blocks: Tensor, levels: Tensor, zero: int) -> Tensor:
    return (levels - zero).view(torch.int8) * _half(blocks, 0)


def _shifted(blocks: Tensor, levels: Tensor) -> Tensor:
    return (levels * _half(blocks, 0)).add_(_half(blocks, 2))


def _q4_or_5_k(blocks: Tensor, levels: Tensor) -> Tensor:
    scales, minima = six_bit_scales(blocks)
    scales, minima = _half(blocks, 0) * scales, _half(blocks, 2) * minima
    return (levels.view(-1, 8, 32) * scales[:, :, None]).sub_(minima[:, :, None])


def _q6_k(blocks: Tensor, levels: Tensor) -> Tensor:
    scales = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return (levels.view(torch.int8) - 32).view(-1, 16, 16) * scales[:, :, None]


# Each value's level, as an unsigned byte.
LEVELS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": lambda b: _fields(b[:, 2:], 4, 16),
    "Q4_1": lambda b: _fields(b[:, 4:], 4, 16),
    "Q5_0": lambda b: _five_bits(b[:, 2:]),
    "Q5_1": lambda b: _five_bits(b[:, 4:]),
    "Q8_0": lambda b: b[:, 2:] ^ 128,
    "Q4_K": lambda b: _fields(b[:, 16:], 4, 32),
    "Q5_K": lambda b: _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4,
    "Q6_K": lambda b: _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4,
}
_VALUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Q4_0": partial(_centred, zero=8),
    "Q4_1": _shifted,
    "Q5_0": partial(_centred, zero=16),
    "Q5_1": _shifted,
    "Q8_0": partial(_centred, zero=128),
    "Q4_K": _q4_or_5_k,
    "Q5_K": _q4_or_5_k,
    "Q6_K": _q6_k,
}
UNPACKED_TYPES = (*FLOAT_DTYPES, *LEVELS)

"""Stored tensors on the cards, repacked there into the layout of `formats.py`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemlet.backends.base import Floats
from gemlet.backends.cuda.cards import Card
from gemlet.backends.cuda.formats import FORMATS, HEADER_BYTES, matrix_bytes, row_bytes, type_on_card
from gemlet.backends.native.weights import dequantise
from gemlet.backends.torch.block_formats import LEVELS, six_bit_scales
from gemlet.backends.torch.weights import dtype_of
from gemlet.formats.tensors import BLOCKS, FLOAT_TYPES, StoredTensor, in_memory
from gemlet.model.adapter import LowRank
from gemlet.model.spec import layer_of

_CHUNK_VALUES = 1 << 24  # repacked at a time

# A float matrix this small, such as AltUp's, is multiplied inside a row kernel instead of getting a launch.
_SMALL_ROWS, _SMALL_VALUES = 16, 1 << 14


@dataclass(eq=False)
class Matrix:
    card: Card
    data: Tensor  # bytes
    type: str
    rows: int  # of each expert, in a stack
    columns: int
    quantised: bool  # whether its input is rounded to bfloat16
    small: bool = False
    experts: int = 1

    @property
    def address(self) -> int:
        return self.data.data_ptr() + HEADER_BYTES

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.type, self.columns)


class Weights:
    def __init__(
        self, tensors: Mapping[str, StoredTensor], dtype: torch.dtype, home: Card, layer_cards: Sequence[Card] = ()
    ) -> None:
        """`dtype` is that of the products' inputs. `home` holds all that `layer_cards` does not place."""
        self._tensors, self.dtype, self.home, self._layer_cards = tensors, dtype, home, layer_cards
        self.matrices: dict[str, Matrix] = {}

    def load_all(self) -> None:
        """Into one allocation for each card, since the allocator would round every matrix up by a megabyte or so."""
        sizes = {name: _size(tensor) for name, tensor in self._tensors.items() if len(tensor.shape) > 1}
        for card in dict.fromkeys(map(self._card, sizes)):
            own = {name: size for name, size in sizes.items() if self._card(name) is card}
            pieces = card.allocate(sum(own.values())).split_with_sizes(list(own.values()))
            for name, data in zip(own, pieces, strict=True):
                self._load(name, data)

    def vector(self, name: str) -> Floats:
        return self._tensors[name].floats().ravel()

    def matrix(self, name: str, *, load: bool = True) -> Matrix:
        if name not in self.matrices:
            self._load(name, self._card(name).allocate(_size(self._tensors[name])))
        return self.matrices[name]

    def factors(self, name: str, change: LowRank) -> tuple[Matrix, Matrix]:
        """An adapter's two matrices for `name`, in float32 on its card."""
        base = self.matrix(name)

        def upload(values: Floats) -> Matrix:
            stored = StoredTensor(in_memory(values.astype("<f4").tobytes()), 0, "F32", values.shape)
            data = base.card.allocate(_size(stored))
            _fill(data, stored)
            return Matrix(base.card, data, "F32", len(values), values.shape[1], base.quantised, base.small)

        return upload(change.a), upload(change.b * change.scale)

    def _card(self, name: str) -> Card:
        layer = layer_of(name) if self._layer_cards else None
        return self.home if layer is None else self._layer_cards[layer]

    def _load(self, name: str, data: Tensor) -> None:
        stored = self._tensors[name]
        *stack, rows, columns = stored.shape
        _fill(data, stored)
        small = stored.type in FLOAT_TYPES and not stack and rows <= _SMALL_ROWS and rows * columns <= _SMALL_VALUES
        dtype = dtype_of(name, stored.shape, self.dtype) if stored.type in FLOAT_TYPES else self.dtype
        rounded = not small and dtype != torch.float32
        kind = type_on_card(stored.type)
        self.matrices[name] = Matrix(self._card(name), data, kind, rows, columns, rounded, small, math.prod(stack))


def _size(stored: StoredTensor) -> int:
    return matrix_bytes(stored.type, math.prod(stored.shape[:-1]), stored.shape[-1])


def _fill(data: Tensor, stored: StoredTensor) -> None:
    data[:HEADER_BYTES].copy_(torch.arange(HEADER_BYTES // 4, dtype=torch.int32).view(torch.uint8))
    columns, stride = stored.shape[-1], row_bytes(stored.type, stored.shape[-1])
    if stored.expert_stride:
        pieces = [stored.expert(index) for index in range(stored.shape[0])]
    else:
        pieces = [replace(stored, shape=(math.prod(stored.shape[:-1]), columns), interleaved_heads=0)]
    count, step = pieces[0].shape[0], max(1, _CHUNK_VALUES // columns)
    targets = data[HEADER_BYTES : HEADER_BYTES + len(pieces) * count * stride].view(len(pieces), count, stride)
    for piece, target in zip(pieces, targets, strict=True):
        for first in range(0, count, step):
            packed = _repacked(piece.from_row(first, (min(step, count - first), columns)), data.device)
            target[first : first + step].copy_(torch.nn.functional.pad(packed, (0, stride - packed.shape[1])))
    if order := stored.row_order():
        targets[0].copy_(targets[0].index_select(0, torch.tensor(order, device=data.device)))


def _repacked(stored: StoredTensor, device: torch.device) -> Tensor:
    """[rows, bytes]"""
    rows, kind = stored.shape[0], type_on_card(stored.type)
    if kind != stored.type:
        levels, scales = _as_eight_bits(torch.from_numpy(dequantise(stored)).to(device))
    else:
        raw = torch.frombuffer(bytearray(stored.file.read(stored.offset, stored.nbytes)), dtype=torch.uint8).to(device)
        if kind in FLOAT_TYPES:
            return raw.view(rows, -1)
        blocks = raw.view(-1, BLOCKS[kind][1])
        levels, scales = LEVELS[kind](blocks), _scales(blocks, FORMATS[kind].scales, rows)
    # [row, block, half, nibble, word, second] to [nibble, row, block, the 16 bytes]
    even, odd = levels.reshape(rows, -1, 2, 2, 4, 2).permute(3, 0, 1, 4, 2, 5).flatten(3)
    planes = [even & 15 | odd << 4]
    if high := FORMATS[kind].high:
        fields, sharing = even >> 4 | odd >> 4 << high, 4 // high
        fields = torch.nn.functional.pad(fields, (0, 0, 0, -fields.shape[1] % sharing))
        planes.append(fields[:, ::sharing])
        for index in range(1, sharing):
            planes[1] = planes[1] | fields[:, index::sharing] << 2 * high * index
    return torch.cat([plane.reshape(rows, -1) for plane in (*planes, scales)], dim=1)


def _scales(blocks: Tensor, style: str, rows: int) -> Tensor:
    if style == "plain":
        return blocks[:, :2]
    if style == "halves":
        factors = blocks.view(torch.float16)[:, -1].float().view(rows, -1).view(torch.uint8)
        return torch.cat([(blocks[:, 192:208] ^ 128).reshape(rows, -1), factors], dim=1)
    scales, minima = six_bit_scales(blocks)
    return torch.cat([blocks[:, :4], scales | minima << 6, minima[:, ::2] >> 2 | minima[:, 1::2] >> 2 << 4], dim=1)


def _as_eight_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """The levels and scales of Q8_0. A NaN is lost from its block's levels, but stays in the scale."""
    blocks = values.view(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    levels = (blocks / scales.float()).nan_to_num(0).round().clamp(-127, 127) + 128
    return levels.to(torch.uint8), scales.view(torch.uint8)

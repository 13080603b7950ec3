"""How work is cut into programs, for a chip and a number of rows."""

from collections.abc import Sequence
from typing import NamedTuple

from gemlet.backends.cuda.cards import Chip
from gemlet.backends.cuda.pages import KvPlace
from gemlet.backends.cuda.weights import Matrix
from gemlet.backends.recorder import Node

_ROW_VALUES = 512  # for each warp of a row stage

# With one row, a product waits for memory, so small programs with many loads in flight do best.
_VECTOR_WARPS = 2
_VECTOR_ROWS, _LARGE_VECTOR_ROWS = 4, 8  # of the matrix, for each thread
_LARGE_VECTOR_FILL = 12  # warps for each multiprocessor, that the larger count must leave
_VECTOR_FILL = 8  # with fewer warps for each multiprocessor, a sum is divided into terms
_VECTOR_TERMS = 5  # its readers add them up
_UNROLLED_LOADS = 24
_PADDING = 1.125  # of a row's blocks to whole rounds

# Rows, outputs, columns, warps, stages. Weights are unpacked once for each tile of rows, so those are tall.
_TILE_FEW = 16, 64, 128, 4, 4
_TILE_SOME = 64, 64, 64, 4, 4
_TILE_MANY = 128, 64, 64, 4, 3
_TILE_ROOMY = 128, 128, 64, 8, 3
_TILE_LARGEST = 256, 128, 64, 8, 3
_TILE_FILL = 3  # as `_VECTOR_FILL`, but in programs

# Queries, keys, warps, stages.
_ATTENTION_FEW = 16, 32, 4, 2
_ATTENTION_ROOMY = 128, 64, 8, 2
_ATTENTION_FILL = 2  # programs of few queries for each multiprocessor
_SPLITS = 64


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def row_warps(values: int) -> int:
    return min(max(values // _ROW_VALUES, 1), 16)


class Cut(NamedTuple):
    """Of one part of a stage."""

    tiling: "ProductTiling"
    outputs: int  # in a tile
    terms: int  # programs that share a tile's sum
    programs: int  # for each tile of rows


class ProductTiling(NamedTuple):
    chip: Chip
    rows: int  # in a tile; with 1, the tensor cores are not used
    outputs: int
    columns: int  # multiplied at a time, if shared memory allows
    warps: int
    stages: int
    work: int  # outputs of the whole stage, times its tiles of rows

    def cut(self, products: Sequence[Node], splittable: bool) -> Cut:
        matrix, wanted = products[0].matrices[0], self.chip.multiprocessors
        if self.rows > 1:
            outputs, most = self.outputs, 8 if self.rows <= 64 else 1
            wanted *= _TILE_FILL
        else:
            matrices = [node.matrices[0] for node in products]
            outputs, most = max(map(self._vector_outputs, matrices)), _VECTOR_TERMS
            wanted = wanted * _VECTOR_FILL // self.warps
        rounds = -(-matrix.columns // self.depth(matrix, outputs))
        terms = min(-(-wanted * outputs // self.work), most, rounds) if splittable else 1
        terms = -(-rounds // -(-rounds // max(terms, 1)))  # so that none is empty
        return Cut(self, outputs, terms, -(-matrix.rows // outputs) * terms)

    def depth(self, matrix: Matrix, outputs: int) -> int:
        """The columns of one round."""
        if self.rows > 1:
            # A float32 product keeps two more copies of its operands.
            inputs = self.rows * (2 if matrix.quantised else 4)
            column = (inputs + outputs * matrix.row_bytes / matrix.columns) * (self.stages + 3 * (not matrix.quantised))
            fitting = power_of_two(int(0.9 * self.chip.shared_bytes / column) + 1) // 2
            return max(min(self.columns, fitting, power_of_two(matrix.columns)), 32 if matrix.type[0] == "Q" else 16)
        if matrix.type[0] != "Q":
            return min(power_of_two(matrix.columns), max(32 * self.warps * 64 // outputs, 64))
        blocks, across = matrix.columns // 32, 32 * self.warps
        while across > 4 and -(-blocks // across) * across > _PADDING * blocks:
            across //= 2
        return 32 * across

    def unroll(self, rounds: int, each: int) -> int:
        return max(count for count in range(1, max(1, _UNROLLED_LOADS // each) + 1) if rounds % count == 0)

    def _vector_outputs(self, matrix: Matrix) -> int:
        if matrix.type[0] != "Q":
            share = power_of_two(self.work // self.chip.multiprocessors) // 8
            return min(max(share, 2), 128 if matrix.columns < 256 else 16)
        down = 32 * 32 * self.warps // self.depth(matrix, 0)
        warps = self.work // (down * _LARGE_VECTOR_ROWS) * self.warps
        return down * (_LARGE_VECTOR_ROWS if warps >= _LARGE_VECTOR_FILL * self.chip.multiprocessors else _VECTOR_ROWS)


def product_tiling(chip: Chip, rows: int, products: Sequence[Node], routed: tuple[int, int] = (1, 1)) -> ProductTiling:
    """`routed` is how many of how many experts a row chooses."""
    matrices, (chosen, experts) = [node.matrices[0] for node in products], routed
    outputs = sum(matrix.rows for matrix in matrices) * min(rows * chosen, experts)
    if rows == 1 and all(matrix.quantised or matrix.type[0] != "Q" for matrix in matrices):
        return ProductTiling(chip, 1, 0, 0, _VECTOR_WARPS, 1, outputs)
    rows = rows * chosen // experts
    if rows <= 16:
        tile = _TILE_FEW
    elif rows <= 128 or not any(matrix.quantised for matrix in matrices):
        tile = _TILE_SOME
    elif not chip.roomy:
        tile = _TILE_MANY
    elif rows < 1024 or (len(matrices) == 2 and matrices[0].rows == matrices[1].rows):  # gate and up hold two sums
        tile = _TILE_ROOMY
    else:
        tile = _TILE_LARGEST
    return ProductTiling(chip, *tile, outputs * max(1, -(-rows // tile[0])))


class AttentionTiling(NamedTuple):
    queries: int  # in a tile: rows times the heads that share a KV head, padded
    rows: int
    keys: int  # in a block
    values: int  # columns of the result that one program makes
    warps: int
    stages: int
    tiles: int  # at most
    splits: int  # programs that share a tile's keys


def attention_tiling(chip: Chip, place: KvPlace, group: int, rows: int, runs: int, decoding: bool) -> AttentionTiling:
    """`group` query heads share each KV head."""
    dim, group, roomy = power_of_two(place.padded), power_of_two(group), chip.roomy
    if place.type == "f32":
        queries, keys, warps, stages = 16, 16 if dim > 64 else 64, 4, 1
    elif decoding or rows * group <= 16:
        queries, keys, warps, stages = _ATTENTION_FEW
        keys = min(keys, 16 if dim > 256 and not roomy else 32 if dim > 256 or not roomy else 64)
    elif dim > 256:
        queries, keys, warps, stages = (64, 32, 4, 2) if roomy else (32, 16, 4, 2)
    else:
        queries, keys, warps, stages = _ATTENTION_ROOMY if roomy and rows > 64 else (64, 32 if dim > 128 else 64, 4, 2)
    queries = max(queries, group)
    each, values = 1 if decoding else queries // group, dim if queries <= 16 else min(dim, 256)
    tiles, likely = min(rows, rows // each + runs), max(rows // each, min(rows, runs))
    splits = (_ATTENTION_FILL if queries <= 16 else 1) * chip.multiprocessors // (likely * place.heads * dim // values)
    splits = min(splits, _SPLITS, (place.window or 1 << 30) // keys)
    return AttentionTiling(queries, each, keys, values, warps, stages, tiles, power_of_two(max(splits, 1) + 1) // 2)

"""The kernels that turn rows of logits into candidates: penalties, a mask, and the best of what is left."""

import numpy as np
from numpy.typing import NDArray

from gemlet.backends.base import Candidates
from gemlet.backends.cuda.kernels.top_k import FORBIDDEN, GROUP
from gemlet.backends.cuda.source import Buffer, Context, Launch, Lowered, Source, stride_of
from gemlet.backends.cuda.tiling import power_of_two
from gemlet.backends.recorder import Node

BEST = Buffer("best")  # [rows, shape.best] keys, the best first

_PEAKS, _CHOSEN = Buffer("peaks"), Buffer("chosen groups")
_PENALISING_PROGRAMS, _PENALISED_AT_ONCE = 8, 512
_GROUPS_AT_ONCE = 8


def lower_ranking(logits: Node, context: Context) -> Lowered:
    """The first axis of each grid is the row."""
    rows, count, vocabulary = context.shape.rows[-1], context.shape.best, logits.width
    groups = -(-vocabulary // GROUP.value)

    def launch(name: str, programs: int, warps: int, *lines: str) -> Launch:
        source = Source(context)
        choice = f"{source.field('choices')} + 3 * tl.program_id(0)"
        names = {
            "logits": f"{source.buffer(logits)} + tl.program_id(0) * {stride_of(logits)}",
            "mask": f"{source.field('lists')} + tl.load({choice}), tl.load({choice}) >= 0",
            "penalties": f"{source.field('lists')} + tl.load({choice} + 1), tl.load({choice} + 2)",
            "peaks": f"{source.pointer(_PEAKS, 'int64')} + tl.program_id(0) * {groups}",
            "chosen": f"{source.pointer(_CHOSEN, 'int32')} + tl.program_id(0) * {count}",
            "best": f"{source.pointer(BEST, 'int64')} + tl.program_id(0) * {count}",
        }
        with source.block(f"if tl.program_id(0) < {source.count(logits.level)}"):
            for line in lines:
                source.add(line.format_map(names))
        return source.launch(name, (rows, programs), warps)

    programs, sizes = -(-groups // _GROUPS_AT_ONCE), f"{groups}, {power_of_two(groups)}, {_GROUPS_AT_ONCE}, {count}"
    launches = [
        launch("penalise", _PENALISING_PROGRAMS, 4, f"top_k.penalise({{logits}}, {{penalties}}, {_PENALISED_AT_ONCE})"),
        launch(
            "find_peaks",
            programs,
            4,
            f"groups = tl.program_id(1) * {_GROUPS_AT_ONCE} + tl.arange(0, {_GROUPS_AT_ONCE})",
            f"keys = top_k.keys_of({{logits}}, {{mask}}, groups, {vocabulary})",
            f"tl.store({{peaks}} + groups, tl.max(keys, 1), groups < {groups})",
        ),
        launch("choose_groups", programs, 8, f"top_k.choose_groups({{peaks}}, {{chosen}}, {{best}}, {sizes})"),
        launch(
            "rank_group",
            min(count, groups),
            min(max(count // 4, 1), 16),
            f"top_k.rank_group({{logits}}, {{mask}}, {{chosen}}, {{best}}, {vocabulary}, {groups}, {count})",
        ),
    ]
    return Lowered(launches, {_PEAKS: 8 * rows * groups, _CHOSEN: 4 * rows * count, BEST: 8 * rows * count}, {})


def candidates_from(keys: NDArray[np.int64]) -> Candidates:
    ordered = (keys >> 32).astype(np.int32)
    if ordered[-1] == FORBIDDEN.value:
        keys, ordered = keys[ordered != FORBIDDEN.value], ordered[ordered != FORBIDDEN.value]
    values = np.copysign(np.abs(ordered).view(np.float32), ordered, dtype=np.float32)
    return Candidates(0x7FFFFFFF - keys.astype(np.int32), values)

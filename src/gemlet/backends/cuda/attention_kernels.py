"""The kernels of an attention stage."""

from gemlet.backends.cuda.row_kernels import RowWriter, lower_rows
from gemlet.backends.cuda.source import Buffer, Context, Launch, Lowered, Source, bytes_of, kv_type_of, stride_of
from gemlet.backends.cuda.stages import Attention
from gemlet.backends.cuda.tiling import AttentionTiling, attention_tiling, power_of_two

_MERGED_VALUES = 2048  # by one program


def lower_attention(stage: Attention, context: Context) -> Lowered:
    node, shape, place = stage.node, context.shape, stage.node.settings["kv"]
    rows, heads = shape.rows[node.level], node.width // place.dim
    context = context._replace(stored=context.stored | {node.inputs[0]})
    # While decoding, each program can do for its own row what would otherwise cost a launch.
    launches, buffers, _ = lower_rows(stage.before, context) if stage.before and not shape.decoding else ([], {}, {})
    if not rows:
        return Lowered(launches, buffers, {})

    tiling = attention_tiling(context.card.chip, place, heads // place.heads, rows, shape.runs, shape.decoding)
    launches.append(_attend(stage, context, tiling, buffers))
    buffers[Buffer(stage.result)] = bytes_of(stage.result, rows)
    if tiling.splits > 1:
        launches.append(_merge(stage, context, tiling))
        buffers[Buffer((node, "results"))] = 4 * rows * node.width * tiling.splits
        buffers[Buffer((node, "weights"))] = 4 * rows * heads * tiling.splits
    return Lowered(launches, buffers, {})


def _attend(stage: Attention, context: Context, tiling: AttentionTiling, buffers: dict[Buffer, int]) -> Launch:
    """The grid is [tiles, KV heads * parts of the values, splits]."""
    source, node, place, (q,) = Source(context), stage.node, stage.node.settings["kv"], stage.node.inputs
    heads, dim, early = node.width // place.dim, place.dim, source.early
    group, parts = heads // place.heads, power_of_two(place.padded) // tiling.values
    count, padded_group = source.count(node.level), power_of_two(group)

    if context.shape.decoding:
        first_row, length = source.let("tl.program_id(0)", early), "1"
    else:
        # Later tiles of a prompt see more keys, so they go first.
        tile = f"{source.field(('tiles', tiling.rows))} + 2 * (tl.num_programs(0) - 1 - tl.program_id(0))"
        first_row, length = source.let(f"tl.load({tile})", early), source.let(f"tl.load({tile} + 1)", early)
    length = source.let(f"tl.minimum({length}, {count} - {first_row})", early)
    kv_head = source.let(f"tl.program_id(1) // {parts}", early)
    queries = source.let(f"tl.arange(0, {tiling.queries})", early)
    live = source.let(f"({queries} // {padded_group} < {length}) & ({queries} % {padded_group} < {group})", early)
    # Padding repeats the last row and head, so it changes no range and reads nothing that is not there.
    row = source.let(f"tl.maximum({first_row} + tl.minimum({queries} // {padded_group}, {length} - 1), 0)", early)
    head = source.let(f"{kv_head} * {group} + tl.minimum({queries} % {padded_group}, {group - 1})", early)
    low, high = (source.let(f"tl.load({source.field((end, place.kind))} + {row})", early) for end in ("low", "high"))
    table = f"tl.load({source.field(('tables', place.kind))} + {first_row}, {length} > 0, 0)"
    table = source.let(f"{source.field('pages', 'int64')} + {table}", early)
    offset = source.let(f"{source.integer(place.offset)} + {kv_head} * {place.head_bytes}", early)
    splits = source.integer(tiling.splits) if tiling.splits > 1 else "1"
    share = f"attention.share_of_keys({low}, {high}, tl.program_id(2), {splits}, {tiling.keys})"
    first, end = source.let(share, early, 2).split(", ")
    busy = f"({length} > 0) & ({first} < {end})"
    if context.card.chip.overlaps and context.shape.decoding:
        source.add(f"if {busy}:", early)
        source.add(
            f"    attention.prefetch_head({table}, {offset}, {first} * {tiling.keys}, {place.head_bytes})", early
        )

    first_value = f"tl.program_id(1) % {parts} * {tiling.values}"
    slot = f"(({row} * {heads} + {head}) * {splits} + tl.program_id(2))"
    with source.block(f"if {busy}"):
        if context.shape.decoding and stage.before:
            writer = RowWriter(source, first_row, inline=True)
            writer.write(stage.before.nodes)
            buffers |= writer.buffers
            source.add("tl.debug_barrier()")
        pointers = f"{source.buffer(q)} + {row} * {stride_of(q)} + {head} * {dim}"
        keys = f"{low}, {high}, {table}, {offset}, {first}, {end}, {source.number(node.settings['a'])}, {first_value}"
        layout = f"{node.settings['b']!r}, {dim}, {place.padded}, {place.head_bytes}, {kv_type_of(node)}"
        sizes = f"{power_of_two(place.padded)}, {tiling.values}, {tiling.keys}"
        result, weight = source.let(f"attention.attend({pointers}, {keys}, {layout}, {sizes})", count=2).split(", ")
        columns = source.let(f"({first_value} + tl.arange(0, {tiling.values}))[None, :]")
        if tiling.splits > 1:
            source.add(f"tl.store({source.pointer(Buffer((node, 'weights')), 'float32')} + {slot}, {weight}, {live})")
            start = f"{source.pointer(Buffer((node, 'results')), 'float32')} + {slot} * {dim}"
        else:
            start = f"{source.buffer(stage.result)} + {row} * {stride_of(node)} + {head} * {dim}"
        source.add(f"tl.store(({start})[:, None] + {columns}, {result}, {live}[:, None] & ({columns} < {dim}))")
    if tiling.splits > 1:
        with source.block("else"):
            weights = source.pointer(Buffer((node, "weights")), "float32")
            source.add(f"tl.store({weights} + {slot}, float('-inf'), {live})")
    return source.launch("attend", (tiling.tiles, place.heads * parts, tiling.splits), tiling.warps, tiling.stages)


def _merge(stage: Attention, context: Context, tiling: AttentionTiling) -> Launch:
    """The grid is [rows, heads, parts of a head]."""
    source, node, dim = Source(context), stage.node, stage.node.settings["kv"].dim
    heads, across = node.width // dim, min(_MERGED_VALUES // tiling.splits, power_of_two(dim))
    with source.block(f"if tl.program_id(0) < {source.count(node.level)}"):
        slot = source.let(f"(tl.program_id(0) * {heads} + tl.program_id(1)) * {tiling.splits}")
        columns = source.let(f"tl.program_id(2) * {across} + tl.arange(0, {across})")
        results, weights = (source.pointer(Buffer((node, name)), "float32") for name in ("results", "weights"))
        merged = (
            f"attention.merge_splits({results} + {slot} * {dim}, {weights} + {slot}, {columns}, {dim}, {tiling.splits})"
        )
        place = f"{source.buffer(stage.result)} + tl.program_id(0) * {stride_of(node)} + tl.program_id(1) * {dim}"
        source.add(f"tl.store({place} + {columns}, {merged}, {columns} < {dim})")
    return source.launch("merge_splits", (context.shape.rows[node.level], heads, -(-dim // across)), 4)

"""The kernels of a stage of products, and of a mixture of experts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gemlet.backends.cuda.source import Buffer, Context, Launch, Lowered, Source, bytes_of, stride_of
from gemlet.backends.cuda.stages import Experts, Products, is_product
from gemlet.backends.cuda.tiling import Cut, ProductTiling, product_tiling
from gemlet.backends.recorder import Code, Function, Node

_LISTED_AT_ONCE = 1024


class _Tile(NamedTuple):
    """Expressions for what one program computes. With one row, the rows are scalars."""

    program: str  # among the programs of its part and expert
    inputs: str  # the rows that it multiplies
    outputs: str  # the rows that it stores
    live: str  # which of those exist
    expert: str = "0"
    share: str = ""  # a factor for each row


def lower_products(stage: Products, context: Context) -> Lowered:
    parts = [part for part in stage.parts if context.shape.rows[part[-1].level]]
    rows = max(context.shape.rows[part[-1].level] for part in parts)
    tiling = product_tiling(context.card.chip, rows, _products(parts))
    splittable = [len(part) == 1 and part[0] in context.summable for part in parts]
    cuts = [tiling.cut(_products([part]), split) for part, split in zip(parts, splittable, strict=True)]

    source, start = Source(context), 0
    # Programs that share a tile of weights are neighbours, so that they find it in the cache.
    across = -(-rows // tiling.rows)
    program = source.let("tl.program_id(0)" if tiling.rows == 1 else "tl.program_id(1)", source.early)
    for part, cut in zip(parts, cuts, strict=True):
        count, end = source.count(part[-1].level), start + cut.programs
        mine = f"({program} >= {start}) & ({program} < {end})"
        if tiling.rows == 1:
            _prefetch(source, part, cut, mine, f"({program} - {start})")
            with source.block(f"if {mine}"):
                _write_part(source, part, cut, _Tile(f"({program} - {start})", "0", "0", "True"))
        else:
            with source.block(f"if {mine} & (tl.program_id(0) * {tiling.rows} < {count})"):
                own = source.let(f"tl.program_id(0) * {tiling.rows} + tl.arange(0, {tiling.rows})")
                tile = _Tile(f"({program} - {start})", f"tl.minimum({own}, {count} - 1)", own, f"({own} < {count})")
                _write_part(source, part, cut, tile)
        start = end
    terms = {part[-1]: cut.terms for part, cut in zip(parts, cuts, strict=True)}
    buffers = {Buffer(x): bytes_of(x, context.shape.rows[x.level]) * count for x, count in terms.items()}
    grid = (start,) if tiling.rows == 1 else (across, start)
    return Lowered([source.launch("product_stage", grid, tiling.warps, tiling.stages)], buffers, terms)


def lower_experts(stage: Experts, context: Context) -> Lowered:
    """Each choice of each row is an entry. The entries of a row are the terms of its result."""
    node, (x, routes), (gate, up, down) = stage.node, stage.node.inputs, stage.node.matrices
    rows, chosen, experts = context.shape.rows[node.level], routes.width // 2, gate.experts

    gated, lifted = (Node(Code.Linear, gate.rows, (x,), matrices=(matrix,)) for matrix in (gate, up))
    activated = Node(Code.Function, gate.rows, (gated,), node.function)
    inner = [gated, activated, lifted, Node(Code.Function, gate.rows, (activated, lifted), Function.Multiply)]
    if down.quantised:
        inner.append(Node(Code.Function, gate.rows, (inner[-1],), Function.Quantise))
    outer = [Node(Code.Linear, node.width, (inner[-1],), matrices=(down,))]
    lists = Buffer((node, "lists"))

    def tiling_of(part: list[Node]) -> ProductTiling:
        return product_tiling(context.card.chip, rows, _products([part]), routed=(chosen, experts))

    listed = any(tiling_of(part).rows > 1 for part in (inner, outer))

    def route_of(source: Source, entry: str) -> str:
        return f"{source.buffer(routes)} + {entry} // {chosen} * {stride_of(routes)} + {entry} % {chosen} * 2"

    def launch(part: list[Node], result: Node, input_of: Callable[[str], str]) -> Launch:
        source = Source(context)
        tiling = tiling_of(part)
        cut = tiling.cut(_products([part]), splittable=False)

        def write(entries: str, live: str, expert: str) -> None:
            share = f"tl.load({route_of(source, entries)} + 1)" if result is node else ""
            tile = _Tile("tl.program_id(0)", input_of(entries), entries, live, expert, share)
            _write_part(source, part, cut, tile, result)

        if tiling.rows == 1:
            write(
                "tl.program_id(1)", "True", source.let(f"tl.load({route_of(source, 'tl.program_id(1)')}).to(tl.int32)")
            )
        else:
            own = source.let(f"{source.pointer(lists, 'int32')} + tl.program_id(1)")
            count = source.let(f"tl.load({own})")
            with source.block(f"for start in tl.range(0, {count}, {tiling.rows})"):
                places = source.let(f"start + tl.arange(0, {tiling.rows})")
                entries = source.let(f"tl.load({own} + (1 + tl.minimum({places}, {count} - 1)) * {experts})")
                write(entries, f"({places} < {count})", "tl.program_id(1)")
        return source.launch(
            "experts", (cut.programs, chosen if tiling.rows == 1 else experts), tiling.warps, tiling.stages
        )

    launches = [launch(inner, inner[-1], lambda entries: f"{entries} // {chosen}"), launch(outer, node, str)]
    buffers = {Buffer(result): bytes_of(result, rows * chosen) for result in (inner[-1], node)}
    if listed:
        source = Source(context)
        arrays = f"{source.buffer(routes)}, {source.pointer(lists, 'int32')}, {source.count(node.level)}"
        source.add(f"products.list_entries({arrays}, {chosen}, {stride_of(routes)}, {experts}, {_LISTED_AT_ONCE})")
        launches.insert(0, source.launch("list_entries", (experts,), 4))
        buffers[lists] = 4 * (1 + rows) * experts
    return Lowered(launches, buffers, {node: chosen})


def _products(parts: Sequence[Sequence[Node]]) -> list[Node]:
    return [node for part in parts for node in part if is_product(node)]


def _prefetch(source: Source, part: Sequence[Node], cut: Cut, mine: str, index: str) -> None:
    """A program's weights depend on no earlier kernel, so they can be on their way while it waits for its input."""
    if not source.context.card.chip.overlaps:
        return
    source.add(f"if {mine} & ({index} % {cut.terms} == 0):", source.early)
    first = f"{index} // {cut.terms} * {cut.outputs}"
    for node in _products([part]):
        matrix = node.matrices[0]
        pointer, stride, _ = source.matrix(matrix)
        size = f"tl.minimum({cut.outputs}, {matrix.rows} - {first}) * {matrix.row_bytes}"
        source.add(f"    instructions.prefetch({pointer} + ({first}).to(tl.int64) * {stride}, {size})", source.early)


def _write_part(source: Source, part: Sequence[Node], cut: Cut, tile: _Tile, result: Node | None = None) -> None:
    """A tile of the result is [outputs] for one row, and [outputs, rows] for more."""
    result, width = result or part[-1], part[-1].width
    first = source.let(f"{tile.program} // {cut.terms} * {cut.outputs}")
    term = source.let(f"{tile.program} % {cut.terms}")
    down, across = ("", "") if cut.tiling.rows == 1 else ("[:, None]", "[None, :]")
    columns = source.let(f"({first} + tl.arange(0, {cut.outputs})){down}")
    rows, mask = f"({tile.outputs}){across}", source.let(f"({columns} < {width}) & ({tile.live}){across}")

    values: dict[Node, str] = {}
    for node in part:
        if is_product(node):
            span = f"{tile.expert} * {width} + {first}, {tile.expert} * {width} + {width - 1}, {term}"
            values[node] = source.let(_product(source, node, cut, tile.inputs, span))
            continue
        inputs = [values.get(x) or source.let(source.value(x, rows, columns, mask)) for x in node.inputs]
        if node.constants is not None:
            inputs.append(f"tl.load({source.constants(node)} + {columns}, {columns} < {width})")
        values[node] = source.let(source.elementwise(node, inputs[0], inputs[-1]))
    value = f"{values[part[-1]]} * ({tile.share}){across}" if tile.share else values[part[-1]]
    place = f"{source.buffer(result)} + ({rows} * {cut.terms} + {term}) * {stride_of(result)} + {columns}"
    source.add(f"tl.store({place}, {value}, {mask})")


def _product(source: Source, node: Node, cut: Cut, rows: str, span: str) -> str:
    (x,), matrix, tiling = node.inputs, node.matrices[0], cut.tiling
    pointer, stride, layout = source.matrix(matrix)
    common = f"{pointer}, {source.buffer(x)} + ({rows}) * {stride_of(x)}, {span}, {matrix.columns}, {stride}"
    depth = tiling.depth(matrix, cut.outputs)
    columns = -(-matrix.columns // (depth * cut.terms)) * depth
    if tiling.rows > 1:
        return f"products.times_rows({common}, {layout}, {columns}, {cut.outputs}, {depth})"
    if not matrix.type.startswith("Q"):
        return f"products.floats_times_vector({common}, {columns}, {cut.outputs}, {depth})"
    across = depth // 32
    down = 32 * tiling.warps // across
    threads = f"{tiling.unroll(columns // depth, cut.outputs // down)}, {across}, {down}, {cut.outputs // down}"
    return f"products.blocks_times_vector({common}, {layout}, {columns}, {threads})"

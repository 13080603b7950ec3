"""The kernel of a row stage."""

from collections.abc import Sequence
from typing import NamedTuple

from gemlet.backends.cuda.source import Buffer, Context, Lowered, Source, bytes_of, kv_type_of, stride_of
from gemlet.backends.cuda.stages import Rows
from gemlet.backends.cuda.tiling import power_of_two, row_warps
from gemlet.backends.recorder import ELEMENTWISE, Code, Function, Node


class _View(NamedTuple):
    """A row as [groups, size]."""

    groups: int
    size: int


class _Tile(NamedTuple):
    """The names of a view's tensors."""

    columns: str  # in the row
    places: str  # in the group
    inside: str


def lower_rows(stage: Rows, context: Context) -> Lowered:
    source = Source(context)
    writer = RowWriter(source, source.let("tl.program_id(0)", source.early))
    writer.write(stage.nodes)
    rows = max(context.shape.rows[node.level] for node in stage.nodes)
    return Lowered([source.launch("row_stage", (rows,), row_warps(writer.widest))], writer.buffers, {})


class RowWriter:
    """A value stays in registers, in the view that made it. To be seen in another it takes a turn through memory.

    Every op runs for every row of the stage. What a row's level does not need is computed from zeros and not stored.
    """

    def __init__(self, source: Source, row: str, *, inline: bool = False) -> None:
        """`row` is an early name. With `inline`, even the values of earlier stages are read in the current block."""
        self._source, self._row = source, row
        self._loads = None if inline else source.loads
        self._tiles: dict[_View, _Tile] = {}
        self._values: dict[tuple[Node, _View], str] = {}
        self._views: dict[Node, _View] = {}  # of the nodes that this stage computes
        self._unseen: set[Node] = set()  # stored since the last barrier
        self.buffers: dict[Buffer, int] = {}
        self.widest = 0

    def write(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            view = self._view_for(node)
            if node.code is Code.KvWrite:
                self._write_kv(node, view)
                continue
            self._values[node, view] = self._source.let(self._expression(node, view))
            self._views[node] = view
            if node in self._source.context.stored:
                self._store(node)

    def _view_for(self, node: Node) -> _View:
        inherited = next((self._views[x] for x in node.inputs if x in self._views and x.width == node.width), None)
        if node.applies(*ELEMENTWISE, Function.Quantise, Function.MultiplyByFirst) and inherited:
            return inherited
        size = node.settings["kv"].dim if node.code is Code.KvWrite else node.settings.get("group", node.width)
        if node.applies(Function.Rope) and inherited and inherited.size % size == 0:
            return inherited
        return _View(node.width // size, size)

    def _expression(self, node: Node, view: _View) -> str:
        source, tile, settings = self._source, self._tile(view), node.settings
        match node.code:
            case Code.Embed:
                supplied = source.let(self._of_row("supplied rows", node, -1), source.early)
                own = self._table_row(node, tile.columns)
                place = f"{source.pointer(Buffer('supplied'), 'float32')} + {supplied} * {node.width} + {tile.columns}"
                given = f"tl.load({place}, {tile.inside} & ({supplied} >= 0), 0.0)"
                return f"tl.where({supplied} >= 0, {given}, {own} * {source.number(settings['a'])})"
            case Code.Lookup:
                return self._table_row(node, tile.columns)
            case Code.Turns:
                position = self._of_row("positions", node, 0)
                return f"rows.turns({position}, {source.constants(node)}, {tile.columns}, {node.width // 2})"
            case Code.Columns:
                columns = f"{settings['start']} + {tile.columns}"
                return self._from_memory(node.inputs[0], columns, tile.inside)
            case Code.Route:
                sizes = f"{node.inputs[0].width}, {node.width // 2}, {power_of_two(node.width)}"
                return f"rows.route({self._whole(node.inputs[0])}, {source.constants(node)}, {sizes})"
            case Code.Linear:
                return self._small_product(node)
        return self._function(node, view)

    def _function(self, node: Node, view: _View) -> str:
        source, tile, x = self._source, self._tile(view), self._value(node.inputs[0], view)
        within = f"{tile.inside}, {view.size}"
        match node.function:
            case Function.MultiplyByFirst:
                return f"{x} * {self._whole(node.inputs[1])}"
            case Function.Centre:
                return f"{x} - rows.mean({x}, {within})"
            case Function.Sparsify:
                return f"rows.sparsify({x}, {source.number(node.settings['a'])}, {within})"
            case Function.RmsNorm:
                gain = self._constants(node, tile.places, tile.inside)
                return f"rows.rms_norm({x}, {gain}, {source.number(node.settings['a'])}, {within})"
            case Function.MatchMagnitude:
                like = self._value(node.inputs[1], view)
                return f"rows.match_magnitude({x}, {like}, {source.number(node.settings['a'])}, {within})"
            case Function.Rope:
                turns, run = node.inputs[1], node.settings["group"]
                section = self._section_for(turns)
                start = f"{source.buffer(turns)} + {self._row} * {stride_of(turns)}"
                mask = f"{tile.inside} & {self._live(node)}"
                factors = source.let(
                    f"rows.load_turns({start}, {tile.columns}, {mask}, {run}, {turns.width})", section, 2
                )
                return f"rows.rope({x}, {factors}, {run})"
        if node.constants is not None:
            return source.elementwise(node, x, self._constants(node, tile.columns, tile.inside))
        return source.elementwise(node, x, self._value(node.inputs[-1], view))

    def _table_row(self, node: Node, columns: str) -> str:
        source, table = self._source, node.matrices[0]
        pointer, stride, layout = source.matrix(table)
        token = source.let(self._of_row("tokens", node, 0), source.early)
        row = f"{pointer} + tl.where({token} < {table.rows}, {token}, 0).to(tl.int64) * {stride}"
        columns = f"{source.integer(node.settings.get('start', 0))} + tl.minimum({columns}, {node.width - 1})"
        if table.type.startswith("Q"):
            return source.let(f"blocks.values_at({row}, {columns}, {table.columns // 32}, {layout})", source.early)
        return source.let(f"tl.load({row} + ({columns})).to(tl.float32)", source.early)

    def _small_product(self, node: Node) -> str:
        source, matrix = self._source, node.matrices[0]
        pointer, stride, _ = source.matrix(matrix)
        tile, outputs = self._tile(_View(1, matrix.columns)), f"tl.arange(0, {power_of_two(matrix.rows)})[:, None]"
        mask = f"{tile.inside} & ({outputs} < {matrix.rows})"
        weights = f"tl.load({pointer} + {outputs} * {stride} + {tile.columns}, {mask}, 0.0).to(tl.float32)"
        return f"tl.sum({weights} * tl.where({tile.inside}, {self._whole(node.inputs[0])}, 0.0), 1)[None, :]"

    def _write_kv(self, node: Node, view: _View) -> None:
        source, place, early = self._source, node.settings["kv"], self._source.early
        position = source.let(self._of_row("positions", node, 0), early)
        entry = f"{source.field('pages', 'int64')} + {self._of_row(('tables', place.kind), node, 0)}"
        start = f"attention.page_start({entry}, {position}) + {source.integer(place.offset)}"
        start = source.let(start, early)
        masks = f"{self._tile(view).inside}, {self._live(node)}"
        sizes = f"{place.heads}, {place.padded}, {place.head_bytes}, {kv_type_of(node)}"
        for heads, offset in zip(node.inputs, (0, place.head_bytes // 2), strict=True):
            where = f"{start} + {offset}, {position} % rows.PAGE"
            source.add(f"rows.store_heads({self._value(heads, view)}, {where}, {masks}, {sizes})")

    def _value(self, node: Node, view: _View) -> str:
        if (node, view) not in self._values:
            tile = self._tile(view)
            self._values[node, view] = self._from_memory(node, tile.columns, tile.inside)
        return self._values[node, view]

    def _whole(self, node: Node) -> str:
        return self._value(node, _View(1, node.width))

    def _from_memory(self, node: Node, columns: str, inside: str) -> str:
        section = self._section_for(node)
        return self._source.let(self._source.value(node, self._row, columns, f"{inside} & {self._live(node)}"), section)

    def _section_for(self, node: Node) -> list[str] | None:
        """Where `node` can be read from memory. If this stage computes it, all threads must have stored it first."""
        if node not in self._views:
            return self._loads
        if Buffer(node) not in self.buffers:
            self._store(node)
        if node in self._unseen:
            self._source.add("tl.debug_barrier()")
            self._unseen.clear()
        return None

    def _store(self, node: Node) -> None:
        source, view = self._source, self._views[node]
        tile = self._tile(view)
        place = f"{source.buffer(node)} + {self._row} * {stride_of(node)} + {tile.columns}"
        source.add(f"tl.store({place}, {self._values[node, view]}, {tile.inside} & {self._live(node)})")
        self.buffers[Buffer(node)] = bytes_of(node, source.context.shape.rows[node.level])
        self._unseen.add(node)

    def _constants(self, node: Node, columns: str, inside: str) -> str:
        return self._source.let(f"tl.load({self._source.constants(node)} + {columns}, {inside})", self._source.early)

    def _of_row(self, field: object, node: Node, otherwise: int) -> str:
        return f"tl.load({self._source.field(field)} + {self._row}, {self._live(node)}, {otherwise})"

    def _live(self, node: Node) -> str:
        return f"({self._row} < {self._source.count(node.level)})"

    def _tile(self, view: _View) -> _Tile:
        if view not in self._tiles:
            source, (down, across) = self._source, map(power_of_two, view)
            groups = source.let(f"tl.arange(0, {down})[:, None]", source.early)
            places = source.let(f"tl.arange(0, {across})[None, :] + 0 * {groups}", source.early)
            columns = source.let(f"{groups} * {view.size} + {places}", source.early)
            inside = source.let(f"({groups} < {view.groups}) & ({places} < {view.size})", source.early)
            self._tiles[view], self.widest = _Tile(columns, places, inside), max(self.widest, down * across)
        return self._tiles[view]

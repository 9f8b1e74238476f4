"""The CPU plans. A team of threads takes a group of examples through all steps, so that its state stays in
their caches; the team's members share the rows of each operation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from math import ceil

from napc.codegen.contraction import Place
from napc.codegen.correlate import Position, Work, build_correlation
from napc.codegen.cpu_target import TEAM, ColumnLanes, CpuTarget, ExampleLanes, Memory, OneLane, lay_out
from napc.codegen.history import History, drive, segment_length
from napc.codegen.loops import build_update
from napc.codegen.module import Module, products
from napc.codegen.ordered import build_ordered
from napc.codegen.plan import BARRIERS, Launch, Plan
from napc.codegen.schedule import in_order, in_sweep
from napc.codegen.target import BATCH
from napc.codegen.tiles import Machine, choose_weight_tile
from napc.codegen.writer import Writer
from napc.ir.index import Int, ceil_div, maximum, minimum, select, variable
from napc.ir.program import STEPS, Array, Operation, Program, T, Update, WeightGradient
from napc.ir.window import Grid, Window
from napc.schedule.layout import ChannelOrder, Layout
from napc.spec.network import Network

THREADS, TEAMS, MEMBERS = variable("threads"), variable("teams"), variable("members")
BEGIN, END, MEMBER, EXAMPLE = variable("begin"), variable("end"), variable("member"), variable("example")
SHARE = TEAM * MEMBERS + MEMBER  # among all teams

_BARRIER_COST = 1500  # vector operations in the time that a team takes to meet, its waiting included
_THREAD_COST = 40_000  # and in the time that it takes to start the other threads
_STOP = "if (is_stopped(call->stop)) return;"
_BLOCK = 128  # vectors of cells that a correlation goes over again and again, from the cache
_FEW_CELLS = 32  # below which a weight gradient is summed over all steps at once
_SWEEP_CACHE = 24 << 20  # bytes of rows that a sweep keeps in use
_SWEEP_TILE = 8  # rows of pixels that a tile of a coarse layer may cover
_SWEEP_BAND = 32  # rows of pixels by which it advances, for each of the first few members of a team


def machine(kind: str, lanes: int, scale: int = 1) -> Machine:
    registers = 32 if lanes == 16 else 16
    if kind == "examples":
        # A group's sources seldom fit the nearest cache, as the weights do.
        return Machine(registers, 16, tuple((y, x) for y in (1, 2) for x in range(1, 15)), load=2)
    # A load from another column straddles two cache lines. A sweep's tiles are low, since each adds to its lag.
    heights = [y for y in (1, 2, 4) if y == 1 or y * scale <= _SWEEP_TILE] if kind == "sweep" else range(1, 9)
    return Machine(registers, 16, tuple((y, 1) for y in heights), step=lanes, load=2)


def vector_work(program: Program, step: int) -> Int:
    """Roughly the vector operations of one step of a group, with `step` columns in a vector."""
    cells = (op.grid.rows * ceil_div(op.grid.columns, step) * products(op) for op in program.operations)
    return sum(cells, Int(0))


def build_cpu(name: str, network: Network, program: Program, layout: Layout, kind: str, lanes: int) -> Plan:
    """`kind` is examples, columns or sweep; `lanes` the floats in a vector."""
    return _CpuModule(name, network, program, layout, kind, lanes).build()


class _CpuModule(Module):
    def __init__(self, name: str, network: Network, program: Program, layout: Layout, kind: str, lanes: int) -> None:
        super().__init__(name, network, program, layout, layout.cpu)
        self.integers += ["teams", "members", "segment", "sweep_steps"]
        self.kind, self.lanes, self.machine = kind, lanes, machine(kind, lanes)
        self.step = self.machine.step
        self.group = lanes // self.step  # examples
        self.tiles = {
            update: self.tile(update, machine(kind, lanes, update.grid.scale or 1)) for update in program.updates
        }
        self.works = {c: Work(c, choose_weight_tile(c, self.machine)) for c in program.weight_gradients}
        self.deferred = [c for c, work in self.works.items() if self.vectors(work, self.usual(work.rows)) < _FEW_CELLS]
        heights = {update: tile.rows for update, tile in self.tiles.items()}
        self.schedule = in_sweep(program.forward, heights) if kind == "sweep" else in_order(program.forward)
        history = History(program, {**self.schedule.depth, **in_order(program.backward).depth}, self.deferred)
        storage = lay_out(program, self.symbols, self.channel_order, self.step)
        self.memory = Memory(self.tables, history, storage, lanes)

    def channel_order(self, grid: Grid) -> ChannelOrder:
        return self.own.of(grid.layer).channel_order or "hcw"

    def vectors(self, work: Work, rows: int) -> int:
        return rows * ceil(self.usual(work.columns) / self.step)

    def target(self, w: Writer, operation: Operation, t: Int = T) -> CpuTarget:
        """With the operation's pointers declared here, outside its loops."""
        lanes = ExampleLanes if self.kind == "examples" else ColumnLanes
        ordered = isinstance(operation, Update) and operation.order
        target = (OneLane if ordered else lanes)(w, self.memory, operation.grid, t)
        for tensor, read in operation.reads:
            target.view(tensor, read.lag)
        for place in operation.stores if isinstance(operation, Update) else ():
            _ = target.array_view(place) if isinstance(place, Array) else target.view(place, 0)
        return target

    def build(self) -> Plan:
        program = self.program
        for update in program.updates:
            (self.ordered if update.order else self.update)(update)
        offsets = {c: self.tables.reserve(work.parameters, 1) for c, work in self.works.items()}
        for correlation, offset in offsets.items():
            self.correlation(correlation, offset)
        with self.function("kernel", "napc_main", ["One thread's share of a call."], "thread") as w:
            w.line(f"const idx team = {variable('thread') // MEMBERS};")
            w.line(f"const Team crew = team_of(call->barriers, team, {variable('thread') % MEMBERS}, members);")
            if program.backward:
                with _phase(w), w.loop("i", 0, self.tables.partials) as i:
                    w.line(f"call->partials[{SHARE * self.tables.partials + i}] = 0;")
            with w.loop("example", TEAM * self.group, BATCH, TEAMS * self.group):
                forward = self.sweep if self.kind == "sweep" else self.forward
                drive(w, program, lambda a, b: forward(w, a, b), lambda a, b: self.backward(w, a, b))
        self.allocate()
        self.used.update(("teams", "members"))
        self.steps.add(Launch("napc_main", Int(1), TEAMS * MEMBERS))
        if program.backward:
            self.steps.add(Launch("napc_reduce", Int(1), Int(1)))
        kernels = {"napc_main": list(program.operations)}
        context = {"lanes": self.lanes, "examples": self.kind == "examples", "partials": self.tables.partials}
        return self.finish("cpu/module.c.j2", kernels, **context)

    def allocate(self) -> None:
        """Decides how threads form teams, and sizes the buffers for them."""
        memory, cell_bytes = self.memory, 4 * self.group
        groups, work = ceil_div(BATCH, self.group), variable("work")
        self.derived["work"] = vector_work(self.program, self.step)
        self.derived["useful"] = minimum(THREADS, groups * STEPS * work // _THREAD_COST + 1)
        useful, meetings = variable("useful"), _BARRIER_COST * len(self.program.operations)
        members = minimum(useful, work // meetings + 1)
        apart, together = (
            ceil_div(groups, useful) * work,
            groups * (work // members + meetings) // (useful // members),
        )
        members = select(together < apart, minimum(members, maximum(useful // groups, members)), 1)
        self.derived["members"] = members if self.own.threads is None else minimum(THREADS, self.own.threads)
        self.derived["teams"] = maximum(minimum(useful // MEMBERS, groups), 1)

        for tensor, storage in memory.storage.items():
            # The last tiles of an operation read past their rows and columns; nothing comes of it.
            slack = Int(2 * self.lanes)
            for operation, read in self.program.readers[tensor]:
                tile = self.tiles.get(operation) if isinstance(operation, Update) else None
                rows, columns = (tile.rows, tile.columns) if tile else (1, 1)
                down, across = (max(a.stride, 1) for a in read.axes) if isinstance(read, Window) else (1, 1)
                if isinstance(operation, WeightGradient):
                    across = max(across, operation.window.axes[1].ratio)
                past = rows * down * storage.strides[1] + (columns + 1) * across * self.step * storage.strides[2]
                slack = maximum(slack, past) if (past - slack).value is not None else slack + past
            self.buffers[storage.symbol] = cell_bytes * (TEAMS * memory.history.slots(tensor) * storage.size + slack)
        if self.program.backward:
            self.derived["segment"] = segment_length(self.layout, sum(self.buffers.values(), Int(0)))
            self.buffers["partials"] = 8 * TEAMS * MEMBERS * self.tables.partials
        if self.kind == "sweep":
            per_row = sum(self.buffers.values(), Int(0)) // (TEAMS * self.pixel_rows()) + 1
            most = maximum(Int(_SWEEP_CACHE) // (per_row * self.schedule.period), 2)
            self.derived["sweep_steps"] = ceil_div(STEPS + 1, ceil_div(STEPS + 1, most))
        self.buffers[BARRIERS] = 128 * TEAMS * (MEMBERS + 2)

    def pixel_rows(self) -> Int:
        coarsest = max((update.grid for update in self.program.forward), key=lambda grid: grid.scale or 0)
        return coarsest.rows * (coarsest.scale or 1)

    def update(self, update: Update) -> None:
        tile, grid = self.tiles[update], update.grid
        layout = f"Lanes hold {'examples' if self.kind == 'examples' else 'columns'}; registers {tile}"
        with self.operation(update, layout, "team", "example", "t", "begin", "end") as w:
            target = self.target(w, update)
            with (
                w.loop("tile_y", BEGIN, END) as row,
                w.loop("tile_k", 0, ceil(update.channels / tile.channels)) as k,
                w.loop("tile_x", 0, ceil_div(grid.columns, tile.columns * self.step)) as column,
            ):
                build_update(target, update, tile, Place(k, row * tile.rows, column * tile.columns * self.step))
            for tensor in update.tensors:
                target.fill_frame(tensor, BEGIN * tile.rows, minimum(END * tile.rows, grid.rows))

    def ordered(self, update: Update) -> None:
        layout = f"One cell at a time, in {update.order} order"
        with self.operation(update, layout, "team", "example", "t", "begin", "end") as w, w.when(BEGIN < END):
            target = self.target(w, update)
            build_ordered(target, update, self.scratch(update, TEAM, TEAMS))
            target.fill_frame(update.tensors[0], Int(0), update.grid.rows)

    def correlation(self, correlation: WeightGradient, offset: int) -> None:
        work, deferred = self.works[correlation], correlation in self.deferred
        times = ("first_step", "last_step") if deferred else ("t",)
        layout = f"Registers {work.tile}, over {'all steps of a segment' if deferred else 'one step'}"
        with self.operation(correlation, layout, "thread", "team", "example", *times, "begin", "end") as w:
            block = max(_BLOCK // self.vectors(work, 1), 1)
            now = None if deferred else self.target(w, correlation)

            def cells(target: CpuTarget, rows: Int, columns: Int) -> Iterator[Position]:
                with w.loop("row", rows, minimum(rows + block, END)) as row:
                    whole = w.let("whole", columns // self.step)
                    if whole.value != 0:
                        with w.loop("column", 0, whole) as column:
                            lanes = f"first_lanes({{}}, {BATCH - EXAMPLE})" if self.kind == "examples" else "{}"
                            yield Position(target, row, column * self.step, lanes.format)
                    if (rest := columns % self.step).value != 0:
                        with w.when(rest >= 1):
                            mask = f"first_lanes({{}}, {rest.bare()})".format
                            yield Position(target, row, whole * self.step, mask, mask)

            with w.loop("rows", BEGIN, END, block) as rows, w.loop("item", 0, work.items) as item:

                def positions(columns: Int) -> Iterator[Position]:
                    if now is not None:
                        yield from cells(now, rows, columns)
                        return
                    with (
                        w.loop("t", variable("first_step"), variable("last_step") + 1) as t,
                        w.when(correlation.active),
                    ):
                        yield from cells(self.target(w, correlation, t), rows, columns)

                target = now or ColumnLanes(w, self.memory, correlation.grid, T)
                sums = build_correlation(target, work, item, positions)
                first = variable("thread") * self.tables.partials + offset + item * work.tile.size
                with w.loop("i", 0, work.tile.size, unroll=True) as i:
                    w.line(f"call->partials[{first + i}] += lane_sum({sums}[{i}]);")

    def share(self, w: Writer, operation: Operation, times: str, count: Int) -> None:
        """Calls an operation on this member's part of its rows of tiles."""
        thread = f"{SHARE}, " if isinstance(operation, WeightGradient) else ""
        rows = ", ".join(f"share({count.bare()}, {m}, members)" for m in (MEMBER, MEMBER + 1))
        w.line(f"{self.names[operation]}(call, {thread}team, example, {times}, {rows});")

    def run(self, w: Writer, update: Update) -> None:
        with w.when(update.active), _phase(w):
            tiles = Int(1) if update.order else ceil_div(update.grid.rows, self.tiles[update].rows)
            self.share(w, update, "t", tiles)

    def forward(self, w: Writer, first: Int, last: Int) -> None:
        with w.loop("t", first, last + 1):
            w.line(_STOP)
            for update in self.program.forward:
                self.run(w, update)

    def backward(self, w: Writer, first: Int, last: Int) -> None:
        with w.block(f"for (idx t = {last}; t >= {first}; --t)"):
            w.line(_STOP)
            for update in self.program.backward:
                self.run(w, update)
            with _phase(w):
                for correlation, work in self.works.items():
                    if correlation not in self.deferred:
                        with w.when(correlation.active):
                            self.share(w, correlation, "t", work.rows)
        with _phase(w):
            for correlation in self.deferred:
                self.share(w, correlation, f"{first}, {last}", self.works[correlation].rows)

    def sweep(self, w: Writer, first: Int, last: Int) -> None:
        schedule, together = self.schedule, variable("sweep_steps")
        travel = self.pixel_rows() + max(schedule.delay.values()) + schedule.period * together
        travel += max((update.grid.scale or 1) * tile.rows for update, tile in self.tiles.items())
        band = w.let("band", _SWEEP_BAND * minimum(MEMBERS, 4))
        with (
            w.loop("lead", first, last + 1, together) as lead,
            w.loop("front", 0, travel, band) as front,
            w.loop("t", lead, minimum(lead + together, last + 1)) as t,
        ):
            w.line(_STOP)
            time = w.let("time", front - schedule.period * (t - lead))
            for update, delay in schedule.delay.items():
                with w.when(update.active), w.block():
                    self.advance(w, update, time - delay, band)

    def advance(self, w: Writer, update: Update, time: Int, band: Int) -> None:
        """Runs the tiles that end within a band of pixel rows. A member owns the same rows at every step, a part
        of each multiple of the band, so that they stay in its caches; the band overlaps two such multiples."""
        rows = self.tiles[update].rows
        count, height = ceil_div(update.grid.rows, rows), rows * (update.grid.scale or 1)
        top, bottom = (w.let(hint, maximum(time + ahead, 0)) for hint, ahead in (("top", 0), ("bottom", band)))
        with (
            w.when(top // height < minimum(bottom // height, count)),
            _phase(w),
            w.loop("multiple", top // band, top // band + 2) as multiple,
        ):
            start, stop = (multiple * band + band * m // MEMBERS for m in (MEMBER, MEMBER + 1))
            begin = w.let("begin", maximum(start, top) // height)
            end = w.let("end", minimum(minimum(stop, bottom) // height, count))
            w.line(f"if ({(begin < end).bare()}) {self.names[update]}(call, team, example, t, {begin}, {end});")


def _phase(w: Writer) -> AbstractContextManager[None]:
    """Work that a team shares out and then waits for. `member` is whose share it is."""
    return w.block("for (idx member = claim_share(&crew); member >= 0; member = team_barrier(&crew))")

"""The CUDA plans. Both run the updates in waves. Tiled: a wave is a launch, and a block covers a patch of one
layer. Resident: a block keeps one example in shared memory for all steps, and a wave ends at a barrier."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import ceil, prod

from napc.codegen.contraction import Place
from napc.codegen.correlate import Position, Work, build_correlation
from napc.codegen.cuda_target import EXAMPLES, THREAD, CudaTarget, Memory, Patch, size_of, stage_shape
from napc.codegen.history import History, drive, memory_limit, segment_length
from napc.codegen.loops import build_update, summed_windows
from napc.codegen.module import Module
from napc.codegen.ordered import build_ordered
from napc.codegen.plan import Launch, Plan
from napc.codegen.schedule import Schedule, in_waves
from napc.codegen.target import BATCH
from napc.codegen.tiles import Machine, Tile, choose_weight_tile
from napc.codegen.writer import Writer
from napc.ir.index import TRUE, Int, ceil_div, maximum, minimum, round_up, select, variable
from napc.ir.program import STEPS, Array, Operation, Program, T, Update, WeightGradient
from napc.ir.window import Tensor, Window
from napc.schedule.layout import Layout
from napc.spec.network import Network

WARP = 32
FIRST, LAST = variable("first_step"), variable("last_step")
BLOCK, ITEM, EXAMPLE = variable("block"), variable("item"), variable("example")

DEVICE_THREADS = 32768  # about what keeps a large card's multipliers busy
_SMALL_SHARED = 48 << 10  # bytes; every card has them, and a large one runs several such blocks at once
_PASS_BYTES = 4 << 30  # working memory for one pass over the batch, which keeps indices within 32 bits
_SUM_THREADS = 128
_BAND = 2048  # tiles of cells that a warp correlates in one go

# A load from shared memory moves a quarter as many values in a cycle as the multipliers take.
_MACHINE = Machine(
    48,
    8,
    ((1, 1), (2, 1), (3, 1), (4, 1), (6, 1), (7, 1), (8, 1)),
    load=4,
    weight=4,
    weights_at_once=4,
    intensity=4,
    overlap=False,
    latency=1,
    in_flight=64,
)


@dataclass(frozen=True)
class Block:
    """The threads of a tiled block, by what they cover."""

    rows: int
    columns: int
    channels: int  # tiles of them


@dataclass(frozen=True)
class _Pass:
    name: str
    schedule: Schedule
    forward: bool

    def step(self, update: Update, turn: Int, first: Int, last: Int) -> Int:
        """The step that an update is at in a turn of the waves."""
        done = turn - self.schedule.delay[update] // self.schedule.period
        return first + done if self.forward else last - done


def build_cuda(name: str, network: Network, program: Program, layout: Layout, kind: str) -> Plan:
    """`kind` is resident, tiled, or latency: tiled, for so few cells that small register tiles finish sooner."""
    return _CudaModule(name, network, program, layout, kind).build()


class _CudaModule(Module):
    def __init__(self, name: str, network: Network, program: Program, layout: Layout, kind: str) -> None:
        super().__init__(name, network, program, layout, layout.cuda)
        self.integers += ["segment", "first_example", "examples", "first_step", "last_step", "turn"]
        self.is_resident = kind == "resident"
        self.passes = [_Pass("forward", in_waves(program.forward, True), True)]
        self.passes += [_Pass("backward", in_waves(program.backward, False), False)] * bool(program.backward)
        depth = {tensor: steps for each in self.passes for tensor, steps in each.schedule.depth.items()}
        history = History(program, depth, program.weight_gradients)
        self.resident: dict[str, dict[Tensor, int]] = {each.name: {} for each in self.passes}
        self.shared = max(self.place(each, history) for each in self.passes) if self.is_resident else 0
        local = {t for offsets in self.resident.values() for t in offsets if not history.outlives_its_pass(t)}
        self.memory = Memory(
            self.tables,
            history,
            self.symbols,
            lambda grid: self.own.of(grid.layer).channel_order or "chw",
            frozenset(program.tensors) - local,
        )
        roomy = 256 if self.shared <= _SMALL_SHARED else 512
        self.threads = self.own.threads or (roomy if self.is_resident else 128)
        workers = {"resident": self.threads // 2, "latency": DEVICE_THREADS // 2, "tiled": 1}[kind]
        self.tiles: dict[Update, Tile] = {}
        for update in program.updates:
            narrow = update.grid.columns.value == 1
            may_split = kind == "latency" and not self.own.of(update.grid.layer).tile  # a tile's threads share no sum
            splits = (1, 4, 8, WARP) if narrow or may_split else (1,)
            machine = replace(_MACHINE, workers=max(workers, 256 * narrow), splits=splits)
            machine = replace(machine, intensity=0) if narrow or kind == "latency" else machine
            self.tiles[update] = self.tile(update, machine)
            if not self.is_resident and not self.block_of(update, self.tiles[update]):
                # A load from global memory also holds its address and its border test.
                self.tiles[update] = self.tile(update, replace(machine, in_flight=machine.in_flight / 2))
        self.sizes: dict[Operation, Int] = {}  # blocks; in a resident kernel, an update's threads
        self.stages: dict[Update, int] = {}  # bytes of shared memory
        self.kernels: dict[str, list[Operation]] = {}

    def place(self, each: _Pass, history: History) -> int:
        """Gives shared memory to what a pass reads through windows, and to the rest if it is small; the bytes."""
        own = set(each.schedule.delay)
        floats, wanted = {}, set()
        for tensor, depth in each.schedule.depth.items():
            if reads := [read for reader, read in self.program.readers[tensor] if reader in own]:
                held = tensor in history.varies and tensor in history.started
                floats[tensor] = max(depth, 2 * held) * size_of(tensor).constant
                if any(not isinstance(read, Window) or not read.is_single for read in reads):
                    wanted.add(tensor)
        offset = 0
        for tensor in floats:
            if tensor in wanted or 4 * sum(floats.values()) <= _SMALL_SHARED:
                self.resident[each.name][tensor], offset = offset, offset + floats[tensor]
        return 4 * offset

    def build(self) -> Plan:
        program, steps = self.program, self.steps
        for each in self.passes:
            for update in each.schedule.delay:
                self.update(update, each)
        for correlation in program.weight_gradients:
            self.correlation(correlation)
        self.allocate()

        chunk = variable("chunk")
        with steps.loop("portion", 0, ceil_div(BATCH, chunk)) as portion:
            steps.let("examples", minimum(chunk, BATCH - steps.let("first_example", portion * chunk)))
            if self.is_resident:
                steps.let("first_step", Int(0))
                steps.let("last_step", STEPS)
                steps.add(self.resident_kernel())
                self.correlate()
            else:
                drive(steps, program, self.launcher(self.passes[0]), self.launcher(self.passes[-1]))
        if program.backward:
            steps.add(Launch("napc_reduce", ceil_div(program.parameters + 1, _SUM_THREADS), Int(_SUM_THREADS)))
        shared = max([self.shared, *self.stages.values()])
        # Asking for this many blocks at once leaves a thread 128 registers; or 168, to hold strides and sums.
        at_once = 512 if all(tensor.grid.columns.value for tensor in program.tensors) else 384
        blocks = {**dict.fromkeys(self.kernels, max(at_once // self.threads, 1)), "correlate": 3}
        return self.finish("cuda/module.cu.j2", self.kernels, shared, sum_threads=_SUM_THREADS, blocks=blocks)

    def allocate(self) -> None:
        """Keeps within the memory by taking the batch in portions, and only then by keeping less history."""
        stored = [tensor for tensor in self.program.tensors if tensor in self.memory.in_global]
        sizes = {self.symbols[tensor]: 4 * self.memory.history.slots(tensor) * size_of(tensor) for tensor in stored}
        each = sum(sizes.values(), Int(1))
        if self.program.backward:
            self.derived["segment"] = STEPS if self.is_resident else segment_length(self.layout, each)
        room = minimum(memory_limit(self.layout), _PASS_BYTES) // each
        self.derived["chunk"] = maximum(minimum(minimum(BATCH, room), 1 << 20), 1)
        self.buffers.update({name: variable("chunk") * size for name, size in sizes.items()})
        if self.program.backward:
            self.buffers["partials"] = Int(4 * self.tables.partials)

    def block_of(self, update: Update, tile: Tile) -> Block | None:
        """The shape of block that wastes the fewest threads, or None if staging does not pay."""
        can_stage = any(stage_shape(window, (1, 1)) for window in summed_windows(update))
        if self.is_resident or update.order or tile.split > 1 or not can_stage:
            return None
        rows, columns = self.usual_shape(update.grid)
        rows, columns = ceil(rows / tile.rows), ceil(columns / tile.columns)
        tiles = ceil(update.channels / tile.channels)
        if chosen := self.own.of(update.grid.layer).tile:
            room = max(self.threads // (chosen[0] * chosen[1]), 1)
            return Block(*chosen, max(k for k in range(1, room + 1) if tiles % k == 0))

        def use(block: Block) -> float:
            blocks = ceil(rows / block.rows) * ceil(columns / block.columns) * (tiles // block.channels)
            # Wide blocks load whole cache lines, and those with all channels stage their sources once.
            bonus = (1 + block.columns / 200) * (1 + 0.1 * block.channels / tiles)
            return rows * columns * tiles / (blocks * self.threads) * bonus

        widths = {16, WARP, min(columns, WARP)} if update.grid.columns.value else {WARP}
        shapes = product(sorted(widths), (k for k in range(1, 5) if tiles % k == 0))
        best = max((Block(self.threads // (x * k), x, k) for x, k in shapes if x * k <= self.threads), key=use)
        # A layer that is small at the usual size may be large in a plan for any size.
        return best if use(best) >= 0.6 or update.grid.columns.value is None else None

    def update(self, update: Update, each: _Pass) -> None:
        tile = self.tiles[update]
        where = "Sources in shared memory" if self.is_resident else "Sources from global memory"
        if block := self.block_of(update, tile):
            where = f"Sources staged for {block.channels} x {block.rows} x {block.columns} threads"
        parameters = ("t", "example", "item") if self.is_resident else ("t", "block", "thread")
        with self.operation(update, f"{where}; registers {tile}", *parameters) as w:
            example, place, patch = self.in_patches(w, update, block) if block else self.in_line(w, update)

            def written(tensor: Tensor) -> bool:
                return self.is_resident or tensor in update.stores

            target = CudaTarget(w, self.memory, update.grid, T, example, written, self.resident[each.name], patch)
            for tensor, read in update.reads:
                target.view(tensor, read.lag)
            for store in update.stores:
                _ = target.array_view(store) if isinstance(store, Array) else target.homes(store)
            if update.order:
                build_ordered(target, update, self.scratch(update, example, variable("chunk")))
            else:
                build_update(target, update, tile, place)

    def extents(self, update: Update) -> tuple[Int, Int, int]:
        """How many register tiles an example has: across, down and along the channels."""
        tile, grid = self.tiles[update], update.grid
        if update.order:
            return Int(1), Int(1), 1
        return (
            ceil_div(grid.columns, tile.columns),
            ceil_div(grid.rows, tile.rows),
            ceil(update.channels / tile.channels),
        )

    def in_patches(self, w: Writer, update: Update, block: Block) -> tuple[Int, Place, Patch]:
        """A block covers a rectangle of one example. All its threads reach the barriers, in the grid or not."""
        tile, (columns, rows, channels) = self.tiles[update], self.extents(update)
        across, down, deep = ceil_div(columns, block.columns), ceil_div(rows, block.rows), channels // block.channels
        self.sizes[update] = across * down * deep * EXAMPLES
        block_x, block_y, block_k, example = w.unflatten(
            BLOCK, block_x=across, block_y=down, block_k=deep, example=EXAMPLES
        )
        used = block.rows * block.columns * block.channels
        thread, counts = (THREAD, TRUE) if used == self.threads else (minimum(THREAD, used - 1), used > THREAD)
        x, y, k = w.unflatten(thread, thread_x=block.columns, thread_y=block.rows, thread_k=block.channels)
        shape = block.rows * tile.rows, block.columns * tile.columns
        staged = filter(None, (stage_shape(window, shape) for window in summed_windows(update)))
        self.stages[update] = 4 * max(map(prod, staged), default=0)
        patch = Patch(block_y * shape[0], block_x * shape[1], shape, self.threads)
        row, column = patch.row + y * tile.rows, patch.column + x * tile.columns
        return example, Place(block_k * block.channels + k, row, column, counts=counts, loose=True), patch

    def in_line(self, w: Writer, update: Update) -> tuple[Int, Place, None]:
        """Threads take the tiles one after another, so that small layers leave none idle."""
        tile, (columns, rows, channels) = self.tiles[update], self.extents(update)
        examples, unit = (Int(1), WARP) if self.is_resident else (EXAMPLES, self.threads)
        count = tile.split * columns * rows * channels * examples
        self.sizes[update] = round_up(count, WARP) if self.is_resident else ceil_div(count, unit)
        item = ITEM if self.is_resident else w.let("item", BLOCK * self.threads + THREAD)
        counts = TRUE
        if tile.split > 1:  # a shuffle needs the whole warp
            item, counts = w.let("clamped", minimum(item, count - 1)), item < count
        elif (count % unit).value != 0:
            w.line(f"if ({(item >= count).bare()}) return;")
        part, x, y, k, example = w.unflatten(
            item, part=tile.split, tile_x=columns, tile_y=rows, tile_k=channels, example=examples
        )
        return EXAMPLE if self.is_resident else example, Place(k, y * tile.rows, x * tile.columns, part, counts), None

    def correlation(self, correlation: WeightGradient) -> None:
        """A warp sums a tile of weights over a slice of all cells; where cells are few, a thread does."""
        probe = Work(correlation, choose_weight_tile(correlation, _MACHINE, taps=False))
        rows, columns = self.usual(probe.rows), self.usual(probe.columns)
        lanes = WARP if rows * columns >= WARP // 2 else 1
        height = next((y for y in (4, 2) if rows * columns >= 2 * WARP * y), 1)
        tile = (
            choose_weight_tile(correlation, replace(_MACHINE, registers=72, address=6), height)
            if lanes > 1
            else probe.tile
        )
        work = Work(correlation, tile)
        slices = min(max(4 * DEVICE_THREADS // (work.items * lanes), 1), 8 * lanes + 8)
        offset, count = self.tables.reserve(work.parameters, slices), lanes * work.items * slices
        self.sizes[correlation] = ceil_div(count, _SUM_THREADS)
        layout = f"Registers {tile}; {slices} slices of the cells, each for {'a warp' if lanes > 1 else 'a thread'}"
        with self.operation(correlation, layout, "block", "thread") as w:
            worker = w.let("worker", BLOCK * _SUM_THREADS + THREAD)
            if count % _SUM_THREADS:
                w.line(f"if ({(worker >= count).bare()}) return;")
            lane, item, piece = w.unflatten(worker, lane=lanes, item=work.items, slice=slices)

            def positions(columns: Int) -> Iterator[Position]:
                down, steps = ceil_div(work.rows, tile.rows), LAST - FIRST + 1
                bands = w.let("bands", ceil_div(down * work.columns, _BAND))
                with w.loop("unit", piece, bands * steps * EXAMPLES, slices) as unit:
                    band, step, example = w.unflatten(unit, band=bands, step=steps, example=EXAMPLES)
                    w.line(f"const idx {w.name('t')} = {FIRST + step};")
                    with w.when(correlation.active):
                        target = CudaTarget(w, self.memory, correlation.grid, T, example, lambda _: False)
                        for tensor, read in correlation.reads:
                            target.view(tensor, read.lag)
                        end = minimum(down * columns, (band + 1) * _BAND)
                        with w.loop("place", band * _BAND + lane, end, lanes) as place:
                            column, row = w.unflatten(place, tile_x=columns, tile_y=down)
                            yield Position(target, row * tile.rows, column)

            plain = CudaTarget(w, self.memory, correlation.grid, T, EXAMPLE, lambda _: False)
            sums = build_correlation(plain, work, item, positions)
            fresh = w.let("fresh", variable("first_example").equals(0) & LAST.equals(STEPS))
            w.line(f"partial *to = call->partials + ({(piece * work.items + item) * tile.size + offset});")
            if lanes > 1:
                w.line(f"add_warp_sums(to, {sums}, {lane}, {fresh});")
                return
            with w.loop("i", 0, tile.size, unroll=True) as i:
                w.line(f"to[{i}] = {fresh} ? {sums}[{i}] : to[{i}] + {sums}[{i}];")

    def kernel(self, name: str, comment: str, work: Sequence[tuple[Operation, Int, Int]], threads: int) -> Launch:
        """A kernel whose blocks are shared out among operations, each given with its step and when it runs."""
        self.kernels[name] = [operation for operation, _, _ in work]
        with self.function("kernel", name, [comment, *(f"  {op.title}" for op, _, _ in work)], threads=threads) as w:
            w.line("idx block = blockIdx.x;")
            for position, (operation, step, runs) in enumerate(work):
                arguments = f"{step.bare()}, " * isinstance(operation, Update) + "block, threadIdx.x"
                with w.when(runs):
                    size = self.sizes[operation]
                    w.line(f"if (block < {size}) return {self.names[operation]}(call, {arguments});")
                    if position < len(work) - 1:
                        w.line(f"block -= {size};")
        blocks = sum((select(runs, self.sizes[operation], 0) for operation, _, runs in work), Int(0))
        shared = max(self.stages.get(op, 0) if isinstance(op, Update) else 0 for op, _, _ in work)
        return Launch(name, blocks, Int(threads), shared)

    def correlate(self) -> None:
        if self.program.weight_gradients:
            work = [(correlation, Int(0), TRUE) for correlation in self.program.weight_gradients]
            self.steps.add(self.kernel("correlate", "The gradients of the weights:", work, _SUM_THREADS))

    def waves(self, each: _Pass, turn: Int, first: Int, last: Int) -> Iterator[list[tuple[Update, Int, Int]]]:
        """The waves of one turn. Coarse layers come first, since their few threads take the longest."""
        for residue in range(each.schedule.period):
            steps = [(update, each.step(update, turn, first, last)) for update in reversed(each.schedule.wave(residue))]
            if steps:
                yield [(u, t, (t >= first) & (t <= last) & u.active.substitute({"t": t})) for u, t in steps]

    def launcher(self, each: _Pass) -> Callable[[Int, Int], None]:
        def launch(first: Int, last: Int) -> None:
            with self.steps.loop("turn", 0, last - first + 1 + each.schedule.lead) as turn:
                for number, wave in enumerate(self.waves(each, turn, first, last)):
                    comment = f"Wave {number} of each turn of the {each.name} pass:"
                    self.steps.add(self.kernel(f"{each.name}_{number}", comment, wave, self.threads))
            if not each.forward:
                self.correlate()

        return launch

    def resident_kernel(self) -> Launch:
        self.kernels["resident"] = list(self.program.updates)
        comment = ["All steps of one example, whose activities stay in shared memory."]
        with self.function("kernel", "resident", comment, threads=self.threads) as w:
            w.line("const idx example = blockIdx.x;")
            for each in self.passes:
                with w.loop("wave_turn", 0, STEPS + 1 + each.schedule.lead) as turn:
                    w.line("const idx thread = afresh(threadIdx.x);")
                    for wave in self.waves(each, turn, Int(0), STEPS):
                        self.resident_wave(w, wave)
        return Launch("resident", EXAMPLES, Int(self.threads), self.shared)

    def resident_wave(self, w: Writer, wave: list[tuple[Update, Int, Int]]) -> None:
        """Each update starts at the warp where the one before it ended, so that they run side by side."""
        taken = 0
        for update, step, runs in wave:
            size, shift = self.sizes[update].constant, -taken % self.threads
            first = (THREAD + shift) % self.threads if shift else THREAD
            with w.when(runs), w.loop("item", first, size, self.threads) as item:
                w.line(f"{self.names[update]}(call, {step.bare()}, example, {item});")
            taken += 0 if update.is_start else size
        w.line("__syncthreads();")

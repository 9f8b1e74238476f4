"""The register tile and the block of an update in CUDA."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product, repeat
from math import ceil, gcd, inf, prod

from napc.ir.index import Int, ceil_div
from napc.ir.program import Fold, Update
from napc.ir.window import SAME, Tensor, Window
from napc.schedule.analysis import Analysis
from napc.schedule.cuda import machine
from napc.schedule.cuda.machine import CHUNK, MMA_COLUMNS, MMA_DEPTH, MMA_TILES, WARP
from napc.schedule.cuda.staging import Stage, can_stage, is_aligned, stage_window
from napc.schedule.layout import Settings
from napc.schedule.schedule import Block, Kind, UpdateSchedule, register_tile
from napc.schedule.storage import Storage
from napc.schedule.tile_costs import Core, WindowShape, candidate_tiles, excess_loads, shape_of, tile_cost
from napc.schedule.tiles import Tile, WindowLoops, divisors, largest_divisor, staged_depth, window_loops
from napc.spec.network import Pair


@dataclass(frozen=True)
class SharedPatches:
    """The patches that a block keeps in shared memory from one update to the next; see halos.py."""

    stage: Stage  # one channel of one
    corner: Pair  # from the block's first cell to their first
    places: tuple[tuple[Pair, int], ...]  # by a tensor's number in the update's form, and the lag
    computed: int  # the number of the tensor that exists nowhere else
    floats: int


@dataclass(frozen=True)
class CudaUpdate(UpdateSchedule):
    float4: bool = False  # a tile is four columns wide, and loads and stores them at once
    patches: SharedPatches | None = None

    @property
    def has_mma(self) -> bool:
        """Whether a warp's threads lie as the fragments of `mma.sync` do: four tiles of channels by eight columns."""
        return any(loops.method == "mma" for loops in self.windows)

    @property
    def can_pool(self) -> bool:
        """Whether a thread's tile is made of whole 2x2 cells; see pooling.py."""
        return self.float4 and self.tile.rows % 2 == 0

    @property
    def settings(self) -> Settings:
        block = self.block
        return replace(
            super().settings,
            tensor_cores=self.has_mma or None,
            float4=self.float4 or None,
            split=self.tile.split if self.tile.split > 1 else None,
            tile=(block.rows, block.columns) if block else None,
            channel_tiles=block.channels if block else None,
        )

    @property
    def staged_floats(self) -> int:
        stages = (loops.stage for loops in self.windows if loops.stage)
        return self.patch_floats + max(((stage.place or 0) + stage.floats for stage in stages), default=0)

    @property
    def patch_floats(self) -> int:
        return self.patches.floats if self.patches else 0

    def __str__(self) -> str:
        if self.has_mma:
            return f"{super().__str__()}; on tensor cores"
        return f"{super().__str__()}; 16-byte loads and stores" if self.float4 else super().__str__()


def tile_counts(update: Update, tile: Tile) -> tuple[Int, Int, int]:
    """How many register tiles an example has: across, down and along the channels."""
    if update.order:
        return Int(1), Int(1), 1
    grid = update.grid
    return ceil_div(grid.columns, tile.columns), ceil_div(grid.rows, tile.rows), ceil(update.channels / tile.channels)


def mma_depth(channels: int) -> int:
    """How many of these source channels one `mma.sync` takes, the rest of it being zeros; 0 if too few."""
    return next((depth for depth in range(MMA_DEPTH, MMA_TILES, -MMA_TILES) if channels % depth == 0), 0)


def suits_mma(window: Window) -> bool:
    """Whether it is a matrix product in which all cells have the same weights."""
    slides = all(axis.taps and axis.stride and axis.ratio == 1 for axis in window.axes)
    is_dense = window.weights.learned and window.span is None and window.channels >= MMA_COLUMNS
    return slides and is_dense and mma_depth(window.depth) > 0


@dataclass(frozen=True)
class UpdateScheduler:
    analysis: Analysis
    kind: Kind
    threads: int
    storage: Mapping[Tensor, Storage]
    batch: int | None  # that the tiles have to fill a card with; None in a plan for any size
    tensor_cores: bool

    def schedule(self, update: Update, asked: Settings) -> CudaUpdate:
        windows = self.analysis.summed(update).windows
        if self.kind != "tiled" or update.order or (update.grid.columns.value or MMA_COLUMNS) < MMA_COLUMNS:
            return self.plain(update, asked)
        # Unless another form is asked for too, a layout's tile is a plain one.
        is_free = not (windows and (asked.tile or asked.registers))
        may_use_mma = is_free if asked.tensor_cores is None else asked.tensor_cores
        may_use_float4 = is_free if asked.float4 is None else asked.float4
        may_use_mma = may_use_mma and self.tensor_cores and any(map(suits_mma, windows))
        if may_use_mma and (found := self.on_tensor_cores(update, asked)).has_mma:
            return found
        is_small = len(update.reads) + len(update.stores) <= machine.MOST_FLOAT4_VALUES
        if may_use_float4 and (is_small or asked.float4) and self.suits_float4(update):
            found = self.quickest(update, asked, machine.FLOAT4_CORE, float4=True)
            pairs = zip(windows, found.windows, strict=True)
            if all(w.axes == (SAME, SAME) or (loops.stage and loops.method == "literal") for w, loops in pairs):
                return found
        is_wide = any(w.span is None and min(w.channels, w.depth) >= machine.WIDE_CHANNELS for w in windows)
        return self.quickest(update, asked, machine.WIDE_CORE if is_wide and self.batch else machine.CORE)

    def suits_float4(self, update: Update) -> bool:
        """The caller's arrays have no aligned rows."""
        windows = self.analysis.summed(update).windows
        if update.arrays or any(isinstance(read, Fold) for _, read in update.reads):
            return False
        sources = [tensor for tensor, _ in update.reads if tensor.grid.columns == update.grid.columns]
        is_light = all(window.axes == (SAME, SAME) or not window.weights.learned for window in windows)
        return is_light and all(is_aligned(self.storage[tensor]) for tensor in (*update.tensors, *sources))

    def plain(self, update: Update, asked: Settings) -> CudaUpdate:
        """The layout's tile and block, or the cheapest tile by itself."""
        core = machine.CORE
        if self.kind != "tiled":
            core = replace(core, workers=(self.threads if self.kind == "resident" else machine.DEVICE_THREADS) // 2)
        if self.kind == "latency":  # the threads of a layout's block share no sum
            core = replace(core, intensity=0, splits=(1,) if asked.tile else machine.SPLITS)
        if update.grid.columns.value == 1:
            core = replace(core, intensity=0, splits=machine.SPLITS, workers=max(core.workers, machine.NARROW_WORKERS))
        tile = register_tile(self.analysis, update, asked, core)
        if self.kind != "resident" and not self.block_for(update, asked, tile):
            tile = register_tile(self.analysis, update, asked, _unstaged(core))
        if asked.split and self.analysis.summed(update).sums and not update.order:
            tile = replace(tile, split=max(n for n in machine.SPLITS if n <= asked.split))
        return self.with_loops(update, tile, self.block_for(update, asked, tile))

    def block_for(self, update: Update, asked: Settings, tile: Tile) -> Block | None:
        windows = self.analysis.summed(update).windows
        if self.kind == "resident" or update.order or tile.split > 1 or asked.staged is False or not can_stage(windows):
            return None
        across, down, deep = tile_counts(update, tile)
        if asked.tile:
            room = max(self.threads // prod(asked.tile), 1)
            return Block(*asked.tile, largest_divisor(deep, min(asked.channel_tiles or room, room)))
        counts = self.analysis.usual(down), self.analysis.usual(across), deep
        return _best_block(counts, self.threads, update.grid.columns.value is not None, tile.columns, asked.staged)

    def quickest(self, update: Update, asked: Settings, core: Core, float4: bool = False) -> CudaUpdate:
        """The tile and block with which the whole launch ends soonest, unless the layout has its own."""
        summed, size = self.analysis.summed(update), self.analysis.usual_shape(update.grid)
        if not summed.windows:
            values = update.channels * prod(size) * (self.batch or inf)
            rows = CHUNK if size[0] >= CHUNK and values >= CHUNK * machine.DEVICE_THREADS else 1
            # Channels that read the same cells share their loads, and what is computed from those.
            shared = sum(isinstance(read, Window) and read.span is None for _, read in update.reads)
            channels = gcd(update.channels, CHUNK) if shared > CHUNK else 1
            return CudaUpdate(Tile(channels, columns=CHUNK) if float4 else Tile(channels, rows), (), float4=float4)
        shape = tuple(map(shape_of, summed.windows)), len(summed.sums), update.channels, size
        tile, block = _quickest_tile(*shape, core, can_stage(summed.windows), self.threads, self.batch)
        if asked.registers:
            tile = register_tile(self.analysis, update, asked, core)
        if asked.registers or asked.tile or asked.staged is not None:
            block = self.block_for(update, asked, tile)
        loops = map(unrolled, summed.windows, self.with_loops(update, tile, block).windows, repeat(tile))
        return CudaUpdate(tile, tuple(loops), block, float4=float4 and tile.columns == CHUNK)

    def with_loops(self, update: Update, tile: Tile, block: Block | None) -> CudaUpdate:
        windows = self.analysis.summed(update).windows
        stages = (self.stage(update, window, tile, block) if block else None for window in windows)
        loops = (window_loops(w, tile, update.grid.columns.value, s) for w, s in zip(windows, stages, strict=True))
        return CudaUpdate(tile, tuple(loops), block)

    def stage(self, update: Update, window: Window, tile: Tile, block: Block, mma: bool = False) -> Stage | None:
        assert window.source is not None
        cells, aligned = (block.rows * tile.rows, block.columns * tile.columns), is_aligned(self.storage[window.source])
        patch = window, update.grid, cells, block.channels * tile.channels, aligned, self.threads
        if mma:  # a warp loads eight columns of four channels at once, each from a bank of its own
            return stage_window(*patch, machine.MMA_STAGE_FLOATS, (MMA_COLUMNS, 2 * MMA_COLUMNS))
        stage = stage_window(*patch, machine.STAGE_FLOATS)
        return replace(stage, has_interior=False) if stage and self.kind == "latency" else stage

    def on_tensor_cores(self, update: Update, asked: Settings) -> CudaUpdate:
        """The largest tile that leaves a block for every multiprocessor."""
        summed, (rows, columns) = self.analysis.summed(update), self.analysis.usual_shape(update.grid)
        warps = self.threads // WARP

        def tiles_deep(tile: Tile) -> int:
            return ceil(update.channels / (MMA_TILES * tile.channels))

        def options() -> Iterator[tuple[Tile, Block]]:
            for tile, across, deep in product(machine.MMA_REGISTER_TILES, range(1, warps + 1), range(1, warps + 1)):
                fits = len(summed.sums) * tile.channels * tile.rows <= machine.MMA_SUMS
                if fits and warps % (across * deep) == 0 and tiles_deep(tile) % deep == 0:
                    yield tile, Block(warps // (across * deep), across * MMA_COLUMNS, deep * MMA_TILES)

        def time(option: tuple[Tile, Block]) -> float:
            tile, block = option
            patch = block.rows * tile.rows, block.columns
            blocks = ceil(rows / patch[0]) * ceil(columns / patch[1]) * tiles_deep(tile) * MMA_TILES // block.channels
            copies = (patch[0] + 2) * (patch[1] + 2 * CHUNK) / self.threads  # with the halo of a 3x3 window
            products = tile.channels * tile.rows / machine.MMA_FRAGMENT
            return _rounds(blocks, self.batch) * (products + tile.channels + tile.rows + copies)

        def rank(option: tuple[Tile, Block]) -> tuple[int, float]:
            return asked.unmet(CudaUpdate(option[0], (), option[1]).settings), time(option)

        if not (found := min(options(), key=rank, default=None)):
            return self.plain(update, asked)
        tile, block = found

        def loops(window: Window) -> WindowLoops:
            stage = self.stage(update, window, tile, block, mma=suits_mma(window))
            plain = window_loops(window, tile, update.grid.columns.value, stage)
            is_matrix = suits_mma(window) and mma_depth(stage.channels if stage else window.depth)
            return replace(plain, method="mma") if is_matrix else plain

        return CudaUpdate(tile, tuple(map(loops, summed.windows)), block)


def staged_early(windows: list[Window], chosen: CudaUpdate) -> CudaUpdate:
    """As many of its first patches as fit get places of their own, so that a block waits once for all of them."""
    loops, end = list(chosen.windows), 0
    for number, (window, each) in enumerate(zip(windows, chosen.windows, strict=True)):
        if stage := each.stage:
            fits = chosen.patch_floats + end + stage.floats <= machine.EARLY_STAGE_FLOATS
            if not fits or staged_depth(window, stage) < window.depth:
                break
            loops[number], end = replace(each, stage=replace(stage, place=end)), end + stage.floats
    return replace(chosen, windows=tuple(loops))


def _unstaged(core: Core) -> Core:
    """A load from global memory also holds its address and its border test."""
    return replace(core, in_flight=core.in_flight / 2)


def unrolled(window: Window, loops: WindowLoops, tile: Tile) -> WindowLoops:
    """Unrolls over more channels, since counting and stepping pointers take issue slots from the products."""
    if loops.method != "loops" or not (loops.stage or tile.columns == CHUNK):
        return loops
    depth = staged_depth(window, loops.stage) if loops.stage else gcd(window.depth, CHUNK)
    taps, phases = prod(loops.unrolled), min(window.axes[0].ratio, tile.rows)
    loads = tile.cells + taps * (tile.channels * phases + window.axes[0].stride)
    sums = tile.channels * tile.cells
    room = machine.SMALL_TILE_LOADS if sums <= machine.SMALL_TILE else machine.LOOP_LOADS
    most = max(min(machine.LOOP_PRODUCTS // (sums * taps), room // loads), 1)
    return replace(loops, unroll_by=largest_divisor(depth, most))


def _rounds(blocks: float, batch: int | None) -> float:
    """The time for so many blocks of each example, in that of one."""
    return blocks if batch is None else max(blocks * batch / machine.BUSY_BLOCKS, 1)


@lru_cache(1024)
def _quickest_tile(
    windows: tuple[WindowShape, ...],
    sums: int,
    channels: int,
    size: Pair,
    core: Core,
    stages: bool,
    threads: int,
    batch: int | None,
) -> tuple[Tile, Block | None]:
    """Counts the threads that a block leaves idle, and the multiprocessors that a launch does."""
    ranks: dict[tuple[Tile, Block | None], tuple[float, float]] = {}
    for tile in candidate_tiles(sums, channels, core):
        counts = ceil(size[0] / tile.rows), ceil(size[1] / tile.columns), ceil(channels / tile.channels)
        block = _best_block(counts, threads, batch is not None, tile.columns) if stages else None
        each = tile_cost(tile, windows, sums, channels, size, core) / prod(counts) + machine.THREAD_SETUP
        if stages:
            each = each + machine.STAGE_SETUP * len(windows) if block else each * machine.UNSTAGED_COST
        blocks = _blocks(counts, block) if block and batch else prod(counts) / threads
        ranks[tile, block] = (
            excess_loads(tile, windows, core if block else _unstaged(core)),
            each * _rounds(blocks, batch),
        )
    return min(ranks, key=ranks.__getitem__, default=(Tile(unroll=False), None))


def _blocks(counts: tuple[int, int, int], block: Block) -> int:
    return ceil(counts[0] / block.rows) * ceil(counts[1] / block.columns) * (counts[2] // block.channels)


@lru_cache(4096)
def _best_block(
    counts: tuple[int, int, int], threads: int, is_static: bool, tile_columns: int, staged: bool | None = None
) -> Block | None:
    """For so many tiles down, across and deep: the shape that wastes the fewest threads, or None if staging does
    not pay."""
    _, columns, deep = counts

    def use(block: Block) -> float:
        width = min(block.columns * tile_columns, WARP)
        gain = (1 + machine.WIDE_BLOCK_GAIN * width) * (1 + machine.DEEP_BLOCK_GAIN * block.channels / deep)
        return prod(counts) / (_blocks(counts, block) * threads) * gain

    widths = {WARP // 2 if tile_columns == CHUNK else WARP}
    if is_static:
        widths |= {WARP // 4, WARP // 2, min(columns, WARP)}
    shapes = product(sorted(widths), divisors(deep, machine.BLOCK_CHANNEL_TILES))
    best = max((Block(threads // (x * k), x, k) for x, k in shapes if x * k <= threads), key=use)
    # A layer that is small at the usual size may be large in a plan for any size.
    return best if staged or use(best) >= machine.LEAST_BLOCK_USE or not is_static else None

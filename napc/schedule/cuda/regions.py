"""Masked regions in CUDA. A block takes a run of cells through a whole region, with its lists in shared memory.

Going back, it computes the forward lists again, and adds the region's weight gradients to partial sums of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, product
from math import ceil

from napc.ir.program import Operation, Program, Update, WeightGradient
from napc.ir.window import Tensor, Window
from napc.schedule.analysis import Analysis
from napc.schedule.cuda import machine
from napc.schedule.cuda.machine import CHUNK, MMA_COLUMNS, MMA_TILES, WARP
from napc.schedule.cuda.updates import CudaUpdate, suits_mma, unrolled
from napc.schedule.layout import Settings
from napc.schedule.schedule import GradientSchedule, register_tile
from napc.schedule.sums import gather_sums
from napc.schedule.tile_costs import choose_tile, shape_of
from napc.schedule.tiles import Tile, WeightTile, window_loops
from napc.spec.network import Pair

_TABLE_HEAD = 8  # words beside the two tables between cells and slots; see list_active_cells
_LOAD = 4  # multiply-adds that a 16-byte load from shared memory costs
_FEWEST_BUSY = 4  # a list's tiles may grow until only one thread in so many has one

Phases = tuple[tuple[Operation, ...], ...]  # a barrier follows each but the last


@dataclass(frozen=True)
class Lists:
    """What an operation knows of its region."""

    cells: int  # of a block, which are also the slots of a list
    plane: int  # floats from one channel of a list to the next
    places: tuple[int | None, ...]  # in shared memory, for each tensor of its form that is a list
    floats: int  # of the whole region
    first_warp: int  # that it gives work to, so that the operations of a phase run side by side


@dataclass(frozen=True, kw_only=True)
class RegionUpdate(CudaUpdate):
    lists: Lists
    is_first: bool  # it lists the active cells

    @property
    def staged_floats(self) -> int:
        return self.lists.floats

    def __str__(self) -> str:
        return f"{super().__str__()}; in a region of {self.lists.cells} cells"


@dataclass(frozen=True, kw_only=True)
class RegionGradient(GradientSchedule):
    """`tile` is only the order of the partial sums, in which neighbouring threads store neighbouring 16 bytes."""

    lists: Lists
    registers: Pair  # channels and source channels of a thread

    @property
    def settings(self) -> Settings:
        return Settings((*self.registers, 1, 1))

    def __str__(self) -> str:
        channels, depth = self.registers
        return f"registers {channels} x {depth} weights; in a region of {self.lists.cells} cells, {self.slices} slices"


@dataclass(frozen=True)
class Region:
    phases: Phases
    channels: dict[Tensor, int]  # the first of each list, among all that are in shared memory

    @property
    def operations(self) -> list[Operation]:
        return [operation for phase in self.phases for operation in phase]

    def floats(self, cells: int, plane: int) -> int:
        return _TABLE_HEAD + 2 * cells + plane * max(first + t.channels for t, first in self.channels.items())


def regions_of(program: Program) -> Iterator[Region]:
    for updates, gradients in ((program.forward, ()), (program.backward, program.weight_gradients)):
        for mask, members in groupby(updates, lambda update: update.mask):
            if mask:
                phases = _phases(list(members), [gradient for gradient in gradients if gradient.mask is mask])
                yield Region(phases, _place(phases))


def mask_update(program: Program, region: Region) -> Update | None:
    """The pointwise update that stores a forward region's mask, if the region's blocks can run it first."""
    first = region.operations[0]
    assert first.mask and first.mask.read.source
    mask, source, order = first.mask.read, first.mask.read.source, {u: n for n, u in enumerate(program.forward)}
    writers = [update for update in program.forward if source in update.stores]
    if first not in order or mask.lag or len(writers) != 1:
        return None
    (writer,) = writers
    if writer.mask or writer.order or writer.active != first.active or (writer.channels, len(writer.stores)) != (1, 1):
        return None
    assert isinstance(first, Update)
    readers = [reader for reader, _ in program.readers[source] if isinstance(reader, Update) and reader in order]
    for reader in readers:
        if reader.mask is first.mask:
            if any(getattr(node, "source", None) is source for node in reader.nodes):
                return None
        elif reader.mask or order[reader] < order[first]:
            return None
    return None if gather_sums(writer).sums else writer


def _lists_read(operation: Operation) -> set[Tensor]:
    return {tensor for tensor, _ in operation.reads if tensor.grid.mask}


def _lists_written(operation: Operation) -> list[Tensor]:
    return [tensor for tensor in operation.tensors if tensor.grid.mask] if isinstance(operation, Update) else []


def _can_overwrite(update: Operation, tensor: Tensor) -> bool:
    """Whether each thread reads only those values of a list that it then stores."""
    reads = (read for source, read in update.reads if source is tensor)
    return update.stage == "list" and all(isinstance(read, Window) and read.is_aligned for read in reads)


def _phases(updates: Sequence[Update], gradients: Sequence[WeightGradient]) -> Phases:
    """Each operation as early as it can run; but an update waits for a gradient whose list it can then overwrite."""
    phase: dict[Operation, int] = {}
    ready: dict[Tensor, int] = {}
    for update in updates:
        phase[update] = max((ready[tensor] for tensor in _lists_read(update)), default=0)
        for gradient in (each for each in gradients if each in phase):
            if any(_can_overwrite(update, tensor) for tensor in _lists_read(update) & _lists_read(gradient)):
                phase[update] = max(phase[update], phase[gradient] + 1)
        ready |= dict.fromkeys(_lists_written(update), phase[update] + 1)
        for gradient in gradients:
            if _lists_read(gradient) <= ready.keys():
                phase[gradient] = max(ready[tensor] for tensor in _lists_read(gradient))
    # Lists are expanded last, where no barrier waits for the stores.
    last = max(phase.values())
    phase |= {update: last for update in updates if update.stage == "expand"}
    phases = (tuple(operation for operation, at in phase.items() if at == n) for n in range(last + 1))
    return tuple(filter(None, phases))


def _place(phases: Phases) -> dict[Tensor, int]:
    """A list takes the channels of one that its update reads last, or else the first that are free."""
    last_readers: dict[Tensor, list[Operation]] = {}
    for phase in phases:
        for tensor in {tensor for operation in phase for tensor in _lists_read(operation)}:
            last_readers[tensor] = [operation for operation in phase if tensor in _lists_read(operation)]
    places: dict[Tensor, int] = {}
    live: list[Tensor] = []
    for phase in phases:
        for update, tensor in ((operation, t) for operation in phase for t in _lists_written(operation)):
            ending = (t for t in live if last_readers.get(t) == [update] and _can_overwrite(update, t))
            if old := next(ending, None):
                live.remove(old)
                places[tensor] = places[old]
            else:
                taken = {places[other] + c for other in live for c in range(other.channels)}
                places[tensor] = next(n for n in count() if taken.isdisjoint(range(n, n + tensor.channels)))
            live.append(tensor)
        live = [tensor for tensor in live if tensor in last_readers and last_readers[tensor][0] not in phase]
    return places


def regions_fit(program: Program) -> bool:
    return all(region.floats(WARP, _plane(WARP, True)) <= machine.REGION_FLOATS for region in regions_of(program))


def _plane(cells: int, tensor_cores: bool) -> int:
    """No load then meets a bank twice: of eight slots of four channels, or of four slots of eight channels."""
    return cells + (MMA_COLUMNS if tensor_cores else CHUNK)


def region_cells(region: Region, asked: int | None, threads: int, batch: int | None, tensor_cores: bool) -> int:
    """That a block takes: as many as fit, if this `batch` then still has a block for each multiprocessor."""
    grid, most = region.operations[0].grid, min(asked or threads, threads)
    if batch and not asked:
        most = min(most, batch * (grid.rows * grid.columns).constant // machine.PROCESSORS)
    sizes = (n for n in machine.REGION_CELLS if n <= max(most, WARP))
    return max(n for n in sizes if region.floats(n, _plane(n, tensor_cores)) <= machine.REGION_FLOATS)


def schedule_region(
    analysis: Analysis,
    region: Region,
    asked: Mapping[Operation, Settings],
    cells: int,
    threads: int,
    tensor_cores: bool,
) -> Iterator[tuple[Operation, RegionUpdate | RegionGradient]]:
    """Tiles are for a block in which half of the cells are active."""
    plane, mask = _plane(cells, tensor_cores), mask_update(analysis.program, region)
    first = mask or region.operations[0]

    def lists(operation: Operation, warp: int) -> Lists:
        firsts = map(region.channels.get, analysis.forms[operation].tensors)
        places = tuple(None if n is None else _TABLE_HEAD + 2 * cells + n * plane for n in firsts)
        return Lists(cells, plane, places, region.floats(cells, plane), warp % (threads // WARP))

    if mask:
        yield mask, RegionUpdate(Tile(), (), lists=lists(mask, 0), is_first=True)
    for phase in region.phases:
        warp, work = 0, sum(map(_products, phase))
        for operation in phase:
            share = max(round(threads / WARP * _products(operation) / work), 1) * WARP
            where, slices = lists(operation, warp), machine.REGION_SLICES
            if isinstance(operation, WeightGradient):
                order, registers = _weight_tile(operation.window, asked[operation], share)
                items = order.count(operation.window) * order.size // (registers[0] * registers[1])
                yield operation, RegionGradient(order, False, slices=slices, lists=where, registers=registers)
            else:
                plain = _update(analysis, operation, asked[operation], cells, share, tensor_cores)
                items = ceil(operation.channels / plain.tile.channels) * cells // (2 * plain.tile.cells)
                yield operation, RegionUpdate(**vars(plain), lists=where, is_first=operation is first)
            warp += ceil(items / WARP)


def _products(operation: Operation) -> int:
    nodes = operation.nodes if isinstance(operation, Update) else [operation.window]
    return operation.channels * max(sum(node.products for node in nodes if isinstance(node, Window)), 1)


def _update(
    analysis: Analysis, update: Update, asked: Settings, cells: int, threads: int, tensor_cores: bool
) -> CudaUpdate:
    summed = analysis.summed(update)
    if update.stage != "list":
        busy = cells if update.stage == "expand" else cells // 2
        tile = Tile(min(ceil(update.channels * busy / threads), CHUNK, update.channels))
        return CudaUpdate(tile, tuple(window_loops(window, tile, None, None) for window in summed.windows))
    if tensor_cores and asked.allows(asked.tensor_cores) and any(map(suits_mma, summed.windows)):
        widths = (tile.channels for tile in machine.MMA_REGISTER_TILES)
        most = asked.registers[0] if asked.registers else update.channels // (2 * MMA_TILES)
        tile = Tile(max(k for k in widths if k == 2 or k <= most), 2)
        loops = (window_loops(window, tile, None, None) for window in summed.windows)
        pairs = zip(summed.windows, loops, strict=True)
        return CudaUpdate(tile, tuple(replace(each, method="mma") if suits_mma(w) else each for w, each in pairs))
    core = replace(machine.FLOAT4_CORE, shapes=((1, CHUNK),), workers=max(threads // _FEWEST_BUSY, WARP // 2))
    tile = choose_tile(tuple(map(shape_of, summed.windows)), len(summed.sums), update.channels, (1, cells // 2), core)
    if asked.registers and summed.sums:
        tile = register_tile(analysis, update, Settings((asked.registers[0], 1, CHUNK)), core)
    tile = replace(tile, columns=CHUNK)
    loops = (unrolled(window, window_loops(window, tile, None, None), tile) for window in summed.windows)
    return CudaUpdate(tile, tuple(loops), float4=True)


def _weight_tile(window: Window, asked: Settings, threads: int) -> tuple[WeightTile, Pair]:
    """The order of the partial sums, and the registers with which so many threads finish first."""
    if window.span is not None:
        return WeightTile(1, 1, (1, 1)), (1, 1)
    order = WeightTile(1 if window.channels % CHUNK else CHUNK, 1, (1, 1))

    def rank(tile: Pair) -> tuple[int, int]:
        k, c = tile
        rounds = ceil(window.channels // k * (window.depth // c) / threads)
        return asked.unmet(Settings((k, c, 1, 1))), rounds * (CHUNK * k * c + _LOAD * (k + c))

    sides = range(order.channels, machine.CORE.channels + 1, order.channels), range(1, machine.CORE.channels + 1)
    tiles = ((k, c) for k, c in product(*sides) if window.channels % k == window.depth % c == 0)
    return order, min((tile for tile in tiles if tile[0] * tile[1] <= machine.CORE.registers), key=rank)

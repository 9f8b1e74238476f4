"""Masked regions in CUDA. A block takes a run of cells through a whole region, with its lists in shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import ceil

from napc.ir.program import Program, Update
from napc.ir.window import Tensor
from napc.schedule import gpu_machine as machine
from napc.schedule.analysis import Analysis
from napc.schedule.cuda_updates import CudaUpdate, suits_mma, unrolled
from napc.schedule.gpu_machine import CHUNK, MMA_COLUMNS, MMA_TILES, WARP
from napc.schedule.tile_costs import choose_tile, shape_of
from napc.schedule.tiles import Tile, window_loops

_TABLE_HEAD = 8  # words in front of the two tables between cells and slots; see list_active_cells


@dataclass(frozen=True, kw_only=True)
class RegionUpdate(CudaUpdate):
    cells: int  # of a block, which are also the slots of a list
    places: tuple[int | None, ...]  # in shared memory, for each tensor of its form that is a list
    floats: int  # of the whole region
    is_first: bool  # it lists the active cells

    @property
    def plane(self) -> int:
        return _plane(self.cells)

    @property
    def staged_floats(self) -> int:
        return self.floats

    def __str__(self) -> str:
        return f"{super().__str__()}; in a region of {self.cells} cells"


def _plane(cells: int) -> int:
    """A warp's load of eight slots of four channels then meets no bank twice."""
    return cells + MMA_COLUMNS


def regions_of(program: Program) -> Iterator[list[Update]]:
    return (list(updates) for mask, updates in groupby(program.forward, lambda update: update.mask) if mask)


def _lists(region: Sequence[Update]) -> list[Tensor]:
    return [tensor for update in region for tensor in update.tensors if tensor.grid.mask]


def _floats(region: Sequence[Update], cells: int) -> int:
    return _TABLE_HEAD + 2 * cells + sum(tensor.channels for tensor in _lists(region)) * _plane(cells)


def regions_fit(program: Program) -> bool:
    return all(_floats(region, WARP) <= machine.REGION_FLOATS for region in regions_of(program))


def schedule_region(
    analysis: Analysis, region: Sequence[Update], threads: int, tensor_cores: bool
) -> Iterator[tuple[Update, RegionUpdate]]:
    cells = max(n for n in machine.REGION_CELLS if n <= threads and _floats(region, n) <= machine.REGION_FLOATS)
    places, end = {}, _TABLE_HEAD + 2 * cells
    for tensor in _lists(region):
        places[tensor], end = end, end + tensor.channels * _plane(cells)
    for update in region:
        own = _update(analysis, update, cells, threads, tensor_cores)
        lists = tuple(map(places.get, analysis.forms[update].tensors))
        yield update, RegionUpdate(**vars(own), cells=cells, places=lists, floats=end, is_first=update is region[0])


def _update(analysis: Analysis, update: Update, cells: int, threads: int, tensor_cores: bool) -> CudaUpdate:
    """Tiles are for a block in which half of the cells are active."""
    summed = analysis.summed(update)
    if update.stage != "list":
        busy = cells if update.stage == "expand" else cells // 2
        tile = Tile(min(ceil(update.channels * busy / threads), CHUNK))
        return CudaUpdate(tile, tuple(window_loops(window, tile, None, None) for window in summed.windows))
    if tensor_cores and any(map(suits_mma, summed.windows)):
        widths = (tile.channels for tile in machine.MMA_REGISTER_TILES)
        tile = Tile(max(k for k in widths if k == 2 or MMA_TILES * k * 2 <= update.channels), 2)
        loops = (window_loops(window, tile, None, None) for window in summed.windows)
        pairs = zip(summed.windows, loops, strict=True)
        return CudaUpdate(tile, tuple(replace(own, method="mma") if suits_mma(w) else own for w, own in pairs))
    core = replace(machine.FLOAT4_CORE, shapes=((1, CHUNK),), workers=threads // 4)
    tile = choose_tile(tuple(map(shape_of, summed.windows)), len(summed.sums), update.channels, (1, cells // 2), core)
    tile = replace(tile, columns=CHUNK)
    loops = (unrolled(window, window_loops(window, tile, None, None), tile) for window in summed.windows)
    return CudaUpdate(tile, tuple(loops), float4=True)

"""Schedules for CUDA. Both kinds run the updates in waves. Tiled: a wave is a launch, and a block covers a patch of
one layer. Resident: a block keeps one example in shared memory for all steps, and a wave ends at a barrier."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from math import ceil, prod
from typing import TypeVar

from napc.ir.index import Int
from napc.ir.program import Operation, Program, Update, WeightGradient
from napc.ir.window import SAME, Grid, Tensor, Window
from napc.schedule.analysis import Analysis
from napc.schedule.cuda import machine
from napc.schedule.cuda.gradients import StagedGradient, schedule_gradient
from napc.schedule.cuda.halos import HaloUpdate, pointwise_sources, schedule_with_halo
from napc.schedule.cuda.inlining import inline_shifted
from napc.schedule.cuda.joint_gradients import join_gradients
from napc.schedule.cuda.memory import place_in_shared, plan_memory, row_alignment
from napc.schedule.cuda.pooling import pool, poolable, pooled_tensors
from napc.schedule.cuda.regions import (
    Phases,
    RegionGradient,
    RegionUpdate,
    mask_update,
    region_cells,
    regions_of,
    schedule_region,
)
from napc.schedule.cuda.updates import CudaUpdate, UpdateScheduler, staged_early
from napc.schedule.history import Slots, keep_history
from napc.schedule.layout import Layout, Settings
from napc.schedule.order import Order, in_waves
from napc.schedule.schedule import GradientSchedule, Kind, Schedule, UpdateSchedule
from napc.schedule.storage import FLOAT_BYTES, Storage

_Operation = TypeVar("_Operation", bound=Operation)
_Chosen = TypeVar("_Chosen")

_MIDDLE_STEP = {"t": 1000, "steps": 2000}  # far from both ends of a call


@dataclass(frozen=True)
class CudaSchedule(Schedule):
    updates: Mapping[Update, CudaUpdate]
    threads: int  # in a block
    blocks_at_once: int  # that a multiprocessor has to have registers for
    resident: tuple[Mapping[Tensor, int], Mapping[Tensor, int]]  # in each pass, where tensors lie in shared memory
    shared_bytes: int  # the most that a launch asks for
    groups: Mapping[Operation, Phases]  # for each operation that shares its blocks with others: all of them

    def reads_shared_patch(self, operation: Operation, read: Window) -> bool:
        """Whether it reads a patch that its block keeps in shared memory."""
        if not isinstance(operation, Update) or not (patches := self.updates[operation].patches) or not read.source:
            return False
        number = self.analysis.forms[operation].tensors.index(read.source)
        return number == patches.computed or (read.axes == (SAME, SAME) and (number, read.lag) in dict(patches.places))

    def is_staged_earlier(self, operation: Operation, read: Window) -> bool:
        """Whether an earlier operation of its block has brought what it reads into shared memory."""
        chosen = self.of(operation)
        if isinstance(chosen, StagedGradient):
            return read.source in chosen.reused
        return self.reads_shared_patch(operation, read) and not isinstance(chosen, HaloUpdate)

    def settings(self, operation: Operation) -> Settings:
        chosen, found = self.of(operation), super().settings(operation)
        if operation.stage in ("compact", "expand") or not found.given:
            return Settings()
        if isinstance(operation, Update) and isinstance(chosen, CudaUpdate):
            if pooled_tensors(operation):
                found = replace(found, pooled=True)
            return found if chosen.block or operation.mask or self.kind == "resident" else replace(found, staged=False)
        if isinstance(chosen, GradientSchedule) and not isinstance(chosen, StagedGradient | RegionGradient):
            return replace(found, staged=False, split=chosen.lanes, rows_at_once=chosen.tile.rows, slices=chosen.slices)
        return found

    def plan_settings(self, value: Callable[[Int], int]) -> dict[str, int]:
        cells = [chosen.lists.cells for chosen in self.updates.values() if isinstance(chosen, RegionUpdate)]
        return {"threads": self.threads, "list_cells": max(cells)} if cells else {"threads": self.threads}

    def place(self, tensor: Tensor) -> str:
        if tensor.grid.mask:
            return "a list in shared memory"
        places = [f"shared memory at {offsets[tensor]}" for offsets in self.resident if tensor in offsets]
        if tensor in self.buffers:
            places.append("global memory")
        if not places:
            return "patches in shared memory"
        place = f"{super().place(tensor)}, in {' and '.join(places)}"
        is_pooled = any(tensor in pooled_tensors(update) for update in self.program.forward)
        return f"sums of 2x2 cells, {place}" if is_pooled else place


def schedule_cuda(analysis: Analysis, layout: Layout, kind: Kind, tensor_cores: bool = False) -> CudaSchedule:
    """`latency` is tiled, for so few cells that small register tiles finish sooner."""

    def may_fuse(grid: Grid) -> bool:
        is_allowed = layout.cuda.recompute is not False and layout.cuda.of(grid.layer).fuse is not False
        return kind != "resident" and is_allowed

    analysis = _with_fewest_waves(analysis, may_fuse)
    program = analysis.program
    means = poolable(program, layout.cuda.settings(program), may_fuse) if kind == "tiled" else {}
    while means:  # only a schedule shows which tiles hold whole 2x2 cells
        pooled = Analysis(pool(program, means), analysis.usual_size, analysis.usual_steps)
        schedule = _schedule(pooled, layout, kind, tensor_cores, may_fuse)
        unfit = {
            tensor
            for before, after in zip(program.forward, pooled.program.forward, strict=True)
            if pooled_tensors(after) and not schedule.updates[after].can_pool
            for tensor in before.tensors
        }
        if not unfit:
            return schedule
        means = {tensor: reads for tensor, reads in means.items() if tensor not in unfit}
    return _schedule(analysis, layout, kind, tensor_cores, may_fuse)


def _schedule(
    analysis: Analysis, layout: Layout, kind: Kind, tensor_cores: bool, may_fuse: Callable[[Grid], bool]
) -> CudaSchedule:
    program, forms = analysis.program, analysis.forms

    @cache
    def store(grid: Grid, layer: str, channels: int, slots: Slots) -> Storage:
        order = layout.cuda.of(layer).channel_order or "chw"
        return Storage(grid, channels, order, slots, alignment=row_alignment(grid, order, kind))

    def stored_for(orders: tuple[Order, Order]) -> dict[Tensor, Storage]:
        deferred = [gradient for gradient in program.weight_gradients if not gradient.mask]
        slots = keep_history(program, {**orders[0].depth, **orders[1].depth}, deferred)
        return {t: store(t.grid, t.grid.layer, t.channels, slots[t]) for t in program.tensors}

    groups = _region_groups(program)
    storage = stored_for(orders := _orders(program, groups))

    resident: tuple[dict[Tensor, int], dict[Tensor, int]] = {}, {}
    floats, threads = 0, machine.TILED_THREADS
    if kind == "resident":
        floats = max(place_in_shared(analysis, *each, storage) for each in zip(orders, resident, strict=True))
        threads = machine.RESIDENT_THREADS * (1 if FLOAT_BYTES * floats <= machine.SMALL_SHARED else 2)
    threads = layout.cuda.threads or threads

    is_static = all(tensor.grid.columns.value for tensor in program.tensors)
    batch = _usual_batch(program) if is_static else None
    scheduler = UpdateScheduler(analysis, kind, threads, storage, batch, tensor_cores)
    asked = layout.cuda.settings(program)

    def each_once(
        operations: Iterable[_Operation], decide: Callable[[_Operation, Settings], _Chosen]
    ) -> dict[_Operation, _Chosen]:
        """Operations of one structure share a schedule, if their tensors lie alike."""
        keys = {op: (forms[op].model, asked[op], *(storage[t].order for t in forms[op].tensors)) for op in operations}
        decided = {key: decide(op, asked[op]) for key, op in {key: op for op, key in keys.items()}.items()}
        return {operation: decided[key] for operation, key in keys.items()}

    in_regions: dict[Operation, RegionUpdate | RegionGradient] = {}
    for region in regions_of(program):
        cells = region_cells(region, layout.cuda.list_cells, threads, batch, tensor_cores)
        in_regions.update(schedule_region(analysis, region, asked, cells, threads, tensor_cores))
    sharing = _launch_sharing(analysis, orders)

    def schedule_update(update: Update, settings: Settings) -> CudaUpdate:
        if batch is None or batch == 1:  # a large image has to fill a card in a call's first and last launches too
            return scheduler.schedule(update, settings)
        return replace(scheduler, batch=round(batch * sharing[update])).schedule(update, settings)

    updates = each_once((update for update in program.updates if update not in in_regions), schedule_update)
    updates |= {
        op: chosen for op, chosen in in_regions.items() if isinstance(op, Update) and isinstance(chosen, RegionUpdate)
    }
    # Those of regions come first, which keeps their partial sums at multiples of 16 bytes.
    gradients: dict[WeightGradient, GradientSchedule] = {
        op: chosen
        for op, chosen in in_regions.items()
        if isinstance(op, WeightGradient) and isinstance(chosen, RegionGradient)
    }
    deferred = (gradient for gradient in program.weight_gradients if not gradient.mask)
    gradients |= each_once(deferred, partial(schedule_gradient, analysis))
    gradients, joined = join_gradients(analysis, gradients, asked, storage)

    with_halos: set[Tensor] = set()
    for source, reader in pointwise_sources(program) if kind == "tiled" else ():
        is_free = may_fuse(reader.grid) and source not in in_regions and reader not in in_regions
        if is_free and (found := schedule_with_halo(scheduler, source, reader, updates[reader])):
            updates[source], updates[reader] = found
            groups.append(((source,), (reader,)))
            with_halos.update(source.tensors)
    updates |= {u: staged_early(analysis.summed(u).windows, chosen) for u, chosen in updates.items() if chosen.block}
    if with_halos:
        storage = stored_for(orders := _orders(program, groups))
    shared_bytes = max(
        [FLOAT_BYTES * floats, *map(staged_bytes, updates.values()), *map(staged_bytes, gradients.values())]
    )

    in_shared = {*resident[0], *resident[1], *with_halos, *(tensor for tensor in storage if tensor.grid.mask)}
    stored = {t: each for t, each in storage.items() if t not in in_shared or each.slots.outlives_its_pass}
    derived, buffers = plan_memory(program, layout, kind, stored, gradients)

    has_matrices = any(
        chosen.has_mma or chosen.tile.channels * chosen.tile.cells > machine.CORE.registers
        for chosen in updates.values()
    )
    at_once = machine.FEWER_THREADS_AT_ONCE if has_matrices or not is_static else machine.THREADS_AT_ONCE
    common = analysis, kind, orders, updates, gradients, storage, derived, buffers
    groups += [(together,) for together in joined]
    group_of = {operation: phases for phases in groups for phase in phases for operation in phase}
    return CudaSchedule(*common, threads, max(at_once // threads, 1), resident, shared_bytes, group_of)


def _with_fewest_waves(analysis: Analysis, may_fuse: Callable[[Grid], bool]) -> Analysis:
    """Of the program with small updates inlined, if a step then takes fewer launches."""
    inlined = inline_shifted(analysis.program, may_fuse)
    if inlined.forward == analysis.program.forward:
        return analysis
    before, after = (_orders(program, _region_groups(program))[0].period for program in (analysis.program, inlined))
    return Analysis(inlined, analysis.usual_size, analysis.usual_steps) if after < before else analysis


def _region_groups(program: Program) -> list[Phases]:
    """The update of a mask joins the first phase, since listing the active cells ends at a barrier of its own."""
    groups = []
    for region in regions_of(program):
        (first, *others), mask = region.phases, mask_update(program, region)
        groups.append(((mask, *first), *others) if mask else region.phases)
    return groups


def _orders(program: Program, groups: Iterable[Phases]) -> tuple[Order, Order]:
    members = [[op for phase in phases for op in phase if isinstance(op, Update)] for phases in groups]

    def order(updates: tuple[Update, ...], forward: bool) -> Order:
        return in_waves(updates, forward, [group for group in members if group[0] in updates])

    return order(program.forward, True), order(program.backward, False)


def _launch_sharing(analysis: Analysis, orders: Iterable[Order]) -> dict[Update, float]:
    """How many times its own work an update's launch has. The others help to fill a card, so tiles can grow."""

    def products(update: Update) -> int:
        each = sum(window.products for window in analysis.summed(update).windows)
        return 0 if update.mask else update.channels * prod(analysis.usual_shape(update.grid)) * each

    found: dict[Update, float] = {}
    for wave in (wave for order in orders for wave in order.waves()):
        total = sum(products(update) for update in wave if _runs_every_step(update))
        found |= {update: min(max(total / max(products(update), 1), 1), machine.MOST_SHARING) for update in wave}
    return found


def _runs_every_step(update: Update) -> bool:
    """In the usual call, which has no sequences and wants no gradients of its inputs."""
    usual = dict.fromkeys(update.active.variables, 0) | _MIDDLE_STEP
    return bool(update.active.substitute(usual))


def _usual_batch(program: Program) -> int:
    """The smallest that a plan for one size has to fill a card with."""
    tensors = (tensor for update in program.forward if not update.is_start for tensor in update.tensors)
    values = sum(tensor.channels * (tensor.grid.rows * tensor.grid.columns).constant for tensor in tensors)
    wanted = machine.TRAINING_VALUES if program.backward else machine.LATENCY_UP_TO
    return min(ceil(wanted / max(values, 1)), machine.USUAL_BATCH)


def staged_bytes(chosen: UpdateSchedule | GradientSchedule) -> int:
    return FLOAT_BYTES * chosen.staged_floats if isinstance(chosen, CudaUpdate | StagedGradient) else 0

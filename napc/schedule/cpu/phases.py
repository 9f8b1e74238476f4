"""Which updates a CPU team can run between two barriers, and which tensors can therefore take turns in a buffer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby

from napc.ir.index import TRUE
from napc.ir.program import Array, Operation, Program, Read, Update
from napc.ir.window import SAME, TOTAL, Grid, Tensor, Window
from napc.schedule.history import Slots
from napc.schedule.schedule import UpdateSchedule
from napc.schedule.storage import Storage

Phases = list[list[Update]]


def units(updates: Iterable[Update]) -> Iterator[list[Update]]:
    """Each update alone, but those of a region together."""
    return (list(unit) for _, unit in groupby(updates, lambda update: update.mask or update))


def is_shared_across(update: Update) -> bool:
    """Whether members share its columns: it sums a layer's rows into one, which is read without a halo."""
    is_one_row = update.grid.rows.value == 1 and update.grid.columns.value is None and not (update.order or update.mask)
    return is_one_row and any(isinstance(node, Window) and node.axes[0] == TOTAL for node in update.nodes)


def in_phases(updates: Iterable[Update], schedules: Mapping[Update, UpdateSchedule]) -> Phases:
    """Updates share a phase while, of each tensor that one of them writes, every member uses its own rows alone."""
    phases: Phases = []
    written: set[Tensor | Array] = set()
    used: dict[Tensor | Array, set[object]] = defaultdict(set)
    for unit in units(updates):
        uses = list(_uses(unit, schedules[unit[0]].tile.rows))
        stores = {place for update in unit for place in update.stores}
        shared = ((place, rows) for place, rows in uses if place in written or place in stores)
        if not phases or any(used[place] and (rows is None or used[place] != {rows}) for place, rows in shared):
            phases.append([])
            written, used = set(), defaultdict(set)
        phases[-1] += unit
        written |= stores
        for place, rows in uses:
            used[place].add(rows)
    return phases


def _uses(unit: list[Update], tile_rows: int) -> Iterator[tuple[Tensor | Array, object]]:
    """What it reads and writes, each with how the rows are shared out, or None if a member goes beyond its own."""
    first = unit[0]
    partition = None if first.order or is_shared_across(first) else (first.grid.rows, tile_rows)
    if first.mask and first.mask.read.source:
        yield first.mask.read.source, partition
    for update in unit:
        yield from ((place, partition) for place in update.stores)
        for tensor, read in update.reads:
            is_own = isinstance(read, Window) and read.axes[0] == SAME and tensor.grid.rows == first.grid.rows
            yield tensor, partition if is_own else None


def share_buffers(
    program: Program, passes: Iterable[Phases], storage: Mapping[Tensor, Storage], apart: Collection[Tensor] = ()
) -> dict[Tensor, Tensor]:
    """For each tensor, the first in its buffer. One that is read only in the step that writes it leaves the buffer
    to another of its shape after its last reader's phase, so that fewer bytes go through the caches.
    Those in `apart` keep theirs."""
    homes = {tensor: tensor for tensor in storage}
    phases = [phase for one_pass in passes for phase in one_pass]
    phase_of: dict[Operation, int] = {update: number for number, phase in enumerate(phases) for update in phase}
    written = Counter(tensor for update in program.updates for tensor in update.tensors)
    masks = {update.mask.read.source for update in phase_of if update.mask}
    free_from: dict[tuple[Grid, int], dict[Tensor, int]] = defaultdict(dict)
    for update in program.updates:
        number = phase_of[update]
        for tensor in update.tensors:
            if not _lives_within_a_step(update, storage[tensor].slots, readers := program.readers[tensor]):
                continue
            if written[tensor] > 1 or tensor.grid.mask or tensor in masks or tensor in apart:
                continue
            buffers = free_from[tensor.grid, tensor.channels]
            homes[tensor] = next((home for home, phase in buffers.items() if phase <= number), tensor)
            buffers[homes[tensor]] = max((phase_of[reader] for reader, _ in readers), default=number) + 1
    return homes


def _lives_within_a_step(writer: Update, slots: Slots, readers: Iterable[tuple[Operation, Read]]) -> bool:
    if slots.depth > 1 or slots.kept or slots.has_start:
        return False
    return all(
        isinstance(reader, Update) and not read.lag and (slots.varies == TRUE or reader.active == writer.active)
        for reader, read in readers
    )

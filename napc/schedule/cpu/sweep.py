"""Keeps a sweep's memory small, however large the image.

Down the image, a tensor holds only the rows that are still to be read. Tensors of one shape are stacked in a buffer
and move down it with the front, so each writes over rows that the next has just finished with, which are still in the
cache. At the buffer's end, the stack slides back to its start.

Across, the image is cut into strips, which overlap by as much as a wrong value at a strip's edge can spread. Where that
is little, its rows are cut in the same way, into a slab for each thread; the threads then share nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil, lcm

from napc.ir.index import Int, ceil_div, maximum, minimum, round_up, select, variable
from napc.ir.program import HEIGHT, STEPS, WIDTH, Update
from napc.ir.totals import totals_in_a_row
from napc.ir.window import Tensor
from napc.schedule.analysis import Analysis
from napc.schedule.cpu import machine
from napc.schedule.cpu.teams import MEMBERS, TEAMS_MEMORY, USEFUL_THREADS
from napc.schedule.layout import TargetLayout
from napc.schedule.order import Order, spread
from napc.schedule.schedule import BATCH, UpdateSchedule
from napc.schedule.storage import FLOAT_BYTES, Storage
from napc.schedule.tiles import floor_power_of_two
from napc.spec.network import Network

BAND, SWEEP_STEPS, SLIDE_ROWS = map(variable, ("band", "sweep_steps", "slide_rows"))
SLIDES = variable("slides")  # whether tensors hold only the rows in use, or are whole
# What `share_out` chose for whole examples, and how many teams there would be if memory were no concern.
WHOLE_TEAMS, WHOLE_MEMBERS, WANTED_TEAMS = map(variable, ("whole_teams", "whole_members", "wanted_teams"))
# For each column of pixels: a row of each tensor; a row of each stack; the rows kept between bands; all buffers.
_ROW_BYTES, _STACK_BYTES = variable("row_bytes"), variable("stack_bytes")
_KEPT_BYTES, _COLUMN_BYTES = variable("kept_bytes"), variable("column_bytes")
_PARTS = 16  # of a byte, in which they are counted so that coarse layers add their share
_ROUNDING_ROWS = 3  # in a tensor's window, since its ends and the front are each rounded to the layer's rows


@dataclass(frozen=True)
class Cut:
    """One axis of the image, in overlapping pieces of equal size. All numbers are pixels."""

    whole: Int
    count: Int
    size: Int
    step: Int
    overlap: Int

    def derive(self, align: int) -> dict[str, Int]:
        """The step and the size, once the count and the overlap are known. Pieces start at multiples of `align`."""
        step = round_up(ceil_div(maximum(self.whole - 2 * self.overlap, 1), self.count), align)
        size = minimum(self.step + 2 * self.overlap + self.whole % align, self.whole)
        return {str(self.step): step, str(self.size): size}

    def edges(self, piece: Int) -> tuple[Int, Int, Int]:
        """Where a piece starts in the image; and where in the piece its results begin and end to count."""
        start = minimum(piece * self.step, self.whole - self.size)
        begin = select(piece >= 1, piece * self.step + self.overlap, 0)
        end = select(piece < self.count - 1, minimum((piece + 1) * self.step + self.overlap, self.whole), self.whole)
        return start, begin - start, end - start


SLABS = Cut(HEIGHT, *map(variable, ("slabs", "slab_height", "slab_step", "slab_overlap")))
STRIPS = Cut(WIDTH, *map(variable, ("strips", "strip_width", "strip_step", "strip_overlap")))
IN_PIECE = {"height": SLABS.size, "width": STRIPS.size}  # the sizes that a sweep's operations see


@dataclass(frozen=True)
class Stacked:
    """A tensor's place in its stack."""

    home: Tensor  # the stack's first, which names the buffer
    start: Int  # the buffer's row for the top of its first slot, before any slide
    rows: Int  # from one slot to the next


@dataclass(frozen=True)
class Sweep:
    storage: dict[Tensor, Storage]  # in terms of a piece's size
    stacked: dict[Tensor, Stacked]
    derived: dict[str, Int]


def obstacle_to_sweep(network: Network) -> str | None:
    """Why it needs whole layers at once, in words; None if it does not."""
    if network.tied:
        return "a global layer has a weight for each cell"
    for feature in network.features.values():
        if feature.border == "wrap" or any(projection.border == "wrap" for projection in feature.projections):
            return f"{feature.name} wraps around"
    return "a sum or maximum over a whole layer depends on its own result" if totals_in_a_row(network) is None else None


def plan_sweep(
    analysis: Analysis,
    order: Order,
    updates: Mapping[Update, UpdateSchedule],
    storage: Mapping[Tensor, Storage],
    lanes: int,
    layout: TargetLayout,
) -> Sweep:
    scales = [(update.grid.scale or 1, chosen) for update, chosen in updates.items()]
    coarsest, tallest = lcm(*(scale for scale, _ in scales)), max(scale * chosen.tile.rows for scale, chosen in scales)
    align = lanes * coarsest  # so that a strip's vectors are the image's
    stacked_storage, stacked, derived = _stack(order, storage, analysis.usual_steps)
    alone_band, narrow_band, members_band = (
        round_up(max(least, tallest), coarsest)
        for least in (machine.ALONE_BAND, machine.SWEEP_BAND // 2, machine.SWEEP_BAND)
    )
    total = minimum(TEAMS_MEMORY, machine.SWEEP_MEMORY)
    for axis, (cut, multiple) in enumerate([(SLABS, coarsest), (STRIPS, align)]):
        base, each_step = spread(list(order.delay), axis)
        derived[str(cut.overlap)] = round_up(base + each_step * STEPS, multiple)
    slabs = layout.slabs or (1 if layout.threads else None)
    if analysis.program.has_globals:  # a total is one team's
        slabs = 1
    derived |= _in_slabs(alone_band, total, slabs) | SLABS.derive(coarsest)
    column = _KEPT_BYTES + (members_band + machine.SPARE_ROWS) * _ROW_BYTES
    has_room = WANTED_TEAMS * column * minimum(WIDTH, machine.CHEAP_STRIP * STRIPS.overlap) <= total
    derived["band"] = select(MEMBERS >= 2, select(has_room, members_band, narrow_band), alone_band)
    if layout.band:
        derived["band"] = round_up(max(layout.band, tallest), coarsest)
    derived |= _in_strips(order.period, total // WANTED_TEAMS, align, layout) | STRIPS.derive(align)
    # Where even the narrowest strips are too large for all teams, fewer work.
    derived["teams"] = maximum(minimum(WANTED_TEAMS, total // (_COLUMN_BYTES * (STRIPS.size + 2 * align))), 1)
    return Sweep({**storage, **stacked_storage}, stacked, derived)


def _stack(
    order: Order, storage: Mapping[Tensor, Storage], usual_steps: int
) -> tuple[dict[Tensor, Storage], dict[Tensor, Stacked], dict[str, Int]]:
    """The stacked tensors' storage, their places, and the sizes that say how many bytes the stacks take."""
    stacks = defaultdict(list)
    for tensor, each in storage.items():
        if tensor.grid.scale and not tensor.grid.mask:
            stacks[each.grid, each.channels, each.order].append(tensor)
    in_flight = order.period * STEPS
    # In a recurrent network the steps under way make up most of each window, so rough ends do, and tensors share them.
    unit = max(floor_power_of_two(order.period * usual_steps // machine.WINDOW_UNITS), 1)
    stored, stacked = dict[Tensor, Storage](), dict[Tensor, Stacked]()
    sizes = dict.fromkeys((_ROW_BYTES, _STACK_BYTES, _KEPT_BYTES), Int(0))
    for (grid, channels, _), tensors in stacks.items():
        scale, slots, kept, whole = grid.scale or 1, Int(0), Int(0), Int(0)
        band = BAND // scale
        for tensor in tensors:
            unstacked, (first, last) = storage[tensor], order.lives[tensor]
            ahead, behind, (above, below) = first // unit * unit, in_flight + round_up(last, unit), unstacked.halo[0]
            # A writer also fills the halo's rows that copy its own, and those lie up to twice as far below.
            window, height = (behind - ahead) // scale + above + 2 * below + _ROUNDING_ROWS, grid.rows + above + below
            start = select(SLIDES, kept + slots * band + ceil_div(behind, scale), whole)
            stacked[tensor] = Stacked(tensors[0], start, select(SLIDES, window + band, height))
            count = unstacked.slots.count
            slots, kept, whole = slots + count, kept + count * window, whole + count * height
        rows = select(SLIDES, kept + slots * band + SLIDE_ROWS // scale, whole)
        stored |= {tensor: replace(storage[tensor], stack_rows=rows) for tensor in tensors}
        cell = channels * FLOAT_BYTES * _PARTS
        sizes[_ROW_BYTES] += slots * ceil(cell / scale**2)
        sizes[_STACK_BYTES] += ceil(cell / scale**2)
        sizes[_KEPT_BYTES] += kept * ceil(cell / scale)
    return stored, stacked, {str(name): ceil_div(size + 1, _PARTS) for name, size in sizes.items()}


def _in_slabs(band: Int, memory: Int, asked: int | None) -> dict[str, Int]:
    """Slabs replace a team if they overlap little and each thread can have memory for wide strips."""
    column = 2 * (_KEPT_BYTES + band * _ROW_BYTES) + machine.SPARE_ROWS * _ROW_BYTES
    fits = USEFUL_THREADS * column * minimum(WIDTH, machine.CHEAP_STRIP * STRIPS.overlap) <= memory
    is_cheap = machine.CHEAP_SLAB * SLABS.overlap * (USEFUL_THREADS - 1) <= HEIGHT
    is_cut = SLABS.count >= 2
    return {
        "slabs": Int(asked) if asked else select((WHOLE_MEMBERS >= 2) & is_cheap & fits, USEFUL_THREADS, 1),
        "members": select(is_cut, 1, WHOLE_MEMBERS),
        "wanted_teams": select(is_cut, minimum(USEFUL_THREADS, BATCH * SLABS.count), WHOLE_TEAMS),
    }


def _in_strips(period: int, memory: Int, align: int, layout: TargetLayout) -> dict[str, Int]:
    """How many strips there are, and how a team goes down one in so much memory."""
    cache = Int(machine.SWEEP_CACHE) // minimum(WANTED_TEAMS, machine.SWEEP_TEAMS)
    in_use, in_cache = _KEPT_BYTES + _ROW_BYTES * BAND, variable("steps_in_cache")
    # Sliding copies the stacks, so it waits: until that is cheap, or their buffers would be twice their size.
    # It waits less where that spares the image a cut into strips.
    spare = memory // (WIDTH + 3 * align) - in_use - (_ROW_BYTES * machine.SPARE_ROWS + _STACK_BYTES * BAND)
    room = select(spare * machine.LEAST_ROOM >= in_use, minimum(spare, in_use), in_use)
    pause = minimum(machine.CHEAP_SLIDE * in_use // (_ROW_BYTES * STEPS) + 1, room // _STACK_BYTES + 1)
    derived = {"slide_rows": BAND * ceil_div(pause, BAND)}
    derived["steps_in_cache"] = maximum(cache // (_ROW_BYTES * WIDTH * period), 2)
    if layout.steps_in_tile:
        derived["steps_in_cache"] = Int(layout.steps_in_tile)
    # Only steps that go down together can slide. They do if they fit the cache that way, or if nothing else fits.
    whole, window = _ROW_BYTES * SLABS.size, in_use + _STACK_BYTES * SLIDE_ROWS
    derived["slides"] = (window < whole) & ((in_cache > STEPS) | (whole * WIDTH > memory))
    derived["sweep_steps"] = select(SLIDES, STEPS + 1, ceil_div(STEPS + 1, ceil_div(STEPS + 1, in_cache)))
    derived["column_bytes"] = select(SLIDES, window, whole) + _ROW_BYTES * machine.SPARE_ROWS

    # Strips that fit the cache, if their overlap is then small; else that fit the memory, if that leaves any use.
    overlap, widest = STRIPS.overlap, variable("widest_strip")
    wanted = maximum(cache // _COLUMN_BYTES, machine.CHEAP_STRIP * overlap)
    affordable = maximum(memory // _COLUMN_BYTES - 3 * align, 0)
    derived["widest_strip"] = maximum(minimum(wanted, affordable), 3 * overlap + align)
    longest_step = (widest - 2 * overlap) // align * align
    derived["strips"] = select(widest >= WIDTH, 1, ceil_div(WIDTH - 2 * overlap, longest_step))
    if layout.strips:
        derived["strips"] = Int(layout.strips)
    return derived

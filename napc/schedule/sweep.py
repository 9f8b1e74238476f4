"""Keeps a sweep's memory small, however large the image.

Down the image, a tensor holds only the rows that are still to be read, and slides along with the front. Across, the
image is cut into strips, which overlap by as much as a wrong value at a strip's edge can spread.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from napc.ir.index import Int, ceil_div, maximum, minimum, round_up, select, variable
from napc.ir.program import HEIGHT, STEPS, WIDTH, Update
from napc.ir.window import Tensor
from napc.schedule import cpu_machine as machine
from napc.schedule.analysis import Analysis
from napc.schedule.order import Order, spread_across
from napc.schedule.storage import FLOAT_BYTES, SLIDES, Sliding, Storage
from napc.schedule.teams import MEMBERS, TEAMS_MEMORY

BAND, SWEEP_STEPS, SLIDE_ROWS = map(variable, ("band", "sweep_steps", "slide_rows"))
STRIPS, STRIP_WIDTH, STRIP_STEP, OVERLAP = map(variable, ("strips", "strip_width", "strip_step", "overlap"))
WANTED_TEAMS = variable("wanted_teams")  # if memory were no concern


@dataclass(frozen=True)
class Sweep:
    storage: dict[Tensor, Storage]  # in terms of a strip's width
    derived: dict[str, Int]


def plan_sweep(
    analysis: Analysis,
    order: Order,
    heights: Mapping[Update, int],
    storage: Mapping[Tensor, Storage],
    lanes: int,
) -> Sweep:
    """`heights` are those of the updates' tiles, in pixels."""
    stored = {tensor: own for tensor, own in storage.items() if not tensor.grid.mask}
    coarsest = max(tensor.grid.scale or 1 for tensor in stored)
    in_flight = order.period * STEPS
    # In a recurrent network the steps under way make up most of each window, so rough ends do, and tensors share them.
    unit = 1 << (order.period * analysis.usual_steps // machine.WINDOW_UNITS).bit_length() >> 1 or 1

    @cache
    def sliding(own: Storage, ahead: int, behind: int) -> Storage:
        scale, (above, below) = own.grid.scale or 1, own.halo[0]
        # A writer also fills the halo's rows that copy its own, and those lie up to twice as far below.
        kept = (in_flight + behind - ahead) // scale + above + 2 * below + 2
        return replace(own, sliding=Sliding(in_flight + behind, kept, kept + SLIDE_ROWS // scale + 1))

    lives = {t: (order.lives[t][0] // unit * unit, round_up(order.lives[t][1], unit).constant) for t in stored}
    windows = {tensor: sliding(own, *lives[tensor]) for tensor, own in stored.items()}

    # Bytes for each column of pixels, in sixteenths so that coarse layers count: of one row, and of the rows kept.
    row, kept = Int(0), Int(0)
    for own, count in Counter(windows.values()).items():
        assert own.sliding
        scale, cells = own.grid.scale or 1, own.slots.count * (count * own.channels * FLOAT_BYTES * 16)
        row, kept = row + ceil_div(cells, scale * scale), kept + own.sliding.kept * ceil_div(cells, scale)
    row_bytes, kept_bytes, column_bytes = variable("row_bytes"), variable("kept_bytes"), variable("column_bytes")
    tallest, in_cache = max(machine.SWEEP_BAND, *heights.values()), variable("steps_in_cache")
    align = lanes * coarsest  # so that a strip's vectors are the image's
    base, each_step = spread_across(analysis.program.forward)

    total = minimum(TEAMS_MEMORY, machine.SWEEP_MEMORY)
    memory = total // WANTED_TEAMS
    derived = {
        "band": round_up(tallest, coarsest) * minimum(MEMBERS, machine.SWEEP_MEMBERS),
        "row_bytes": ceil_div(row, 16),
        "kept_bytes": ceil_div(kept, 16),
        "overlap": round_up(base + each_step * STEPS, align),
        # Sliding copies the rows that are kept, so it waits until as many have passed.
        "slide_rows": BAND * ceil_div(kept_bytes * machine.SLIDE_PAUSE, row_bytes * BAND),
        "steps_in_cache": maximum(Int(machine.SWEEP_CACHE) // (row_bytes * WIDTH * order.period), 2),
    }
    # Only steps that go down together can slide. They do if they fit the cache that way, or if nothing else fits.
    whole, window = row_bytes * HEIGHT, kept_bytes + row_bytes * SLIDE_ROWS
    derived["slides"] = (window < whole) & ((in_cache > STEPS) | (whole * WIDTH > memory))
    derived["sweep_steps"] = select(SLIDES, STEPS + 1, ceil_div(STEPS + 1, ceil_div(STEPS + 1, in_cache)))
    derived["column_bytes"] = select(SLIDES, window, whole) + row_bytes * machine.SPARE_ROWS

    # Strips that fit the cache, if their overlap is then small; else that fit the memory, if that leaves any use.
    widest = maximum(Int(machine.SWEEP_CACHE) // column_bytes, machine.CHEAP_STRIP * OVERLAP)
    widest = maximum(minimum(widest, maximum(memory // column_bytes - 3 * align, 0)), 3 * OVERLAP + align)
    step = (variable("widest_strip") - 2 * OVERLAP) // align * align
    derived["widest_strip"] = widest
    derived["strip_step"] = round_up(ceil_div(WIDTH, ceil_div(WIDTH, step)), align)
    derived["strip_width"] = select(widest >= WIDTH, WIDTH, minimum(STRIP_STEP + 2 * OVERLAP + WIDTH % align, WIDTH))
    derived["strips"] = select(STRIP_WIDTH < WIDTH, ceil_div(WIDTH, STRIP_STEP), 1)
    # Where even the narrowest strips are too large for all teams, fewer work.
    derived["teams"] = maximum(minimum(WANTED_TEAMS, total // (column_bytes * (STRIP_WIDTH + 2 * align))), 1)
    return Sweep({**storage, **windows}, derived)


def strip_edges(strip: Int) -> tuple[Int, Int, Int]:
    """The column of pixels at which a strip starts, and those from which and before which its results count."""
    start = minimum(maximum(strip * STRIP_STEP - OVERLAP, 0), WIDTH - STRIP_WIDTH)
    return start, strip * STRIP_STEP, select(strip < STRIPS - 1, (strip + 1) * STRIP_STEP, WIDTH)

"""What is worth trying next to a call's present schedule. Each try costs a build, so the likeliest gains come first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil, isqrt, prod
from typing import Any, NamedTuple

from napc.bundle.dry_run import DryRun
from napc.ir.program import Operation, Update, WeightGradient
from napc.schedule.cpu import machine as cpu_machine
from napc.schedule.cpu import winograd_choice
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cuda import machine as gpu_machine
from napc.schedule.layout import Settings, TargetLayout
from napc.schedule.tile_costs import Core, candidate_tiles, shape_of, tile_cost
from napc.schedule.tiles import Tile, fit, largest_divisor, weight_tile
from napc.tuning.layout_text import in_one_line
from napc.tuning.own_layout import plan_choices

_PLANS = {"cpu": ("columns", "sweep", "examples"), "cuda": ("tiled", "resident", "latency")}
_BLOCKINGS = ("band", "steps_in_tile", "strips", "slabs", "list_cells")
_BLOCK_THREADS = (256, 128, 512, 64)
_BLOCK_WIDTHS = (32, 16, 8)
_MAX_TILES = 8  # of those near one tile
_TILE_RATIO = 1.3  # from one side of a tile to the next that is worth a try
_MIN_LANE_USE = 0.6  # of the present plan's, below which another is not built


class Candidate(NamedTuple):
    """A change to the whole plan."""

    change: str
    layout: TargetLayout
    priority: float  # 1 is that of the first try on an operation that takes all the time
    rebuilds: bool  # whether most kernels change
    objection: str | None = None  # why it is not worth building


def plan_candidates(own: TargetLayout, run: DryRun) -> Iterator[Candidate]:
    """`run` is what `own` does now. Some may be impossible, or come to the same kernels."""
    now, variables = plan_choices(run), run.variables

    def changed(key: str, value: Any, priority: float, rebuilds: bool = False) -> Iterator[Candidate]:
        if value != now.get(key):
            yield Candidate(f"{key}: {in_one_line(value)}", replace(own, **{key: value}), priority, rebuilds)

    for plan in _PLANS[run.plan.target]:
        if plan != run.plan.kind and not (plan in ("sweep", "latency") and run.program.backward):
            # Settings that suit one plan seldom suit another.
            yield Candidate(f"plan: {plan}", TargetLayout(plan), 3, True, _idle_lanes(run, plan))
    if run.plan.target == "cpu":
        for count in (count for count in range(1, variables["threads"] + 1) if variables["threads"] % count == 0):
            yield from changed("threads", count, 2)
    else:
        for position, count in enumerate(_BLOCK_THREADS):
            yield from changed("threads", count, 2 / (1 + position), rebuilds=True)
    if run.program.backward and run.plan.kind != "resident":
        steps = variables["steps"]
        for kept in {steps, ceil(steps / 2), isqrt(steps)} - {variables["segment"]}:
            yield from changed("history", kept, 0.2)
    for key in (key for key in now if key in _BLOCKINGS):
        limit = {"steps_in_tile": variables["steps"] + 1, "slabs": variables.get("threads", 1)}.get(key, 2 * now[key])
        for value in (min(2 * now[key], limit), ceil(now[key] / 2)):
            yield from changed(key, value, 0.3, rebuilds=run.plan.target == "cuda")
    for key in ("compact", "unshuffle"):
        if key in now or getattr(own, key) is False:
            yield from changed(key, key not in now, 0.1, rebuilds=True)
    if run.plan.kind in ("tiled", "latency"):
        yield from changed("recompute", own.recompute is False, 0.1, rebuilds=True)
    settings: list[tuple[str, Any]] = [("channel_order", order) for order in ("chw", "hcw")]
    settings.append(("fuse", own.default.fuse is False))
    if run.plan.kind not in ("columns", "sweep"):
        settings.append(("channel_order", "hwc"))
    order_now = {storage.order for storage in run.plan.schedule.storage.values() if not storage.grid.mask}
    for key, value in (setting for setting in settings if {setting[1]} != order_now):
        layout = replace(own, default=replace(own.default, **{key: value}))
        yield Candidate(f"{key}: {in_one_line(value)}", layout, 0.5 if own.default.given else 0.04, True)


def _idle_lanes(run: DryRun, plan: str) -> str | None:
    if run.plan.target != "cpu":
        return None
    lanes, batch = run.plan.lanes, run.variables["batch"]
    work = [(n * run.value(g.rows), run.value(g.columns)) for g, n in run.plan.schedule.analysis.products.items()]
    by_columns = sum(n * columns for n, columns in work) / sum(n * ceil(columns / lanes) * lanes for n, columns in work)
    by_examples = batch / (ceil(batch / lanes) * lanes)
    use, use_now = (by_examples if kind == "examples" else by_columns for kind in (plan, run.plan.kind))
    if use < _MIN_LANE_USE * use_now:
        return f"it would fill {use:.0%} of the lanes, and {run.plan.kind} fills {use_now:.0%}"
    return None


def operation_candidates(run: DryRun, operation: Operation) -> Iterator[Settings]:
    """Each takes the place of all the operation's settings."""
    schedule = run.plan.schedule
    if not (now := schedule.settings(operation)).registers:
        return
    if isinstance(schedule, CpuSchedule):
        forms = list(_cpu_methods(schedule, operation, now))
        core = cpu_machine.core(schedule.kind, schedule.lanes, operation.grid.scale or 1)
    else:
        forms = list(_cuda_forms(run, operation, now))
        core = gpu_machine.WIDE_CORE
        now = replace(now, tile=None, channel_tiles=None, block_tiles=None, patch=None)  # these follow from the tile
    if isinstance(operation, Update):
        tiles = _update_tiles(run, operation, now, core)
    else:
        tiles = _weight_tiles(operation, now, core)
    others = [replace(now, registers=tile) for tile in dict.fromkeys(tiles) if tile != now.registers][:_MAX_TILES]
    # Where the cost model has chosen a fast form, it seldom errs; it leaves one out where the gain is in doubt.
    is_fast = now.winograd or now.bfloat16 or now.tensor_cores
    yield from [*others[:2], *forms] if is_fast else [*forms, *others[:2]]
    if now.deferred is not None and now.rows_at_once:
        yield replace(now, deferred=not now.deferred)
        yield from (replace(now, rows_at_once=rows) for rows in (4 * now.rows_at_once, ceil(now.rows_at_once / 4)))
    yield from others[2:]


def _cpu_methods(schedule: CpuSchedule, operation: Operation, now: Settings) -> Iterator[Settings]:
    size, lanes = schedule.analysis.likely_shape(operation.grid), schedule.lanes
    if isinstance(operation, Update):
        fast = winograd_choice.choose(operation, schedule.analysis.summed(operation).sums, size, lanes, always=True)
    else:
        fast = winograd_choice.choose_for_gradient(operation, size, lanes, always=True)
    if fast and schedule.kind != "examples":
        yield Settings(winograd=not now.winograd)
    if isinstance(operation, Update) and schedule.kind != "examples" and not now.winograd:
        sums = schedule.analysis.summed(operation).sums
        if winograd_choice.choose_rows(operation, sums, size, lanes, always=True):
            yield Settings(winograd=False, winograd_rows=not now.winograd_rows)
    if now.bfloat16:
        yield Settings(bfloat16=False)
    if now.channels_per_vector:
        nearby = (now.channels_per_vector // 2, 2 * now.channels_per_vector)
        yield from (Settings(channels_per_vector=count) for count in nearby if count <= lanes)


def _cuda_forms(run: DryRun, operation: Operation, now: Settings) -> Iterator[Settings]:
    for key in ("tensor_cores", "float4", "pooled"):
        if getattr(now, key):
            yield Settings(**{key: False})  # type: ignore[arg-type]
    if isinstance(operation, WeightGradient):
        if now.staged:
            yield Settings(staged=False)
        yield from (replace(now, slices=n) for n in (ceil((now.slices or 1) / 2), 2 * (now.slices or 1)))
    elif now.tile and not now.tensor_cores:
        threads = plan_choices(run)["threads"] // (now.channel_tiles or 1)
        yield from (replace(now, tile=(threads // width, width)) for width in _BLOCK_WIDTHS if width <= threads)
        yield Settings(now.registers, staged=False)
    elif now.split:
        yield from (replace(now, split=count) for count in gpu_machine.SPLITS)


def _update_tiles(run: DryRun, update: Update, now: Settings, core: Core) -> list[tuple[int, ...]]:
    assert now.registers
    analysis, (channels, rows, columns) = run.plan.schedule.analysis, now.registers
    summed = analysis.summed(update)
    options: list[tuple[int, ...]]
    if now.winograd:  # as many channels as fit beside each number of vectors
        options = [(_even((core.registers - 1) // n - 1, update.channels), 1, n) for n in (3, 4, 2, 5, 6)]
    elif update.mask or now.bfloat16 or now.float4 or now.tensor_cores or now.channels_per_vector:
        extent = ceil(update.channels / (now.channels_per_vector or 1))
        options = [(count, rows, columns) for count in _neighbours(channels, extent)]
        if not (update.mask or now.bfloat16):
            options += [(channels, count, columns) for count in (2 * rows, ceil(rows / 2))]
    else:
        size = run.value(update.grid.rows), run.value(update.grid.columns)
        extents = update.channels, size[0], ceil(size[1] / core.vector_columns)
        near = product(*((side, *_neighbours(side, n)) for side, n in zip(now.registers, extents, strict=True)))
        tiles = [fit(Tile(k, y, x), len(summed.sums), core.registers) for k, y, x in near]
        tiles += candidate_tiles(len(summed.sums), update.channels, core)
        shape = tuple(map(shape_of, summed.windows)), len(summed.sums), update.channels, size, core
        ranked = sorted(filter(None, tiles), key=lambda tile: tile_cost(tile, *shape))
        return [(tile.channels, tile.rows, tile.columns) for tile in ranked]
    return [sides for sides in options if fit(Tile(sides[0], sides[1], sides[2]), 1, core.registers)]


def _weight_tiles(gradient: WeightGradient, now: Settings, core: Core) -> list[tuple[int, ...]]:
    window = gradient.window
    if now.winograd:
        groups = ceil(window.channels / core.vector_columns)
        vectors = (n for n in (2, 1, 4, 3) if groups % n == 0)
        return [(n, largest_divisor(window.depth, (core.registers - 1) // n - 1), 1, 1) for n in vectors]
    sides = {_even(limit, window.channels) for limit in range(1, core.channels + 1)}
    wishes = product(sides, range(1, core.channels + 1), *(range(1, min(axis.taps, 8) + 1) for axis in window.axes))
    tiles = {weight_tile(window, wish) for wish in wishes}
    fitting = [(t.channels, t.depth, *t.taps) for t in tiles if t.size + t.channels + 2 <= core.registers]

    def loads(tile: tuple[int, ...]) -> tuple[float, tuple[int, ...]]:
        """For each product."""
        return (tile[0] + core.load * prod(tile[1:])) / prod(tile), tile

    return sorted(fitting, key=loads)


def _even(limit: int, extent: int) -> int:
    """The longest side up to `limit` that cuts the extent into near-equal parts."""
    return ceil(extent / ceil(extent / max(limit, 1)))


def _neighbours(side: int, extent: int) -> tuple[int, int]:
    """The next longer and the next shorter such side, a fair step away."""
    even = {ceil(extent / parts) for parts in range(1, extent + 1)}
    longer = min((length for length in even if length >= _TILE_RATIO * side), default=max(side, extent))
    return longer, max((length for length in even if _TILE_RATIO * length <= side), default=1)

"""The layouts worth trying next to a given one. Each costs a compilation, so the likeliest gains come first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import ceil, isqrt, prod
from typing import Any, NamedTuple

from napc.bundle.dry_run import DryRun
from napc.ir.program import Update
from napc.schedule.cuda import CudaSchedule
from napc.schedule.layout import Settings, TargetLayout
from napc.schedule.staging import can_stage
from napc.schedule.tiles import Tile
from napc.tuning.costs import costs

_PLANS = {"cpu": ("examples", "columns", "sweep"), "cuda": ("tiled", "resident")}
_BLOCK_THREADS = (256, 512, 128, 1024, 64)
_BLOCK_WIDTHS = (32, 16, 8)
_LEAST_SHARE = 0.02  # of the arithmetic, below which a layer's gain would be lost in the noise


class Candidate(NamedTuple):
    change: str
    layout: TargetLayout


def candidates(own: TargetLayout, run: DryRun) -> Iterator[Candidate]:
    """`run` is what `own` does now. Some may be impossible, or come to the same kernels."""
    for plan in _PLANS[run.plan.target]:
        # Settings that suit one plan seldom suit another.
        yield Candidate(f"plan {plan}", TargetLayout(plan))
    # Each names its plan, or other calls would get its settings under a plan that they were not timed with.
    own = replace(own, plan="tiled" if run.plan.kind == "latency" else run.plan.kind)
    ranked = [*_whole_network(own, run), *_single_layers(own, run)]
    yield from (candidate for _, candidate in sorted(ranked, key=lambda pair: -pair[0]))


def _whole_network(own: TargetLayout, run: DryRun) -> Iterator[tuple[float, Candidate]]:
    """With how promising each is, where 1 is the first try on a layer that does all the work."""
    if run.plan.target == "cpu":
        threads, steps = run.variables["threads"], run.variables["steps"]
        # These two need no compilation.
        for count in (count for count in range(1, threads + 1) if threads % count == 0):
            yield 2, Candidate(f"threads {count}", replace(own, threads=count))
        for kept in sorted({ceil(steps / 2), isqrt(steps)}) if run.program.backward else ():
            yield 2, Candidate(f"history {kept}", replace(own, history=kept))
    else:
        for position, count in enumerate(_BLOCK_THREADS):
            yield 2 / (1 + position), Candidate(f"threads {count}", replace(own, threads=count))
    settings: list[tuple[str, Any]] = [("channel_order", order) for order in ("chw", "hcw", "hwc")]
    settings.append(("fuse", own.default.fuse is False))
    for key, value in settings:
        changed = replace(own, default=replace(own.default, **{key: value}))
        yield 0.1, Candidate(f"{key} {str(value).lower()}", changed)


def _single_layers(own: TargetLayout, run: DryRun) -> Iterator[tuple[float, Candidate]]:
    flops = {operation: cost.flops for operation, cost in costs(run).items()}
    shares, dearest = Counter[str](), dict[str, tuple[Update, Tile]]()
    schedule = run.plan.schedule
    for update in sorted(schedule.updates, key=flops.__getitem__):
        if schedule.updates[update].windows:
            shares[update.grid.layer] += flops[update]
            dearest[update.grid.layer] = update, schedule.updates[update].tile

    for layer, (update, tile) in dearest.items():
        if (share := shares[layer] / max(sum(flops.values()), 1)) < _LEAST_SHARE:
            continue
        changes: list[tuple[str, Any]] = [("registers", option) for option in _register_tiles(update, tile, run)]
        windows = schedule.analysis.summed(update).windows
        if isinstance(schedule, CudaSchedule) and own.plan == "tiled" and can_stage(windows):
            changes[2:2] = [("tile", (schedule.threads // width, width)) for width in _BLOCK_WIDTHS]
        for position, (key, value) in enumerate(changes):
            layers = {**own.layers, layer: replace(own.layers.get(layer, Settings()), **{key: value})}
            yield share / (1 + position), Candidate(f"{layer}: {key} {list(value)}", replace(own, layers=layers))


def _register_tiles(update: Update, tile: Tile, run: DryRun) -> list[tuple[int, ...]]:
    """One side longer, one shorter, or both; first those that keep most nearly the number of sums."""
    rows, columns = map(run.value, update.grid.extents)
    if run.plan.kind in ("columns", "sweep"):
        columns = ceil(columns / run.variables["lanes"])
    now = tile.channels, tile.rows, tile.columns
    longer, shorter = zip(*map(_neighbours, now, (update.channels, rows, columns)), strict=True)
    options = {
        tuple(longer[axis] if axis == up else shorter[axis] if axis == down else now[axis] for axis in range(3))
        for up in range(-1, 3)
        for down in range(-1, 3)
    }
    return sorted(options - {now}, key=lambda option: (max(prod(option) / prod(now), prod(now) / prod(option)), option))


def _neighbours(side: int, extent: int) -> tuple[int, int]:
    """The next longer and the next shorter side that cut the extent into near-equal parts, a fair step away."""
    even = {ceil(extent / parts) for parts in range(1, extent + 1)}
    longer = min((length for length in even if length >= 1.3 * side), default=max(side, extent))
    return longer, max((length for length in even if 1.3 * length <= side), default=1)

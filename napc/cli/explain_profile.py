"""The tables of napc explain --profile."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from napc.bundle.dry_run import DryRun
from napc.cli.terminal import print_table
from napc.ir.program import Operation
from napc.schedule.cuda.machine import Card
from napc.schedule.layout import Layout
from napc.schedule.sites import sites
from napc.tuning.costs import Cost, costs
from napc.tuning.layout_text import settings_text
from napc.tuning.peaks import cache_bandwidth, peak_flops
from napc.tuning.profile import Timing, timed_together
from napc.tuning.runner import Runner
from napc.tuning.units import count_text, seconds_text

_SECONDS = 1.0  # of timed calls
_LOW_SHARE = 2 / 3  # of a call's time, in its operations
_HEADS = ["time", "share", "~FLOP/s", "~of roofline", "set by"]

Roofline = Callable[[Cost], tuple[float, str]]  # the least time, and what sets it


def print_profile(runner: Runner, layout: Layout, run: DryRun, card: Card | None) -> None:
    """On a GPU, the kernels are the call's own, and the operations' times come from launching each by itself."""
    profiled = runner.plan(layout)
    timers = [runner.profiled(each, in_parts=False) for each in ([run, profiled] if card else [profiled])]
    timings = runner.in_turns(timers, _SECONDS)
    if card:
        flops, bandwidth = card.flops, card.bandwidth
        peaks = f"a nominal {count_text(flops)}FLOP/s, and the {card.name}'s {count_text(bandwidth)}B/s"
    else:
        flops, bandwidth = peak_flops(runner.device.threads), cache_bandwidth(runner.device.threads)
        peaks = f"{count_text(flops)}FLOP/s and the second cache's {count_text(bandwidth)}B/s, as measured now"

    def roofline(cost: Cost) -> tuple[float, str]:
        return max((cost.flops / flops, "arithmetic"), (cost.bytes / bandwidth, "memory"))

    print(f"\nA call takes {seconds_text(timings[0].total)}, with its timers.\nThe roofline is {peaks}.")
    _print_kernels(run, timings[0], roofline)
    _print_operations(profiled, timings[-1], roofline)
    if not card and sum(timings[-1].operations.values()) < _LOW_SHARE * timings[-1].total:
        print("  Much of the time is in no operation: the call is very short, or other programs are using the cores.")


def _costs(run: DryRun, timing: Timing) -> dict[Operation, Cost]:
    """With the arithmetic under a mask for its active cells alone, where they were counted."""
    shares = {operation: timing.active.get(site.name, 1) for operation, site in sites(run.program).items()}
    return {op: replace(cost, flops=round(cost.flops * shares[op])) for op, cost in costs(run).items()}


def _figures(seconds: float, total: float, cost: Cost | None, roofline: Roofline, mark: str = "") -> list[str]:
    measured = [mark + seconds_text(seconds), f"{mark}{seconds / total:.1%}"]
    if not (cost and seconds and (cost.flops or cost.bytes)):
        return [*measured, "", "", ""]
    bound, limit = roofline(cost)
    return [*measured, count_text(cost.flops / seconds), f"{bound / seconds:.0%}", limit]


def _print_kernels(run: DryRun, timing: Timing, roofline: Roofline) -> None:
    estimates, rows = _costs(run, timing), [["kernel", *_HEADS]]
    for name, seconds in timing.kernels.items():
        cost = sum((estimates[operation] for operation in run.plan.module.kernels.get(name, ())), Cost())
        rows.append([name, *_figures(seconds, timing.total, cost, roofline)])
    print_table("Kernels", "<>>>><", rows)


def _print_operations(run: DryRun, timing: Timing, roofline: Roofline) -> None:
    """The slowest first, each as a layout would name it."""
    estimates, rows = _costs(run, timing), [[*_HEADS, "operation"]]
    operations = {site.name: operation for operation, site in sites(run.program).items()}
    shared = {name for group in timed_together(run) if len(group) > 1 for name in group}
    for name, seconds in sorted(timing.operations.items(), key=lambda pair: -pair[1]):
        cost, text = None, f"({name})"
        if operation := operations.get(name):
            own = run.plan.schedule.settings(operation)
            cost, text = estimates[operation], f"{name}: {settings_text(own)}" if own.given else name
        if seconds:
            rows.append([*_figures(seconds, timing.total, cost, roofline, "~" if name in shared else ""), text])
    if run.plan.target == "cpu":
        rest = max(timing.total - sum(timing.operations.values()), 0)
        rows.append([*_figures(rest, timing.total, None, roofline), "(waiting at barriers, timers and the runtime)"])
    how = "the mean of all threads" if run.plan.target == "cpu" else "launched apart; ~ is a share of one kernel"
    print_table(f"Operations ({how})", ">>>><<", rows)

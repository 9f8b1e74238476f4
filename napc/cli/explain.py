"""napc explain"""

from __future__ import annotations

import sys
from math import ceil
from pathlib import Path
from typing import Annotated, Literal

import typer

from napc.bench.workload import Workload
from napc.bundle.dry_run import DryRun
from napc.bundle.layout_file import load_layout
from napc.cli import options
from napc.cli.explain_profile import print_profile
from napc.cli.options import counted
from napc.cli.terminal import print_table
from napc.ir.program import Update
from napc.schedule.cuda.machine import CARDS, WARP, Card, card_of
from napc.schedule.sites import sites
from napc.spec import find_spec
from napc.tuning.costs import Cost
from napc.tuning.explain import Kernel, kernels_of, memory_of, plan_call, programs, with_resources
from napc.tuning.layout_text import in_one_line, settings_text
from napc.tuning.layout_writer import LayoutWriter
from napc.tuning.machine import card_here
from napc.tuning.own_layout import not_followed, own_layout, plan_choices
from napc.tuning.runner import Runner, on_noise
from napc.tuning.units import bytes_text, count_text, seconds_text
from napc_runtime import ArgumentError
from napc_runtime.devices import open_device
from napc_runtime.launch import MAX_DIRECT_LAUNCHES

Arch = Annotated[
    str | None, typer.Option("--arch", metavar="ARCH", help=f"The GPU: {', '.join(CARDS)}. Default: sm_90.")
]
Target = Annotated[
    Literal["cuda", "cpu"] | None,
    typer.Option(
        "--target", help="cpu explains the C kernels for this machine. Default: cuda, or what --profile can run."
    ),
]
Ir = Annotated[bool, typer.Option("--ir", help="Also print the program after each pass, the schedule and the kernels.")]
Profile = Annotated[bool, typer.Option("--profile", help="Run the call on this machine, and show where its time goes.")]
WriteLayout = Annotated[
    Path | None, typer.Option("--write-layout", metavar="FILE", help="Write the compiler's choices as a layout.")
]

_MARK = "Written by napc explain."


def explain(
    spec: options.Spec,
    arch: Arch = None,
    target: Target = None,
    batch: options.Batch = 1,
    size: options.Size = None,
    steps: options.Steps = None,
    gradient: options.Gradient = False,
    layout: options.LayoutFile = None,
    settings: options.Constants = None,
    threads: options.Threads = None,
    precision: options.Precision = None,
    ir: Ir = False,
    profile: Profile = False,
    write_layout: WriteLayout = None,
    overwrite: options.OverwriteLayout = False,
) -> None:
    """Shows the kernels that a call would launch: what is fused in each, what it uses, and what bounds its time.

    Without --profile it needs no GPU, and nothing is run or timed. Figures marked ~ are estimates.
    """
    network = options.read_network(spec, settings, precision)
    chosen, workload = load_layout(network, layout), Workload(batch, options.parse_size(size), steps, gradient)
    file = write_layout and LayoutWriter(write_layout, find_spec(spec), overwrite, _MARK, "--write-layout")
    if profile and arch:
        raise ArgumentError("--profile runs on this machine's own device; leave out --arch")
    here = open_device(target or "auto", threads) if profile or target == "cpu" else None
    if here and here.target == "cpu":
        card, facts, memory = None, here.facts(), here.memory()
        device = f"this processor, with {counted(here.threads, 'thread')} and {facts['lanes']} lanes"
    elif here:
        arch, card = card_here(here)
        facts, memory = here.facts(), here.memory()
        device = f"this {arch} card, with {counted(card.processors, 'multiprocessor')}"
    else:
        card = card_of(arch := arch or "sm_90")
        facts, memory = card.facts(), card.memory
        device = f"{arch}, as on the {card.name} with {card.processors} multiprocessors"
    run = plan_call(network, chosen, workload, "cuda" if card else "cpu", facts, memory)
    for warning in (*run.layout_warnings, *not_followed(chosen, run)):
        print(f"warning: {warning}", file=sys.stderr)

    kernels = kernels_of(run)
    call = "{height} rows by {width} columns, ".format_map(run.variables) + counted(run.variables["steps"], "step")
    print(f"{Workload(batch, gradient=gradient).describe(network.name)}: {call}")
    print(f"For {device}.\nPlan {run.plan.name}: {_launches(run, kernels)}.{_history(run)}")
    print(f"As a layout: {in_one_line(plan_choices(run))}")
    if card and arch:
        kernels, missing = with_resources(run, kernels, arch)
        _print_launches(kernels, card)
        _print_roofline(kernels, card)
        if missing:
            print(f"\nRegisters, spills and occupancy are unknown: {missing}")
    if here and profile:
        runner = Runner(on_noise(network, workload), here.name, threads)
        print_profile(runner, chosen, run, card)
    else:
        for kernel in kernels:
            if kernel.parts:
                _print_parts(run, kernel)
    _print_memory(run, memory)
    timed = "Times are measured, on synthetic inputs." if profile else "Nothing was run or timed."
    print(f"\n~ marks an estimate, counted from the program. {timed}")
    if file:
        heading = f"The compiler's choices for {workload.describe(network.name)}, on {device}."
        file.write(file.text(network, own_layout(network, chosen, run), run.plan.target, [heading]))
        print(f"Wrote {file.path}; edit it, and use it with --layout {file.path}")
    if ir:
        before = None
        for name, program in programs(network, chosen, run):
            print(f"\nAfter {name}\n{'unchanged' if str(program) == before else program}")
            before = str(program)
        print(f"\nSchedule\n{run.plan.schedule}\n\nKernels\n{run.plan.module}")


def _launches(run: DryRun, kernels: list[Kernel]) -> str:
    if run.plan.target == "cpu":
        return f"{counted(run.variables['teams'], 'team')} of {counted(run.variables['members'], 'thread')}"
    count = sum(kernel.launches for kernel in kernels)
    text = "1 launch a call" if count == 1 else f"{count:,} launches a call"
    portions = ceil(run.variables["batch"] / run.variables["portion"])
    if count > MAX_DIRECT_LAUNCHES:
        text += ", replayed as one graph"
    return f"{text}, in {portions:,} portions" if portions > 1 else text


def _history(run: DryRun) -> str:
    if not run.program.backward:
        return ""
    if (kept := run.variables["segment"]) == run.variables["steps"]:
        return " All steps are kept for the backward pass."
    return f" The backward pass keeps {counted(kept, 'step')} at a time, and computes the others again."


def _print_launches(kernels: list[Kernel], card: Card) -> None:
    rows = []
    for kernel in kernels:
        blocks = " to ".join(f"{count:,}" for count in dict.fromkeys(kernel.blocks))
        compiled = ["?"] * 3
        if used := kernel.resources:
            at_once = card.blocks_at_once(kernel.threads, used.registers, kernel.shared)
            occupancy = at_once * ceil(kernel.threads / WARP) * WARP / card.threads
            compiled = [str(used.registers), bytes_text(used.spill_bytes), f"{occupancy:.0%} ({at_once})"]
        sizes = f"{kernel.launches:,}", blocks, str(kernel.threads), bytes_text(kernel.shared)
        rows.append([kernel.name, *sizes, *compiled])
    heads = ["kernel", "launches", "blocks", "threads", "shared", "registers", "spills", "~occupancy"]
    print_table("Launches (occupancy: the most, and its blocks on a multiprocessor)", "<>>>>>>>", [heads, *rows])


def _print_roofline(kernels: list[Kernel], card: Card) -> None:
    def row(name: str, cost: Cost, seconds: float, limit: str) -> list[str]:
        intensity = f"{cost.flops / cost.bytes:.1f}" if cost.bytes else ""
        return [name, count_text(cost.flops), bytes_text(cost.bytes), intensity, seconds_text(seconds), limit]

    rows, total = [], 0.0
    for kernel in kernels:
        if not kernel.parts:
            continue
        cost = kernel.cost
        seconds, limit = max((cost.flops / card.flops, "arithmetic"), (cost.bytes / card.bandwidth, "memory"))
        rows.append(row(kernel.name, cost, seconds, limit))
        total += seconds
    if len(rows) > 1:
        rows.append(row("in all", sum((kernel.cost for kernel in kernels), Cost()), total, ""))
    peaks = f"{card.flops / 1e12:g} TFLOP/s and {card.bandwidth / 1e12:g} TB/s"
    heads = ["kernel", "~FLOPs", "~bytes", "~FLOPs/byte", "~bound", "set by"]
    print_table(f"Roofline of a call (at a nominal {peaks}; no caches, no launch time)", "<>>>><", [heads, *rows])


def _print_parts(run: DryRun, kernel: Kernel) -> None:
    """The costliest first. Where there are sums to lay out, a second line says how, as a layout would."""
    rows, places = [["~FLOPs", "~bytes", "computed together"]], sites(run.program)
    for operation, cost in sorted(kernel.parts, key=lambda pair: (-pair[1].flops, -pair[1].bytes)):
        title = operation.title if isinstance(operation, Update) else f"sum for {operation.title}"
        rows.append([count_text(cost.flops), bytes_text(cost.bytes), title])
        if (own := run.plan.schedule.settings(operation)).given:
            site = places[operation]
            rows.append(["", "", f"  {site.name}: {settings_text(own)}  # layer {site.layer}"])
    print_table(f"Fused in {kernel.name}", ">><", rows)


def _print_memory(run: DryRun, available: int) -> None:
    sizes = memory_of(run)
    total = sum(sizes.values())
    print_table("Memory", "<>", [[name, bytes_text(size)] for name, size in {**sizes, "in all": total}.items()])
    if run.is_refused:
        print("  That is more working memory than the layout allows, so the call would be refused.")
    elif total > available:
        print(f"  That is more than the device's {bytes_text(available)}, so the call would be refused.")

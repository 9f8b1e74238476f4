"""Gathers what is known of a call's kernels without running them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from napc.bench.workload import Workload
from napc.bundle.dry_run import DryRun, dry_run
from napc.ir.pipeline import Entry, passes
from napc.ir.program import Operation, Program
from napc.schedule.layout import Layout
from napc.spec.network import Network
from napc.tuning.costs import Cost, costs
from napc.tuning.nvrtc import Resources, compile_cuda
from napc.tuning.own_layout import section_of
from napc_runtime.arguments import MAX_STEPS, Sizes, whole_number
from napc_runtime.errors import BackendError


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: int
    blocks: tuple[int, int]  # the fewest and the most in a launch
    threads: int
    shared: int  # bytes
    parts: list[tuple[Operation, Cost]]  # those that run in this call
    resources: Resources | None = None

    @property
    def cost(self) -> Cost:
        return sum((cost for _, cost in self.parts), Cost())


def plan_call(
    network: Network,
    layout: Layout,
    workload: Workload,
    target: str,
    facts: Mapping[str, int],
    memory: int,
    profiled: bool = False,
) -> DryRun:
    """On a device with these facts and bytes of memory."""
    size, steps = workload.size_and_steps(network)
    sizes = Sizes(workload.batch, *size, whole_number("steps", steps, MAX_STEPS))
    entry: Entry = "gradient" if workload.gradient else "run"
    return dry_run(network, layout, target, entry, sizes, {**facts, "memory": memory // 2}, profiled)


def kernels_of(run: DryRun) -> list[Kernel]:
    """In the order of their first launches."""
    launches, estimates = defaultdict[str, list[tuple[int, int, int]]](list), costs(run)
    for launch in run.launches():
        launches[launch.kernel].append((launch.blocks, launch.threads, launch.shared))
    kernels = []
    for name, sizes in launches.items():
        blocks_each, threads_each, shared_each = zip(*sizes, strict=True)
        grid = min(blocks_each), max(blocks_each)
        running = [(op, estimates[op]) for op in run.plan.module.kernels.get(name, ()) if _runs(run, op)]
        kernels.append(Kernel(name, len(sizes), grid, max(threads_each), max(shared_each), running))
    return kernels


def _runs(run: DryRun, operation: Operation) -> bool:
    return any(run.value(operation.active, t=t) for t in range(run.variables["steps"] + 1))


def with_resources(run: DryRun, kernels: list[Kernel], arch: str) -> tuple[list[Kernel], str | None]:
    """The kernels with what NVRTC reports of them; or as they were, and why it cannot."""
    try:
        compiled = compile_cuda(run.plan.source, arch)
    except BackendError as error:
        return kernels, str(error)
    return [replace(kernel, resources=compiled.kernels[kernel.name]) for kernel in kernels], None


def memory_of(run: DryRun) -> dict[str, int]:
    """Bytes on the device, by what they hold."""
    plan, batch = run.plan, run.variables["batch"]
    arrays = [array for array in run.program.arrays if not array.accumulates]
    shapes = ((run.value(a.frames), a.channels, *map(run.value, a.grid.extents)) for a in arrays)
    weights = 4 * len(plan.tables["gather"]) + sum(table.nbytes for table in plan.tables.values())
    return {
        "working memory": sum(run.buffers.values()),
        "inputs and targets" if run.program.backward else "inputs and outputs": 4 * batch * sum(map(prod, shapes)),
        "weights and their tables": weights,
    }


def programs(network: Network, layout: Layout, run: DryRun) -> Iterator[tuple[str, Program]]:
    """The program of this plan after each pass."""
    unfused = section_of(layout, run).unfused(network)
    return passes(network, run.plan.entry, run.plan.size, lambda grid: grid.layer not in unfused, run.plan.optional)

"""Runs a call and measures where its time goes.

On the CPU, each thread reads the clock around each operation. On a GPU, events go around each launch. Both take a
module that is built for profiling; ordinary kernels have nothing of it.
"""

from __future__ import annotations

import ctypes
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from napc.bench.timing import wall_clock
from napc.bench.workload import Floats
from napc.bundle.dry_run import DryRun
from napc.ir.program import Update
from napc.schedule.cpu.machine import CACHE_LINE_PAIR
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.sites import sites
from napc.tuning.builds import CpuBuilds, CudaBuilds
from napc.tuning.costs import costs, times_run
from napc_runtime import NapcError, Net, toolchain
from napc_runtime.bundle import Bundle, Code
from napc_runtime.device import Launcher


class TooSlowError(NapcError):
    """A call was stopped at its time limit."""


@dataclass(frozen=True)
class Timing:
    """In seconds, of one call."""

    total: float
    kernels: Mapping[str, float]
    # By the names of their sites, or in words for other work. On the CPU, the mean of all threads.
    operations: Mapping[str, float]
    # For those under a mask on the CPU: the share of all cells that they went over.
    active: Mapping[str, float] = field(default_factory=dict)


def typical(timings: Sequence[Timing]) -> Timing:
    """The lower quartile of each figure, as other work on the machine only ever adds time."""

    def low(values: Iterable[float]) -> float:
        return sorted(values)[len(timings) // 4]

    def each(tables: list[Mapping[str, float]]) -> dict[str, float]:
        return {name: low(table[name] for table in tables) for name in tables[0]}

    kernels, operations = each([t.kernels for t in timings]), each([t.operations for t in timings])
    return Timing(low(timing.total for timing in timings), kernels, operations, timings[0].active)


def timed_together(run: DryRun) -> list[list[str]]:
    """The names of the operations, in groups whose time is measured as one and shared out by their arithmetic."""
    names = {operation: site.name for operation, site in sites(run.program).items()}
    if run.plan.target == "cpu":
        return [[name] for name in names.values()]
    return [[names[operation] for operation in kernel] for kernel in run.plan.module.kernels.values()]


def _chunks_if_all_active(run: DryRun) -> dict[Update, float]:
    """How often each forward update on a list would then be called."""
    schedule, found = run.plan.schedule, {}
    assert isinstance(schedule, CpuSchedule)
    for update in run.program.forward:
        if update.mask and update.stage == "list":
            cells = run.value(update.mask.grid.rows * update.mask.grid.columns) * run.variables["batch"]
            found[update] = cells * times_run(run, update) / schedule.chunk
    return found


class ProfiledNet(Net):
    """Makes the one kind of call that `run` describes, with that plan."""

    def __init__(
        self,
        run: DryRun,
        backend: str,
        weights: Floats,
        threads: int | None,
        builds: CpuBuilds | CudaBuilds | None = None,
    ) -> None:
        """With `builds`, only what that has not built yet is compiled."""
        self._dry_run, plan = run, run.plan
        self._source = builds.source(plan) if isinstance(builds, CpuBuilds) else "\n".join(plan.files.values())
        entry = {"name": plan.name, "target": plan.target, "entry": plan.entry, "kind": plan.kind, "guard": "1"}
        code = Code(plan.manifest, {plan.name: self._source}, plan.tables)
        super().__init__(Bundle({**run.manifest, "plans": [entry]}, lambda *_: code, weights), backend, None, threads)
        self.time_limit: float | None = None  # for the launches of a call on the CPU
        self._spans: list[tuple[str, Callable[[], float]]] = []
        self._names = {operation: site.name for operation, site in sites(run.program).items()}

        device: Any = self._device
        launch = builds.launcher(plan) if isinstance(builds, CudaBuilds) else device.load(self._source, plan.shared)
        device.load = lambda *_: partial(self._launch, launch)
        device.record = lambda launches: launches  # a graph would hide them
        if plan.target == "cpu":
            device.watch = partial(self._watch, device.watch)
            padded = 2 * len(plan.module.timers) + CACHE_LINE_PAIR // np.dtype(np.int64).itemsize
            self._timers = np.zeros((self.threads, padded), np.int64)
            self._rows = np.array([row.ctypes.data for row in self._timers], np.uintp)
            self._pointer = ctypes.c_void_p.in_dll(toolchain.build(self._source), "napc_timers")
            self._chunks = _chunks_if_all_active(run)
        else:
            self._flops = {operation: cost.flops for operation, cost in costs(run).items()}

    def time(self, call: Callable[[], object]) -> Timing:
        """`call` makes one call of this network."""
        self._spans.clear()
        if self._dry_run.plan.target == "cpu":
            self._timers.fill(0)
        total, kernels = wall_clock(call), Counter[str]()
        self._device.wait()
        for kernel, seconds in self._spans:
            kernels[kernel] += seconds()  # type: ignore[assignment]
        if self._dry_run.plan.target == "cpu":
            return self._from_timers(total, kernels)
        operations = dict.fromkeys(self._names.values(), 0.0)
        for kernel, members in self._dry_run.plan.module.kernels.items():
            weights = {operation: self._flops[operation] + 1 for operation in members}
            for operation, weight in weights.items():
                operations[self._names[operation]] += kernels[kernel] * weight / sum(weights.values())
        return Timing(kernels.total(), kernels, operations)

    def _from_timers(self, total: float, kernels: Mapping[str, float]) -> Timing:
        timers, sums = self._dry_run.plan.module.timers, self._timers.sum(axis=0).tolist()
        names = [what if isinstance(what, str) else self._names[what] for what in timers]
        working = max(np.count_nonzero(self._timers.any(axis=1)), 1)
        seconds = {name: sums[2 * n] / working / 1e9 for n, name in enumerate(names)}
        calls = {what: sums[2 * n + 1] for n, what in enumerate(timers)}
        shares = {update.mask: min(calls[update] / count, 1) for update, count in self._chunks.items() if count}
        active = {name: shares[op.mask] for op, name in self._names.items() if op.mask in shares}
        return Timing(total, kernels, seconds, active)

    def _launch(self, launch: Launcher, kernel: str, blocks: int, threads: int, shared: int, call: bytes) -> None:
        if self.backend == "cuda":
            cuda = self._device.xp.cuda
            start, end = cuda.Event(disable_timing=False), cuda.Event(disable_timing=False)
            start.record()
            launch(kernel, blocks, threads, shared, call)
            end.record()
            self._spans.append((kernel, lambda: float(cuda.get_elapsed_time(start, end)) / 1000))
            return
        if self.backend == "cpu":  # networks with one source share its library
            self._pointer.value = self._rows.ctypes.data
        seconds = wall_clock(partial(launch, kernel, blocks, threads, shared, call))
        self._spans.append((kernel, lambda: seconds))

    def _watch(self, watch: Callable[[Callable[[], None], Any], bool], launches: Callable[[], None], stop: Any) -> bool:
        if self.time_limit is None:
            return watch(launches, stop)
        alarm = threading.Timer(self.time_limit, stop.fill, (1,))
        alarm.start()
        try:
            is_quick = watch(launches, stop)
        finally:
            alarm.cancel()
            alarm.join()
        if stop[0]:
            raise TooSlowError(f"its first call was stopped after {self.time_limit:.2g} s")
        return is_quick

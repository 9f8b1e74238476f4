"""Builds layouts for one kind of call on this machine, checks their results and times them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import napc
from napc.bench.harness import napc_contender
from napc.bench.timing import TOLERANCES, Contender, check, event_clock, wall_clock
from napc.bench.workload import Floats, Workload, make_problem
from napc.bundle.dry_run import DryRun
from napc.schedule.layout import Layout
from napc.spec import Network, initial_parameters
from napc.tuning.builds import CpuBuilds, CudaBuilds
from napc.tuning.explain import plan_call
from napc.tuning.profile import ProfiledNet, Timing, typical
from napc_runtime import Net
from napc_runtime.devices import open_device

Timer = Callable[[], Timing]  # makes a call
_MIN_ROUNDS = 3
_SHORT_CALL_SECONDS = 0.02  # up to which it matters what the caches held before it
_GIVE_UP_RATIO = 1.5  # a slowdown that the first calls already show


class Subject(NamedTuple):
    """What is timed."""

    network: Network
    workload: Workload
    parameters: Floats
    contender: Callable[[Net], Contender]


def on_noise(network: Network, workload: Workload) -> Subject:
    """With synthetic inputs and untrained weights."""
    problem = make_problem(network, workload, initial_parameters(network, 0))
    return Subject(network, workload, problem.parameters, partial(napc_contender, problem=problem))


class Runner:
    """The first layout that it builds gives the results that all later ones must give."""

    now = staticmethod(time.monotonic)

    def __init__(self, subject: Subject, backend: str, threads: int | None) -> None:
        self.subject, self.device = subject, open_device(backend, threads)
        self.builds = CpuBuilds() if self.device.target == "cpu" else CudaBuilds(self.device)
        self._expected: Mapping[str, Any] | None = None

    def plan(self, layout: Layout, profiled: bool = True) -> DryRun:
        network, workload, device = self.subject.network, self.subject.workload, self.device
        return plan_call(network, layout, workload, device.target, device.facts(), device.memory(), profiled)

    def profiled(self, run: DryRun, time_limit: float | None = None, in_parts: bool = True) -> Timer:
        """`in_parts` reuses the functions of earlier builds. A first call over the limit raises `TooSlowError`."""
        builds = self.builds if in_parts else None
        net = ProfiledNet(run, self.device.name, self.subject.parameters, self.device.threads, builds)
        net.time_limit = time_limit
        contender = self._checked(net)
        net.time_limit = None
        return partial(net.time, contender.resident)

    def ordinary(self, layout: Layout) -> Timer:
        """With the kernels that users get."""
        network, parameters, device = self.subject.network, self.subject.parameters, self.device
        contender = self._checked(napc.compile(network, device.name, parameters, layout=layout, threads=device.threads))
        clock = event_clock if device.name == "cuda" else wall_clock
        return lambda: Timing(clock(contender.resident), {}, {})

    def _checked(self, net: Net) -> Contender:
        contender = self.subject.contender(net)
        results = contender.call()
        self._expected = self._expected or results
        check("it", results, self._expected, TOLERANCES[self.subject.network.precision], "the default layout")
        return contender

    def in_turns(self, timers: Sequence[Timer], seconds: float, may_give_up: bool = False) -> list[Timing]:
        """They take turns, so that other work on the machine slows all alike. With `may_give_up`, it ends as soon as
        the last is far slower than the first."""
        deadline, found = self.now() + seconds, [list[Timing]() for _ in timers]
        while len(found[0]) < _MIN_ROUNDS or self.now() < deadline:
            for timer, own in zip(timers, found, strict=True):
                timing = timer()
                if timing.total <= _SHORT_CALL_SECONDS:
                    timing = timer()  # which finds its memory in the caches, and on a GPU its graph recorded
                own.append(timing)
            first_times, last_times = ([timing.total for timing in own] for own in (found[0], found[-1]))
            if may_give_up and len(first_times) >= 2 and min(last_times) > _GIVE_UP_RATIO * max(first_times):
                break
        return [typical(own) for own in found]

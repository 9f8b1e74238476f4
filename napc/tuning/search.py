"""Climbs from a layout to faster ones, on the machine that it runs on."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Literal

import napc
from napc.bench.harness import napc_contender
from napc.bench.timing import BenchmarkError, Contender, check, event_clock, wall_clock
from napc.bench.workload import Workload, pose
from napc.bundle.dry_run import DryRun
from napc.bundle.layout_file import load_layout
from napc.schedule.layout import Layout, TargetLayout
from napc.spec import Network, SpecError, initial_parameters
from napc.tuning.candidates import Candidate, candidates
from napc.tuning.explain import plan_call
from napc_runtime import NapcError
from napc_runtime.devices import open_device

_LEAST_GAIN = 1.03  # anything less may be noise
_HOPELESS = 1.5  # times slower, which the first calls show
_DUEL_SECONDS = 0.25
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Trial:
    change: str
    verdict: Literal["start", "faster", "no faster", "wrong", "failed"]
    seconds: float | None = None
    speedup: float | None = None  # over the best layout so far
    cause: str = ""


@dataclass(frozen=True)
class Result:
    layout: Layout
    seconds: float
    default_seconds: float
    ending: Literal["exhausted", "budget", "interrupted"]

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds


@dataclass(frozen=True)
class _Entrant:
    layout: Layout
    run: DryRun
    contender: Contender


class Search:
    def __init__(self, network: Network, start: Layout, workload: Workload, backend: str, threads: int | None) -> None:
        """Only the section of `start` for this backend changes."""
        self.network, self.start, self.workload = network, start, workload
        self.device = open_device(backend, threads)
        self.own: TargetLayout = getattr(start, self.device.target)
        self.default = self.plan(TargetLayout())
        self._clock = event_clock if self.device.name == "cuda" else wall_clock
        self._asked: set[tuple[str, str]] = set()  # a change that has lost once is not tried again under that plan
        self._built = {_identity(self.default[1])}

    def plan(self, own: TargetLayout) -> tuple[Layout, DryRun]:
        device = self.device
        layout = load_layout(self.network, replace(self.start, **{device.target: own}))  # type: ignore[arg-type]
        return layout, plan_call(self.network, layout, self.workload, device.target, device.facts(), device.memory())

    def run(self, budget: float, report: Callable[[Trial], None]) -> Result:
        """Starts no candidate that is likely to end after `budget` seconds. Ctrl-C ends it with the best so far."""
        deadline = time.monotonic() + budget
        self._problem = pose(self.network, self.workload, initial_parameters(self.network, 0))
        best = default = self._enter(*self.default)
        self._expected = default.contender.call()
        check("the default layout", default.contender.call(), self._expected)
        report(Trial("the default layout", "start", self._clock(default.contender.resident)))
        longest = budget - (deadline - time.monotonic())
        ending: Literal["exhausted", "budget", "interrupted"] = "exhausted"
        try:
            while found := self._next(best):
                if (began := time.monotonic()) + longest > deadline:
                    ending = "budget"
                    break
                trial, entrant = self._try(*found, best)
                best = entrant or best
                report(trial)
                longest = max(longest, time.monotonic() - began)
        except KeyboardInterrupt:
            ending = "interrupted"
        # Each step was the best of many noisy comparisons, so the whole gain is measured afresh.
        default_seconds, seconds = self._duel(default, best, 2 * _DUEL_SECONDS)
        if best is default or default_seconds < _LEAST_GAIN * seconds:
            return Result(default.layout, default_seconds, default_seconds, ending)
        return Result(best.layout, seconds, default_seconds, ending)

    def _next(self, best: _Entrant) -> tuple[str, Layout, DryRun] | None:
        """The first candidate that is possible, and that launches something not yet timed."""
        around = candidates(getattr(best.layout, self.device.target), best.run)
        for change, own in (Candidate("the given layout", self.own), *around):
            if (asked := (own.plan or "", change)) in self._asked:
                continue
            self._asked.add(asked)
            try:
                layout, run = self.plan(own)
            except SpecError:
                continue
            if not (run.layout_warnings or run.is_refused) and (identity := _identity(run)) not in self._built:
                self._built.add(identity)
                return change, layout, run
        return None

    def _enter(self, layout: Layout, run: DryRun) -> _Entrant:
        device, problem = self.device, self._problem
        net = napc.compile(self.network, device.name, problem.parameters, layout=layout, threads=device.threads)
        return _Entrant(layout, run, napc_contender(net, problem))

    def _try(self, change: str, layout: Layout, run: DryRun, best: _Entrant) -> tuple[Trial, _Entrant | None]:
        """And the candidate, if it is the new best: it has to win twice."""
        try:
            entrant = self._enter(layout, run)
            check("the candidate", entrant.contender.call(), self._expected)
        except BenchmarkError as error:
            return Trial(change, "wrong", cause=str(error)), None
        except NapcError as error:
            return Trial(change, "failed", cause=str(error)), None
        for _ in range(2):
            before, seconds = self._duel(best, entrant, _DUEL_SECONDS)
            if before < _LEAST_GAIN * seconds:
                return Trial(change, "no faster", seconds, before / seconds), None
        return Trial(change, "faster", seconds, before / seconds), entrant

    def _duel(self, holder: _Entrant, challenger: _Entrant, seconds: float) -> tuple[float, float]:
        """The lower quartile of each one's times. They take turns, so that other work on the machine slows both."""
        deadline, times = time.monotonic() + seconds, (list[float](), list[float]())
        while len(times[0]) < _FEWEST_ROUNDS or time.monotonic() < deadline:
            for entrant, own in zip((holder, challenger), times, strict=True):
                # The first call brings its memory back into the caches, and on a GPU may record its graph.
                entrant.contender.resident()
                own.append(self._clock(entrant.contender.resident))
            if len(times[0]) >= 2 and min(times[1]) > _HOPELESS * max(times[0]):
                break
        return sorted(times[0])[len(times[0]) // 4], sorted(times[1])[len(times[1]) // 4]


def _identity(run: DryRun) -> Hashable:
    return run.plan.source, tuple(run.variables[name] for name in run.plan.module.derived)

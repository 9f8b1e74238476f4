"""Climbs from a layout to faster ones, guided by the profile.

A change to the whole plan is judged by the time of a call. Operations have timers of their own, so one build tries
new settings for several of them at once, and each keeps or loses its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from napc.bench.timing import BenchmarkError
from napc.bundle.dry_run import DryRun
from napc.bundle.layout_file import load_layout
from napc.schedule.layout import Layout, Settings, TargetLayout
from napc.schedule.sites import sites
from napc.spec import SpecError
from napc.tuning.candidates import Candidate, operation_candidates, plan_candidates
from napc.tuning.layout_text import settings_text
from napc.tuning.own_layout import by_operation, case_for, choices_made, section_of, with_case
from napc.tuning.profile import Timing, TooSlowError, timed_together
from napc.tuning.runner import Runner, Timer
from napc_runtime import NapcError

_MIN_GAIN = 1.03  # anything less may be noise
_NO_SLOWER = 0.99
_MIN_SHARE = 0.015  # of all operations' time, below which an operation is left alone
_ROUND_SPREAD = 4  # an operation joins a round if its priority is within this factor of the greatest
_COMPARISON_SECONDS = 0.25
_REBUILDS_SHARE = 0.4  # of the budget, for changes that build most kernels again
_MAX_SLOWDOWN = 4  # times the best's time, after which a first call is stopped
_FIRST_CALL_SECONDS = 0.5  # that it gets on top, to fault its memory in

Verdict = Literal["start", "faster", "no faster", "refused", "dropped", "wrong", "failed"]
Ending = Literal["exhausted", "budget", "interrupted"]


@dataclass(frozen=True)
class Trial:
    change: str
    verdict: Verdict
    seconds: float | None = None  # of a call, or of the operation that was changed
    speedup: float | None = None  # of that, over the best so far
    cause: str = ""


@dataclass(frozen=True)
class Result:
    layout: Layout
    seconds: float
    default_seconds: float
    ending: Ending
    kept: tuple[Trial, ...] = ()  # the changes that led to it

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds


@dataclass
class _Variant:
    own: TargetLayout
    run: DryRun
    timer: Timer
    timing: Timing


class _RejectedError(Exception):
    def __init__(self, verdict: Verdict, cause: str) -> None:
        self.verdict, self.cause = verdict, cause


class Search:
    def __init__(self, runner: Runner, start: Layout, report: Callable[[Trial], None]) -> None:
        """Only what `start` says of calls like the runner's, on its target, changes."""
        self.runner, self.start, self._report = runner, start, report
        self.target = runner.device.target
        self._kept: list[Trial] = []
        self._built: set[Hashable] = set()
        self._changes_tried: set[tuple[str, str]] = set()  # by plan; one that has lost is not tried again
        self._settings_tried = defaultdict[tuple[str, str], set[Settings]](set)  # by plan and operation
        self._losses = Counter[tuple[str, str]]()
        self._round_seconds = 0.0

    def run(self, budget: float, from_default: bool = True) -> Result:
        """Starts nothing that is likely to end after `budget` seconds. Ctrl-C ends it with the best so far.
        It climbs from the faster of the default and the given layout. Without `from_default` it keeps to the latter
        and its plan, which shows what the climb alone can do."""
        began = self.runner.now()
        run = self._plan(TargetLayout())
        self._built.add(_identity(run))
        timer = self.runner.profiled(run)
        (timing,) = self.runner.in_turns([timer], 0)
        self.best = default = _Variant(TargetLayout(), run, timer, timing)
        self._build_seconds = self.runner.now() - began
        self._report(Trial("the default layout", "start", default.timing.total))
        try:
            if (given := section_of(self.start, run)) != TargetLayout():
                self._try_plan(Candidate("the given layout", given, 0, True), must_win=from_default)
            # The last comparison builds both sides as users get them.
            ending = self._climb(began + budget - 2 * self._build_seconds, _REBUILDS_SHARE * budget, from_default)
            timers = [default.timer]
            if self.best is not default:
                timers = [self.runner.ordinary(self._layout(each.own)) for each in (default, self.best)]
        except KeyboardInterrupt:
            ending, timers = "interrupted", [default.timer, self.best.timer]
        # Each step was the best of many noisy comparisons, so the whole gain is measured afresh.
        times = [timing.total for timing in self.runner.in_turns(timers, 4 * _COMPARISON_SECONDS)]
        if self.best is default or (from_default and times[0] < _MIN_GAIN * times[-1]):
            return Result(self._for_such_calls(default), times[0], times[0], ending)
        return Result(self._for_such_calls(self.best), times[-1], times[0], ending, tuple(self._kept))

    def _for_such_calls(self, variant: _Variant) -> Layout:
        if variant.own == section_of(self.start, variant.run) == TargetLayout():
            return self.start
        return with_case(self.start, self.target, case_for(variant.run, variant.own))

    def _climb(self, deadline: float, for_rebuilds: float, any_plan: bool) -> Ending:
        ending: Ending = "exhausted"
        while True:
            kind, began = self.best.run.plan.kind, self.runner.now()
            priority, changes = self._next_round()
            found = plan_candidates(self._named(self.best), self.best.run)
            untried = (each for each in found if (kind, each.change) not in self._changes_tried)
            allowed = (each for each in untried if any_plan or each.layout.plan == kind)
            candidate = max(allowed, key=lambda each: each.priority, default=None)
            if candidate and candidate.priority >= priority:
                self._changes_tried.add((kind, candidate.change))
                is_expensive = candidate.rebuilds and not candidate.objection
                room = min(deadline - began, for_rebuilds) if is_expensive else deadline - began
                if (self._build_seconds if is_expensive else self._round_seconds) > room:
                    ending = "budget"
                    continue
                self._try_plan(candidate)
                if is_expensive:
                    for_rebuilds -= self.runner.now() - began
            elif not changes:
                return ending
            elif began + self._round_seconds > deadline:
                return "budget"
            else:
                self._try_operations(changes)
                self._round_seconds = self.runner.now() - began

    def _named(self, variant: _Variant) -> TargetLayout:
        """Its settings, with its plan named and each operation's own under its name."""
        own = by_operation(variant.own, variant.run)
        threads = variant.run.plan.schedule.plan_settings(variant.run.value)["threads"]
        return replace(own, plan=variant.run.plan.kind, threads=threads if self.target == "cuda" else own.threads)

    def _next_round(self) -> tuple[float, dict[str, Settings]]:
        """New settings for the operations that take the most time and have lost least often; and their priority."""
        run, timing, kind = self.best.run, self.best.timing, self.best.run.plan.kind
        operations = {site.name: operation for operation, site in sites(run.program).items()}
        work = sum(timing.operations.values()) or timing.total

        def share(name: str) -> float:
            return timing.operations.get(name, 0) / work

        def priority(name: str) -> float:
            return share(name) / (1 + self._losses[kind, name] / 2)

        def untried(names: list[str]) -> Iterator[tuple[str, Settings]]:
            for name in sorted(names, key=priority, reverse=True):
                if share(name) >= _MIN_SHARE:
                    tried = self._settings_tried[kind, name]
                    tried.add(run.plan.schedule.settings(operations[name]))
                    yield from ((name, own) for own in operation_candidates(run, operations[name]) if own not in tried)

        found = dict(filter(None, (next(untried(group), None) for group in timed_together(run))))
        most = max(map(priority, found), default=0)
        changes = {name: own for name, own in found.items() if _ROUND_SPREAD * priority(name) >= most}
        return sum(map(priority, changes)), changes

    def _try_plan(self, candidate: Candidate, must_win: bool = True) -> None:
        """It has to win twice."""
        try:
            if candidate.objection:
                raise _RejectedError("dropped", candidate.objection)
            if (identity := _identity(run := self._plan(candidate.layout))) in self._built:
                return
            self._built.add(identity)
            variant = self._build(candidate.layout, run, must_win)
        except _RejectedError as error:
            self._report(Trial(candidate.change, error.verdict, cause=error.cause))
            return
        for _ in range(2):
            speedup = self._time_against_best(variant, may_give_up=True)
            if must_win and speedup < _MIN_GAIN:
                self._report(Trial(candidate.change, "no faster", variant.timing.total, speedup))
                return
        self.best = variant
        self._keep(Trial(candidate.change, "faster" if must_win else "start", variant.timing.total, speedup))

    def _try_operations(self, changes: Mapping[str, Settings]) -> None:
        kind = self.best.run.plan.kind
        for name, settings in changes.items():
            self._settings_tried[kind, name].add(settings)
            self._losses[kind, name] += 1
        try:
            variant = self._build_with(changes)
            trials = self._judge(variant, changes)
            winners = {name: changes[name] for name, trial in trials.items() if trial.verdict == "faster"}
            if 0 < len(winners) < len(changes):
                variant = self._build_with(winners)
        except _RejectedError as error:
            change = "; ".join(_in_words(name, own) for name, own in changes.items())
            self._report(Trial(change, error.verdict, cause=error.cause))
            return
        # A tile also bears on other operations: on what they find in the caches, and on how long they wait.
        if winners and any(self._time_against_best(variant) >= _NO_SLOWER for _ in range(2)):
            self.best = variant
        for name, trial in trials.items():
            if name not in winners:
                self._report(trial)
            elif self.best is variant:
                self._losses[kind, name] -= 1
                self._keep(trial)
            else:
                self._report(replace(trial, verdict="no faster", cause="but the call is slower"))

    def _judge(self, variant: _Variant, changes: Mapping[str, Settings]) -> dict[str, Trial]:
        """Each operation whose schedule has changed, by its own time. It has to win twice."""
        groups = {name: group for group in timed_together(self.best.run) for name in group}
        present, made = ({site.name: own for site, own in choices_made(e.run).items()} for e in (self.best, variant))

        def seconds(timing: Timing, name: str) -> float:
            """With that of the parts that fast convolution splits off."""
            parts = tuple(f"{each} part" for each in groups[name])
            return sum(t for other, t in timing.operations.items() if other in groups[name] or other.startswith(parts))

        trials, remaining = dict[str, Trial](), [name for name in changes if made.get(name) != present[name]]
        for _ in range(2):
            if remaining:
                self._time_against_best(variant)
            for name in remaining:
                before, after = seconds(self.best.timing, name), seconds(variant.timing, name)
                speedup, got = before / (after or before), Settings(winograd=changes[name].winograd) | made.get(name)
                verdict: Verdict = "faster" if speedup >= _MIN_GAIN else "no faster"
                trials[name] = Trial(_in_words(name, got), verdict, after, speedup)
                self._settings_tried[self.best.run.plan.kind, name].add(made.get(name, got))
            remaining = [name for name in remaining if trials[name].verdict == "faster"]
        return trials

    def _keep(self, trial: Trial) -> None:
        self._kept.append(trial)
        self._report(trial)

    def _layout(self, own: TargetLayout) -> Layout:
        return load_layout(self.runner.subject.network, self.start.on(self.target, own))

    def _plan(self, own: TargetLayout) -> DryRun:
        try:
            run = self.runner.plan(self._layout(own))
        except SpecError as error:
            raise _RejectedError("refused", error.messages[0].partition(": ")[2]) from None
        if own != TargetLayout() and (run.layout_warnings or run.is_refused):
            cause = next(iter(run.layout_warnings), "it takes more memory than the layout allows")
            raise _RejectedError("refused", cause)
        return run

    def _build_with(self, changes: Mapping[str, Settings]) -> _Variant:
        own = self._named(self.best)
        own = replace(own, operations={**own.operations, **changes})
        self._built.add(_identity(run := self._plan(own)))
        return self._build(own, run)

    def _build(self, own: TargetLayout, run: DryRun, may_drop: bool = True) -> _Variant:
        limit = _MAX_SLOWDOWN * self.best.timing.total + _FIRST_CALL_SECONDS
        try:
            return _Variant(own, run, self.runner.profiled(run, limit if may_drop else None), self.best.timing)
        except TooSlowError as error:
            raise _RejectedError("dropped", str(error)) from None
        except BenchmarkError as error:
            raise _RejectedError("wrong", str(error)) from None
        except NapcError as error:
            raise _RejectedError("failed", str(error)) from None

    def _time_against_best(self, variant: _Variant, may_give_up: bool = False) -> float:
        """Times it and the best anew, and returns its speedup."""
        timers = self.best.timer, variant.timer
        self.best.timing, variant.timing = self.runner.in_turns(timers, _COMPARISON_SECONDS, may_give_up)
        return self.best.timing.total / variant.timing.total


def _in_words(name: str, settings: Settings) -> str:
    return f"{name}: {settings_text(settings)}"


def _identity(run: DryRun) -> Hashable:
    return run.plan.source, tuple(run.variables[name] for name in run.plan.module.derived)

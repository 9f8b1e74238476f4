"""What the parts share: the selection, the measurements so far, and fresh processes."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import napc
from benchmarks.workloads import Case
from napc.bench import Comparison, compare
from napc.bench.harness import napc_contender
from napc.bench.timing import Contender, check, median_seconds
from napc.bench.workload import Problem, make_problem
from napc.bundle.layout_file import load_layout
from napc.spec import initial_parameters, load_network
from napc.tuning.costs import costs
from napc.tuning.explain import plan_call
from napc.tuning.peaks import peak_flops
from napc_runtime.devices import open_device

T = TypeVar("T")


@dataclass
class Suite:
    threads: int
    budget: float  # seconds of timed calls, for each figure
    peers: Sequence[str]
    workloads: Sequence[str] = ()  # words, of which a workload's title has to hold one
    chart: Path | None = None  # where to draw it
    # For PyTorch models:
    engines: Sequence[str] = ()  # their peers
    precisions: Sequence[str] = ("float32",)
    rounds: int = 1
    weights: Path | None = None  # a folder
    # Found so far:
    comparisons: dict[Case, Comparison] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # contenders that could not be timed

    def select(self, cases: Iterable[T]) -> list[T]:
        return [case for case in cases if not self.workloads or any(word in case.title for word in self.workloads)]

    def compare(self, case: Case) -> Comparison:
        if case not in self.comparisons:
            print(f"Timing {case.title}", file=sys.stderr)
            self.comparisons[case] = compare(*case, "cpu", self.threads, self.peers, budget=self.budget)
            self.failures += [row.failure for row in self.comparisons[case].peers if row.failure]
        return self.comparisons[case]

    def expected(self, case: Case) -> dict[str, Any]:
        """What napc gives with its defaults, which the other ways of running it have to give too."""
        return dict(own_contender(case, self.threads).call())

    @cached_property
    def peak_flops(self) -> float:
        return peak_flops(self.threads)


def products_flops(case: Case, threads: int) -> int:
    """Two for each multiply-add that the kernels do."""
    network, device = load_network(case.spec), open_device("cpu", threads)
    run = plan_call(network, load_layout(network, None), case.workload, "cpu", device.facts(), device.memory())
    return sum(2 * cost.products for cost in costs(run).values())


def problem_of(case: Case) -> Problem:
    network = load_network(case.spec)
    return make_problem(network, case.workload, initial_parameters(network))


def own_contender(case: Case, threads: int, layout: Mapping[str, Any] | None = None) -> Contender:
    problem = problem_of(case)
    net = napc.compile(problem.network, "cpu", problem.parameters, layout=layout, threads=threads)
    return napc_contender(net, problem)


def own_seconds(
    case: Case, threads: int, budget: float, expected: Mapping[str, Any], layout: Mapping[str, Any] | None = None
) -> float:
    contender = own_contender(case, threads, layout)
    check("this variant", contender.call(), expected)
    return median_seconds(contender.call, budget)


def in_fresh_process(function: Callable[..., T], *arguments: object, **environment: str) -> T:
    with ProcessPoolExecutor(1, get_context("spawn"), _export, (environment,)) as process:
        return process.submit(function, *arguments).result()


def _export(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)

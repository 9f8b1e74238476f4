"""The parts that measure memory, and how it and time grow. They need Linux and glibc."""

from __future__ import annotations

import ctypes
import gc
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.cpu.report import ABSENT, ms, times
from benchmarks.cpu.suite import Suite, in_fresh_process, own_contender, own_seconds, problem_of
from benchmarks.pages import table
from benchmarks.workloads import TEN, Case
from napc.bench import PEERS, Workload
from napc.bench.table import figure
from napc.bench.timing import Contender, median_seconds

LONG = Case("reconstruction", Workload(32, steps=200, gradient=True))
LIMITS = [None, "64MB", "16MB"]
# Each series grows along one axis, from the usual size.
SERIES = [
    [Case("contrast_norm", Workload(size=size)) for size in [(240, 320), (768, 1024), (1080, 1920), (4000, 6000)]],
    [Case("data_matrix", Workload(size=size)) for size in [(216, 216), (688, 688)]],
    [Case("reconstruction", Workload(batch)) for batch in (256, 2560)],
    [Case("reconstruction", Workload(batch, gradient=True)) for batch in (256, 1024, 2560)],
    [Case("reconstruction", Workload(256, steps=steps)) for steps in (12, 120)],
    [Case("reconstruction", Workload(256, steps=steps, gradient=True)) for steps in (12, 120)],
]
_PEAK = "Peak memory is the most that a process's resident memory rises in a network's first call, inputs aside."


def memory(suite: Suite) -> Iterator[str]:
    rows = []
    for case in suite.select(case for case in TEN if case.workload.gradient):
        own = in_fresh_process(_own_peak, case, suite.threads)
        rows.append([case.title, _megabytes(own), ABSENT, ABSENT])
        if "eager" in suite.peers:
            theirs = in_fresh_process(_torch_peak, case, suite.threads)
            rows[-1][2:] = _megabytes(theirs), f"{own / theirs:.1%}"
    if rows:
        yield table(["Peak memory", "napc, MB", "PyTorch eager, MB", "Share"], rows)
        yield _PEAK


def limit(suite: Suite) -> Iterator[str]:
    for case in suite.select([LONG]):
        expected, rows = suite.expected(case), []
        for size in LIMITS:
            layout = {"memory": size} if size else None
            peak = in_fresh_process(_own_peak, case, suite.threads, layout)
            seconds = own_seconds(case, suite.threads, suite.budget, expected, layout)
            rows.append([f"`memory: {size}`" if size else "no limit", _megabytes(peak), ms(seconds)])
        yield table([case.title, "Peak memory, MB", "ms"], rows)


def scaling(suite: Suite) -> Iterator[str]:
    rows = []
    for series in filter(None, map(suite.select, SERIES)):
        seconds = [median_seconds(own_contender(case, suite.threads).call, suite.budget) for case in series]
        for case, own in zip(series, seconds, strict=True):
            peak = in_fresh_process(_own_peak, case, suite.threads)
            growth = [times(_work(case) / _work(series[0])), times(own / seconds[0])]
            rows.append([case.title, _megabytes(peak), *growth])
    if rows:
        yield table(["Workload", "Peak memory, MB", "Work", "Time"], rows)
        yield f"Work is pixels times batch times steps; it and the time are relative to a series' first row. {_PEAK}"


def _work(case: Case) -> int:
    problem = problem_of(case)
    return problem.size[0] * problem.size[1] * problem.batch * problem.steps


def _megabytes(size: int) -> str:
    return figure(size / 1e6)


def _own_peak(case: Case, threads: int, layout: Mapping[str, Any] | None = None) -> int:
    return _peak(lambda: own_contender(case, threads, layout))


def _torch_peak(case: Case, threads: int) -> int:
    PEERS["eager"].configure(threads)
    return _peak(lambda: PEERS["eager"].contender(problem_of(case), "cpu"))


def _peak(make: Callable[[], Contender]) -> int:
    """A first contender loads the code, and is thrown away with any buffers that it keeps."""

    def status(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

    make().call()
    contender = make()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before = status("VmRSS")
    contender.call()
    return status("VmHWM") - before

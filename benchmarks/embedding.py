"""Times the ways of embedding a network against `net.run` on the CPU, and writes the table in docs/embedding.md.

python -m benchmarks.embedding [--seconds S] [--dry-run] [SPEC...]
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import napc
import napc_runtime
from benchmarks import pages
from benchmarks.exported import Exported, Sizes, build, spans
from benchmarks.workloads import TEN, Case
from napc.bench.timing import check, median_seconds
from napc.bench.workload import Workload, make_problem
from napc.bundle.folder import write_bundle
from napc.bundle.prebuild import builds_of, destinations_of, usual_destinations, with_prebuilt
from napc.cli.compile import compile_cubin
from napc.export.c import export_c
from napc.spec import Network, load_network
from napc_runtime import limits, toolchain
from napc_runtime.bundle import POOL

# The table gives the others' times as multiples of the first's.
RUNS = ("`net.run`", "Loaded bundle", "Prebuilt", "Built by Zig", "C `run`")
STREAMS = ("`net.run` of a sequence", "`stream.step`", "C `step`")
CONTENDERS = RUNS + STREAMS
CASES = [
    *(case for case in TEN if not case.workload.gradient),
    Case("video_gru", Workload(size=(96, 96))),
    Case("video_gru", Workload(size=(360, 640))),
]
_IMPORT = "import time, numpy; start = time.perf_counter(); import napc_runtime; print(time.perf_counter() - start)"


def import_seconds() -> float:
    return statistics.median(float(toolchain.run([sys.executable, "-c", _IMPORT])) for _ in range(11))


def prebuilt(network: Network, net: napc.Net) -> napc.Net:
    """As from `napc compile --prebuild`, but with only the plan that `net` has just run."""
    builds = builds_of(net.bundle, destinations_of(usual_destinations(network)), compile_cubin)
    needed = [build for build in builds if Path(build.path).stem in (POOL, net.plan)]
    return napc.Net(with_prebuilt(net.bundle, needed), "cpu", None, None)


def built_by_zig(network: Network, inputs: dict[str, Any]) -> napc.Net:
    net = napc.compile(network, "cpu")
    with mock.patch.dict(os.environ, CC=toolchain.ZIG):
        net.run(inputs)
    return net


def contenders(case: Case, scratch: Path) -> list[Callable[[], Any]]:
    """One for each of the CONTENDERS. All give the outputs after the spec's steps on a still input."""
    network = load_network(case.spec)
    net, problem = napc.compile(network, "cpu"), make_problem(network, case.workload, {})
    inputs, folder = problem.inputs, scratch / network.name
    write_bundle(net.bundle, folder / "bundle")
    loaded, stream = napc_runtime.load(folder / "bundle", "cpu"), net.stream()

    export_c(network, folder / "c", without=["gradient"])
    exported = Exported(build(folder / "c"))
    exported.set_threads(net.threads)
    outputs = {name: np.empty_like(array) for name, array in net.run(inputs).items()}
    arguments = Sizes(problem.batch, *problem.size, problem.steps), spans(*inputs.values()), spans(*outputs.values())

    runs = [partial(each.run, inputs) for each in (net, loaded, prebuilt(network, net), built_by_zig(network, inputs))]
    sequence = {name: np.stack([array] * problem.steps, 1) for name, array in inputs.items()}

    def run_sequence() -> Any:
        return {name: steps[:, -1] for name, steps in net.run(sequence, every_step=True).items()}

    def run_c() -> Any:
        exported.run(*arguments)
        return outputs

    def step_python() -> Any:
        stream.reset()
        for _ in range(problem.steps - 1):
            stream.step(inputs)
        return stream.step(inputs)

    def step_c() -> Any:
        exported.reset()
        for _ in range(problem.steps):
            exported.step(*arguments)
        return outputs

    return [*runs, run_c, run_sequence, step_python, step_c]


def rows(cases: list[Case], seconds: float) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            calls = contenders(case, Path(scratch))
            for name, call in zip(CONTENDERS, calls, strict=True):
                check(name, call(), calls[0]())
            row = [case.title]
            for group in (calls[: len(RUNS)], calls[len(RUNS) :]):
                first, *others = (median_seconds(call, seconds) for call in group)
                row += [f"{other / first:.2f}x" for other in others]
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", help="only the workloads of these specs")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--dry-run", action="store_true", help="print the table, and leave the page alone")
    given = parser.parse_args()
    cases = [case for case in CASES if case.spec in (given.specs or [case.spec])]
    table = pages.table(["Workload", *RUNS[1:], *STREAMS[1:]], rows(cases, given.seconds))
    imports = f"`import napc_runtime` takes {1e3 * import_seconds():.0f} ms beyond NumPy."
    text = f"Medians on {pages.machine(limits.usable_cores())}.\n\n{table}\n\n{imports}"
    print(text)
    if not given.dry_run:
        pages.publish(pages.DOCS / "embedding.md", "embedding", text)


if __name__ == "__main__":
    main()

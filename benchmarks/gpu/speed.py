"""The parts that time workloads. Each writes a line of JSON for every contender, workload and setting.

Compiling takes far longer than timing. So a process for each job compiles and checks it, many at once; then, with
the machine otherwise idle, they are timed one at a time. The strongest peers go first, and may take most of the time.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.util import find_spec
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import napc
from benchmarks.gpu.jobs import PEER_NAMES, STRONGEST, WORKLOADS, Job, Setting, peers_of, select
from benchmarks.gpu.report import OUT_OF_TIME
from benchmarks.workloads import TEN
from napc.bench.timing import BenchmarkError, cause, check, measure
from napc.tuning.machine import describe_machine, processor
from napc_runtime.devices import open_device

Finding = dict[str, Any]  # a job's times by setting, or its failure

_BUDGET = 0.15  # seconds of timed calls, for each figure
_TIMING_SECONDS = 1.5  # what timing one job usually takes
_LONGEST_TIMING = 60  # seconds, after which it is taken to hang
_LONGEST_WAIT = 0.6  # of the part's time, for one group to get ready; a compiler that hangs must not take it all
_COMPILERS = 4  # cores for each of Inductor's compiler processes, of which every job would start one a core
_PACKAGES = ("cupy", "torch", "jax", "numpy")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=[*WORKLOADS, "machine"], help="machine checks the selection and describes it")
    parser.add_argument("results", type=Path)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--workload", action="append", default=[])
    parser.add_argument("--peer", action="append", default=[])
    options = parser.parse_args()
    if options.part == "machine":
        try:
            _check_selection(options.workload, options.peer)
            options.results.write_text(_describe(options.backend), encoding="utf-8")
        except napc.NapcError as error:
            sys.exit(str(error))
        return

    deadline, part = time.monotonic() + options.seconds, options.part
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(len(os.sched_getaffinity(0)) // _COMPILERS, 1))
    workloads, peers = select(part, options.workload), peers_of(part)
    precision = "bfloat16" if part == "bfloat16" else "float32"
    own = [Job(workload, None, options.backend, part == "threads", precision) for workload in workloads]
    chosen = [peer for name, peer in peers.items() if name in (options.peer or peers) and find_spec(peer.library)]
    others = [Job(workload, peer, options.backend, False, precision) for peer in chosen for workload in workloads]
    groups = [jobs[n : n + options.jobs] for jobs in (own, others) for n in range(0, len(jobs), options.jobs)]
    strongest = [peers[name].title for name in STRONGEST if name in peers]
    with tempfile.TemporaryDirectory(dir=".") as folder, options.results.open("w", buffering=1) as results:
        for group in groups:
            for job, finding in _run_together(group, Path(folder), _LONGEST_WAIT * options.seconds, deadline):
                row = {"part": part, "workload": job.workload.title, "contender": job.title, "strongest": strongest}
                print(json.dumps(row | finding), file=results)


def _check_selection(texts: Sequence[str], peers: Sequence[str]) -> None:
    for text in texts:
        if not any(select(part, [text]) for part in WORKLOADS):
            titles = "; ".join(workload.title for part in ("speed", "eight") for workload in select(part, None))
            raise BenchmarkError(f'no workload has "{text}" in its title: {titles}')
    for name in peers:
        if name not in PEER_NAMES:
            raise BenchmarkError(f'there is no peer "{name}"; choose from {", ".join(PEER_NAMES)}')


def _describe(backend: str) -> str:
    napc.compile(TEN[0].spec, backend)  # fails here, once, if a package is missing
    device = open_device(backend, None)
    facts = [describe_machine(device)]
    if backend == "cuda":
        cuda = device.xp.cuda
        driver, (major, minor) = cuda.runtime.driverGetVersion(), cuda.nvrtc.getVersion()
        facts += [f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}", f"NVRTC {major}.{minor}", processor()]
    homes = metadata.packages_distributions()
    facts.append(f"{len(os.sched_getaffinity(0))} cores")
    facts += [f"{name} {metadata.version(name)}" for package in _PACKAGES for name in homes.get(package, [])[:1]]
    return f"On {', '.join(facts)}, Python {platform.python_version()}"


def _run_together(jobs: list[Job], folder: Path, patience: float, deadline: float) -> Iterator[tuple[Job, Finding]]:
    began = time.monotonic()
    ready_by = min(began + patience, deadline - _TIMING_SECONDS * len(jobs))
    if ready_by <= began:
        yield from ((job, _failure(OUT_OF_TIME)) for job in jobs)
        return
    workers = [_Worker(job, folder / f"{job.workload.title}.npz") for job in jobs]
    early = [worker.receive(ready_by) for worker in workers]
    names = ", ".join(dict.fromkeys(job.title for job in jobs))
    print(f"{len(jobs)} jobs of {names} took {time.monotonic() - began:.0f} s to get ready")
    for worker, finding in zip(workers, early, strict=True):
        yield worker.job, finding or worker.time(min(deadline, time.monotonic() + _LONGEST_TIMING))
    # Only now, as freeing one's memory would disturb the timing of the next.
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join()


class _Worker:
    """A process that says None once it is ready, and a finding once it has been timed or has failed."""

    def __init__(self, job: Job, expected: Path) -> None:
        context = get_context("spawn")  # CUDA does not survive a fork
        self.job, (self._pipe, theirs) = job, context.Pipe()
        self.process = context.Process(target=_work, args=(job, expected, theirs))
        self.process.start()
        theirs.close()

    def receive(self, deadline: float) -> Finding | None:
        try:
            in_time = self._pipe.poll(max(deadline - time.monotonic(), 0))
            finding = self._pipe.recv() if in_time else _failure(OUT_OF_TIME)
        except (EOFError, ConnectionError):
            finding = _failure("its process died")
        if finding and finding["failure"]:
            self.process.kill()
            self.process.join()
        return finding

    def time(self, deadline: float) -> Finding:
        with contextlib.suppress(ConnectionError):  # `receive` tells of it
            self._pipe.send("go")
        finding = self.receive(deadline)
        assert finding is not None
        return finding


def _failure(why: str, differs: bool = False) -> Finding:
    return {"times": {}, "failure": why, "differs": differs}


def _work(job: Job, expected: Path, pipe: Connection) -> None:
    try:
        settings, times = _prepare(job, expected), {}
        pipe.send(None)
        pipe.recv()
        for setting in settings:
            setting.enter()
            row = measure(job.title, setting.contender, "cpu" if job.on_cpu else job.backend, _BUDGET)
            times[setting.name] = {"host": row.seconds, "resident": row.resident_seconds}
        pipe.send({"times": times, "failure": None, "differs": False})
        pipe.recv()  # waits to be ended
    except BenchmarkError as error:
        print(job.workload.title, error, sep=": ")
        pipe.send(_failure(str(error), differs=True))
    except Exception as error:  # whatever one contender raises must not cost the others
        traceback.print_exc()
        pipe.send(_failure(cause(error)))


def _prepare(job: Job, file: Path) -> list[Setting]:
    """Compiled and checked, against the results that napc's job leaves in `file`."""
    if job.peer and not file.exists():
        raise LookupError("napc gave no results to compare with")
    settings = list(job.settings())
    expected = dict(np.load(file)) if job.peer else settings[0].contender.results()
    for setting in settings:
        setting.enter()
        for _ in range(2):  # the third call is the first that only replays a graph
            check(job.title, setting.contender.results(), expected, setting.tolerance)
        setting.contender.resident()
    if job.peer is None:
        np.savez(file, **expected)
    return settings


if __name__ == "__main__":
    main()

"""The part of benchmarks/gpu.py that times the ten workloads. It writes a line of JSON for each contender on each.

Compiling takes far longer than timing. So for one contender after another, a process for each workload compiles and
checks it, all at once; then, with the GPU otherwise idle, they are timed one at a time.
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
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from math import ceil
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import napc
from benchmarks.workloads import TEN, Case
from napc.bench.harness import napc_contender
from napc.bench.peers import PEERS, Peer, choose
from napc.bench.timing import BenchmarkError, Contender, Row, check, measure
from napc.bench.workload import pose
from napc.spec import initial_parameters, load_network
from napc.tuning.machine import describe_machine
from napc_runtime.devices import open_device

_BUDGET = 0.2  # seconds of timed calls, for each figure
_TIMING_SECONDS = 1.5  # what timing one contender on one workload usually takes
_LONGEST_TIMING = 60  # seconds, after which it is taken to hang
_THREADS = 2  # of a peer; it only launches kernels
_PACKAGES = ("cupy", "torch", "jax", "numpy")


@dataclass(frozen=True)
class Job:
    case: Case
    peer: Peer | None  # None is napc, whose results the peers have to give
    backend: str
    expected: Path

    @property
    def title(self) -> str:
        return self.peer.title if self.peer else "napc"


@dataclass(frozen=True)
class Finding:
    row: Row
    differs: bool = False


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("results", type=Path)
    parser.add_argument("--backend", required=True)
    parser.add_argument("--probe", action="store_true", help="only check the selection, and describe the machine")
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--workload", action="append")
    parser.add_argument("--peer", action="append")
    options = parser.parse_args()
    try:
        cases, peers = _select(options.workload), choose(options.peer, options.backend)
        if options.probe:
            options.results.write_text(json.dumps({"description": _describe(options.backend)}))
            return
    except (BenchmarkError, napc.NapcError) as error:
        sys.exit(str(error))

    with tempfile.TemporaryDirectory(dir=".") as folder, options.results.open("w", buffering=1) as results:
        rounds = [
            [Job(case, peer, options.backend, Path(folder, f"{n}.npz")) for n, case in enumerate(cases)]
            for peer in (None, *sorted(peers, key=_effort))
        ]
        for job, finding in _run(rounds, options.jobs, time.monotonic() + options.seconds):
            line = {"workload": job.case.title, "contender": job.title, "is_eager": job.peer == PEERS["eager"]}
            line |= {**asdict(finding.row), "differs": finding.differs}
            print(json.dumps(line), file=results)


def _select(texts: Sequence[str] | None) -> list[Case]:
    for text in texts or ():
        if not any(text in case.title for case in TEN):
            raise BenchmarkError(f'no workload has "{text}" in its title: {"; ".join(case.title for case in TEN)}')
    return [case for case in TEN if not texts or any(text in case.title for text in texts)]


def _describe(backend: str) -> str:
    napc.compile(TEN[0].spec, backend)  # fails here, once, if a package is missing
    device = open_device(backend, None)
    facts = [describe_machine(device)]
    if backend == "cuda":
        cuda = device.xp.cuda
        driver, (major, minor) = cuda.runtime.driverGetVersion(), cuda.nvrtc.getVersion()
        facts += [f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}", f"NVRTC {major}.{minor}"]
    homes = metadata.packages_distributions()
    facts += [f"{name} {metadata.version(name)}" for package in _PACKAGES for name in homes.get(package, [])[:1]]
    return f"On {', '.join(facts)}, Python {platform.python_version()}"


def _effort(peer: Peer | None) -> int:
    """Roughly how long it takes to get ready. Of the two that use torch.compile, the likely faster goes first."""
    if peer is not None and peer.options.get("compiled"):
        return 3 if peer.options.get("replayed") else 5
    return 2 if peer is not None and peer.library == "jax" else 1


def _run(rounds: list[list[Job]], width: int, deadline: float) -> Iterator[tuple[Job, Finding]]:
    """A round that ends early leaves its time to the later ones, which are the slow compilers."""
    groups = [jobs[start : start + width] for jobs in rounds for start in range(0, len(jobs), width)]
    for position, group in enumerate(groups):
        left = max(deadline - time.monotonic(), 0)
        share = _effort(group[0].peer) / sum(_effort(later[0].peer) for later in groups[position:])
        # Nothing can be compared without napc's own results, and an early peer is worth more than a late one.
        seconds = left * min(share * (2 if group[0].peer else 4), 1)
        yield from _run_together(group, time.monotonic() + seconds - _TIMING_SECONDS * len(group), deadline)


def _run_together(jobs: list[Job], ready_by: float, deadline: float) -> Iterator[tuple[Job, Finding]]:
    # Or each torch.compile would start a compiler for every core.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(ceil(len(os.sched_getaffinity(0)) / len(jobs)))
    workers = [_Worker(job) for job in jobs]
    early = [worker.receive(ready_by) for worker in workers]
    for worker, finding in zip(workers, early, strict=True):
        yield worker.job, finding or worker.time(min(deadline, time.monotonic() + _LONGEST_TIMING))


class _Worker:
    """A process that says None once it is ready, and a `Finding` once it has been timed or has failed."""

    def __init__(self, job: Job) -> None:
        context = get_context("spawn")  # CUDA does not survive a fork
        self.job, (self._pipe, theirs) = job, context.Pipe()
        self._process = context.Process(target=_work, args=(job, theirs))
        self._process.start()
        theirs.close()

    def receive(self, deadline: float) -> Finding | None:
        try:
            in_time = self._pipe.poll(max(deadline - time.monotonic(), 0))
            finding = self._pipe.recv() if in_time else _failure(self.job, "out of time; give it more --minutes")
        except (EOFError, ConnectionError):
            finding = _failure(self.job, "its process died")
        if finding:
            self._process.kill()
            self._process.join()
        return finding

    def time(self, deadline: float) -> Finding:
        with contextlib.suppress(ConnectionError):  # `receive` tells of it
            self._pipe.send("go")
        finding = self.receive(deadline)
        assert finding is not None
        return finding


def _failure(job: Job, cause: str, differs: bool = False) -> Finding:
    return Finding(Row(job.title, failure=cause), differs)


def _work(job: Job, pipe: Connection) -> None:
    try:
        ready = _prepare(job)
        pipe.send(None)
        pipe.recv()
        pipe.send(Finding(measure(job.title, ready, job.backend, _BUDGET)))
    except BenchmarkError as error:
        print(job.case.title, error, sep=": ")
        pipe.send(_failure(job, str(error), differs=True))
    except Exception as error:  # whatever one contender raises must not cost the others
        traceback.print_exc()
        pipe.send(_failure(job, f"{type(error).__name__}: {error}".splitlines()[0][:200]))


def _prepare(job: Job) -> Contender:
    """Compiled and checked. The third call is the first that only replays a graph."""
    network, workload = load_network(job.case.spec), job.case.workload
    if job.backend != "cuda":
        workload = replace(workload, batch=min(workload.batch, 2), size=None if network.tied else (24, 32), steps=4)
    problem = pose(network, workload, initial_parameters(network, 0))
    if job.peer is None:
        ready = napc_contender(napc.compile(network, job.backend, problem.parameters), problem)
        expected = dict(ready.call())
    elif job.expected.exists():
        expected = dict(np.load(job.expected))
        job.peer.configure(_THREADS)
        ready = job.peer.contender(problem, job.backend)
    else:
        raise LookupError("napc gave no results to compare with")
    for _ in range(2):
        check(job.title, ready.call(), expected)
    ready.resident()
    if job.peer is None:
        np.savez(job.expected, **expected)
    return ready


if __name__ == "__main__":
    main()

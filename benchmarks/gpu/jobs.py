"""One contender on one workload: how it is built, and the settings under which it is timed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import napc
from benchmarks.gpu.report import DEFAULTS, STRICT
from benchmarks.workloads import TEN, Case
from napc.bench.harness import napc_contender
from napc.bench.peers import PEERS, Peer
from napc.bench.timing import ROUNDED_TOLERANCE, TOLERANCE, Contender
from napc.bench.workload import make_problem
from napc.spec import initial_parameters, load_network

if TYPE_CHECKING:
    from benchmarks.networks.contenders import Engine
    from benchmarks.networks.task import Task

# Without any of these, a workload gets no figure for the best peer. They are timed first.
STRONGEST = ("compile-graph", "jax", "jax-channels-last", "graph")
PEER_NAMES = (*STRONGEST, "eager", "channels-last", "compile")
THREADS = (1, 2, 4, 8, 16)
_LAUNCHING_THREADS = 2  # of a contender that only launches kernels


def _eight() -> Sequence[Task]:
    """Imported late, so that JAX's processes do without PyTorch."""
    return import_module("benchmarks.networks.today").EIGHT if find_spec("torch") else []


WORKLOADS: dict[str, Callable[[], Sequence[Case | Task]]] = {
    "speed": lambda: TEN,
    "threads": lambda: TEN,
    "eight": _eight,
    "bfloat16": _eight,
}


def select(part: str, texts: Sequence[str] | None) -> list[Case | Task]:
    return [found for found in WORKLOADS[part]() if not texts or any(text in found.title for text in texts)]


def peers_of(part: str) -> dict[str, Peer | Engine]:
    if part == "threads":
        return {}
    offered = PEERS if part == "speed" else import_module("benchmarks.networks.contenders").GPU_PEERS
    return {name: offered[name] for name in PEER_NAMES if name in offered}


class Setting(NamedTuple):
    name: str
    contender: Contender
    enter: Callable[[], None] = lambda: None  # to be called before the contender is
    tolerance: float = TOLERANCE


@dataclass(frozen=True)
class Job:
    workload: Case | Task
    peer: Peer | Engine | None  # None is napc, whose results the peers have to give
    backend: str  # cuda-sim cuts the workload down
    on_cpu: bool = False  # napc's C, on each number of threads
    precision: str = "float32"  # in bfloat16, the peers run under autocast

    @property
    def title(self) -> str:
        return self.peer.title if self.peer else "napc"

    def settings(self) -> Iterator[Setting]:
        if self.on_cpu:
            cores = len(os.sched_getaffinity(0)) if self.backend == "cuda" else max(THREADS)
            yield from (Setting(str(count), self.contender(count)) for count in THREADS if count <= cores)
        elif self.peer is None:
            yield Setting(STRICT, self.contender())
        else:
            self.peer.configure(_LAUNCHING_THREADS)
            contender = self.contender()
            if self.precision == "float32":
                yield Setting(STRICT, contender, partial(self.peer.allow_tf32, False))
            yield Setting(DEFAULTS, contender, partial(self.peer.allow_tf32, True), ROUNDED_TOLERANCE)

    def contender(self, threads: int = _LAUNCHING_THREADS) -> Contender:
        if not isinstance(self.workload, Case):
            engine = self.peer or import_module("benchmarks.networks.contenders").NAPC
            task = self.workload if self.backend == "cuda" else self.workload.cut_down()
            return replace(engine, precision=self.precision).contender(task, self.backend, threads)
        network, workload = load_network(self.workload.spec), self.workload.workload
        if self.backend != "cuda":
            size = None if network.tied else (24, 32)
            workload = replace(workload, batch=min(workload.batch, 2), size=size, steps=4)
        problem = make_problem(network, workload, initial_parameters(network, 0))
        if self.peer:
            return self.peer.contender(problem, self.backend)
        backend = "cpu" if self.on_cpu else self.backend
        return napc_contender(napc.compile(network, backend, problem.parameters, threads=threads), problem)

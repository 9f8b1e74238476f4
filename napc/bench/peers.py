"""The peers by name, and the processes that they run in.

Each library gets a process of its own. That gives JAX its thread count, keeps the libraries' OpenMP and CUDA
runtimes apart, and leaves the caller's floating-point mode alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

from napc.bench.timing import TOLERANCES, BenchmarkError, Contender, Row, cause, check, measure
from napc.bench.workload import Problem


@dataclass(frozen=True)
class Peer:
    title: str
    library: str
    options: Mapping[str, bool] = field(default_factory=dict)
    cpu_runs_only: bool = False

    def contender(self, problem: Problem, backend: str) -> Contender:
        """On `cuda-sim` a peer takes the steps that it would on a GPU, on the CPU."""
        made: Contender = _module(self.library).contender(problem, backend == "cuda", **self.options)
        return made

    def configure(self, threads: int) -> None:
        _configure(self.library, threads)

    def allow_tf32(self, allowed: bool) -> None:
        """Switches a process between float32 throughout, as `configure` leaves it, and the library's default."""
        _module(self.library).allow_tf32(allowed)


PEERS = {
    "eager": Peer("PyTorch eager", "torch"),
    "channels-last": Peer("PyTorch channels-last", "torch", {"channels_last": True}),
    "compile": Peer("torch.compile", "torch", {"compiled": True}),
    "graph": Peer("PyTorch CUDA graph", "torch", {"replayed": True}),
    "compile-graph": Peer("torch.compile CUDA graph", "torch", {"compiled": True, "replayed": True}),
    "jax": Peer("JAX", "jax"),
    "jax-channels-last": Peer("JAX channels-last", "jax", {"channels_last": True}),
    "onnx": Peer("ONNX Runtime", "onnxruntime", cpu_runs_only=True),
}


def choose(names: Sequence[str] | None, backend: str, gradient: bool = False) -> list[Peer]:
    """The named peers, or all those that are installed and suit the backend and the kind of call."""
    unsuited = [name for name, peer in PEERS.items() if backend == "cpu" and "replayed" in peer.options]
    unsuited += [name for name, peer in PEERS.items() if peer.cpu_runs_only and (gradient or backend != "cpu")]
    suited = [name for name in PEERS if name not in unsuited]
    if names is None:
        return [PEERS[name] for name in suited if find_spec(PEERS[name].library)]
    for name in names:
        if name not in suited:
            call = f"a gradient on the backend {backend}" if gradient else f"the backend {backend}"
            raise BenchmarkError(f'{call} has no peer "{name}"; choose from {", ".join(suited)}')
        if not find_spec(library := PEERS[name].library):
            raise BenchmarkError(f'the peer "{name}" is not installed; run: pip install {library}')
    return [PEERS[name] for name in names]


def time_peer(
    peer: Peer, problem: Problem, expected: Mapping[str, Any], backend: str, threads: int, budget: float
) -> Row:
    """A peer that cannot run gets a row that says why. One that gives other results is an error."""
    try:
        process = _process(peer.library, threads)
        return process.submit(_check_and_time, peer, problem, expected, backend, budget).result()
    except BenchmarkError:
        raise
    except BrokenProcessPool:
        _process.cache_clear()
        return Row(peer.title, failure="its process died; it may have run out of memory")
    except Exception as error:  # whatever another library raises must not cost the other rows
        return Row(peer.title, failure=cause(error))


def _module(library: str) -> Any:
    return import_module(f"napc.bench.{library}_peer")


def _configure(library: str, threads: int) -> None:
    _module(library).configure(threads)


@cache
def _process(library: str, threads: int) -> ProcessPoolExecutor:
    """Kept between workloads, because importing and starting these libraries takes seconds."""
    return ProcessPoolExecutor(1, get_context("spawn"), _configure, (library, threads))


def _check_and_time(peer: Peer, problem: Problem, expected: Mapping[str, Any], backend: str, budget: float) -> Row:
    contender = peer.contender(problem, backend)
    check(peer.title, contender.call(), expected, TOLERANCES[problem.network.precision])
    return measure(peer.title, contender, backend, budget)

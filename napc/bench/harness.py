"""Times napc and its peers on one workload, side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from os import PathLike
from typing import Any

import napc
from napc.bench.peers import choose, time_peer
from napc.bench.timing import BenchmarkError, Contender, Row, measure
from napc.bench.workload import LOSS, SEED, Problem, Workload, make_problem, nominal_flops
from napc.driver import network_of
from napc.spec import Network
from napc_runtime import Net


@dataclass(frozen=True)
class Comparison:
    title: str
    backend: str
    threads: int
    flops: int  # nominal
    napc: Row
    peers: tuple[Row, ...]

    @property
    def rows(self) -> tuple[Row, ...]:
        return (self.napc, *self.peers)

    def fastest_peer(self) -> Row | None:
        return min((row for row in self.peers if not row.failure), key=lambda row: row.seconds, default=None)


def compare(
    spec: str | PathLike[str] | Mapping[str, Any] | Network,
    workload: Workload,
    backend: str = "auto",
    threads: int | None = None,
    peers: Sequence[str] | None = None,
    layout: Any = None,
    constants: Mapping[str, float] | None = None,
    budget: float = 0.5,
) -> Comparison:
    """Times each contender for about `budget` seconds, on the same threads, once it has agreed with napc.

    `peers` are keys of `PEERS`, by default all that are installed. They run in spawned processes, so a script
    that calls this needs the usual `if __name__ == "__main__"` guard.
    """
    if backend == "reference":
        raise BenchmarkError("the reference states what a spec means and is not timed; use cpu or cuda")
    network = network_of(spec, constants, None)
    if workload.gradient and not network.parameters:
        raise BenchmarkError(f"{network.name} learns nothing, so it has no gradient; time a run instead")
    net = napc.compile(network, backend=backend, layout=layout, threads=threads)
    chosen = choose(peers, net.backend, workload.gradient)
    problem = make_problem(network, workload, dict(net.parameters))
    contender = napc_contender(net, problem)
    expected = dict(contender.call())
    own = measure("napc", contender, net.backend, budget)
    rows = tuple(time_peer(peer, problem, expected, net.backend, net.threads, budget) for peer in chosen)
    flops = nominal_flops(network, workload)
    return Comparison(workload.describe(network.name), net.backend, net.threads, flops, own, rows)


def napc_contender(net: Net, problem: Problem) -> Contender:
    """Through the public interface, as a user would call it."""

    def compute(inputs: Mapping[str, Any], targets: Mapping[str, Any]) -> Mapping[str, Any]:
        if not targets:
            return net.run(inputs, problem.steps, seed=SEED)
        loss, gradients = net.loss_and_grad(inputs, targets, problem.steps, seed=SEED)
        return {LOSS: loss, **gradients}

    xp = import_module("cupy" if net.backend == "cuda" else "numpy")
    given = (problem.inputs, problem.targets or {})
    on_device = [{name: xp.asarray(x) for name, x in arrays.items()} for arrays in given]
    return Contender(call=lambda: compute(*given), resident=lambda: compute(*on_device))

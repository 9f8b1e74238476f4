"""Times the PyTorch module and ONNX Runtime against the runtime's own calls, on the CPU, and writes the tables
in docs/pytorch.md and docs/onnx.md.

python -m benchmarks.frameworks [--seconds S] [--dry-run] [SPEC...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

import napc
import napc.torch
from benchmarks import pages
from benchmarks.workloads import TEN, Case
from napc.bench import compare
from napc.bench.table import figure
from napc.bench.timing import check, median_seconds
from napc.bench.workload import pose
from napc.spec import load_network
from napc_runtime.limits import usable_cores

Call = Callable[[], dict[str, Any]]


def as_runs(cases: list[Case]) -> list[Case]:
    return list(dict.fromkeys(Case(case.spec, replace(case.workload, gradient=False)) for case in cases))


def module_pairs(case: Case) -> list[tuple[Call, Call]]:
    """The runtime's call and the module's: forward, then forward and backward."""
    network = load_network(case.spec)
    net = napc.compile(network, "cpu")
    problem = pose(network, replace(case.workload, gradient=True), dict(net.parameters))
    module, inputs, weighting = napc.torch.Module(net), problem.inputs, problem.targets or {}
    tensors = {name: torch.from_numpy(x).requires_grad_() for name, x in inputs.items()}
    output_gradients = [torch.from_numpy(weighting[name]) for name in net.outputs]
    leaves = module.state_dict(keep_vars=True) | tensors

    def own_gradients() -> dict[str, Any]:
        of_parameters, of_inputs = net.vjp(inputs)[1](weighting)
        return of_parameters | of_inputs

    def forward() -> dict[str, Any]:
        return {name: x.detach().numpy() for name, x in module(tensors).items()}

    def gradients() -> dict[str, Any]:
        for leaf in leaves.values():
            leaf.grad = None
        torch.autograd.backward(list(module(tensors).values()), output_gradients)
        return {name: leaf.grad.numpy() for name, leaf in leaves.items()}

    return [(lambda: net.run(inputs), forward), (own_gradients, gradients)]


def module_rows(cases: list[Case], seconds: float) -> Iterator[list[str]]:
    yield ["Workload", "`net.run`, ms", "Module", "`net.vjp` and pullback, ms", "Module, with `backward`"]
    for case in as_runs([case for case in cases if case.workload.batch > 1]):
        cells = []
        for own, wrapped in module_pairs(case):
            check("the module", wrapped(), own())
            base, time = median_seconds(own, seconds), median_seconds(wrapped, seconds)
            cells += [figure(1e3 * base), f"{time / base - 1:+.0%}"]
        yield [f"{case.spec}, batch {case.workload.batch}", *cells]


def onnx_rows(cases: list[Case], seconds: float) -> Iterator[list[str]]:
    yield ["Workload", "`net.run`, ms", "ONNX Runtime, ms", "Times napc's"]
    for case in as_runs(cases):
        own, peer = compare(case.spec, case.workload, "cpu", peers=["onnx"], budget=seconds).rows
        if peer.failure:
            raise SystemExit(f"{case.title}: {peer.failure}")
        yield [case.title, *map(figure, (1e3 * own.seconds, 1e3 * peer.seconds, peer.seconds / own.seconds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", help="only the workloads of these specs")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--dry-run", action="store_true", help="print the tables, and leave the pages alone")
    given = parser.parse_args()
    cases = [case for case in TEN if case.spec in (given.specs or [case.spec])]
    for name, package, table in [("pytorch.md", "torch", module_rows), ("onnx.md", "onnxruntime", onnx_rows)]:
        heads, *rows = table(cases, given.seconds)
        where = f"{pages.machine(usable_cores())}, with {package} {version(package)}"
        text = f"Medians on {where}.\n\n{pages.table(heads, rows)}"
        print(text, end="\n\n")
        if not given.dry_run:
            pages.publish(pages.DOCS / name, "frameworks", text)


if __name__ == "__main__":
    main()

"""Times the PyTorch module, the JAX function and ONNX Runtime against the runtime's own calls, on the CPU, and writes
the tables in docs/pytorch.md, docs/jax.md and docs/onnx.md.

python -m benchmarks.frameworks [--seconds S] [--dry-run] [--only PACKAGE] [SPEC...]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import torch

import napc
import napc.jax
import napc.torch
from benchmarks import pages
from benchmarks.workloads import TEN, Case
from napc.bench import compare
from napc.bench.table import figure
from napc.bench.timing import check, median_seconds
from napc.bench.workload import make_problem
from napc.spec import load_network
from napc_runtime.arguments import Arrays
from napc_runtime.limits import usable_cores

Call = Callable[[], dict[str, Any]]
Wrapper = Callable[[napc.Net, Arrays, Arrays], tuple[Call, Call]]


def as_runs(cases: list[Case]) -> list[Case]:
    return list(dict.fromkeys(Case(case.spec, replace(case.workload, gradient=False)) for case in cases))


def module_calls(net: napc.Net, inputs: Arrays, weighting: Arrays) -> tuple[Call, Call]:
    """Forward; and forward and backward, where `weighting` has the outputs' gradients."""
    module = napc.torch.Module(net)
    tensors = {name: torch.from_numpy(x).requires_grad_() for name, x in inputs.items()}
    output_gradients = [torch.from_numpy(weighting[name]) for name in net.outputs]
    leaves = module.state_dict(keep_vars=True) | tensors

    def forward() -> dict[str, Any]:
        return {name: x.detach().numpy() for name, x in module(tensors).items()}

    def gradients() -> dict[str, Any]:
        for leaf in leaves.values():
            leaf.grad = None
        torch.autograd.backward(list(module(tensors).values()), output_gradients)
        return {name: leaf.grad.numpy() for name, leaf in leaves.items()}

    return forward, gradients


def function_calls(net: napc.Net, inputs: Arrays, weighting: Arrays) -> tuple[Call, Call]:
    """The same under `jit`. The outputs are returned with the gradients, as XLA would else drop the forward pass."""
    function = napc.jax.Function(net)
    parameters, inputs, weighting = jax.device_put((dict(net.parameters), dict(inputs), dict(weighting)))

    def both_ways(parameters: Arrays, inputs: Arrays, weighting: Arrays) -> Any:
        outputs, pullback = jax.vjp(function, parameters, inputs)
        of_parameters, of_inputs = pullback(weighting)
        return outputs, of_parameters | of_inputs

    forward, both = jax.jit(function), jax.jit(both_ways)
    return (
        lambda: jax.block_until_ready(forward(parameters, inputs)),
        lambda: jax.block_until_ready(both(parameters, inputs, weighting))[1],
    )


def overhead_cells(case: Case, calls: Wrapper, seconds: float) -> Iterator[str]:
    network = load_network(case.spec)
    net = napc.compile(network, "cpu")
    problem = make_problem(network, replace(case.workload, gradient=True), dict(net.parameters))
    inputs, weighting = problem.inputs, problem.targets or {}

    def own_gradients() -> dict[str, Any]:
        of_parameters, of_inputs = net.vjp(inputs)[1](weighting)
        return of_parameters | of_inputs

    for own, wrapped in zip((partial(net.run, inputs), own_gradients), calls(net, inputs, weighting), strict=True):
        check("the wrapped network", wrapped(), own())
        base, time = median_seconds(own, seconds), median_seconds(wrapped, seconds)
        yield f"{time / base - 1:+.0%}"


def overhead_rows(calls: Wrapper, cases: list[Case], seconds: float) -> Iterator[list[str]]:
    yield ["Workload", "Forward", "Forward and backward"]
    for case in as_runs([case for case in cases if case.workload.batch > 1]):
        yield [f"{case.spec}, batch {case.workload.batch}", *overhead_cells(case, calls, seconds)]


def onnx_rows(cases: list[Case], seconds: float) -> Iterator[list[str]]:
    yield ["Workload", "ONNX Runtime's time over napc's"]
    for case in as_runs(cases):
        own, peer = compare(case.spec, case.workload, "cpu", peers=["onnx"], budget=seconds).rows
        if peer.failure:
            raise SystemExit(f"{case.title}: {peer.failure}")
        yield [case.title, figure(peer.seconds / own.seconds)]


# By package: its page, and what gives the rows of its table.
TABLES = {
    "torch": ("pytorch.md", partial(overhead_rows, module_calls)),
    "jax": ("jax.md", partial(overhead_rows, function_calls)),
    "onnxruntime": ("onnx.md", onnx_rows),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", help="only the workloads of these specs")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--dry-run", action="store_true", help="print the tables, and leave the pages alone")
    parser.add_argument("--only", choices=TABLES, help="only the table of this package")
    given = parser.parse_args()
    cases = [case for case in TEN if case.spec in (given.specs or [case.spec])]
    for package in [given.only] if given.only else TABLES:
        name, table = TABLES[package]
        heads, *rows = table(cases, given.seconds)
        where = f"{pages.machine(usable_cores())}, with {package} {version(package)}"
        text = f"Medians on {where}.\n\n{pages.table(heads, rows)}"
        print(text, end="\n\n")
        if not given.dry_run:
            pages.publish(pages.DOCS / name, "frameworks", text)


if __name__ == "__main__":
    main()

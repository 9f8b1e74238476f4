"""napc bench"""

from __future__ import annotations

from typing import Annotated

import typer
from rich.console import Console

from napc.bench import PEERS, Workload, compare, table
from napc.cli import options

Peers = Annotated[
    list[str] | None,
    typer.Option("--peer", metavar="NAME", help=f"Time this peer: {', '.join(PEERS)}; or none. Repeatable."),
]
Budget = Annotated[float, typer.Option("--budget", metavar="SECONDS", help="How long each contender is timed.")]


def bench(
    spec: options.Spec,
    batch: options.Batch = 1,
    size: options.Size = None,
    steps: options.Steps = None,
    gradient: options.Gradient = False,
    peers: Peers = None,
    budget: Budget = 0.5,
    backend: options.TimedBackend = "auto",
    threads: options.Threads = None,
    layout: options.LayoutFile = None,
    settings: options.Constants = None,
    precision: options.Precision = None,
) -> None:
    """Times one kind of call on synthetic arrays, beside PyTorch and JAX programs built from the same spec.

    Without --peer, all that are installed take part. Each has to give napc's results before it is timed.
    """
    options.check_budget(budget)
    workload = Workload(batch, options.parse_size(size), steps, gradient)
    chosen = [name for name in peers if name != "none"] if peers else None
    network = options.read_network(spec, settings, precision)
    with Console(stderr=True).status("Building, checking and timing"):
        comparison = compare(network, workload, backend, threads, chosen, layout, budget=budget)
    Console().print(table(comparison))
    if chosen is None and not comparison.peers:
        print("No peer is installed; pip install 'napc[bench]' brings PyTorch and JAX.")

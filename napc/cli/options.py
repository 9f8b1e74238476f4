"""The arguments that several commands take, and what turns them into networks and weights.

A command's parameter is annotated with one of these types, and has the default that stands beside it.
"""

from __future__ import annotations

import math
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from napc.spec import Network, find_weights, load_network, shipped_weights
from napc.spec.network import Precision as PrecisionName

Spec = Annotated[str, typer.Argument(metavar="SPEC", help="A YAML file, or the name of a shipped spec.")]
Constants = Annotated[  # = None
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Override one of the spec's constants. Repeatable."),
]
LayoutFile = Annotated[  # = None
    Path | None, typer.Option("--layout", metavar="FILE", help="A kernel layout, in place of the spec's own.")
]
Weights = Annotated[  # = None
    str | None,
    typer.Option("--weights", metavar="FILE", help="A safetensors file, or the name of shipped weights."),
]
Backend = Annotated[  # = "auto"
    str, typer.Option("--backend", metavar="NAME", help="auto, cpu, cuda, cuda-sim or reference.")
]
TimedBackend = Annotated[  # = "auto"
    str, typer.Option("--backend", metavar="NAME", help="auto, cpu or cuda; cuda-sim rehearses.")
]
Steps = Annotated[  # = None
    int | None, typer.Option("--steps", metavar="T", min=1, help="Steps to run, in place of the spec's own.")
]
Batch = Annotated[  # = 1
    int, typer.Option("--batch", metavar="N", min=1, max=10**9, help="Examples in a call.")
]
Size = Annotated[  # = None
    str | None, typer.Option("--size", metavar="WxH", help="The image size, in place of the spec's own.")
]
Gradient = Annotated[  # = False
    bool, typer.Option("--gradient", help="The loss and its gradients, in place of a run.")
]
Threads = Annotated[  # = None
    int | None, typer.Option("--threads", metavar="N", min=1, help="CPU threads; by default, one a core.")
]
Seed = Annotated[  # = 0
    int, typer.Option("--seed", metavar="N", min=0, help="Seeds whatever is drawn at random.")
]
Precision = Annotated[  # = None
    PrecisionName | None,
    typer.Option("--precision", help="What learned window sums may round their operands to, in place of the spec's."),
]
Overwrite = Annotated[  # = False
    bool, typer.Option("--overwrite", help="Replace files that napc did not write, or that have been edited.")
]


def parse_constants(settings: list[str] | None) -> dict[str, float]:
    constants = {}
    for setting in settings or ():
        name, _, text = setting.partition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise typer.BadParameter(f"{setting!r} is not NAME=NUMBER, as in floor=0.1", param_hint="--set")
        constants[name.strip()] = value
    return constants


def parse_size(size: str | None) -> tuple[int, int] | None:
    """Height and width."""
    if size is None:
        return None
    if not (match := re.fullmatch(r"([1-9][0-9]{0,5})[xX]([1-9][0-9]{0,5})", size)):
        raise typer.BadParameter(f"{size!r} is not WIDTHxHEIGHT, as in 320x240", param_hint="--size")
    return int(match[2]), int(match[1])


def check_budget(budget: float) -> None:
    if not 0 < budget < math.inf:
        raise typer.BadParameter(f"{budget:g} is not a number of seconds above 0", param_hint="--budget")


def read_network(spec: str, settings: list[str] | None, precision: PrecisionName | None = None) -> Network:
    """The checked network, with its warnings printed."""
    network = load_network(spec, parse_constants(settings))
    for warning in network.warnings:
        warnings.warn(warning, stacklevel=1)
    return replace(network, precision=precision) if precision else network


def choose_weights(spec: str, weights: str | None) -> Path | None:
    """The file that --weights names; else the weights that come with a shipped spec; else None."""
    return shipped_weights(spec) if weights is None else find_weights(weights)


def summarise(network: Network) -> str:
    """One line, such as `edges: 2 layers, 5 features, 1,024 parameters, 8 steps, 320x240 or any other size`."""
    parameters = sum(math.prod(parameter.shape) for parameter in network.parameters.values())
    counts = [
        counted(len(network.layers), "layer"),
        counted(len(network.features), "feature"),
        counted(parameters, "parameter"),
        counted(network.steps, "step"),
    ]
    size = f"{network.size[1]}x{network.size[0]} {'only' if network.tied else 'or any other size'}"
    return f"{network.name}: {', '.join(counts)}, {size}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"

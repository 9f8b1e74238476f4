"""The arguments that several commands take, and what turns them into networks and weights.

A command's parameter is annotated with one of these types, and has the default that stands beside it.
"""

from __future__ import annotations

import math
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import napc
from napc.spec import Network, SpecError, find_spec, find_weights, load_network, shipped_weights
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
OverwriteLayout = Annotated[  # = False
    bool, typer.Option("--overwrite", "--force", help="Replace a file that napc did not write, or that was edited.")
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


def split_name(word: str) -> tuple[str | None, str]:
    """The parts of NAME=PATH. A file that is called so has no name."""
    name, equals, path = word.partition("=")
    if not (equals and name.isidentifier()) or os.path.lexists(word):
        return None, word
    return name, os.path.expanduser(path)  # a shell may leave a ~ after the equals sign alone


def check_budget(budget: float) -> None:
    if not 0 < budget < math.inf:
        raise typer.BadParameter(f"{budget:g} is not a number of seconds above 0", param_hint="--budget")


def read_network(spec: str, settings: list[str] | None, precision: PrecisionName | None = None) -> Network:
    """The checked network, with its warnings printed."""
    try:
        network = load_network(spec, parse_constants(settings))
    except SpecError:
        if mistake := _mistake(spec):
            raise napc.ArgumentError(f"{spec}: {mistake}") from None
        raise
    for warning in network.warnings:
        warnings.warn(warning, stacklevel=1)
    return replace(network, precision=precision) if precision else network


def is_bundle(path: str) -> bool:
    """Even a damaged one."""
    from napc_runtime.bundle import MANIFEST, TABLES

    return any(os.path.lexists(Path(path, name)) for name in (MANIFEST, TABLES))


def _mistake(spec: str) -> str | None:
    """What was given in the place of a spec, where its name tells."""
    from mimetypes import guess_type

    try:
        path = find_spec(spec)
    except SpecError:
        if is_bundle(spec):
            return "this is a bundle, which only `napc run` takes; name the spec that it was compiled from"
        if os.path.exists(f"{spec}.yaml"):
            return f"no such spec; did you mean {spec}.yaml?"
        return None
    suffix, media = path.suffix.lower(), guess_type(path)[0] or ""
    if suffix == ".onnx":
        return "this is an ONNX model; turn it into a spec with `napc import`"
    if suffix in (".pt", ".pth"):
        return "this is a PyTorch file; write its model with torch.onnx.export, and give that to `napc import`"
    if suffix == ".safetensors":
        return "these are weights; name their spec, and pass them with --weights"
    if media.startswith(("image/", "video/")) or suffix in (".pdf", ".npy"):
        return "this is no spec; name the network first, as in `napc run contrast_norm photo.jpg -o out.png`"
    return None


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

"""napc export"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from napc.cli import options
from napc.export.c import export_c
from napc.spec import Network
from napc_runtime import ArgumentError
from napc_runtime.parameters import Parameters

Kind = Annotated[
    Literal["c", "cuda", "onnx"],
    typer.Option("--format", help="C or CUDA source with a C interface, or an ONNX model."),
]
Out = Annotated[
    Path | None,
    typer.Option("-o", "--out", metavar="PATH", help="By default the folder build/NAME-FORMAT, or build/NAME.onnx."),
]
Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="C names start with napc_NAME; by default the spec's.")
]
NoGradient = Annotated[bool, typer.Option("--no-gradient", help="Leave out the gradient, most of the source.")]
NoStep = Annotated[bool, typer.Option("--no-step", help="Leave out stepping through video.")]


def export(
    spec: options.Spec,
    kind: Kind = "c",
    out: Out = None,
    weights: options.Weights = None,
    settings: options.Constants = None,
    layout: options.LayoutFile = None,
    precision: options.Precision = None,
    name: Name = None,
    no_gradient: NoGradient = False,
    no_step: NoStep = False,
    steps: options.Steps = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Writes a network, with its weights, for programs that have no Python.

    c and cuda give a folder with a header, sources and a CMakeLists.txt. This needs no compiler and no GPU.
    """
    for_source = {
        "--layout": layout,
        "--precision": precision,
        "--name": name,
        "--no-gradient": no_gradient,
        "--no-step": no_step,
    }
    misplaced = for_source if kind == "onnx" else {"--steps": steps}
    if given := [option for option, value in misplaced.items() if value]:
        why = "" if kind == "onnx" else ", since each call brings its own steps"
        raise ArgumentError(f"{given[0]} does not apply to --format {kind}{why}; leave it out")

    network, chosen = options.read_network(spec, settings, precision), options.choose_weights(spec, weights)
    if kind == "onnx":
        path = out or Path("build", f"{network.name}.onnx")
        if path.suffix.lower() != ".onnx":
            raise ArgumentError(f"{path}: the model is an .onnx file; end the name in that")
        _export_model(network, chosen, path, steps, overwrite)
        print(f"Wrote {path}.")
        return
    folder = out or Path("build", f"{name or network.name}-{kind}")
    without = [entry for entry, left_out in (("gradient", no_gradient), ("step", no_step)) if left_out]
    header, *others = export_c(
        network,
        folder,
        "cpu" if kind == "c" else "cuda",
        chosen,
        name=name,
        layout=layout,
        without=without,
        seed=seed,
        overwrite=overwrite,
    )
    print(f"Wrote {header} and {len(others)} more files. In CMake, add the folder and link to {header.stem}.")
    if network.parameters and chosen is None:
        print(
            f"warning: the weights are untrained; pass --weights, or call {header.stem}_load_weights", file=sys.stderr
        )


def _export_model(network: Network, weights: Path | None, path: Path, steps: int | None, overwrite: bool) -> None:
    parameters = Parameters([{"name": p.name, "shape": p.shape} for p in network.parameters.values()], network.migrate)
    if weights is not None:
        parameters.load(weights)
    elif parameters:
        raise ArgumentError(
            f"{network.name} has learned parameters, which a model fixes; run `napc train`, then pass --weights"
        )
    from napc.export.onnx import export_onnx  # needs an optional package

    export_onnx(network, parameters, path, steps, overwrite=overwrite)

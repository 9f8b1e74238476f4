"""napc compile"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from napc.bundle.folder import check_weights, write_bundle
from napc.bundle.layout_file import load_layout
from napc.bundle.manifest import make_bundle
from napc.bundle.prebuild import builds_of, destinations_of, lanes_for, usual_destinations, with_prebuilt
from napc.cli import options
from napc.cli.options import counted
from napc.cli.terminal import print_table, progress
from napc.ir.pipeline import ENTRIES
from napc.spec import Network, find_weights, initial_parameters, shipped_weights
from napc.spec.network import Feature
from napc_runtime import BundleError
from napc_runtime.bundle import MANIFEST, POOL, PREBUILT, TABLES, WEIGHTS, Bundle, source_file

Folder = Annotated[
    Path | None, typer.Option("-o", "--out", metavar="DIR", help="The bundle's folder; by default build/NAME.")
]
Gradient = Annotated[
    bool, typer.Option("--gradient", help="Include the backward pass even without parameters, for inputs' gradients.")
]
Prebuild = Annotated[
    bool,
    typer.Option(
        "--prebuild", help="Add built kernels, so that running needs no compiler: for AVX2 and AVX-512, or on ARM NEON."
    ),
]
PrebuildFor = Annotated[
    list[str] | None,
    typer.Option(
        "--prebuild-for",
        metavar="NAMES",
        help="Add built kernels for these: sse2, avx2, avx512, avx512bf16 or neon, each of which may follow linux- or "
        "macos-, or a card such as sm_90. Repeatable, or with commas.",
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Drop generated files that have been edited.")]


def compile(
    spec: options.Spec,
    out: Folder = None,
    weights: options.Weights = None,
    settings: options.Constants = None,
    layout: options.LayoutFile = None,
    precision: options.Precision = None,
    seed: options.Seed = 0,
    gradient: Gradient = False,
    prebuild: Prebuild = False,
    prebuild_for: PrebuildFor = None,
    overwrite: Overwrite = False,
) -> None:
    """Writes a bundle: a folder with the network's CUDA and C kernels, forward and backward, and its weights.

    This needs no GPU, and a C compiler only to prebuild. An earlier bundle in the folder is replaced, but its weights
    and any files that you added or edited are kept.
    """
    network = options.read_network(spec, settings, precision)
    folder = out or Path("build", network.name)
    entries = ENTRIES if gradient or network.parameters else ENTRIES[:1]
    named = [name.strip() for names in prebuild_for or () for name in names.split(",")]
    destinations = destinations_of([*named, *usual_destinations(network)] if prebuild else named)
    start = initial_parameters(network, seed)
    bundle = make_bundle(network, load_layout(network, layout), start, seed, lanes_for(destinations), entries)
    chosen = _default_weights(spec, bundle, folder) if weights is None else find_weights(weights)
    if destinations:
        builds = builds_of(bundle, destinations, compile_cubin)
        with progress("Building kernels", len(builds)) as advance:
            bundle = with_prebuilt(bundle, builds, advance)
    manifest, set_aside = write_bundle(bundle, folder, chosen, overwrite)

    print(options.summarise(network))
    print_table(None, "<>><", [("layer", "cells", "parameters", "features"), *_layers(network)])
    print_table(None, "<><", [(f"{folder}/", "size", "holds"), *_files(manifest, folder, chosen)])
    for before, now in set_aside.items():
        what = "The weights that were there before are" if before.name == WEIGHTS else f"The edited {before} is"
        print(f"\n{what} now {now}.")
    if network.parameters and not manifest["trained"]:
        print("\nThe bundle has no weights yet: run `napc train`, then compile again with --weights.")


def compile_cubin(source: str, card: str) -> bytes:
    from napc.tuning.nvrtc import compile_cuda

    return compile_cuda(source, card).cubin


def _default_weights(spec: str, bundle: Bundle, folder: Path) -> Path | None:
    """A shipped spec's own, unless the bundle has some already or --set has changed their shapes."""
    shipped = shipped_weights(spec)
    if shipped is None or (folder / WEIGHTS).exists():
        return None
    try:
        check_weights(bundle, shipped)
    except BundleError:
        return None
    return shipped


def _layers(network: Network) -> Iterator[tuple[str, ...]]:
    for layer in network.layers:
        rows, columns = layer.shape(network.size)
        own = (p for name, p in network.parameters.items() if name.startswith(f"{layer.name}."))
        features = (network.features[name] for name in layer.features)
        yield (
            layer.name,
            f"{columns}x{rows}" if layer.scale else "global",
            f"{sum(math.prod(parameter.shape) for parameter in own):,}",
            ", ".join(map(_with_count, features)),
        )


def _with_count(feature: Feature) -> str:
    name = feature.name.partition(".")[2]
    return f"{name} ({feature.count})" if feature.count > 1 else name


def _files(manifest: Mapping[str, Any], folder: Path, weights: Path | None) -> Iterator[tuple[str, ...]]:
    def size(*names: str) -> str:
        return f"{math.ceil(sum((folder / name).stat().st_size for name in names) / 1000):,} kB"

    yield MANIFEST, size(MANIFEST), "inputs, outputs, parameters and launch plans"
    for target in dict.fromkeys(plan["target"] for plan in manifest["plans"]):
        plans = [plan for plan in manifest["plans"] if plan["target"] == target]
        kernels = sum(len(set(_launched(plan["steps"]))) for plan in plans)
        entries = ", ".join(dict.fromkeys(plan["entry"] for plan in plans))
        yield (
            source_file(target, "*"),
            size(*{path for plan in plans for path in plan["sources"]}),
            f"{counted(kernels, 'kernel')} in {counted(len(plans), 'plan')}: {entries}",
        )
    for name, paths in manifest.get("prebuilt", {}).items():
        yield f"{PREBUILT}/{name}/", size(*paths.values()), f"{counted(len(paths.keys() - {POOL}), 'plan')}, built"
    yield TABLES, size(TABLES), "fixed weights, and where the kernels keep each parameter"
    if manifest["trained"]:
        yield WEIGHTS, size(WEIGHTS), f"a copy of {weights}" if weights else "the weights that were there"


def _launched(steps: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for step in steps:
        if "launch" in step:
            yield step["launch"]
        yield from _launched(step.get("do", ()))

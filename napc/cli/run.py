"""napc run"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import napc
import napc_runtime
from napc.cli import BAD_INPUT, options
from napc.cli.jobs import Job, plan_jobs
from napc.images import read_picture, write_picture
from napc.spec import find_weights
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import Sizes, unknown
from napc_runtime.bundle import MANIFEST, TABLES

Source = Annotated[str, typer.Argument(metavar="SPEC|BUNDLE", help="A YAML file, a shipped spec's name, or a bundle.")]
Pictures = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PICTURE", help="Pictures, .npy files or folders; NAME=PICTURE if there are several inputs."
    ),
]
Out = Annotated[str, typer.Option("-o", "--out", metavar="OUT", help="A file (.npy keeps the values), or a folder.")]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="NAME", help="Write this output of the network alone. Repeatable."),
]
Format = Annotated[
    Literal["png", "jpg", "tif", "npy"], typer.Option("--format", help="Of the files written to a folder.")
]
EveryStep = Annotated[bool, typer.Option("--every-step", help="Write a numbered file after each step.")]

Compute = Callable[[dict[str, Any]], dict[str, Any]]
_MOST_IN_FLIGHT = 8  # pictures in memory at once


def run(
    source: Source,
    out: Out,
    pictures: Pictures = None,
    outputs: Outputs = None,
    kind: Format = "png",
    every_step: EveryStep = False,
    weights: options.Weights = None,
    steps: options.Steps = None,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
    settings: options.Constants = None,
    layout: options.LayoutFile = None,
) -> None:
    """Runs a network on pictures of any size, and writes its outputs.

    A picture that cannot be used is reported, the others are processed, and the exit status is 2.
    """
    if any(os.path.lexists(Path(source, name)) for name in (MANIFEST, TABLES)):
        if settings or layout:
            raise ArgumentError(f"{source} is compiled already; give --set and --layout to `napc compile`")
        net = napc_runtime.load(source, backend, None if weights is None else find_weights(weights), threads)
    else:
        network = options.read_network(source, settings)
        net = napc.compile(network, backend, options.choose_weights(source, weights), layout=layout, threads=threads)
    if net.parameters.untrained:
        raise ArgumentError(
            f"{net.name} has {options.counted(net.parameters.vector.size, 'learned parameter')} and no "
            "weights; train them with `napc train`, or pass --weights FILE"
        )
    for name in (wanted := list(dict.fromkeys(outputs or net.outputs))):
        if name not in net.outputs:
            raise ArgumentError(f"--output: {unknown('output', name, net.outputs)}")

    frames = (steps or net.steps) if every_step else 1
    jobs = plan_jobs(pictures or (), list(net.inputs), wanted, frames, out, f".{kind}")
    compute = partial(net.run, steps=steps, every_step=every_step)
    if len(jobs) == 1:
        _process(net, compute, jobs[0])
        print(*jobs[0].results.values(), sep="\n")
        return
    failed = _process_all(net, compute, jobs)
    print(f"{len(jobs) - failed:,} of {len(jobs):,} pictures done; the results are in {out}")
    if failed:
        raise typer.Exit(BAD_INPUT)


def _process(net: Net, compute: Compute, job: Job) -> None:
    arrays = {name: read_input(net, name, path) for name, path in job.pictures.items()}
    try:
        results = compute(arrays)
    except ArgumentError as error:
        raise ArgumentError(f"{', '.join(map(str, job.pictures.values())) or net.name}: {error}") from None
    for (name, frame), path in job.results.items():
        frames = results[name].reshape(-1, *results[name].shape[-3:])
        write_picture(path, frames[frame], net.outputs[name]["range"])
        if math.isnan(frames[frame].min()):
            print(f"warning: {path}: the result holds NaNs, which a picture shows as black", file=sys.stderr)


def read_input(net: Net, name: str, path: Path) -> Any:
    described = net.inputs[name]
    planes = read_picture(path, described["channels"])[None]
    expected = Sizes(1, *net.size, 1).shape(described)
    if planes.shape != expected and described["scale"] is None:
        raise ArgumentError(f'{path}: input "{name}" is global; pass a .npy array of shape {list(expected[1:])}')
    if planes.shape != expected and net.bundle.manifest["tied"]:
        found, needed = (f"{shape[-1]}x{shape[-2]}" for shape in (planes.shape, expected))
        raise ArgumentError(
            f'{path}: it is {found} pixels, but the global layer of {net.name} ties input "{name}" to '
            f"{needed}; resize or crop the picture"
        )
    return planes


def _process_all(net: Net, compute: Compute, jobs: Sequence[Job]) -> int:
    """Returns how many failed. Decoding and encoding take longer than most networks, so threads share them,
    while one thread makes all calls and so keeps one working memory."""
    from concurrent.futures import ThreadPoolExecutor

    failed = 0
    with (
        ThreadPoolExecutor(1) as caller,
        ThreadPoolExecutor(min(net.threads, _MOST_IN_FLIGHT)) as workers,
    ):
        process = partial(_process, net, lambda arrays: caller.submit(compute, arrays).result())
        try:
            futures: Any = [workers.submit(process, job) for job in jobs]
            if sys.stderr.isatty():
                from rich.console import Console
                from rich.progress import track

                futures = track(futures, net.name, console=Console(stderr=True), transient=True)
            for future in futures:
                try:
                    future.result()
                except ArgumentError as error:
                    failed += 1
                    print(error, file=sys.stderr)
        finally:
            workers.shutdown(cancel_futures=True)
    return failed

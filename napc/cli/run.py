"""napc run"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

import napc
import napc_runtime
from napc.cli import BAD_INPUT, options
from napc.cli.clips import Player
from napc.cli.faults import report
from napc.cli.inputs import Arrays, centred_inputs
from napc.cli.jobs import plan_jobs
from napc.cli.stills import Stills, process_all
from napc.cli.terminal import one_line, progress
from napc.images import Encoding, check_format, is_clip
from napc.spec import find_weights
from napc_runtime import ArgumentError, BundleError, Net
from napc_runtime.arguments import unknown
from napc_runtime.parameters import read_weights

Source = Annotated[str, typer.Argument(metavar="SPEC|BUNDLE", help="A YAML file, a shipped spec's name, or a bundle.")]
Pictures = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PICTURE", help="Pictures, videos, .npy files or folders; NAME=PICTURE if there are several inputs."
    ),
]
Out = Annotated[str, typer.Option("-o", "--out", metavar="OUT", help="A file (.npy keeps the values), or a folder.")]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="NAME", help="Write this output of the network alone. Repeatable."),
]
Format = Annotated[
    Literal["png", "jpg", "tif", "pdf", "npy", "gif", "webp", "mp4", "mkv", "webm"] | None,
    typer.Option("--format", help="Of the files written to a folder. By default png, and mp4 for a video."),
]
EveryStep = Annotated[
    bool, typer.Option("--every-step", help="Write a numbered file after each step, or play them in a GIF or a video.")
]
Stream = Annotated[
    bool | None,
    typer.Option(
        "--stream/--no-stream",
        help="Whether a video's frame is one step that goes on from the last, or a picture by itself. "
        "By default a step, if the network has one step or its weights were trained on sequences.",
        show_default=False,
    ),
]
Crf = Annotated[
    int | None,
    typer.Option(
        "--crf", metavar="N", min=0, max=51, help="A video's quality, from 0 (lossless) to 51; 17 by default."
    ),
]
Bits = Annotated[
    Literal["1", "8", "16"] | None,
    typer.Option("--bits", help="For each sample. By default 8, or 1 for a black and white TIFF or PDF."),
]
Rgba = Annotated[bool, typer.Option("--rgba", help="Draw four channels as colour and opacity, not side by side.")]


def run(
    source: Source,
    out: Out,
    pictures: Pictures = None,
    outputs: Outputs = None,
    kind: Format = None,
    bits: Bits = None,
    rgba: Rgba = False,
    crf: Crf = None,
    every_step: EveryStep = False,
    stream: Stream = None,
    overwrite: options.Overwrite = False,
    weights: options.Weights = None,
    steps: options.Steps = None,
    seed: options.Seed = 0,
    backend: options.Backend = "auto",
    threads: options.Threads = None,
    settings: options.Constants = None,
    layout: options.LayoutFile = None,
    precision: options.Precision = None,
) -> None:
    """Runs a network on pictures or videos of any size, and writes its outputs.

    A picture that cannot be used is reported, the others are processed, and the exit status is 2.
    """
    centred, premultiplied = {}, False
    if options.is_bundle(source):
        if settings or layout or precision:
            raise ArgumentError(f"{source} is compiled already; give --set, --layout and --precision to `napc compile`")
        chosen = None if weights is None else find_weights(weights)
        net = napc_runtime.load(source, backend, chosen, threads)
        chosen = chosen or net.bundle.weights
    else:
        network = options.read_network(source, settings, precision)
        chosen = options.choose_weights(source, weights)
        net = napc.compile(network, backend, chosen, layout=layout, threads=threads, cache_code=True)
        centred = {} if pictures else centred_inputs(network)
        premultiplied = bool(network.train.get("premultiply"))
    if net.parameters.untrained:
        count = options.counted(net.parameters.vector.size, "learned parameter")
        fitting = " or ".join(_fitting_weights(net, source)) or "FILE"
        raise ArgumentError(
            f"{net.name} has {count} and no weights; train them with `napc train`, or pass --weights {fitting}"
        )
    wanted = list(dict.fromkeys(outputs or net.outputs))
    for name in wanted:
        if name not in net.outputs:
            raise ArgumentError(f"--output: {unknown('output', name, net.outputs)}")

    if rgba and all(net.outputs[name]["channels"] != 4 for name in wanted):
        raise ArgumentError("--rgba draws an output of four channels, and there is none; leave it out")

    if centred and is_clip(Path(f"{out}.{kind}" if kind else out)):  # an automaton's clip shows it grow
        every_step = True
    frames = (steps or net.steps) if every_step else 1
    jobs = plan_jobs(pictures or (), {} if centred else net.inputs, wanted, frames, out, kind and f".{kind}", overwrite)
    has_clips = any(job.extent.moves for job in jobs)
    streams = stream
    if streams is None:
        streams = has_clips and _streams(net, chosen, steps)
    if streams and (steps not in (None, 1) or every_step):
        raise ArgumentError(
            "in a stream each frame is one step; leave out --steps and --every-step, or pass --no-stream"
        )
    if stream:  # also through the pages of a TIFF
        jobs = [job._replace(plays=job.plays or job.extent.pages > 1) for job in jobs]
    encoding = Encoding(int(bits) if bits else None, rgba, premultiplied, crf)
    for job in jobs:
        check_format(next(iter(job.results.values())), encoding)

    def compute(read: Arrays) -> Arrays:
        return net.run(read or centred, steps, every_step, seed=seed)

    total = sum(frames if job.plays and job.extent.pages == 1 else job.extent.pages for job in jobs)
    with progress(net.name, total) as advance:
        player = Player(net, compute, streams, every_step, centred, steps or net.steps, seed, encoding, advance)
        failed = process_all(Stills(net, compute, encoding, advance), [job for job in jobs if not job.plays])
        failed += sum(report(player.process(job)) for job in jobs if job.plays)
    if len(jobs) > 1:
        noun = "files" if has_clips else "pictures"
        print(f"{len(jobs) - failed:,} of {len(jobs):,} {noun} done; the results are in {one_line(out)}")
    elif not failed:
        print(*map(one_line, dict.fromkeys(jobs[0].results.values())), sep="\n")
    if failed:
        raise typer.Exit(BAD_INPUT)


def _fitting_weights(net: Net, source: str) -> Iterator[str]:
    """Among those that `napc train` or `napc import` may have written for it, and the shipped ones. It loads them."""
    from importlib.resources import files

    own = dict.fromkeys(f"{stem}.safetensors" for stem in (os.path.splitext(source)[0], net.name))  # noqa: PTH122
    shipped = sorted(Path(file.name).stem for file in (files("napc.specs") / "weights").iterdir())
    for name in (*own, *shipped):
        with suppress(BundleError):
            net.parameters.load(find_weights(name))
            yield name


def _streams(net: Net, weights: Path | None, steps: int | None) -> bool:
    """Whether a clip's frames are steps, where the user has not said."""
    if weights and read_weights(weights)[1].get("trained_on") == "sequences":
        return True
    return (steps or net.steps) == 1

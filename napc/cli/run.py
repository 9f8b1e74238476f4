"""napc run"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import napc
import napc_runtime
from napc.cli import BAD_INPUT, options
from napc.cli.clips import Player, warn_of_nans
from napc.cli.inputs import centred_inputs, open_inputs, read_inputs
from napc.cli.jobs import Job, plan_jobs
from napc.cli.terminal import one_line, progress
from napc.images import Encoding, Picture, Resolution, check_format, is_clip, write_picture, writing_pages
from napc.spec import find_weights
from napc_runtime import ArgumentError, Net
from napc_runtime.arguments import unknown
from napc_runtime.bundle import MANIFEST, TABLES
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

_MOST_IN_FLIGHT = 8  # pictures in memory at once
_MOST_PIXELS_IN_FLIGHT = 40_000_000  # so that a folder of large pictures needs the memory of one
_POLL_SECONDS = 0.1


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
    if any(os.path.lexists(Path(source, name)) for name in (MANIFEST, TABLES)):
        if settings or layout or precision:
            raise ArgumentError(f"{source} is compiled already; give --set, --layout and --precision to `napc compile`")
        chosen = None if weights is None else find_weights(weights)
        net = napc_runtime.load(source, backend, chosen, threads)
        chosen = chosen or net.bundle.weights
    else:
        network = options.read_network(source, settings, precision)
        chosen = options.choose_weights(source, weights)
        net = napc.compile(network, backend, chosen, layout=layout, threads=threads, cache_code=True)
        centred, premultiplied = {} if pictures else centred_inputs(network), bool(network.train.get("premultiply"))
    if net.parameters.untrained:
        raise ArgumentError(
            f"{net.name} has {options.counted(net.parameters.vector.size, 'learned parameter')} and no "
            "weights; train them with `napc train`, or pass --weights FILE"
        )
    for name in (wanted := list(dict.fromkeys(outputs or net.outputs))):
        if name not in net.outputs:
            raise ArgumentError(f"--output: {unknown('output', name, net.outputs)}")

    if rgba and all(net.outputs[name]["channels"] != 4 for name in wanted):
        raise ArgumentError("--rgba draws an output of four channels, and there is none; leave it out")

    if centred and is_clip(Path(f"{out}.{kind}" if kind else out)):  # an automaton's clip shows it grow
        every_step = True
    frames = (steps or net.steps) if every_step else 1
    jobs = plan_jobs(pictures or (), {} if centred else net.inputs, wanted, frames, out, kind and f".{kind}", overwrite)
    has_clips = any(job.extent.moves for job in jobs)
    streams = has_clips and _streams(net, chosen, steps) if stream is None else stream
    if streams and (steps not in (None, 1) or every_step):
        raise ArgumentError(
            "in a stream each frame is one step; leave out --steps and --every-step, or pass --no-stream"
        )
    if stream:  # also through the pages of a TIFF
        jobs = [job._replace(plays=job.plays or job.extent.pages > 1) for job in jobs]
    encoding = Encoding(int(bits) if bits else None, rgba, premultiplied, crf)
    for job in jobs:
        check_format(next(iter(job.results.values())), encoding)

    def compute(read: dict[str, Any]) -> dict[str, Any]:
        return net.run(read or centred, steps, every_step, seed=seed)

    total = sum(frames if job.plays and job.extent.pages == 1 else job.extent.pages for job in jobs)
    with progress(net.name, total) as advance:
        runner = _Runner(net, compute, encoding, advance)
        player = Player(net, compute, bool(streams), every_step, centred, steps or net.steps, seed, encoding, advance)
        stills = [job for job in jobs if not job.plays]
        failed = _process_all(runner, stills) if len(stills) > 1 else sum(_report(runner.process(j)) for j in stills)
        failed += sum(_report(_play(player, job)) for job in jobs if job.plays)
    if len(jobs) > 1:
        noun = "files" if has_clips else "pictures"
        print(f"{len(jobs) - failed:,} of {len(jobs):,} {noun} done; the results are in {one_line(out)}")
    elif not failed:
        print(*map(one_line, dict.fromkeys(jobs[0].results.values())), sep="\n")
    if failed:
        raise typer.Exit(BAD_INPUT)


def _streams(net: Net, weights: Path | None, steps: int | None) -> bool:
    """Whether a clip's frames are steps, where the user has not said."""
    if weights and read_weights(weights)[1].get("trained_on") == "sequences":
        return True
    return (steps or net.steps) == 1


def _play(player: Player, job: Job) -> list[str]:
    faults: list[str] = []
    with _noting(faults, ", ".join(map(str, job.pictures.values())) or player.net.name):
        player.play(job)
    return faults


@dataclass(frozen=True)
class _Runner:
    net: Net
    compute: Callable[[dict[str, Any]], dict[str, Any]]
    encoding: Encoding
    advance: Callable[[], None]  # called for each page

    def process(self, job: Job) -> list[str]:
        """Returns the faults. A bad page costs its own files, or the whole of one that holds all pages."""
        faults: list[str] = []
        place = ", ".join(map(str, job.pictures.values())) or self.net.name
        by_page: list[dict[tuple[str, int], Path]] = [{} for _ in range(job.extent.pages)]
        for (output, frame, page), path in job.results.items():
            by_page[page][output, frame] = path
        with _noting(faults, place), open_inputs(job) as pictures, ExitStack() as stack:
            if len(by_page) > 1 and by_page[0] == by_page[1]:
                files = {path: stack.enter_context(writing_pages(path, self.encoding)) for path in by_page[0].values()}
                for page, paths in enumerate(by_page):
                    self._process_page(pictures, page, paths, lambda path, *drawn: files[path](*drawn))
            else:
                for page, paths in enumerate(by_page):
                    with _noting(faults, place):
                        self._process_page(pictures, page, paths, partial(write_picture, encoding=self.encoding))
        return faults

    def _process_page(
        self,
        pictures: Mapping[str, Picture],
        page: int,
        paths: Mapping[tuple[str, int], Path],
        write: Callable[..., None],
    ) -> None:
        self.advance()
        arrays, finest_dpi = read_inputs(self.net, pictures, page)
        try:
            results = self.compute(arrays)
        except ArgumentError as error:
            place = ", ".join(picture.place(page) for picture in pictures.values()) or self.net.name
            raise ArgumentError(f"{place}: {error}") from None
        arrays.clear()  # makes room for the encoder
        for (name, frame), path in paths.items():
            described = self.net.outputs[name]
            planes = results[name].reshape(-1, *results[name].shape[-3:])[frame]
            write(path, planes, described["range"], _coarser(finest_dpi, described["scale"]))
            warn_of_nans(planes, path)


def _coarser(dpi: Resolution | None, scale: int | None) -> Resolution | None:
    return (dpi[0] / scale, dpi[1] / scale) if dpi and scale else None


@contextmanager
def _noting(faults: list[str], place: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        faults.append(str(error))
    except MemoryError:
        faults.append(f"{place}: there is too little memory for it; cut it into parts, or reduce its resolution")


def _report(faults: list[str]) -> bool:
    for fault in faults:
        print(one_line(fault), file=sys.stderr)
    return bool(faults)


def _process_all(runner: _Runner, jobs: Sequence[Job]) -> int:
    """Returns how many failed. Decoding and encoding take longer than most networks, so threads share them.
    The main thread makes all calls, which keeps one working memory and lets Ctrl-C end a call."""
    from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
    from queue import SimpleQueue
    from threading import Event

    requests: SimpleQueue[tuple[dict[str, Any], Future[dict[str, Any]]] | None] = SimpleQueue()  # None: a job is done
    stopped, failed = Event(), 0

    def ask(arrays: dict[str, Any]) -> dict[str, Any]:
        answer = Future[dict[str, Any]]()
        requests.put((arrays, answer))
        while not wait([answer], _POLL_SECONDS).done:
            if stopped.is_set():
                raise CancelledError
        return answer.result()

    def serve() -> None:
        if request := requests.get():
            arrays, answer = request
            try:
                answer.set_result(runner.compute(arrays))
            except (ArgumentError, MemoryError) as error:
                answer.set_exception(error)

    fitting = _MOST_PIXELS_IN_FLIGHT // max(1, *(job.extent.pixels for job in jobs))
    with ThreadPoolExecutor(min(runner.net.threads, _MOST_IN_FLIGHT, max(fitting, 1))) as workers:
        try:
            futures = [workers.submit(replace(runner, compute=ask).process, job) for job in jobs]
            for future in futures:
                future.add_done_callback(lambda _: requests.put(None))
                while not future.done():
                    serve()
                failed += _report(future.result())
        finally:
            stopped.set()
            workers.shutdown(cancel_futures=True)
    return failed

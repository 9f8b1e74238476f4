"""What `napc run` does with a video or an animation, and with steps that it plays as one."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import zip_longest
from pathlib import Path
from typing import Any

from napc.cli.faults import noting, warn_of_nans
from napc.cli.folders import extent_of
from napc.cli.inputs import Arrays, Compute, input_of
from napc.cli.jobs import Job, Result
from napc.images import (
    USUAL_RATE,
    Encoding,
    Timing,
    has_pages,
    is_clip,
    is_video,
    read_frames,
    write_picture,
    writing_clip,
    writing_pages,
)
from napc_runtime import ArgumentError, Net


@dataclass(frozen=True)
class Player:
    net: Net
    compute: Compute  # runs a frame as a picture by itself
    streams: bool  # a clip's frames are steps instead
    every_step: bool  # a still picture's steps are the frames
    centred: Arrays  # the inputs where there is no picture
    steps: int
    seed: int
    encoding: Encoding
    advance: Callable[[], None]  # called for each frame

    def process(self, job: Job) -> list[str]:
        """Returns the faults. One costs the whole of a file that holds all frames."""
        faults: list[str] = []
        with noting(faults, job.place or self.net.name):
            self._play(job)
        return faults

    def _play(self, job: Job) -> None:
        """One frame is in memory at a time."""
        moving = [name for name, path in job.pictures.items() if _has_frames(path)]
        source = job.pictures[moving[0]] if moving else None
        is_stream = self.streams if moving else self.every_step
        compute = self._stream() if is_stream else self.compute
        with ExitStack() as stack:
            firsts = {result: path for result, path in job.results.items() if not result.page}
            writers = {result: self._writer(job, result, source, stack) for result in firsts}
            frames = stack.enter_context(closing(self._frames(job, moving)))
            for page, (arrays, timing) in enumerate(frames):
                self.advance()
                try:
                    outputs = compute(arrays)
                except ArgumentError as error:
                    raise ArgumentError(f"{source or self.net.name}, frame {page + 1}: {error}") from None
                for result, write in writers.items():
                    steps = outputs[result.output]
                    planes = steps.reshape(-1, *steps.shape[-3:])[result.frame]
                    write(page, planes, timing)
                    warn_of_nans(planes, firsts[result])

    def _stream(self) -> Compute:
        if self.net.backend != "reference":
            return self.net.stream(self.seed).step
        state = None

        def step(arrays: Arrays) -> Arrays:
            nonlocal state
            outputs, state = self.net.run(arrays, 1, state=state, return_state=True, seed=self.seed)
            return outputs

        return step

    def _frames(self, job: Job, moving: list[str]) -> Generator[tuple[Arrays, Timing]]:
        """The inputs of each frame, with its timing in the first clip. A still picture serves all frames."""
        stills = dict(self.centred)
        for name, path in job.pictures.items():
            if name not in moving:
                ((raster, _),) = read_frames(path)
                stills[name] = input_of(self.net, name, raster, str(path))
        if not moving:
            for step in range(self.steps if self.every_step else 1):
                yield stills, Timing(Fraction(step, USUAL_RATE), Fraction(1, USUAL_RATE))
            return
        yield from self._together({name: job.pictures[name] for name in moving}, stills)

    def _together(self, clips: Mapping[str, Path], stills: Arrays) -> Iterator[tuple[Arrays, Timing]]:
        for count, frames in enumerate(zip_longest(*map(read_frames, clips.values()))):
            arrays = dict(stills)
            for (name, path), frame in zip(clips.items(), frames, strict=True):
                if frame is None:
                    raise ArgumentError(f"{path}: it has {count:,} frames, and another input more")
                arrays[name] = input_of(self.net, name, frame[0], f"{path}, frame {count + 1}")
            yield arrays, frames[0][1]

    def _writer(
        self, job: Job, first: Result, source: Path | None, stack: ExitStack
    ) -> Callable[[int, Any, Timing], None]:
        """For the frames of one output, of which `first` is the first."""
        path, shades = job.results[first], self.net.outputs[first.output]["range"]
        if is_clip(path):
            add_frame = stack.enter_context(writing_clip(path, self.encoding, source))
            return lambda _, planes, timing: add_frame(planes, shades, timing)
        if has_pages(path):
            add_page = stack.enter_context(writing_pages(path, self.encoding))
            return lambda _, planes, __: add_page(planes, shades, None)
        return lambda page, planes, _: write_picture(
            job.results[first._replace(page=page)], planes, shades, encoding=self.encoding
        )


def _has_frames(path: Path) -> bool:
    return is_video(path) or ((extent := extent_of(path)) is not None and extent.pages > 1)

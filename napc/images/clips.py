"""Videos and animated pictures, one frame at a time. PyAV is imported only for a video."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

from numpy.typing import ArrayLike

from napc.images.raster import USUAL_RATE, Raster, Timing
from napc.images.read import is_video, open_picture, reading
from napc.images.write import Encoding, check_format, draw, encoding_faults, is_animation
from napc_runtime.errors import ArgumentError
from napc_runtime.files import replacing

AddFrame = Callable[[ArrayLike, tuple[float, float], Timing], None]


def read_frames(path: Path) -> Iterator[tuple[Raster, Timing]]:
    """The frames of a video, or the pages of a picture, which last 1/25 s unless it is animated."""
    if is_video(path):
        with reading(str(path)):
            from napc.images import video

            yield from video.frames(path)
        return
    with open_picture(path) as picture:
        start = Fraction(0)
        for number in range(len(picture.pages)):
            raster = picture.decode(number)
            timing = Timing(start, raster.seconds or Fraction(1, USUAL_RATE))
            yield raster, timing
            start += timing.duration


def video_extent(path: Path, exact: bool = False) -> tuple[int, int]:
    """Its frames, and the pixels of one. The header may be off by some frames; an `exact` count decodes them all."""
    with reading(str(path)):
        from napc.images import video

        return video.extent(path, exact)


@contextmanager
def writing_clip(path: Path, encoding: Encoding, source: Path | None = None) -> Iterator[AddFrame]:
    """A function that adds a frame, drawn as a picture is. A video takes over the sound of a video `source`."""
    check_format(path, encoding)
    shapes = set()

    def add_frame(array: ArrayLike, range: tuple[float, float], timing: Timing) -> None:
        with encoding_faults(path):
            pixels = draw(array, range, encoding.for_file(path))
            shapes.add(pixels.shape)
            if len(shapes) > 1:
                raise ArgumentError(f"{path}: the frames differ in size; write them as pictures, with --format png")
            writer.add(pixels, timing)

    with replacing(path) as file:
        with encoding_faults(path):
            if is_animation(path):
                from napc.images.animation import WRITERS

                writer = WRITERS[path.suffix.lower()](file)
            else:
                from napc.images.video_writer import VideoWriter

                writer = VideoWriter(file, path, encoding.crf, source if source and is_video(source) else None)
        try:
            yield add_frame
            with encoding_faults(path):
                writer.finish()
        finally:
            writer.close()

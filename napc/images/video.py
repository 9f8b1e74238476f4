"""Decodes video files with PyAV."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from napc.images.raster import USUAL_RATE, Raster, Timing

# FFmpeg goes by a file's content, and its playlist formats would have it open other files and addresses.
_CONTAINERS = "asf,avi,flv,matroska,mov,mpeg,mpegts,mpegvideo,mxf,ogg,yuv4mpegpipe"
_ORIENTATIONS = {90: 8, 180: 3, 270: 6}  # from degrees anticlockwise to the values of the EXIF tag
UNSPECIFIED = 2  # as a stream's matrix, primaries or transfer curve
ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@contextmanager
def opened(path: Path) -> Iterator[InputContainer]:
    if path.exists() and not path.is_file():
        raise ValueError("a video is opened several times, so it has to be an ordinary file")
    options = {"format_whitelist": _CONTAINERS}
    with av.open(f"file:{path}", container_options=options, metadata_errors="replace") as container:
        yield container


def pictures_of(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & stream.disposition.attached_pic:  # a cover
            if stream.codec_context is None:
                raise ValueError("PyAV has no decoder for its pictures; convert it to H.264")
            return stream
    raise ValueError("it has no pictures")


def rate_of(stream: av.VideoStream) -> Fraction:
    return stream.guessed_rate or stream.average_rate or Fraction(USUAL_RATE)


def origin_of(container: InputContainer) -> Fraction:
    """The time at which it begins, in seconds. A broadcast's clock starts anywhere."""
    return Fraction(max(container.start_time or 0, 0), av.time_base)


def usual_matrix(width: int, height: int) -> Colorspace:
    """What players assume of a video that does not say: high definition has BT.709."""
    return Colorspace.ITU709 if width >= 1280 or height > 576 else Colorspace.ITU601


def extent(path: Path, exact: bool) -> tuple[int, int]:
    with opened(path) as container:
        stream = pictures_of(container)
        if exact:
            count = sum(1 for _ in _decoded(container, stream))
        else:
            count = stream.frames or round((container.duration or 0) * rate_of(stream) / av.time_base)
        return max(count, 1), stream.width * stream.height


def frames(path: Path) -> Iterator[tuple[Raster, Timing]]:
    """Upright and in RGB, with 16 bits where the video has more than 8."""
    with opened(path) as container:
        stream, origin, converter = pictures_of(container), origin_of(container), VideoReformatter()
        before = None
        for frame in _decoded(container, stream):
            tick = frame.time_base or stream.time_base or Fraction(0)
            start = None if frame.pts is None else frame.pts * tick - origin
            if start is None or (before and start <= before.start):  # in some containers the times are missing
                start = before.start + before.duration if before else Fraction(0)
            before = Timing(start, frame.duration * tick or 1 / rate_of(stream))
            yield _raster(frame, converter), before


def _decoded(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    count = 0
    try:
        for frame in container.decode(stream):
            count += 1
            yield frame
    except av.InvalidDataError:
        raise ValueError(f"it is damaged after {count:,} frames") from None
    if not count:
        raise ValueError("it has no frame that can be decoded")


def _raster(frame: av.VideoFrame, converter: VideoReformatter) -> Raster:
    is_deep = frame.format.components[0].bits > 8
    matrix = usual_matrix(frame.width, frame.height) if frame.colorspace == UNSPECIFIED else None
    rgb = converter.reformat(
        frame,
        format="rgb48le" if is_deep else "rgb24",
        src_colorspace=matrix,
        src_color_range=frame.color_range,
        interpolation=ACCURATE,
    )
    raster = Raster(rgb.to_ndarray(), 65535 if is_deep else 255, "rgb")
    return raster.upright(_ORIENTATIONS.get(frame.rotation % 360))

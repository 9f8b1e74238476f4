"""Encodes a video with PyAV, and carries over the sound and the subtitles of the video that it was made from."""

from __future__ import annotations

import math
import warnings
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from napc.images import marks, video
from napc.images.raster import Timing
from napc.images.write import VIDEO_FORMATS, Pixels

_USUAL_CRF = 17  # at which H.264 looks as its source does
_MILLISECOND = Fraction(1, 1000)
_MATRIX_TAGS = {Colorspace.ITU709: 1, Colorspace.ITU601: 6, Colorspace.BT2020: 9}  # as ITU-T H.273 numbers them
_RGB_TAG = 0
_LAYOUTS = {1: "mono", 2: "stereo", 3: "3.0", 4: "4.0", 5: "5.0", 6: "5.1", 7: "6.1", 8: "7.1"}
_SAMPLE_RATE = 48_000  # the one that both AAC and Opus take


class VideoWriter:
    def __init__(self, file: BinaryIO, path: Path, crf: int | None, source: Path | None) -> None:
        self._path, self._source, self._format = path, source, VIDEO_FORMATS[path.suffix.lower()]
        self._crf = _USUAL_CRF if crf is None else crf
        self._held, self._converter = ExitStack(), VideoReformatter()
        self._container = av.open(f"file:{file.name}", "w", self._format)
        self._container.metadata["comment"] = marks.NAME
        self._stream: av.VideoStream | None = None  # the first frame brings its size
        self._tracks: _Tracks | None = None
        self._matrix: Colorspace | None = None  # None keeps RGB
        self._last = -1  # the time stamp of the frame before
        self._durations: dict[int | None, int] = {}  # of the frames in the encoder, which may forget them

    def add(self, pixels: Pixels, timing: Timing) -> None:
        stream = self._stream = self._stream or self._begin(pixels.shape[1], pixels.shape[0], timing)
        frame = self._converter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray"),
            format=stream.pix_fmt,
            dst_colorspace=self._matrix,
            src_color_range=ColorRange.JPEG,
            dst_color_range=stream.color_range,
            interpolation=video.ACCURATE,
        )
        frame.time_base = tick = stream.codec_context.time_base
        frame.pts = self._last = max(round(timing.start / tick), self._last + 1)
        self._durations[frame.pts] = max(round(timing.duration / tick), 1)
        self._encode(frame)

    def finish(self) -> None:
        self._encode(None)
        if self._tracks:
            self._tracks.write_until(math.inf)
        self._container.close()

    def close(self) -> None:
        with self._held, suppress(av.FFmpegError):  # after a fault, which is the one to report
            self._container.close()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        assert self._stream is not None
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, packet.duration)
            if self._tracks:
                self._tracks.write_until(float((packet.dts or 0) * packet.time_base))
            self._container.mux(packet)

    def _begin(self, width: int, height: int, first: Timing) -> av.VideoStream:
        source = self._held.enter_context(video.opened(self._source)) if self._source else None
        original = video.pictures_of(source) if source else None
        rate = video.rate_of(original) if original else 1 / first.duration
        codec, options = self._codec()
        stream: av.VideoStream = self._container.add_stream(codec, rate, options)  # type: ignore[assignment]
        stream.width, stream.height = width, height
        stream.thread_type = "AUTO"  # so that a frame is encoded while the next is computed
        tick = (original.time_base if original else None) or _MILLISECOND
        stream.time_base = stream.codec_context.time_base = 1 / rate if self._format == "avi" else tick
        if self._crf:
            is_wide = original is not None and original.colorspace == _MATRIX_TAGS[Colorspace.BT2020]
            self._matrix = Colorspace.BT2020 if is_wide else video.usual_matrix(width, height)
            stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"  # which halves the colour's sides
            stream.colorspace, stream.color_range = _MATRIX_TAGS[self._matrix], ColorRange.MPEG
        else:
            stream.pix_fmt = "gbrp" if self._format == "webm" else "rgb24"
            stream.colorspace, stream.color_range = _RGB_TAG, ColorRange.JPEG
        if source and original:
            stream.color_primaries, stream.color_trc = original.color_primaries, original.color_trc
            if (aspect := original.sample_aspect_ratio) and aspect != 1:
                stream.codec_context.sample_aspect_ratio = 1 / aspect if self._is_turned() else aspect
            self._tracks = _Tracks(source, self._container, self._path)
        return stream

    def _codec(self) -> tuple[str, dict[str, str]]:
        options = {"crf": str(self._crf)}
        if self._format == "webm":
            return "libvpx-vp9", options | {"b": "0", "cpu-used": "4", "lossless": "0" if self._crf else "1"}
        options["preset"] = "veryfast"  # the default one takes longer than most networks
        if self._format == "avi":
            options["bf"] = "0"  # it has no time stamps by which to reorder frames
        return "libx264" if self._crf else "libx264rgb", options

    def _is_turned(self) -> bool:
        assert self._source is not None
        with video.opened(self._source) as container:
            return next(container.decode(video.pictures_of(container))).rotation % 180 == 90


class _Tracks:
    """Packets are copied where the new container takes their codec. Other sound is encoded again."""

    def __init__(self, source: InputContainer, container: OutputContainer, path: Path) -> None:
        self._container, self._origin = container, video.origin_of(source)
        self._copied: dict[int, Any] = {}  # the new streams, by the numbers of the source's
        self._encoded: dict[int, Any] = {}
        new: Any
        for stream in (*source.streams.audio, *source.streams.subtitles):
            codec = stream.codec_context.codec.canonical_name if stream.codec_context else None
            if codec in container.supported_codecs:
                new = self._copied[stream.index] = container.add_stream_from_template(stream, opaque=True)
            elif codec and isinstance(stream, av.AudioStream) and stream.channels in _LAYOUTS:
                encoder = "libopus" if container.format.name == "webm" else "aac"
                new = container.add_stream(encoder, _SAMPLE_RATE, layout=_LAYOUTS[stream.channels])
                self._encoded[stream.index] = new
            else:
                warnings.warn(f"{path}: this format cannot hold a {stream.type} track, which is left out", stacklevel=1)
                continue
            new.metadata.update({key: stream.metadata[key] for key in ("language", "title") if key in stream.metadata})
        kept = [source.streams[index] for index in (*self._copied, *self._encoded)]
        self._packets = source.demux(kept) if kept else iter(())
        self._reached = -math.inf

    def write_until(self, seconds: float) -> None:
        """Keeps pace with the pictures, so that the container has little to hold back."""
        while self._reached <= seconds and (packet := next(self._packets, None)) is not None:
            index, shift = packet.stream.index, round(self._origin / packet.time_base) if packet.time_base else 0
            if packet.pts is not None:
                packet.pts -= shift
            if packet.dts is not None:
                packet.dts -= shift
                self._reached = float(packet.dts * packet.time_base)
            if index in self._encoded:
                frames: list[Any] = packet.decode()
                if not packet.size:  # the last packet, after which the encoder gives what it has left
                    frames.append(None)
                for frame in frames:
                    self._container.mux(self._encoded[index].encode(frame))
            elif packet.size:
                packet.stream = self._copied[index]
                self._container.mux(packet)

"""Writes animated pictures that loop. Pillow would keep every frame in memory until the last has come."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from itertools import pairwise
from typing import BinaryIO, Protocol

from PIL import GifImagePlugin, Image

from napc.images import marks
from napc.images.raster import Timing
from napc.images.write import Pixels

_SHORTEST_DELAY = 2  # hundredths of a second; viewers show a GIF's shorter frames for a tenth
_WEBP_QUALITY = 95


class Writer(Protocol):
    def add(self, pixels: Pixels, timing: Timing) -> None: ...

    def finish(self) -> None:
        """Completes the file."""

    def close(self) -> None:
        """Releases what it holds, whether the file is complete or not."""


class _Gif(Writer):
    """Each frame has a palette of its own. Beyond 50 frames a second, some are left out so that the speed is kept."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written = 0  # hundredths of a second

    def add(self, pixels: Pixels, timing: Timing) -> None:
        delay = round(100 * (timing.start + timing.duration)) - self._written
        if self._written and delay < _SHORTEST_DELAY:
            return
        delay = max(delay, _SHORTEST_DELAY)
        frame = Image.fromarray(pixels).convert("RGB").quantize()
        if not self._written:
            header, _ = GifImagePlugin.getheader(frame.copy(), info={"loop": 0, "comment": marks.NAME})
            self._file.writelines(header)
        parts = GifImagePlugin.getdata(frame, duration=10 * delay, include_color_table=True)
        self._file.writelines(parts)
        parts.clear()  # Pillow keeps the list until the next full garbage collection
        self._written += delay

    def finish(self) -> None:
        self._file.write(b";")


class _WebP(Writer):
    """The frames wait in a temporary TIFF, from which Pillow takes one at a time."""

    def __init__(self, file: BinaryIO) -> None:
        import tifffile

        self._file, self._waiting = file, tempfile.NamedTemporaryFile()  # noqa: SIM115 (`close` does)
        self._pages = tifffile.TiffWriter(self._waiting.name, bigtiff=True)
        self._ends = [0]  # of the frames, in milliseconds

    def add(self, pixels: Pixels, timing: Timing) -> None:
        photometric = "rgb" if pixels.ndim == 3 else "minisblack"
        self._pages.write(pixels, photometric=photometric, planarconfig="contig", metadata=None)
        self._ends.append(max(round(1000 * (timing.start + timing.duration)), self._ends[-1] + 1))

    def finish(self) -> None:
        self._pages.close()
        durations = [end - start for start, end in pairwise(self._ends)]
        with Image.open(self._waiting.name) as frames:
            frames.save(self._file, "WEBP", save_all=True, duration=durations, quality=_WEBP_QUALITY, exif=marks.exif())

    def close(self) -> None:
        self._pages.close()
        self._waiting.close()


WRITERS: dict[str, Callable[[BinaryIO], Writer]] = {".gif": _Gif, ".webp": _WebP}

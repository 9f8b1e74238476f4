"""What a decoder gives: a page's stored numbers, and what they mean."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Planes = NDArray[np.float32]  # [channel, row, column]
Resolution = tuple[float, float]  # pixels per inch, across and down

MAX_PIXELS = 600_000_000  # of a page; A0 at 600 dpi has 558 million
USUAL_RATE = 25  # frames a second, where nothing says
IS_CAMERA_RAW = "it holds a camera's raw data; develop it, and save it as TIFF or JPEG"
_TRANSPOSED = (5, 6, 7, 8)  # the EXIF orientations that swap rows and columns
_BAND = 1 << 17  # pixels that are converted at a time, so that temporaries stay in the cache


@dataclass(frozen=True)
class Raster:
    samples: NDArray[Any]  # [row, column, sample], any alpha last
    white: int | None  # the largest value; None for floats, which keep their values
    model: Literal["grey", "rgb", "cmyk", "channels"]
    alpha: Literal["straight", "premultiplied"] | None = None
    palette: NDArray[Any] | None = None  # [index, sample]; the fields above then describe its entries
    profile: bytes | None = None  # ICC
    dpi: Resolution | None = None
    seconds: Fraction | None = None  # for which an animation shows it

    def upright(self, orientation: object) -> Raster:
        """Turned and mirrored as this value of the EXIF tag says, without a copy."""
        samples = self.samples
        if orientation in _TRANSPOSED:
            samples = samples.swapaxes(0, 1)
        if orientation in (2, 3, 6, 7):
            samples = samples[:, ::-1]
        if orientation in (3, 4, 7, 8):
            samples = samples[::-1]
        return replace(self, samples=samples, dpi=upright_resolution(self.dpi, orientation))


class StoredPage(NamedTuple):
    """What a file's header says of a page."""

    width: int
    height: int
    decode: Callable[[], Raster]
    is_frame: bool = False  # of an animation


class Timing(NamedTuple):
    """When a frame is shown, in seconds."""

    start: Fraction
    duration: Fraction


def resolution(across: Any, down: Any) -> Resolution | None:
    """None unless both are usable: files hold zeros, fractions of 0/0 and text here."""
    try:
        dpi = float(across), float(down)
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    return dpi if all(1 < value < 1e7 for value in dpi) else None


def upright_resolution(dpi: Resolution | None, orientation: object) -> Resolution | None:
    return (dpi[1], dpi[0]) if dpi and orientation in _TRANSPOSED else dpi


def white_of(samples: NDArray[Any], bits: int) -> int | None:
    """Signed and 32-bit integers are read as unsigned ones of at most 16 bits, where they fit those."""
    if samples.dtype.kind == "f":
        return None
    if samples.dtype.kind not in "iu":
        raise ValueError(f"its samples are {samples.dtype}; save it with floats")
    white = (1 << min(bits, 16)) - 1
    if (samples.dtype.kind == "i" or bits > 16) and (samples.min() < 0 or samples.max() > white):
        raise ValueError(f"its integers do not fit 0 to {white}, so white is unknown; save it with floats")
    return white


def row_bands(height: int, width: int) -> Iterator[slice]:
    rows = max(_BAND // width, 1)
    return (slice(top, top + rows) for top in range(0, height, rows))

"""Decoded pages and frames in a temporary file, so that videos and large folders take disk space and not memory."""

from __future__ import annotations

import mmap
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from napc.images.colour import planes_of
from napc.images.raster import Planes, Raster
from napc_runtime import ArgumentError

_KEPT_FREE = 1 << 30  # bytes of the disk, for the run's own files and everyone else's


class Stored(NamedTuple):
    offset: int
    shape: tuple[int, ...]  # of the samples
    raster: Raster  # with samples of the right type, but none


class Spool:
    """The file has no name, so it goes with the process."""

    def __init__(self, needed: int, what: str) -> None:
        """`needed` is an estimate, in bytes."""
        folder = tempfile.gettempdir()
        if needed > max((free := shutil.disk_usage(folder).free) - _KEPT_FREE, free // 2):
            raise ArgumentError(
                f"{what} needs {needed / 2**30:,.1f} GiB once decoded, and {folder} has {free / 2**30:,.1f} GiB free; "
                "use less of it, or set TMPDIR to a larger disk"
            )
        self._file, self._what = tempfile.TemporaryFile(), what  # noqa: SIM115 (the next line closes it)
        weakref.finalize(self, self._file.close)

    def add(self, raster: Raster) -> Stored:
        samples, offset = np.ascontiguousarray(raster.samples), self._file.tell()
        try:
            self._file.write(samples.data)
            self._file.flush()
        except OSError as error:
            raise ArgumentError(
                f"{self._what}: cannot decode it into {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a larger disk"
            ) from None
        return Stored(offset, samples.shape, replace(raster, samples=np.empty(0, samples.dtype)))

    def read(self, page: Stored, channels: int, rows: slice, columns: slice) -> Planes:
        """The mapping ends with the call, so that the pages which it touched do not add up."""
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            samples = np.ndarray(page.shape, page.raster.samples.dtype, mapped, page.offset)[rows, columns].copy()
        return planes_of(replace(page.raster, samples=samples), channels)


@dataclass(frozen=True)
class Spooled:
    """Stands in for the planes of a page, [C, H, W], or of a clip, [T, C, H, W], until they are converted to an array.

    It takes the two kinds of index that cut examples: `[first:last]` of a clip, and `[..., rows, columns]`, once.
    """

    spool: Spool
    pages: Sequence[Stored]
    channels: int
    ndim: int
    rows: slice | None = None
    columns: slice | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        height, width = self.pages[0].shape[:2]
        sides = len(range(height)[self.rows or slice(None)]), len(range(width)[self.columns or slice(None)])
        return (len(self.pages), self.channels, *sides)[-self.ndim :]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Spooled:
        if isinstance(index, slice):
            return replace(self, pages=self.pages[index])
        _, rows, columns = index
        return replace(self, rows=rows, columns=columns)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        window = self.rows or slice(None), self.columns or slice(None)
        frames = [self.spool.read(page, self.channels, *window) for page in self.pages]
        return np.asarray(np.stack(frames) if self.ndim == 4 else frames[0], dtype)

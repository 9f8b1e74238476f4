"""How a block copies a patch of a tensor into shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from napc.ir.window import Axis, Grid, Window
from napc.schedule.cuda.machine import CHUNK, STAGE_FLOATS
from napc.schedule.storage import FLOAT_BYTES, Storage
from napc.schedule.tiles import divisors
from napc.spec.network import Border, Pair

_ROW_SETUP, _COPY = 12, 2  # instructions for a row of a patch, and for each channel of it
_PATCHES_WITH_INTERIOR = 5  # along each axis, from which enough lie inside to be worth code of their own


class CopyThreads(NamedTuple):
    """The threads that copy at once, by what they cover. Each keeps its column, so it maps that only once."""

    columns: int
    channels: int
    rows: int


@dataclass(frozen=True)
class Stage:
    channels: int
    rows: int
    columns: int  # that are copied
    plane: int  # floats from one channel to the next
    border: Border
    reach: tuple[Pair, Pair]  # how far outside the tensor values are needed
    width: int  # floats in one copy
    share: CopyThreads
    edge_columns: int = 0  # that 16-byte copies leave out: those beyond the border, and the last few before it
    edge_share: CopyThreads | None = None
    has_interior: bool = False  # whether patches that lie wholly inside get code of their own
    place: int | None = None  # in shared memory, if it is copied when the block starts, together with others

    @property
    def pitch(self) -> int:
        return _in_chunks(self.columns)

    @property
    def floats(self) -> int:
        return self.channels * self.plane

    def __str__(self) -> str:
        return f"{self.channels} x {self.rows} x {self.columns} staged in {FLOAT_BYTES * self.width}-byte copies"


def is_aligned(storage: Storage) -> bool:
    """Whether each row of each channel starts at a multiple of 16 bytes."""
    channel, row, column = storage.strides
    return column.value == 1 and (row % CHUNK).value == 0 and (channel % CHUNK).value == 0


def is_copied(border: Border) -> bool:
    """Whether asynchronous copies can fill it, which bring a cell or zeros and scale nothing."""
    return border != "fade" if isinstance(border, str) else border == 0


def is_reused(window: Window) -> bool:
    """Whether staging it is a reason to give a block a patch."""
    overlaps = any(axis.taps > axis.stride > 0 for axis in window.axes)
    scatters = window.axes[1].taps >= window.axes[1].stride > 1  # read directly, a warp would skip columns
    return (overlaps or scatters) and _has_patches(window)


def is_staged(window: Window) -> bool:
    """In a block that has a patch anyway."""
    is_enlarged = window.depth > 1 and any(axis.ratio > 1 for axis in window.axes)
    return is_reused(window) or (is_enlarged and _has_patches(window))


def can_stage(windows: list[Window]) -> bool:
    """Whether a tiled block would bring some of their sources into shared memory."""
    return any(is_reused(w) and w.axes[0].span * w.axes[1].span <= STAGE_FLOATS for w in windows)


def _has_patches(window: Window) -> bool:
    return all(axis.taps for axis in window.axes) and window.span in (None, (0, window.channels))


def _in_chunks(floats: int) -> int:
    return ceil(floats / CHUNK) * CHUNK


def sources_along(axis: Axis, cells: int) -> int:
    return (axis.stride * (cells - 1) + axis.ratio - 1) // axis.ratio + axis.span


def stage_patch(
    axes: tuple[Axis, Axis],
    cells: Pair,
    channels: int,
    source: Grid,
    border: Border,
    reach: tuple[Pair, Pair],
    aligned: bool,
    threads: int,
    bank: Pair = (0, CHUNK),
) -> Stage:
    """The sources of a patch of `cells`. Channels lie `bank[0]` floats apart, modulo `bank[1]`."""
    (rows, columns), across = map(sources_along, axes, cells), axes[1]
    width = CHUNK if aligned and is_copied(border) else 1
    edge = 0
    if width == CHUNK:
        starts_alike = across.stride * cells[1] % (CHUNK * across.ratio) == 0
        columns = _in_chunks(columns + (across.offset % CHUNK if starts_alike else CHUNK - 1))
        ragged = (source.columns % CHUNK).value
        if ragged != 0 or border not in (0, "wrap"):  # else the border copies whole chunks
            edge = sum(reach[1]) + (CHUNK - 1 if ragged is None else ragged)
    plane = rows * _in_chunks(columns)
    plane += (bank[0] - plane) % bank[1]
    sides = zip(source.extents, (rows, columns), strict=True)
    has_interior = width == CHUNK and all(
        whole.value is None or whole.value >= _PATCHES_WITH_INTERIOR * side for whole, side in sides
    )
    share = _share(columns // width, channels, rows, threads)
    edge_share = _share(edge, channels, rows, threads) if edge else None
    return Stage(channels, rows, columns, plane, border, reach, width, share, edge, edge_share, has_interior)


def stage_window(
    window: Window,
    grid: Grid,
    cells: Pair,
    channels: int,
    aligned: bool,
    threads: int,
    most: int,
    bank: Pair = (0, CHUNK),
) -> Stage | None:
    """For a block of so many `cells` and `channels`, with as many source channels at once as fit into `most` floats.
    None if the block reads it directly."""
    if not is_staged(window):
        return None
    assert window.source is not None
    rest = window.source.grid, window.source.border, window.reach(grid), aligned, threads, bank
    room = most // stage_patch(window.axes, cells, 1, *rest).plane
    if window.span:  # each channel reads its own, so all of the block's have to be there
        count = min(channels, window.channels)
        fitting = [count] if count <= room and window.channels % count == 0 else []
    else:
        fitting = divisors(window.depth, room)
    return stage_patch(window.axes, cells, fitting[-1], *rest) if fitting else None


@lru_cache(1024)
def _share(columns: int, channels: int, rows: int, threads: int) -> CopyThreads:
    across = min(columns, threads)
    groups = divisors(channels, threads // across)
    shares = (CopyThreads(across, n, min(threads // (across * n), rows)) for n in groups)
    return min(shares, key=lambda share: ceil(rows / share.rows) * (_ROW_SETUP + _COPY * channels // share.channels))

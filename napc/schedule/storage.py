"""Where the values of a tensor lie."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from napc.ir.index import Index, Int, round_up
from napc.ir.window import Grid
from napc.schedule.analysis import NO_HALO, Halo
from napc.schedule.history import Slots
from napc.schedule.layout import ChannelOrder
from napc.spec.network import Pair

FLOAT_BYTES, DOUBLE_BYTES, INT_BYTES = 4, 8, 4
Strides = tuple[Int, Int, Int]  # between channels, rows and columns


def strides_of(order: ChannelOrder, channels: Index, rows: Index, columns: Index) -> Strides:
    extents, strides, stride = {"c": channels, "h": rows, "w": columns}, {}, Int(1)
    for axis in reversed(order):
        strides[axis], stride = stride, stride * extents[axis]
    return strides["c"], strides["h"], strides["w"]


@dataclass(frozen=True)
class Storage:
    """Sizes are those of one step of one example, in cells: floats, or vectors where lanes hold examples."""

    grid: Grid
    channels: int
    order: ChannelOrder
    slots: Slots
    halo: Halo = NO_HALO  # that is stored around it
    room: Pair = (0, 0)  # columns left and right: the widest halo on its grid, whose tensors so share their strides
    alignment: int = 1  # of each row's first column
    stack_rows: Int | None = None  # in a sweep: of all the tensors and steps that share its buffer

    @cached_property
    def _extents(self) -> tuple[Int, Int]:
        columns = round_up(self.room[0], self.alignment) + round_up(self.grid.columns + self.room[1], self.alignment)
        rows = self.grid.rows + sum(self.halo[0])
        return rows if self.stack_rows is None else self.stack_rows, columns

    @property
    def pitch(self) -> Int:
        """The columns of a row, with its halo and padding."""
        return self._extents[1]

    @cached_property
    def strides(self) -> Strides:
        return strides_of(self.order, self.channels, *self._extents)

    @cached_property
    def origin(self) -> Int:
        """Of channel 0 at row 0, column 0."""
        return self.halo[0][0] * self.strides[1] + round_up(self.room[0], self.alignment) * self.strides[2]

    @cached_property
    def size(self) -> Int:
        return self.channels * self._extents[0] * self._extents[1]

    @property
    def total_size(self) -> Int:
        """Of all slots."""
        return self.slots.count * self.size

    @cached_property
    def geometry(self) -> Hashable:
        """What a function that is given one step has to know of it."""
        return self.order, self.halo, self.room

    def __str__(self) -> str:
        halo = "" if self.halo == NO_HALO else ", halo of {} rows and {} columns".format(*map(list, self.halo))
        return f"{self.order}, {self.slots}{halo}"

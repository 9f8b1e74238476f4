"""The calls around an update on the CPU that set and test the flags of schedule/cpu/zero_rows.py."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import or_

from napc.ir.index import Int, minimum
from napc.ir.program import Update
from napc.ir.window import Tensor
from napc.kernel.builder import Builder
from napc.kernel.names import identifier
from napc.kernel.tree import Apply, Pointer, Type, Value, apply_index
from napc.schedule.cpu.schedule import CpuSchedule

Work = Callable[[Int, Int], None]  # calls operations on the rows of tiles from one to before another


class Flags:
    """`known` names a size in the step's function, and `cells` gives a tensor there, at a lag or in its first slot."""

    def __init__(
        self,
        b: Builder,
        schedule: CpuSchedule,
        known: Callable[[str, Int], Int],
        cells: Callable[[Tensor, int | None], Pointer],
    ) -> None:
        self.b, self.schedule, self.known, self.cells = b, schedule, known, cells
        self.zero_rows = schedule.memory.zero_rows

    def plane(self, tensor: Tensor, lag: int | None) -> Value:
        storage, layer = self.schedule.storage[tensor], identifier(tensor.grid.layer)
        sizes = {"channel_stride": storage.strides[0], "row_stride": storage.strides[1]}
        sizes |= {"rows": tensor.grid.rows, "columns": tensor.grid.columns}
        named = (self.known(f"{layer}_{name}", size) for name, size in sizes.items())
        halo = map(Int, (*storage.halo[0], storage.room[0], storage.halo[1][1]))
        return Apply("plane_of", (self.cells(tensor, lag), Int(tensor.channels), *named, *halo), Type.PLANE)

    def forget(self) -> Callable[[], None]:
        """Memory comes with any flags."""
        stored = ((tensor, self.schedule.storage[tensor]) for tensor in self.zero_rows.flagged)
        calls = [
            (self.plane(tensor, None), self.known("slots", each.slots.count), self.known("size", each.size))
            for tensor, each in stored
        ]

        def work() -> None:
            for arguments in calls:
                self.b.call("forget_flags", *arguments)

        return work

    def around(self, update: Update) -> Callable[[Work, Int, Int], None]:
        """What does an update's work on some rows of tiles, skipping and flagging rows of zeros."""
        b, height = self.b, self.schedule.updates[update].tile.rows
        written = [self.plane(tensor, 0) for tensor in update.tensors if tensor in self.zero_rows.flagged]
        if not written:
            return lambda work, begin, end: work(begin, end)
        rows = self.known(f"{identifier(update.grid.layer)}_rows", update.grid.rows)
        read = self.zero_rows.sources.get(update, ())
        sources = [(self.known("is_read", s.condition), self.plane(s.tensor, s.lag), s) for s in read if s.tensor]
        reads_arrays = [self.known("is_read", source.condition) for source in read if not source.tensor]

        def on_rows(function: str, begin: Int, end: Int) -> None:
            for plane in written:
                b.call(function, plane, begin * height, minimum(end * height, rows))

        def flagging(work: Work, begin: Int, end: Int) -> None:
            work(begin, end)
            on_rows("flag_rows", begin, end)

        def skipping(work: Work, begin: Int, end: Int) -> None:
            with b.loop("tile_y", begin, end) as y:
                found = (
                    apply_index("has_values", is_read, plane, y * height - s.above, (y + 1) * height + s.below)
                    for is_read, plane, s in sources
                )
                has_work = reduce(or_, reads_arrays + [b.let_index("is_live", each) >= 1 for each in found])
                with b.when(has_work):
                    flagging(work, y, y + 1)
                with b.when(~has_work):
                    on_rows("clear_rows", y, y + 1)

        return skipping if sources else flagging

"""An update whose cells are computed one at a time, each seeing those before it (section 4.3.3)."""

from __future__ import annotations

from napc.codegen.contraction import Place
from napc.codegen.loops import build_update
from napc.codegen.target import Cell, Target
from napc.codegen.tiles import Tile
from napc.ir.index import Int, variable
from napc.ir.program import Update


def build_ordered(target: Target, update: Update, scratch: str) -> None:
    """`scratch` points to room for one integer a cell. Until the update ends, its frame is the last step's."""
    w, (tensor,), (rows, columns) = target.w, update.tensors, update.grid.extents
    before = target.view(tensor, 1)
    with w.loop("y", 0, rows) as y, w.loop("x", 0, columns) as x:
        target.write(tensor, Cell(Int(0), Int(0), 1, y, x), target.broadcast(before.at(0, y, x)))
    target.fill_frame(tensor, Int(0), rows)
    if update.order == "activity":
        w.line(f"int *ranking = (int *)({scratch});")
        plane = f"{before.pointer}, {columns}, {before.strides[1]}, {before.strides[2]}"
        w.line(f"rank_cells(ranking, {rows * columns}, {plane});")
    with w.loop("place", 0, rows * columns) as place:
        if update.order == "activity":
            place = variable(w.constant("const idx", "ranked", f"ranking[{place}]"))
        x, y = w.unflatten(place, column=columns, row=rows)
        build_update(target, update, Tile(unroll=False), Place(Int(0), y, x))

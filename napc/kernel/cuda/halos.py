"""A pointwise update over a block's patch and its halo, from and to shared memory."""

from __future__ import annotations

from napc.ir.index import Int, index
from napc.ir.program import Update
from napc.kernel.access import Cell, name_of
from napc.kernel.cuda.access import CudaAccess
from napc.kernel.cuda.staging import PatchCopy, finish_copies
from napc.kernel.pointwise import Pointwise
from napc.kernel.tree import Literal, Local, Type, apply
from napc.schedule.cuda.halos import HaloUpdate
from napc.schedule.cuda.machine import CHUNK


def build_halo_update(access: CudaAccess, update: Update, chosen: HaloUpdate) -> None:
    b, patch, patches, (tensor,) = access.b, access.patch, chosen.patches, update.tensors
    assert patch and patches
    extents, threads = access.extents(update.grid), access.schedule.threads
    sources = dict.fromkeys((source, read.lag) for source, read in update.reads)
    corner = patch.row + patches.corner[0], patch.column + patches.corner[1]
    for stage in chosen.stages:
        alike = [source for source in sources if source[0].channels == stage.channels]
        copies = [(access.view(*source), access.shared_view(*source).pointer) for source in alike]
        PatchCopy(b, stage, copies, extents, Int(0), *corner, patch.thread, threads).build()
    finish_copies(b)

    # Rows follow each other without a gap, so the patch counts as one long row.
    stage, result = patches.stage, access.shared_view(tensor, 0)
    _, top, left = result.origin
    with b.loop("chunk", patch.thread, stage.rows * stage.pitch // CHUNK, threads, unroll_by=1) as chunk:
        access.chunk = CHUNK * chunk + left
        with b.loop("k", 0, update.channels, unroll_by=1) as k:
            values = b.declare(f"{name_of(tensor)}_chunk", CHUNK)
            with b.loop("x", 0, CHUNK, unroll=True) as x:
                cell = Cell(k, Int(0), 1, index(top), access.chunk + x)
                value = Pointwise(access, cell, name_of(tensor), update.roots, lambda _: None).value(update.roots[0])
                if not isinstance(tensor.border, str):
                    across, down = b.unflatten(chunk, chunk_x=stage.pitch // CHUNK, chunk_y=stage.rows)
                    inside = _within(down + top, extents[0]) & _within(CHUNK * across + x + left, extents[1])
                    value = apply("select", inside, value, Literal(tensor.border))
                b.assign(values(x), value)
            b.call("store_4", result.at(k, top, access.chunk), Local(values.name, Type.REAL))


def _within(position: Int, cells: Int) -> Int:
    return (position >= 0) & (position < cells)

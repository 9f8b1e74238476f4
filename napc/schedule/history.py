"""Which steps of each tensor are kept, and in which slot.

Time is cut into segments. Going forward, only the last step of each survives; going back, a segment is
computed again from there. With one segment, nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from napc.ir.index import TRUE, Int, isqrt, minimum, select, variable
from napc.ir.program import STEPS, Program, WeightGradient
from napc.ir.window import Tensor
from napc.schedule.layout import Layout

SEGMENT = variable("segment")  # steps in a segment
MEMORY = variable("memory")  # bytes that the device can spare
# For the backward pass: the last step of each segment; those and all of the present one; or the latter alone.
Kept = Literal["checkpoints", "activities", "errors"]


@dataclass(frozen=True)
class Slots:
    """The steps of a tensor that exist at once."""

    depth: int  # the latest ones, for the reads within its own pass
    kept: Kept | None = None
    varies: Int = TRUE  # where this is false, it is computed once
    has_start: bool = False  # step 0 has an update of its own

    @property
    def outlives_its_pass(self) -> bool:
        return self.kept in ("activities", "errors")

    @property
    def within_pass(self) -> Slots:
        return replace(self, kept=None)

    @property
    def count(self) -> Int:
        return _count(self)

    def of(self, t: Int) -> Int:
        return _slot(self, t)

    def __str__(self) -> str:
        text = "1 slot" if self.depth == 1 else f"{self.depth} slots"
        if self.kept:
            text += f" and {self.kept}"
        return text if self.varies == TRUE else f"{text} if {self.varies.bare()}"


@lru_cache(256)
def _count(slots: Slots) -> Int:
    count = Int(slots.depth)
    if slots.kept == "errors":
        count = SEGMENT + 2
    elif slots.kept:
        count = (SEGMENT - 1 if slots.kept == "activities" else count) + STEPS // SEGMENT + 1
    return select(slots.varies, count, 2 if slots.has_start else 1)


@lru_cache(1024)
def _slot(slots: Slots, t: Int) -> Int:
    slot = t % slots.depth
    if slots.kept == "errors":
        slot = t % (SEGMENT + 2)
    elif slots.kept:
        ring, within = (SEGMENT - 1, t % SEGMENT - 1) if slots.kept == "activities" else (Int(slots.depth), slot)
        slot = select((t % SEGMENT).equals(0), ring + t // SEGMENT, within)
    return select(slots.varies, slot, minimum(t, 1) if slots.has_start else 0)


def keep_history(
    program: Program, depth: Mapping[Tensor, int], deferred: Collection[WeightGradient]
) -> dict[Tensor, Slots]:
    """`deferred` weight gradients run once for each segment, after its steps, and so need all of its errors."""
    forward = {tensor for update in program.forward for tensor in update.tensors}
    started = {tensor for update in program.forward if update.is_start for tensor in update.tensors}
    kept: dict[Tensor, Kept] = {}
    if program.backward:
        kept |= dict.fromkeys(started, "checkpoints")
        kept |= {tensor: "errors" for gradient in deferred for tensor, _ in gradient.reads}
        going_back = program.backward + program.weight_gradients
        kept |= {tensor: "activities" for op in going_back for tensor, _ in op.reads if tensor in forward}
    return {
        tensor: Slots(depth[tensor], kept.get(tensor), program.varies.get(tensor, TRUE), tensor in started)
        for tensor in program.tensors
    }


def memory_limit(layout: Layout) -> Int:
    return MEMORY if layout.memory is None else minimum(MEMORY, layout.memory)


def segment_length(layout: Layout, needed: Int, limit: Int | None = None) -> Int:
    """All steps if the `needed` bytes allow it; else their square root, which takes the least memory."""
    if layout.history is not None:
        return minimum(STEPS, layout.history)
    limit = memory_limit(layout) if limit is None else limit
    return select(needed.substitute({"segment": STEPS}) <= limit, STEPS, isqrt(STEPS))

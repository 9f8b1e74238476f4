"""Which steps of each tensor are kept, in which slot, and how the others come back for the backward pass.

Time is cut into segments. Going forward, only the last step of each survives; going back, a segment is
computed again from there. With one segment, nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from napc.ir.index import Index, Int, ceil_div, isqrt, minimum, select, variable
from napc.ir.program import STEPS, Program, WeightGradient
from napc.ir.window import Tensor
from napc.schedule.layout import Layout

SEGMENT = variable("segment")  # steps in a segment
MEMORY = variable("memory")  # bytes that the device can spare


class History:
    def __init__(self, program: Program, depth: Mapping[Tensor, int], deferred: Collection[WeightGradient]) -> None:
        """`deferred` weight_gradients run once for each segment, after its steps, and so need all of its errors."""
        self.depth, self.varies = depth, program.varies
        forward = {tensor for update in program.forward for tensor in update.tensors}
        self.started = {tensor for update in program.forward if update.is_start for tensor in update.tensors}
        self.activities = forward & {t for op in program.backward + program.weight_gradients for t, _ in op.reads}
        self.errors = {tensor for correlation in deferred for tensor, _ in correlation.reads} - forward
        self.checkpoints = self.started | self.activities if program.backward else set()

    def outlives_its_pass(self, tensor: Tensor) -> bool:
        return tensor in self.activities or tensor in self.errors

    def slots(self, tensor: Tensor, passing: bool = False) -> Int:
        """How many steps are stored; if `passing`, only for the reads within the tensor's own pass."""
        count = Int(self.depth[tensor])
        if tensor in self.errors and not passing:
            count = SEGMENT + 2
        elif tensor in self.checkpoints and not passing:
            count = (SEGMENT - 1 if tensor in self.activities else count) + STEPS // SEGMENT + 1
        return select(self.varies.get(tensor, Int(1)), count, 1 + (tensor in self.started))

    def slot(self, tensor: Tensor, t: Int, passing: bool = False) -> Int:
        depth = self.depth[tensor]
        slot = t % depth
        if tensor in self.errors and not passing:
            slot = t % (SEGMENT + 2)
        elif tensor in self.checkpoints and not passing:
            ring, within = (SEGMENT - 1, t % SEGMENT - 1) if tensor in self.activities else (Int(depth), slot)
            slot = select((t % SEGMENT).equals(0), ring + t // SEGMENT, within)
        return select(self.varies.get(tensor, Int(1)), slot, minimum(t, 1) if tensor in self.started else 0)


def memory_limit(layout: Layout) -> Int:
    return MEMORY if layout.memory is None else minimum(MEMORY, layout.memory)


def segment_length(layout: Layout, needed: Int) -> Int:
    """All steps if the `needed` bytes allow it; else their square root, which takes the least memory."""
    if layout.history is not None:
        return minimum(STEPS, layout.history)
    return select(needed.substitute({"segment": STEPS}) <= memory_limit(layout), STEPS, isqrt(STEPS))


class Control(Protocol):
    """Where the order of work is written: into C, or into a launch plan."""

    def loop(self, hint: str, begin: Index, end: Index) -> AbstractContextManager[Int]: ...
    def when(self, condition: Int) -> AbstractContextManager[None]: ...
    def let(self, hint: str, value: Int) -> Int: ...


Pass = Callable[[Int, Int], None]  # runs the steps from the first to the last, inclusive


def drive(control: Control, program: Program, forward: Pass, backward: Pass) -> None:
    if not program.backward:
        forward(Int(0), STEPS)
        return
    segments = control.let("segments", ceil_div(STEPS, SEGMENT))
    with control.loop("visit", 0, 2 * segments - 1) as visit:
        part = control.let("part", minimum(visit, 2 * segments - 2 - visit))
        first = control.let("first_step", part * SEGMENT + minimum(part, 1))
        last = control.let("last_step", minimum((part + 1) * SEGMENT, STEPS))
        forward(first, last)
        with control.when(visit >= segments - 1):
            backward(first, last)

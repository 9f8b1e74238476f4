"""Which tensors hold the state between the calls of a stream on the CPU."""

from __future__ import annotations

from collections import Counter

from napc.ir.window import Tensor, Window
from napc.schedule.cpu.schedule import CpuSchedule


def states_in_place(schedule: CpuSchedule) -> list[Tensor]:
    """In the order of the caller's arrays. None at all unless each lies whole in a buffer of its own."""
    program, homes = schedule.program, schedule.memory.homes
    returned = [pair for update in program.forward if update.returns_state for pair in update.stores.items()]
    returned.sort(key=lambda pair: pair[0].number)  # type: ignore[union-attr]
    tensors = [value.source for _, value in returned if isinstance(value, Window) and value.is_aligned and value.source]
    sharing = Counter(homes.values())
    is_apart = len(set(tensors)) == len(returned) and all(sharing[homes[tensor]] == 1 for tensor in tensors)
    return tensors if is_apart and schedule.kind != "sweep" and not program.backward else []

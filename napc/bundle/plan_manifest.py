"""A plan's part of the manifest: its arguments, buffers and launches, with sizes as Python expressions."""

from __future__ import annotations

from math import lcm
from typing import Any

from napc.ir.index import Int, variable
from napc.ir.program import T
from napc.kernel.module import Module
from napc.kernel.tree import Body, For, If, Launch, Let, Statement
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cpu.states import states_in_place
from napc.schedule.order import spread


def plan_manifest(module: Module, shared: int) -> dict[str, Any]:
    return {
        "pointers": [pointer.name for pointer in module.pointers],
        "integers": list(module.integers),
        "launch_tensors": module.launch_tensors,
        "launch_integers": module.launch_integers,
        "derived": [[name, _python(value)] for name, value in module.derived.items()],
        "buffers": [[name, _python(size)] for name, size in module.buffers.items()],
        "transformed": module.transformed,
        "zeroed": module.zeroed,
        "shared": shared,
        "steps": _steps(module.launches),
        **(_on_cpu(module.schedule, module) if isinstance(module.schedule, CpuSchedule) else {}),
    }


def _on_cpu(schedule: CpuSchedule, module: Module) -> dict[str, Any]:
    """What the runtime needs to keep a stream's state in place, and to run a large image in pieces."""
    program, found = schedule.program, dict[str, Any]()
    names = {value: variable(name) for name, value in module.derived.items()}

    def known(size: Int) -> Int:
        return names.get(size, size)

    for tensor in states_in_place(schedule):
        storage = schedule.storage[tensor]
        place = {
            "buffer": module.symbols[tensor],
            "group": schedule.group,
            "start": _python(known(storage.origin) + storage.slots.of(T) * known(storage.size)),
            "strides": [_python(known(n)) for n in (schedule.memory.team_cells[tensor], *storage.strides)],
        }
        found.setdefault("states", []).append(place)
    is_local = not (program.backward or program.has_globals or program.draws or any(u.order for u in program.forward))
    if is_local and any(tensor.border == "wrap" for tensor in program.tensors):  # the others can be swept
        unit = lcm(*(update.grid.scale or 1 for update in program.forward))
        found["reach"] = {"unit": unit, "pixels": [list(spread(program.forward, axis)) for axis in (0, 1)]}
    return found


def _python(value: Int) -> str:
    return value.bare("python")


def _steps(body: Body) -> list[dict[str, Any]]:
    return [_step(statement) for statement in body]


def _step(statement: Statement) -> dict[str, Any]:
    match statement:
        case Launch(kernel, blocks, threads, shared, tensors, integers):
            return {
                "launch": kernel,
                "blocks": _python(blocks),
                "threads": _python(threads),
                "shared": shared,
                "tensors": [[tensor.name, _python(tensor.offset)] for tensor in tensors],
                "integers": [*map(_python, integers)],
            }
        case For(name, begin, end):
            return {"for": name, "from": _python(begin), "to": _python(end), "do": _steps(statement.body)}
        case If(condition, body):
            return {"if": _python(condition), "do": _steps(body)}
        case Let(name, Int() as value):
            return {"let": name, "be": _python(value)}
    raise AssertionError(f"a host cannot do {statement}")

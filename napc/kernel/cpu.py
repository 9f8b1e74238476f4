"""Builds a CPU module: one kernel, in which each team takes its examples through the steps."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from napc.ir.index import TRUE, Int, maximum, minimum, variable
from napc.ir.program import STEPS, Operation, T, Update
from napc.kernel.access import Own, StepOf
from napc.kernel.builder import Builder
from napc.kernel.cpu_operations import BEGIN, END, build_operation, tile_rows
from napc.kernel.module import CALL, Module, ModuleBuilder, segments
from napc.kernel.names import identifier
from napc.kernel.ranges import Facts
from napc.kernel.tree import AddressOf, Apply, Function, Launch, Literal, Local, Operand, Pointer, Return, Store, Type
from napc.schedule.cpu import BAND, MEMBERS, SWEEP_STEPS, TEAMS, CpuSchedule, pixel_rows
from napc.schedule.cpu_machine import CACHE_LINE_PAIR
from napc.schedule.schedule import BATCH
from napc.schedule.storage import DOUBLE_BYTES, Storage

BARRIERS = "barriers"  # the one buffer that kernels expect to find as they left it, and at first all zero
_TEAM, _CREW = variable("team"), Pointer("crew", Type.TEAM, const=True)
_OWN = ("team", "example", "t", "first_step", "last_step")  # what a step knows beyond the call's sizes


def build_cpu(schedule: CpuSchedule) -> Module:
    module, program = ModuleBuilder(schedule), schedule.program
    module.kernels["napc_main"] = dict.fromkeys(program.operations)
    module.from_call(TEAMS * MEMBERS)
    module.buffers[BARRIERS] = CACHE_LINE_PAIR * TEAMS * (MEMBERS + 2)
    launches = [Launch(module.add(_main(module, schedule)), TRUE, TEAMS * MEMBERS)]
    if program.backward:
        module.buffers["partials"] = DOUBLE_BYTES * TEAMS * MEMBERS * module.partials
        launches.append(Launch("napc_reduce", TRUE, TRUE))
    return module.finish(tuple(launches))


def _main(module: ModuleBuilder, schedule: CpuSchedule) -> Function:
    b, known, program = Builder("call", "thread"), module.from_call, schedule.program
    team = b.let("team", variable("thread") // known(MEMBERS))
    joined = module.field(Pointer(BARRIERS, Type.INT)), team, variable("thread") % known(MEMBERS), known(MEMBERS)
    crew = b.let_value("crew", Apply("team_of", joined, Type.TEAM))
    assert isinstance(crew, Local)

    def run(step: str, *times: Int) -> None:
        with b.when(b.let_index("stopped", Apply("is_stopped", (module.field(_STOP),), Type.IDX))):
            b.add(Return())
        b.call(step, CALL, AddressOf(crew), team, example, *times)

    if program.backward:
        with b.phase(AddressOf(crew)) as member, b.loop("i", 0, module.partials) as i:
            b.add(Store(_partials(module, member).plus(i), Literal(0.0)))
    with b.loop("example", team * schedule.group, known(BATCH), known(TEAMS) * schedule.group) as example:
        for is_forward, first, last in segments(b, program, known):
            if schedule.kind == "sweep":
                together = known(SWEEP_STEPS)
                travel = known(module.size("sweep_rows", _travel(schedule)))
                with (
                    b.loop("lead", first, last + 1, together) as lead,
                    b.loop("front", 0, travel, known(BAND)) as front,
                    b.loop("t", lead, minimum(lead + together, last + 1)) as t,
                ):
                    run(_Step(module, schedule).sweep(), t, front - schedule.orders[0].period * (t - lead))
            elif is_forward:
                with b.loop("t", first, last + 1) as t:
                    run(_Step(module, schedule).forward(), t)
            else:
                with b.loop("back", 0, last - first + 1) as back:
                    run(_Step(module, schedule).backward(), last - back)
                if any(own.deferred for own in schedule.gradients.values()):
                    run(_Step(module, schedule).deferred(), first, last)
    parameters = CALL, Local("thread", Type.IDX)
    return Function("napc_main", ("One thread's share of a call.",), parameters, b.body, role="kernel")


_STOP = Pointer("stop", Type.INT, const=True)


def _partials(module: ModuleBuilder, member: Int) -> Pointer:
    share = _TEAM * module.from_call(MEMBERS) + member
    return module.field(Pointer("partials", Type.PARTIAL, share * module.partials))


def _travel(schedule: CpuSchedule) -> Int:
    """The rows that a sweep's front passes until its last update has left the image."""
    order = schedule.orders[0]
    tallest = max((update.grid.scale or 1) * own.tile.rows for update, own in schedule.updates.items())
    return pixel_rows(schedule.analysis) + max(order.delay.values()) + order.period * SWEEP_STEPS + tallest


class _Step:
    """Builds a function that calls operations, and works out their arguments for them."""

    def __init__(self, module: ModuleBuilder, schedule: CpuSchedule) -> None:
        self.module, self.schedule = module, schedule
        self.b = Builder("call", "crew", "front", *_OWN)
        self.facts = Facts({}, ()).assuming((T >= 0) & (T <= STEPS))
        self.known, self.offset = cache(self._known), cache(self._offset)

    def _known(self, hint: str, value: Int) -> Int:
        if value.variables.isdisjoint(_OWN):
            return self.module.from_call(self.module.size(hint, value))
        return self.b.let(hint, self.module.from_call(self.facts.simplify(value), *_OWN))

    def _offset(self, storage: Storage, lag: int | None) -> Int:
        layer = identifier(storage.grid.layer)
        slot = _TEAM * self.known("slots", storage.slots.count)
        if lag is not None:
            slot += self.known("slot", storage.slots.of(T - lag))
        size, origin = self.known(f"{layer}_size", storage.size), self.known(f"{layer}_origin", storage.origin)
        return self.b.let(f"{layer}_at", slot * size + origin)

    def invoke(self, operation: Operation) -> tuple[str, list[Operand]]:
        """Whatever depends on who does the work is left open."""
        module, layer = self.module, identifier(operation.grid.layer)

        def bind(name: str, argument: Any) -> Operand:
            match argument:
                case StepOf(tensor, lag):
                    offset = self.offset(self.schedule.storage[tensor], lag)
                    return module.field(Pointer(module.symbols[tensor], Type.CELL, offset))
                case Own.WEIGHTS, offset:
                    return module.field(Pointer("weights", Type.FLOAT, Int(offset), const=True))
                case Own.PARTIALS, offset:
                    return _partials(module, variable("member")).plus(offset)
                case Own.RANKING, _:
                    assert isinstance(operation, Update)
                    cells = self.known(f"{layer}_cells", operation.grid.rows * operation.grid.columns)
                    return module.field(Pointer(module.symbols[operation], Type.INT, _TEAM * cells))
                case Pointer():
                    return module.field(argument)
            return argument if argument in (BEGIN, END) else self.known(f"{layer}_{name}", argument)

        return module.invoke(operation, partial(build_operation, self.schedule, operation), bind)

    def call(self, function: str, arguments: list[Operand], begin: Operand, end: Operand) -> None:
        rows: dict[Operand, Operand] = {BEGIN: begin, END: end}
        self.b.call(function, *(rows.get(a, a) if isinstance(a, Int) else a for a in arguments))

    def in_one_phase(self, operations: Iterable[Operation], always: bool = False) -> None:
        """Each member does its share of each operation's rows."""
        b, calls = self.b, []
        for operation in operations:
            rows = self.known(f"{identifier(operation.grid.layer)}_tiles", tile_rows(self.schedule, operation))
            calls.append((TRUE if always else self.known("runs", operation.active), rows, self.invoke(operation)))
        if not calls:
            return
        alone = calls[0][0] if len(calls) == 1 else TRUE
        with b.when(alone), b.phase(_CREW) as member:
            for runs, rows, (function, arguments) in calls:
                with b.when(TRUE if runs == alone else runs):
                    begin, end = (Apply("share_start", (_CREW, rows, m), Type.IDX) for m in (member, member + 1))
                    self.call(function, arguments, begin, end)

    def finish(self, name: str, comment: str, *times: str) -> str:
        numbers = (Local(own, Type.IDX) for own in ("team", "example", *times))
        parameters: tuple[Local | Pointer, ...] = CALL, _CREW, *numbers
        return self.module.add(replace(self.b.function(name, comment), parameters=parameters, role="driver"))

    def forward(self) -> str:
        for update in self.schedule.program.forward:
            self.in_one_phase([update])
        return self.finish("step_forward", "One step of the forward pass.", "t")

    def backward(self) -> str:
        for update in self.schedule.program.backward:
            self.in_one_phase([update])
        self.in_one_phase(gradient for gradient, own in self.schedule.gradients.items() if not own.deferred)
        return self.finish("step_back", "One step of the backward pass.", "t")

    def deferred(self) -> str:
        self.in_one_phase((gradient for gradient, own in self.schedule.gradients.items() if own.deferred), always=True)
        comment = "The weight gradients that go over all steps of a segment."
        return self.finish("sum_segment", comment, "first_step", "last_step")

    def sweep(self) -> str:
        """Each update runs the tiles that end within a band of pixel rows. A member owns the same rows at every
        step, a part of each multiple of the band, so that they stay in its caches; the band overlaps two of those."""
        b, band, members = self.b, self.known("band", BAND), self.known("members", MEMBERS)
        for update, delay in self.schedule.orders[0].delay.items():
            count = self.known(f"{identifier(update.grid.layer)}_tiles", tile_rows(self.schedule, update))
            height = self.schedule.updates[update].tile.rows * (update.grid.scale or 1)
            runs, (function, arguments) = self.known("runs", update.active), self.invoke(update)
            with b.when(runs):
                top, bottom = (
                    b.let(n, maximum(variable("front") - delay + a, 0)) for n, a in (("top", 0), ("bottom", band))
                )
                with (
                    b.when(top // height < minimum(bottom // height, count)),
                    b.phase(_CREW) as member,
                    b.loop("multiple", top // band, top // band + 2) as multiple,
                ):
                    start, stop = (multiple * band + band * m // members for m in (member, member + 1))
                    begin = b.let("begin", maximum(start, top) // height)
                    end = b.let("end", minimum(minimum(stop, bottom) // height, count))
                    with b.when(begin < end):
                        self.call(function, arguments, begin, end)
        return self.finish(
            "step_band", "One step of the forward pass, on the rows just behind the front.", "t", "front"
        )

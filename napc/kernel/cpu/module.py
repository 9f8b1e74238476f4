"""Builds a CPU module: one kernel, in which each team takes its examples through the steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from napc.ir.index import Int, maximum, minimum, select, variable
from napc.ir.program import IN_PLACE, STEPS, Operation, Update
from napc.kernel.builder import Builder
from napc.kernel.cpu import winograd, winograd_rows
from napc.kernel.cpu.access import PIECE_EDGES
from napc.kernel.cpu.bfloat16 import build_weight_pairs, paired_size
from napc.kernel.cpu.steps import Step, partials_of
from napc.kernel.module import BARRIERS, CALL, Module, ModuleBuilder, segments
from napc.kernel.packing import PackedWeights
from napc.kernel.tree import (
    AddressOf,
    Apply,
    Function,
    Launch,
    Let,
    Literal,
    Local,
    Operand,
    Pointer,
    Return,
    Store,
    Type,
    apply_index,
)
from napc.schedule.cpu.machine import CACHE_LINE_PAIR
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cpu.states import states_in_place
from napc.schedule.cpu.sweep import BAND, SLABS, SLIDE_ROWS, SLIDES, STRIPS, SWEEP_STEPS, Cut
from napc.schedule.cpu.teams import MEMBERS, TEAMS
from napc.schedule.schedule import BATCH
from napc.schedule.storage import DOUBLE_BYTES, FLOAT_BYTES
from napc_runtime.launch import PREPARE, STEPS_DONE

_STOP = Pointer("stop", Type.INT, const=True)
_PARAMETERS = CALL, Local("thread", Type.IDX)
# For each update that needs its weights in another form: how many floats that takes, and what builds it.
_Transforms = dict[Update, tuple[int, Callable[[CpuSchedule, Update, Builder, PackedWeights], None]]]


def build_cpu(schedule: CpuSchedule, profiled: bool = False) -> Module:
    """If `profiled`, each thread adds up the time that it spends in each operation."""
    program, transforms = schedule.program, _weight_transforms(schedule)
    transformed: dict[Operation, int] = {update: floats for update, (floats, _) in transforms.items()}
    module = ModuleBuilder(schedule, transformed)
    module.timers = {} if profiled else None
    module.kernels["napc_main"] = dict.fromkeys(program.operations)
    module.from_call(TEAMS * MEMBERS)
    module.buffers[BARRIERS] = CACHE_LINE_PAIR * TEAMS * (MEMBERS + 2)
    launches = [Launch(module.add(_prepare(module, schedule, transforms)), Int(1), Int(1))] if transformed else []
    launches.append(Launch(module.add(_Main(module, schedule).build()), Int(1), TEAMS * MEMBERS))
    for name in (name for name in ("indices", "squares") if name in module.pointers):
        module.buffers[name] = FLOAT_BYTES * TEAMS * MEMBERS * schedule.memory.scratch
    if program.backward:
        module.buffers["partials"] = DOUBLE_BYTES * TEAMS * MEMBERS * module.partials
        launches.append(Launch("napc_reduce", Int(1), Int(1)))
    return module.finish(tuple(launches))


def _weight_transforms(schedule: CpuSchedule) -> _Transforms:
    found: _Transforms = {}
    for update, chosen in schedule.updates.items():
        if chosen.winograd:
            found[update] = (
                winograd.transformed_size(schedule, update, chosen.winograd),
                winograd.build_weight_transform,
            )
        elif chosen.winograd_rows:
            floats = winograd_rows.transformed_size(schedule, update, chosen.winograd_rows)
            found[update] = floats, winograd_rows.build_weight_transform
        elif chosen.rounded:
            found[update] = paired_size(schedule, update), build_weight_pairs
    return found


def _prepare(module: ModuleBuilder, schedule: CpuSchedule, transforms: _Transforms) -> Function:
    def bind(_: str, argument: Any) -> Operand:
        return module.field(Pointer("weights", Type.FLOAT, Int(argument[1])))

    b = Builder("call", "thread")
    for update, (_, build) in transforms.items():
        function, arguments = module.invoke(
            update, partial(build, schedule, update), bind, PREPARE, "transform_weights"
        )
        b.call(function, *arguments)
    comment = ("Gives weights the form that fast convolution or bfloat16 needs.",)
    return Function(PREPARE, comment, _PARAMETERS, b.body, role="kernel")


class _Main:
    def __init__(self, module: ModuleBuilder, schedule: CpuSchedule) -> None:
        self.module, self.schedule, self.known = module, schedule, module.from_call
        self.b = b = Builder("call", "thread")
        members = self.known(MEMBERS)
        self.team = b.let("team", variable("thread") // members)
        place = module.field(Pointer(BARRIERS, Type.INT)), self.team, variable("thread") % members, members
        crew = b.let_value("crew", Apply("team_of", place, Type.TEAM))
        assert isinstance(crew, Local)
        self.crew = AddressOf(crew)

    def build(self) -> Function:
        b, module, schedule, known = self.b, self.module, self.schedule, self.known
        if schedule.program.backward:
            with b.phase(self.crew) as member, b.loop("i", 0, module.partials) as i:
                b.add(Store(partials_of(module, member).plus(i), Literal(0.0)))
        if schedule.memory.zero_rows.flagged:
            b.call(self.step().forget_flags(), CALL, self.crew, self.team, self.team * schedule.group)
        if schedule.kind == "sweep":
            with b.loop("part", self.team, known(BATCH * SLABS.count), known(TEAMS)) as part:
                b.add(Let("example", part // known(SLABS.count)))
                self.in_passes(b.let("slab", part % known(SLABS.count)))
        else:
            with b.loop("example", self.team * schedule.group, known(BATCH), known(TEAMS) * schedule.group):
                self.in_order()
        if states_in_place(schedule):
            module.buffers[STEPS_DONE] = Int(CACHE_LINE_PAIR)
            with b.when(known(IN_PLACE) & variable("thread").equals(0)):
                b.call("count_step", module.field(Pointer(STEPS_DONE, Type.IDX)))
        return Function("napc_main", ("One thread's share of a call.",), _PARAMETERS, b.body, role="kernel")

    def step(self) -> Step:
        return Step(self.module, self.schedule)

    def run(self, function: str, *arguments: Int) -> None:
        b = self.b
        with b.when(b.let_index("stopped", apply_index("is_stopped", self.module.field(_STOP)))):
            b.add(Return())
        b.call(function, CALL, self.crew, self.team, variable("example"), *arguments)

    def in_order(self) -> None:
        b = self.b
        for is_forward, first, last in segments(b, self.schedule.program, self.known):
            if is_forward:
                if states_in_place(self.schedule):
                    first = b.let("first_step", self.known(select(IN_PLACE & (STEPS >= 2), STEPS, 0)))
                with b.loop("t", first, last + 1) as t:
                    self.run(self.step().forward(), t)
                continue
            with b.loop("back", 0, last - first + 1) as back:
                self.run(self.step().backward(), last - back)
            if any(chosen.deferred for chosen in self.schedule.gradients.values()):
                self.run(self.step().deferred(), first, last)

    def in_passes(self, slab: Int) -> None:
        b, schedule = self.b, self.schedule
        if not schedule.program.has_globals:
            self.sweep(slab, Int(0))
            return
        count = max((last + 1 for _, last in schedule.passes.values()), default=0)
        self.run(self.step().clear_totals())
        with b.loop("pass", 0, count + 1) as number:
            with b.loop("t", 0, self.known(STEPS) + 1) as t:
                self.run(self.step().between_passes(), t)
            if count:
                with b.when(number < count):
                    self.sweep(slab, number)

    def sweep(self, slab: Int, number: Int) -> None:
        b, known, order = self.b, self.known, self.schedule.orders[0]
        # The front goes on until the last update has left the image.
        tallest = max((update.grid.scale or 1) * chosen.tile.rows for update, chosen in self.schedule.updates.items())
        coarsest = max(update.grid.scale or 1 for update in order.delay)
        travel = SLABS.size + coarsest + tallest + max(order.delay.values()) + order.period * SWEEP_STEPS
        steps, together = known(STEPS) + 1, known(SWEEP_STEPS)

        def edges(cut: Cut, piece: Int, names: tuple[str, ...]) -> list[Int]:
            return [b.let(name, known(edge, str(piece))) for name, edge in zip(names, cut.edges(piece), strict=True)]

        down = edges(SLABS, slab, PIECE_EDGES[0])
        with b.loop("strip", 0, known(STRIPS.count)) as strip:
            across = edges(STRIPS, strip, PIECE_EDGES[1])
            with (
                b.loop("lead", 0, steps, together) as lead,
                b.loop("front", 0, known(self.module.size("sweep_rows", travel)), known(BAND)) as front,
            ):
                slid = b.let("slid", select(known(SLIDES), front - front % known(SLIDE_ROWS), 0))
                with b.when(slid.equals(maximum(front, 1))):
                    b.call(self.step().slide(), CALL, self.crew, self.team, variable("example"))
                with b.loop("t", lead, minimum(lead + together, steps)) as t:
                    time = front - order.period * (t - lead)
                    self.run(self.step().band(), t, *down, *across, number, slid, time)

"""Builds a CUDA module: a kernel for each wave or one for all steps, and the host's loops that launch them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from napc.ir.index import TRUE, Int, ceil_div, minimum, round_up, select, variable, wide
from napc.ir.program import STEPS, Operation, T, Update, WeightGradient
from napc.ir.window import Tensor
from napc.kernel.access import Argument, StepOf
from napc.kernel.builder import Builder, any_of
from napc.kernel.cuda.access import EXAMPLES, FIRST_EXAMPLE, SHARED
from napc.kernel.cuda.operations import BLOCK, EXAMPLE, ITEM, THREAD, build_operation, threads_of
from napc.kernel.cuda.pointers import step_pointers
from napc.kernel.module import CALL, Module, ModuleBuilder, segments
from napc.kernel.names import identifier
from napc.kernel.ranges import Facts
from napc.kernel.tree import (
    ZERO,
    Barrier,
    Function,
    Launch,
    Let,
    Operand,
    Pointer,
    Return,
    Store,
    Type,
    apply_index,
)
from napc.schedule.cuda.gradients import StagedGradient
from napc.schedule.cuda.machine import GRADIENT_BLOCKS_AT_ONCE, GRADIENT_THREADS, WARP
from napc.schedule.cuda.memory import PORTION
from napc.schedule.cuda.regions import RegionGradient
from napc.schedule.cuda.schedule import CudaSchedule, staged_bytes
from napc.schedule.schedule import BATCH
from napc.schedule.storage import FLOAT_BYTES

_BLOCK_INDEX, _THREAD_INDEX = variable("(idx)blockIdx.x"), variable("(idx)threadIdx.x")
_CHANGING = {"t", "first_example", "examples", "first_step", "last_step", "example"}  # within a call


@dataclass(frozen=True)
class _Work:
    """An operation in a wave."""

    operation: Operation
    step: Int
    runs: Int


def build_cuda(schedule: CudaSchedule, profiled: bool = False) -> Module:
    """If `profiled`, operations that would run side by side get a launch each, which can be timed."""
    return _Host(schedule, profiled).build()


def _stores(operation: Operation, tensor: Tensor) -> bool:
    return isinstance(operation, Update) and tensor in operation.stores


def _only_stores_lists(operation: Operation) -> bool:
    """Such an update may run whenever its region does, which the one that lists the active cells has to."""
    return isinstance(operation, Update) and operation.grid.mask is not None


class _Host:
    def __init__(self, schedule: CudaSchedule, profiled: bool) -> None:
        self.schedule, self.module, self.b = schedule, ModuleBuilder(schedule), Builder()
        self.profiled = profiled
        self.launches: list[Launch] = []

    def build(self) -> Module:
        b, module, program = self.b, self.module, self.schedule.program
        if any(gradient.mask for gradient in program.weight_gradients):
            self.clear_partials()
        with b.loop("portions_done", 0, ceil_div(BATCH, PORTION)) as done:
            b.add(Let("first_example", done * PORTION))
            b.add(Let("examples", minimum(PORTION, BATCH - FIRST_EXAMPLE)))
            if self.schedule.kind == "resident":
                b.add(Let("first_step", Int(0)))
                b.add(Let("last_step", STEPS))
                self.resident()
                self.weight_gradients()
            else:
                for is_forward, first, last in segments(b, program, lambda size: size):
                    self.tiled(is_forward, first, last)
        if program.backward:
            module.buffers["partials"] = Int(FLOAT_BYTES * module.partials)
            b.add(Launch("napc_reduce", ceil_div(program.parameters + 1, GRADIENT_THREADS), Int(GRADIENT_THREADS)))
        tensors = max(len(launch.tensors) for launch in self.launches)
        integers = max(len(launch.integers) for launch in self.launches)
        built = module.finish(b.body, tensors, integers)
        return replace(built, functions=tuple(map(step_pointers, built.functions)))

    def clear_partials(self) -> None:
        """Regions add to theirs at every step at which a block has active cells."""
        b, count = Builder("call"), self.module.partials
        place = b.let("place", _BLOCK_INDEX * GRADIENT_THREADS + _THREAD_INDEX)
        with b.when(place < count):
            b.add(Store(self.module.field(Pointer("partials", Type.PARTIAL, place)), ZERO))
        comment, bounds = ("Sets the partial sums to zero.",), (GRADIENT_THREADS, 1)
        name = self.module.add(Function("clear", comment, (CALL,), b.body, role="kernel", launch_bounds=bounds))
        self.b.add(Launch(name, ceil_div(count, GRADIENT_THREADS), Int(GRADIENT_THREADS)))

    def waves(
        self, b: Builder, is_forward: bool, first: Int, last: Int, known: Callable[[Int, Int], Int]
    ) -> Iterator[list[_Work]]:
        """Opens the loop over the turns of a pass, and yields the waves of one. `known` gives an expression of the
        step at a step. Coarse layers come first, since their few threads take the longest."""
        order = self.schedule.orders[0 if is_forward else 1]
        with b.loop("turn", 0, last - first + 1 + order.lead) as turn:
            facts = Facts({}, ()).assuming((turn >= 0) & (turn <= last - first + order.lead))

            @cache
            def step(behind: int) -> Int:
                return b.let("step", first + turn - behind if is_forward else last - turn + behind)

            @cache
            def runs(behind: int, active: Int) -> Int:
                within = facts.simplify((turn >= behind) & (turn - behind <= last - first))
                return b.let("runs", within & known(active, step(behind)))

            for wave in order.waves():
                lags: dict[Operation, int] = {update: order.delay[update] // order.period for update in reversed(wave)}
                lags |= {gradient: lags[update] for update in wave for gradient in self.gradients_beside(update)}
                yield [_Work(each, step(behind), runs(behind, each.active)) for each, behind in lags.items()]

    def gradients_beside(self, update: Update) -> list[WeightGradient]:
        phases = self.schedule.groups.get(update, ())
        return [operation for phase in phases for operation in phase if isinstance(operation, WeightGradient)]

    def in_shared(self, operation: Operation) -> Mapping[Tensor, int]:
        """Where a resident block keeps tensors during the operation's pass. Weight gradients run after it."""
        forward, backward = self.schedule.resident
        if isinstance(operation, WeightGradient):
            return {}
        return forward if operation in self.schedule.orders[0].delay else backward

    def bind(self, operation: Operation, known: Callable[[str, Int], Int], name: str, argument: Any) -> Operand:
        """A tensor is left as a pointer to its buffer by name. `known` gives a number as the caller can read it."""
        module = self.module
        match argument:
            case StepOf(tensor, lag, shared):
                storage = self.schedule.storage[tensor]
                size = known("size", storage.size)
                if shared:
                    place = self.in_shared(operation)[tensor]
                    return SHARED.plus(known("slot", storage.slots.within_pass.of(T - (lag or 0))) * size + place)
                plane = Int(0) if lag is None else storage.slots.of(T - lag) * EXAMPLES
                if self.schedule.kind == "resident" and isinstance(operation, Update):
                    plane += EXAMPLE
                return Pointer(module.symbols[tensor], Type.CELL, wide(known("plane", plane)) * size)
            case Argument.WEIGHTS, offset:
                return module.field(Pointer("weights", Type.FLOAT, Int(offset), const=True))
            case Argument.PARTIALS, offset:
                return module.field(Pointer("partials", Type.PARTIAL, Int(offset)))
            case Argument.RANKING, _:
                assert isinstance(operation, Update)
                cells = EXAMPLE * operation.grid.rows * operation.grid.columns
                offset = known("ranked_before", cells) if self.schedule.kind == "resident" else Int(0)
                return module.field(Pointer(module.symbols[operation], Type.INT, offset))
            case Pointer():
                return module.field(argument)
        return argument if argument in (BLOCK, THREAD, ITEM) else known(name, argument)

    def invoke(self, operation: Operation, known: Callable[[str, Int], Int]) -> tuple[str, list[Operand]]:
        schedule, resident = self.schedule, self.in_shared(operation)
        places = tuple((t in resident, t in schedule.buffers) for t in schedule.analysis.forms[operation].tensors)
        in_place = tuple(schedule.storage[t].slots.depth == 1 for t, _ in operation.reads if _stores(operation, t))
        build = partial(build_operation, schedule, operation, resident)
        return self.module.invoke(operation, build, partial(self.bind, operation, known), (places, in_place))

    def tiled(self, is_forward: bool, first: Int, last: Int) -> None:
        schedule, known = self.schedule, cache(self._on_host)
        bounds = schedule.threads, schedule.blocks_at_once
        for wave in self.waves(self.b, is_forward, first, last, lambda value, t: value.substitute({"t": t})):
            self.launch("forward" if is_forward else "backward", wave, bounds, known)
        if not is_forward:
            self.weight_gradients()

    def weight_gradients(self) -> None:
        if work := [
            _Work(gradient, Int(0), TRUE) for gradient, chosen in self.schedule.gradients.items() if chosen.deferred
        ]:
            self.launch("weight_gradients", work, (GRADIENT_THREADS, GRADIENT_BLOCKS_AT_ONCE), cache(self._on_host))

    def _on_host(self, layer: str, step: Int, hint: str, value: Int) -> Int:
        if value.variables.isdisjoint(_CHANGING):
            return self.module.size(f"{identifier(layer)}_{hint}", value)
        return self.b.let(hint, value.substitute({"t": step}))

    def groups(self, wave: Sequence[_Work]) -> list[list[list[_Work]]]:
        """The phases of the operations that share their blocks, and of each other one by itself."""
        works = {work.operation: work for work in wave}
        groups = dict.fromkeys(self.schedule.groups.get(operation, ((operation,),)) for operation in works)
        return [[[works[operation] for operation in phase] for phase in phases] for phases in groups]

    def launch(self, name: str, wave: Sequence[_Work], bounds: tuple[int, int], known: Callable[..., Int]) -> None:
        """A kernel whose blocks are shared out among operations. The host tells it where each one's end."""
        b, module, groups = Builder("call"), self.module, self.groups(wave)
        if self.profiled and len(groups) > 1:
            for phases in groups:
                self.launch(name, [work for phase in phases for work in phase], bounds, known)
            return
        tensors: dict[Pointer, int] = {}
        integers: dict[Int, int] = {}

        def passed(operand: Operand) -> Operand:
            if isinstance(operand, Pointer) and operand.name in module.buffers:
                return Pointer(f"call->tensor[{tensors.setdefault(operand, len(tensors))}]", Type.CELL)
            if isinstance(operand, Pointer):
                return replace(operand, offset=number(operand.offset)) if operand.offset != Int(0) else operand
            assert isinstance(operand, Int)
            in_kernel = {BLOCK: block, THREAD: thread}
            return in_kernel[operand] if operand in in_kernel else number(operand)

        def number(value: Int) -> Int:
            return variable(f"call->integer[{integers.setdefault(value, len(integers))}]")

        block, thread, start, blocks, shared = _BLOCK_INDEX, _THREAD_INDEX, Int(0), Int(0), 0
        for phases in groups:
            works, is_last = [work for phase in phases for work in phase], phases is groups[-1]
            first, runs = works[0], any_of(work.runs for work in works)
            at_step = partial(known, first.operation.grid.layer, first.step)
            count = at_step("blocks", ceil_div(threads_of(self.schedule, first.operation), bounds[0]))
            # The blocks of a region with weight gradients take turns on its runs, as each has partial sums.
            schedules = [self.schedule.of(work.operation) for work in works]
            slices = max((chosen.slices for chosen in schedules if isinstance(chosen, RegionGradient)), default=0)
            own_blocks = minimum(count, slices) if slices else count
            blocks = self.b.let("blocks", blocks + select(runs, own_blocks, 0))
            end = Int(0) if is_last else number(blocks)
            with b.when(TRUE if is_last else end > _BLOCK_INDEX):
                with ExitStack() as turns:
                    block, thread = _BLOCK_INDEX - start, _THREAD_INDEX
                    if slices:
                        block = turns.enter_context(b.loop("run", block, number(count), slices, unroll_by=1))
                        thread = b.let_index("thread", apply_index("opaque", thread))
                    for phase in phases:
                        for work in phase:
                            if (
                                isinstance(chosen := self.schedule.of(work.operation), StagedGradient)
                                and not chosen.staged
                            ):
                                continue  # the first of its block sums it
                            function, arguments = self.invoke(work.operation, at_step)
                            is_needed = work.runs == runs or _only_stores_lists(work.operation)
                            with b.when(TRUE if is_needed else number(work.runs)):
                                b.call(function, *map(passed, arguments))
                        if phase is not phases[-1]:
                            b.add(Barrier())
                if not is_last:
                    b.add(Return())
            start, shared = end, max(shared, *map(staged_bytes, schedules))
        comment = ("Operations that run side by side, each on a range of blocks.",)
        name = module.add(Function(name, comment, (CALL,), b.body, role="kernel", launch_bounds=bounds))
        module.kernels[name].update(dict.fromkeys(work.operation for work in wave))
        self.launches.append(Launch(name, blocks, Int(bounds[0]), shared, tuple(tensors), tuple(integers)))
        self.b.add(self.launches[-1])

    def resident(self) -> None:
        schedule, module, b = self.schedule, self.module, Builder("call", "example")
        b.add(Let("example", _BLOCK_INDEX))

        def at_step(value: Int, step: Int) -> Int:
            return module.from_call(value, "t", "example").substitute({"t": step})

        def known(step: Int, hint: str, value: Int) -> Int:
            return b.let(hint, at_step(value, step))

        for is_forward in (True, False) if schedule.program.backward else (True,):
            for wave in self.waves(b, is_forward, Int(0), module.from_call(STEPS), at_step):
                thread = b.let_index("thread", apply_index("opaque", _THREAD_INDEX))
                taken = 0  # each update starts at the warp where the one before it ended, so they run side by side
                for work in wave:
                    assert isinstance(work.operation, Update)
                    items = round_up(threads_of(schedule, work.operation), WARP).constant
                    shift = -taken % schedule.threads
                    with b.when(work.runs):
                        function, arguments = self.invoke(work.operation, partial(known, work.step))
                        first = (thread + shift) % schedule.threads if shift else thread
                        with b.loop("item", first, items, schedule.threads):
                            b.call(function, *map(self._from_call, arguments))
                    taken += 0 if work.operation.is_start else items
                b.add(Barrier())
        comment = ("All steps of one example, whose activities stay in shared memory.",)
        bounds = schedule.threads, schedule.blocks_at_once
        name = module.add(Function("resident", comment, (CALL,), b.body, role="kernel", launch_bounds=bounds))
        module.kernels[name] = dict.fromkeys(schedule.program.updates)
        self.launches.append(Launch(name, EXAMPLES, Int(schedule.threads), schedule.shared_bytes))
        self.b.add(self.launches[-1])

    def _from_call(self, operand: Operand) -> Operand:
        if isinstance(operand, Pointer) and operand.name in self.module.buffers:
            return self.module.field(operand)
        return operand

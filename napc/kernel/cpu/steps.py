"""The functions that do one step on the CPU: they work out the operations' arguments, and share out their rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from math import inf
from typing import Any, NamedTuple

from napc.ir.index import FALSE, TRUE, Int, ceil_div, select, variable
from napc.ir.program import ACTIVE_CELLS, IN_PLACE, STEPS, Operation, T, Update
from napc.ir.window import Mask, Tensor
from napc.kernel.access import Argument, StepOf
from napc.kernel.builder import Builder, any_of
from napc.kernel.cpu.access import IN_IMAGE, PIECE_EDGES
from napc.kernel.cpu.operations import BEGIN, END, EXAMPLE, build_operation, tile_rows
from napc.kernel.cpu.zero_rows import Flags, Work
from napc.kernel.module import CALL, ModuleBuilder
from napc.kernel.names import identifier
from napc.kernel.ranges import Facts
from napc.kernel.tree import Literal, Load, Local, Operand, Pointer, Store, Type, apply_index
from napc.schedule.cpu.phases import units
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cpu.states import states_in_place
from napc.schedule.cpu.sweep import BAND, IN_PIECE, SLIDE_ROWS, Stacked
from napc.schedule.cpu.teams import MEMBERS
from napc.schedule.storage import Storage

TEAM, CREW = variable("team"), Pointer("crew", Type.TEAM, const=True)
SWEEP_PLACE = (*chain(*PIECE_EDGES), "pass", "slid", "front")  # `slid` is where the front was at the last slide
_STEP_VARIABLES = ("team", "example", "t", "first_step", "last_step", *SWEEP_PLACE)  # beside the call's
# What is known only where an operation is called.
_MEMBER, _CHUNK = variable("member"), variable("chunk")
_PASS, _SLID, _FRONT = variable("pass"), variable("slid"), variable("front")
_PLACEHOLDERS = BEGIN, END, ACTIVE_CELLS  # among its arguments, until then


class _Rows(NamedTuple):
    """The rows of tiles that an operation is called on; in a region, with their active cells and mask index."""

    begin: Int
    end: Int
    active_cells: Int = ACTIVE_CELLS
    index_offset: Int = Int(0)


def partials_of(module: ModuleBuilder, member: Int) -> Pointer:
    return module.field(
        Pointer("partials", Type.PARTIAL, (TEAM * module.from_call(MEMBERS) + member) * module.partials)
    )


class Step:
    """Builds one such function."""

    def __init__(self, module: ModuleBuilder, schedule: CpuSchedule) -> None:
        self.module, self.schedule = module, schedule
        self.b = Builder("call", "crew", *_STEP_VARIABLES)
        self.facts = Facts({}, ()).assuming(T >= 0, T <= STEPS)
        self.known, self.offset = cache(self._known), cache(self._offset)
        self.flags = Flags(self.b, schedule, self.known, self.tensor)
        self.states = set(states_in_place(schedule))

    def forward(self) -> str:
        for phase in self.schedule.phases[0]:
            self.in_one_phase(units(phase))
        return self.finish("step_forward", "One step of the forward pass.", "t")

    def backward(self) -> str:
        for phase in self.schedule.phases[1]:
            self.in_one_phase(units(phase))
        self.in_one_phase([g] for g, chosen in self.schedule.gradients.items() if not (chosen.deferred or g.mask))
        return self.finish("step_back", "One step of the backward pass.", "t")

    def deferred(self) -> str:
        self.in_one_phase(([g] for g, chosen in self.schedule.gradients.items() if chosen.deferred))
        comment = "The weight gradients that go over all steps of a segment."
        return self.finish("sum_segment", comment, "first_step", "last_step")

    def band(self) -> str:
        b, band = self.b, self.known("band", BAND)
        for unit in units(self.schedule.orders[0].delay):
            first = unit[0]
            height = self.schedule.updates[first].tile.rows * (first.grid.scale or 1)
            runs, tiles, work = self.prepare(unit)
            if self.schedule.program.has_globals:
                firsts, lasts = zip(*(self.schedule.passes[update] for update in unit), strict=True)
                runs &= (min(firsts) <= _PASS) & (max(lasts) >= _PASS)
            top = _FRONT - self.schedule.orders[0].delay[first]
            with (
                b.when(runs & (top + band >= height) & (top < tiles * height)),
                b.phase(CREW) as member,
                b.loop("half", 0, 2) as half,
            ):
                edges = (
                    apply_index("band_share", CREW, top, band, half, m, Int(height), tiles)
                    for m in (member, member + 1)
                )
                begin, end = map(b.let_index, ("begin", "end"), edges)
                with b.when(begin < end):
                    work(begin, end)
        comment = "One step of the forward pass, on the rows just behind the front."
        return self.finish("step_band", comment, "t", *SWEEP_PLACE)

    def between_passes(self) -> str:
        b, schedule = self.b, self.schedule
        with b.phase(CREW) as member, b.when(member.equals(0)):
            for update in schedule.program.forward:
                if update.is_total:
                    (total,), (partials, stride) = update.tensors, self.totals(update, T)
                    place = self.tensor(total, 0), self.known("stride", schedule.storage[total].strides[0])
                    is_maximum = TRUE if update.maximum else FALSE
                    with b.when(self.known("runs", update.active)):
                        b.call("finish_total", CREW, *place, Int(total.channels), partials, stride, is_maximum)
                elif not update.grid.scale:
                    runs, tiles, work = self.prepare([update])
                    with b.when(runs):
                        work(Int(0), tiles)
        return self.finish("step_globals", "One step of the global updates, from the totals so far.", "t")

    def clear_totals(self) -> str:
        with self.b.phase(CREW):
            for update in (update for update in self.schedule.program.forward if update.is_total):
                partials, count = self.totals(update, None)
                with self.b.loop("i", 0, count) as i:
                    self.b.add(Store(partials.plus(i), Literal(-inf if update.maximum else 0.0)))
        return self.finish("clear_totals", "Before the first pass over an example.")

    def forget_flags(self) -> str:
        work = self.flags.forget()
        with self.b.phase(CREW) as member, self.b.when(member.equals(0)):
            work()
        return self.finish("forget_all_flags", "At the start of a call, no row is known to hold zeros.")

    def totals(self, update: Update, t: Int | None) -> tuple[Pointer, Int]:
        """A member's partial totals, at a step or at all; and how many it has at all."""
        slots, each = self.schedule.storage[update.tensors[0]].slots, update.channels * self.schedule.lanes
        count = self.known("totals", slots.count * each)
        offset = self.thread() * count + (0 if t is None else self.known("slot", slots.of(t)) * each)
        return self.module.field(Pointer(self.module.symbols[update], Type.PARTIAL, offset)), count

    def slide(self) -> str:
        calls: list[tuple[Operand, ...]] = []
        for home in dict.fromkeys(stacked.home for stacked in self.schedule.memory.stacked.values()):
            storage, layer = self.schedule.storage[home], identifier(home.grid.layer)
            assert storage.stack_rows is not None
            sizes = {"channels": Int(home.channels), "stride": storage.strides[0], "row_stride": storage.strides[1]}
            sizes |= {"pitch": storage.pitch, "rows": storage.stack_rows, "shift": SLIDE_ROWS // (home.grid.scale or 1)}
            cells = Pointer(self.module.symbols[home], Type.CELL, TEAM * self.known(f"{layer}_size", storage.size))
            calls.append((self.module.field(cells), *(self.known(f"{layer}_{n}", size) for n, size in sizes.items())))
        with self.b.phase(CREW) as member, self.timed("sliding the rows in use"):
            for arguments in calls:
                self.b.call("slide", CREW, member, *arguments)
        return self.finish("slide_all", "Makes room for the next rows, and keeps those that are still to be read.")

    def finish(self, name: str, comment: str, *numbers: str) -> str:
        integers = (Local(each, Type.IDX) for each in ("team", "example", *numbers))
        parameters: tuple[Local | Pointer, ...] = CALL, CREW, *integers
        return self.module.add(replace(self.b.function(name, comment), parameters=parameters, role="driver"))

    def _known(self, hint: str, value: Int) -> Int:
        if self.schedule.kind == "sweep":
            value = value.substitute(IN_PIECE | {str(whole): variable(name) for name, whole in IN_IMAGE.items()})
        if value.variables.isdisjoint(_STEP_VARIABLES):
            return self.module.from_call(self.module.size(hint, value))
        return self.b.let(hint, self.module.from_call(self.facts.simplify(value), *_STEP_VARIABLES))

    def _offset(self, storage: Storage, lag: int | None, part: Int, team_cells: Int, stacked: Stacked | None) -> Int:
        layer, known = identifier(storage.grid.layer), self.known
        offset = part * known(f"{layer}_team_cells", team_cells) + known(f"{layer}_origin", storage.origin)
        slot = Int(0) if lag is None else known("slot", storage.slots.of(T - lag))
        if stacked is None:
            return self.b.let(f"{layer}_at", offset + slot * known(f"{layer}_size", storage.size))
        row = known("start", stacked.start) + slot * known("slot_rows", stacked.rows)
        row -= known(f"{layer}_slid", _SLID // (storage.grid.scale or 1))
        return self.b.let(f"{layer}_at", offset + row * known(f"{layer}_row_stride", storage.strides[1]))

    def tensor(self, tensor: Tensor, lag: int | None) -> Pointer:
        schedule, storage, home = self.schedule, self.schedule.storage[tensor], self.schedule.memory.homes[tensor]
        if tensor.grid.mask:
            offset = self.thread() * self.known("list_size", storage.size)
        else:
            # A state that stays in place has a part of its buffer for each group of examples.
            group = select(IN_PLACE, EXAMPLE // schedule.group, TEAM)
            part = self.known("state_part", group) if tensor in self.states else TEAM
            memory = schedule.memory
            offset = self.offset(storage, lag, part, memory.team_cells[home], memory.stacked.get(tensor))
        return self.module.field(Pointer(self.module.symbols[home], Type.CELL, offset))

    def thread(self) -> Int:
        return TEAM * self.known("members", MEMBERS) + _MEMBER

    def scratch(self, type: Type) -> Pointer:
        name = "indices" if type == Type.INT else "squares"
        return self.module.field(
            Pointer(name, type, self.thread() * self.known("scratch", self.schedule.memory.scratch))
        )

    def invoke(self, operation: Operation) -> Callable[[_Rows], None]:
        """Works out the arguments here, and returns what makes the call."""
        module, layer = self.module, identifier(operation.grid.layer)
        is_chunked = isinstance(operation, Update) and operation.stage == "list"

        def bind(name: str, argument: Any) -> Operand:
            match argument:
                case StepOf(tensor, lag):
                    return self.tensor(tensor, lag).plus(_CHUNK if is_chunked and self.outlives_chunk(tensor) else 0)
                case Argument.WEIGHTS | Argument.TRANSFORMED, offset:
                    return module.field(Pointer("weights", Type.FLOAT, Int(offset), const=True))
                case Argument.PARTIALS, _ if isinstance(operation, Update):
                    return self.totals(operation, T)[0]
                case Argument.PARTIALS, offset:
                    return partials_of(module, _MEMBER).plus(offset)
                case Argument.SCRATCH, _:
                    return self.scratch(Type.INT if operation.mask else Type.FLOAT)
                case Argument.RANKING, _:
                    assert isinstance(operation, Update)
                    cells = self.known(f"{layer}_cells", operation.grid.rows * operation.grid.columns)
                    return module.field(Pointer(module.symbols[operation], Type.INT, TEAM * cells))
                case Pointer():
                    return module.field(argument)
            return argument if argument in _PLACEHOLDERS else self.known(f"{layer}_{name}", argument)

        function, arguments = module.invoke(operation, partial(build_operation, self.schedule, operation), bind)

        def call(rows: _Rows) -> None:
            values: dict[Operand, Operand] = {BEGIN: rows.begin, END: rows.end, ACTIVE_CELLS: rows.active_cells}
            if operation.mask:
                index = self.scratch(Type.INT)
                values[index] = index.plus(rows.index_offset)
            with self.timed(operation):
                self.b.call(function, *(values.get(argument, argument) for argument in arguments))

        if not isinstance(operation, Update) or operation.grid.mask:
            return call
        with_flags = self.flags.around(operation)
        return lambda rows: with_flags(lambda b, e: call(rows._replace(begin=b, end=e)), rows.begin, rows.end)

    @contextmanager
    def timed(self, what: Operation | str) -> Iterator[None]:
        """Within a phase. It adds nothing, unless the module is for profiling."""
        if (timers := self.module.timers) is None:
            yield
            return
        timer = self.thread(), Int(timers.setdefault(what, len(timers)))
        self.b.call("start_timer", *timer)
        yield
        self.b.call("stop_timer", *timer)

    def outlives_chunk(self, tensor: Tensor) -> bool:
        """If not, every chunk of this list takes the same place, which stays in the first cache."""
        program = self.schedule.program
        users = [reader for reader, _ in program.readers[tensor]] + [u for u in program.updates if tensor in u.stores]
        return any(not isinstance(user, Update) or user.stage != "list" for user in users)

    def prepare(self, unit: Sequence[Operation]) -> tuple[Int, Int, Work]:
        """Of an operation or a region: whether it runs, its rows of tiles, and what calls it."""
        first = unit[0]
        tiles = self.known(f"{identifier(first.grid.layer)}_tiles", tile_rows(self.schedule, first))
        is_deferred = not isinstance(first, Update) and self.schedule.gradients[first].deferred
        runs = TRUE if is_deferred else self.known("runs", first.active)
        if first.mask:
            return runs, tiles, self.region(unit, first.mask)
        call = self.invoke(first)
        return runs, tiles, lambda begin, end: call(_Rows(begin, end))

    def region(self, updates: Sequence[Operation], mask: Mask) -> Work:
        """A block of rows at a time: its active cells are compacted, go through the lists' updates a chunk at a time,
        add to the weights' gradients, and are expanded."""
        b, schedule, source = self.b, self.schedule, mask.read.source
        assert source is not None
        is_backward = updates[0] in schedule.orders[1].delay
        gradients = [gradient for gradient in schedule.gradients if gradient.mask is mask and is_backward]
        calls = [(op, self.known("runs", op.active), self.invoke(op)) for op in (*updates, *gradients)]
        strides, layer = schedule.storage[source].strides, identifier(mask.grid.layer)
        cells = self.tensor(source, mask.read.lag).plus(mask.read.first * self.known(f"{layer}_stride", strides[0]))
        shape = self.known(f"{layer}_row_stride", strides[1]), self.known(f"{layer}_columns", mask.grid.columns)
        across = self.known(f"{layer}_tiles_across", ceil_div(mask.grid.columns, schedule.lanes))

        def run(operations: Callable[[Operation], bool], rows: _Rows) -> None:
            for operation, runs, call in calls:
                if operations(operation):
                    with b.when(TRUE if runs == calls[0][1] else runs):
                        call(rows)

        def work(begin: Int, end: Int) -> None:
            blocks, header = self.scratch(Type.INT), 2 * (end - begin + 1)
            arguments = blocks, blocks.plus(header), cells, *shape, Int(schedule.memory.list_cells), begin, end
            with self.timed("listing the active cells"):
                count = b.call_for_index("blocks", "index_mask", *arguments)
            index_offset = b.let("index_offset", header - 2 * begin * across)
            with b.loop("block", 0, count) as block:
                entries = (Load(blocks.plus(2 * block + n), Type.IDX) for n in range(3))
                first, active, last = map(b.let_index, ("first", "active", "last"), entries)
                rows = _Rows(first, last, active, index_offset)
                with b.when(active >= 1):
                    run(lambda operation: operation.stage == "compact", rows)
                    with b.loop(str(_CHUNK), 0, active, schedule.chunk):
                        run(lambda operation: operation.stage == "list" and operation not in gradients, rows)
                    run(gradients.__contains__, rows)
                run(lambda operation: operation.stage == "expand", rows)

        return work

    def in_one_phase(self, work_units: Iterable[Sequence[Operation]]) -> None:
        """Each member does its share of each one's rows."""
        b, prepared = self.b, [self.prepare(unit) for unit in work_units]
        if not prepared:
            return
        any_runs = any_of(runs for runs, _, _ in prepared)
        with b.when(any_runs), b.phase(CREW) as member:
            for runs, tiles, work in prepared:
                with b.when(TRUE if runs == any_runs else runs):
                    edges = (apply_index("share_start", CREW, tiles, m) for m in (member, member + 1))
                    work(*map(b.let_index, ("begin", "end"), edges))

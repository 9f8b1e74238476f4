"""A module: the functions of one plan, with the launches and the data that they expect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from string import digits
from types import MappingProxyType
from typing import Any, NamedTuple

from numpy.typing import NDArray

from napc.ir.index import Int, ceil_div, minimum, variable
from napc.ir.program import STEPS, Operation, Program, Update, WeightGradient
from napc.ir.window import Tensor, Weights
from napc.kernel.access import Argument, StepOf, name_of
from napc.kernel.builder import Builder
from napc.kernel.names import Names, identifier, without_layer
from napc.kernel.packing import ALIGNMENT, PackedWeights, Packing
from napc.kernel.pipeline import optimise
from napc.kernel.tree import Body, Function, Operand, Pointer, Type
from napc.kernel.weight_gradient import owners
from napc.schedule.cuda.gradients import StagedGradient
from napc.schedule.history import SEGMENT
from napc.schedule.schedule import GradientSchedule, Schedule

BARRIERS = "barriers"  # the one buffer that kernels expect to find as they left it, and at first all zero
CALL = Pointer("call", Type.CALL, const=True)
FIRST_STEP, LAST_STEP = variable("first_step"), variable("last_step")  # of a segment
_MOST_NAMED = 6  # operations in a function's heading


class PartialSums(NamedTuple):
    """A weight gradient's part of the partial sums."""

    weights: tuple[Weights, ...]  # which all have this gradient
    owners: NDArray[Any]  # for each sum of a slice, its weight's position among them, or -1
    offset: int
    slices: int


@dataclass(frozen=True)
class Module:
    schedule: Schedule
    functions: tuple[Function, ...]  # each after those that it calls
    launches: Body
    kernels: Mapping[str, Sequence[Operation]]
    # The fields of `struct Call`, in this order. The arrays of the last two kinds change from launch to launch.
    pointers: tuple[Pointer, ...]
    integers: tuple[str, ...]
    launch_tensors: int
    launch_integers: int
    derived: Mapping[str, Int]  # from the call's sizes, in order
    buffers: Mapping[str, Int]  # bytes
    symbols: Mapping[Tensor | Update, str]  # the names of the schedule's buffers
    transformed: int  # floats at the start of the weights, which the kernel `napc_prepare` derives from the others
    weights: tuple[tuple[Weights, Packing], ...]  # one after another
    partial_sums: tuple[PartialSums, ...]
    timers: tuple[Operation | str, ...] = ()  # in a module for profiling, what each of a thread's timers measures

    @property
    def partials(self) -> int:
        return _room_for(self.partial_sums)

    @property
    def zeroed(self) -> list[str]:
        """The buffers that the runtime has to clear."""
        return [BARRIERS] if BARRIERS in self.buffers else []

    def __str__(self) -> str:
        return "\n\n".join(map(str, (*self.functions, Function("launches", (), (), self.launches))))


class _Built(NamedTuple):
    """The function for an operation, and so for all others of its structure."""

    operation: Operation
    name: str
    arguments: list[tuple[str, Hashable]]
    packed: PackedWeights


class ModuleBuilder:
    """What building a module takes on any target."""

    def __init__(self, schedule: Schedule, transformed: Mapping[Operation, int] = MappingProxyType({})) -> None:
        """`transformed` has the floats that operations need for weights in another form."""
        self.schedule, self.program = schedule, schedule.program
        *starts, self._transformed_size = accumulate(transformed.values(), initial=0)
        self._transformed = dict(zip(transformed, starts, strict=True))
        self.derived = dict(schedule.derived)
        self.pointers: dict[str, Pointer] = {}
        self.integers: dict[str, None] = {}
        self.kernels: dict[str, dict[Operation, None]] = defaultdict(dict)
        self.timers: dict[Operation | str, int] | None = None  # their numbers, in a module for profiling
        self._names = Names(*self.derived)
        self.symbols = {place: self._names.new(_buffer_name(place)) for place in schedule.buffers}
        self._sizes: dict[Int, Int] = {}
        self.buffers = {self.symbols[place]: self.size("bytes", size) for place, size in schedule.buffers.items()}
        self._functions: dict[Function, str] = {}
        self._served: dict[str, list[Operation]] = defaultdict(list)
        self._built: dict[Hashable, _Built] = {}
        self._weights: list[tuple[Weights, Packing]] = []
        self._packed_size = self._transformed_size
        self._partial_sums: dict[WeightGradient, PartialSums] = {}
        offset = 0
        for gradient, chosen in schedule.gradients.items():
            places = owners(gradient.window, chosen.tile)
            weights = gradient.window.weights, *gradient.aliases
            self._partial_sums[gradient] = PartialSums(weights, places, offset, chosen.slices)
            offset += places.size * chosen.slices
        self.partials = _room_for(self._partial_sums.values())

    def size(self, hint: str, value: Int) -> Int:
        """A number that follows from the call's sizes, which the host works out once."""
        if not value.terms or (value.atom and not value.atom.args):
            return value
        if value not in self._sizes:
            self.derived[name := self._names.new(hint)] = value
            self._sizes[value] = variable(name)
        return self._sizes[value]

    def field(self, pointer: Pointer) -> Pointer:
        """As a kernel finds it in its `struct Call`."""
        if pointer.name not in self.pointers or not pointer.const:
            self.pointers[pointer.name] = replace(pointer, offset=Int(0))
        return Pointer(f"call->{pointer.name}", pointer.type, pointer.offset, const=pointer.const)

    def from_call(self, value: Int, *local: str) -> Int:
        """With all variables but these read from the kernel's `struct Call`."""
        names = sorted(value.variables.difference(local))
        self.integers.update(dict.fromkeys(names))
        return value.substitute({name: variable(f"call->{name}") for name in names})

    def add(self, function: Function) -> str:
        """The name under which it is in the module, which is that of an earlier one if they are equal."""
        if (name := self._functions.get(function)) is None:
            name = self._functions[function] = self._names.new(function.name)
        return name

    def invoke(
        self,
        operation: Operation,
        build: Callable[[Builder, PackedWeights], None],
        bind: Callable[[str, Any], Operand],
        variant: Hashable = None,
        name: str | None = None,
    ) -> tuple[str, list[Operand]]:
        """An operation's function and arguments. `bind` gets each parameter's name, and what it stands for: an
        `Int`, a `Pointer` of the call, a `StepOf`, or an `Argument` with its offset.

        `build` is called only for a new structure, or a new `variant` of one. A function with a `name` is a helper.
        """
        forms, storage = self.schedule.analysis.forms, self.schedule.storage
        form = forms[operation]
        chosen = self.schedule.of(operation)
        # A function that goes over the steps itself also knows their slots.
        loops_over_steps = isinstance(chosen, GradientSchedule) and chosen.deferred
        places = (storage[t] if loops_over_steps else storage[t].geometry for t in self._tensors(operation))
        key = self._structure(operation), variant, *places
        if key not in self._built:
            self._built[key] = self._build(operation, build, name)
        built = self._built[key]
        if name is None:
            self._served[built.name].append(operation)
        tensors = dict(zip(self._tensors(built.operation), self._tensors(operation), strict=True))
        weights = dict(zip(forms[built.operation].weights, form.weights, strict=True))
        offsets = {Argument.WEIGHTS: self._packed_size, Argument.TRANSFORMED: self._transformed.get(operation, 0)}
        if isinstance(operation, WeightGradient):
            offsets[Argument.PARTIALS] = self._partial_sums[operation].offset
        self._weights += [(weights.get(first, first), packing) for first, packing in built.packed.offsets]
        self._packed_size += built.packed.size

        def instead(argument: Hashable) -> object:
            if isinstance(argument, StepOf):
                return StepOf(tensors.get(argument.tensor, argument.tensor), argument.lag, argument.shared)
            return (argument, offsets.get(argument, 0)) if isinstance(argument, Argument) else argument

        return built.name, [bind(hint.rstrip(digits), instead(argument)) for hint, argument in built.arguments]

    def _together(self, operation: Operation) -> tuple[Operation, ...]:
        """The operations that its function does."""
        chosen = self.schedule.of(operation)
        return (operation, *chosen.others) if isinstance(chosen, StagedGradient) else (operation,)

    def _tensors(self, operation: Operation) -> list[Tensor]:
        return [tensor for each in self._together(operation) for tensor in self.schedule.analysis.forms[each].tensors]

    def _structure(self, operation: Operation) -> Hashable:
        """All that its function depends on, but for which tensors it has and how they are stored."""
        tensors, forms = self._tensors(operation), self.schedule.analysis.forms
        parts: list[Hashable] = [*map(tensors.index, tensors)]
        for each in self._together(operation):
            chosen = self.schedule.of(each)
            parts += (
                forms[each].model,
                chosen.structure(tensors.index) if isinstance(chosen, StagedGradient) else chosen,
            )
        return tuple(parts)

    def _build(self, operation: Operation, build: Callable[[Builder, PackedWeights], None], name: str | None) -> _Built:
        b, packed = Builder(add_helper=self.add), PackedWeights()
        build(b, packed)
        layout = str(self.schedule.of(operation))
        function = optimise(b.function(name or _function_name(operation), f"{layout[0].upper()}{layout[1:]}."))
        arguments = [(parameter.name, b.arguments[parameter.name]) for parameter in function.parameters]
        return _Built(operation, self.add(function), arguments, packed)

    def _with_heading(self, function: Function, name: str) -> Function:
        if not (operations := self._served.get(name)):
            return replace(function, name=name)
        titles = [operation.title for operation in operations[:_MOST_NAMED]]
        if len(operations) > _MOST_NAMED:
            titles.append(f"and {len(operations) - _MOST_NAMED} more")
        verb = "Updates" if isinstance(operations[0], Update) else "Sums the gradient of"
        return replace(function, name=name, comment=(f"{verb} {'; '.join(titles)}.", *function.comment))

    def finish(self, launches: Body, launch_tensors: int = 0, launch_integers: int = 0) -> Module:
        self.field(Pointer("weights", Type.FLOAT, const=True))
        if self.program.backward:
            self.field(Pointer("partials", Type.PARTIAL))
            self.field(Pointer("gradient", Type.FLOAT))
            self.field(Pointer("sum_starts", Type.INT, const=True))
            self.field(Pointer("sum_runs", Type.INT, const=True))
        return Module(
            self.schedule,
            tuple(self._with_heading(function, name) for function, name in self._functions.items()),
            launches,
            {name: list(operations) for name, operations in self.kernels.items()},
            tuple(self.pointers.values()),
            tuple(self.integers),
            launch_tensors,
            launch_integers,
            self.derived,
            self.buffers,
            self.symbols,
            self._transformed_size,
            tuple(self._weights),
            tuple(self._partial_sums.values()),
            tuple(self.timers or ()),
        )


def _room_for(partial_sums: Iterable[PartialSums]) -> int:
    """How many partial sums there are; on the CPU, for each thread. A vector more, as zeros are added past the last."""
    return sum(each.owners.size * each.slices for each in partial_sums) + ALIGNMENT


def _function_name(operation: Operation) -> str:
    if isinstance(operation, WeightGradient):
        return f"gradient_of_{without_layer(operation.window.weights.name)}"
    return f"{'start' if operation.is_start else 'update'}_{name_of(next(iter(operation.stores)))}"


def _buffer_name(place: Tensor | Update) -> str:
    if isinstance(place, Tensor):
        return f"{identifier(place.name)}_cells"
    return f"{identifier(place.title)}_{'partials' if place.is_total else 'ranking'}"


def segments(b: Builder, program: Program, known: Callable[[Int], Int]) -> Iterator[tuple[bool, Int, Int]]:
    """Opens the loops over a call's segments of time. Yields whether to go forward, and the first and last step;
    `known` gives a size of the call as `b` can read it."""
    steps = known(STEPS)
    if not program.backward:
        yield True, Int(0), steps
        return
    length = known(SEGMENT)
    count = b.let("segments", ceil_div(steps, length))
    with b.loop("visit", 0, 2 * count - 1) as visit:
        part = b.let("part", minimum(visit, 2 * count - 2 - visit))
        first = b.let("first_step", part * length + minimum(part, 1))
        last = b.let("last_step", minimum((part + 1) * length, steps))
        yield True, first, last
        with b.when(visit >= count - 1):
            yield False, first, last

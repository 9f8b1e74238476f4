"""A network's plans, with their guards, sizes and launches printed as C over a `struct request *r`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.bundle.plan import Plan
from napc.emit.printer import INDENT, Printer, literal
from napc.ir.index import Int, variable
from napc.kernel.tree import For, If, Launch, Let, Statement
from napc.schedule.cpu.machine import ALL_LANES

_ARRAY = re.compile(r"(input|output|target|(?:input_|state_|next_state_)gradient|state|next_state)(\d+)(_frames)?")
_PER_LINE = 16


@dataclass
class Table:
    """An array of constants. Plans share it if theirs are equal."""

    name: str
    array: NDArray[Any]
    widths: set[int] = field(default_factory=set)

    @property
    def type(self) -> str:
        return {"f": "float", "i": "int"}[self.array.dtype.kind]

    @property
    def condition(self) -> str:
        return _condition(self.widths)

    @property
    def lines(self) -> Iterator[str]:
        return initialiser(self.array)


@dataclass(frozen=True)
class PrintedPlan:
    name: str
    slot: int
    condition: str  # for the preprocessor; empty if it is always compiled
    source: str
    shared: int
    launchers: Mapping[str, str]  # by kernel, the external function that starts it
    fields: Mapping[str, str]  # of the source's `struct Call`, each with its value
    admission: list[str]
    launches: list[str]
    buffers: int
    transformed: int  # floats in front of the gathered weights
    zeroed: int  # a buffer's number, or -1
    constants: str  # these three name Tables
    gather: str
    tables: list[str]


class PlanPrinter:
    """Prints plans one by one, and collects the variables and tables that they need."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.plans: dict[str, list[PrintedPlan]] = {}  # by entry point
        self.variables: set[str] = set()
        self._tables: dict[tuple[str, bytes], Table] = {}

    @property
    def tables(self) -> list[Table]:
        return list(self._tables.values())

    def add_entry(self, offered: Sequence[Plan]) -> None:
        """The plans of one entry point that some vector width can reach; napc-request.h picks the width."""
        reached = {width: _reachable(offered, width) for width in ALL_LANES}
        for plan in offered:
            if widths := {width for width in ALL_LANES if plan.name in reached[width]}:
                self.plans.setdefault(plan.entry, []).append(self._plan(plan, widths))

    def _plan(self, plan: Plan, widths: set[int]) -> PrintedPlan:
        module = plan.module
        host = _HostPrinter(f"{self.prefix}_{plan.name}", list(module.buffers), self.variables)
        launches = list(host.lines(module.launches))

        admission = []
        fits = plan.guard & (variable("shared_limit") >= plan.shared) if plan.shared else plan.guard
        if fits.value is None:
            admission.append(f"if (!({host.text(fits)})) return 0;")
        admission += [host.statement(Let(name, value)) for name, value in module.derived.items()]
        for number, (name, size) in enumerate(module.buffers.items()):
            admission.append(f"bytes[{number}] = {host.text(size)}; /* {name} */")
        admission.append("return 1;" if module.buffers else "return (void)bytes, 1;")

        pointers = [pointer.name for pointer in module.pointers]
        passed = [name for name in plan.tables if name in pointers]
        places = {name: f"r->buffers[{number}]" for number, name in enumerate(module.buffers)}
        places |= {name: f"r->tables[{number}]" for number, name in enumerate(passed)}
        fields = {name: places.get(name) or _member(name) for name in pointers}
        fields |= {name: host.member(name) for name in module.integers}
        for n in range(module.launch_tensors):
            fields[f"tensor[{n}]"] = f"r->buffers[{host.member(f'buffer{n}')}] + {host.member(f'offset{n}')}"
        fields |= {f"integer[{n}]": host.member(f"integer{n}") for n in range(module.launch_integers)}
        tables = {name: self._table(name, array, widths) for name, array in plan.tables.items()}
        return PrintedPlan(
            name=plan.name,
            slot=sum(map(len, self.plans.values())),
            condition=_condition(widths),
            source=plan.source,
            shared=plan.shared,
            launchers=host.launchers,
            fields=fields,
            admission=[INDENT + line for line in admission],
            launches=launches,
            buffers=len(module.buffers),
            transformed=module.transformed,
            zeroed=next((list(module.buffers).index(name) for name in module.zeroed), -1),
            constants=tables["constants"],
            gather=tables["gather"],
            tables=[tables[name] for name in passed],
        )

    def _table(self, kind: str, array: NDArray[Any], widths: set[int]) -> str:
        table = self._tables.setdefault((kind, array.tobytes()), Table(f"{kind}{len(self._tables)}", array))
        table.widths |= widths
        return table.name


class _HostPrinter(Printer):
    """Prints launch steps, whose variables are members of the request."""

    def __init__(self, stem: str, buffers: list[str], variables: set[str]) -> None:
        self.stem, self.variables = stem, variables
        self.buffers = {name: number for number, name in enumerate(buffers)}
        self.launchers: dict[str, str] = {}

    def member(self, name: str) -> str:
        if not _ARRAY.fullmatch(name):
            self.variables.add(name)
        return _member(name)

    def text(self, value: Int) -> str:
        return value.substitute({name: variable(self.member(name)) for name in value.variables}).bare()

    def statement(self, statement: Statement) -> str:
        match statement:
            case Launch(kernel, blocks, threads, shared, tensors, integers):
                values = {f"integer{n}": value for n, value in enumerate(integers)}
                for n, tensor in enumerate(tensors):
                    values |= {f"buffer{n}": Int(self.buffers[tensor.name]), f"offset{n}": tensor.offset}
                setting = "".join(f"{self.statement(Let(*each))} " for each in values.items())
                launcher = self.launchers.setdefault(kernel, f"{self.stem}_{kernel}")
                start = f"TRY(start(net, r, {launcher}, {self.text(blocks)}, {self.text(threads)}, {shared}));"
                return f"{{ {setting}{start} }}" if values else start
            case For(name, begin, end):
                i = self.member(name)
                return f"for ({i} = {self.text(begin)}; {i} < ({self.text(end)}); ++{i})"
            case If(condition):
                return f"if ({self.text(condition)})"
            case Let(name, Int() as value):
                return f"{self.member(name)} = {self.text(value)};"
        raise AssertionError(f"a host cannot do {statement}")


def initialiser(array: NDArray[Any]) -> Iterator[str]:
    """The lines between the braces."""
    words = list(map(literal if array.dtype == np.float32 else str, array.ravel().tolist()))
    for start in range(0, len(words), _PER_LINE):
        yield ", ".join(words[start : start + _PER_LINE]) + ","


def _member(name: str) -> str:
    """input0 is r->input[0], and input0_frames is r->input_frames[0]."""
    array = _ARRAY.fullmatch(name)
    return f"r->{array[1]}{array[3] or ''}[{array[2]}]" if array else f"r->{name}"


def _reachable(offered: Sequence[Plan], width: int) -> list[str]:
    """A CPU plan that admits every call hides those after it. A CUDA plan may still not fit the card."""
    names = []
    for plan in offered:
        holds = plan.guard.substitute({"lanes": width}).value
        if holds != 0:
            names.append(plan.name)
        if holds and plan.target == "cpu":
            break
    return names


def _condition(widths: Collection[int]) -> str:
    return " || ".join(f"NAPC_LANES == {width}" for width in sorted(widths)) if len(widths) < len(ALL_LANES) else ""

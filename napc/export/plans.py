"""A network's plans, with their guards, sizes and launches printed as C over a `struct request *r`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.bundle.choices import Choice
from napc.codegen.plan import Branch, Launch, Let, Loop, Plan, Step
from napc.codegen.writer import Writer, literal
from napc.ir.index import Int, variable

WIDTHS = (16, 8)  # of vectors; napc-request.h picks one
_ARRAY = re.compile(r"(output|target|(?:input|state|next_state)(?:_gradient)?)(\d+)(_frames)?")
_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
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

    def add_entry(self, offered: Sequence[Choice]) -> None:
        """The plans of one entry point that some vector width can reach."""
        reached = {width: _reachable(offered, width) for width in WIDTHS}
        for choice in offered:
            if widths := {width for width in WIDTHS if choice.name in reached[width]}:
                printed = self._plan(choice.build(), choice.guard, widths)
                self.plans.setdefault(choice.entry, []).append(printed)

    def _plan(self, plan: Plan, guard: Int, widths: set[int]) -> PrintedPlan:
        launchers: dict[str, str] = {}
        launches = Writer()
        self._steps(launches, plan.steps, f"{self.prefix}_{plan.name}", launchers)

        admission = Writer()
        fits = guard & (variable("shared_limit") >= plan.shared) if plan.shared else guard
        if fits.value is None:
            admission.line(f"if (!({self._text(fits)})) return 0;")
        for name, value in plan.derived.items():
            admission.line(f"{self._member(name)} = {self._text(value)};")
        for number, (name, size) in enumerate(plan.buffers.items()):
            admission.line(f"bytes[{number}] = {self._text(size)}; /* {name} */")
        if not plan.buffers:
            admission.line("(void)bytes;")
        admission.line("return 1;")

        passed = [name for name in plan.tables if name in plan.pointers]
        places = {name: f"r->buffers[{number}]" for number, name in enumerate(plan.buffers)}
        places |= {name: f"r->tables[{number}]" for number, name in enumerate(passed)}
        fields = {name: places.get(name) or _member(name) for name in plan.pointers}
        (zeroed,) = [list(plan.buffers).index(name) for name in plan.manifest()["zeroed"]] or [-1]
        tables = {name: self._table(name, array, widths) for name, array in plan.tables.items()}
        return PrintedPlan(
            name=plan.name,
            slot=sum(map(len, self.plans.values())),
            condition=_condition(widths),
            source=plan.source,
            shared=plan.shared,
            launchers=launchers,
            fields=fields | {name: self._member(name) for name in plan.integers},
            admission=admission.lines,
            launches=launches.lines,
            buffers=len(plan.buffers),
            zeroed=zeroed,
            constants=tables["constants"],
            gather=tables["gather"],
            tables=[tables[name] for name in passed],
        )

    def _steps(self, w: Writer, steps: Iterable[Step], stem: str, launchers: dict[str, str]) -> None:
        for step in steps:
            match step:
                case Launch(kernel, blocks, threads, shared):
                    launcher = launchers.setdefault(kernel, f"{stem}_{kernel}")
                    w.line(f"TRY(start(net, r, {launcher}, {self._text(blocks)}, {self._text(threads)}, {shared}));")
                case Loop(name, begin, end, body):
                    i = self._member(name)
                    with w.block(f"for ({i} = {self._text(begin)}; {i} < ({self._text(end)}); ++{i})"):
                        self._steps(w, body, stem, launchers)
                case Branch(condition, body):
                    with w.block(f"if ({self._text(condition)})"):
                        self._steps(w, body, stem, launchers)
                case Let(name, value):
                    w.line(f"{self._member(name)} = {self._text(value)};")

    def _text(self, value: Int) -> str:
        return _NAME.sub(lambda name: self._member(name[0]), value.bare("c"))

    def _member(self, name: str) -> str:
        if not _ARRAY.fullmatch(name):
            self.variables.add(name)
        return _member(name)

    def _table(self, kind: str, array: NDArray[Any], widths: set[int]) -> str:
        table = self._tables.setdefault((kind, array.tobytes()), Table(f"{kind}{len(self._tables)}", array))
        table.widths |= widths
        return table.name


def initialiser(array: NDArray[Any]) -> Iterator[str]:
    """The lines between the braces."""
    words = list(map(literal if array.dtype == np.float32 else str, array.ravel().tolist()))
    for start in range(0, len(words), _PER_LINE):
        yield ", ".join(words[start : start + _PER_LINE]) + ","


def _member(name: str) -> str:
    """input0 is r->input[0], and input0_frames is r->input_frames[0]."""
    array = _ARRAY.fullmatch(name)
    return f"r->{array[1]}{array[3] or ''}[{array[2]}]" if array else f"r->{name}"


def _reachable(offered: Sequence[Choice], width: int) -> list[str]:
    """A CPU plan that admits every call hides those after it. A CUDA plan may still not fit the card."""
    names = []
    for choice in offered:
        holds = choice.guard.substitute({"lanes": width}).value
        if holds != 0:
            names.append(choice.name)
        if holds and choice.target == "cpu":
            break
    return names


def _condition(widths: Collection[int]) -> str:
    return " || ".join(f"NAPC_LANES == {width}" for width in sorted(widths)) * (len(widths) < len(WIDTHS))

"""What building a plan takes on any target: names, tables, functions, and the template that prints them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2

from napc.codegen.loops import gather_sums, summed_windows
from napc.codegen.plan import BARRIERS, Part, Plan, Steps
from napc.codegen.pointwise import SPECIAL
from napc.codegen.tables import Tables
from napc.codegen.tiles import Machine, Tile, choose_tile, fit, interleave
from napc.codegen.writer import Writer, identifier
from napc.ir.index import Int
from napc.ir.program import Operation, Program, Update
from napc.ir.window import Grid
from napc.schedule.layout import Layout, TargetLayout
from napc.spec.algebra import Call, walk
from napc.spec.network import Network, Pair

_CALL_INTEGERS = ("batch", "height", "width", "steps", "first_output", "has_sequence_input", "return_state", "pullback")


@dataclass(frozen=True)
class Function:
    kind: str  # the macro of the target's template that prints it
    name: str
    comment: list[str]
    parameters: list[str]  # integers, after the call
    body: str
    threads: int  # the most that a CUDA kernel is launched with


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("napc.templates", "")
    return jinja2.Environment(loader=loader, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)


class Module:
    def __init__(self, name: str, network: Network, program: Program, layout: Layout, own: TargetLayout) -> None:
        self.name, self.network, self.program, self.layout, self.own = name, network, program, layout, own
        self.tables = Tables(program.parameters)
        self.symbols = {tensor: identifier(f"b{n}", tensor.name) for n, tensor in enumerate(program.tensors)}
        self.names = {
            op: identifier(f"{'update' if isinstance(op, Update) else 'correlate'}{n}", op.title.split(",")[0])
            for n, op in enumerate(program.operations)
        }
        self.integers = [*_CALL_INTEGERS, *(str(array.frames) for array in program.arrays)]
        self.derived: dict[str, Int] = {}
        self.buffers: dict[str, Int] = {}
        self.steps = Steps()
        self.functions: list[Function] = []
        self.parts: dict[Operation, Part] = {}
        self.tiles: dict[Update, Tile] = {}
        self.used: set[str] = set()

    def usual(self, size: Int) -> int:
        """A size at the spec's usual image size, which tiles are chosen for; 1 if rounding down leaves none."""
        return max(size.substitute({"height": self.network.size[0], "width": self.network.size[1]}).constant, 1)

    def usual_shape(self, grid: Grid) -> Pair:
        return self.usual(grid.rows), self.usual(grid.columns)

    def tile(self, update: Update, machine: Machine) -> Tile:
        if update.order:
            return Tile()
        sums = gather_sums(update)[1]
        if sums and (chosen := self.own.of(update.grid.layer).registers):
            rows, columns = (
                min(side, cells.value or side) for side, cells in zip(chosen[1:], update.grid.extents, strict=True)
            )
            tile = Tile(min(chosen[0], update.channels), rows, columns)
            return fit(tile, len(sums), machine) or tile
        windows, size = summed_windows(update), self.usual_shape(update.grid)
        tile = choose_tile(windows, len(sums), update.channels, size, machine)
        return interleave(tile, windows, update.channels, size, machine) if update.grid.columns.value else tile

    def scratch(self, update: Update, copy: Int, copies: Int) -> str:
        """Room for an integer for each cell of an ordered update: one of several such copies."""
        name, cells = f"{self.names[update]}_ranking", update.grid.rows * update.grid.columns
        if update.order == "activity":
            self.buffers[name] = 4 * copies * cells
        return f"call->{name} + (wide)({copy.bare()}) * ({cells.bare()})"

    @contextmanager
    def function(
        self, kind: str, name: str, comment: list[str], *parameters: str, threads: int = 0
    ) -> Iterator[Writer]:
        writer = Writer(*parameters, "call", "weights", "shared", "cell", "real", "idx", "wide", "step")
        yield writer
        body = "\n".join(writer.lines)
        words = set(re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", body)))
        used = [n for n in self.integers if n in words and n not in parameters and f"idx {n} =" not in body]
        self.used.update(used)
        head = "".join(f"    const idx {n} = call->{n};\n" for n in used)
        head += "    const float *weights = call->weights;\n" * ("weights" in words)
        self.functions.append(Function(kind, name, comment, list(parameters), head + body, threads))

    @contextmanager
    def operation(self, operation: Operation, layout: str, *parameters: str) -> Iterator[Writer]:
        name = self.names[operation]
        self.parts[operation] = Part(
            operation, name, layout, self.tiles[operation] if isinstance(operation, Update) else None
        )
        verb = "Updates" if isinstance(operation, Update) else "Sums the gradient of"
        with self.function("operation", name, [f"{verb} {operation.title}.", f"{layout}."], *parameters) as writer:
            yield writer

    def finish(self, template: str, kernels: dict[str, list[Operation]], shared: int = 0, **context: Any) -> Plan:
        tables, program = self.tables.arrays(), self.program
        fields = [("const float", "weights"), *(("float", array.symbol) for array in program.arrays)]
        if program.draws:
            fields.append(("const unsigned", "seed"))
        nodes = walk(*(root for update in program.forward for root in update.roots))
        special = any(isinstance(node, Call) and node.op in SPECIAL for node in nodes)
        if program.backward:
            fields += [("const float", "step_weights"), ("float", "gradient")]
            fields += [("const int", "sum_starts"), ("const int", "sum_runs")]
        if BARRIERS in self.buffers:
            fields.append(("const int", "stop"))
        kinds = {"partials": "partial", BARRIERS: "int"}
        fields += [(kinds.get(name, "cell"), name) for name in self.buffers]
        integers = [name for name in self.integers if name in self.used]
        source = (
            _environment()
            .get_template(template)
            .render(
                network=self.network.name,
                plan=self.name,
                fields=fields,
                integers=integers,
                functions=self.functions,
                parameters=program.parameters,
                ranks=any(update.order == "activity" for update in program.forward),
                gradient=bool(program.backward),
                draws=program.draws,
                special=special,
                **context,
            )
        )
        return Plan(
            self.name,
            program,
            source + "\n",
            tuple(name for _, name in fields),
            tuple(integers),
            self.derived,
            self.buffers,
            tables,
            self.steps.steps,
            {name: [self.parts[op] for op in operations] for name, operations in kernels.items()},
            shared,
            self.symbols,
        )


def products(operation: Operation) -> int:
    """Roughly the arithmetic for one cell, over all its channels."""
    nodes = walk(*operation.roots)
    return operation.channels * sum(getattr(node, "products", 2) for node in nodes)

"""Prints a module: the support code that its functions stand on, then `struct Call` and the functions."""

from __future__ import annotations

import textwrap
from functools import cache
from typing import Any

import jinja2

from napc.emit.printer import INDENT, Printer, declaration
from napc.kernel.module import Module
from napc.kernel.tree import Apply, Function, parts, statements
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cuda.machine import GRADIENT_THREADS
from napc_runtime.bundle import source_file

_WIDTH = 120
# Templates that few networks need, by the functions that they define.
_OPTIONAL = {
    "common/random": {"random_uniform"},
    "common/special": {"r_erf", "r_sin", "r_cos"},
    "common/ranking": {"rank_cells"},
    "cuda/lists": {"list_active_cells"},
    "cuda/mma": {"mma_bfloat16"},
    "cpu/lane_sums": {"add_lane_sums", "add_to_partials"},
    "cpu/bfloat16": {"add_pair_products"},
    "cpu/masks": {"compacting_order", "expanding_order"},
    "cpu/winograd": {"every_other"},
}


class CPrinter(Printer):
    def head(self, function: Function) -> str:
        return "void" if function.role == "kernel" else "static NOINLINE void"

    def function(self, function: Function) -> str:
        comment = [line for text in function.comment for line in textwrap.wrap(text, _WIDTH - 6)]
        head = [f"{self.head(function)} {function.name}("]
        for parameter in map(declaration, function.parameters):
            if len(head[-1]) + len(parameter) > _WIDTH - 3:
                head[-1:] = head[-1].rstrip(), INDENT * 2
            head[-1] += f"{parameter}, "
        head[-1] = head[-1].removesuffix(", ") + ") {"
        return "\n".join(["/* " + "\n   ".join(comment) + " */", *head, *self.lines(function.body), "}"])


class CudaPrinter(CPrinter):
    identities = ("splat", "keep_in_register")

    def head(self, function: Function) -> str:
        return "INLINE void"

    def function(self, function: Function) -> str:
        if function.launch_bounds is None:
            return super().function(function)
        bounds = "__launch_bounds__({}, {})".format(*function.launch_bounds)
        head = f'extern "C" __global__ void {bounds} {function.name}(const Call arguments) {{'
        lines = [f"/* {' '.join(function.comment)} */", head, f"{INDENT}const Call *call = &arguments;"]
        return "\n".join([*lines, *self.lines(function.body), "}"])


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("napc.templates", "")
    return jinja2.Environment(
        loader=loader,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )


def _render(template: str, **context: Any) -> str:
    return _environment().get_template(f"{template}.j2").render(**context)


_support = cache(_render)


def print_module(module: Module, network: str, plan: str) -> dict[str, str]:
    """The texts that make up its source, by their paths in a bundle. Plans share all but the last."""
    schedule, printer = module.schedule, CPrinter()
    if isinstance(schedule, CpuSchedule):
        target, lanes, axis = "cpu", schedule.lanes, "example" if schedule.kind == "examples" else "column"
        files = {f"cpu/{axis}s_x{lanes}.h": _support("cpu/support", lanes=lanes, lane_axis=axis)}
        files["cpu/team.h"] = _support("cpu/barrier")
        if schedule.kind == "sweep":
            files["cpu/sweep.h"] = _support("cpu/sweep")
    else:
        target, axis, printer = "cuda", None, CudaPrinter()
        files = {"cuda/support.cuh": _support("cuda/support")}
    used = (part for f in module.functions if f.role == "operation" for s in statements(f.body) for part in parts(s))
    called = {part.function for part in used if isinstance(part, Apply)}
    text = _render(
        f"{target}/plan",
        network=network,
        plan=plan,
        support=[path.rpartition("/")[2] for path in files],
        module=module,
        fields=[declaration(pointer) for pointer in module.pointers],
        optional=[name for name, functions in _OPTIONAL.items() if functions & called],
        lane_axis=axis,
        functions=map(printer.function, module.functions),
        sum_threads=GRADIENT_THREADS,
    )
    return {**files, source_file(target, plan): text}

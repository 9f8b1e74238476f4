"""What NVRTC makes of the workloads' CUDA kernels. It needs no GPU: python -m benchmarks.kernels"""

from __future__ import annotations

import argparse
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from benchmarks import pages
from benchmarks.sass import Trace, trace
from benchmarks.workloads import TEN
from napc.bench.workload import Workload
from napc.ir.program import Update
from napc.ir.window import Tensor
from napc.schedule.cuda.machine import CARDS
from napc.schedule.layout import Layout
from napc.schedule.storage import FLOAT_BYTES
from napc.spec import Network, load_network
from napc.tuning.explain import kernels_of, plan_call
from napc.tuning.nvrtc import Compiled, compile_cuda, disassemble
from napc_runtime.launch import Launch

ARCH = "sm_90"
LARGE_LAUNCH = 0.02  # of a call's instructions
HEADS = [
    "Workload",
    "Plan",
    "Launches (a step)",
    "Registers (spilled bytes)",
    "GB moved",
    "Most channels stored",
    "FMAs",
    "Instructions a staged float",
    "Fewest blocks",
    "16-byte loads, stores",
    "History reads (staged)",
]


@dataclass(frozen=True)
class Traced:
    kernel: str
    blocks: int
    trace: Trace


class Inspection:
    """Of the plan that an H100 would get for a call."""

    def __init__(self, network: Network, workload: Workload) -> None:
        card = CARDS[ARCH]
        self.run = plan_call(network, Layout(), workload, "cuda", card.facts(), card.memory)
        self.kernels, self.compiled = kernels_of(self.run), compile_cuda(self.run.plan.source, ARCH)

    @cached_property
    def launches(self) -> list[Traced]:
        """Those that differ in their step alone share one trace."""
        code, traces, found = disassemble(self._traceable().cubin), {}, []
        for launch in self.run.launches():
            if launch.kernel != "napc_reduce":  # whose loops follow tables
                key = launch.kernel, launch.blocks, *map(bool, launch.integers)
                if key not in traces:
                    traces[key] = trace(code[launch.kernel], self._call(launch), launch.blocks, launch.threads)
                found.append(Traced(launch.kernel, launch.blocks, traces[key]))
        return found

    def _traceable(self) -> Compiled:
        """The loops of a masked region follow its mask, which the trace does not have. It takes half of the cells."""
        half = "return blockDim.y * cells / 2;"  # which the compiler cannot know to be constant
        return compile_cuda(self.run.plan.source.replace("return list_tables()[4 + 2 * cells];", half), ARCH)

    def _call(self, launch: Launch) -> bytes:
        module = self.run.plan.module
        integers = [launch.variables.get(name, 0) for name in module.integers] + launch.integers
        return struct.pack(f"{8 * (len(module.pointers) + module.launch_tensors)}x{len(integers)}i", *integers)

    def total(self, of_weights: bool) -> Trace:
        """The launches that sum weight gradients, or the passes."""
        found = Trace()
        for launch in self.launches:
            if launch.kernel.startswith("weight_gradients") == of_weights:
                found.add(launch.trace)
        return found

    def share(self, opcode: str, of_weights: bool = False) -> float:
        executed = self.total(of_weights).executed
        return executed[opcode] / executed.total()

    @property
    def staging_cost(self) -> float | None:
        """Instructions for each float that the passes stage, in blocks at the border too."""
        passes, kernels = Trace(), self.run.plan.module.kernels
        for launch in self.launches if self.run.plan.kind != "resident" else ():
            # A region stages nothing, but writes its tables and lists to shared memory.
            if all(isinstance(op, Update) and not op.mask for op in kernels.get(launch.kernel, ())):
                passes.add(launch.trace)
        return passes.staging_instructions / passes.staged_floats if passes.staged_floats else None

    @property
    def fewest_blocks(self) -> int:
        """Of the large launches; if all are small, of those no smaller than the mean."""
        sizes = [launch.trace.executed.total() for launch in self.launches]
        least = sum(sizes) * min(LARGE_LAUNCH, 1 / len(sizes))
        return min(launch.blocks for launch, size in zip(self.launches, sizes, strict=True) if size >= least)

    @property
    def history_bytes(self) -> int:
        """Of all that weight gradients read, each value once."""
        run, channels = self.run, defaultdict[Tensor, int](int)
        for gradient in (gradient for gradient in run.program.weight_gradients if not gradient.mask):
            steps = sum(run.value(gradient.active, t=t) for t in range(run.variables["steps"] + 1))
            for tensor, _ in gradient.reads:
                own = steps if run.value(run.plan.schedule.storage[tensor].slots.varies) else min(steps, 1)
                channels[tensor] = max(channels[tensor], own * tensor.channels)
        floats = sum(count * run.value(t.grid.rows * t.grid.columns) for t, count in channels.items())
        return FLOAT_BYTES * floats * run.variables["batch"]

    def row(self, title: str) -> list[str]:
        schedule, used = self.run.plan.schedule, [self.compiled.kernels[kernel.name] for kernel in self.kernels]
        launches = str(sum(kernel.launches for kernel in self.kernels))
        return [
            title,
            schedule.kind,
            launches if schedule.kind == "resident" else f"{launches} ({len(schedule.orders[0].waves())})",
            f"{max(each.registers for each in used)} ({sum(each.spill_bytes for each in used)})",
            f"{sum(kernel.cost.bytes for kernel in self.kernels) / 1e9:.2f}",
            str(max((place.channels for place in schedule.buffers), default=0)),
            *self._traced(),
        ]

    def _traced(self) -> list[str]:
        passes, products, history = self.total(False), f"{self.share('FFMA'):.0%}", ""
        if passes.executed["HMMA"]:
            products += f", HMMA {self.share('HMMA'):.0%}"
        learned = [gradient for gradient in self.run.program.weight_gradients if gradient.window.source]
        if learned and all(gradient.mask for gradient in learned):
            history = "none"  # the passes sum them, from lists in shared memory
        elif self.run.program.weight_gradients:
            read, staged = (_moved(self.total(True), *names) for names in (("LDG", "LDGSTS"), ("LDGSTS",)))
            history = f"{read / self.history_bytes:.1f} ({staged / read:.0%})"
            products += f", weights {self.share('FFMA', of_weights=True):.0%}"
        wide = f"{_wide_share(passes, 'LDG', 'LDGSTS'):.0%}, {_wide_share(passes, 'STG'):.0%}"
        return [
            products,
            f"{self.staging_cost:.1f}" if self.staging_cost else "",
            str(self.fewest_blocks),
            wide,
            history,
        ]


def _moved(found: Trace, *opcodes: str) -> int:
    return sum(count for (opcode, _), count in found.moved.items() if opcode in opcodes)


def _wide_share(found: Trace, *opcodes: str) -> float:
    return sum(found.moved[opcode, 16] for opcode in opcodes) / _moved(found, *opcodes)


def workloads() -> Iterator[tuple[str, Network, Workload]]:
    """The book's ten, and today's eight in both precisions."""
    for case in TEN:
        yield case.title, load_network(case.spec), case.workload

    from benchmarks.networks.task import first_step  # these need PyTorch and ONNX
    from benchmarks.networks.today import EIGHT, GrowingNCA
    from napc.importer.pytorch import import_module

    for task in EIGHT:
        model, inputs = task.build()
        if isinstance(model, GrowingNCA):  # as it is timed
            network = load_network(task.name)
        else:
            network = import_module(model, first_step(inputs), state=dict(model.state), outputs=model.outputs).network
        workload = Workload(task.batch, steps=task.steps, gradient=task.gradient)
        yield task.title, network, workload
        yield f"{task.title}, bfloat16", replace(network, precision="bfloat16"), workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update docs/gpu.md")
    write = parser.parse_args().write
    rows = (Inspection(network, workload).row(title) for title, network, workload in workloads())
    print(text := pages.table(HEADS, rows))
    if write:
        pages.publish(pages.DOCS / "gpu.md", "kernels", text)


if __name__ == "__main__":
    main()

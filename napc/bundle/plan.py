"""A plan: one entry point for one target, from its schedule to what the runtime needs. Each stage is made on demand.

So is each imported: a call whose code is cached needs only the plans' guards.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from napc.ir.index import Int
from napc.ir.lower import Size
from napc.ir.pipeline import Entry, Pass
from napc.schedule.cpu.schedule import CpuSchedule
from napc.schedule.cuda.schedule import CudaSchedule
from napc.schedule.schedule import Kind

if TYPE_CHECKING:
    from napc.bundle.tables import Tables
    from napc.kernel.module import Module


@dataclass(frozen=True)
class Plan:
    network: str
    name: str
    target: str
    entry: Entry
    kind: Kind
    lanes: int  # 0 in CUDA
    size: Size
    optional: tuple[Pass, ...]  # the passes that its program has had beyond every program's
    guard: Int  # the runtime takes the first plan whose guard holds
    decide: Callable[[], CpuSchedule | CudaSchedule]
    profiled: bool = False  # whether each operation can be timed

    @cached_property
    def schedule(self) -> CpuSchedule | CudaSchedule:
        return self.decide()

    @cached_property
    def module(self) -> Module:
        from napc.kernel.cpu.module import build_cpu
        from napc.kernel.cuda.module import build_cuda

        if isinstance(self.schedule, CpuSchedule):
            return build_cpu(self.schedule, self.profiled)
        return build_cuda(self.schedule, self.profiled)

    @cached_property
    def files(self) -> dict[str, str]:
        from napc.emit.source import print_module

        return print_module(self.module, self.network, self.name)

    @property
    def source(self) -> str:
        return "".join(self.files.values())

    @cached_property
    def tables(self) -> Tables:
        from napc.bundle.tables import tables_of

        return tables_of(self.module)

    @property
    def shared(self) -> int:
        """The most bytes of shared memory that a launch asks for."""
        return self.schedule.shared_bytes if isinstance(self.schedule, CudaSchedule) else 0

    @cached_property
    def manifest(self) -> dict[str, Any]:
        from napc.bundle.plan_manifest import plan_manifest

        return plan_manifest(self.module, self.shared)

"""What the runtime would do for a call on a given device, worked out by the runtime's own code without the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from napc.bundle.choices import choices
from napc.bundle.manifest import make_bundle
from napc.bundle.plan import Plan
from napc.ir.index import Int
from napc.ir.pipeline import Entry
from napc.ir.program import Program
from napc.schedule.cpu.machine import ALL_LANES
from napc.schedule.layout import Layout
from napc.spec.network import Network
from napc_runtime.arguments import Sizes
from napc_runtime.bundle import Code
from napc_runtime.calls import call_variables
from napc_runtime.launch import Launch, choose, evaluate, expand, layout_warnings


@dataclass(frozen=True)
class DryRun:
    plan: Plan
    variables: Mapping[str, int]
    manifest: Mapping[str, Any]

    @property
    def program(self) -> Program:
        return self.plan.schedule.program

    def value(self, number: Int, **more: int) -> int:
        return evaluate(number.bare("python"), {**self.variables, **more})

    @property
    def buffers(self) -> dict[str, int]:
        """Bytes of working memory."""
        return {name: self.value(size) for name, size in self.plan.module.buffers.items()}

    @property
    def layout_warnings(self) -> list[str]:
        plan = {"name": self.plan.name, "target": self.plan.target, "kind": self.plan.kind}
        return list(layout_warnings(self.manifest, plan))

    @property
    def is_refused(self) -> bool:
        """For taking more memory than the layout allows."""
        return sum(self.buffers.values()) > (self.manifest["asked"]["memory"] or inf)

    def launches(self) -> Iterator[Launch]:
        return expand(self.plan.manifest["steps"], dict(self.variables))


def dry_run(
    network: Network,
    layout: Layout,
    target: str,
    entry: Entry,
    sizes: Sizes,
    facts: Mapping[str, int],
    profiled: bool = False,
) -> DryRun:
    """For `run` or `loss_and_grad`, without sequences. `facts` are a device's, with the `memory` that it can spare."""
    offered = {plan.name: plan for plan in choices(network, layout, ALL_LANES) if plan.target == target}
    if profiled:
        offered = {name: replace(plan, profiled=True) for name, plan in offered.items()}
    bundle = make_bundle(network, layout, {}, lanes=ALL_LANES)
    bundle = bundle._replace(code=lambda _, name: Code(offered[name].manifest, {}, {}))
    frames = {f"input{n}": 1 for n in range(len(network.inputs))}
    frames |= {f"{'target' if entry == 'gradient' else 'output'}{n}": 1 for n in range(len(network.outputs))}
    variables = call_variables(bundle.manifest, sizes, frames, sizes.steps if entry == "run" else 1)
    plan, _, known = choose(bundle, target, entry, {**variables, **facts})
    return DryRun(offered[plan["name"]], known, bundle.manifest)

"""A network and its plans as the runtime takes them: a bundle, in memory or as a folder."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from numpy.typing import NDArray

from napc.bundle.choices import choices
from napc.bundle.plan import Plan
from napc.ir.lower import carried, optional_inputs
from napc.ir.pipeline import ENTRIES, Entry
from napc.schedule.cpu.machine import BUNDLED_LANES
from napc.schedule.layout import Layout
from napc.spec.network import SEED_PER_STEP, Feature, Network
from napc_runtime.bundle import FORMAT, Bundle, Code


def make_bundle(
    network: Network,
    layout: Layout,
    start: Mapping[str, NDArray[Any]],
    seed: int = 0,
    lanes: Sequence[int] = BUNDLED_LANES,
    entries: Sequence[Entry] = ENTRIES,
) -> Bundle:
    """A plan is generated when it is first asked for. `start` holds the untrained parameters, and `seed` is
    that of the first call that draws random numbers."""
    plans = _Plans(network, layout, tuple(lanes), tuple(entries), os.urandom(16))

    def array(feature: Feature, channels: int | None = None) -> dict[str, Any]:
        return {"channels": channels or feature.count, "scale": feature.scale, "range": list(feature.range)}

    optional = optional_inputs(network)
    # Lists, because the kernels number these, and tools that write JSON may sort mappings.
    manifest = {
        "format": FORMAT,
        "name": network.name,
        "spec": {"text": network.text, "constants": {name: float(value) for name, value in network.constants.items()}},
        "size": list(network.size),
        "tied": network.tied,
        "serial": network.is_serial,
        "steps": network.steps,
        "seed": int(seed) % 2**32,
        "seed_per_step": SEED_PER_STEP,
        "inputs": [
            {
                "name": name,
                **array(feature),
                "optional": name in optional or bool(feature.random),
                "random": feature.random,
            }
            for name, feature in (network.inputs | network.random_inputs).items()
        ],
        "outputs": [
            {"name": name, **array(network.features[source.feature], source.stop - source.start)}
            for name, source in network.outputs.items()
        ],
        "states": [{"name": feature.name, **array(feature)} for feature in carried(network)],
        "parameters": [{"name": p.name, "shape": list(p.shape), "sign": p.sign} for p in network.parameters.values()],
        "migrate": dict(network.migrate),
        # What the layout asks for and a call may be unable to have; the runtime then warns.
        "asked": {"resident": layout.cuda.plan == "resident" and not layout.cuda.calls, "memory": layout.memory},
        "plans": [
            {
                "name": plan.name,
                "target": plan.target,
                "entry": plan.entry,
                "kind": plan.kind,
                "lanes": plan.lanes,
                "guard": plan.guard.bare("python"),
            }
            for plan in plans.offered.values()
        ],
    }
    return Bundle(manifest, plans.code, start)


@dataclass(frozen=True)
class _Plans:
    """A pickle holds only what they are generated from. Its copies are equal, by their `identity`."""

    network: Network = field(compare=False)
    layout: Layout = field(compare=False)
    lanes: tuple[int, ...]
    entries: tuple[Entry, ...]
    identity: bytes

    @cached_property
    def offered(self) -> dict[tuple[str, str], Plan]:
        return {(plan.target, plan.name): plan for plan in choices(self.network, self.layout, self.lanes, self.entries)}

    def code(self, target: str, name: str) -> Code:
        plan = self.offered[target, name]
        return Code({**plan.manifest, "sources": list(plan.files)}, plan.files, plan.tables)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.network, self.layout, self.lanes, self.entries, self.identity)


def _unpickled(*fields: Any) -> _Plans:
    return _first_copy(_Plans(*fields))


@lru_cache(8)
def _first_copy(plans: _Plans) -> _Plans:
    """A pool's worker may get the network with every task, and so generates its kernels only for the first."""
    return plans

"""What every feature and projection holds at each step, from the compiled kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.show.panels import shrunk
from napc.spec.algebra import Var, X
from napc.spec.network import Feature, Network, Pair, Projection, Source, Value
from napc_runtime import Net

LARGEST_SIDE = 320  # of a plane that is kept
MOST_CHANNELS = 64
MOST_FRAMES = 40


@dataclass(frozen=True)
class Trace:
    planes: NDArray[np.float32]  # [frame, channel, row, column], the first channels alone if there are many
    strength: NDArray[np.float64]  # the root mean square after every step
    shape: Pair  # before shrinking


@dataclass(frozen=True)
class Recording:
    steps: Sequence[int]  # of the frames, counted from 1
    traces: Mapping[str, Trace]  # by layer.feature and layer.feature.projection


def probed(network: Network, features: Collection[str], potentials: bool) -> Network:
    """The same computation, whose outputs are these features and, if asked, their projections' potentials.

    A projection that reads its own feature in the middle of an ordered update has no potential that another
    feature could hold, and is left out.
    """
    probes = {
        name: [_probe(network.features[name], p) for p in network.features[name].projections if _is_whole(p)]
        for name in (features if potentials else ())
    }

    def with_probes(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(each for name in names for each in (*(probe.name for probe in probes.get(name, ())), name))

    known = {**network.features, **{probe.name: probe for group in probes.values() for probe in group}}
    return replace(
        network,
        layers=tuple(replace(layer, features=with_probes(layer.features)) for layer in network.layers),
        features={name: known[name] for name in with_probes(list(network.features))},
        order=with_probes(network.order),
        outputs={name: Source(name, 0, known[name].count) for name in with_probes(list(features))},
        layout={},
    )


def _is_whole(p: Projection) -> bool:
    return not any(source.fresh for source in p.sources)


def _probe(feature: Feature, p: Projection) -> Feature:
    zeros = Value((feature.count,), np.zeros(feature.count))
    return replace(
        feature,
        name=f"{feature.name}.{p.name}",
        projections=(p,),
        combine=Var(p.name),
        bias=zeros,
        transfer=X,
        initial=zeros,
        update="parallel",
    )


def record(net: Net, inputs: Mapping[str, Any], steps: int) -> Recording:
    """Of the first example. A step at a time, so that a photograph needs the memory of one step."""
    kept = spread(steps, MOST_FRAMES)
    planes, strengths = defaultdict(list), defaultdict(list)
    stream = net.stream()
    for step in range(1, steps + 1):
        outputs = stream.step(inputs)
        for name, (activity, *_) in outputs.items():
            strengths[name].append(np.sqrt(np.square(activity, dtype=np.float64).mean()))
            if step in kept:
                planes[name].append([shrunk(plane, LARGEST_SIDE) for plane in activity[:MOST_CHANNELS]])
    traces = {
        name: Trace(np.array(planes[name]), np.array(strengths[name]), x.shape[2:]) for name, x in outputs.items()
    }
    return Recording(kept, traces)


def spread(count: int, most: int) -> list[int]:
    """At most `most` of 1 to `count`, with both ends. They lie closer at the start, where activities change most."""
    if count <= most:
        return list(range(1, count + 1))
    return [n + 1 + round((count - most) * (n / (most - 1)) ** 3) for n in range(most)]

"""What every feature and projection holds at each step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.show.panels import shrunk
from napc.spec.algebra import Var, X
from napc.spec.network import Feature, Network, Pair, Projection, Source, Value
from napc_runtime import Net

MAX_SIDE = 320  # of a plane that is kept
MAX_CHANNELS = 64
MAX_FRAMES = 40

# Rough costs in seconds, from profiles of the shipped specs. They only choose between two ways to the same values.
_REFERENCE_PER_PRODUCT, _REFERENCE_PER_VALUE, _REFERENCE_PER_CALL = 1e-9, 2e-8, 2e-4
_BUILD, _BUILD_PER_FEATURE = 1.0, 0.02
_MAX_REFERENCE_VALUES = 20_000_000  # it keeps every step, in float64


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
        normalize=None,
        parameters={},
    )


def reference_is_quicker(network: Network, pixels: int, steps: int) -> bool:
    """Whether NumPy is done with so many pixels of the finest layer before kernels would be built."""
    products = values = calls = 0.0
    for feature in network.features.values():
        cells = pixels / feature.scale**2 if feature.scale else 1
        values += cells * feature.count
        products += sum(cells * math.prod(p.weights.shape) for p in feature.projections)
        calls += len(feature.projections) if feature.update == "parallel" else cells
    seconds = steps * (products * _REFERENCE_PER_PRODUCT + values * _REFERENCE_PER_VALUE + calls * _REFERENCE_PER_CALL)
    return steps * values <= _MAX_REFERENCE_VALUES and seconds < _BUILD + _BUILD_PER_FEATURE * len(network.features)


def record(net: Net, inputs: Mapping[str, Any], steps: int, seed: int = 0) -> Recording:
    """Of the first example."""
    kept = spread(steps, MAX_FRAMES)
    planes, strengths = defaultdict(list), defaultdict(list)
    for step, outputs in enumerate(_each_step(net, inputs, steps, seed), 1):
        for name, (activity, *_) in outputs.items():
            squares = np.einsum("chw,chw->", activity, activity, dtype=np.float64)  # needs no copy in float64
            strengths[name].append(np.sqrt(squares / activity.size))
            if step in kept:
                planes[name].append([shrunk(plane, MAX_SIDE) for plane in activity[:MAX_CHANNELS]])
    traces = {
        name: Trace(np.array(planes[name]), np.array(strengths[name]), x.shape[2:]) for name, x in outputs.items()
    }
    return Recording(kept, traces)


def _each_step(net: Net, inputs: Mapping[str, Any], steps: int, seed: int) -> Iterator[Mapping[str, Any]]:
    """Kernels take a step at a time, so that a photograph needs the memory of one step."""
    if net.backend == "reference":
        history = net.run(inputs, steps, every_step=True, seed=seed)
        return ({name: frames[:, step] for name, frames in history.items()} for step in range(steps))
    stream = net.stream(seed)
    return (stream.step(inputs) for _ in range(steps))


def spread(count: int, limit: int) -> list[int]:
    """At most `limit` of 1 to `count`, with both ends. They lie closer at the start, where activities change most."""
    if count <= limit:
        return list(range(1, count + 1))
    return [n + 1 + round((count - limit) * (n / (limit - 1)) ** 3) for n in range(limit)]

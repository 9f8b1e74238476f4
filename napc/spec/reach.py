"""How many steps the inputs take to reach each feature."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping

from napc.spec.algebra import Var, walk
from napc.spec.network import Feature


def first_steps(features: Mapping[str, Feature]) -> dict[str, int]:
    """The first step at which each feature depends on an input. One that never does is left out."""
    readers: defaultdict[str, list[tuple[str, bool]]] = defaultdict(list)
    queue = [(1, name) for name, feature in features.items() if feature.input is not None]
    for name, feature in features.items():
        used = set(walk(feature.combine))
        sources = [s for p in feature.projections if Var(p.name) in used for s in p.sources]
        if feature.where:
            sources.append(feature.where)
        for source in sources:
            origin = features[source.feature]
            # Before step 1 an input already shows its first frame, and so does a feature that starts from it.
            if source.delayed and (origin.input is not None or isinstance(origin.initial, str)):
                queue.append((1, name))
            readers[source.feature].append((name, source.delayed))
    heapq.heapify(queue)
    steps: dict[str, int] = {}
    while queue:
        step, name = heapq.heappop(queue)
        if name not in steps:
            steps[name] = step
            for reader, delayed in readers[name]:
                heapq.heappush(queue, (step + 1 if delayed else step, reader))
    return steps

"""What a feature's cells read through its learned projection: the patches that an unsupervised rule learns from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napc.reference import windows_of
from napc.spec.network import Feature, Network, Projection
from napc_runtime import ArgumentError

Arrays = Mapping[str, NDArray[np.float32]]


def learned_projection(network: Network, feature: Feature) -> Projection:
    projection, *others = (p for p in feature.projections if p.weights.parameter)
    weights = network.parameters.get(f"{feature.name}.{projection.name}.weights")
    plain = projection.direction != "backward" and not projection.channelwise and projection.groups == 1
    if others or not (plain and weights and weights.sign == "positive"):
        raise ArgumentError(
            "it needs exactly one projection with learned weights, forward or lateral and not channelwise "
            "or in groups, with `sign: positive`"
        )
    return projection


class Stimuli:
    def __init__(self, network: Network, feature: Feature, projection: Projection) -> None:
        self._feature, self._projection = feature.name, projection
        self._borders = {source.feature: network.features[source.feature].border for source in projection.sources}
        self.reads = list(dict.fromkeys([*self._borders, feature.name]))

    def at(self, activities: Arrays, n: NDArray[Any], y: NDArray[Any], x: NDArray[Any]) -> NDArray[Any]:
        """[cell, source channel, row, column], for the cells of these examples, rows and columns."""
        sources = [
            (activities[s.feature][:, s.start : s.stop], self._borders[s.feature]) for s in self._projection.sources
        ]
        return windows_of(self._projection, sources, activities[self._feature].shape[2:])[n, :, y, x]

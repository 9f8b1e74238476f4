"""Sparse features by Hebbian learning and competition (Behnke 2003, sections 5.2.2 to 5.2.4).

The book learns from one hypercolumn at a time. Here an update is the mean over those of a batch, so that the book's
learning rate is `rate` times the feature's channels, divided by the hypercolumns that learn.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from napc.learn.rules.stimuli import Arrays, Stimuli, learned_projection
from napc.spec import Network
from napc.spec.network import Feature, Projection
from napc_runtime import ArgumentError

_FIRST_EXCITATION = 2
_MOST_LARGER_NEIGHBOURS = 2


class Hebbian:
    """`activity` is what a winner should reach, and `gain_rate` the three competitions' share of the rate."""

    def __init__(self, network: Network, feature: Feature, activity: float = 0.75, gain_rate: float = 0.1) -> None:
        self._feature, self._wanted, self._gain_rate = feature, activity, gain_rate
        self._specific, unspecific = _projections(network, feature)
        self._input_sum, self._sum = unspecific.sources[0], _sum_of(network, feature)
        self._stimuli = Stimuli(network, feature, self._specific)
        self.reads = list(dict.fromkeys([*self._stimuli.reads, self._input_sum.feature, self._sum]))
        self._weights, self._excitation, self._inhibition = (
            f"{feature.name}.{projection.name}.{kind}"
            for projection, kind in ((self._specific, "weights"), (self._specific, "gain"), (unspecific, "gain"))
        )
        # The book's H: one in the centre, and falling to zero at the window's rim.
        hat = np.outer(*(np.sin(np.pi * (np.arange(side) + 0.5) / side) for side in self._specific.window))
        self._hat = (hat / hat.max()).astype(np.float32)

    def start(self, parameters: Arrays) -> None:
        _normalise(np.multiply(parameters[self._weights], self._hat, out=parameters[self._weights]))
        parameters[self._excitation][:] = _FIRST_EXCITATION
        parameters[self._inhibition][:] = 0

    def contests(self, activities: Arrays) -> NDArray[np.bool_]:
        """[N, H, W]: the hypercolumns that learn. They are active, and lie on a peak or a ridge of the input sum."""
        below = activities[self._input_sum.feature][:, self._input_sum.start]
        neighbours = sliding_window_view(np.pad(below, ((0, 0), (1, 1), (1, 1))), below.shape[1:], axis=(1, 2))
        larger = (neighbours > below[:, None, None]).sum(axis=(1, 2))
        active = activities[self._feature.name].max(axis=1) > 0  # where all are silent, there is no winner
        return np.asarray((below > 0) & active & (larger <= _MOST_LARGER_NEIGHBOURS))

    def learn(self, activities: Arrays, parameters: Arrays, rate: float) -> float:
        """The loss is the mean squared distance of the winners from the wanted activity."""
        n, y, x = np.nonzero(self.contests(activities))
        if not len(n):
            return 0
        own, count = activities[self._feature.name], self._feature.count
        cells = own[n, :, y, x]
        won = (cells.argmax(axis=1)[:, None] == np.arange(count)).astype(np.float32)
        second, best = np.sort(cells, axis=1)[:, -2:].T
        eta = rate * count / len(n)

        stimuli = self._stimuli.at(activities, n, y, x)
        weights = parameters[self._weights]
        weights += eta * self._hat * np.tensordot(won.T * (best - second), stimuli, 1)  # equation 5.2
        _normalise(weights)

        missing = (
            activities[self._input_sum.feature][n, self._input_sum.start, y, x] - activities[self._sum][n, 0, y, x]
        )
        fairness = (count * won.sum(axis=0) - len(n)) / (count - 1)  # equation 5.3
        completeness = missing @ cells / count  # equation 5.4
        sparseness = (self._wanted - best) @ won  # equation 5.5
        excitation = parameters[self._excitation] + self._gain_rate * eta * (sparseness + completeness)
        inhibition = parameters[self._inhibition] + self._gain_rate * eta * (fairness - completeness)
        # A gain that would turn negative hands the rest to the other.
        parameters[self._excitation][:] = np.maximum(excitation, 0) - np.minimum(inhibition, 0)
        parameters[self._inhibition][:] = np.maximum(inhibition, 0) - np.minimum(excitation, 0)
        return float(np.square(self._wanted - best).mean())


def _normalise(weights: NDArray[Any]) -> None:
    weights /= weights.sum(axis=(1, 2, 3), keepdims=True)


def _projections(network: Network, feature: Feature) -> tuple[Projection, Projection]:
    """The specific excitation and the unspecific inhibition."""
    if feature.count < 2:
        raise ArgumentError("its channels compete, so it needs a `count` of 2 or more")
    specific = learned_projection(network, feature)
    if not specific.gain.parameter:
        raise ArgumentError(f'its projection "{specific.name}" needs `gain: learn`')
    unspecific = [
        p
        for p in feature.projections
        if p.weights.fixed is not None
        and (p.weights.fixed < 0).all()
        and (p.direction, p.window, p.offset) == ("lateral", (1, 1), (0, 0))
        and sum(source.stop - source.start for source in p.sources) == 1
        and p.gain.parameter
    ]
    if len(unspecific) != 1:
        raise ArgumentError(
            "it needs exactly one inhibitory projection, `{from: SUM, weights: -1, gain: learn}`, "
            "from a feature of its layer that sums its sources"
        )
    return specific, unspecific[0]


def _sum_of(network: Network, feature: Feature) -> str:
    for other in network.features.values():
        read = {source.feature for projection in other.projections for source in projection.sources}
        if other.layer == feature.layer and other.count == 1 and read == {feature.name}:
            return other.name
    raise ArgumentError("it needs a feature of one channel in its layer that sums it and reads nothing else")

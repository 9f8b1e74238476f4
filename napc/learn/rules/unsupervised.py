"""Unsupervised rules, which change a feature's parameters by what its cells read and do. They need no targets.

A rule is a class in RULES, with its settings under `rule` in the schema. The features take equal shares of the run,
in update order, so each learns from sources that have finished learning. The loop is that of supervised training.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from napc.learn.config import Recipe, matching
from napc.learn.data.batch import Batch
from napc.learn.optimization.objective import Call
from napc.learn.ranks import to_host
from napc.learn.rules.hebbian import Hebbian
from napc.learn.rules.profiles import Profiles
from napc.learn.rules.stimuli import Arrays
from napc.spec import Network
from napc.spec.network import Feature, Source
from napc_runtime import ArgumentError, Net


class Learner(Protocol):
    """A rule at one feature. It changes `parameters` in place, and remembers nothing, so that a run can resume."""

    @property
    def reads(self) -> Collection[str]:
        """The features whose activities it needs, as layer.feature."""

    def start(self, parameters: Arrays) -> None:
        """Makes the spec's starting values fit the rule. Values from the recipe's `weights` replace them."""

    def learn(self, activities: Arrays, parameters: Arrays, rate: float) -> float:
        """One update from a batch's activities, [N, C, H, W] after the last step. Returns a loss for the log."""


# From the network, the feature and the rule's settings. An ArgumentError says what the feature lacks.
RULES: dict[str, Callable[..., Learner]] = {
    "hebbian": Hebbian,
    "nmf": Profiles,
}


class Unsupervised:
    def __init__(self, network: Network, recipe: Recipe, compile: Callable[[Network], Net]) -> None:
        assert recipe.rule is not None
        ((name, settings),) = recipe.rule.items()
        self.learners: list[Learner] = []
        for feature in _learning(network, recipe):
            try:
                self.learners.append(RULES[name](network, feature, **settings))
            except ArgumentError as error:
                raise ArgumentError(
                    f'the rule {name} cannot train "{feature.name}": {error}; change the spec, or name it in `freeze`'
                ) from None
        if not self.learners:
            raise ArgumentError(f"the rule {name} has no weights to train; write `learn` for some, or freeze fewer")
        if recipe.updates and recipe.updates < (count := len(self.learners)):
            raise ArgumentError(f"{count} features learn in turn, so the run needs at least {count} updates")
        # A network for each, from which the compiler drops the layers above it.
        self._nets = [compile(showing(network, learner.reads)) for learner in self.learners]

    def descent(
        self, stage: int, batch: Batch, call: Call, parameters: Any, rate: float
    ) -> tuple[float, NDArray[np.float32]]:
        """The loss, and the negative of that learner's move, which stands in for a gradient."""
        if call.return_state:
            raise ArgumentError("a rule learns from the last step of whole sequences; remove `steps`")
        net, before = self._nets[stage], to_host(parameters)
        outputs = net.run(batch.inputs, call.steps, seed=call.seed, parameters=before)
        activities, after = {name: to_host(array) for name, array in outputs.items()}, before.copy()
        if not all(np.isfinite(array).all() for array in activities.values()):
            return np.nan, after  # a NaN would only lose every competition, and go unnoticed
        return self.learners[stage].learn(activities, net.parameters.split(after), rate), before - after


def _learning(network: Network, recipe: Recipe) -> list[Feature]:
    free = network.parameters.keys() - matching(recipe.freeze, network.parameters)
    owners = {name.rsplit(".", 2)[0] for name in free if name.endswith(".weights")}
    return [network.features[name] for name in network.order if name in owners]


def showing(network: Network, names: Collection[str]) -> Network:
    """The network with these features as its outputs."""
    return replace(network, outputs={name: Source(name, 0, network.features[name].count) for name in names})

"""Receptive field profiles by non-negative matrix factorisation (Bax, Heidemann and Ritter, section 3).

The paper factorises one sample of patches. Here each update factorises a batch's patches, starting from the profiles
so far, and moves the share `rate` of the way to the result.
"""

from __future__ import annotations

import numpy as np

from napc.learn.rules.nmf import factorise, project
from napc.learn.rules.stimuli import Arrays, Stimuli, learned_projection
from napc.spec.network import Feature, Network
from napc_runtime import ArgumentError


class Profiles:
    def __init__(
        self,
        network: Network,
        feature: Feature,
        w_sparseness: float | None = None,
        h_sparseness: float | None = None,
        patches: int = 4000,
        sweeps: int = 20,
    ) -> None:
        projection = learned_projection(network, feature)
        self._feature, self._weights = feature.name, f"{feature.name}.{projection.name}.weights"
        if w_sparseness and np.prod(network.parameters[self._weights].shape[1:]) < 2:
            raise ArgumentError("a profile of one weight has no sparseness")
        self._stimuli = Stimuli(network, feature, projection)
        self._w_sparseness, self._h_sparseness = w_sparseness, h_sparseness
        self._patches, self._sweeps = int(patches), int(sweeps)
        self.reads = self._stimuli.reads

    def start(self, parameters: Arrays) -> None:
        for profile in parameters[self._weights]:
            profile /= np.linalg.norm(profile)

    def learn(self, activities: Arrays, parameters: Arrays, rate: float) -> float:
        """The loss is the share of the patches' energy that the factorisation leaves unexplained."""
        shape = activities[self._feature][:, 0].shape
        chosen = np.random.default_rng(0).permutation(np.prod(shape))[: self._patches]
        patches = self._stimuli.at(activities, *np.unravel_index(chosen, shape)).reshape(len(chosen), -1)
        patches = np.maximum(patches[(patches > 0).any(axis=1)], 0).T
        if patches.shape[1] < 2:
            return 0
        weights = parameters[self._weights]
        before = weights.reshape(len(weights), -1)
        w, h = factorise(patches, before.T, self._sweeps, self._w_sparseness, self._h_sparseness)
        for profile, moved in zip(weights, before + min(rate, 1) * (w.T - before), strict=True):
            unit = project(moved, self._w_sparseness) if self._w_sparseness else moved / np.linalg.norm(moved)
            profile[...] = unit.reshape(profile.shape)
        return float(np.square(patches - w @ h).sum() / np.square(patches).sum())

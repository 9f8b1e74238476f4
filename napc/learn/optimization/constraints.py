"""What holds for single parameters: where they start, weight decay, freezing, unit gradients and signs."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, pairwise
from math import prod
from os import PathLike
from typing import Any

import numpy as np

from napc.learn.config import Recipe, matching
from napc.spec import Network, find_weights
from napc.spec.network import Parameter
from napc_runtime import ArgumentError, BundleError, Net
from napc_runtime.parameters import read_parameters

_SHORTEST = 1e-30  # keeps a gradient of length 0 at 0


def load_start(net: Net, recipe: Recipe) -> None:
    """Puts the recipe's weights, or the part that it takes of them, into the network."""
    if recipe.weights is None:
        if recipe.take:
            raise ArgumentError("`take` picks parameters from weights, and there are none; pass --weights FILE")
        return
    given = not isinstance(recipe.weights, str | PathLike)
    stored = recipe.weights if given else read_parameters(find_weights(recipe.weights))
    for name in matching(recipe.take, net.parameters):
        if name not in stored:
            raise BundleError(f'the starting weights lack "{name}"; narrow `take` so that it leaves that out')
        net.parameters[name] = stored[name]
    if not recipe.take:
        try:
            net.parameters.load(stored)
        except BundleError as error:
            where = "" if given else f"{recipe.weights}: "
            raise BundleError(f"{where}{error}; to start from a part of them, name it in `take`") from None
    for name, values in net.parameters.items():
        if not np.isfinite(values).all():
            raise BundleError(f'the starting weights hold a NaN or an infinity in "{name}"; start from others')


class Constraints:
    def __init__(self, network: Network, recipe: Recipe, xp: Any) -> None:
        parameters, frozen = network.parameters.values(), set(matching(recipe.freeze, network.parameters))

        def vector(value: Callable[[Parameter], float], idle: float) -> Any:
            """None where it would change nothing."""
            values = np.array([value(parameter) for parameter in parameters], np.float32)
            return None if (values == idle).all() else xp.asarray(values.repeat([prod(p.shape) for p in parameters]))

        ends = list(accumulate((prod(p.shape) for p in parameters), initial=0))
        self._unit_parts = [slice(*pair) for pair in pairwise(ends)] if recipe.unit_gradients else []
        self._decay = vector(lambda p: recipe.weight_decay * p.name.endswith(".weights"), 0)
        self._free = vector(lambda p: p.name not in frozen, 1)
        self._lowest = vector(lambda p: 0 if p.sign == "positive" else -np.inf, -np.inf)
        self._highest = vector(lambda p: 0 if p.sign == "negative" else np.inf, np.inf)

    def adjust(self, gradient: Any, parameters: Any) -> None:
        """Adds weight decay (equation 6.12). No optimizer moves a parameter whose gradient has always been 0."""
        if self._decay is not None:
            gradient += self._decay * parameters
        if self._free is not None:
            gradient *= self._free
        for part in self._unit_parts:
            gradient[part] /= np.linalg.norm(gradient[part].astype(np.float64)) + _SHORTEST

    def confine(self, parameters: Any) -> Any:
        if self._lowest is not None:
            np.maximum(parameters, self._lowest, out=parameters)
        if self._highest is not None:
            np.minimum(parameters, self._highest, out=parameters)
        return parameters

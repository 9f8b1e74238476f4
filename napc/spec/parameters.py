"""Where parameters get their values: the start of training, and the weights of an earlier spec."""

from __future__ import annotations

from fnmatch import fnmatchcase

import numpy as np
from numpy.typing import NDArray

from napc.spec.document import Node
from napc.spec.errors import quoted, suggest
from napc.spec.network import Network, Parameter


def initial_parameters(network: Network, seed: int = 0) -> dict[str, NDArray[np.float32]]:
    """A start for every parameter. Each has its own random stream, so adding one does not redraw the rest."""
    return {name: np.array(_start(p, seed), np.float32, order="C") for name, p in network.parameters.items()}


def _start(parameter: Parameter, seed: int) -> NDArray[np.float64]:
    if parameter.start is not None:
        return parameter.start
    random = np.random.default_rng([seed, *parameter.name.encode()])
    if parameter.sign is None:
        # A variance of 1 / fan-in keeps a potential about as large as the activities that it sums.
        bound = np.sqrt(3 / parameter.fan_in)
        return random.uniform(-bound, bound, parameter.shape)
    # Weights of one sign add up and do not cancel. A mean of 1 / fan-in keeps the gain around a loop below 1,
    # so that a network of rectifiers does not grow from step to step.
    magnitudes = random.uniform(0, 2 / parameter.fan_in, parameter.shape)
    return magnitudes if parameter.sign == "positive" else -magnitudes


def read_migration(node: Node, network: Network) -> dict[str, list[str]]:
    """The `migrate` section, with each `*` expanded."""
    origins: dict[str, str] = {}
    for old, patterns in node.value.items():
        for pattern in patterns.value:
            names = [name for name in network.parameters if fnmatchcase(name, pattern.value)]
            if not names:
                pattern.fail(f"no parameter is {quoted(pattern.value)}; {suggest(pattern.value, network.parameters)}")
            for name in names:
                if (other := origins.setdefault(name, old)) != old:
                    pattern.fail(f'"{name}" already takes the values of {quoted(other)}; list it once')
    return {old: [name for name, origin in origins.items() if origin == old] for old in node.value}
